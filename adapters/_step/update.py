"""The pieces of a training step: gradients, the optimizers and the count."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter
from adapters._core.errors import listing, refuse
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import (
    Params,
    PyTree,
    cast_like,
    conjugate,
    is_inexact,
    select,
    widen,
)
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import Weighted
from adapters._step import optax_special_cases as contracts
from adapters._step.forward import Forward, Outcome
from adapters._step.objective import Objective, total
from adapters._step.optax_special_cases import LossAt
from adapters._step.optimizers import Optimizers
from adapters._step.state import TrainState
from adapters._step.trainable import PROBE, Constants, Freeze, Ties, merge, only, probe, zeroed

# Gradients summed over several batches, to give exactly the gradient of all their rows.
#
# The loss is a sum of weighted means, each over its own total weight, which is known only after
# the last batch. So terms share a sum of gradients only where they are known to share a weight.


class Group(NamedTuple):
    """Sums for the terms that share one weight."""

    grads: Params
    total: jax.Array
    weight: jax.Array


class Pending(NamedTuple):
    """What has been gathered since the last update."""

    batches: jax.Array
    groups: dict[str, Group]


def empty(names: Iterable[str] = (), trainable: Any = None) -> Pending:
    """Nothing gathered yet, with room for these groups."""
    zero, grads = jnp.zeros((), float), jax.tree.map(jnp.zeros_like, widen(trainable))
    return Pending(jnp.zeros((), jnp.int32), dict.fromkeys(names, Group(grads, zero, zero)))


def update_group(terms: Mapping[str, Weighted]) -> dict[str, Weighted]:
    """Merge the terms that share a weight."""
    members: dict[Any, list[str]] = {}
    for name, term in terms.items():
        members.setdefault((term.basis, term.source) if term.basis else name, []).append(name)
    return {
        "+".join(names): Weighted(sum(terms[name].total for name in names), terms[names[0]].weight)
        for names in members.values()
    }


def add(pending: Pending, terms: Mapping[str, Weighted], grads: Mapping[str, Any]) -> Pending:
    """Add one batch. `grads` are those of each group's mean."""
    groups = update_group(terms)

    def one(old: Group, new: Weighted, grad: Params) -> Group:
        summed = jax.tree.map(lambda sum_, g: sum_ + new.weight * g, old.grads, widen(grad))
        return cast_like(Group(summed, old.total + new.total, old.weight + new.weight), old)

    if pending.groups.keys() != groups.keys():
        raise ValueError(
            f"This batch weighs its loss terms as {list(groups)}, but the state has room for "
            f"{list(pending.groups)}. Give every batch of one update the same parts (labels and "
            "weights), and give Trainer.init such a batch too."
        )
    merged = {name: one(pending.groups[name], groups[name], grads[name]) for name in groups}
    return pending._replace(groups=merged)


def mean(pending: Pending) -> tuple[Any, jax.Array]:
    """The gradient and the loss of all that was gathered."""
    groups = list(pending.groups.values())
    scaled = [jax.tree.map(lambda g, w=one.weight: ratio(g, w), one.grads) for one in groups]
    loss = sum(ratio(one.total, one.weight) for one in groups)
    return jax.tree.map(lambda *parts: sum(parts), *scaled), jnp.asarray(loss)


def no_value_fn(params: Params) -> Any:
    """Stands in for the loss function that a line search would call."""
    raise ValueError(
        "This optimizer evaluates the loss again, which needs all the rows at once. "
        "Use accumulate_steps=1 with a larger batch_size."
    )


Decay = float | Callable[[jax.Array], Any] | None


def check(decay: Decay) -> None:
    """Raise unless this is None, a number from 0 up to 1, or a function that starts at one."""
    if decay is None:
        return
    with jax.ensure_compile_time_eval():
        first = float(decay(jnp.int32(0))) if callable(decay) else decay
    is_number = isinstance(first, numbers.Real) and not isinstance(first, bool)
    if not is_number or not 0 <= first <= 1 or decay == 1:
        raise ValueError(
            f"ema={first!r} is not a valid decay. Choose a number from 0 up to but not including "
            "1, such as 0.999, a function of the step that returns one, or None."
        )


def update(average: Params, params: Params, decay: Decay, step: jax.Array) -> Params:
    """Move the average towards the params that update number `step` gave."""
    if decay is None:
        return cast_like(params, average)
    rate = 1 - (decay(step) if callable(decay) else decay)

    def one(average: jax.Array, param: jax.Array) -> jax.Array:
        if not is_inexact(param):
            return param
        # A frozen weight keeps its bits, even an infinite one such as an attention mask.
        moved = jnp.where(param == average, average, average + rate * (param - average))
        return moved.astype(average.dtype)

    return jax.tree.map(one, average, params)


def for_inference(state: TrainState, use_ema: bool) -> Params:
    if use_ema and state.ema_params is not None:
        return cast_like(state.ema_params, state.params)
    return state.params


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """What to score, and how to update. `skips` is `on_nonfinite="skip"`."""

    objective: Objective
    optimizers: Optimizers | None
    freeze: Freeze
    ema: Decay
    use_ema: bool
    accumulate_steps: int
    scales_loss: bool
    skips: bool
    allow: tuple[str, ...]
    constants: Constants = dataclasses.field(default_factory=Constants)

    @property
    def checks_gradients(self) -> bool:
        """Whether a step whose gradient is not finite is left out, and logged as skipped."""
        return self.skips or self.scales_loss

    def require_optimizers(self) -> Optimizers:
        if self.optimizers is None:
            raise ValueError("Training needs an optimizer: Model(..., optimizer=optax.adam(1e-3)).")
        return self.optimizers


def gradients(recipe: StepConfig, forward: Forward) -> tuple[dict[str, Params], Outcome]:
    """The gradient of "loss", or of each group of its terms when they are accumulated."""
    recipe.require_optimizers()
    state = forward.state
    trainable = recipe.freeze.trainable(state.params)
    in_params = _overwritten(forward.adapter, state.params) & trainable
    scales = (
        only(state.params, in_params),
        only(state.states, _overwritten(forward.adapter, state.states)),
    )

    def means(part: Params, scales: PyTree) -> tuple[dict[str, jax.Array], Outcome]:
        scaled = state.replace(states=merge(state.states, scales[1]))
        params = merge(merge(state.params, part), scales[0])
        outcome = dataclasses.replace(forward, state=scaled)(params)
        if not outcome.terms:
            raise ValueError(
                "Training needs a loss. Pass Model(..., loss='mse'), another name or a function, "
                "or call adapters.add_loss in the module."
            )
        if state.pending is None:
            return {"loss": total(outcome.terms)} | probe(outcome), outcome
        groups = update_group(outcome.terms)
        return {name: group.mean() for name, group in groups.items()} | probe(outcome), outcome

    values, vjp, outcome = jax.vjp(
        means, only(state.params, trainable - in_params), scales, has_aux=True
    )
    if not trainable:
        raise ValueError(
            "There is nothing to train: the module has no params, or all are frozen. "
            "A plain function gets its params from Model(..., params=...)."
        )
    scale = 1 if state.loss_scale is None else state.loss_scale.factor

    def seed(name: str) -> dict[str, jax.Array]:
        return {k: jnp.asarray(scale * (k == name), v.dtype) for k, v in values.items()}

    pull_back = jax.jit(lambda seeds: vjp(seeds)[0])  # Traced once, for both its uses.
    constants = recipe.constants.find(forward, pull_back, seed(PROBE))
    grads = {name: zeroed(pull_back(seed(name)), constants) for name in values if name != PROBE}
    grads = conjugate(grads)
    grads = grads if state.loss_scale is None else jax.tree.map(lambda g: g / scale, grads)
    if not jax.tree.leaves(scales):
        return grads, outcome
    whole = {k: jnp.asarray(scale * (k != PROBE), v.dtype) for k, v in values.items()}
    new = jax.tree.map(lambda g, old: jnp.where(g.any(), g, old), vjp(whole)[1], scales)
    if in_params and state.pending is not None:
        refuse(
            "lost_state",
            recipe.allow,
            f"The fp8 scales {listing(sorted(in_params), 2)} need the largest value of all the "
            "batches of an update, but accumulate_steps takes the mean. Use a larger batch_size.",
        )
    like = only(state.params, trainable)
    shares = jax.tree.map(lambda value: value / len(grads), new[0])  # The groups are summed.
    grads = {name: merge(merge(like, own), shares) for name, own in grads.items()}
    return grads, dataclasses.replace(outcome, states=merge(outcome.states, new[1]))


def _overwritten(adapter: Adapter, weights: PyTree) -> set[str]:
    """The paths whose "gradient" is their next value, as that of an fp8 scale is."""
    return set(filter(adapter._info().is_overwritten, by_path(weights)))


def whole_gradient(
    adapter: Adapter, recipe: StepConfig, params: Params, grads: dict[str, Params]
) -> Params:
    """For a metric that asks, the gradient of the batch's loss as an optimizer would get it."""
    if not recipe.objective.reads_gradients:
        return None
    whole = jax.tree.map(lambda *parts: sum(parts), *grads.values())
    moving = recipe.freeze.trainable(params) - recipe.constants.stopped
    return Ties.among(moving, adapter, params).summed(zeroed(whole, _overwritten(adapter, whole)))


def optimize(
    adapter: Adapter, recipe: StepConfig, state: TrainState, grads: Params, loss: LossAt
) -> TrainState:
    """The optimizers' update, which moves tied weights together, and constants not at all."""
    trainable, value_fn = recipe.freeze.trainable(state.params), loss.value_fn
    moving = (trainable & by_path(grads).keys()) - recipe.constants.stopped
    ties = Ties.among(moving, adapter, state.params)
    grads = ties.summed(grads)
    if value_fn is not None:
        loss = loss._replace(value_fn=lambda params: value_fn(ties.followed(params)))
    scales = _overwritten(adapter, grads) & moving
    new = recipe.require_optimizers().update(state, trainable, zeroed(grads, scales), loss)
    params = recipe.constants.held(_constrained(adapter, new.params, moving), state.params, grads)
    params = merge(params, only(grads, scales)) if scales else params
    new = new.replace(params=ties.followed(params))
    return average(adapter, recipe, new, state.step) if recipe.ema is None else new


def _constrained(adapter: Adapter, params: Params, paths: set[str]) -> Params:
    """The params, with these brought back within the limits that their module sets."""
    constraints, weights = adapter._info().constraints, by_path(params)
    limited = {path: constraints[path](weights[path]) for path in paths & constraints.keys()}
    return cast_like(replace_by_path(params, limited), params) if limited else params


def average(adapter: Adapter, recipe: StepConfig, state: TrainState, step: jax.Array) -> TrainState:
    """Bring `ema_params` up to date with update number `step`."""
    point = state.params
    if recipe.optimizers and contracts.evaluates_elsewhere(state.opt_state, state.params):
        trainable, constants = recipe.freeze.trainable(point), recipe.constants
        point = recipe.optimizers.evaluation_point(state, trainable)
        point = merge(point, only(widen(state.params), constants.stopped | constants.unused))
        point = Ties.among(trainable, adapter, state.params).followed(point)
    elif recipe.ema is None:
        return state
    if state.ema_params is None:
        return state
    return state.replace(ema_params=update(state.ema_params, point, recipe.ema, step))


def count(
    recipe: StepConfig, state: TrainState, finite: jax.Array, applied: jax.Array, grads: Params
) -> TrainState:
    """Count the batch and adjust the loss scale, unless `fit` is about to raise."""
    if (scale := state.loss_scale) is not None:
        state = state.replace(loss_scale=select(finite, scale.adjust(~applied, grads), scale))
    one = 1 if recipe.skips else finite.astype(jnp.int32)
    if state.pending is None:
        return state.replace(step=state.step + one)
    return state.replace(pending=state.pending._replace(batches=state.pending.batches + one))


def accept(recipe: StepConfig, method: str, old: TrainState, new: object) -> TrainState:
    """The state that a subclass's method gave, checked, and with frozen weights as they were."""
    if not isinstance(new, TrainState):
        raise TypeError(f"{method} must return a TrainState, got {type(new).__name__}.")
    if new.mean_weights is None:  # It has made a TrainState of its own, from the fields it knows.
        new = new.replace(mean_weights=old.mean_weights)
    before, after = ({p: jnp.shape(leaf) for p, leaf in by_path(s).items()} for s in (old, new))
    if changed := [path for path in before | after if before.get(path) != after.get(path)]:
        raise ValueError(
            f"{method} added, removed or reshaped {listing(changed)}. The state must keep its "
            "structure and shapes: create all of it in init."
        )
    params = merge(new.params, only(old.params, recipe.freeze.frozen(old.params)))
    states = recipe.freeze.hold_states(old.params, new.states, old.states)
    return cast_like(new.replace(params=params, states=states), old)
