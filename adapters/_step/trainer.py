"""The pure middle of the library: steps over one `TrainState`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.added import Extras, collect
from adapters._core.batch import Batch, as_batch, call_with
from adapters._core.contract import OutputStates
from adapters._core.errors import check_choice, check_count
from adapters._core.registry import adapt
from adapters._core.trees import all_finite, cast_like, named_key, select, strong, widen
from adapters._scoring.weighting import Weighted
from adapters._step import accumulate
from adapters._step import ema as averaging
from adapters._step import totals as tally
from adapters._step.freeze import Freeze, FreezeSpec, merge, only
from adapters._step.objective import Objective
from adapters._step.optimizers import Optimizers
from adapters._step.state import TrainState
from adapters._wrappers.precision import CHOICES, HalfPrecision, LossScale
from adapters._wrappers.remat import Remat

Logs = dict[str, jax.Array]


class _Outcome(NamedTuple):
    """What a forward pass leaves besides the loss."""

    preds: Any
    states: Any
    extras: Extras
    terms: dict[str, Weighted]


class Trainer:
    """Pure training, test and prediction steps, to call from your own loop or to subclass.

    The steps work under `jax.jit` and `jax.lax.scan`. Given as `Model(..., trainer=MyTrainer)`,
    a subclass keeps `fit`, logs, callbacks, fusing, sharding and resuming.

    Args:
        adapter: An adapter, or any module that `adapt` takes.
        loss: A name, a function or a `Loss`, or a list or dict of them.
        metrics: A name, a function or a `Metric`, or a list or dict of them.
        optimizer: An Optax optimizer, or a dict of them by path pattern; the first match wins.
        freeze: Globs, or a predicate on paths, for weights that do not train.
        ema: The decay of a moving average of the params, or a function of the step.
        use_ema: Whether testing and prediction use that average.
        accumulate_steps: How many batches make one update.
        precision: "bfloat16" or "float16" to compute in 16 bits; weights stay as they are.
        remat: True or a `jax.checkpoint_policies` policy, to recompute activations.
        on_nonfinite: "raise" or "skip". Either way, a step with a non-finite loss changes no
            weight. "skip" also checks the gradients, and moves on to the next step.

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
    ) -> None:
        check_choice("precision", precision, CHOICES)
        check_choice("on_nonfinite", on_nonfinite, ("raise", "skip"))
        averaging.check(ema)
        self.adapter: Any = adapt(adapter)
        if precision not in (None, "float32"):
            self.adapter = HalfPrecision(self.adapter, str(precision))
        if remat is not False and remat is not None:
            self.adapter = Remat(self.adapter, remat)
        self._objective = Objective(loss, metrics)
        self._optimizers = None if optimizer is None else Optimizers(optimizer)
        self._freeze = Freeze(freeze, self.adapter)
        self._ema, self._use_ema = ema, use_ema
        self._accumulate_steps = check_count("accumulate_steps", accumulate_steps)
        self._scales_loss = precision == "float16"
        self._skips = on_nonfinite == "skip"

    def init(self, rng: jax.Array, batch: Any) -> TrainState:
        """Return the first state.

        Args:
            rng: The key from which the weights and all later randomness follow.
            batch: A `Batch`, a tuple `(x, y)` or `(x, y, sample_weight)`, or `x` alone.
        """
        batch = as_batch(batch)
        with collect():
            _, params, states = self._call(self.adapter.init(named_key(rng, "init")), batch.x)
        params, states = jax.tree.map(strong, (params, states))
        average = None if self._ema is None else averaging.start(params)
        state = self._restart(TrainState(params, states, None, jnp.int32(0), rng, average))
        if state.pending is None:
            return state
        # A batch that is only fit for predicting cannot show the terms; `fit` makes room later.
        with contextlib.suppress(Exception):
            state = self._with_room(state, self._groups_for(state, batch))
        return state

    def train_step(self, state: TrainState, batch: Any) -> tuple[TrainState, Logs]:
        """Learn from one batch, and return the new state and this batch's logs.

        Args:
            state: The state before the step.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        batch = as_batch(batch)
        grads, outcome = self._gradients(state, batch)
        logs = self._logs(state, state.params, batch, True, outcome)

        def learn(state: TrainState) -> TrainState:
            states = self._freeze.hold_states(state.params, outcome.states, state.states)
            if state.pending is None:
                new = self._update(state, grads["loss"], logs["loss"], loss_at)
            else:
                groups = accumulate.group(outcome.terms)
                new = state.replace(pending=accumulate.add(state.pending, groups, grads))
            return new.replace(states=states)

        def loss_at(params: Any) -> jax.Array:
            return _total(self._forward(state, params, batch, True).terms)

        finite = applied = jnp.isfinite(logs["loss"])
        if self._skips or self._scales_loss:
            applied = finite & all_finite(grads)
            logs[tally.SKIPPED] = (~applied).astype(jnp.float32)
        new = self._count(_guarded(applied, learn, state), finite, applied)
        if new.pending is not None:
            new = _when(new.pending.batches >= self._accumulate_steps, self._apply_pending, new)
        return new, logs

    def test_step(self, state: TrainState, batch: Any) -> Logs:
        """Return one batch's logs, in inference mode.

        Args:
            state: The state to evaluate.
            batch: A `Batch`, or a tuple `(x, y)` or `(x, y, sample_weight)`.
        """
        batch, params = as_batch(batch), averaging.for_inference(state, self._use_ema)
        return self._logs(state, params, batch, False, self._forward(state, params, batch, False))

    def predict_step(self, state: TrainState, batch: Any) -> Any:
        """Return one batch's predictions, in inference mode.

        Args:
            state: The state to predict with.
            batch: A `Batch`, or `x` alone. Wrap a tuple of inputs: `Batch((a, b))`.
        """
        params = averaging.for_inference(state, self._use_ema)
        apply = self.adapter.apply(params, state.states, False, state.key())
        with collect():
            return self._call(apply, as_batch(batch).x).preds

    def apply_gradients(self, state: TrainState, grads: Any) -> TrainState:
        """Return the state after the optimizers' update, for use in a custom step.

        Frozen weights stay put. `fit` counts the step and moves the average afterwards.

        Args:
            state: The state to update.
            grads: Gradients in the structure of `state.params`, or of some of its keys, such as
                `{"generator": ...}`. Only the optimizers of those parts take a step.
        """
        return self._optimize(state, grads)

    def flush(self, state: TrainState) -> TrainState:
        """Return the state after an update from any accumulated batches, as at an epoch's end.

        Args:
            state: A state that may hold fewer than `accumulate_steps` batches.
        """
        if state.pending is None or not state.pending.groups:
            return state
        return _when(state.pending.batches > 0, self._apply_pending, state)

    def _call(self, f: Callable[..., OutputStates], x: Any) -> OutputStates:
        out = call_with(f, self.adapter.input_signature(), x)
        if not isinstance(out, OutputStates):
            raise TypeError(
                f"An adapter must return OutputStates(preds, params, states), got "
                f"{type(out).__name__}. adapters.testing.check_adapter shows what else it breaks."
            )
        return out

    def _offer(
        self, state: TrainState, params: Any, batch: Batch, training: bool, preds: Any
    ) -> dict[str, Any]:
        def apply(params: Any, *inputs: Any, training: bool = training, **named: Any) -> Any:
            f = self.adapter.apply(params, state.states, training, named.pop("rng", state.key()))
            with collect():
                whole = len(inputs) == 1 and not named
                return (self._call(f, inputs[0]) if whole else f(*inputs, **named)).preds

        offer = {"y_true": batch.y, "y_pred": widen(preds), "x": batch.x}
        offer |= {"sample_weight": batch.sample_weight, "params": params, "states": state.states}
        offer |= {"training": training, "rng": named_key(state.key(), "loss"), "step": state.step}
        if state.ema_params is not None:
            offer["ema_params"] = state.ema_params
        return offer | {"apply": apply}

    def _forward(self, state: TrainState, params: Any, batch: Batch, training: bool) -> _Outcome:
        with collect() as extras:
            out = self._call(
                self.adapter.apply(params, state.states, training, state.key()), batch.x
            )
        offer = self._offer(state, params, batch, training, out.preds)
        terms = self._objective.losses(offer, extras)
        if training and not terms:
            raise ValueError(
                "Training needs a loss. Pass Model(..., loss='mse'), another name or a function, "
                "or call adapters.add_loss in the module."
            )
        return _Outcome(out.preds, cast_like(out.states, state.states), extras, terms)

    def _logs(
        self, state: TrainState, params: Any, batch: Batch, training: bool, outcome: _Outcome
    ) -> Logs:
        offer = self._offer(state, params, batch, training, outcome.preds)
        readings = self._objective.readings(outcome.terms, offer, outcome.extras)
        if not readings:
            raise ValueError(
                "There is nothing to evaluate. Pass Model(..., loss=..., metrics=...)."
            )
        return tally.report(readings, outcome.preds, guarded=training)

    def _gradients(self, state: TrainState, batch: Batch) -> tuple[dict[str, Any], _Outcome]:
        """The gradient of the loss, or of each group of its terms when they are accumulated."""
        self._require_optimizer()
        trainable = self._freeze.trainable(state.params)
        names: list[str] = []

        def means(part: Any) -> tuple[dict[str, jax.Array], _Outcome]:
            outcome = self._forward(state, merge(state.params, part), batch, True)
            names[:] = outcome.terms
            if state.pending is None:
                return {"loss": _total(outcome.terms)}, outcome
            return {k: v.mean() for k, v in accumulate.group(outcome.terms).items()}, outcome

        values, pull_back, outcome = jax.vjp(means, only(state.params, trainable), has_aux=True)
        if not trainable:
            raise ValueError(
                "There is nothing to train: the module has no params, or all are frozen. "
                "A plain function gets its params from Model(..., params=...)."
            )
        scale = 1 if state.loss_scale is None else state.loss_scale.factor
        grads = {}
        for name in values:
            seed = {k: jnp.asarray(scale * (k == name), v.dtype) for k, v in values.items()}
            (grad,) = pull_back(seed)
            grads[name] = (
                grad if state.loss_scale is None else jax.tree.map(lambda g: g / scale, grad)
            )
        # JAX returned the dict of terms sorted; the logs keep the order that they were given in.
        return grads, outcome._replace(terms={name: outcome.terms[name] for name in names})

    def _require_optimizer(self) -> Optimizers:
        if self._optimizers is None:
            raise ValueError(
                "Training needs an optimizer. Pass Model(..., optimizer=optax.adam(1e-3))."
            )
        return self._optimizers

    def _optimize(self, state: TrainState, grads: Any, *value_and_fn: Any) -> TrainState:
        trainable = self._freeze.trainable(state.params)
        params, opt_state = self._require_optimizer().update(
            state.params, state.opt_state, trainable, grads, *value_and_fn
        )
        return state.replace(params=params, opt_state=opt_state)

    def _update(self, state: TrainState, grads: Any, loss: jax.Array, loss_at: Any) -> TrainState:
        return averaging.update(self._optimize(state, grads, loss, loss_at), self._ema, state.step)

    def _apply_pending(self, state: TrainState) -> TrainState:
        new = self._update(state, *accumulate.mean(state.pending), accumulate.no_value_fn)
        new = select(accumulate.has_weight(state.pending), new, state)
        return new.replace(step=state.step + 1, pending=jax.tree.map(jnp.zeros_like, state.pending))

    def _count(self, state: TrainState, finite: jax.Array, applied: jax.Array) -> TrainState:
        """Count the batch and adjust the loss scale, unless `fit` is about to raise."""
        if (scale := state.loss_scale) is not None:
            state = state.replace(loss_scale=select(finite, scale.adjust(~applied), scale))
        count = 1 if self._skips else finite.astype(jnp.int32)
        if state.pending is None:
            return state.replace(step=state.step + count)
        return state.replace(pending=state.pending._replace(batches=state.pending.batches + count))

    def _restart(self, state: TrainState) -> TrainState:
        """The state with a new optimizer state, for the weights that now train."""
        self._freeze.check(state.params, state.states)
        if self._optimizers is None:
            return state
        return state.replace(
            opt_state=self._optimizers.init(state.params, self._freeze.trainable(state.params)),
            pending=accumulate.empty() if self._accumulate_steps > 1 else None,
            loss_scale=LossScale.start() if self._scales_loss else None,
        )

    def _groups_for(self, state: TrainState, batch: Batch) -> list[str]:
        """The groups of loss terms that such a batch has, for accumulating."""

        def groups(state: TrainState, batch: Batch) -> Any:
            return accumulate.group(self._forward(state, state.params, batch, True).terms)

        return list(jax.eval_shape(groups, state, batch))

    def _with_room(self, state: TrainState, names: list[str]) -> TrainState:
        trainable = only(state.params, self._freeze.trainable(state.params))
        return state.replace(pending=accumulate.empty(names, trainable))


def _when(
    condition: jax.Array, f: Callable[[TrainState], TrainState], state: TrainState
) -> TrainState:
    return jax.lax.cond(condition, f, lambda same: same, state)


def _guarded(
    sound: jax.Array, f: Callable[[TrainState], TrainState], state: TrainState
) -> TrainState:
    """`f(state)` if the step is sound.

    On a CPU, selecting makes the compiler copy the optimizer's moments at each step, and a branch
    is nearly free. On an accelerator, a branch would wait for the host.
    """
    if jax.default_backend() == "cpu":
        return _when(sound, f, state)
    return select(sound, f(state), state)


def _total(terms: Mapping[str, Weighted]) -> jax.Array:
    return jnp.asarray(sum(term.mean() for term in terms.values()))
