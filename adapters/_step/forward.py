"""The forward pass: call the module, make the offer, and score the predictions."""

import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.added import Added, collect
from adapters._core.batch import (
    Batch,
    as_given,
    call_with,
    count_rows,
    input_names,
    is_regular,
    label_input,
    with_labels,
)
from adapters._core.contract import (
    Adapter,
    Call,
    OutputStates,
    Weights,
)
from adapters._core.errors import listing
from adapters._core.module_for_loss import Called, FirstCall, ModuleForLoss
from adapters._core.paths import by_path
from adapters._core.trees import (
    Params,
    Preds,
    PyTree,
    States,
    cast_like,
    is_abstract,
    named_key,
    shapes_of,
    widen,
    with_zeros,
)
from adapters._core.wrapper import has_forward, with_calling
from adapters._jaxpr.analysis import are_probabilities, flow, part
from adapters._scoring.labels import OUTPUTS, OutputInfo
from adapters._step.objective import Losses, Objective, Terms, for_gradient, total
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
        lender = ModuleForLoss(self.adapter, params, states, self.training, state.key())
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
        lender = ModuleForLoss(
            self.adapter, params, state.states, self.training, state.key(), keeps=False
        )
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

    def _outputs(self, preds: Preds, added: Added) -> OutputInfo:
        declared, known = self.adapter._info(), self.objective.endings
        if preds is None:
            return OutputInfo()
        if self.objective.follows_outputs and self.training not in known:
            known[self.training] = self._probabilities()
        masks = added.masks if declared.describes_outputs else {}
        return OutputInfo(declared.output_names, masks, known.get(self.training, ()))

    def _probabilities(self) -> list[str]:
        """The outputs that end in a softmax or a sigmoid, in this mode."""
        trace = jax.make_jaxpr(lambda params: self._run(params)[0].preds, return_shape=True)
        try:
            jaxpr, preds = trace(self.state.params)
        except jax.errors.JAXTypeError:  # It works only when run eagerly.
            return []
        return list(itertools.compress(by_path(preds), are_probabilities(jaxpr)))

    def _offer(
        self, params: Params, preds: Preds, added: Added, lender: ModuleForLoss
    ) -> dict[str, Any]:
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


_NO_BATCH_FOR_LOSS = (TypeError, AttributeError, ValueError, LookupError)
"""What a loss raises if `init` or `predict` gave the module's inputs, and not its own batch."""
_ONE_EXAMPLE = (
    "The module seems to be written for a single example, but it is given a batch. Map it over "
    "the rows with jax.vmap, as in lambda params, x: jax.vmap(f, (None, 0))(params, x), or with "
    "its framework's vmap. If it does take batches, x has an axis too many."
)


def first_weights(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> Weights:
    """The params and states that the module's first call makes: on the batch, or from a loss."""
    if not losses_call_module(objective, batch):
        return _from_batch(adapter, objective, key, batch)
    weights, lacks_labels = adapter.initial_weights(), batch.y is None and objective.needs_labels
    try:
        if weights is not None:
            return _completed(adapter, objective, key, batch, with_zeros(weights))
        if not (objective.reads_predictions or lacks_labels):
            _rehearse(adapter, objective, key, batch)
    except Called as first:
        inputs, named = with_zeros((first.inputs, first.named))
        # Only the forward pass is sure to make every weight.
        if (
            first.adapter._get_calling().is_side_call
            and batch.x is not None
            and has_forward(adapter)
        ):
            return _from_inputs(adapter, key, batch)
        with collect():
            return with_calling(first.adapter, is_side_call=False).init(key)(*inputs, **named)[1:]
    except _NO_BATCH_FOR_LOSS:
        if weights is not None and (batch.x is None or not has_forward(adapter)):
            raise
        return _from_inputs(adapter, key, batch)
    return _from_inputs(adapter, key, batch)


def unfilled(adapter: Adapter) -> list[str]:
    """The paths of the weights that are only shapes. In `first_weights`, zeros stand for them."""
    parts = map(by_path, adapter._info().known_weights())
    return [path for part in parts for path, weight in part.items() if is_abstract(weight)]


def require_values(adapter: Adapter, apart_from: Collection[str] = ()) -> None:
    if empty := [path for path in unfilled(adapter) if path not in apart_from]:
        raise ValueError(
            f"The module has only the shapes of {listing(empty, 8)}, as eval_shape gives them. "
            "Fill them with model.load_weights, which also takes a dict of arrays by path."
        )


def _completed(
    adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch, weights: Weights
) -> Weights:
    def run(params: Params) -> object:
        state = TrainState(params, weights[1], None, jnp.int32(0), key, ema_params=params)
        return Forward(adapter, objective, state, batch, training=True)(params)

    return adapter._with_added_params(weights[0], key, run), weights[1]


def _from_inputs(adapter: Adapter, key: jax.Array, batch: Batch) -> Weights:
    if batch.x is None:
        raise ValueError(
            "The module makes its weights from its first inputs, but x is None and no loss gets "
            "as far as calling it. Pass data, let a loss ask for `module` and call that, or "
            "call model.init(x) first."
        )
    return call(adapter, adapter.init(key), batch.x, batch.y)[0][1:]


def _from_batch(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> Weights:
    """Like `_from_inputs`, but refuses a module that is written for a single example."""
    inputs = Batch(batch.x, batch.y if label_input(adapter.input_signature()) else None)
    if batch.x is None or not is_regular(inputs):
        return _from_inputs(adapter, key, batch)

    def outputs(*rows: int) -> PyTree:
        """The shapes that inputs with these leading axes give; None if they fail or are unread."""

        def run(x: PyTree, y: PyTree) -> Preds:
            with collect():
                return call(adapter, adapter.init(key), x, y)[0].preds

        given = jax.tree.map(lambda a: a.update(shape=rows + a.shape[1:]), shapes_of(inputs[:2]))
        try:
            jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*given)
        except Exception:
            return None
        is_read = any(flow(jaxpr, [1] * len(jaxpr.in_avals)))
        return [leaf.shape for leaf in jax.tree.leaves(shapes)] if is_read else None

    rows = count_rows(inputs)
    try:
        (preds, params, states), _ = call(adapter, adapter.init(key), batch.x, batch.y)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        if outputs() is None:
            raise
        raise ValueError(f"{_ONE_EXAMPLE} On the batch it raised: {error}") from error
    if objective.needs_labels and inputs.y is None:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(preds)]
        # In a square batch, a product over the rows passes for one over the features.
        is_square = any(leaf.shape == (rows, rows) for leaf in jax.tree.leaves(inputs))
        if is_square or not any(rows in shape for shape in shapes):
            more = outputs(rows + 1)
            if more in (None, shapes) and (one := outputs()) and (more is None or one == shapes):
                raise ValueError(f"{_ONE_EXAMPLE} Its outputs do not have a row for each label.")
    return params, states


def _rehearse(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> None:
    """Run the losses, as far as their first call of the module."""
    lender = FirstCall(adapter)

    def apply(params: Params, *inputs: Any, **named: Any) -> Preds:
        return lender.make(by_method(adapter, named), *inputs, **named)

    offer = offer_of(batch, True, key, jnp.int32(0)) | dict.fromkeys(("params", "states"))
    objective.rehearse(offer | {"ema_params": None, "apply": apply, "module": lender})
