"""The one state of an ensemble, from which each member's own is cut when somebody asks for it."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from adapters._core.contract import Adapter
from adapters._core.errors import warn
from adapters._core.keys import is_key
from adapters._core.likeness import on_host
from adapters._core.paths import by_path, join
from adapters._core.trees import Array, Params, Shapes, States, is_inexact
from adapters._runtime.live_state import Leaves, LiveState, overlaid
from adapters._runtime.placement import OneDevice, OnMesh, Placement
from adapters._runtime.rows import Split, put
from adapters._step.members import Stacked
from adapters._step.state import TrainState

_AXIS = "members"

_cut = jax.jit(lambda leaves, number: [leaf[number] for leaf in leaves])


class OverMembers(OnMesh):
    """Each device holds some members whole, and gets every batch. `shared` weights are on all."""

    def __init__(self, devices: Sequence[jax.Device], shared: frozenset[str]) -> None:
        super().__init__(jax.sharding.Mesh(np.array(devices), (_AXIS,)))
        self._shared = shared

    def for_module(self, adapter: Adapter) -> "OverMembers":
        return self

    def of_state(self, state: TrainState) -> list[NamedSharding]:
        split = NamedSharding(self.mesh, PartitionSpec(_AXIS))
        paths = by_path(state)
        return [self.replicated if path in self._shared | {"step"} else split for path in paths]

    def rows(self, params: Params, states: States) -> Split:
        return Split(self.mesh, ())


def placement_of(members: int, own: Placement, shared: frozenset[str]) -> Placement:
    """Spread the members over as many devices of their `own` placement as divide them evenly."""
    if isinstance(own, OneDevice):
        return own
    devices = list(own.mesh.devices.flat)
    used = max(n for n in range(1, len(devices) + 1) if members % n == 0)
    if members // used > -(-members // len(devices)):
        warn(
            f"The {members} members run on {used} of the {len(devices)} devices, because each "
            f"device takes the same number. A multiple of {len(devices)} members would use all."
        )
    return OverMembers(devices[:used], shared)


def shared_paths(members: Sequence[LiveState]) -> frozenset[str]:
    """The weights that are frozen and equal in all members, as a pretrained base is."""
    first, *others = members
    places = frozenset.intersection(*(member.fixed.places for member in members))
    paths = {p: i for p, i in first.paths.items() if i in places and not p.startswith("states/")}
    own = jax.tree.leaves(first.lend())
    for leaves in (jax.tree.leaves(other.lend()) for other in others if paths):
        paths = {path: i for path, i in paths.items() if _is_equal(own[i], leaves[i])}
    return frozenset(path for path in paths if path.removeprefix("ema_") in paths)


def stacked(members: Sequence[LiveState], shared: frozenset[str]) -> TrainState:
    """The members' states in the structure of the first one's, with their arrays on the host."""
    states = [member.lend() for member in members]

    def one(path: str, *leaves: jax.Array) -> Array:
        if path in shared:
            return leaves[0]
        whole = np.stack(list(map(on_host, leaves)))
        if is_key(leaves[0]):
            return jax.random.wrap_key_data(jnp.asarray(whole), impl=jax.random.key_impl(leaves[0]))
        return whole

    leaves = map(one, members[0].paths, *map(jax.tree.leaves, states))
    return jax.tree.unflatten(jax.tree.structure(states[0]), leaves)


class Stack(LiveState):
    """The live `Stacked` state. A member that diverged may rightly have spoiled its own weights."""

    def __init__(self, state: Stacked, placement: Placement, shared: frozenset[str]) -> None:
        super().__init__(state, placement, _Frozen(shared))

    def spoiled(self, field: str) -> list[str]:
        return []

    def spoiled_members(self) -> list[int]:
        """The members whose params training has put a NaN or an infinity in."""
        with self.borrowed() as state:
            own = by_path(state.params, "params")
            weights = [own[path] for path in own.keys() - self.born_infinite - {*self.frozen}]
            finite = [np.isfinite(a).reshape(len(a), -1).all(1) for a in weights if is_inexact(a)]
        return np.flatnonzero(~np.all(finite, axis=0)).tolist()

    def member(self, number: int, like: TrainState) -> Leaves:
        """The leaves of one member's state, with the dtypes and shardings of those of `like`."""
        wanted = jax.tree.leaves(like)
        with self.borrowed() as state:
            leaves = jax.tree.leaves(cast(Stacked, state).members)
            places = [i for i, leaf in enumerate(leaves) if leaf.ndim > wanted[i].ndim]
            own = dict(zip(places, _cut([leaves[i] for i in places], number), strict=True))
        return list(map(_as_wanted, overlaid(leaves, own), wanted))


class _Frozen:
    """For the stack, only what all members share is frozen. Each one's own step does the rest."""

    def __init__(self, shared: frozenset[str]) -> None:
        self._shared = shared

    def frozen(self, params: Params) -> set[str]:
        return {path for path in by_path(params) if join("params", path) in self._shared}

    def held(self, params: Params, states: States) -> set[str]:
        return set()


def _as_wanted(leaf: jax.Array, like: Shapes) -> jax.Array:
    """The stack may have widened the average of a frozen weight."""
    return put(leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype), like.sharding)


def _is_equal(a: jax.Array, b: jax.Array) -> bool:
    return a is b or np.array_equal(on_host(a), on_host(b))
