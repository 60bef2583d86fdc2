"""`Trainer`: the public front of the standard steps."""

import contextvars
import functools
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.batch import as_batch
from adapters._core.contract import Adapter, calling_of
from adapters._core.errors import check_choice, check_count
from adapters._core.paths import by_path
from adapters._core.refusals import Allow, allowed
from adapters._core.registry import adapt, adapt_with
from adapters._core.trees import Params, Preds, widen
from adapters._core.wrapping import with_calling
from adapters._step import ema as averaging
from adapters._step import mean_weights, recording, update
from adapters._step.first_weights import require_values
from adapters._step.freeze import Freeze, FreezeSpec, merge
from adapters._step.objective import Objective
from adapters._step.optax_contracts import LossAt
from adapters._step.optimizers import Optimizers
from adapters._step.recipe import Recipe
from adapters._step.report import SKIPPED, Report
from adapters._step.state import TrainState
from adapters._step.steps import StandardSteps
from adapters._wrappers.precision import CHOICES, HalfPrecision
from adapters._wrappers.remat.adapter import Remat

Logs = dict[str, jax.Array]

# An overridden `apply_gradients(state, grads)` has no argument that could take this to `super()`.
_loss_at: contextvars.ContextVar[LossAt] = contextvars.ContextVar("loss_at")


class Trainer:
    """Pure training, test and prediction steps, to call from your own loop or to subclass.

    The steps work under `jax.jit` and `jax.lax.scan`. Given as `Model(..., trainer=MyTrainer)`,
    a subclass keeps `fit`, logs, callbacks, fusing, sharding and resuming.

    Args:
        adapter: An adapter, or any module that `adapt` takes.
        loss: A name, a function or a `Loss`, or a list or dict of them.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax or Keras optimizer, a name such as "adam", or a dict of them by path
            pattern; the first match wins.
        freeze: Globs, or a predicate on paths, for weights that do not train.
        ema: The decay of a moving average of the params, or a function of the step.
        use_ema: Whether testing and prediction use that average.
        accumulate_steps: How many batches make one update.
        precision: "bfloat16" or "float16" to run products in 16 bits; weights stay as they are.
        remat: True or a `jax.checkpoint_policies` policy, to recompute activations.
        on_nonfinite: "raise" or "skip". Either way, a step whose loss, gradient or new state is
            not finite changes no weight. "skip" then moves on to the next step.
        allow: The name of a refusal to lift, or several. Its message gives the name.

    Attributes:
        adapter: The module's adapter, under `precision` and `remat`. A chain's has `stages`.
    """

    def __init__(
        self,
        adapter: Any,
        loss: Any = None,
        metrics: Any = None,
        optimizer: Any = None,
        *,
        freeze: FreezeSpec = None,
        ema: averaging.Decay = None,
        use_ema: bool = True,
        accumulate_steps: int = 1,
        precision: str | None = None,
        remat: Any = False,
        on_nonfinite: str = "raise",
        allow: Allow = (),
    ) -> None:
        check_choice("precision", precision, CHOICES)
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        averaging.check(ema)
        allow = allowed(allow)
        objective = Objective(loss, metrics, allow)
        lent = objective.calls_module and not isinstance(adapter, Adapter)
        self.adapter: Any = adapt_with(adapter, for_losses=True) if lent else adapt(adapter)
        frozen = Freeze(freeze, self.adapter)
        if freeze is not None:
            self.adapter = with_calling(
                self.adapter, frozen=frozen.selects, held=frozen.selects_state
            )
        calling_of(self.adapter).seen.lost.clear()  # Other losses may have left these.
        if allow:
            self.adapter = with_calling(self.adapter, allow=allow)
        if precision not in (None, "float32"):
            self.adapter = HalfPrecision(self.adapter, str(precision))
        if remat is not False and remat is not None:
            self.adapter = Remat(self.adapter, remat)
        optimizers = None if optimizer is None else Optimizers(optimizer)
        foreign = optimizers.foreign.values() if optimizers else ()
        self._recipe = Recipe(
            objective=objective,
            optimizers=optimizers,
            freeze=frozen,
            ema=ema,
            use_ema=use_ema,
            accumulate_steps=check_count("accumulate_steps", accumulate_steps),
            scales_loss=precision == "float16" or any(one.scales_loss for one in foreign),
            skips=on_nonfinite == "skip",
            allow=allow,
        )

    def init(self, rng: jax.Array, batch: Any) -> TrainState:
        """Return the first state.

        Args:
            rng: The key from which the weights and all later randomness follow.
            batch: A `Batch`, a tuple `(x, y)` or `(x, y, sample_weight)`, or `x` alone.
        """
        require_values(self.adapter)
        steps, batch = standard_steps(self), as_batch(batch)
        state = steps.init(rng, batch)
        # This state may go on to a trainer that freezes less.
        state = state.replace(ema_params=widen(state.ema_params))
        sources = by_path(batch.sample_weight, "sample_weight")
        state = state.replace(mean_weights={path: mean_weights.start() for path in sources} or None)
        # A batch that is only fit for predicting cannot show the loss terms to accumulate.
        if state.pending is None or (batch.y is None and self._recipe.objective.needs_labels):
            return state
        return steps.fitted(state, batch)

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Logs]:
        """Learn from one batch, and return the new state and this batch's logs.

        Args:
            state: The state before the step.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        state, report = standard_steps(self).train(state, as_batch(batch))
        return state, _logs(report)

    def test_step(self, state: TrainState, batch: Any) -> Logs:
        """Return one batch's logs, in inference mode.

        Args:
            state: The state to evaluate.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        return _logs(standard_steps(self).test(state, as_batch(batch)))

    def predict_step(self, state: TrainState, batch: Any) -> Preds:
        """Return one batch's predictions, in inference mode.

        Args:
            state: The state to predict with.
            batch: A `Batch`, or `x` alone. Wrap a tuple of inputs: `Batch((a, b))`.
        """
        preds, states = standard_steps(self).predict(state, as_batch(batch)._replace(y=None))
        recording.note_states(states)
        return preds

    def apply_gradients(self, state: TrainState, grads: Params) -> TrainState:
        """Return the state after the optimizers' update; for a subclass to call or override.

        Frozen weights stay put. The step is counted and the average moved afterwards.

        Args:
            state: The state to update.
            grads: Gradients in the structure of `state.params`, or of some of its keys, such as
                `{"generator": ...}`. Only the optimizers of those parts take a step.
        """
        return update.optimize(self.adapter, self._recipe, state, grads, _loss_at.get(LossAt()))

    def flush(self, state: TrainState) -> TrainState:
        """Return the state after an update from any accumulated batches, as at an epoch's end.

        Args:
            state: A state that may hold fewer than `accumulate_steps` batches.
        """
        return standard_steps(self).flush(state)


def standard_steps(trainer: Trainer) -> StandardSteps:
    """The steps behind a trainer's methods, which call its `apply_gradients` if it has its own."""
    recipe = trainer._recipe  # noqa: SLF001
    if not overrides(trainer, "apply_gradients"):
        return StandardSteps(trainer.adapter, recipe)
    return StandardSteps(trainer.adapter, recipe, functools.partial(_optimize, trainer, recipe))


def overrides(trainer: Trainer, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(Trainer, method)


def _optimize(
    trainer: Trainer, recipe: Recipe, state: TrainState, grads: Params, loss: LossAt
) -> TrainState:
    """Call an overridden `apply_gradients`, with a gradient of 0 for each frozen weight."""
    zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.result_type(p, float)), state.params)
    token = _loss_at.set(loss)
    try:
        new = trainer.apply_gradients(state, merge(zeros, grads))
    finally:
        _loss_at.reset(token)
    new = update.accept(recipe, f"{type(trainer).__name__}.apply_gradients", state, new)
    return new.replace(step=state.step)  # The standard step counts, even if the subclass did.


def _logs(report: Report) -> Logs:
    recording.note(report)
    logs = {key: figure.value for key, figure in report.figures().items()}
    if report.applied is not None:
        logs[SKIPPED] = (~report.applied).astype(jnp.float32)
    return logs
