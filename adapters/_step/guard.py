"""The guard that keeps NaNs and infinities out of the state."""

import collections
import contextvars
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr

from adapters._core.devices import is_large, on_cpu
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, States, all_finite, is_inexact, select, widen
from adapters._jaxpr.analysis import equations, flow
from adapters._jaxpr.rewrite import Keep, keep_if, run_selected, selected, trace_change
from adapters._step.optax_special_cases import has
from adapters._step.report import FAULTS, Report
from adapters._step.state import LOWEST_SCALE, TrainState
from adapters._step.trainable import only
from adapters._step.update import StepConfig

Learn = Callable[[TrainState, Params], TrainState]
Leaves = list[jax.Array]

checked_later = contextvars.ContextVar("checked_later", default=False)
"""Set while a step is traced whose caller checks the state itself, after many steps."""

_NO_FAULT, _SMALL = -1, 2**16
_SCREENS = optax.ZeroNansState, optax.ApplyIfFiniteState


class Watched(NamedTuple):
    """The places, among a state's leaves, of what gradients can spoil and of its `states`."""

    learned: list[int]
    states: list[int]

    @classmethod
    def of(cls, config: StepConfig, state: TrainState, paths: Iterable[str]) -> "Watched":
        """An optimizer's scalars may rightly be infinite, and all its arrays if it screens NaNs."""
        leaves, gathers = by_path(state), not has(_SCREENS, state.opt_state)
        learned, states = [], []
        for place, path in enumerate(paths):
            field, is_array = path.partition("/")[0], bool(leaves[path].shape)
            is_gathered = field == "pending" or (field == "opt_state" and is_array)
            if is_inexact(leaves[path]) and (field == "params" or (gathers and is_gathered)):
                learned.append(place)
            elif is_inexact(leaves[path]) and field == "states":
                states += [] if "nonfinite_state" in config.allow else [place]
        return cls(learned, states)

    def fault(self, new: Leaves, old: Leaves) -> jax.Array:
        """The place in `FAULTS` of what is no longer finite, or -1."""
        learned, states = (_stay_finite([new[i] for i in at], [old[i] for i in at]) for at in self)
        return _fault(jnp.array(True), states, learned)


def learn_if_finite(
    config: StepConfig, learn: Learn, state: TrainState, grads: Any, states: States, report: Report
) -> tuple[TrainState, Report]:
    """`learn(state, grads)`, unless the loss, the new `states` or a gradient is not finite.

    The report then has its `fault`, and a loss of NaN for a loop that sees only the logs.
    """
    loss, *others = report.values
    finite = jnp.isfinite(loss)
    if checked_later.get():
        state = selected(finite, lambda state: learn(state, grads), state)
        return state, dataclasses.replace(report, finite=finite, fault=jnp.int32(0))
    kept = _stay_finite(() if "nonfinite_state" in config.allow else states, state.states)
    state, sound = _if_sound(config, finite & kept, learn, state, grads)
    fault, loss = _fault(finite, kept, sound), jnp.where(~finite | (kept & sound), loss, jnp.nan)
    return state, dataclasses.replace(report, values=[loss, *others], finite=fault < 0, fault=fault)


def learn_unless(
    skip: jax.Array, config: StepConfig, learn: Learn, state: TrainState, grads: Any, report: Report
) -> tuple[TrainState, Report]:
    """`learn(state, grads)` for a run that goes on after a batch that it must `skip`."""
    finite = jnp.isfinite(report.values[0])
    if state.loss_scale is not None and not config.skips:  # No scale can mend this.
        finite &= ~skip | (state.loss_scale.factor > LOWEST_SCALE)
    state = selected(applied := finite & ~skip, lambda state: learn(state, grads), state)
    return state, dataclasses.replace(report, finite=finite, applied=applied)


def overflowed(grads: Params, states: States, old: TrainState) -> jax.Array:
    """Whether a state is no longer finite, or a gradient is not once an optimizer squares it."""
    return ~(all_finite(jax.tree.map(jnp.square, widen(grads))) & _stay_finite(states, old.states))


def result_is_finite(config: StepConfig, new: TrainState, old: TrainState) -> jax.Array:
    """For a step whose gradients we do not see: whether all that was finite still is."""
    if checked_later.get():
        return jnp.array(True)
    return Watched.of(config, old, by_path(old)).fault(*map(jax.tree.leaves, (new, old))) < 0


def _is_sound(grad: jax.Array, of_large_state: bool) -> jax.Array:
    """Whether a gradient is finite, and small enough for an optimizer to square."""
    if of_large_state and on_cpu() and grad.ndim > 1 and not _is_split(grad):
        grad = grad @ jnp.ones(grad.shape[-1], grad.dtype)  # Much faster on a CPU than a sum.
    return jnp.isfinite(jnp.square(grad.sum()))


def _if_sound(
    config: StepConfig, allowed: jax.Array, learn: Learn, state: TrainState, grads: Params
) -> tuple[TrainState, jax.Array]:
    """The state after `learn` if that is `allowed` and sound, and whether it is sound."""
    structure: Any = jax.tree.structure(state)
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        new = learn(state, grads) if allowed else state
    else:
        program, given = trace_change(learn, state, grads), jax.tree.leaves((state, grads))
        if not (has(_SCREENS, state.opt_state) or _looks_for_nans(program)):
            trainable = only(state.params, config.freeze.trainable(state.params))
            large = is_large((trainable, state.opt_state))
            each = [_is_sound(grad, large) for grad in jax.tree.leaves(widen(grads))]
            if large:
                leaves = _weight_by_weight(program, given, list(by_path(state)), allowed, each)
            else:
                keeps = [keep_if(allowed & _all(each))] * structure.num_leaves
                leaves = run_selected(program, given, keeps)
            return structure.unflatten(leaves), _all(each)
        new = structure.unflatten(jax.core.eval_jaxpr(program.jaxpr, program.consts, *given))
    sound = result_is_finite(config, new, state)
    return select(allowed & sound, new, state), sound


def _weight_by_weight(
    program: ClosedJaxpr, given: Leaves, paths: list[str], allowed: jax.Array, each: Leaves
) -> Leaves:
    """Update a large state. To wait for all its gradients would be to hold them all at once.

    A weight waits only for the gradients that it is made from, so one whose own are sound takes the
    step. The optimizer's arrays wait for none: each number stays as it was unless it is finite.
    """
    marks = flow(program, [0] * len(paths) + [1 << place for place in range(len(each))])

    def if_finite(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(allowed & (jnp.isfinite(new) | ~jnp.isfinite(old)), new, old)

    @functools.cache
    def if_sound(mark: int) -> Keep:
        own = (flag for place, flag in enumerate(each) if not mark or mark >> place & 1)
        return keep_if(allowed & _all(own))

    keeps = [
        if_finite if mark and path.startswith(("opt_state/", "pending/")) else if_sound(mark)
        for path, mark in zip(paths, marks, strict=True)
    ]
    return run_selected(program, given, keeps, {i for i, mark in enumerate(marks) if not mark})


def _looks_for_nans(program: ClosedJaxpr) -> bool:
    """Whether an update deals with a NaN gradient itself, as one that calls `nan_to_num` does."""
    return any(
        e.primitive.name == "is_finite" or (e.primitive.name == "ne" and e.invars[0] is e.invars[1])
        for e, _ in equations(program)
    )


def _stay_finite(after: PyTree, before: PyTree) -> jax.Array:
    """Whether all that was finite still is. A running minimum rightly starts out infinite."""
    small, checked = collections.defaultdict(list), list[Any]()
    for new, old in zip(jax.tree.leaves(after), jax.tree.leaves(before), strict=False):
        if new is old or not is_inexact(new):
            continue
        if new.size <= _SMALL and not (_is_split(new) or _is_split(old)):
            small[new.dtype, old.dtype].append((new.ravel(), old.ravel()))
        else:
            checked.append((new, old))
    for alike in small.values():  # Joined, they compile quickly.
        checked.append(tuple(map(jnp.concatenate, zip(*alike, strict=True))))
    return _all((jnp.isfinite(new) | ~jnp.isfinite(old)).all() for new, old in checked)


def _is_split(leaf: jax.Array) -> bool:
    """Whether it lies along an explicit axis of the mesh."""
    return any(jax.typeof(leaf).sharding.spec)


def _all(flags: Iterable[jax.Array]) -> jax.Array:
    """Not a reduction, which the compiler would repeat for each element that it guards."""
    return functools.reduce(operator.and_, flags, jnp.array(True))


def _fault(loss: jax.Array, state: jax.Array, gradient: jax.Array) -> jax.Array:
    fault = jnp.where(gradient, _NO_FAULT, FAULTS.index("gradient"))
    fault = jnp.where(state, fault, FAULTS.index("state"))
    return jnp.where(loss, fault, FAULTS.index("loss")).astype(jnp.int32)
