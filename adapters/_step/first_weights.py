"""The weights that a module starts with, which some make only when they are first called."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.added import collect
from adapters._core.batch import Batch, count_rows, is_regular, label_input
from adapters._core.contract import Adapter, Weights, calling_of, completed, known_weights
from adapters._core.errors import listing
from adapters._core.jaxprs import flow
from adapters._core.lending import Called, FirstCall
from adapters._core.paths import by_path
from adapters._core.trees import Params, Preds, PyTree, is_abstract, shapes_of, with_zeros
from adapters._core.wrapping import has_forward, with_calling
from adapters._step.forward import Forward, by_method, call, losses_call_module, offer_of
from adapters._step.objective import Objective
from adapters._step.state import TrainState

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
