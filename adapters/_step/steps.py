"""The steps that the runtime compiles, and the standard ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch
from adapters._core.contract import Adapter
from adapters._core.trees import Params, Preds, States, named_key, select, strong, widen
from adapters._jaxpr.rewrite import selected, when
from adapters._step import guard, half_precision, objective, update
from adapters._step import optax_special_cases as contracts
from adapters._step.forward import Forward, call, first_weights
from adapters._step.half_precision import LossScale
from adapters._step.objective import total
from adapters._step.optax_special_cases import LossAt
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.trainable import merge, only
from adapters._step.update import StepConfig, for_inference

Optimize = Callable[[TrainState, Params, LossAt], TrainState]


class Steps(Protocol):
    """Pure functions of a state and a batch."""

    adapter: Adapter
    recipe: StepConfig

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        """The first state."""

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        """The first state, with these weights."""

    def restart(self, state: TrainState) -> TrainState:
        """The state with a new optimizer state, for the weights that now train."""

    def fitted(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        """The state with room to accumulate such a batch, or these groups of loss terms."""

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        """Learn from one batch."""

    def test(self, state: TrainState, batch: Batch) -> Report:
        """Score one batch, in inference mode."""

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        """The module's outputs in inference mode, and its states as that call left them."""

    def flush(self, state: TrainState) -> TrainState:
        """Update from any batches that are left over from accumulating."""


class StandardSteps:
    """The `Steps` of a plain `Trainer`. `optimize` takes the place of the optimizers' update."""

    def __init__(
        self, adapter: Adapter, recipe: StepConfig, optimize: Optimize | None = None
    ) -> None:
        self.adapter, self.recipe = adapter, recipe
        self._forward = functools.partial(Forward, adapter, recipe.objective)
        self._optimize = optimize

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        recipe, forward = self.recipe, self._forward(state, batch, training=True)
        grads, outcome = update.gradients(recipe, forward)
        states = recipe.freeze.hold_states(state.params, outcome.states, state.states)
        unsound = ~guard.is_sound(grads, states, state) if recipe.checks_gradients else None
        whole = update.whole_gradient(self.adapter, recipe, state.params, grads)
        report = forward.report(state.params, outcome, whole, unsound)

        def learn(state: TrainState, grads: dict[str, Params]) -> TrainState:
            means = objective.observed(state.mean_weights, outcome.losses.terms)
            state = state.replace(states=states, mean_weights=means)
            if state.pending is not None:
                return state.replace(pending=update.add(state.pending, outcome.terms, grads))
            return self._update(state, grads["loss"], LossAt(total(outcome.terms), forward.loss))

        if unsound is None:
            state, report = guard.learned(recipe, report, learn, state, grads)
        else:
            finite = jnp.isfinite(report.figures()["loss"].value)
            if state.loss_scale is not None and not recipe.skips:  # No scale can mend this.
                finite &= ~unsound | state.loss_scale.can_fall
            report = dataclasses.replace(report, finite=finite, applied=finite & ~unsound)
            state = selected(finite & ~unsound, lambda state: learn(state, grads), state)
        state = self.close_batch(state, report.finite, report.applied, grads)
        sources = tuple(term.source for term in outcome.terms.values() if term.source)
        return state, dataclasses.replace(report, weight_sources=sources)

    def close_batch(
        self, state: TrainState, finite: Any, applied: Any, grads: Params = None
    ) -> TrainState:
        """Count a batch, and update if it was the last one to accumulate."""
        state = update.count(self.recipe, state, finite, applied, grads)
        if state.pending is None:
            return state
        due = state.pending.batches >= self.recipe.accumulate_steps
        return when(due, self._update_from_pending, state)

    def flush(self, state: TrainState) -> TrainState:
        if state.pending is None or not state.pending.groups:
            return state
        return when(state.pending.batches > 0, self._update_from_pending, state)

    def test(self, state: TrainState, batch: Batch) -> Report:
        params = for_inference(state, self.recipe.use_ema)
        forward = self._forward(state, batch, training=False)
        return forward.report(params, forward(params))

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        params = for_inference(state, self.recipe.use_ema)
        apply = self.adapter.apply(params, state.states, False, state.key())
        out, _ = call(self.adapter, apply, batch.x, batch.y)
        return out.preds, out.states

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        key = named_key(rng, "init")
        return self.start(rng, *first_weights(self.adapter, self.recipe.objective, key, batch))

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        params, states = jax.tree.map(strong, (params, states))
        average = None if self.recipe.ema is None else params
        return self.restart(TrainState(params, states, None, jnp.int32(0), rng, average))

    def restart(self, state: TrainState) -> TrainState:
        recipe = self.recipe
        recipe.freeze.check(state.params, state.states)
        if recipe.optimizers is None:
            return state.replace(opt_state=None, pending=None, loss_scale=None, remainders=None)
        trainable = recipe.freeze.trainable(state.params)
        opt_state = recipe.optimizers.init(state.params, trainable)
        if recipe.ema is not None and contracts.looks_ahead(opt_state, state.params):
            raise ValueError(
                "optax.lookahead's slow weights are already an average. Leave ema out."
            )
        if state.ema_params is None and contracts.evaluates_elsewhere(opt_state, state.params):
            state = state.replace(ema_params=state.params)
        return state.replace(
            ema_params=merge(state.ema_params, widen(only(state.ema_params, trainable))),
            opt_state=opt_state,
            pending=update.empty() if recipe.accumulate_steps > 1 else None,
            loss_scale=LossScale.start() if recipe.scales_loss else None,
            remainders=half_precision.start(state.params, trainable),
        )

    def fitted(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        def groups(state: TrainState, batch: Batch) -> object:
            return update.update_group(
                self._forward(state, batch, training=True)(state.params).terms
            )

        names = list(jax.eval_shape(groups, state, to)) if isinstance(to, Batch) else to
        trainable = only(state.params, self.recipe.freeze.trainable(state.params))
        return state.replace(pending=update.empty(names, trainable))

    def _update(self, state: TrainState, grads: Params, loss: LossAt) -> TrainState:
        if self._optimize is None:
            contracts.require_batch_gradient(state.opt_state)
            new = update.optimize(self.adapter, self.recipe, state, grads, loss)
        else:
            new = self._optimize(state, grads, loss)
        new = new.replace(mean_weights=objective.after_update(new.mean_weights))
        return update.average(self.adapter, self.recipe, new, state.step)

    def _update_from_pending(self, state: TrainState) -> TrainState:
        grads, loss = update.mean(state.pending)
        new = self._update(state, grads, LossAt(loss, update.no_value_fn))
        weights = jnp.array([group.weight for group in state.pending.groups.values()])
        new = select((weights > 0).any(), new, state)  # All are 0 if each batch was skipped.
        return new.replace(step=state.step + 1, pending=jax.tree.map(jnp.zeros_like, state.pending))
