"""The engine of an `Ensemble`: its members' engines build and check, and it runs them as one."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from adapters._core.batch import Batch, PerMemberBatch
from adapters._core.contract import Adapter
from adapters._core.errors import warn
from adapters._core.paths import by_path, join
from adapters._core.trees import Array, Params, Shapes, States, is_inexact, is_key, seed_key
from adapters._data.source import Columns, DataSpec, Shuffle, Source
from adapters._ensemble.members import MemberNames
from adapters._ensemble.steps import MemberSteps, Reports, Stacked
from adapters._jaxpr.compile_cache import on_host
from adapters._runtime.config import ModelConfig
from adapters._runtime.engine import Engine, P
from adapters._runtime.initialize import StartingWeights
from adapters._runtime.programs import TrainProgram
from adapters._runtime.state_store import Access, Leaves, StateStore, overlaid
from adapters._sharding.batches import Split, put
from adapters._sharding.placement import OneDevice, OnMesh, Placement, shapes_in_place
from adapters._step.state import TrainState
from adapters._step.steps import Steps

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


def shared_paths(members: Sequence[StateStore]) -> frozenset[str]:
    """The weights that are frozen and equal in all members, as a pretrained base is."""
    first, *others = members
    places = frozenset.intersection(*(member.fixed.places for member in members))
    paths = {p: i for p, i in first.paths.items() if i in places and not p.startswith("states/")}
    own = jax.tree.leaves(first.share())
    for leaves in (jax.tree.leaves(other.share()) for other in others if paths):
        paths = {path: i for path, i in paths.items() if _is_equal(own[i], leaves[i])}
    return frozenset(path for path in paths if path.removeprefix("ema_") in paths)


def stacked(members: Sequence[StateStore], shared: frozenset[str]) -> TrainState:
    """The members' states in the structure of the first one's, with their arrays on the host."""
    states = [member.share() for member in members]

    def one(path: str, *leaves: jax.Array) -> Array:
        if path in shared:
            return leaves[0]
        whole = np.stack(list(map(on_host, leaves)))
        if is_key(leaves[0]):
            return jax.random.wrap_key_data(jnp.asarray(whole), impl=jax.random.key_impl(leaves[0]))
        return whole

    leaves = map(one, members[0].paths, *map(jax.tree.leaves, states))
    return jax.tree.unflatten(jax.tree.structure(states[0]), leaves)


class StackedStore(StateStore):
    """The live `Stacked` state. A member that diverged may rightly have spoiled its own weights."""

    def __init__(
        self, state: Stacked, placement: Placement, shared: frozenset[str], access: Access
    ) -> None:
        super().__init__(state, placement, _Frozen(shared), access)

    def spoiled(self, field: str) -> list[str]:
        return []

    def spoiled_members(self) -> list[int]:
        """The members whose params training has put a NaN or an infinity in."""
        with self.locked() as state:
            own = by_path(state.params, "params")
            weights = [own[path] for path in own.keys() - self.initially_nonfinite - {*self.frozen}]
            finite = [np.isfinite(a).reshape(len(a), -1).all(1) for a in weights if is_inexact(a)]
        return np.flatnonzero(~np.all(finite, axis=0)).tolist()

    def member(self, number: int, like: TrainState) -> Leaves:
        """The leaves of one member's state, with the dtypes and shardings of those of `like`."""
        wanted = jax.tree.leaves(like)
        with self.locked() as state:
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


FOR_EVER = np.iinfo(np.int32).max


class EnsembleEngine(Engine):
    """Its state is a `StackedStore` of the members' states, and theirs are cut from that on demand.

    A member may be changed at any time, as by a callback. Then the stack is made anew.
    """

    def __init__(self, members: Sequence[Engine], names: MemberNames) -> None:
        self._members, self._first, self.names = members, members[0], names
        self.member_labels, self.member_values = names.labels, names.columns
        self._made_for: object = None
        self._versions: list[tuple[object, int]] = []
        super().__init__(self._first.config, self._first.start, self._first.placement)
        for engine in (self, *members):
            engine.share_lock(self._first)

    @property
    def members(self) -> Sequence[Engine]:
        return self._members

    @property
    def state(self) -> StackedStore:
        if self._take_snapshot is None:
            self._follow_members()
        assert isinstance(self._state, StackedStore)
        return self._state

    @property
    def device(self) -> jax.Device | None:
        return self._first.device

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        super().adopt(state, sample)
        self._release()

    def follow_mesh(self) -> None:
        for member in self._members:
            member.follow_mesh()

    def for_method(self, name: str | None) -> Engine:
        if name is None:
            return self
        members = [member.for_method(name) for member in self._members]
        if name not in self._by_method or self._by_method[name].members != members:
            self._by_method[name] = EnsembleEngine(members, self.names)
        return self._by_method[name]

    def keep_columns(self, columns: Columns) -> None:
        self.columns = columns
        for member in self._members:
            member.keep_columns(columns)

    def data_spec(self, batch_size: int | None = None, predicting: bool = False) -> DataSpec:
        return self._first.data_spec(batch_size, predicting)

    def open(self, data: Any, spec: DataSpec, class_weight: Any = None, **given: Any) -> Source:
        """Open a source, with a lane for each member if they would not all shuffle alike."""
        if given.get("shuffle") and len(set(map(_start_of, self._members))) > 1:
            given |= {"shuffle": self._shuffles, "lanes": len(self._members)}
        elif given.get("shuffle"):
            given |= {"shuffle": lambda: [Shuffle(self.state.number("rng")[0])]}
        return self._first.open(data, spec, class_weight, **given)

    def prepare(self, kind: type[P], source: Source, spec: DataSpec, samples: bool = False) -> P:
        """Build every member. All get the same data, so one for each kind of program checks it."""
        self._require_options()
        batch = source.sample
        with self.lock:
            self._first.prepare(kind, source, spec, samples)
            for number, member in enumerate(self._members[1:], 1):
                self.names.noted(number, member.get_ready)(kind, batch)
            if kind is TrainProgram:
                self._share_mean_weights(self._first)
            report = getattr(self.first_program(kind, source), "report", None)
            for number in report.kinds[1:] if isinstance(report, Reports) else ():
                self.names.noted(number, self._members[number].prepare)(kind, source, spec)
                if kind is TrainProgram:  # Its loss may bring weights that the first's does not.
                    self._share_mean_weights(self._members[number])
            program = self.first_program(kind, source)
        self.keep_columns(spec.columns)
        self.directions |= self._first.directions
        for member in self._members:  # The names of validation sets are learned later.
            member.directions = self.directions
        return program

    def first_program(self, kind: type[P], source: Source) -> P:
        batch, lanes = source.sample, source.lanes
        if lanes > 1:
            batch = PerMemberBatch(*jax.tree.map(lambda a: np.concatenate([a] * lanes), batch))
        self._follow_members()
        return self._program(kind, batch, 0, None, lambda: batch)

    def waiting(self, held_too: bool = False) -> int:
        if "rest/pending/batches" not in self.state.paths:
            return 0
        names = ["rest/pending/batches", "rest/step", "until", "diverged"]
        batches, steps, until, diverged = (np.array(self.state.number(name)) for name in names)
        return int(batches.max(where=~diverged & (held_too | (steps < until)), initial=0))

    def expect(self, shapes: Mapping[str, Shapes]) -> None:
        """Weights that are frozen and equal now may have differed by the time they were frozen."""
        with self.state.locked() as state:
            own = by_path(state)
            apart = {p for p in self.state.frozen if p in shapes and shapes[p].ndim > own[p].ndim}
            if apart:
                self._stack(apart)

    def has_lost_members(self) -> bool:
        return any(self.state.number("diverged"))

    def begin(self) -> None:
        """Before a new run: count from the member that is furthest behind, and clear `diverged`."""
        steps = np.array(self.state.number("rest/step"), np.int32)
        self._assign(step=steps.min(), diverged=np.zeros(len(steps), bool))

    def hold(self, until: Sequence[int]) -> None:
        """Let each member train up to its step, and hold its weights from there on."""
        self._assign(until=np.minimum(until, FOR_EVER).astype(np.int32))

    def _share_mean_weights(self, prepared: Engine) -> None:
        entries = prepared.mean_weights()
        for member in self._members:
            member.set_mean_weights(entries)

    def _require_options(self) -> None:
        for number, member in enumerate(self._members):
            if member.config.run_eagerly:
                raise ValueError(
                    f"An Ensemble is always compiled, but {self.names.name(number)} has "
                    f"run_eagerly=True. To debug that one alone, call ensemble[{number}].fit(...)."
                )
            if member.step_config.accumulate_steps != self._first.step_config.accumulate_steps:
                raise ValueError(
                    f"The members step together, but {self.names.name(number)} has other "
                    "accumulate_steps than the first. Make an Ensemble for each number."
                )

    def _assign(self, **fields: np.ndarray) -> None:
        if any(self.state.number(name) != new.tolist() for name, new in fields.items()):
            with self.state.locked() as state:
                new = state.replace(**fields)
            self.adopt(new)

    def _shuffles(self) -> list[Shuffle]:
        keys, steps, step = map(self.state.number, ("rng", "rest/step", "step"))
        return [Shuffle(key, own - step) for key, own in zip(keys, steps, strict=True)]

    def _follow_members(self) -> None:
        with self.following():
            if self._versions != self._present_versions():
                self._stack()
            elif any(member.state.is_at_hand for member in self._members):
                self._release()

    def _present_versions(self) -> list[tuple[object, int]]:
        return [(member.version, member.state.version) for member in self._members]

    def _stack(self, apart: Collection[str] = ()) -> None:
        """Stack the members' states. The programs last, unless a member was reconfigured."""
        states = [member.state for member in self._members]
        likes = [shapes_in_place(m.abstract_state(Batch(None)), m.placement) for m in self._members]
        self.names.require_alike("states", likes)
        shared = frozenset(p for p in shared_paths(states) if p.removeprefix("ema_") not in apart)
        members = stacked(states, shared)
        standing = members.step.min(), np.full_like(members.step, FOR_EVER), members.step < 0
        if self._state is not None:
            standing = jax.device_get([self._state.share(n) for n in ("step", "until", "diverged")])
        whole = Stacked.of(members, *standing)
        whole = jax.device_put(whole, self.device) if self.device else whole
        made_for = [member.version for member in self._members], shared
        if made_for == self._made_for:
            return self.adopt(whole)
        self._remake(likes, shared)
        self._state = StackedStore(whole, self.placement, shared, self._access)
        self._made_for = made_for
        self._release()

    def _remake(self, likes: list[TrainState], shared: frozenset[str]) -> None:
        first, self._state, self._made_for, self._likes = self._first, None, None, likes
        self.config, self.sample = first.config, first.sample
        placement = placement_of(len(likes), first.placement, shared)
        self._place(placement, first.start)
        # Building is left to the members, so these steps lack the methods for that.
        steps, spread = list(map(_steps_alone, self._members)), isinstance(placement, OnMesh)
        self.steps = MemberSteps(steps, likes, self.names, shared, spread)  # type: ignore[assignment]

    def _release(self) -> None:
        """Let the members drop their own arrays, which the stack is about to leave behind."""
        assert isinstance(self._state, StackedStore)
        for number, (member, like) in enumerate(zip(self._members, self._likes, strict=True)):
            member.state.defer(functools.partial(self._state.member, number, like))
        self._versions = self._present_versions()

    def _make_steps(self, config: ModelConfig, start: StartingWeights, on: Placement) -> Steps:
        return self._first.steps


def _steps_alone(member: Engine) -> Steps:
    """Within an ensemble, a member lies whole on one device."""
    return member.steps_on(OneDevice()) if isinstance(member.placement, OnMesh) else member.steps


def _start_of(member: Engine) -> tuple[int, ...]:
    """What decides how a model shuffles."""
    if not member.built:
        return *seed_key(member.seed).tolist(), 0
    return *member.state.number("rng"), member.state.number("step")
