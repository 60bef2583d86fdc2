"""The pieces of a training step: the gradient, its accumulation, the update and the average."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adapters._core.contract import Adapter
from adapters._core.errors import listing, refuse
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params, PyTree, cast_like, conjugate, is_inexact, widen
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import Weighted
from adapters._step.forward import Forward, Outcome
from adapters._step.objective import Objective, Terms, total
from adapters._step.optax_special_cases import LossAt, evaluates_elsewhere
from adapters._step.optimizers import Optimizers
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.trainable import PROBE, Constants, Freeze, Ties, merge, only, probe

Decay = float | Callable[[jax.Array], Any] | None


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """What to score, and how to update. `skips` is `on_nonfinite="skip"`."""

    objective: Objective
    optimizers: Optimizers | None
    freeze: Freeze
    ema: Decay
    use_ema: bool
    accumulate_steps: int
    clip_norm: float | None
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


def gradients(config: StepConfig, forward: Forward) -> tuple[dict[str, Params], Outcome]:
    """The gradient of "loss", or of each group of its terms when they are accumulated."""
    config.require_optimizers()
    adapter, state = forward.adapter, forward.state
    trainable = config.freeze.trainable(state.params)
    fp8_params = _overwritten(adapter, state.params) & trainable
    fp8 = only(state.params, fp8_params), only(state.states, _overwritten(adapter, state.states))

    def means(part: Params, fp8: PyTree) -> tuple[dict[str, jax.Array], Outcome]:
        scaled = forward._replace(state=state.replace(states=merge(state.states, fp8[1])))
        outcome = scaled(merge(merge(state.params, part), fp8[0]))
        if not outcome.terms:
            raise ValueError(
                "Training needs a loss. Pass Model(..., loss='mse'), another name or a function, "
                "or call adapters.add_loss in the module. A Transformers model brings its own, if "
                "the data has labels."
            )
        if state.pending is None:
            return {"loss": total(outcome.terms)} | probe(outcome), outcome
        return {k: g.mean() for k, g in grouped(outcome.terms).items()} | probe(outcome), outcome

    def seeds(*names: str) -> dict[str, jax.Array]:
        return {k: jnp.asarray(scale * (k in names), value.dtype) for k, value in values.items()}

    part = only(state.params, trainable - fp8_params)
    values, vjp, outcome = jax.vjp(means, part, fp8, has_aux=True)
    if not trainable:
        raise ValueError(
            "There is nothing to train: the module has no params, or all are frozen. "
            "A plain function gets its params from Model(..., params=...)."
        )
    scale = 1 if state.loss_scale is None else state.loss_scale.factor
    pull_back = jax.jit(lambda seeds: vjp(seeds)[0])  # Traced once, for both its uses.
    constants = config.constants.find(forward, pull_back, seeds(PROBE))
    grads = conjugate({k: _zeroed(pull_back(seeds(k)), constants) for k in values if k != PROBE})
    grads = grads if state.loss_scale is None else jax.tree.map(lambda g: g / scale, grads)
    if not jax.tree.leaves(fp8):
        return grads, outcome

    if fp8_params and state.pending is not None:
        refuse(
            "lost_state",
            config.allow,
            f"The fp8 scales {listing(sorted(fp8_params), 2)} need the largest value of all the "
            "batches of an update, but accumulate_steps takes the mean. Use a larger batch_size.",
        )
    new = jax.tree.map(lambda g, old: jnp.where(g.any(), g, old), vjp(seeds(*grads))[1], fp8)
    like = only(state.params, trainable)
    shares = jax.tree.map(lambda value: value / len(grads), new[0])  # The groups are summed.
    grads = {name: merge(merge(like, own), shares) for name, own in grads.items()}
    return grads, outcome._replace(states=merge(outcome.states, new[1]))


def whole_gradient(adapter: Adapter, config: StepConfig, params: Params, grads: PyTree) -> Params:
    """For a metric that asks, the gradient of the batch's loss as an optimizer would get it."""
    if not config.objective.reads_gradients:
        return None
    whole = jax.tree.map(lambda *parts: sum(parts), *grads.values())
    moving = config.freeze.trainable(params) - config.constants.stopped
    return Ties(moving, adapter, params).summed(_zeroed(whole, _overwritten(adapter, whole)))


def _overwritten(adapter: Adapter, weights: PyTree) -> set[str]:
    """The paths whose "gradient" is their next value, as that of an fp8 scale is."""
    return set(filter(adapter._info().is_overwritten, by_path(weights)))


def _zeroed(grads: Params, paths: set[str]) -> Params:
    return merge(grads, jax.tree.map(jnp.zeros_like, only(grads, paths))) if paths else grads


class Share(NamedTuple):
    """What a part of a batch gives. Summed leaf by leaf, those of all parts are the batch's."""

    grads: dict[str, Params]
    terms: Terms
    report: Report


class Group(NamedTuple):
    """Sums for the terms that share one weight."""

    grads: Params
    total: jax.Array
    weight: jax.Array


class Pending(NamedTuple):
    """Gradients summed since the last update, to give exactly the gradient of all their rows.

    The loss is a sum of weighted means, each over its own total weight, which is known only after
    the last batch. So terms share a sum of gradients only where they are known to share a weight.
    """

    batches: jax.Array
    groups: dict[str, Group]

    def add(self, terms: Mapping[str, Weighted], grads: Mapping[str, Params]) -> "Pending":
        """Add one batch. `grads` are those of each group's mean."""

        def one(old: Group, new: Weighted, grad: Params) -> Group:
            summed = jax.tree.map(lambda sum_, g: sum_ + new.weight * g, old.grads, widen(grad))
            return cast_like(Group(summed, old.total + new.total, old.weight + new.weight), old)

        if self.groups.keys() != (groups := grouped(terms)).keys():
            raise ValueError(
                f"This batch weighs its loss terms as {list(groups)}, but the state has room for "
                f"{list(self.groups)}. Give every batch of one update the same parts (labels and "
                "weights), and give Trainer.init such a batch too."
            )
        return self._replace(groups={k: one(self.groups[k], groups[k], grads[k]) for k in groups})

    def mean(self) -> tuple[Params, LossAt]:
        """The gradient and the loss of all that was gathered."""
        groups = list(self.groups.values())
        scaled = [jax.tree.map(lambda g, w=one.weight: ratio(g, w), one.grads) for one in groups]
        loss = jnp.asarray(sum(ratio(one.total, one.weight) for one in groups))
        return jax.tree.map(lambda *parts: sum(parts), *scaled), LossAt(loss, no_value_fn)


def empty(names: Iterable[str] = (), trainable: Params = None) -> Pending:
    """Nothing gathered yet, with room for these groups."""
    zero, grads = jnp.zeros((), float), jax.tree.map(jnp.zeros_like, widen(trainable))
    return Pending(jnp.zeros((), jnp.int32), dict.fromkeys(names, Group(grads, zero, zero)))


def grouped(terms: Mapping[str, Weighted]) -> dict[str, Weighted]:
    """Merge the terms that share a weight."""
    members: dict[Any, list[str]] = {}
    for name, term in terms.items():
        members.setdefault((term.basis, term.source) if term.basis else name, []).append(name)
    return {
        "+".join(names): Weighted(sum(terms[name].total for name in names), terms[names[0]].weight)
        for names in members.values()
    }


def no_value_fn(params: Params) -> Any:
    raise ValueError(
        "This optimizer evaluates the loss again, which needs all the rows at once. "
        "Use accumulate_steps=1 with a larger batch_size."
    )


def optimize(
    adapter: Adapter, config: StepConfig, state: TrainState, grads: Params, loss: LossAt
) -> TrainState:
    """The optimizers' update, which moves tied weights together, and constants not at all."""
    trainable, optimizers = config.freeze.trainable(state.params), config.require_optimizers()
    moving = (trainable & by_path(grads).keys()) - config.constants.stopped
    ties, fp8 = Ties(moving, adapter, state.params), _overwritten(adapter, grads) & moving
    grads = ties.summed(grads)
    clipped = _clipped(_zeroed(grads, fp8), moving, config.clip_norm)
    new = optimizers.update(state, trainable, clipped, loss.after(ties.followed))
    params = config.constants.held(_constrained(adapter, new.params, moving), state.params, grads)
    new = new.replace(params=ties.followed(merge(params, only(grads, fp8)) if fp8 else params))
    return average(adapter, config, new, state.step) if config.ema is None else new


def _clipped(grads: Params, paths: set[str], most: float | None) -> Params:
    """The gradient, scaled down until its length over these paths is at most `most`."""
    if most is None:
        return grads
    part = widen(only(grads, paths))
    norm = optax.tree.norm(part)
    scale = most / jnp.maximum(norm, most) + 0 * norm  # An overflow gives NaN, and no idle step.
    return merge(grads, jax.tree.map(lambda grad: grad * scale.astype(grad.dtype), part))


def _constrained(adapter: Adapter, params: Params, paths: set[str]) -> Params:
    """The params, with these brought back within the limits that their module sets."""
    constraints, weights = adapter._info().constraints, by_path(params)
    limited = {path: constraints[path](weights[path]) for path in paths & constraints.keys()}
    return cast_like(replace_by_path(params, limited), params) if limited else params


def check_decay(decay: Decay) -> None:
    with jax.ensure_compile_time_eval():
        first = float(decay(jnp.int32(0))) if callable(decay) else decay
    is_number = isinstance(first, numbers.Real) and not isinstance(first, bool)
    if first is not None and not (is_number and 0 <= first <= 1 and decay != 1):
        raise ValueError(
            f"ema={first!r} is not a valid decay. Choose a number from 0 up to but not including "
            "1, such as 0.999, a function of the step that returns one, or None."
        )


def average(adapter: Adapter, config: StepConfig, state: TrainState, step: jax.Array) -> TrainState:
    """Bring `ema_params` up to date with update number `step`."""
    point, optimizers, decay = state.params, config.optimizers, config.ema
    if state.ema_params is None:
        return state
    if optimizers and evaluates_elsewhere(state.opt_state, state.params):
        trainable, constants = config.freeze.trainable(point), config.constants
        point = optimizers.evaluation_point(state, trainable)
        point = merge(point, only(widen(state.params), constants.stopped | constants.unused))
        point = Ties(trainable, adapter, state.params).followed(point)
        if decay is None:
            return state.replace(ema_params=cast_like(point, state.ema_params))
    if decay is None:
        return state
    rate = 1 - (decay(step) if callable(decay) else decay)

    def one(average: jax.Array, param: jax.Array) -> jax.Array:
        if not is_inexact(param):
            return param
        # A frozen weight keeps its bits, even an infinite one such as an attention mask.
        moved = jnp.where(param == average, average, average + rate * (param - average))
        return moved.astype(average.dtype)

    return state.replace(ema_params=jax.tree.map(one, state.ema_params, point))


def for_inference(state: TrainState, use_ema: bool) -> Params:
    is_averaged = use_ema and state.ema_params is not None
    return cast_like(state.ema_params, state.params) if is_averaged else state.params
