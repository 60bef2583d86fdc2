"""Checks of labels and predictions that run on the host, so that a step pays nothing for them."""

import bisect
import collections
import functools
import math
from collections.abc import Collection, Iterable, Mapping
from inspect import Signature
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch, call_with
from adapters._core.devices import Processes
from adapters._core.errors import listing, quoted, refuse
from adapters._core.paths import by_path
from adapters._core.trees import Array, Preds, PyTree, is_array
from adapters._data.cell_errors import Index, RowOrigin, first_of
from adapters._data.convert import require_digits
from adapters._data.source import Block, Source
from adapters._data.weights import require_summable
from adapters._jaxpr.analysis import flow, source_of, taken_for_logits
from adapters._runtime.programs import TestProgram, TrainProgram
from adapters._runtime.state_store import Leaves, StateStore
from adapters._runtime.traced_step import Settings
from adapters._scoring import labels as kinds
from adapters._sharding.mesh_tracing import has_explicit_axes, under
from adapters._step.objective import Objective
from adapters._step.pairing import pick
from adapters._step.preprocess import Preprocess, are_same
from adapters._step.report import Scored


def check_labels(scored: Iterable[Scored], batch: Batch, origin: RowOrigin | None = None) -> None:
    """Let each loss and metric judge its labels. A label with weight 0 may be anything."""

    def path_of(labels: Array) -> str:
        return next(path for path, leaf in by_path(batch.y, "y").items() if leaf is labels)

    for one in scored:
        given, weights = pick(batch.y, one.output), pick(batch.sample_weight, one.output)
        if not hasattr(given, "shape"):
            continue
        become_floats = type(one.scorer.label_kind) in (kinds.LabelKind, kinds.Amounts, kinds.Rates)
        if become_floats and given.dtype.kind in "iu":
            require_digits(path_of(given), given, origin or RowOrigin({}))
        error = _fault(one, labels := np.asarray(given))
        if error and hasattr(weights, "shape") and weights.shape == labels.shape[: weights.ndim]:
            labels = np.where(np.asarray(weights).T != 0, labels.T, np.zeros((), labels.dtype)).T
            error = _fault(one, labels)
        if error and origin is not None and labels.ndim:
            cell = origin.cell(path_of(given), labels, _first_fault(one, labels))
            error.add_note(f"The first label at fault: {cell}.")
        if error:
            raise error


def _fault(scored: Scored, labels: np.ndarray) -> ValueError | None:
    try:
        scored.scorer.check_labels(labels, scored.y_pred)
    except ValueError as error:
        return error
    return None


def _first_fault(scored: Scored, labels: np.ndarray) -> Index:
    """The first row of labels that is refused, and the cell in it if one is not finite."""
    rows = range(len(labels))
    row = bisect.bisect(rows, False, key=lambda n: bool(_fault(scored, labels[: n + 1])))
    bad = ~np.isfinite(labels[row])
    return (row, *first_of(bad)) if bad.any() or bad.size == 1 else (row,)


def check_indices(limits: Mapping[str, int], signature: Signature | None, x: PyTree) -> None:
    """Raise for an id that the module's table has no row for. See `ModuleInfo.index_limits`."""
    names = {id(leaf): path for path, leaf in by_path(x, "x").items()}
    inputs = by_path(call_with(lambda *args, **kwargs: (args, kwargs), signature, x))
    for path in limits.keys() & inputs.keys():
        if getattr(inputs[path], "is_fully_addressable", True) and inputs[path].size:
            low, high = (ids := np.asarray(inputs[path])).min(), ids.max()
            if low < 0 or high >= limits[path]:
                raise ValueError(
                    f"{names[id(inputs[path])]} holds the id {low if low < 0 else high}, but the "
                    f"module looks it up among {limits[path]}, from 0 to {limits[path] - 1}. Use "
                    "the model's own tokenizer and padding id, or enlarge the embedding."
                )


def check_predictions(
    program: TrainProgram | TestProgram, settings: Settings, state: StateStore, batch: Batch
) -> None:
    """Raise if the predictions are not the logits, probabilities or rates that a loss needs."""
    traced, split, shapes = program.traced, program.traced.split, program.report.preds
    if traced.jaxpr and (found := taken_for_logits(traced.jaxpr)):
        raise ValueError(
            f"Optax's cross-entropy (at {source_of(found)}) takes logits, but gets the "
            "probabilities of a softmax or sigmoid. Leave that out of the module, or pass "
            "loss='crossentropy' or 'binary_crossentropy', which take either."
        )

    def forward(leaves: Leaves, batch: Batch) -> Preds:
        report = traced.call(leaves, traced.arrived(batch), np.int32(0))[1]
        return split.leaving(report.preds, traced.rows)

    @functools.cache
    def preds() -> Preds:
        compiled = settings.compile(forward, split.of_outputs(shapes, traced.rows))
        return split.returned(jax.device_get(state.call(compiled, split.sent(batch))), shapes)

    def y_pred(output: str | None) -> np.ndarray:
        return np.asarray(pick(preds(), output), np.float32)

    for scorer, output, _, is_probability in () if shapes is None else program.report.scored:
        if scorer.label_kind and not is_probability:
            scorer.label_kind.check_predictions(scorer.label, functools.partial(y_pred, output))


_UNLIKELY = math.log(1e-3)  # Of a split so lopsided, if the rows were in random order.
_FEW_CLASSES = 32
_LARGE_SHARE = 0.03


class _ClassCounts(NamedTuple):
    """The scored rows of one side of the split. A row of tokens may have many classes."""

    rows: int
    having: collections.Counter[int]  # By class, the rows that have it.
    only: collections.Counter[int]  # By class, the rows that have no other.


def check_split(scored: Iterable[Scored], parts: Iterable[Batch], processes: Processes) -> None:
    """Raise if the order of the rows keeps a class from training, or leaves one to validate on."""
    kept, held_out = parts
    for one in {one.output: one for one in scored if _is_classified(one, kept)}.values():
        sides = [_classes(one, part) for part in (kept, held_out)]
        train, held = (_count_classes(rows, classes, processes) for rows, classes in sides)
        chances = processes.gather(_chance_of_order(np.concatenate([side[1] for side in sides])))
        if fault := _split_fault(train, held, is_sorted=sum(chances) < _UNLIKELY):
            output = f" of {quoted(str(one.output))}" if one.output else ""
            raise ValueError(
                f"validation_split holds out the last rows, before any shuffling, and the labels"
                f"{output} are not in random order: {fault}. Shuffle first, as in order = "
                "np.random.permutation(len(x)) and fit(x[order], y[order], ...). If this split is "
                "meant, pass those rows as validation_data."
            )


def _split_fault(train: _ClassCounts, held: _ClassCounts, is_sorted: bool) -> str | None:
    rows, classes = train.rows + held.rows, len(train.having | held.having)
    if not train.rows or not held.rows or classes < 2:
        return None

    def is_unlikely(drawn: int, among: int) -> bool:
        """Whether so many random rows would hardly all lie among so many, for any class."""
        chance = _log_ways(among, drawn) - _log_ways(rows, drawn) + math.log(classes)
        return is_sorted or chance < _UNLIKELY

    unseen = {c: n for c, n in held.having.items() if c not in train.having}
    unseen = {c: n for c, n in unseen.items() if is_unlikely(n, held.rows)}
    # In any text, a few words of a large vocabulary crowd into the last pages.
    share = sum(unseen.values()) / held.having.total()
    if unseen and (is_sorted or classes <= _FEW_CLASSES or share > _LARGE_SHARE):
        return f"no training row has the class {listing(sorted(unseen), 8)}, so it cannot be learnt"
    label, *others = held.having
    if not others and held.rows > 1 and is_unlikely(held.rows, held.rows + train.only[label]):
        return f"all {held.rows} validation rows have the class {label}"
    return None


def _is_classified(scored: Scored, batch: Batch) -> bool:
    labels = pick(batch.y, scored.output)
    if not is_array(labels) or not hasattr(scored.y_pred, "shape"):
        return False
    if (kind := scored.scorer.label_kind) is not None:
        return isinstance(kind, kinds.Binary | kinds.Classes | kinds.Decisions | kinds.Signs)
    # The user's own function: only whole numbers beside rows of scores show that.
    by_number = kinds.has_classes(scored.y_pred) and labels.ndim == scored.y_pred.ndim - 1
    return by_number and labels.dtype.kind in "iub"


def _classes(scored: Scored, batch: Batch) -> tuple[np.ndarray, ...]:
    """Each class that is scored in a row, once: the numbers of the rows, and the classes."""
    labels = np.asarray(pick(batch.y, scored.output))
    weights = pick(batch.sample_weight, scored.output)
    is_yes_or_no = isinstance(scored.scorer.label_kind, kinds.Binary | kinds.Signs)
    is_wide = kinds.has_classes(scored.y_pred) and labels.shape[1:] == scored.y_pred.shape[1:]
    if is_wide and not is_yes_or_no:
        labels, is_wide = np.where(labels.any(-1), labels.argmax(-1), -1), False
    ignored = scored.scorer.ignore_label
    counts = np.ones(labels.shape, bool) if ignored is None else labels != ignored
    if is_array(weights):
        has_weight = np.asarray(weights) != 0
        while has_weight.shape != labels.shape[: has_weight.ndim]:
            has_weight = has_weight.any(-1)
        counts = (counts.T & has_weight.T).T
    if labels.dtype.kind == "f" and ((labels != np.floor(labels)) & counts).any():
        counts[:] = False  # Probabilities name no class.
    if is_wide:  # Each column is a class, and a row with none has the class after the last.
        found = ((labels > 0) & counts).reshape(len(labels), -1, labels.shape[-1]).any(1)
        has_none = counts.reshape(len(labels), -1).any(1) & ~found.any(1)
        return np.column_stack([found, has_none]).nonzero()
    numbers = np.where(counts, labels > 0 if is_yes_or_no else labels, np.int8(-1))
    numbers = np.sort(numbers.reshape(len(labels), -1))
    is_first = numbers >= 0
    is_first[:, 1:] &= numbers[:, 1:] != numbers[:, :-1]
    return is_first.nonzero()[0], numbers[is_first].astype(int)


def _count_classes(rows: np.ndarray, classes: np.ndarray, processes: Processes) -> _ClassCounts:
    """The counts of all processes together."""
    sizes = np.bincount(rows)

    def counted(some: np.ndarray) -> collections.Counter[int]:
        shares = processes.gather([a.tolist() for a in np.unique(some, return_counts=True)])
        each = (collections.Counter(dict(zip(*share, strict=True))) for share in shares)
        return sum(each, collections.Counter())

    total = sum(processes.gather(int(np.count_nonzero(sizes))))
    return _ClassCounts(total, counted(classes), counted(classes[sizes[rows] == 1]))


def _chance_of_order(classes: np.ndarray) -> float:
    """If each class comes in one run, the log of the chance of that under shuffling. Else 0."""
    counts = np.unique(classes, return_counts=True)[1].tolist()
    if np.count_nonzero(np.diff(classes)) >= len(counts):
        return 0.0
    return sum(math.lgamma(n + 1) for n in (len(counts), *counts)) - math.lgamma(len(classes) + 1)


def _log_ways(rows: int, drawn: int) -> float:
    return math.lgamma(rows + 1) - math.lgamma(rows - drawn + 1)


class LabelChecks:
    """Checks the labels for one program, after computing any that `preprocess` makes or changes."""

    def __init__(
        self, program: TrainProgram | TestProgram, preprocess: Preprocess | None, settings: Settings
    ) -> None:
        self._scored, self._processes = program.report.scored, settings.placement.processes
        self._check = functools.partial(check_labels, self._scored)
        self._are_raw, self._are_classes = True, False
        if preprocess is None or not any(one.scorer.label_kind for one in self._scored):
            return
        training, placement = isinstance(program, TrainProgram), settings.placement
        # One device will do, unless `preprocess` may hold arrays that are typed by the whole mesh.
        if self._processes.count > 1 or not has_explicit_axes(placement):
            placement = placement.on_one_device()

        def labels(batch: Batch) -> Batch:
            return under(placement, preprocess.sample, batch, training)._replace(x=None)

        def if_changed(batch: Batch) -> Batch | None:
            return None if are_same(batch[1:], result := labels(batch)) else result

        def of_block(data: Batch, picks: Array | None) -> Batch:
            if picks is None:
                return jax.lax.map(labels, data)
            return jax.lax.map(lambda rows: labels(jax.tree.map(lambda a: a[rows], data)), picks)

        can_trace = not settings.eager and self._processes.count == 1
        new = jax.eval_shape(if_changed, program.traced.batch_shapes) if can_trace else Batch(None)
        self._are_raw, made = new is None, jax.tree.leaves(new and new.y)
        self._are_classes = any(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in made)
        settings = settings._replace(placement=placement)
        self._of_batch = settings.compile(labels, placement.replicated)
        self._of_block = placement.jit(of_block, placement.replicated, ())

    def before(self, source: Source) -> None:
        """Check all that is at hand before the first step."""
        if self._are_raw:
            source.check_with(self._check)
            if source.split is not None:
                check_split(self._scored, source.split, self._processes)
            return
        self._check(jax.device_get(self._of_batch(source.sample)))
        # Computing all labels twice is worth it for classes, of which one may be out of range.
        for block in source.at_hand() if self._are_classes else ():
            self._check_computed(block)

    def on_arrival(self, block: Block) -> None:
        """Check a block of a stream."""
        if block.unchecked is not None and self._are_raw:
            self._check(block.unchecked, block.origin)
        elif block.unchecked is not None and self._are_classes:
            self._check_computed(block)

    def _check_computed(self, block: Block) -> None:
        def rows(stacked: jax.Array) -> np.ndarray:
            return np.asarray(stacked)[: block.steps].reshape(-1, *stacked.shape[2:])

        self._check(jax.tree.map(rows, self._of_block(block.data, block.picks)))


def mean_weights(
    source: Source, ignore_label: int | None, processes: Processes
) -> dict[str, float]:
    """By path, the mean of the weights that count, if all are at hand. Raises if none counts."""
    is_weighted, parts = source.sample.sample_weight is not None, source.all_labels()
    ignores = ignore_label is not None and is_array(source.sample.y)
    if parts is None or not (is_weighted or ignores):
        return {}

    def add_up() -> dict[str, list[float]]:
        sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        for _, labels, given in parts:
            for path, weights in (by_path(given, "sample_weight") or {"": np.ones(())}).items():
                if ignores and weights.shape == labels.shape[: weights.ndim]:
                    # Transposed, NumPy's broadcasting lines the row axes up.
                    weights = weights.T * (labels != ignore_label).T
                sums[path] += weights.sum(dtype=float), np.count_nonzero(weights)
            if not is_weighted and sums[""].any():
                break
        return {path: pair.tolist() for path, pair in sums.items()}

    shares = processes.gather(processes.on_all(add_up))
    totals = {path: np.sum([share[path] for share in shares], axis=0) for path in shares[0]}
    if not any(count for _, count in totals.values()):
        causes = ["has a weight of 0"] * is_weighted
        causes += [f"has the label {ignore_label}, which is ignored"] * ignores
        raise ValueError(
            f"Every example {' or '.join(causes)}, so there is nothing to score. Check the "
            "labels, sample_weight and class_weight."
        )
    means = {path: total / count for path, (total, count) in totals.items() if path and count}
    for path, mean in means.items():
        require_summable(path, mean)
    return means


def require_classes(
    objective: Objective, shape: tuple[int, ...] | None, labels: np.ndarray, classes: list[int]
) -> None:
    """Raise if `class_weight` names a class that outputs of this shape cannot have."""
    has_scores = shape and shape[-1] > 1 and math.prod(labels.shape[1:]) < math.prod(shape[1:])
    if any(isinstance(kind, kinds.Binary | kinds.Signs) for kind in objective.loss_kinds):
        count = 2
    elif shape and (objective.wants_classes or (has_scores and labels.dtype.kind in "iu")):
        count = shape[-1]
    else:
        return
    exempt = {objective.ignore_label, *np.unique(labels).tolist()}
    exempt |= {-1 for kind in objective.loss_kinds if isinstance(kind, kinds.Signs)}
    if unknown := [key for key in classes if not 0 <= key < count and key not in exempt]:
        raise ValueError(
            f"class_weight names {listing(unknown)}, but the classes are numbered from 0 to "
            f"{count - 1}, so no label would get that weight. Key it by the numbers in y."
        )


def require_weights_read(program: TrainProgram, allow: Collection[str]) -> None:
    """Refuse a step of the user's own that learns the same whatever the weights."""
    batch, jaxpr = program.traced.batch_shapes, program.traced.jaxpr
    if batch.sample_weight is None or program.report.weight_sources or jaxpr is None:
        return
    weights = len(jax.tree.leaves(batch.sample_weight))
    # The step's arguments end with the batch's weights, and its number.
    marks = flow(jaxpr, [0] * (len(jaxpr.in_avals) - weights - 1) + [1] * weights + [0])
    if not any(marks[: len(program.traced.leaves)]):
        refuse(
            "unweighted",
            allow,
            "The training step does not depend on the weights, so it would ignore sample_weight "
            "and class_weight. Apply them to its loss: a train_step gets batch.sample_weight.",
        )
