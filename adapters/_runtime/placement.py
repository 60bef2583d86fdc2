"""Where the state and the batches lie: on one device, or on a mesh."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from adapters._core import meshes
from adapters._core.contract import Adapter, declared_by, known_weights
from adapters._core.declared import Declared
from adapters._core.errors import check_count, warn
from adapters._core.paths import by_path, join
from adapters._core.peers import Alone, Peers, everyone
from adapters._core.platforms import is_host
from adapters._core.trees import Params, PyTree, Shapes, States, shapes_of
from adapters._runtime.partitions import Partitions
from adapters._runtime.rows import Split, Unsplit, put
from adapters._runtime.sharing import Shared
from adapters._step.state import TrainState

T = TypeVar("T")
Function: TypeAlias = Callable[..., T]

_LIKE_PARAMS = ("params", "ema_params", "opt_state", "pending", "remainders")


class OneDevice:
    """JAX's default device, with the methods of `OnMesh`. Each sharding is None."""

    peers: Peers = Alone()
    replicated = None

    def for_module(self, adapter: Adapter) -> Self:
        return self

    def of_state(self, state: TrainState) -> list[None]:
        return [None] * len(jax.tree.leaves(state))

    def rows(self, params: Params, states: States) -> Unsplit:
        return Unsplit()

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree)

    def for_user(self, tree: PyTree) -> PyTree:
        return tree

    def constrain(self, tree: T, shardings: PyTree) -> T:
        return tree

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def jit(self, f: Function[T], shardings: PyTree, donate: Sequence[int]) -> Function[T]:
        return Shared(f, donate_argnums=donate)

    def on_one_device(self) -> Self:
        return self


class OnMesh:
    """The mesh that `Model(sharding=...)` asks for, and a sharding for each array on it.

    Attributes:
        given: The mesh as the user has it.
        mesh: The same with automatic axes, on which the state lies.
    """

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
        self.given = mesh if isinstance(mesh, Mesh) else _of_sizes(mesh)
        self.mesh = meshes.automatic(self.given)
        self.partitions = Partitions(self.mesh, rules, Declared().annotations)
        self._batch_axes = Declared().batch_axes
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.peers, self._is_host = everyone(), is_host(list(self.mesh.devices.flat))
        config = jax.config.values
        cached = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
        if cached and self.peers.count > 1 and self._is_host:
            warn(
                "Several CPU processes with JAX's compilation cache can hang, as they do on JAX "
                "0.12.1 when one loads a program and another compiles it. Start the script with "
                'jax.config.update("jax_enable_compilation_cache", False).'
            )

    def __reduce__(self) -> tuple[Callable[..., "Placement"], tuple[Any, ...]]:
        """Devices do not pickle, and the process that reads this may have others."""
        if self._name is not None:
            return OnMesh, (self._name,)
        axes = self.given.axis_names, meshes.explicit_axes(self.given)
        return _on_same_devices, (self.mesh.device_ids, *axes, self.partitions.rules)

    def for_module(self, adapter: Adapter) -> Self:
        """The same mesh and rules, with the module's own sharding for all other weights."""
        declared = declared_by(adapter)
        partitions = Partitions(self.mesh, self.partitions.rules, declared.annotations)
        partitions.found = dict(self.partitions.found)
        if self._name is None:  # "data" and "fsdp" say where each array goes, wherever it was.
            weights = by_path(dict(zip(("params", "states"), known_weights(adapter), strict=True)))
            partitions.found |= {
                p: a.sharding.spec for p, a in weights.items() if meshes.mesh_of(a)
            }
        return self._with(partitions=partitions, _batch_axes=declared.batch_axes)

    def of_state(self, state: TrainState) -> list[NamedSharding]:
        """A sharding for each leaf. Moments, averages and gradient sums lie like their weight."""
        params, specs = by_path(state.params), self.partitions.of(state.params, state.states)

        def one(path: str, leaf: Shapes) -> PartitionSpec:
            field, *parts = path.split("/")
            if field not in _LIKE_PARAMS:
                return specs.get(path, PartitionSpec())
            ends = ("/".join(parts[start:]) for start in range(len(parts) + 1))
            own = next((p for p in ends if p in params and params[p].shape == leaf.shape), None)
            if own is not None and join("params", own) in specs:
                return specs[join("params", own)]
            return self._largest_axis(leaf.shape) if self._name == "fsdp" else PartitionSpec()

        return [NamedSharding(self.mesh, one(path, leaf)) for path, leaf in by_path(state).items()]

    def rows(self, params: Params, states: States) -> Split:
        """Split rows over the mesh axes named for that, or else over those that split no weight."""
        names, own = self.mesh.axis_names, self._batch_axes()
        if own and set(own) <= set(names):
            return Split(self.mesh, own)
        specs = self.partitions.of(params, states).values()
        used = {name for spec in specs for axes in spec for name in meshes.names_in(axes)}
        chosen = {"data", "batch"}.intersection(names) or set(names) - used
        return Split(self.mesh, tuple(name for name in names if name in chosen or name == "fsdp"))

    def replicate(self, tree: PyTree) -> PyTree:
        """A copy on each device, of arrays that every process holds alike."""
        return jax.tree.map(lambda leaf: put(np.asarray(leaf), self.replicated), tree)

    def for_user(self, tree: PyTree) -> PyTree:
        """Arrays of the state, as they can be used under the mesh that the user has set."""
        return tree if (mesh := meshes.of_user()) is None else meshes.typed_for(mesh, tree)

    def constrain(self, tree: T, shardings: PyTree) -> T:
        return jax.lax.with_sharding_constraint(tree, shardings)

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which operations that are not compiled run on the mesh."""
        return jax.set_mesh(self.mesh)

    def jit(self, f: Function[T], shardings: PyTree, donate: Sequence[int]) -> Function[T]:
        """Compile `f`, whose results have these shardings."""
        program = Shared(f, out_shardings=shardings, donate_argnums=donate)
        return _Awaited(program) if self._is_host else program

    def on_one_device(self) -> Self:
        """A mesh with the same axes, each of size 1."""
        devices = np.full((1,) * self.mesh.devices.ndim, self.mesh.local_devices[0])
        given = Mesh(devices, self.given.axis_names, self.given.axis_types)
        mesh = meshes.automatic(given)
        return self._with(given=given, mesh=mesh, replicated=NamedSharding(mesh, PartitionSpec()))

    def _with(self, **changes: Any) -> Self:
        other = object.__new__(type(self))  # `copy` would go through `__reduce__`.
        vars(other).update(vars(self), **changes)
        return other

    def _largest_axis(self, shape: tuple[int, ...]) -> PartitionSpec:
        even = [axis for axis, size in enumerate(shape) if size and size % self.mesh.size == 0]
        if not even:
            return PartitionSpec()
        return PartitionSpec(*[None] * max(even, key=shape.__getitem__), "data")


class _Awaited:
    """A program whose calls are waited for: on a CPU, many collectives in flight deadlock."""

    def __init__(self, program: Shared) -> None:
        self._program, self.lower = program, program.lower

    def __call__(self, *arguments: PyTree) -> PyTree:
        return jax.block_until_ready(self._program(*arguments))


Placement: TypeAlias = OneDevice | OnMesh


def by_default(adapter: Adapter) -> Placement:
    """Without `sharding=`: the mesh that the user has set, or the one that the weights are on."""
    own = filter(None, map(meshes.mesh_of, jax.tree.leaves(known_weights(adapter))))
    mesh = meshes.of_user() or next(own, None)
    return OneDevice() if mesh is None else OnMesh(mesh)


def shapes_in_place(state: TrainState, placement: Placement) -> TrainState:
    """The shape, dtype and sharding that each array of the state has or should have."""
    leaves, structure = jax.tree.flatten(shapes_of(state))
    pairs = zip(leaves, placement.of_state(state), strict=True)
    return jax.tree.unflatten(structure, [leaf.update(sharding=to) for leaf, to in pairs])


def _on_same_devices(
    ids: np.ndarray,
    names: tuple[str, ...],
    explicit: tuple[str, ...],
    rules: Mapping[str, PartitionSpec],
) -> Placement:
    devices = {device.id: device for device in jax.devices()}
    if devices.keys() >= set(ids.flat):
        same = np.reshape([devices[number] for number in ids.flat], ids.shape)
        kinds = tuple(AxisType.Explicit if name in explicit else AxisType.Auto for name in names)
        return OnMesh((Mesh(same, names, kinds), rules))
    warn(
        f"The model was pickled on the mesh {dict(zip(names, ids.shape, strict=True))}, whose "
        "devices are not all here, so it runs on one. For another mesh, call model.save(path) "
        "and load that into a Model(..., sharding=...)."
    )
    return OneDevice()


def _of_sizes(mesh: Mapping[str, int]) -> Mesh:
    """A mesh of all devices; the one that the user has set, if it has these axes."""
    if any(isinstance(size, PartitionSpec | tuple) for size in mesh.values()):
        raise ValueError("Sharding rules need a mesh: pass sharding=(mesh, rules).")
    sizes = [check_count(f"The size of the mesh axis {name!r}", n) for name, n in mesh.items()]
    if math.prod(sizes) != jax.device_count():
        raise ValueError(
            f"The mesh {dict(mesh)} needs {math.prod(sizes)} devices, but there are "
            f"{jax.device_count()}. Choose sizes whose product is {jax.device_count()}."
        )
    if (ambient := meshes.of_user()) is not None and dict(ambient.shape) == dict(mesh):
        return ambient
    return jax.make_mesh(tuple(sizes), tuple(mesh), (AxisType.Auto,) * len(sizes))
