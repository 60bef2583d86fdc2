"""Whether padding changes a result, and whether examples affect each other. Both are tried.

A short example runs as it is, and then padded and beside another. Noise is held still, so that the
two can be compared in training mode too.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from adapters._core.batch import Batch
from adapters._core.errors import noted, refuse
from adapters._core.paths import by_path, map_by_path, replace_by_path
from adapters._core.trees import Array, Params, PyTree, is_float, is_narrow, nbytes, shapes_of
from adapters._data import padding
from adapters._data.cell_errors import RowOrigin
from adapters._data.padding import MASK_KEY, Lengths, Padded, Sizes
from adapters._jaxpr.analysis import equations, is_sampler
from adapters._jaxpr.rewrite import RewriteRule, Values, rewritten
from adapters._runtime.output_lengths import LengthAxis
from adapters._runtime.programs import PredictProgram, TrainProgram
from adapters._runtime.state_store import Leaves
from adapters._runtime.traced_step import Inputs, Traced
from adapters._step.report import Accumulator, Report
from adapters._step.state import TrainState

if TYPE_CHECKING:
    from adapters._runtime.engine import Engine

_FEW_ITEMS = 4  # A shorter example shows little, and an axis of 1 may be squeezed away.
_LARGE_OUTPUT = 2**28  # So many bytes of logits are judged by their loss alone.
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-4, 3e-2
_SPARE_POSITIONS = 8  # A table may have so many rows more than the positions that it serves.
_UNTRIED = "it is not known whether examples affect each other"

_TO_MASK = (
    "Make the module ignore the padding in its attention, pooling, convolutions, recurrences and "
    "batch statistics. It can find it by the value of pad=, or by a key such as attention_mask "
    "that has a 1 for each item."
)
_TO_SCORE = (
    "Return one value for each position, or (values, mask), and not a mean or a sum over the "
    "padded length."
)


class Examples(NamedTuple):
    """The `lengths` of some examples, a function that pads those of some rows, and their origin."""

    lengths: Lengths
    take: Callable[[np.ndarray], Padded]
    origin: RowOrigin


@dataclasses.dataclass
class Findings:
    """What is known of one kind of step.

    Attributes:
        is_weighted: Whether padded labels get a weight of 0. Else the losses mask them themselves.
        dependence: Why each batch must stay as it is, or None if examples may be regrouped.
        tried: By path, the longest padding that changed nothing.
        limits: By path, the most that the module takes, where that has been met.
        free: The pairs of paths whose lengths may differ.
        reads_padding: Whether it does, for batches that came padded and so may run as they are.
        length_axes: Those of the predictions, by which of the sequences were equally long.
    """

    is_weighted: bool = True
    dependence: str | None = _UNTRIED
    tried: Sizes = dataclasses.field(default_factory=dict)
    limits: Sizes = dataclasses.field(default_factory=dict)
    free: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    reads_padding: bool = False
    length_axes: dict[str, list[list[LengthAxis]]] = dataclasses.field(default_factory=dict)


class _Result(NamedTuple):
    """The outputs and changed states of one run, and the `totals` behind its logs.

    `axes` has the length of every axis in its program.
    """

    arrays: dict[str, np.ndarray]
    totals: PyTree
    accumulator: Accumulator | None
    rounding: float
    axes: set[int]


class _Differs(NamedTuple):
    what: str
    is_finite: bool = True


class PaddingChecks:
    """Tries examples on an engine's step of one `kind`, and adds to the `findings`."""

    def __init__(self, engine: "Engine", kind: type, findings: Findings) -> None:
        self._engine, self._kind, self._findings = engine, kind, findings
        self._programs: dict[Hashable, Callable[[Batch], _Result]] = {}

    def require_agreement(self, examples: Examples) -> None:
        """Raise for an example with two lengths that the step needs to be one."""
        lengths, free = examples.lengths, self._findings.free
        for a, b in itertools.combinations(lengths, 2):
            if (a, b) in free or not (differs := lengths[a] != lengths[b]).any():
                continue
            row = int((differs * np.minimum(lengths[a], lengths[b]).clip(max=2)).argmax())
            own = examples.take(np.array([row, row])).without_weights()
            own = own.resized(own.longest)
            alike = own.resized(dict.fromkeys(own.lengths, max(own.longest.values())))
            is_mask = {a, b} == {f"x/{MASK_KEY}", "x/input_ids"}
            if is_mask or (not self._traces(own.batch) and self._traces(alike.batch)):
                padding.require_same_lengths({a: lengths[a], b: lengths[b]}, examples.origin, row)
            pairs = itertools.combinations(lengths, 2)
            free.update((p, q) for p, q in pairs if lengths[p][row] != lengths[q][row])

    def check(self, examples: Examples, longest: Sizes, sizes: Sizes) -> None:
        """Raise if padding changes a result. Note whether the module takes these `sizes`."""
        findings, totals = self._findings, sum(examples.lengths.values(), np.zeros((), int))
        if "padding" in self._engine.step_config.allow:
            findings.dependence = "allow='padding' is set"
            return
        is_short = np.min(list(examples.lengths.values()), 0) < _FEW_ITEMS
        first = int(np.where(is_short, 2**31 - totals, totals).argmin())
        own = {path: int(lengths[first]) for path, lengths in examples.lengths.items()}
        is_untried = findings.dependence == _UNTRIED and bool(np.ptp(totals))
        is_alone = (
            self._engine.processes.count == 1
        )  # Else all must agree, on the first's examples.
        if is_alone and not (is_untried or self._are_new(own, longest, sizes)):
            return
        second = int(np.where(totals > totals[first], totals, 2**31 - totals).argmin())
        two = _of_first_process(examples.take(np.array([first, second])), self._engine)
        place = examples.origin.row(totals, (first,))
        rows = 1 if is_alone and len(totals) == 1 else 2  # PyTorch exports anew for a single row.
        try:
            self._try(two, rows, longest, sizes, place)
        except Exception as error:
            if not (two.is_unweighted and findings.is_weighted and not findings.tried):
                raise
            findings.is_weighted = False
            try:
                self._try(two, rows, longest, sizes, place)
            except Exception:
                findings.is_weighted = True
                raise error from None
        finally:
            self._programs.clear()

    def _are_new(self, own: Sizes, longest: Sizes, sizes: Sizes) -> bool:
        """Whether these sizes pad a sequence for the first time, or beyond any known length."""
        tried, limits = self._findings.tried, self._findings.limits
        known = {p: max(tried[p], longest[p]) if p in tried else own[p] for p in own}
        return any(sizes[path] > known[path] for path in known.keys() - limits.keys())

    def _try(self, two: Padded, rows: int, longest: Sizes, sizes: Sizes, place: str) -> None:
        """`two` holds a short example and another."""
        findings, two = self._findings, two if self._findings.is_weighted else two.without_weights()
        own, short = two.take([0]).longest, _first_twice(two)
        groups = padding.groups_of(two.lengths)
        have_one_length = own == two.longest == two.take([1]).longest
        short = short.take(slice(rows))
        note = f"The examples differ in length. This came from running the one in {place} unpadded."
        with noted(note, Exception):
            alone = self._run(short.batch)

        def difference(other: Sizes) -> _Differs | None:
            return _difference(alone, self._run(short.resized(other).batch))

        def refuse_for(found: _Differs, other: Sizes) -> None:
            path = max(own, key=lambda p: other[p] - own[p])
            message = (
                f"Padding changes {found.what}: the example in {place} has {own[path]} items in "
                f"{path}, and gives {'other values' if found.is_finite else 'NaN'} when padded to "
                f"{other[path]}. {_TO_SCORE if found.what.startswith('the log') else _TO_MASK}"
            )
            refuse("padding", (), message)

        def is_too_long(other: Sizes) -> bool:
            """A position past the end of a table is an error or a NaN."""
            near = (n for p in own for n in range(longest[p], other[p] + _SPARE_POSITIONS))
            if own.keys() <= findings.tried.keys() and alone.axes.isdisjoint(near):
                return not self._traces(short.resized(other).batch)  # No table ends here.
            try:
                found = difference(other)
            except Exception:
                return True
            if found and found.is_finite:
                refuse_for(found, other)
            return bool(found)

        if findings.dependence == _UNTRIED and not have_one_length:
            some = {p: max(two.longest[p], min(2 * n + 8, longest[p])) for p, n in own.items()}
            others = two.resized(some).take([1, 1])
            dependence = self._dependence(alone, short.resized(some), others)
            # That has not compared the totals that are no sums, nor counts that no weight masks.
            is_open = dependence or not findings.is_weighted or (alone.totals and alone.totals[1])
            if is_open and (found := difference(some)):
                refuse_for(found, some)
            findings.dependence = dependence
            findings.tried |= {path: size for path, size in some.items() if size > own[path]}
        if self._are_new(own, longest, sizes):
            for paths in groups if is_too_long(sizes) else ():
                findings.limits |= _limit(is_too_long, paths, longest, sizes)
            taken = sizes | findings.limits
            findings.tried |= {path: taken[path] for path in own if sizes[path] > own[path]}

    def _dependence(self, alone: _Result, short: Padded, other: Padded) -> str | None:
        """Why examples cannot be regrouped. None also shows that this padding does no harm."""

        def joined(*parts: Padded) -> Batch:
            return jax.tree.map(lambda *a: np.concatenate(a), *(part.batch for part in parts))

        if any(path.startswith("state") for path in alone.arrays):
            return "the module changes its states"
        try:
            mixed, others = self._run(joined(short, other)), self._run(joined(other, other))
        except Exception:  # Whatever is wrong shows when the examples run with no others.
            return "the step does not take other numbers of rows"
        if alone.totals:
            alone = alone._replace(totals=(alone.totals[0] + others.totals[0] / 2, mixed.totals[1]))
        found = _difference(alone, mixed)
        return found and f"{found.what} depends on which examples share a batch"

    def _step(self, state: TrainState, batch: Batch, _: Array) -> tuple[PyTree, Report | None]:
        steps, report, extra = self._engine.steps, None, dict[str, Array]()
        if steps.step_config.optimizers is not None:
            paths = steps.step_config.freeze.trainable(state.params)
            state = state.replace(params=_without_zeros(state.params, paths))
        if self._kind is PredictProgram:
            preds, states = steps.predict(state, Batch(batch.x))
        else:
            # Run eagerly, a module hides from us which of its numbers are noise.
            trains = self._kind is TrainProgram and not self._engine.settings.eager
            report = (steps.rehearse if trains else steps.test)(state, batch)
            preds = jax.tree.map(lambda a: a if _is_telling(a) else None, report.preds)
            for key, index, _place in report.keys:
                if getattr((sums := report.sums[index]).fold, "calls_module", False):
                    extra |= by_path(sums.gathered.y_pred, f"output for {key!r}")
            states, report = report.states, dataclasses.replace(report, preds=None, states=None)
        old = by_path(state.states, "state")
        changed = {p: new for p, new in by_path(states, "state").items() if new is not old.get(p)}
        return by_path(preds, "output") | extra | changed, report

    def _traces(self, batch: Batch) -> bool:
        try:
            jax.eval_shape(self._step, self._engine.abstract_state(batch), batch, 0)
        except Exception:
            return False
        return True

    def _run(self, batch: Batch) -> _Result:
        if (key := str(shapes_of(batch))) not in self._programs:
            self._programs[key] = self._program(batch)
        return self._programs[key](batch)

    def _program(self, example: Batch) -> Callable[[Batch], _Result]:
        engine, settings, number = self._engine, self._engine.settings, np.int32(0)
        inputs = Inputs(
            engine.abstract_state(example),
            shapes_of(example),
            lambda step: engine.state.call(step, jax.device_put(example), number),
        )
        with jax.default_matmul_precision("highest"):  # An accelerator would round to fewer bits.
            traced = Traced(self._step, settings, inputs)
        accumulator = None if traced.shapes[1] is None else traced.shapes[1].accumulator()
        each = equations(traced.jaxpr) if traced.jaxpr else ()
        used = [*jax.tree.leaves(inputs.state.params), *(v.aval for e, _ in each for v in e.invars)]
        axes = {size for array in used for size in getattr(array, "shape", ())}
        is_rough = engine.config.precision in ("bfloat16", "float16") or any(map(is_narrow, used))
        rounding = _ROUNDING_IN_16_BITS if is_rough else _ROUNDING

        def try_padding(leaves: Leaves, batch: Batch) -> PyTree:
            with jax.default_matmul_precision("highest"):
                step = functools.partial(traced.call, leaves, batch, number)
                arrays, report = rewritten(step, RewriteRule(_is_noise, _held_still))
            return arrays, accumulator and accumulator.add(accumulator.empty, report)

        compiled = settings.compile(try_padding, settings.placement.replicated)

        def run(batch: Batch) -> _Result:
            found = engine.state.call(compiled, settings.placement.replicate(batch))
            arrays, totals = jax.device_get(found)
            return _Result(arrays, totals, accumulator, rounding, axes)

        return run


def _difference(alone: _Result, padded: _Result) -> _Differs | None:
    """The first thing that differs. Outputs of `padded` may go on beyond those of `alone`."""
    pairs: dict[str, tuple[Any, Any, float]] = {}  # With how far apart they may always lie.
    for name in sorted(alone.arrays.keys() & padded.arrays.keys()):
        own, other = alone.arrays[name], padded.arrays[name]
        if own.ndim != other.ndim or any(np.less(other.shape, own.shape)):
            return _Differs(f"the module's {name}")
        pairs[f"the module's {name}"] = own, other[tuple(map(slice, own.shape))], 0
    if alone.accumulator is not None:
        logs, others = (alone.accumulator.read(one.totals, 1) for one in (alone, padded))
        is_exact = alone.rounding == _ROUNDING  # In 16 bits, a tie may change an accuracy.
        keys = [key for key in logs if is_exact or key == "loss"]
        pairs |= {f"the log {key!r}": (logs[key], others[key], _ROUNDING) for key in keys}
        if is_exact:  # An accuracy of 0 stays so, however many positions it counts.
            pairs["the logs' counts"] = _flat(alone.totals), _flat(padded.totals), _ROUNDING
    for name, (*two, slack) in pairs.items():
        own, other = (np.asarray(a, complex if np.iscomplexobj(a) else np.float32) for a in two)
        own, other = own[is_finite := np.isfinite(own)], other[is_finite]
        if not np.linalg.norm(own - other) <= alone.rounding * np.linalg.norm(own) + slack:
            return _Differs(name, bool(np.isfinite(other).all()))
    return None


def _flat(totals: PyTree) -> np.ndarray:
    plain, folded = totals
    return np.concatenate([plain.sum(0), *jax.tree.leaves(folded)], None)


def _limit(fails: Callable[[Sizes], bool], paths: list[str], longest: Sizes, sizes: Sizes) -> Sizes:
    """The most that these sequences can be padded to, if that is less than their size."""
    more = range(longest[paths[0]] + 1, sizes[paths[0]] + 1)
    count = bisect.bisect(more, False, key=lambda n: fails(longest | {p: int(n) for p in paths}))
    return dict.fromkeys(paths, more[count] - 1) if count < len(more) else {}


def _is_telling(output: Array) -> bool:
    """Whether to compare an output beside the logs. A scalar is as a rule the batch's loss."""
    return bool(jnp.ndim(output)) and nbytes(output) < _LARGE_OUTPUT


def _first_twice(two: Padded) -> Padded:
    """The first example unpadded, and beside it one of its shapes with the second's items.

    Two equal examples would hide much from a contrastive loss, or from batch statistics.
    """
    twice, arrays = two.take([0, 0]).resized(two.take([0]).longest), by_path(two.batch)

    def one(path: str, array: np.ndarray) -> np.ndarray:
        if path not in two.lengths:
            return array
        items = arrays[path][1, : two.lengths[path][1]]
        return np.stack([array[0], np.resize(items, array[0].shape)])

    return twice._replace(batch=map_by_path(one, twice.batch))


def _of_first_process(two: Padded, engine: "Engine") -> Padded:
    if engine.processes.count == 1:
        return two
    own = by_path(two.batch), two.lengths
    arrays, lengths = engine.processes.gather(jax.tree.map(np.ndarray.tolist, own))[0]
    batch = map_by_path(lambda path, like: np.array(arrays[path], like.dtype), two.batch)
    return two._replace(batch=batch, lengths={p: np.array(lengths[p]) for p in two.lengths})


def _without_zeros(params: Params, paths: set[str]) -> Params:
    """A bias or a gate that starts at 0 may hide the padding until it has learnt."""

    def one(weight: jax.Array) -> jax.Array:
        pattern = jnp.sin(jnp.arange(1.0, weight.size + 1)).reshape(weight.shape) / 10
        return jnp.where(weight.any(), weight, pattern.astype(weight.dtype))

    return replace_by_path(params, {p: one(w) for p, w in by_path(params).items() if p in paths})


def _is_noise(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "random_bits" or is_sampler(equation)


def _held_still(equation: JaxprEqn, operands: Values) -> Values:
    """Dropout keeps all. A shuffle repeats its first item, so rows that it mixes show that."""
    like: Any = equation.outvars[0].aval
    value = 0.5 if is_float(like) else like.dtype == bool
    if equation.primitive.name == "random_bits":
        value = np.iinfo(like.dtype).max // 3
    return [jnp.full(like.shape, value, like.dtype)]
