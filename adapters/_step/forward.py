"""The forward pass: call the module, make the offer, and score the predictions."""

import dataclasses
import itertools
from typing import Any

import jax

from adapters._core.added import Added, collect
from adapters._core.batch import Batch, as_given, call_with, count_rows, input_names, with_labels
from adapters._core.contract import Adapter, Call, OutputStates, declared_by
from adapters._core.endings import are_probabilities
from adapters._core.keys import named_key
from adapters._core.lending import Lender
from adapters._core.paths import by_path
from adapters._core.scopes import part
from adapters._core.trees import Params, Preds, PyTree, States, cast_like, widen
from adapters._core.wrapping import with_calling
from adapters._scoring.outputs import OUTPUTS, Outputs
from adapters._step.mean_weights import for_gradient
from adapters._step.objective import Losses, Objective, Terms, total
from adapters._step.report import Report, figures_of
from adapters._step.state import TrainState
from adapters._wrappers.call_options import method_name


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a forward pass gives. `terms` are those of `losses`, as the gradient divides them."""

    preds: Preds
    states: States
    losses: Losses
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
        state, objective = self.state, self.objective
        preds, states, added = None, state.states, Added.nothing()
        if self._is_called_for_losses:
            (preds, _, states), added = self._run(params)
        lender = Lender(self.adapter, params, states, self.training, state.key())
        losses = objective.losses(self._offer(params, preds, added, lender), added)
        terms = Terms((k, for_gradient(t, state.mean_weights)) for k, t in losses.terms.items())
        return Outcome(preds, cast_like(lender.states, state.states), losses, terms)

    def loss(self, params: Params) -> jax.Array:
        """The whole loss, for an optimizer that tries other params."""
        return total(self(params).terms)

    def report(
        self,
        params: Params,
        outcome: Outcome,
        grads: Params = None,
        overflowed: jax.Array | None = None,
    ) -> Report:
        """The loss terms and the metrics of an outcome, and of its gradient if there is one."""
        state, objective = self.state, self.objective
        preds, added = outcome.preds, outcome.losses.added
        if objective.reads_predictions and not self._is_called_for_losses:
            (preds, _, _), added = self._run(params)  # For the metrics alone: it changes no state.
        lender = Lender(self.adapter, params, state.states, self.training, state.key(), keeps=False)
        offer = self._offer(params, preds, added, lender)
        offer |= {} if grads is None else {"grads": grads}
        readings = objective.readings(outcome.losses, offer, overflowed)
        if not readings:
            raise ValueError("There is nothing to evaluate. Pass loss= or metrics= to Model.")
        return Report.of(figures_of(readings), preds, outcome.states, objective.scored(offer))

    @property
    def _is_called_for_losses(self) -> bool:
        return not losses_call_module(self.objective, self.batch)

    def _run(self, params: Params) -> tuple[OutputStates, Added]:
        if self.batch.x is None:
            raise ValueError(
                "x is None, so there are no predictions for a loss or metric to read. Pass data, "
                "let preprocess= make it, or write a loss that asks for `module` and calls that."
            )
        apply = self.adapter.apply(params, self.state.states, self.training, self.state.key())
        out, added = call(self.adapter, apply, self.batch.x, self.batch.y)
        _check_rows(self.batch, out.preds)
        return out, added

    def _outputs(self, preds: Preds, added: Added) -> Outputs:
        declared, known = declared_by(self.adapter), self.objective.endings
        if preds is None:
            return Outputs()
        if self.objective.follows_outputs and self.training not in known:
            known[self.training] = self._probabilities()
        masks = added.masks if declared.describes_outputs else {}
        return Outputs(declared.output_names, masks, known.get(self.training, ()))

    def _probabilities(self) -> list[str]:
        """The outputs that end in a softmax or a sigmoid, in this mode."""
        trace = jax.make_jaxpr(lambda params: self._run(params)[0].preds, return_shape=True)
        try:
            jaxpr, preds = trace(self.state.params)
        except jax.errors.JAXTypeError:  # It works only when run eagerly.
            return []
        return list(itertools.compress(by_path(preds), are_probabilities(jaxpr)))

    def _offer(self, params: Params, preds: Preds, added: Added, lender: Lender) -> dict[str, Any]:
        state, batch, training = self.state, self.batch, self.training

        def apply(params: Params, *inputs: Any, training: bool = training, **named: Any) -> Preds:
            adapter = by_method(self.adapter, named)
            f = adapter.apply(params, state.states, training, named.pop("rng", state.key()))
            if len(inputs) == 1 and not named:
                return call(adapter, f, inputs[0], batch.y)[0].preds
            with collect():
                return with_labels(f, adapter.input_signature(), batch.y)(*inputs, **named).preds

        weights = {"params": params, "states": state.states}
        offer = offer_of(batch, training, state.key(), state.step) | {"y_pred": widen(preds)}
        if state.ema_params is not None:
            weights["ema_params"] = state.ema_params
        return (
            offer
            | weights
            | {"apply": apply, "module": lender, OUTPUTS: self._outputs(preds, added)}
        )


def losses_call_module(objective: Objective, batch: Batch) -> bool:
    """Whether calling the module is left to the losses, as it must be without any data."""
    return objective.calls_module or (batch.x is None and not objective.reads_predictions)


def offer_of(batch: Batch, training: bool, key: jax.Array, step: jax.Array) -> dict[str, Any]:
    """The part of the offer that needs no weights."""
    offer = {"y_true": batch.y, "y_pred": None, "x": batch.x, "sample_weight": batch.sample_weight}
    offer |= {"training": training, "rng": named_key(key, "loss"), "step": step}
    return offer | {"batch": as_given(batch)}


def by_method(adapter: Adapter, named: dict[str, Any]) -> Adapter:
    """The adapter for the `method=` among a call's keywords, which is taken out of them."""
    if "method" not in named or "method" in input_names(adapter.input_signature())[0]:
        return adapter
    method = named.pop("method")
    if not method:
        return adapter
    return with_calling(adapter, method=method_name(method), is_side_call=True)


def call(adapter: Adapter, f: Call, x: PyTree, y: PyTree = None) -> tuple[OutputStates, Added]:
    """Call what the adapter's `init` or `apply` gave, and collect what the module adds."""
    with collect() as added, part("module"):
        out = call_with(f, adapter.input_signature(), x, y)
    if not isinstance(out, OutputStates):
        raise TypeError(
            f"An adapter must return OutputStates(preds, params, states), got "
            f"{type(out).__name__}. adapters.testing.check_adapter shows what else it breaks."
        )
    return out, added


def _check_rows(batch: Batch, preds: Preds) -> None:
    """The arrays of a batch may differ in length, but something must have the labels' rows."""
    rows = count_rows(batch)
    lengths = {p: a.shape[0] for p, a in by_path(batch).items() if getattr(a, "shape", ())}
    others = (getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves((batch.x, preds)))
    if lengths and (rows,) not in others:
        sizes = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ValueError(
            f"The batch has parts of different lengths: {sizes}. No input and no output of the "
            f"module has {rows} rows. Give each row one label."
        )
