"""The shapes of a batch as JSON, so that a model can be loaded without data."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.trees import Shapes


def describe(node: Shapes) -> dict[str, Any] | None:
    """A JSON value for a pytree of shapes."""
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return {"shape": list(node.shape), "dtype": str(node.dtype)}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        return {"dict": [[key, describe(value)] for key, value in node.items()]}
    if hasattr(node, "_fields"):
        return {"fields": [[key, describe(value)] for key, value in node._asdict().items()]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [describe(item) for item in node]}
    return {"other": type(node).__name__}


def rebuild(node: Any, path: Path) -> Shapes:
    """What `describe` was given, from the save at `path`."""
    match node:
        case None:
            return None
        case {"shape": shape, "dtype": dtype}:
            return jax.ShapeDtypeStruct(
                tuple(shape), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
            )
        case {"dict": items}:
            return {key: rebuild(value, path) for key, value in items}
        case {"fields": items}:
            kind: Any = collections.namedtuple("Inputs", [key for key, _ in items])  # type: ignore[misc]
            return kind(*(rebuild(value, path) for _, value in items))
        case {"tuple": items}:
            return tuple(rebuild(item, path) for item in items)
        case {"list": items}:
            return [rebuild(item, path) for item in items]
    raise ValueError(
        f"The model in '{path}' takes inputs of the type {node['other']}, which a file cannot "
        "describe. Call model.init(x) before loading."
    )
