"""The weights that a module starts with, which some make only when they are first called."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.added import collect
from adapters._core.batch import Batch
from adapters._core.contract import Adapter, Weights, calling_of, completed, known_weights
from adapters._core.errors import listing
from adapters._core.lending import Called, FirstCall
from adapters._core.paths import by_path
from adapters._core.trees import Params, Preds, is_abstract, with_zeros
from adapters._core.wrapping import has_forward, with_calling
from adapters._step.forward import Forward, by_method, call, losses_call_module, offer_of
from adapters._step.objective import Objective
from adapters._step.state import TrainState

_NO_BATCH_FOR_LOSS = (TypeError, AttributeError, ValueError, LookupError)
"""What a loss raises if `init` or `predict` gave the module's inputs, and not its own batch."""


def first_weights(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> Weights:
    """The params and states that the module's first call makes: on the batch, or from a loss."""
    if not losses_call_module(objective, batch):
        return _from_inputs(adapter, key, batch)
    weights, lacks_labels = adapter.initial_weights(), batch.y is None and objective.needs_labels
    try:
        if weights is not None:
            return _completed(adapter, objective, key, batch, with_zeros(weights))
        if not (objective.reads_predictions or lacks_labels):
            _rehearse(adapter, objective, key, batch)
    except Called as first:
        inputs, named = with_zeros((first.inputs, first.named))
        # Only the forward pass is sure to make every weight.
        if calling_of(first.adapter).is_side_call and batch.x is not None and has_forward(adapter):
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
    parts = map(by_path, known_weights(adapter))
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

    return completed(adapter, weights[0], key, run), weights[1]


def _from_inputs(adapter: Adapter, key: jax.Array, batch: Batch) -> Weights:
    if batch.x is None:
        raise ValueError(
            "The module makes its weights from its first inputs, but x is None and no loss gets "
            "as far as calling it. Pass data, let a loss ask for `module` and call that, or "
            "call model.init(x) first."
        )
    return call(adapter, adapter.init(key), batch.x, batch.y)[0][1:]


def _rehearse(adapter: Adapter, objective: Objective, key: jax.Array, batch: Batch) -> None:
    """Run the losses, as far as their first call of the module."""
    lender = FirstCall(adapter)

    def apply(params: Params, *inputs: Any, **named: Any) -> Preds:
        return lender.make(by_method(adapter, named), *inputs, **named)

    offer = offer_of(batch, True, key, jnp.int32(0)) | dict.fromkeys(("params", "states"))
    objective.rehearse(offer | {"ema_params": None, "apply": apply, "module": lender})
