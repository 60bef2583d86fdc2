"""The forward pass: call the module, make the offer, and score the predictions."""

import dataclasses
from typing import Any

import jax

from adapters._core.added import Added, collect
from adapters._core.batch import Batch, call_with
from adapters._core.contract import Adapter, Call, OutputStates
from adapters._core.keys import named_key
from adapters._core.trees import Params, Preds, PyTree, States, cast_like, widen
from adapters._scoring.scorer import Offer
from adapters._step.objective import Objective, Terms, total
from adapters._step.report import Report, figures_of
from adapters._step.state import TrainState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a forward pass gives."""

    preds: Preds
    states: States
    added: Added
    terms: Terms


@dataclasses.dataclass(frozen=True)
class Forward:
    """The module on one batch, in one mode, as a function of its params."""

    adapter: Adapter
    objective: Objective
    state: TrainState
    batch: Batch
    training: bool

    def __call__(self, params: Params) -> Outcome:
        state = self.state
        apply = self.adapter.apply(params, state.states, self.training, state.key())
        out, added = call(self.adapter, apply, self.batch.x)
        terms = self.objective.losses(self._offer(params, out.preds), added)
        return Outcome(out.preds, cast_like(out.states, state.states), added, terms)

    def loss(self, params: Params) -> jax.Array:
        """The whole loss, for an optimizer that tries other params."""
        return total(self(params).terms)

    def report(self, params: Params, outcome: Outcome) -> Report:
        """The loss terms and the metrics of an outcome, which need no gradient."""
        offer = self._offer(params, outcome.preds)
        readings = self.objective.readings(outcome.terms, offer, outcome.added)
        if not readings:
            raise ValueError("There is nothing to evaluate. Pass loss= or metrics= to Model.")
        return Report.of(figures_of(readings), outcome.preds, self.objective.scored(offer))

    def _offer(self, params: Params, preds: Preds) -> Offer:
        adapter, state, batch, training = self.adapter, self.state, self.batch, self.training

        def apply(params: Params, *inputs: Any, training: bool = training, **named: Any) -> Preds:
            f = adapter.apply(params, state.states, training, named.pop("rng", state.key()))
            if len(inputs) == 1 and not named:
                return call(adapter, f, inputs[0])[0].preds
            with collect():
                return f(*inputs, **named).preds

        offer = {"y_true": batch.y, "y_pred": widen(preds), "x": batch.x}
        offer |= {"sample_weight": batch.sample_weight, "params": params, "states": state.states}
        offer |= {"training": training, "rng": named_key(state.key(), "loss"), "step": state.step}
        if state.ema_params is not None:
            offer["ema_params"] = state.ema_params
        return offer | {"apply": apply}


def call(adapter: Adapter, f: Call, x: PyTree) -> tuple[OutputStates, Added]:
    """Call what the adapter's `init` or `apply` gave, and collect what the module adds."""
    with collect() as added:
        out = call_with(f, adapter.input_signature(), x)
    if not isinstance(out, OutputStates):
        raise TypeError(
            f"An adapter must return OutputStates(preds, params, states), got "
            f"{type(out).__name__}. adapters.testing.check_adapter shows what else it breaks."
        )
    return out, added
