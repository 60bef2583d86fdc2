"""The steps that the runtime compiles, and the standard ones."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch
from adapters._core.contract import Adapter
from adapters._core.outputs import LOSS, without_own_loss
from adapters._core.paths import by_path
from adapters._core.trees import Params, Preds, States, named_key, select, strong, widen
from adapters._jaxpr.rewrite import when
from adapters._scoring.sums import Summed
from adapters._step import guard, objective, update
from adapters._step import optax_special_cases as special
from adapters._step.forward import Forward, call, first_weights
from adapters._step.optax_special_cases import LossAt
from adapters._step.optimizers import start_remainders
from adapters._step.report import Report
from adapters._step.state import FIRST_SCALE, LossScale, TrainState
from adapters._step.trainable import merge, only
from adapters._step.update import Share, StepConfig


class Steps(Protocol):
    """Pure functions of a state and a batch."""

    adapter: Adapter
    step_config: StepConfig

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        """The first state."""

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        """The first state, with these weights."""

    def restart(self, state: TrainState) -> TrainState:
        """The state with a new optimizer state, for the weights that now train."""

    def with_accumulators(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        """The state with room to accumulate such a batch, or these groups of loss terms."""

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        """Learn from one batch."""

    def rehearse(self, state: TrainState, batch: Batch) -> Report:
        """Score one batch as `train` would, and learn nothing."""

    def share(self, state: TrainState, whole: jax.Array, batch: Batch) -> Share:
        """What a part adds to a batch. `whole` is as for `Forward`. Raises if none can."""

    def learn(self, state: TrainState, total: Share) -> tuple[TrainState, Report]:
        """Learn from the summed shares of a batch's parts."""

    def test(self, state: TrainState, batch: Batch) -> Report:
        """Score one batch, in inference mode."""

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        """The module's outputs in inference mode, and its states as that call left them."""

    def flush(self, state: TrainState) -> TrainState:
        """Update from any batches that are left over from accumulating."""


class StepsWrapper:
    """Forwards each method of `Steps` through `_call`, for a subclass to override."""

    def __init__(self, inner: Steps) -> None:
        self._inner, self.adapter, self.step_config = inner, inner.adapter, inner.step_config

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Steps, name):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._inner, name)(*args, **kwargs)


class StandardSteps:
    """The `Steps` of a plain `Trainer`."""

    def __init__(self, adapter: Adapter, config: StepConfig) -> None:
        self.adapter, self.step_config = adapter, config
        self._forward = functools.partial(Forward, adapter, config.objective, freeze=config.freeze)

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        config, forward = self.step_config, self._forward(state, batch, training=True)
        grads, outcome = update.gradients(config, forward)
        states = config.freeze.hold_states(state.params, outcome.states, state.states)
        overflowed = guard.overflowed(grads, states, state) if config.checks_gradients else None
        for_metrics = update.whole_gradient(self.adapter, config, state.params, grads)
        report = forward.report(state.params, outcome, for_metrics, overflowed)
        share = Share(grads, outcome.losses.terms, report)
        return self._learn(state, share, states, overflowed, forward.loss)

    def rehearse(self, state: TrainState, batch: Batch) -> Report:
        forward = self._forward(state, batch, training=True)
        return forward.report(state.params, forward(state.params))

    def share(self, state: TrainState, whole: jax.Array, batch: Batch) -> Share:
        config, forward = self.step_config, self._forward(state, batch, True, whole)
        grads, outcome = update.gradients(config, forward)
        report = forward.report(state.params, outcome)
        are_sums = all(isinstance(one.fold, Summed) for one in report.sums)
        if config.objective.reads_gradients or not are_sums:
            raise ValueError("A metric needs the whole batch.")
        if any(map(self.adapter._info().is_overwritten, by_path(state.params))):
            raise ValueError("The fp8 scales need the whole batch.")
        report = dataclasses.replace(report, preds=None, states=None)
        return Share(widen(grads), outcome.losses.terms, report)

    def learn(self, state: TrainState, total: Share) -> tuple[TrainState, Report]:
        checks, states = self.step_config.checks_gradients, state.states
        overflowed = guard.overflowed(total.grads, states, state) if checks else None
        total = total._replace(report=total.report.with_values())
        return self._learn(state, total, states, overflowed, update.no_value_fn)

    def test(self, state: TrainState, batch: Batch) -> Report:
        params = update.for_inference(state, self.step_config.use_ema)
        forward = self._forward(state, batch, training=False)
        return forward.report(params, forward(params))

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        params = update.for_inference(state, self.step_config.use_ema)
        apply = self.adapter.apply(params, state.states, False, state.key())
        out, _ = call(self.adapter, apply, batch.x, batch.y)
        return without_own_loss(out.preds, LOSS), out.states

    def flush(self, state: TrainState) -> TrainState:
        if state.pending is None or not state.pending.groups:
            return state
        return when(state.pending.batches > 0, self._update_from_pending, state)

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        key = named_key(rng, "init")
        return self.start(rng, *first_weights(self.adapter, self.step_config.objective, key, batch))

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        params, states = jax.tree.map(strong, (params, states))
        average = None if self.step_config.ema is None else params
        return self.restart(TrainState(params, states, None, jnp.int32(0), rng, average))

    def restart(self, state: TrainState) -> TrainState:
        config, params, average = self.step_config, state.params, state.ema_params
        config.freeze.check(params, state.states)
        if config.optimizers is None:
            return state.replace(opt_state=None, pending=None, loss_scale=None, remainders=None)
        trainable = config.freeze.trainable(params)
        opt_state = config.optimizers.init(params, trainable)
        if config.ema is not None and special.looks_ahead(opt_state, params):
            raise ValueError("lookahead's slow weights are already an average. Leave ema out.")
        if average is None and special.evaluates_elsewhere(opt_state, params):
            average = params
        scale = LossScale(jnp.float32(FIRST_SCALE), jnp.int32(0)) if config.scales_loss else None
        return state.replace(
            ema_params=merge(average, widen(only(average, trainable))),
            opt_state=opt_state,
            pending=update.empty() if config.accumulate_steps > 1 else None,
            loss_scale=scale,
            remainders=start_remainders(params, trainable),
        )

    def with_accumulators(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        def groups(state: TrainState, batch: Batch) -> object:
            return update.grouped(self._forward(state, batch, training=True)(state.params).terms)

        names = list(jax.eval_shape(groups, state, to)) if isinstance(to, Batch) else to
        trainable = only(state.params, self.step_config.freeze.trainable(state.params))
        return state.replace(pending=update.empty(names, trainable))

    def _learn(
        self, state: TrainState, share: Share, states: States, overflowed: Any, loss_fn: Any
    ) -> tuple[TrainState, Report]:
        """Update or accumulate, if all is finite. `loss_fn` is the loss at other params."""
        config, (grads, given, report) = self.step_config, share
        terms = objective.for_gradient(given, state.mean_weights)

        def learn(state: TrainState, grads: dict[str, Params]) -> TrainState:
            means = objective.observed(state.mean_weights, given)
            state = state.replace(states=states, mean_weights=means)
            if state.pending is not None:
                return state.replace(pending=state.pending.add(terms, grads))
            return self._update(state, grads["loss"], LossAt(objective.total(terms), loss_fn))

        if overflowed is None:
            state, report = guard.learn_if_finite(config, learn, state, grads, states, report)
        else:
            state, report = guard.learn_unless(overflowed, config, learn, state, grads, report)
        return self._close_batch(state, report.finite, report.applied, grads), report

    def _optimize(self, state: TrainState, grads: Params, loss: LossAt) -> TrainState:
        special.require_batch_gradient(state.opt_state)
        return update.optimize(self.adapter, self.step_config, state, grads, loss)

    def _update(self, state: TrainState, grads: Params, loss: LossAt) -> TrainState:
        new = self._optimize(state, grads, loss)
        new = new.replace(mean_weights=objective.after_update(new.mean_weights))
        return update.average(self.adapter, self.step_config, new, state.step)

    def _update_from_pending(self, state: TrainState) -> TrainState:
        new = self._update(state, *state.pending.mean())
        weights = jnp.array([group.weight for group in state.pending.groups.values()])
        new = select((weights > 0).any(), new, state)  # All are 0 if each batch was skipped.
        return new.replace(step=state.step + 1, pending=jax.tree.map(jnp.zeros_like, state.pending))

    def _close_batch(self, state: TrainState, finite: Any, applied: Any, grads: Any) -> TrainState:
        """Count the batch, unless `fit` is about to raise. The last to accumulate is an update."""
        if (scale := state.loss_scale) is not None:
            state = state.replace(loss_scale=select(finite, scale.adjust(~applied, grads), scale))
        one = 1 if self.step_config.skips else finite.astype(jnp.int32)
        if state.pending is None:
            return state.replace(step=state.step + one)
        batches = state.pending.batches + one
        state = state.replace(pending=state.pending._replace(batches=batches))
        return when(batches >= self.step_config.accumulate_steps, self._update_from_pending, state)
