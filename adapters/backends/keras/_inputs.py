"""The inputs of a functional Keras model, in the structure that it was made with."""

import inspect
import keyword
from collections.abc import Mapping
from typing import Any

import jax
import keras

from adapters._core.errors import listing, suggestion
from adapters._core.trees import Shapes

_P = inspect.Parameter
ANY_INPUTS = inspect.Signature([_P("inputs", _P.VAR_POSITIONAL)])
"""A signature under which a dict of inputs is passed whole."""


def _graph_names(model: keras.Model) -> list[str]:
    if isinstance(model.input, Mapping):
        return list(model.input)
    return [tensor.name for tensor in model.inputs]


def graph_signature(model: keras.Model) -> inspect.Signature:
    """Several inputs by name, which also tells a list of inputs from a list of batches."""
    names = _graph_names(model)
    if len(names) < 2 or any(not name.isidentifier() or keyword.iskeyword(name) for name in names):
        return ANY_INPUTS
    optional = any(
        isinstance(one, keras.layers.InputLayer) and one.optional for one in model.layers
    )
    default = None if optional else _P.empty
    return inspect.Signature([_P(n, _P.POSITIONAL_OR_KEYWORD, default=default) for n in names])


def graph_inputs(model: keras.Model, x: Any) -> Any:
    """Inputs in the structure that a functional model was made with."""
    expected, names = model.input, _graph_names(model)
    if isinstance(x, Mapping):
        if unknown := [key for key in x if key not in names]:
            raise ValueError(
                f"x has the key {unknown[0]!r}, which matches no input of the Keras model."
                f"{suggestion(unknown[0], names)} Its inputs are: {listing(names)}."
            )
        # Keras names any input that is left as None and is not optional.
        if isinstance(expected, Mapping):
            return {name: x.get(name) for name in names}
        return keras.tree.pack_sequence_as(expected, [x.get(name) for name in names])
    if isinstance(expected, Mapping) and len(names) > 1:
        raise ValueError(
            f"The Keras model takes its inputs by name, but got a {type(x).__name__}. "
            f"Pass a dict with the keys {listing(names)}."
        )
    leaves = keras.tree.flatten(x)
    if len(leaves) != len(model.inputs):
        raise ValueError(
            f"The Keras model takes {len(model.inputs)} inputs ({listing(names)}), but got "
            f"{len(leaves)}. Pass them as a tuple or a dict."
        )
    return keras.tree.pack_sequence_as(expected, leaves)


def input_shapes(model: keras.Layer) -> Shapes:
    """One row of the inputs that a model was made with. None if it has none, or a size is open."""
    is_graph = isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "inputs")
    if not is_graph or any(None in tensor.shape[1:] for tensor in model.inputs):
        return None
    shapes = [jax.ShapeDtypeStruct((t.shape[0] or 1, *t.shape[1:]), t.dtype) for t in model.inputs]
    if isinstance(model, keras.Function) and isinstance(model.input, Mapping):
        return keras.tree.pack_sequence_as(dict(model.input), shapes)
    return shapes[0] if len(shapes) == 1 else tuple(shapes)
