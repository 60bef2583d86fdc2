"""Nested Python state as JSON and named arrays, with nothing pickled."""

import base64
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.keys import is_key
from adapters._core.paths import join, unused_name
from adapters._core.text import quoted
from adapters._storage import forms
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
        if type(node) is list and {*map(type, node)} <= {int, float}:  # Quick for a long history.
            return list(node)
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

    packed = encode(tree, prefix), dict(arrays)
    arrays.clear()  # `encode` is in a reference cycle, which would keep the arrays alive.
    return packed


def unpack(value: Any, arrays: Mapping[str, Any]) -> Any:
    """Rebuild the tree that `pack` split. Anything that it cannot have made is `Malformed`."""
    unused = dict(arrays)

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(decode, node))
        if not isinstance(node, dict):
            return node
        match list(node.items()):
            case [("dict", dict(items))]:
                return {key: decode(item) for key, item in items.items()}
            case [("tuple", list(items))]:
                return tuple(map(decode, items))
            case [("jax", str(name))] if name in unused:
                return unused.pop(name)
            case [("numpy", str(name))] if name in unused and not is_key(unused[name]):
                return np.array(unused.pop(name))
            case [("inline", [dtype, shape, str(data)])]:
                return _inline(dtype, shape, data)
            case [("scalar", [dtype, [], str(data)])]:
                return _inline(dtype, [], data)[()]
        raise forms.Malformed(f"{quoted(node)} is not a packed value, or its array is missing")

    forms.check(value, forms.SHALLOW, "a packed value")
    return decode(value)


def _inline(dtype: Any, shape: Any, data: str) -> np.ndarray:
    forms.check(dtype, forms.DTYPE, "the dtype of a packed array")
    forms.check(shape, forms.SHAPE, "the shape of a packed array")
    try:
        array = np.frombuffer(base64.b64decode(data, validate=True), jnp.dtype(dtype))
        if array.dtype.kind == "U" and (array.view(np.uint32) > sys.maxunicode).any():
            raise ValueError("its text is not Unicode")
        return array.reshape(shape).copy()
    except ValueError as error:
        raise forms.Malformed(f"a packed array of {dtype} cannot be read ({error})") from None
