"""The mesh of `jax.set_mesh`: the user's code runs under it, and ours does not."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from adapters._core.compat import get_mesh
from adapters._core.trees import PyTree

Axes: TypeAlias = str | tuple[str, ...] | None
"""The axes of a mesh that split one axis of an array."""

_aside: ContextVar[Mesh | None] = ContextVar("mesh", default=None)


def none() -> Mesh:
    """The mesh that stands for having none."""
    return Mesh(np.empty((), object), ())


def is_set() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def of_user() -> Mesh | None:
    """The user's mesh, whether it is set or has been set aside."""
    return get_mesh() if is_set() else _aside.get()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Unset the user's mesh: JAX would put each new array on it, and refuse arrays of another."""
    token = _aside.set(of_user())
    try:
        with jax.set_mesh(none()) if is_set() else contextlib.nullcontext():
            yield
    finally:
        _aside.reset(token)


def restored() -> contextlib.AbstractContextManager[Any]:
    """Within `set_aside`, set the user's mesh again, for a block of their own code."""
    return entered(_aside.get())


def entered(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def names_in(axes: Axes) -> tuple[str, ...]:
    return (
        (axes,) if isinstance(axes, str) else tuple(axes) if isinstance(axes, tuple | list) else ()
    )


def explicit_axes(mesh: Mesh) -> tuple[str, ...]:
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return tuple(name for name, kind in kinds if kind == AxisType.Explicit)


def automatic(mesh: Mesh) -> Mesh:
    """The mesh with automatic axes: explicit ones break gathers and per-row keys."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def mesh_of(array: object) -> Mesh | None:
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    mesh = getattr(array.sharding, "mesh", None) if is_concrete else None  # type: ignore[attr-defined]
    return mesh if isinstance(mesh, Mesh) else None


def typed_for(mesh: Mesh, tree: PyTree) -> PyTree:
    """Move to `mesh`, without copying, the arrays whose own mesh differs only in axis types."""

    def one(leaf: Any) -> Any:
        own = mesh_of(leaf)
        if own is None or own == mesh or automatic(own) != automatic(mesh):
            return leaf
        return jax.device_put(leaf, NamedSharding(mesh, leaf.sharding.spec))

    return jax.tree.map(one, tree)
