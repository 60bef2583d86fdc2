"""Checks on a model's traced steps: that its mode reaches it, and that its inputs suit 16 bits."""

import contextlib
import functools
import inspect
import math
import re
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from adapters._core import trees
from adapters._core.batch import Batch, count_rows
from adapters._core.call_config import LIKE_A_MODE
from adapters._core.errors import listing, refuse
from adapters._core.paths import above, by_path
from adapters._core.trees import PyTree, is_float, layer_of, shapes_of
from adapters._core.wrapper import with_calling
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import (
    MATMULS,
    equations,
    flow,
    is_sampler,
    shape_of,
    source_of,
    union,
)
from adapters._jaxpr.rewrite import RewriteRule, Values, bind, evaluate
from adapters._runtime.programs import PredictProgram, Program, TrainProgram
from adapters._runtime.state_store import Leaves, StateStore, changes
from adapters._runtime.traced_step import Traced
from adapters._scoring import module_for_loss
from adapters._step import preprocess
from adapters._step.forward import Forward
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps

_SETTING = re.compile(r"^(use|has|with|add|apply|enable)_|drop")


class ModeChecks:
    """Looks at each kind of step until it has passed, and again when the steps are made anew."""

    def __init__(self, before: preprocess.Preprocess | None) -> None:
        self._preprocess = before
        self._passed = weakref.WeakKeyDictionary[Steps, set[tuple[type, bool]]]()

    def check(self, program: Program, steps: Steps, store: StateStore, samples: bool) -> None:
        """`samples` says that the caller wants random predictions."""
        kind, traced, passed = type(program), program.traced, self._passed.setdefault(steps, set())
        if (kind, samples) in passed:
            return
        with store.locked() as present:
            modes = _Modes(steps, shapes_of(present))
        seen, batch = modes.calling.seen, traced.batch_shapes
        if seen.unlogged and kind is not PredictProgram:
            modes.refuse_lost_state(
                f"The module updates its own metrics {listing(sorted(seen.unlogged))}, which would "
                "not be logged: only a keras.metrics.Mean is. Pass them in metrics= instead."
            )
        trace = None if traced.jaxpr is None else _Trace(traced.jaxpr, traced.shapes)
        # Whoever debugs eagerly expects real arrays, so a module is traced only if it has a mode.
        if not trace and (modes.state.states is not None or seen.has_dropout or seen.takes_key):
            trace = _try_trace(traced.flat_step, jax.tree.leaves(modes.state), batch)
        if trace and kind is TrainProgram:
            with store.locked() as present:
                _Modes(steps, present).check_statistics(trace)
            modes.check_dropout_is_on(trace, batch, self._preprocess)
        elif trace:
            modes.check_inference(trace, samples)
        passed.add((kind, samples))


def check_prediction(steps: Steps, state: TrainState, batch: Batch) -> None:
    """Refuse what `predict` would."""

    def step(state: TrainState, batch: Batch, number: jax.Array) -> PyTree:
        preds, states = steps.predict(state, Batch(batch.x))
        return changes(state, states, steps.step_config.allow), preds

    if trace := _try_trace(step, state := shapes_of(state), batch):
        _Modes(steps, state).check_inference(trace, False)


# What a value is made from. The bits above these belong to the sources that `Evidence` follows.
INPUTS, PARAMS, STATES, NOISE, _UNIFORM = (1 << bit for bit in range(5))
DATA = INPUTS | PARAMS | NOISE
DIRECT, APPLIED, READ = 1, 2, 4
"""How a source reaches a value: through no sum; as a mask or a statistic; in any way."""

_THRESHOLDS = ("lt", "le", "gt", "ge", "floor")
_SUMS = ("reduce_sum", "reduce_max", "reduce_min", *MATMULS)
_NORMALISING = {"sub": 1, "div": 1, "sqrt": 0, "rsqrt": 0}  # The operand that is the statistic.


class Evidence:
    """A rule for `flow` that follows coins, sums over the batch, and chosen states.

    A coin is a Bernoulli draw whose odds depend on no input or weight. It is dropout once it masks
    an activation. A sum or a state is a statistic once it centres or scales something.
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

    def by_batch(self, states: dict[str, Any], new: dict[str, int], outputs: int) -> set[str]:
        """The states that take in a statistic of the batch by which the outputs are normalised."""
        applied, paths = set(self.sums(APPLIED, outputs)), states.keys() & new
        return {p for p in paths if applied.intersection(self.sums(DIRECT, new[p], states[p]))}

    def rule(self, equation: JaxprEqn, marks: list[int]) -> int | None:
        name, mark = equation.primitive.name, union(marks)
        if name in _THRESHOLDS and is_float(equation.invars[0].aval):
            is_coin = sorted(marks) in ([_UNIFORM], [0, _UNIFORM])
            return self._coin(equation) if is_coin else mark & ~self._direct_others
        if is_sampler(equation):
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
        follows = self._follows_sums and mark & (DATA | _UNIFORM)
        if not follows or (is_by_row and equation.primitive.name != "psum"):
            return 0
        self._sums[id(equation)] = math.prod(shape_of(equation.outvars[0]))
        return self.follow(id(equation))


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

    def changed_states(self) -> set[str]:
        """In training, those that the module does not give back as they came, such as a counter."""
        given = set(map(id, self.jaxpr.jaxpr.invars))
        report = _like(self.shapes, self.jaxpr.jaxpr.outvars)[1]
        return {path for path, result in by_path(report.states).items() if id(result) not in given}

    def of_module(self, masks: list[JaxprEqn]) -> list[JaxprEqn]:
        """The masks that `preprocess` did not draw. Hiding tokens looks just like dropout."""
        exempt = analysis.within(self.jaxpr, preprocess.SCOPE) if masks else set()
        return [mask for mask in masks if id(mask) not in exempt]


def _like(tree: PyTree, leaves: Iterable[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _try_trace(step: Callable[..., PyTree], state: PyTree, batch: Batch) -> _Trace | None:
    """None if the step needs real arrays. Any other fault shows where the step itself runs."""
    with contextlib.suppress(Exception):
        trace = jax.make_jaxpr(lambda *given: step(*given), return_shape=True)
        return _Trace(*trace(state, batch, jnp.int32(0)))
    return None


class _Modes:
    """The checks that training mode and inference mode reach the module of these steps."""

    def __init__(self, steps: Steps, state: TrainState) -> None:
        self.adapter, self.config, self.state = steps.adapter, steps.step_config, state
        self.calling, self.layer_path = steps.adapter._get_calling(), steps.adapter.layer_path
        self.statistics = trees.statistics_by_layer(state.states, self.layer_path)

    def check_inference(self, trace: _Trace, samples: bool) -> None:
        state, is_changing = self.state, bool(trace.shapes[0])
        paths = [path.removeprefix("states").removeprefix("/") for path in by_path(state)]
        self._refuse_transformed(False, {paths[place] for place in trace.shapes[0]})
        if not (is_changing or trace.draws):
            return
        changed, result = trace.marks(state, evidence := Evidence(is_changing))
        is_report = isinstance(result, Report)
        preds = union(jax.tree.leaves(result.preds if is_report else result))
        outputs = preds | union(jax.tree.leaves(result.values) if is_report else [])
        new = {paths[place]: mark for place, mark in changed.items()}
        named = filter(self._is_named, (path for own in self._learning() for path in own))
        updated = {path for path in named if new.get(path, 0) & INPUTS}
        self._refuse_statistics(
            updated | evidence.by_batch(by_path(state.states), new, outputs),
            "Prediction updates the batch statistics {paths}, so their layers are still in "
            "training mode, and a row's output depends on its batch. {advice} To keep them in "
            "inference mode throughout, pass {inference}.",
        )
        drawn = list(filter(self._is_in_module, evidence.masks(outputs)))
        if not samples and (masks := trace.of_module(evidence.masks(preds) + drawn)):
            where = f" (at {line})" if (line := source_of(masks)) else ""
            message = (
                f"Prediction still runs dropout{where}, so the module is not in inference mode. "
                f"{self._advice()} A layer that inference= names never drops. For Monte Carlo "
                "dropout, pass predict(seed=)."
            )
            refuse("dropout", self.config.allow, message)

    def check_statistics(self, trace: _Trace) -> None:
        """Check a training step. This reads the values of the states."""
        if (state := self.state).states is None:
            return
        states = {path: leaf for path, leaf in by_path(state.states).items() if is_float(leaf)}
        followed = {path for own in self.statistics.values() for path in own}
        leaves, report = trace.marks(state, evidence := Evidence(bool(states)), followed)
        outputs = union(jax.tree.leaves(report.values))
        kept = by_path(_like(state, leaves).states)
        left = kept if report.states is None else by_path(report.states)
        moved = {p for p in kept if left[p] & DATA or any(evidence.sums(DIRECT, kept[p]))}
        held = self.config.freeze.held(state.params, state.states)
        self._refuse_statistics(
            evidence.by_batch({path: states[path] for path in held & states.keys()}, left, outputs),
            "The statistics {paths} are frozen, but their layers still normalise by the batch in "
            "training, so prediction would see other features. Put those layers in inference mode "
            "with {inference}, or leave them unfrozen.",
        )
        self._refuse_transformed(True, trace.changed_states() | moved | held)
        scales = set(filter(self.adapter._info().is_overwritten, states)) - held
        if scales and scales.isdisjoint(moved):
            self.refuse_lost_state(
                f"The train_step leaves the fp8 scales {listing(sorted(scales), 2)} at their first "
                "values. Call super().train_step, or replace them with their gradients."
            )
        for own in self._learning():
            used = [path for path in own if evidence.reaches(path, APPLIED, outputs)]
            is_norm = len(used) > 1 or any(map(self._is_named, used))
            if is_norm and (moved | held).isdisjoint(own) and not self._is_fine_tuning(own):
                self._refuse_statistics(
                    own,
                    "Training leaves the batch statistics {paths} untouched, so their layers are "
                    "not in training mode. {advice} If they should stay as they are, freeze them, "
                    "or pass {inference}.",
                )
        unstored = set(evidence.sums(APPLIED, outputs))
        unstored -= set(evidence.sums(DIRECT, union([*left.values(), *kept.values()])))
        for own in self.statistics.values() if unstored else ():
            is_idle = not any(p in moved or evidence.reaches(p, READ, outputs) for p in own)
            fitting = (evidence.sums(APPLIED, outputs, a) for a in own.values() if a.size > 1)
            self._refuse_statistics(
                own if is_idle and any(map(unstored.intersection, fitting)) else (),
                "Training normalises by the batch but never updates the statistics {paths}, which "
                "prediction runs on. Let the module or the loss return its new state, and call the "
                "module outside any JAX transform. To train on them as they are, pass {inference}.",
            )

    def check_dropout_is_on(
        self, trace: _Trace, batch: Batch, before: preprocess.Preprocess | None
    ) -> None:
        """If training runs no dropout, refuse a flag that would start it if taken for the mode."""
        objective, seen = self.config.objective, self.calling.seen

        def drops(trace: _Trace | None) -> bool:
            if trace is None or not trace.draws:
                return False
            _, report = trace.marks(self.state, evidence := Evidence(False))
            masks = trace.of_module(evidence.masks(union(jax.tree.leaves(report))))
            return any(not objective.calls_module or self._is_in_module(mask) for mask in masks)

        def loss(mode: dict[str, str], state: TrainState, batch: Batch, _: jax.Array) -> PyTree:
            other = with_calling(self.adapter, inject={**self.calling.inject, **mode})
            batch = batch if before is None else before.sample(batch, True)
            return None, Forward(other, objective, state, batch, True).loss(state.params)

        flags = {  # An attribute such as `use_dropout` is a setting, and no mode.
            name: value
            for name, value in seen.flags.items()
            if LIKE_A_MODE.search(name) or (seen.has_dropout and not _SETTING.search(name))
        }
        if seen.takes_mode or not (flags := flags | self._boolean_arguments()) or drops(trace):
            return
        for flag, value in flags.items():
            mode = {flag: "deterministic" if value else "training"}
            if drops(_try_trace(functools.partial(loss, mode), self.state, batch)):
                message = (
                    f"The flag {flag!r} keeps the module's dropout off in training too. If it sets "
                    f"the mode, pass Model(..., inject={mode})."
                )
                refuse("dropout", self.config.allow, message)

    def refuse_lost_state(self, message: str) -> None:
        refuse("lost_state", self.config.allow, message)

    def _refuse_transformed(self, training: bool, kept: set[str]) -> None:
        """A call inside a transform loses nothing that another call of the same step keeps."""
        if lost := {path for path, mode in self.calling.seen.lost if mode == training} - kept:
            self.refuse_lost_state(
                "The loss calls the module only inside a JAX transform (jit, vmap, scan, "
                f"checkpoint or grad), from where its changes to {listing(sorted(lost), 4)} cannot "
                "be kept. Call it once outside the transform. For jax.checkpoint, pass "
                "Model(..., remat=True)."
            )

    def _refuse_statistics(self, paths: Iterable[str], message: str) -> None:
        """Refuse these states, if any. `{inference}` puts the first one's layer in that mode."""
        if paths := sorted(paths):
            layer = layer_of(self.layer_path(paths[0]))
            known = (one for one in (layer, *above(layer)) if one in self.calling.seen.layers)
            fix = f"Model(..., inference={next(known, '') or '*'!r})"
            text = message.format(paths=listing(paths, 4), inference=fix, advice=self._advice())
            refuse("batch_statistics", self.config.allow, text)

    def _advice(self) -> str:
        """How to name the flag that sets the mode, with those that it could be."""
        flags = list(dict.fromkeys([*self._boolean_arguments(), *sorted(self.calling.seen.flags)]))
        return (
            f"Name the flag that sets the mode{f' (of {listing(flags, 8)})' if flags else ''}, as "
            f"in Model(..., inject={{{[*flags, 'my_flag'][0]!r}: 'training'}}), or with "
            "'deterministic' if it is True in inference."
        )

    def _boolean_arguments(self) -> dict[str, bool]:
        parameters = (self.adapter.input_signature() or inspect.Signature()).parameters
        return {name: p.default for name, p in parameters.items() if isinstance(p.default, bool)}

    def _is_named(self, path: str) -> bool:
        return trees.is_named_statistic(self.layer_path(path))

    def _is_fine_tuning(self, statistics: dict[str, jax.Array]) -> bool:
        """Whether statistics were learnt before, and no flag could be the mode that holds them."""
        has_flags = self._boolean_arguments() or self.calling.seen.flags
        return not has_flags and any(leaf.min() != leaf.max() for leaf in statistics.values())

    def _learning(self) -> Iterator[dict[str, Any]]:
        """The statistics of each normalisation layer that is meant to train.

        Such a layer has params of the same shape. Without them, a mean only scales the inputs.
        """
        if not self.statistics:
            return
        params, frozen = by_path(self.state.params), self.adapter._info().frozen(self.state.params)
        sizes: dict[str, list[int]] = {layer_of(path): [] for path in params}
        for path in self.config.freeze.trainable(self.state.params) - self.config.constants.stopped:
            sizes[layer_of(path)].append(params[path].size)
        for layer, own in self.statistics.items():
            if layer in sizes:  # The whole module has other params too, so it needs two that fit.
                learns = sum(map(sizes[layer].count, {a.size for a in own.values()})) > (not layer)
            else:
                learns = any("batch_stats/" in p for p in own) and not self.calling.is_frozen(layer)
            if learns and frozen.isdisjoint(own) and not self.calling.in_inference(layer):
                yield own

    def _is_in_module(self, mask: JaxprEqn) -> bool:
        """Whether the module that a loss calls drew a mask, and not the loss itself."""
        traceback: Any = mask.source_info.traceback
        return any(
            (f.file_name, f.function_start_line) in self.calling.seen.code
            or (f.file_name == module_for_loss.__file__ and f.function_name.endswith("make"))
            for f in (traceback.frames if traceback else ())
        )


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
    """Only values show which columns meet a matmul, so the step is run as far as the first."""
    inputs, jaxpr = by_path(Batch(batch.x)), traced.jaxpr
    at_risk = {path: _at_risk(np.asarray(leaf), dtype) for path, leaf in inputs.items()}
    if not any(marks := [int(len(at_risk.get(path, ())) > 0) for path in by_path(batch)]):
        return
    if jaxpr is None:
        with contextlib.suppress(Exception):  # An eager module may read its values in Python.
            jaxpr = traced.again(traced.batch_shapes).jaxpr
    if not jaxpr or not (casts := _first_casts(jaxpr, [0] * len(state.paths) + marks + [0], dtype)):
        return
    sizes = np.unique(np.concatenate(list(at_risk.values())))

    def run(leaves: Leaves, batch: Batch) -> jax.Array:
        largest = jax.new_ref(jnp.float32(0))  # A callback would need JAX to have a CPU backend.

        def watched(equation: JaxprEqn, operands: Values) -> Values:
            size = jnp.abs(jnp.asarray(operands[0], jnp.float32))
            is_at_risk = jnp.isin(size, sizes, method="binary_search")
            largest[...] = jnp.maximum(largest[...], size.max(where=is_at_risk, initial=0))
            return bind(equation, operands)

        rule = RewriteRule(lambda equation: id(equation) in casts, watched)
        evaluate(jaxpr, rule, *leaves, *jax.tree.leaves(traced.arrived(batch)), jnp.int32(0))
        return largest[...]

    value = float(state.call(jax.jit(run), traced.split.sent(batch)))
    for path in (path for path, values in at_risk.items() if value in values):
        rounded = float(jnp.asarray(value).astype(dtype))
        other = f"If that does no harm, round them yourself: x.astype(jnp.{dtype}).astype(float)."
        other = "Or pass precision='bfloat16'." if np.isinf(rounded) else other
        raise ValueError(
            f"{path} holds {value:.10g}, which reaches a matmul unscaled, where "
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
    """The casts to `dtype` that marked values reach before any matmul, and not as indices."""
    found = set()

    def rule(equation: JaxprEqn, given: list[int]) -> int | None:
        name = equation.primitive.name
        if name == "convert_element_type" and equation.params["new_dtype"] == dtype:
            found.add(id(equation))
            return 0
        if name in ("gather", "dynamic_slice"):
            return given[0]
        return 0 if name in (*MATMULS, "eq", "ne", "lt", "le", "gt", "ge") else None

    flow(jaxpr, marks, rule)
    return found
