"""Nested Python state as JSON and named arrays, with nothing pickled."""

import base64
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.paths import join, unused_name
from adapters._storage.manifest import is_numeric

_INLINE_BYTES = 256
_TEXT_AND_TIME = "SUMm"  # Kinds of dtype that a safetensors file cannot hold.


def pack(tree: Any, prefix: str) -> tuple[Any, dict[str, Any]]:
    """Split a tree into a JSON value and the arrays that it names, starting with `prefix`."""
    arrays: dict[str, Any] = {}

    def refer(kind: str, array: Any, place: str) -> dict[str, str]:
        name = unused_name(place, arrays, "#")
        arrays[name] = array
        return {kind: name}

    def encode(node: Any, place: str) -> Any:
        # Types must match exactly: a subclass would come back without its behaviour.
        if node is None or type(node) in (bool, int, float, str):
            return node
        if type(node) in (list, tuple):
            items = [encode(item, join(place, index)) for index, item in enumerate(node)]
            return items if type(node) is list else {"tuple": items}
        if type(node) is dict:
            for key in node:
                if not isinstance(key, str):
                    raise TypeError(
                        f"Cannot save the dict at {place!r}: its key {key!r} is not a string."
                    )
            return {"dict": {key: encode(item, join(place, key)) for key, item in node.items()}}
        if isinstance(node, jax.Array):
            return refer("jax", node, place)
        if type(node) is np.ndarray or isinstance(node, np.generic):
            array = np.asarray(node, node.dtype.newbyteorder("="))
            numeric = is_numeric(array.dtype)
            if numeric and array.nbytes > _INLINE_BYTES:
                return refer("numpy", array.copy(), place)
            if numeric or array.dtype.kind in _TEXT_AND_TIME:
                data = base64.b64encode(array.tobytes()).decode()
                kind = "scalar" if isinstance(node, np.generic) else "inline"
                return {kind: [str(array.dtype), list(array.shape), data]}
        what = type(node).__name__ + (f" of {node.dtype}" if type(node) is np.ndarray else "")
        raise TypeError(
            f"Cannot save the {what} at {place!r}. Use plain dicts with string keys, lists, "
            "tuples, None, numbers, strings, and NumPy or JAX arrays."
        )

    return encode(tree, prefix), arrays


def unpack(value: Any, arrays: Mapping[str, Any]) -> Any:
    """Rebuild the tree that `pack` split."""
    if isinstance(value, list):
        return [unpack(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "dict":
        return {key: unpack(item, arrays) for key, item in content.items()}
    if kind == "tuple":
        return tuple(unpack(content, arrays))
    if kind == "jax":
        return arrays[content]
    if kind == "numpy":
        return np.array(arrays[content])
    dtype, shape, data = content
    array = np.frombuffer(base64.b64decode(data), jnp.dtype(dtype)).reshape(shape).copy()
    return array[()] if kind == "scalar" else array
