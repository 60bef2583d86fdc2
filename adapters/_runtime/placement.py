"""Where the state and the batches lie: on one device, or on a mesh."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from adapters._core.batch import Batch, count_rows
from adapters._core.errors import check_count, listing, warn
from adapters._core.paths import by_path, first_matches, matches
from adapters._core.peers import Alone, Peers, everyone
from adapters._core.trees import Array, PyTree, Shapes, shapes_of
from adapters._step.state import TrainState
from adapters._wrappers.lora.factors import is_factor

T = TypeVar("T")
Function: TypeAlias = Callable[..., T]
Axes = str | tuple[str, ...] | None

_LIKE_PARAMS = ("params", "ema_params", "opt_state", "pending", "remainders")


class OneDevice:
    """JAX's default device, with the methods of `OnMesh`. Each sharding is None."""

    peers: Peers = Alone()
    replicated = None

    def of_state(self, state: TrainState) -> list[None]:
        return [None] * len(jax.tree.leaves(state))

    def of_batch(self, batch: Batch, axis: int = 0) -> list[None]:
        return [None] * len(jax.tree.leaves(batch))

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree)

    def constrain(self, tree: T, shardings: PyTree) -> T:
        return tree

    def jit(self, f: Function[T], shardings: PyTree, donate: Sequence[int]) -> Function[T]:
        return jax.jit(f, donate_argnums=donate)


class OnMesh:
    """The mesh that `Model(sharding=...)` asks for, and a sharding for each array on it."""

    def __init__(self, sharding: Any) -> None:
        self._name = sharding if isinstance(sharding, str) else None
        is_pair = isinstance(sharding, tuple) and len(sharding) == 2
        mesh, rules = sharding if is_pair else (sharding, {})
        if self._name in ("data", "fsdp"):
            mesh = {"data": jax.device_count()}
        if not isinstance(mesh, Mesh | Mapping) or not isinstance(rules, Mapping):
            raise ValueError(
                f"sharding={sharding!r} is not a valid choice. Choose from: None, 'data', 'fsdp', "
                "a mesh, or (mesh, {path pattern: PartitionSpec})."
            )
        self.mesh = _automatic(mesh)
        self._rules = {pattern: self._spec(pattern, spec) for pattern, spec in rules.items()}
        used = {axis for spec in self._rules.values() for part in spec for axis in _axes(part)}
        named = tuple(name for name in self.mesh.axis_names if name in ("data", "batch"))
        self._batch_axes = named or tuple(name for name in self.mesh.axis_names if name not in used)
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.peers = everyone()
        config = jax.config.values
        cached = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
        if cached and self.peers.count > 1 and jax.default_backend() == "cpu":
            warn(
                "Several CPU processes with JAX's compilation cache can hang, as they do on JAX "
                "0.12.1 when one loads a program and another compiles it. Start the script with "
                'jax.config.update("jax_enable_compilation_cache", False).'
            )

    def __reduce__(self) -> tuple[Callable[..., "Placement"], tuple[Any, ...]]:
        """Devices do not pickle, and the process that reads this may have others."""
        if self._name is not None:
            return OnMesh, (self._name,)
        return _on_same_devices, (self.mesh.device_ids, self.mesh.axis_names, self._rules)

    def of_state(self, state: TrainState) -> list[NamedSharding]:
        """A sharding for each leaf. Moments, averages and gradient sums lie like their weight."""
        params = by_path(state.params)
        owners = first_matches("sharding", list(self._rules), list(params))
        # A rule for a matrix is none for LoRA's factors, which are small and lie below its path.
        rules = {p: rule for p, rule in owners.items() if not _is_for_parent(rule, p, params)}
        specs = {
            path: self._checked(path, params[path].shape, rule) for path, rule in rules.items()
        }

        def one(path: str, leaf: Shapes) -> NamedSharding:
            parts = path.split("/")
            if parts[0] not in _LIKE_PARAMS:
                return self.replicated
            if self._name == "fsdp":
                return NamedSharding(self.mesh, self._largest_axis(leaf.shape))
            for start in range(1, len(parts) + 1):
                own = "/".join(parts[start:])
                if own in params and params[own].shape == leaf.shape:
                    return NamedSharding(self.mesh, specs.get(own, PartitionSpec()))
            return self.replicated

        return [one(path, leaf) for path, leaf in by_path(state).items()]

    def of_batch(self, batch: Batch, axis: int = 0) -> list[NamedSharding]:
        """A sharding for each array of a batch. Those that do not have its rows are replicated."""
        rows = count_rows(batch, axis)
        has_rows = (leaf.shape[axis : axis + 1] == (rows,) for leaf in jax.tree.leaves(batch))
        return [self.of_rows(rows, axis) if has else self.replicated for has in has_rows]

    def of_rows(self, rows: int, axis: int = 0) -> NamedSharding:
        """The sharding of rows. Those that do not divide evenly run replicated, unpadded."""
        if not self._batch_axes or rows % self._size(self._batch_axes):
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self._batch_axes))

    def replicate(self, tree: PyTree) -> PyTree:
        """A copy on each device, of arrays that every process holds alike."""
        return jax.tree.map(lambda leaf: put(np.asarray(leaf), self.replicated), tree)

    def constrain(self, tree: T, shardings: PyTree) -> T:
        return jax.lax.with_sharding_constraint(tree, shardings)

    def jit(self, f: Function[T], shardings: PyTree, donate: Sequence[int]) -> Function[T]:
        """Compile `f`, whose results have these shardings."""
        program = jax.jit(f, donate_argnums=donate, out_shardings=shardings)
        if jax.default_backend() != "cpu":
            return program
        # On a CPU, many collectives in flight take every thread, and deadlock.
        return lambda *arguments: jax.block_until_ready(program(*arguments))

    def _size(self, part: Axes) -> int:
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


Placement: TypeAlias = OneDevice | OnMesh


def shapes_in_place(state: TrainState, placement: Placement) -> TrainState:
    """The shape, dtype and sharding that each array of the state has or should have."""
    leaves, structure = jax.tree.flatten(shapes_of(state))
    pairs = zip(leaves, placement.of_state(state), strict=True)
    return jax.tree.unflatten(structure, [leaf.update(sharding=to) for leaf, to in pairs])


def put_batch(batch: Batch, placement: Placement, axis: int = 0) -> Batch:
    leaves, structure = jax.tree.flatten(batch)
    return jax.tree.unflatten(structure, jax.device_put(leaves, placement.of_batch(batch, axis)))


def put(array: Array, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Place an array of which every process holds the same copy."""
    if sharding is None:
        return jnp.asarray(array)
    if getattr(array, "sharding", None) == sharding:
        return array  # type: ignore[return-value]
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(put(jax.random.key_data(array), sharding))
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def _on_same_devices(
    ids: np.ndarray, names: tuple[str, ...], rules: Mapping[str, PartitionSpec]
) -> Placement:
    devices = {device.id: device for device in jax.devices()}
    if devices.keys() >= set(ids.flat):
        mesh = Mesh(np.reshape([devices[number] for number in ids.flat], ids.shape), names)
        return OnMesh((mesh, rules))
    warn(
        f"The model was pickled on the mesh {dict(zip(names, ids.shape, strict=True))}, whose "
        "devices are not all here, so it runs on one. For another mesh, call model.save(path) "
        "and load that into a Model(..., sharding=...)."
    )
    return OneDevice()


def _is_for_parent(pattern: str, path: str, params: Mapping[str, Shapes]) -> bool:
    return is_factor(path, params) and matches(pattern, path.rpartition("/")[0])


def _axes(part: Axes) -> tuple[str, ...]:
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
