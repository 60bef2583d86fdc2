"""Refusing a mode that did not reach the module, from what its traced steps do."""

import contextlib
import inspect
import math
import re
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from adapters._core import module_for_loss
from adapters._core.batch import Batch, count_rows
from adapters._core.call_config import LIKE_A_MODE
from adapters._core.contract import Adapter
from adapters._core.errors import listing, refuse
from adapters._core.paths import above, by_path
from adapters._core.trees import (
    PyTree,
    is_float,
    is_key,
    is_named_statistic,
    layer_of,
    shapes_of,
    statistics_by_layer,
)
from adapters._core.wrapper import with_calling
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import PRODUCTS, equations, flow, shape_of, source_of, union
from adapters._jaxpr.rewrite import RewriteRule, Values, bind, evaluate
from adapters._runtime.programs import PredictProgram, Program, TestProgram, TrainProgram
from adapters._runtime.state_store import Leaves, StateStore, changes
from adapters._runtime.traced_step import Traced
from adapters._step import preprocess
from adapters._step.forward import Forward
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps

# What a value is made from. The bits above these belong to the sources that `Evidence` follows.
INPUTS, PARAMS, STATES, NOISE, _UNIFORM = (1 << bit for bit in range(5))
DATA = INPUTS | PARAMS | NOISE
DIRECT, APPLIED, READ = 1, 2, 4
"""How a source reaches a value: through no sum; as a mask or a statistic; in any way."""

_THRESHOLDS = ("lt", "le", "gt", "ge", "floor")
_SUMS = ("reduce_sum", "reduce_max", "reduce_min", *PRODUCTS)
_NORMALISING = {"sub": 1, "div": 1, "sqrt": 0, "rsqrt": 0}  # The operand that is the statistic.


class Evidence:
    """A rule for `flow` that follows coins, sums over the batch, and chosen states.

    A coin is tossed with odds that no input or weight has a say in. It is dropout once it masks an
    activation. A sum or a state is a statistic once it centres or scales something.
    """

    def __init__(self, follows_sums: bool) -> None:
        self._follows_sums = follows_sums
        self._bits: dict[Hashable, int] = {}
        self._coins: dict[int, JaxprEqn] = {}
        self._sums: dict[int, int] = {}
        self._direct_coins = self._direct_others = 0

    def follow(self, source: Hashable, is_coin: bool = False) -> int:
        """The mark of a source itself."""
        bit = self._bits.setdefault(source, _UNIFORM << 1 + 3 * len(self._bits))
        if is_coin:
            self._direct_coins |= bit
        else:
            self._direct_others |= bit
        return bit * (DIRECT | READ)

    def reaches(self, source: Hashable, how: int, mark: int) -> bool:
        return bool(mark & self._bits[source] * how)

    def masks(self, mark: int) -> list[JaxprEqn]:
        """The operations that draw the dropout masks on which a value depends."""
        return [e for coin, e in self._coins.items() if self.reaches(coin, APPLIED, mark)]

    def sums(self, how: int, mark: int, like: Any = None) -> Iterator[int]:
        """The sums over the batch that reach a value; given `like`, those of its size."""
        shape = getattr(like, "shape", ())
        sizes = {math.prod(shape[axis:]) for axis in range(len(shape) + (not shape))}
        for source, size in self._sums.items():
            if (like is None or size in sizes) and self.reaches(source, how, mark):
                yield source

    def rule(self, equation: JaxprEqn, marks: list[int]) -> int | None:
        name, mark = equation.primitive.name, union(marks)
        if name in _THRESHOLDS and is_float(equation.invars[0].aval):
            is_coin = sorted(marks) in ([_UNIFORM], [0, _UNIFORM])
            return self._coin(equation) if is_coin else mark & ~self._direct_others
        if _is_sampler(equation):
            return self._draw(equation, marks)
        if name in _SUMS:
            mark &= ~(self._direct_coins | self._direct_others)
        if name in ("reduce_sum", "psum"):
            return mark | self._sum(equation, mark)
        if name in ("mul", "select_n") and mark & (INPUTS | PARAMS | STATES):
            return mark | (mark & self._direct_coins) * APPLIED
        if name in _NORMALISING:
            return mark | (marks[_NORMALISING[name]] & self._direct_others) * APPLIED
        if name == "is_finite":
            return mark & ~self._direct_others
        return mark if name in _SUMS else None

    def _draw(self, equation: JaxprEqn, marks: list[int]) -> int:
        name = equation.params["name"]
        odds = union(marks[1:])  # The key comes first, and a module may hold it among its states.
        if name == "_bernoulli" and not odds & (INPUTS | PARAMS | STATES):
            return self._coin(equation)
        return _UNIFORM if name == "_uniform" and not odds else union(marks) | NOISE

    def _coin(self, equation: JaxprEqn) -> int:
        if any(isinstance(v, Literal) and v.val in (0, 1) for v in equation.invars):
            return 0  # A rate of 0 is how some modules turn dropout off.
        self._coins[id(equation)] = equation
        return self.follow(id(equation), is_coin=True) | NOISE

    def _sum(self, equation: JaxprEqn, mark: int) -> int:
        rank = len(shape_of(equation.invars[0]))
        is_by_row = rank > 1 and tuple(equation.params["axes"]) == (rank - 1,)
        if not (self._follows_sums and mark & (DATA | _UNIFORM)):
            return 0
        if is_by_row and equation.primitive.name != "psum":
            return 0
        self._sums[id(equation)] = math.prod(shape_of(equation.outvars[0]))
        return self.follow(id(equation))


def _is_sampler(equation: JaxprEqn) -> bool:
    """Whether this is the call of a function of `jax.random`, such as `_normal`."""
    is_private = equation.primitive.name == "jit" and equation.params["name"].startswith("_")
    return is_private and is_key(equation.invars[0].aval) and len(equation.outvars) == 1


_SETTING = re.compile(r"^(use|has|with|add|apply|enable)_|drop")


class ModeChecks:
    """Looks at each kind of step until it has passed, and again when the steps are made anew."""

    def __init__(self, before: preprocess.Preprocess | None) -> None:
        self._preprocess = before
        self._passed = weakref.WeakKeyDictionary[Steps, set[tuple[type, bool]]]()

    def check(self, program: Program, steps: Steps, live: StateStore, samples: bool) -> None:
        """`samples` says that the caller wants random predictions."""
        kind, traced, passed = type(program), program.traced, self._passed.setdefault(steps, set())
        if (kind, samples) in passed:
            return
        with live.borrowed() as present:
            state = shapes_of(present)
        batch, seen = traced.batch_shapes, steps.adapter._get_calling().seen
        if seen.unlogged and kind is not PredictProgram:
            refuse(
                "lost_state",
                steps.recipe.allow,
                f"The module updates its own metrics {listing(sorted(seen.unlogged))}, which would "
                "not be logged: only a keras.metrics.Mean is. Pass them in metrics= instead.",
            )
        trace: _Trace | None = None
        if traced.jaxpr is not None:
            trace = _Trace(traced.jaxpr, traced.shapes)
        # Whoever debugs eagerly expects real arrays, so a module is traced only if it has a mode.
        elif state.states is not None or seen.has_dropout or seen.takes_key:
            trace = _try_trace(kind, steps, state, batch)
        if trace and kind is TrainProgram:
            with live.borrowed() as present:
                _check_statistics(trace, steps, present)
            _check_dropout_is_on(trace, steps, state, batch, self._preprocess)
        elif trace:
            _check_inference(trace, steps, state, samples)
        passed.add((kind, samples))


def check_prediction(steps: Steps, state: TrainState, batch: Batch) -> None:
    """Refuse what `predict` would."""
    if trace := _try_trace(PredictProgram, steps, state := shapes_of(state), batch):
        _check_inference(trace, steps, state, False)


class _Trace(NamedTuple):
    """A step of a state, a batch and its number. `shapes` are those of what it gives."""

    jaxpr: ClosedJaxpr
    shapes: PyTree

    @property
    def draws(self) -> bool:
        return any(e.primitive.name == "random_bits" for e, _ in equations(self.jaxpr))

    def marks(self, state: TrainState, evidence: Evidence, followed: Collection[str] = ()) -> Any:
        """The marks of its results. `followed` are paths of states."""

        def mark(path: str) -> int:
            field, _, rest = path.partition("/")
            if field == "states":
                return STATES | (evidence.follow(rest) if rest in followed else 0)
            return NOISE if field in ("rng", "step", "pending") else PARAMS

        marks = list(map(mark, by_path(state)))
        marks += [INPUTS] * (len(self.jaxpr.in_avals) - len(marks) - 1) + [NOISE]
        return _like(self.shapes, flow(self.jaxpr, marks, evidence.rule))

    def of_module(self, masks: list[JaxprEqn]) -> list[JaxprEqn]:
        """The masks that `preprocess` did not draw. Hiding tokens looks just like dropout."""
        exempt = analysis.within(self.jaxpr, preprocess.SCOPE) if masks else set()
        return [mask for mask in masks if id(mask) not in exempt]


def _like(tree: PyTree, leaves: Iterable[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _traced(step: Any, state: TrainState, batch: Batch) -> _Trace | None:
    """None if the step needs real arrays. Any other fault shows where the step itself runs."""
    try:
        trace = jax.make_jaxpr(lambda state, batch, _: step(state, batch), return_shape=True)
        return _Trace(*trace(state, batch, jnp.int32(0)))
    except Exception:
        return None


def _try_trace(kind: type, steps: Steps, state: TrainState, batch: Batch) -> _Trace | None:
    def step(state: TrainState, batch: Batch) -> PyTree:
        if kind is TrainProgram:
            new, report = steps.train(state, batch)
            return jax.tree.leaves(new), report
        if kind is TestProgram:
            report = steps.test(state, batch)
            return changes(state, report.states, steps.recipe.allow), report
        preds, states = steps.predict(state, Batch(batch.x))
        return changes(state, states, steps.recipe.allow), preds

    return _traced(step, state, batch)


def _check_inference(trace: _Trace, steps: Steps, state: TrainState, samples: bool) -> None:
    adapter, allow, states = steps.adapter, steps.recipe.allow, by_path(state.states)
    paths = [path.removeprefix("states").removeprefix("/") for path in by_path(state)]
    _refuse_lost(steps, False, {paths[place] for place in trace.shapes[0]})
    if not (trace.shapes[0] or trace.draws):
        return
    changed, result = trace.marks(state, evidence := Evidence(bool(trace.shapes[0])))
    is_report = isinstance(result, Report)
    preds = union(jax.tree.leaves(result.preds if is_report else result))
    outputs = preds | union(jax.tree.leaves(result.values) if is_report else [])
    new = {paths[place]: mark for place, mark in changed.items()}
    named = {path for own in _learning(steps, state).values() for path in own}
    named = {path for path in named if is_named_statistic(adapter.layer_path(path))}
    updated = {path for path in named if new.get(path, 0) & INPUTS}
    if moving := sorted(updated | _by_batch(evidence, states, new, outputs)):
        refuse(
            "batch_statistics",
            allow,
            f"Prediction updates the batch statistics {listing(moving, 4)}, so their layers are "
            f"still in training mode, and a row's output depends on its batch. {_advice(adapter)} "
            f"To keep them in inference mode throughout, pass {_inference(adapter, moving)}.",
        )
    drawn = [mask for mask in evidence.masks(outputs) if _is_in_module(adapter, mask)]
    if not samples and (masks := trace.of_module(evidence.masks(preds) + drawn)):
        where = f" (at {line})" if (line := source_of(masks)) else ""
        refuse(
            "dropout",
            allow,
            f"Prediction still runs dropout{where}, so the module is not in inference mode. "
            f"{_advice(adapter)} A layer that inference= names never drops. For Monte Carlo "
            "dropout, pass predict(seed=).",
        )


def _check_statistics(trace: _Trace, steps: Steps, state: TrainState) -> None:
    if state.states is None:
        return
    adapter = steps.adapter
    states = {path: leaf for path, leaf in by_path(state.states).items() if is_float(leaf)}
    statistics = statistics_by_layer(state.states, adapter.layer_path)
    followed = {path for own in statistics.values() for path in own}
    leaves, report = trace.marks(state, evidence := Evidence(bool(states)), followed)
    outputs = union(jax.tree.leaves(report.values))
    kept = by_path(_like(state, leaves).states)
    left = kept if report.states is None else by_path(report.states)
    moved = {p for p in kept if left[p] & DATA or any(evidence.sums(DIRECT, kept[p]))}
    held = steps.recipe.freeze.held(state.params, state.states)

    def stop(paths: Iterable[str], message: str) -> None:
        if paths := sorted(paths):
            text = message.format(listing(paths, 4), _inference(adapter, paths), _advice(adapter))
            refuse("batch_statistics", steps.recipe.allow, text)

    stop(
        _by_batch(evidence, {path: states[path] for path in held & states.keys()}, left, outputs),
        "The statistics {0} are frozen, but their layers still normalise by the batch in training, "
        "so prediction would see other features. Put those layers in inference mode with {1}, or "
        "leave them unfrozen.",
    )
    changed = moved if report.states is None else _changed(trace, state) | moved
    _refuse_lost(steps, True, changed | held)
    still = set(filter(adapter._info().is_overwritten, states)) - held
    if still and still.isdisjoint(moved):
        refuse(
            "lost_state",
            steps.recipe.allow,
            f"The train_step leaves the fp8 scales {listing(sorted(still), 2)} at their first "
            "values. Call super().train_step, or replace them with their gradients.",
        )
    for own in _learning(steps, state).values():
        used = [path for path in own if evidence.reaches(path, APPLIED, outputs)]
        is_norm = len(used) > 1 or any(is_named_statistic(adapter.layer_path(p)) for p in used)
        is_still = is_norm and (moved | held).isdisjoint(own)
        stop(
            own if is_still and not _is_kept_on_purpose(adapter, own.values()) else (),
            "Training leaves the batch statistics {0} untouched, so their layers are not in "
            "training mode. {2} If they should stay as they are, freeze them, or pass {1}.",
        )
    unstored = set(evidence.sums(APPLIED, outputs))
    unstored -= set(evidence.sums(DIRECT, union([*left.values(), *kept.values()])))
    for own in statistics.values() if unstored else ():
        is_idle = not any(p in moved or evidence.reaches(p, READ, outputs) for p in own)
        fitting = (evidence.sums(APPLIED, outputs, a) for a in own.values() if a.size > 1)
        stop(
            own if is_idle and any(map(unstored.intersection, fitting)) else (),
            "Training normalises by the batch but never updates the statistics {0}, which "
            "prediction runs on. Let the module or the loss return its new state, and call the "
            "module outside any JAX transform. To train on them as they are, pass {1}.",
        )


def _is_kept_on_purpose(adapter: Adapter, statistics: Iterable[jax.Array]) -> bool:
    """Whether statistics were learnt before, and no flag could be the mode: a way to fine-tune."""
    has_flags = _arguments(adapter) or adapter._get_calling().seen.flags
    return not has_flags and any(leaf.min() != leaf.max() for leaf in statistics)


def _changed(trace: _Trace, state: TrainState) -> set[str]:
    """The states that the module does not give back as they came, such as a counter."""
    jaxpr, given = trace.jaxpr.jaxpr, {id(variable) for variable in trace.jaxpr.jaxpr.invars}
    report = _like(trace.shapes, jaxpr.outvars)[1]
    return {path for path, variable in by_path(report.states).items() if id(variable) not in given}


def _by_batch(
    evidence: Evidence, states: dict[str, Any], new: dict[str, int], out: int
) -> set[str]:
    """The states that take in a statistic of the batch by which the outputs are normalised."""
    applied = set(evidence.sums(APPLIED, out))
    stored = {path: evidence.sums(DIRECT, new[path], states[path]) for path in states.keys() & new}
    return {path for path, sums in stored.items() if applied.intersection(sums)}


def _learning(steps: Steps, state: TrainState) -> dict[str, dict[str, Any]]:
    """The statistics of the normalisation layers that are meant to train, by layer.

    Such a layer has params of the same shape. Without them, a mean only scales the inputs.
    """
    adapter, recipe, params = steps.adapter, steps.recipe, by_path(state.params)
    if not (statistics := statistics_by_layer(state.states, adapter.layer_path)):
        return {}
    calling, frozen = adapter._get_calling(), adapter._info().frozen(state.params)
    sizes: dict[str, list[int]] = {layer_of(path): [] for path in params}
    for path in recipe.freeze.trainable(state.params) - recipe.constants.stopped:
        sizes[layer_of(path)].append(params[path].size)

    def learns(layer: str, own: dict[str, Any]) -> bool:
        if layer not in sizes:
            return any("batch_stats/" in path for path in own) and not calling.is_frozen(layer)
        # The whole module has other params too, so there it takes both a scale and a bias.
        return sum(map(sizes[layer].count, {leaf.size for leaf in own.values()})) > (not layer)

    return {
        layer: own
        for layer, own in statistics.items()
        if learns(layer, own) and frozen.isdisjoint(own) and not calling.in_inference(layer)
    }


def _refuse_lost(steps: Steps, training: bool, kept: set[str]) -> None:
    """A call inside a transform loses nothing that another call of the same step keeps."""
    lost = {path for path, mode in steps.adapter._get_calling().seen.lost if mode == training}
    if lost := lost - kept:
        refuse(
            "lost_state",
            steps.recipe.allow,
            "The loss calls the module only inside a JAX transform (jit, vmap, scan, checkpoint "
            f"or grad), from where its changes to {listing(sorted(lost), 4)} cannot be kept. Call "
            "it once outside the transform. For jax.checkpoint, pass Model(..., remat=True).",
        )


def _is_in_module(adapter: Adapter, mask: JaxprEqn) -> bool:
    """Whether the module that a loss calls drew a mask, and not the loss itself."""
    code = adapter._get_calling().seen.code
    traceback: Any = mask.source_info.traceback
    return any(
        (frame.file_name, frame.function_start_line) in code
        or (frame.file_name == module_for_loss.__file__ and frame.function_name.endswith("make"))
        for frame in (traceback.frames if traceback else ())
    )


def _arguments(adapter: Adapter) -> dict[str, bool]:
    signature = adapter.input_signature() or inspect.Signature()
    return {p.name: p.default for p in signature.parameters.values() if isinstance(p.default, bool)}


def _possible_modes(adapter: Adapter) -> dict[str, bool]:
    """The booleans that may keep dropout off. An attribute such as `use_dropout` is a setting."""
    seen = adapter._get_calling().seen
    own = {
        name: value
        for name, value in seen.flags.items()
        if LIKE_A_MODE.search(name) or (seen.has_dropout and not _SETTING.search(name))
    }
    return {} if seen.takes_mode else own | _arguments(adapter)


def _check_dropout_is_on(
    trace: _Trace,
    steps: Steps,
    state: TrainState,
    batch: Batch,
    before: preprocess.Preprocess | None,
) -> None:
    """If training runs no dropout, refuse a flag that would start it when taken for the mode."""
    adapter, objective = steps.adapter, steps.recipe.objective

    def drops(trace: _Trace | None) -> bool:
        if trace is None or not trace.draws:
            return False
        _, report = trace.marks(state, evidence := Evidence(False))
        masks = trace.of_module(evidence.masks(union(jax.tree.leaves(report))))
        return any(not objective.calls_module or _is_in_module(adapter, m) for m in masks)

    if not (flags := _possible_modes(adapter)) or drops(trace):
        return
    for flag, value in flags.items():
        meaning = "deterministic" if value else "training"

        def loss(state: TrainState, batch: Batch, wish: Any = (flag, meaning)) -> PyTree:
            other = with_calling(
                adapter, inject=dict([*adapter._get_calling().inject.items(), wish])
            )
            batch = batch if before is None else before.sample(batch, True)
            return None, Forward(other, objective, state, batch, True).loss(state.params)

        if drops(_traced(loss, state, batch)):
            refuse(
                "dropout",
                steps.recipe.allow,
                f"The flag {flag!r} keeps the module's dropout off in training too. If it sets "
                f"the mode, pass Model(..., inject={{{flag!r}: {meaning!r}}}).",
            )


def _advice(adapter: Adapter) -> str:
    """How to name the flag that sets the mode, with those that it could be."""
    flags = list(dict.fromkeys([*_arguments(adapter), *sorted(adapter._get_calling().seen.flags)]))
    return (
        f"Name the flag that sets the mode{f' (of {listing(flags, 8)})' if flags else ''}, as in "
        f"Model(..., inject={{{[*flags, 'my_flag'][0]!r}: 'training'}}), or with 'deterministic' "
        "if it is True in inference."
    )


def _inference(adapter: Adapter, paths: list[str]) -> str:
    """The argument that puts the layer of the first state in inference mode."""
    layer, known = layer_of(adapter.layer_path(paths[0])), adapter._get_calling().seen.layers
    layer = next((one for one in (layer, *above(layer)) if one in known), "")
    return f"Model(..., inference={layer or '*'!r})"


_ENOUGH_ROWS = 8


class PrecisionChecks:
    """Looks at a model's inputs, until a batch with enough rows to judge by has passed."""

    def __init__(self, precision: str | None, processes: int) -> None:
        is_half = precision in ("bfloat16", "float16")
        self._dtype = jnp.dtype(precision) if is_half and processes == 1 else None

    def check(self, program: Program, state: StateStore, batch: Batch) -> None:
        if self._dtype is not None:
            _check_inputs(program.traced, state, batch, self._dtype)
            self._dtype = None if count_rows(batch) >= _ENOUGH_ROWS else self._dtype


def _check_inputs(traced: Traced[Any], state: StateStore, batch: Batch, dtype: np.dtype) -> None:
    """Only values show which columns meet a product, so the step is run as far as the first."""
    inputs, jaxpr = by_path(Batch(batch.x)), traced.jaxpr
    at_risk = {path: _at_risk(np.asarray(leaf), dtype) for path, leaf in inputs.items()}
    if not any(marks := [int(len(at_risk.get(path, ())) > 0) for path in by_path(batch)]):
        return
    if jaxpr is None:
        with contextlib.suppress(Exception):  # An eager module may read its values in Python.
            jaxpr = traced.again(traced.batch_shapes).jaxpr
    casts = _first_casts(jaxpr, [0] * len(state.paths) + marks + [0], dtype) if jaxpr else ()
    if jaxpr is None or not casts:
        return
    sizes, seen = np.unique(np.concatenate(list(at_risk.values()))), [np.float32(0)]

    def watched(equation: JaxprEqn, operands: Values) -> Values:
        size = jnp.abs(jnp.asarray(operands[0], jnp.float32))
        is_at_risk = jnp.isin(size, sizes, method="binary_search")
        jax.debug.callback(seen.append, size.max(where=is_at_risk, initial=0))
        return bind(equation, operands)

    def run(leaves: Leaves, batch: Batch) -> None:
        rule = RewriteRule(lambda equation: id(equation) in casts, watched)
        evaluate(jaxpr, rule, *leaves, *jax.tree.leaves(traced.arrived(batch)), jnp.int32(0))

    state.call(jax.jit(run), traced.split.sent(batch))
    jax.effects_barrier()
    value = max(map(float, seen))
    for path in (path for path, values in at_risk.items() if value in values):
        rounded = float(jnp.asarray(value).astype(dtype))
        other = f"If that does no harm, round them yourself: x.astype(jnp.{dtype}).astype(float)."
        other = "Or pass precision='bfloat16'." if np.isinf(rounded) else other
        raise ValueError(
            f"{path} holds {value:.10g}, which reaches a matrix product unscaled, where "
            f"{dtype} makes it {rounded:.10g}. Standardize such features first, as in "
            f"x = (x - x.mean(0)) / x.std(0), or give that layer precision='highest'. {other}"
        )


def _at_risk(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """For each column that would be spoiled, the size of its largest value that changes.

    That is one that overflows, or one of whole numbers, such as years, whose differences rounding
    blurs. Other numbers may lie close together only because the batch is a stretch of a series.
    """
    if array.dtype.kind not in "fiu" or array.itemsize == 1 or not array.size:
        return np.empty(0)
    columns = array.astype(np.float32).reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        errors = columns.astype(dtype).astype(np.float32) - columns
        noise, spread = np.sqrt(np.square(errors).mean(0)), columns.std(0, np.float64)
    share = 0.02 if len(columns) >= _ENOUGH_ROWS else 0.5  # A few values may be close by chance.
    is_blurred = (columns == np.floor(columns)).all(0) & (spread > 0) & (noise > share * spread)
    largest = np.abs(columns).max(0, where=np.abs(errors) > 0, initial=0)
    return largest[is_blurred | np.isinf(errors).any(0)]


def _first_casts(jaxpr: ClosedJaxpr, marks: list[int], dtype: np.dtype) -> set[int]:
    """The casts to `dtype` that marked values reach before any product, and not as indices."""
    found = set()

    def rule(equation: JaxprEqn, given: list[int]) -> int | None:
        name = equation.primitive.name
        if name == "convert_element_type" and equation.params["new_dtype"] == dtype:
            found.add(id(equation))
            return 0
        if name in ("gather", "dynamic_slice"):
            return given[0]
        return 0 if name in (*PRODUCTS, "eq", "ne", "lt", "le", "gt", "ge") else None

    flow(jaxpr, marks, rule)
    return found
