"""The shapes of a model's inputs as JSON, so that it loads without data. Keys are the format."""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey

from adapters._core.batch import Batch, Rest
from adapters._core.compat import is_tree_node, tree_node
from adapters._core.errors import DamagedFileError, printable, quoted, shortened
from adapters._core.trees import Shapes
from adapters._saving import schema
from adapters._saving.manifest import is_numeric, pack, unpack

UNKNOWN = {"other": "unknown"}


class UnknownInputs(ValueError):
    """This program cannot make inputs like those that a save describes."""


def meta(sample: Batch | None, is_lent: bool, weights: Shapes) -> dict[str, Any]:
    """The "inputs". Where a reader may be unable to make them, also the shapes of "weights".

    A sample that `is_lent` is for the losses, which call the module with inputs of their own.
    """
    batch = UNKNOWN if sample is None else describe(tuple(sample))
    inputs, for_losses = (UNKNOWN, batch) if is_lent else (batch, None)
    is_custom = any(keys[-1] == DictKey("other") for keys, _ in jax.tree.leaves_with_path(inputs))
    shapes = describe(weights) if is_custom else None
    return {"inputs": inputs, "loss_inputs": for_losses, "weights": shapes}


def describe(node: Shapes) -> dict[str, Any] | None:
    """The shapes of a batch as JSON, so that a model can be loaded without data."""
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return {"shape": list(node.shape), "dtype": str(node.dtype)}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        taken = {"rest": True} if isinstance(node, Rest) else {}
        return {"dict": [[key, describe(value)] for key, value in node.items()], **taken}
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        fields = [[key, describe(value)] for key, value in node._asdict().items()]
        return {"fields": fields, "class": _name(type(node))}
    if type(node) in (tuple, list):
        return {type(node).__name__: [describe(item) for item in node]}
    return {"other": type(node).__name__, **_custom(node)}


def rebuild(node: Any, path: Path) -> Shapes:
    """What `describe` was given, from the save at `path`."""
    with trying_inputs(path), schema.blamed_on(path):
        return _rebuild(node, path)


@contextlib.contextmanager
def trying_inputs(path: Path) -> Iterator[None]:
    """Blame the save for what goes wrong where its inputs meet this program's classes."""
    try:
        yield
    except (UnknownInputs, DamagedFileError):
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        reason = printable(shortened(f"{type(error).__name__}: {error}", 500))
        raise UnknownInputs(
            f"The model in '{path}' was built from inputs that this one cannot take ({reason}). "
            "Call model.init(x) before loading."
        ) from error


def _rebuild(node: Any, path: Path) -> Shapes:
    match node:
        case None:
            return None
        case {"shape": shape, "dtype": dtype}:
            if not (schema.DTYPE.holds(dtype) and is_numeric(jnp.dtype(dtype))):
                raise TypeError(f"an array of the dtype {quoted(dtype)} cannot be made")
            dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
            return jax.ShapeDtypeStruct(tuple(shape), dtype)
        case {"dict": items}:
            parts = {key: _rebuild(value, path) for key, value in items}
            return Rest(parts) if node.get("rest") else parts
        case {"fields": items}:
            fields = tuple(key for key, _ in items)
            kind: Any = _loaded_class(node.get("class"))
            if getattr(kind, "_fields", None) != fields:
                kind = _stand_in(fields)
            return kind._make(_rebuild(value, path) for _, value in items)
        case {"tuple": items}:
            return tuple(_rebuild(item, path) for item in items)
        case {"list": items}:
            return [_rebuild(item, path) for item in items]
        case {"class": name, "static": static, "children": items} if kind := _loaded_class(name):
            made = tree_node(kind, unpack(static, {}), [_rebuild(item, path) for item in items])
            if made is None:
                raise UnknownInputs(
                    f"The model in '{path}' takes inputs of the type {quoted(node['other'])}, "
                    "which this version of JAX cannot make. Call model.init(x) before loading."
                )
            return made
    takes = f"The model in '{path}' takes inputs of the type {quoted(node['other'])}, which"
    if "class" in node:
        raise UnknownInputs(
            f"{takes} this program has not defined. Import that class, or call model.init(x), "
            "before loading."
        )
    raise UnknownInputs(f"{takes} a file cannot describe. Call model.init(x) before loading.")


def _stand_in(fields: tuple[str, ...]) -> type:
    return collections.namedtuple("Inputs", fields)


def _name(cls: type) -> list[str]:
    return [cls.__module__, cls.__qualname__]


def _custom(node: Shapes) -> dict[str, Any]:
    """A pytree node of the user's own, if JSON can hold its static data."""
    structure: Any
    children, structure = jax.tree.flatten(node, lambda child: child is not node)
    try:
        static, arrays = pack(structure.node_data()[1], "")
    except TypeError:
        return {}
    parts = {
        "class": _name(type(node)),
        "static": static,
        "children": list(map(describe, children)),
    }
    return {} if arrays else parts


def _loaded_class(name: list[str] | None) -> type | None:
    """The pytree class that this program has defined under a name. A file imports nothing."""
    found, seen = [object] if name else [], {id(object)}
    for cls in found:
        found += [new for new in type.__subclasses__(cls) if id(new) not in seen]
        seen.update(map(id, type.__subclasses__(cls)))
    named = [c for c in found if name and c.__qualname__ == name[1] and is_tree_node(c)]
    # A script that trains is `__main__`, and has its own name when another one imports it.
    return max(reversed(named), key=lambda cls: _name(cls) == name, default=None)
