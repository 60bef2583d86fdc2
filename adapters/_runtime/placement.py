"""Where the state and the batches lie when there are several devices."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from adapters._core.errors import check_count, listing
from adapters._core.paths import by_path, first_matches, map_by_path
from adapters._step.state import TrainState

_LIKE_PARAMS = ("params", "ema_params", "opt_state", "pending")


class Placement:
    """A mesh, and a sharding for each array on it.

    Args:
        sharding: "data", "fsdp", a mesh, or `(mesh, {pattern: PartitionSpec})`. A mesh is a
            `jax.sharding.Mesh`, or a dict of axis sizes.
    """

    def __init__(self, sharding: Any) -> None:
        self._fsdp = isinstance(sharding, str) and sharding == "fsdp"
        mesh, rules = (
            sharding if isinstance(sharding, tuple) and len(sharding) == 2 else (sharding, {})
        )
        if isinstance(sharding, str) and sharding in ("data", "fsdp"):
            mesh = {"data": jax.device_count()}
        if not isinstance(mesh, Mesh | Mapping) or not isinstance(rules, Mapping):
            raise ValueError(
                f"sharding={sharding!r} is not a valid choice. Choose from: None, 'data', 'fsdp', "
                "a mesh, or (mesh, {path pattern: PartitionSpec})."
            )
        self.mesh = _automatic(mesh)
        self._rules = {pattern: self._spec(pattern, spec) for pattern, spec in rules.items()}
        used = {axis for spec in self._rules.values() for part in spec for axis in _axes(part)}
        names = self.mesh.axis_names
        self._batch_axes = tuple(n for n in names if n in ("data", "batch")) or tuple(
            n for n in names if n not in used
        )
        self.replicated = NamedSharding(self.mesh, PartitionSpec())

    def of_state(self, state: TrainState) -> Any:
        """A sharding for each leaf. Moments, averages and gradient sums lie like their weight."""
        params = by_path(state.params)
        owners = first_matches("sharding", list(self._rules), list(params))
        specs = {path: self._checked(path, params[path].shape, owners[path]) for path in owners}

        def one(path: str, leaf: Any) -> NamedSharding:
            parts = path.split("/")
            if parts[0] not in _LIKE_PARAMS:
                return self.replicated
            if self._fsdp:
                return NamedSharding(self.mesh, self._largest_axis(leaf.shape))
            for start in range(1, len(parts) + 1):
                own = "/".join(parts[start:])
                if own in params and params[own].shape == leaf.shape:
                    return NamedSharding(self.mesh, specs.get(own, PartitionSpec()))
            return self.replicated

        return map_by_path(one, state)

    def of_rows(self, rows: int, axis: int = 0) -> NamedSharding:
        """The sharding of a batch. One that does not divide evenly runs replicated, unpadded."""
        if not self._batch_axes or rows % self._size(self._batch_axes):
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self._batch_axes))

    def _size(self, part: Any) -> int:
        return math.prod(self.mesh.shape[axis] for axis in _axes(part))

    def _largest_axis(self, shape: tuple[int, ...]) -> PartitionSpec:
        even = [axis for axis, size in enumerate(shape) if size and size % self.mesh.size == 0]
        if not even:
            return PartitionSpec()
        return PartitionSpec(*[None] * max(even, key=shape.__getitem__), "data")

    def _spec(self, pattern: str, spec: Any) -> PartitionSpec:
        if not isinstance(spec, PartitionSpec | tuple | list):
            raise TypeError(
                f"The sharding rule {pattern!r} needs a PartitionSpec, such as "
                f"jax.P(None, 'model'), got {spec!r}."
            )
        for axis in (axis for part in spec for axis in _axes(part)):
            if axis not in self.mesh.axis_names:
                raise ValueError(
                    f"The sharding rule {pattern!r} names the axis {axis!r}, but the mesh has "
                    f"{dict(self.mesh.shape)}. Use one of {listing(self.mesh.axis_names)}."
                )
        return PartitionSpec(*spec)

    def _checked(self, path: str, shape: tuple[int, ...], pattern: str) -> PartitionSpec:
        spec = self._rules[pattern]
        sizes = [self._size(part) for part in spec]
        if len(sizes) > len(shape) or any(n % size for n, size in zip(shape, sizes, strict=False)):
            raise ValueError(
                f"The sharding rule {pattern!r} cannot split {path!r} of shape {shape} into "
                f"{tuple(sizes)} parts, as {spec} asks on the mesh {dict(self.mesh.shape)}. "
                "Narrow the pattern, split another axis, or change the sizes."
            )
        return spec


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Place an array of which every process holds the same copy."""
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(put(jax.random.key_data(array), sharding))
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def _axes(part: Any) -> tuple[str, ...]:
    return () if part is None else (part,) if isinstance(part, str) else tuple(part)


def _automatic(mesh: Mesh | Mapping[str, int]) -> Mesh:
    """The mesh with automatic axes: explicit ones break gathers and per-row keys."""
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    if any(isinstance(size, PartitionSpec | tuple) for size in mesh.values()):
        raise ValueError("Sharding rules need a mesh: pass sharding=(mesh, rules).")
    sizes = [check_count(f"The size of the mesh axis {name!r}", n) for name, n in mesh.items()]
    if math.prod(sizes) != jax.device_count():
        raise ValueError(
            f"The mesh {dict(mesh)} needs {math.prod(sizes)} devices, but there are "
            f"{jax.device_count()}. Choose sizes whose product is {jax.device_count()}."
        )
    return jax.make_mesh(tuple(sizes), tuple(mesh), (AxisType.Auto,) * len(sizes))
