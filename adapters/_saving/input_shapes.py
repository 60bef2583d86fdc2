"""The shapes of a model's inputs as JSON, so that it loads without data. Keys are the format."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey

from adapters._core.batch import Batch, Rest
from adapters._core.compat import is_tree_node, tree_node
from adapters._core.errors import DamagedFileError, printable, quoted, shortened
from adapters._core.trees import Shapes
from adapters._saving import manifest
from adapters._saving.archive import Saved

UNKNOWN = {"other": "unknown"}


class UnknownInputs(ValueError):
    """This program cannot make inputs like those that a save describes."""


def meta(sample: Batch | None, is_for_losses: bool, weights: Shapes) -> dict[str, Any]:
    """The "inputs". Where a reader may be unable to make them, also the shapes of "weights".

    A sample `is_for_losses` if these call the module themselves, with inputs of their own.
    """
    batch = UNKNOWN if sample is None else _describe(tuple(sample))
    inputs, for_losses = (UNKNOWN, batch) if is_for_losses else (batch, None)
    is_custom = any(keys[-1] == DictKey("other") for keys, _ in jax.tree.leaves_with_path(inputs))
    shapes = _describe(weights) if is_custom else None
    return {"inputs": inputs, "loss_inputs": for_losses, "weights": shapes}


def _describe(node: Shapes) -> dict[str, Any] | None:
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return {"shape": list(node.shape), "dtype": str(node.dtype)}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        taken = {"rest": True} if isinstance(node, Rest) else {}
        return {"dict": [[key, _describe(value)] for key, value in node.items()], **taken}
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        fields = [[key, _describe(value)] for key, value in node._asdict().items()]
        return {"fields": fields, "class": _name(type(node))}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_describe(item) for item in node]}
    other = {"other": type(node).__name__}
    structure: Any
    children, structure = jax.tree.flatten(node, lambda child: child is not node)
    # A pytree node of the user's own can be made again if JSON holds its static data.
    try:
        static, arrays = manifest.pack(structure.node_data()[1], "")
    except TypeError:
        return other
    parts = {"class": _name(type(node)), "static": static, "children": [*map(_describe, children)]}
    return other if arrays else other | parts


def saved_batch(saved: Saved, key: str = "inputs") -> Batch:
    """The shapes of the batch that the saved model was built from."""
    with trying_inputs(saved):
        x, y, sample_weight = _rebuild(saved.meta[key], saved)
        return Batch(x, y, sample_weight)


def saved_weights(saved: Saved) -> tuple[Shapes, Shapes]:
    with trying_inputs(saved):
        params, states = _rebuild(saved.meta["weights"], saved)
        return params, states


@contextlib.contextmanager
def trying_inputs(saved: Saved) -> Iterator[None]:
    """Blame the save for what goes wrong where its inputs meet this program's classes."""
    try:
        with manifest.blamed_on(saved.path):
            yield
    except (UnknownInputs, DamagedFileError):
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        reason = printable(shortened(f"{type(error).__name__}: {error}", 500))
        raise UnknownInputs(
            f"The model in '{saved.path}' was built from inputs that this one cannot take "
            f"({reason}). Call model.init(x) before loading."
        ) from error


def _rebuild(node: Any, saved: Saved) -> Shapes:
    """What `_describe` was given."""
    match node:
        case None:
            return None
        case {"shape": shape, "dtype": dtype}:
            if not (manifest.DTYPE.holds(dtype) and manifest.is_numeric(jnp.dtype(dtype))):
                raise TypeError(f"an array of the dtype {quoted(dtype)} cannot be made")
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))
        case {"dict": items}:
            parts = {key: _rebuild(value, saved) for key, value in items}
            return Rest(parts) if node.get("rest") else parts
        case {"fields": items}:
            fields = tuple(key for key, _ in items)
            kind: Any = _loaded_class(node.get("class"))
            if getattr(kind, "_fields", None) != fields:
                kind = cast(Any, collections.namedtuple)("Inputs", fields)
            return kind._make(_rebuild(value, saved) for _, value in items)
        case {"tuple": items}:
            return tuple(_rebuild(item, saved) for item in items)
        case {"list": items}:
            return [_rebuild(item, saved) for item in items]
        case {"class": name, "static": static, "children": items} if kind := _loaded_class(name):
            children = [_rebuild(item, saved) for item in items]
            if (made := tree_node(kind, manifest.unpack(static, {}), children)) is not None:
                return made
            trouble = "this version of JAX cannot make. Call model.init(x)"
        case {"class": _}:
            trouble = "this program has not defined. Import that class, or call model.init(x),"
        case _:
            trouble = "a file cannot describe. Call model.init(x)"
    raise UnknownInputs(
        f"The model in '{saved.path}' takes inputs of the type {quoted(node['other'])}, which "
        f"{trouble} before loading."
    )


def _name(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _loaded_class(name: list[str] | None) -> type | None:
    """The pytree class that this program has defined under a name. A file imports nothing."""
    found, seen = [object] if name else [], {id(object)}
    for cls in found:
        found += [new for new in type.__subclasses__(cls) if id(new) not in seen]
        seen.update(map(id, type.__subclasses__(cls)))
    named = [c for c in found if name and c.__qualname__ == name[1] and is_tree_node(c)]
    # A script that trains is `__main__`, and has its own name when another one imports it.
    return max(reversed(named), key=lambda cls: _name(cls) == name, default=None)
