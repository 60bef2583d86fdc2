"""Refusing a mode that did not reach the module, from what its traced steps do."""

import inspect
import re
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._core import lending, scopes
from adapters._core.batch import Batch
from adapters._core.contract import Adapter, calling_of, declared_by, frozen_by
from adapters._core.errors import listing
from adapters._core.jaxprs import equations, flow, source_of, union
from adapters._core.names import LIKE_A_MODE
from adapters._core.paths import above, by_path
from adapters._core.refusals import refuse
from adapters._core.statistics import is_named_statistic, layer_of, statistics_by_layer
from adapters._core.trees import PyTree, is_float, shapes_of
from adapters._core.wrapping import with_calling
from adapters._runtime.live_state import LiveState, changes
from adapters._runtime.mode_evidence import (
    APPLIED,
    DATA,
    DIRECT,
    INPUTS,
    NOISE,
    PARAMS,
    READ,
    STATES,
    Evidence,
)
from adapters._runtime.programs import PredictProgram, Program, TestProgram
from adapters._runtime.training import TrainProgram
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

    def check(self, program: Program, steps: Steps, live: LiveState, samples: bool) -> None:
        """`samples` says that the caller wants random predictions."""
        kind, traced, passed = type(program), program.traced, self._passed.setdefault(steps, set())
        if (kind, samples) in passed:
            return
        with live.borrowed() as present:
            state = shapes_of(present)
        batch, seen = traced.batch_shapes, calling_of(steps.adapter).seen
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
        exempt = scopes.within(self.jaxpr, preprocess.SCOPE) if masks else set()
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
    still = set(filter(declared_by(adapter).is_overwritten, states)) - held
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
    has_flags = _arguments(adapter) or calling_of(adapter).seen.flags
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
    calling, frozen = calling_of(adapter), frozen_by(adapter, state.params)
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
    lost = {path for path, mode in calling_of(steps.adapter).seen.lost if mode == training}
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
    code = calling_of(adapter).seen.code
    traceback: Any = mask.source_info.traceback
    return any(
        (frame.file_name, frame.function_start_line) in code
        or (frame.file_name == lending.__file__ and frame.function_name.endswith("make"))
        for frame in (traceback.frames if traceback else ())
    )


def _arguments(adapter: Adapter) -> dict[str, bool]:
    signature = adapter.input_signature() or inspect.Signature()
    return {p.name: p.default for p in signature.parameters.values() if isinstance(p.default, bool)}


def _possible_modes(adapter: Adapter) -> dict[str, bool]:
    """The booleans that may keep dropout off. An attribute such as `use_dropout` is a setting."""
    seen = calling_of(adapter).seen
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
            other = with_calling(adapter, inject=dict([*calling_of(adapter).inject.items(), wish]))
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
    flags = list(dict.fromkeys([*_arguments(adapter), *sorted(calling_of(adapter).seen.flags)]))
    return (
        f"Name the flag that sets the mode{f' (of {listing(flags, 8)})' if flags else ''}, as in "
        f"Model(..., inject={{{[*flags, 'my_flag'][0]!r}: 'training'}}), or with 'deterministic' "
        "if it is True in inference."
    )


def _inference(adapter: Adapter, paths: list[str]) -> str:
    """The argument that puts the layer of the first state in inference mode."""
    layer, known = layer_of(adapter.layer_path(paths[0])), calling_of(adapter).seen.layers
    layer = next((one for one in (layer, *above(layer)) if one in known), "")
    return f"Model(..., inference={layer or '*'!r})"
