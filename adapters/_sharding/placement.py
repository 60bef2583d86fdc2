"""Where the state and the batches lie: on one device, or on a mesh."""

import collections
import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from adapters._core import devices
from adapters._core.contract import Adapter, ModuleInfo
from adapters._core.devices import Axes, Processes, SingleProcess, automatic, mesh_of, names_in
from adapters._core.errors import check_count, listing, warn
from adapters._core.paths import by_path, first_matches, join, matches
from adapters._core.trees import Params, PyTree, Shapes, States, shapes_of
from adapters._jaxpr.compile_cache import CachedJit
from adapters._sharding.batches import Rows, Split, put
from adapters._step.state import TrainState

Specs = dict[str, PartitionSpec]
"""By the path in the whole state, which starts with "params" or "states"."""


class Partitions:
    """The user's `rules` by pattern, then the module's annotations, then how its arrays lie.

    Attributes:
        found: How the module's arrays were split when they were given or made.
    """

    def __init__(self, mesh: Mesh, rules: Mapping[str, Any], info: ModuleInfo) -> None:
        self._sizes, self.info = dict(mesh.shape), info
        self.rules = {pattern: self._rule(pattern, spec) for pattern, spec in rules.items()}
        self.found: Specs = {}
        self._warned: set[str] = set()

    def of(self, params: Params, states: States) -> Specs:
        """The spec of each weight that a rule names, or that its module splits on this mesh."""
        shapes, ruled = _by_state_path(params, states), self._ruled(params)
        own = {path: spec for path, spec in self.found.items() if self._lacks(spec) == []}
        for field, tree in (("params", params), ("states", states)):
            own |= {join(field, path): spec for path, spec in self.info.annotations(tree).items()}
        own = {path: spec for path, spec in own.items() if path in shapes and path not in ruled}
        if lacking := {path: names for path, spec in own.items() if (names := self._lacks(spec))}:
            paths = listing((path.partition("/")[2] for path in lacking), 3)
            self.warn_of_missing([name for names in lacking.values() for name in names], paths)
        fitted = {path: self._fitted(path, shapes[path].shape, spec) for path, spec in own.items()}
        return {path: spec for path, spec in fitted.items() if any(spec)} | ruled

    def missing(self, names: list[str], what: str) -> str:
        """Why something cannot be split over these axes, and what to type."""
        example = {"data": math.prod(self._sizes.values()), names[0]: 1}
        return (
            f"The module splits {what} over {listing(dict.fromkeys(names))}, but the mesh "
            f"{self._sizes} has no such axis. Give it one, even of size 1, as in "
            f"Model(..., sharding={example}). If that is a logical name, make the Model inside "
            f"`with flax.linen.logical_axis_rules([({names[0]!r}, mesh_axis), ...]):`."
        )

    def warn_of_missing(self, names: list[str], what: str) -> None:
        outcome = "Until then, nothing is split that way."
        self.warn_once("missing", f"{self.missing(names, what)} {outcome}")

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def _lacks(self, spec: PartitionSpec) -> list[str]:
        return [name for axes in spec for name in names_in(axes) if name not in self._sizes]

    def _parts(self, spec: PartitionSpec) -> tuple[int, ...]:
        return tuple(math.prod(self._sizes[name] for name in names_in(axes)) for axes in spec)

    def _fitted(self, path: str, shape: tuple[int, ...], spec: PartitionSpec) -> PartitionSpec:
        """As much of an annotation as this mesh and this shape allow."""
        spec = restricted(spec, tuple(self._sizes))
        parts = self._parts(spec)
        if _divides(parts, shape):
            return spec
        self.warn_once(
            "uneven",
            f"The module asks to split {path.partition('/')[2]!r} of shape {shape} into {parts} "
            f"parts, as {spec} does on the mesh {self._sizes}. What does not divide evenly stays "
            "whole on each device. Change the sizes, or give it a rule: sharding=(mesh, rules).",
        )
        each = zip(spec, parts, shape, strict=False)
        return PartitionSpec(*(None if size % count else axes for axes, count, size in each))

    def _rule(self, pattern: str, spec: Any) -> PartitionSpec:
        if not isinstance(spec, PartitionSpec | tuple | list):
            raise TypeError(
                f"The sharding rule {pattern!r} needs a PartitionSpec, such as "
                f"jax.P(None, 'model'), got {spec!r}."
            )
        if names := self._lacks(spec := PartitionSpec(*spec)):
            raise ValueError(
                f"The sharding rule {pattern!r} names the axis {names[0]!r}, but the mesh has "
                f"{self._sizes}. Use one of {listing(self._sizes)}."
            )
        return spec

    def _ruled(self, params: Params) -> Specs:
        weights = by_path(params)
        specs = {}
        for path, pattern in first_matches("sharding", list(self.rules), list(weights)).items():
            # A rule for a weight is none for the small params that a wrapper adds below its path.
            if self.info.is_added(path, weights) and matches(pattern, path.rpartition("/")[0]):
                continue
            spec, shape = self.rules[pattern], weights[path].shape
            if not _divides(self._parts(spec), shape):
                raise ValueError(
                    f"The sharding rule {pattern!r} cannot split {path!r} of shape {shape} into "
                    f"{self._parts(spec)} parts, as {spec} asks on the mesh {self._sizes}. "
                    "Narrow the pattern, split another axis, or change the sizes."
                )
            specs[join("params", path)] = spec
        return specs


def restricted(spec: PartitionSpec, names: tuple[str, ...]) -> PartitionSpec:
    """The spec with only these axes of the mesh."""

    def kept(axes: Axes) -> Axes:
        own = tuple(name for name in names_in(axes) if name in names)
        return own[0] if len(own) == 1 else own or None

    return PartitionSpec(*map(kept, spec))


def _by_state_path(params: Params, states: States) -> dict[str, Any]:
    return by_path(params, "params") | by_path(states, "states")


def _divides(parts: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(parts) <= len(shape) and not any(n % k for n, k in zip(shape, parts, strict=False))


T = TypeVar("T")
Function: TypeAlias = Callable[..., T]

# By an axis's name, how much a step sends along it: gradients, also weights, or every activation.
_TRAFFIC = {"data": 0, "batch": 0, "replica": 0, "fsdp": 1, "model": 3, "tensor": 3}
_LIKE_PARAMS = ("params", "ema_params", "opt_state", "pending", "remainders")


class OneDevice:
    """JAX's default device, with the methods of `OnMesh`. Each sharding is None."""

    processes: Processes = SingleProcess()
    replicated = None

    def for_module(self, adapter: Adapter) -> Self:
        return self

    def of_state(self, state: TrainState) -> list[None]:
        return [None] * len(jax.tree.leaves(state))

    def rows(self, params: Params, states: States) -> Rows:
        return Rows()

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree)

    def for_user(self, tree: PyTree) -> PyTree:
        return tree

    def constrain(self, tree: T, shardings: PyTree) -> T:
        return tree

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def jit(self, f: Function[T], shardings: PyTree, donate: Sequence[int]) -> Function[T]:
        return CachedJit(f, donate_argnums=donate)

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
        self.given = mesh if isinstance(mesh, Mesh) else _of_sizes(mesh, rules)
        self.mesh = automatic(self.given)
        self.partitions = Partitions(self.mesh, rules, ModuleInfo())
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.processes = devices.all_processes()
        self._is_host = devices.is_host(list(self.mesh.devices.flat))
        config = jax.config.values
        cached = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
        if cached and self.processes.count > 1 and self._is_host:
            warn(
                "Several CPU processes with JAX's compilation cache can hang, as they do on JAX "
                "0.12.1 when one loads a program and another compiles it. Start the script with "
                'jax.config.update("jax_enable_compilation_cache", False).'
            )

    def __reduce__(self) -> tuple[Callable[..., "Placement"], tuple[Any, ...]]:
        """Devices do not pickle, and the process that reads this may have others."""
        if self._name is not None:
            return OnMesh, (self._name,)
        axes = self.given.axis_names, devices.explicit_axes(self.given)
        return _on_same_devices, (self.mesh.device_ids, *axes, self.partitions.rules)

    def for_module(self, adapter: Adapter) -> Self:
        """The same mesh and rules, with the module's own sharding for all other weights."""
        partitions = Partitions(self.mesh, self.partitions.rules, info := adapter._info())
        partitions.found = dict(self.partitions.found)
        if self._name is None:  # "data" and "fsdp" say where each array goes, wherever it was.
            weights = _by_state_path(*info.known_weights())
            partitions.found |= {p: a.sharding.spec for p, a in weights.items() if mesh_of(a)}
        return self._with(partitions=partitions)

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
        names, own = self.mesh.axis_names, self.partitions.info.batch_axes()
        if own and set(own) <= set(names):
            return Split(self.mesh, own)
        specs = self.partitions.of(params, states).values()
        used = {name for spec in specs for axes in spec for name in names_in(axes)}
        chosen = {"data", "batch"}.intersection(names) or set(names) - used
        return Split(self.mesh, tuple(name for name in names if name in chosen or name == "fsdp"))

    def replicate(self, tree: PyTree) -> PyTree:
        """A copy on each device, of arrays that every process holds alike."""
        return jax.tree.map(lambda leaf: put(np.asarray(leaf), self.replicated), tree)

    def for_user(self, tree: PyTree) -> PyTree:
        """Arrays of the state, as they can be used under the mesh that the user has set."""
        return tree if (mesh := devices.of_user()) is None else devices.typed_for(mesh, tree)

    def constrain(self, tree: T, shardings: PyTree) -> T:
        return jax.lax.with_sharding_constraint(tree, shardings)

    def entered(self) -> contextlib.AbstractContextManager[Any]:
        """A block in which operations that are not compiled run on the mesh."""
        return jax.set_mesh(self.mesh)

    def jit(self, f: Function[T], shardings: PyTree, donate: Sequence[int]) -> Function[T]:
        """Compile `f`, whose results have these shardings."""
        kind = _AwaitedJit if self._is_host else CachedJit
        return kind(f, out_shardings=shardings, donate_argnums=donate)

    def on_one_device(self) -> Self:
        """A mesh with the same axes, each of size 1."""
        one = np.full((1,) * self.mesh.devices.ndim, self.mesh.local_devices[0])
        given = Mesh(one, self.given.axis_names, self.given.axis_types)
        mesh = automatic(given)
        return self._with(given=given, mesh=mesh, replicated=NamedSharding(mesh, PartitionSpec()))

    def _with(self, **changes: Any) -> Self:
        other = object.__new__(type(self))  # `copy` would go through `__reduce__`.
        vars(other).update(vars(self), **changes)
        return other

    def _largest_axis(self, shape: tuple[int, ...]) -> PartitionSpec:
        even = [axis for axis, size in enumerate(shape) if size and size % self.mesh.size == 0]
        axis = max(even, key=shape.__getitem__, default=None)
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "data")


class _AwaitedJit(CachedJit):
    """A program whose calls are waited for: on a CPU, many collectives in flight deadlock."""

    def __call__(self, *arguments: PyTree) -> PyTree:
        return jax.block_until_ready(super().__call__(*arguments))


Placement: TypeAlias = OneDevice | OnMesh


def by_default(adapter: Adapter) -> Placement:
    """Without `sharding=`: the mesh that the user has set, or the one that the weights are on."""
    own = filter(None, map(mesh_of, jax.tree.leaves(adapter._info().known_weights())))
    mesh = devices.of_user() or next(own, None)
    return OneDevice() if mesh is None else OnMesh(mesh)


def shapes_in_place(state: TrainState, placement: Placement) -> TrainState:
    """The shape, dtype and sharding that each array of the state has or should have."""
    leaves, structure = jax.tree.flatten(shapes_of(state))
    pairs = zip(leaves, placement.of_state(state), strict=True)
    return jax.tree.unflatten(structure, [leaf.update(sharding=to) for leaf, to in pairs])


def _on_same_devices(
    ids: np.ndarray, names: tuple[str, ...], explicit: tuple[str, ...], rules: Specs
) -> Placement:
    here = {device.id: device for device in jax.devices()}
    if here.keys() >= set(ids.flat):
        same = np.reshape([here[number] for number in ids.flat], ids.shape)
        kinds = tuple(AxisType.Explicit if name in explicit else AxisType.Auto for name in names)
        return OnMesh((Mesh(same, names, kinds), rules))
    warn(
        f"The model was pickled on the mesh {dict(zip(names, ids.shape, strict=True))}, whose "
        "devices are not all here, so it runs on one. For another mesh, call model.save(path) "
        "and load that into a Model(..., sharding=...)."
    )
    return OneDevice()


def _of_sizes(mesh: Mapping[str, int], rules: Mapping[str, Any]) -> Mesh:
    """A mesh of all devices; the one that the user has set, if it has these axes."""
    if any(isinstance(size, PartitionSpec | tuple) for size in mesh.values()):
        raise ValueError("Sharding rules need a mesh: pass sharding=(mesh, rules).")
    sizes = [check_count(f"The size of the mesh axis {name!r}", n) for name, n in mesh.items()]
    if math.prod(sizes) != jax.device_count():
        raise ValueError(
            f"The mesh {dict(mesh)} needs {math.prod(sizes)} devices, but there are "
            f"{jax.device_count()}. Choose sizes whose product is {jax.device_count()}."
        )
    if (ambient := devices.of_user()) is not None and dict(ambient.shape) == dict(mesh):
        return ambient
    specs = (spec for spec in rules.values() if isinstance(spec, PartitionSpec | tuple | list))
    of_weights = {name for spec in specs for axes in spec for name in names_in(axes)}
    return _arranged(dict(zip(mesh, sizes, strict=True)), of_weights)


def _arranged(sizes: dict[str, int], of_weights: set[str]) -> Mesh:
    """Lay the axes that exchange the least across the slow links, between slices or hosts."""
    everyone, names, shape = jax.devices(), tuple(sizes), tuple(sizes.values())
    has_slices = len({getattr(device, "slice_index", 0) for device in everyone}) > 1
    by_host = not has_slices and everyone[0].platform != "tpu"  # A TPU's own links span its hosts.
    group = operator.attrgetter("process_index" if by_host else "slice_index")
    counts = collections.Counter(map(group, everyone) if has_slices or by_host else [0])
    if len(counts) == 1:
        return jax.make_mesh(shape, names, (AxisType.Auto,) * len(names))
    if len(set(counts.values())) > 1:  # No axis can follow groups of different sizes.
        return Mesh(np.reshape(np.array(sorted(everyone, key=group)), shape), names)
    across, left = {}, len(counts)
    for name in sorted(names, key=lambda name: _TRAFFIC.get(name, 3 if name in of_weights else 2)):
        across[name] = math.gcd(sizes[name], left)
        left //= across[name]
    grid = mesh_utils.create_hybrid_device_mesh(
        [sizes[name] // across[name] for name in names],
        [across[name] for name in names],
        everyone,
        process_is_granule=by_host,
        allow_split_physical_axes=True,
    )
    return Mesh(grid, names)
