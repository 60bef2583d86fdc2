"""A model's one live `TrainState`."""

import collections
import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.compat import cached_property, enable_x64, has_x64
from adapters._core.devices import committed_to, moved, on_cpu
from adapters._core.errors import listing, refuse
from adapters._core.paths import by_path, join
from adapters._core.trees import (
    Array,
    Params,
    PyTree,
    States,
    all_finite,
    cast_like,
    conform,
    is_abstract,
    is_inexact,
    shapes_of,
    wide_dtype,
)
from adapters._sharding.batches import put
from adapters._sharding.placement import OneDevice, Placement
from adapters._step.state import TrainState
from adapters._step.trainable import Freeze

T = TypeVar("T")

_equal = jax.jit(jnp.array_equal)


class FrozenLeaves(NamedTuple):
    """The places of the fixed arrays among the state's leaves."""

    places: frozenset[int] = frozenset()

    def partition(self, leaves: list[T]) -> tuple[list[T], list[T]]:
        """The leaves that training changes, and the fixed ones."""
        if not self.places:
            return leaves, []
        moving = [leaf for place, leaf in enumerate(leaves) if place not in self.places]
        return moving, [leaves[place] for place in sorted(self.places)]

    def combine(self, moving: list[T], fixed: list[T]) -> list[T]:
        """The inverse of `partition`."""
        if not self.places:
            return moving
        parts = iter(moving), iter(fixed)
        return [next(parts[place in self.places]) for place in range(len(moving) + len(fixed))]


class Frozen(Protocol):
    """What says which params are frozen, and which states are held with them."""

    def frozen(self, params: Params) -> set[str]: ...

    def held(self, params: Params, states: States) -> set[str]: ...


def frozen_paths(freeze: Frozen, state: TrainState) -> list[str]:
    """The frozen params, and the states of their layers, as paths of the whole state."""
    params, states = freeze.frozen(state.params), freeze.held(state.params, state.states)
    return sorted([*(join("params", p) for p in params), *(join("states", p) for p in states)])


def share_averages(
    leaves: list[Any], places: Mapping[str, int], frozen: Iterable[str]
) -> FrozenLeaves:
    """Let each frozen weight be its own average where the two are equal, and widen the others.

    They differ only if the weight was frozen later. Then its average goes on moving towards it.
    """
    fixed = {places[path] for path in frozen if path in places}
    for average, weight in _averages(places):
        if weight in fixed and _is_same(leaves[average], leaves[weight]):
            leaves[average] = leaves[weight]
            fixed.add(average)
        elif leaves[average].dtype != (wide := wide_dtype(leaves[weight])):
            leaves[average] = leaves[average].astype(wide)
    return FrozenLeaves(frozenset(fixed))


def fixed_in_new_state(freeze: Frozen, state: TrainState) -> FrozenLeaves:
    """What is fixed in a new state of these shapes."""
    frozen = set(frozen_paths(freeze, state))
    paths = enumerate(by_path(state))
    return FrozenLeaves(
        frozenset(place for place, path in paths if path.removeprefix("ema_") in frozen)
    )


def _averages(places: Mapping[str, int]) -> Sequence[tuple[int, int]]:
    names = (path for path in places if path.partition("/")[0] == "ema_params")
    return [(places[path], places[path.removeprefix("ema_")]) for path in names]


def _is_same(a: jax.Array, b: jax.Array) -> bool:
    return a is b or bool(_equal(a, b))


Leaves = list[jax.Array]
Changes = dict[int, Array]
"""Leaves, by place, that stand in for those of the state until a pass without training ends."""
Update: TypeAlias = Callable[..., tuple[Leaves, T]]

_LARGE_ARRAY = 2**20
_WIDE = frozenset(map(np.dtype, ("float64", "int64", "uint64", "complex128")))

_copy = jax.jit(lambda arrays: [jnp.copy(array) for array in arrays])
_each_finite = jax.jit(lambda arrays: [all_finite(array) for array in arrays])


def overlaid(leaves: Leaves, changed: Mapping[int, Array]) -> Leaves:
    return [changed.get(place, leaf) for place, leaf in enumerate(leaves)]  # type: ignore[misc]


def changes(state: TrainState, states: States, allow: Collection[str]) -> Changes:
    """Which of its states a call of the module has replaced, and with what."""
    old, new = by_path(state), by_path(states, "states")
    other = {path: leaf for path, leaf in new.items() if leaf is not old.get(path, leaf)}
    if reshaped := [path for path, leaf in other.items() if jnp.shape(leaf) != old[path].shape]:
        refuse(
            "lost_state",
            allow,
            f"A call changes the shape of {listing(reshaped)}, so each batch would start again "
            "from the model's own. Create it with the shape that it gets.",
        )
    kept = other.keys() - reshaped
    return {i: cast_like(other[path], old[path]) for i, path in enumerate(old) if path in kept}


class _PerThread(threading.local):
    writes = 0


class Access:
    """The one lock of an engine and its state, and how often the calling thread changed either."""

    def __init__(self) -> None:
        self.lock, self.own = threading.RLock(), _PerThread()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Hold the lock, to catch up with changes that any thread may have made."""
        with self.lock:
            writes = self.own.writes
            yield
            self.own.writes = writes


class StateStore:
    """Keeps the state as a flat list, which a compiled call takes at no cost for any backend.

    Steps donate the arrays that they change. Any that someone else may hold is marked as shared,
    and is copied before the next step.

    Attributes:
        paths: The place of each leaf, by path.
        frozen: The paths of the frozen params, and of the states of their layers.
        fixed: The places of the frozen arrays, and of the averages that equal them.
        initially_nonfinite: Weights that were not finite as they were given, such as a mask.
        donating: Whether a step has taken the arrays and not yet given new ones.
        updates: How many calls of `run` have replaced the arrays.
        version: How often the arrays were replaced, in any way that may change their values.
        device: Without a mesh, the one that the user has put the weights on, if any.
        wide: The paths of the arrays that have 64 bits.
    """

    device: jax.Device | None = None
    wide: Sequence[str] = ()

    def __init__(
        self, state: TrainState, placement: Placement, freeze: Frozen, access: Access
    ) -> None:
        self._placement, self.freeze, self.access = placement, freeze, access
        self._fetch: Callable[[], Leaves] = list
        self._shared: set[int] = set()
        self._pins = weakref.WeakSet[StateStore]()
        self._structure: Any = jax.tree.structure(None)
        self.donating, self.updates, self.version, self.fixed = False, 0, 0, FrozenLeaves()
        # A copy of a model keeps its 64 bits, wherever it is made.
        is_wide = any(isinstance(a, jax.Array) and a.dtype in _WIDE for a in jax.tree.leaves(state))
        with enable_x64(has_x64() or is_wide):
            self.set(state)
        self.initially_nonfinite = self._nonfinite("params") | self._nonfinite("states")

    def set(self, state: TrainState, freeze: Freeze | None = None) -> bool:
        """Replace the state, placing each array where it belongs. Say if programs no longer fit."""
        self._require_x64()
        leaves, structure = jax.tree.flatten(state)
        if is_on_one := isinstance(self._placement, OneDevice):
            self.device = committed_to(leaves) or self.device

        @functools.cache
        def placed(first: int, sharding: jax.sharding.Sharding | None) -> jax.Array:
            array = put(leaves[first], sharding)
            return moved(array, self.device) if is_on_one else array

        firsts = {id(leaf): place for place, leaf in enumerate(leaves)}
        shardings = self._placement.of_state(state)
        leaves = [placed(firsts[id(a)], to) for a, to in zip(leaves, shardings, strict=True)]
        with self.access.lock:
            before = self._structure, shapes_of(self._leaves), self.fixed
            if freeze or structure != self._structure:
                self.freeze = freeze or self.freeze
                self.frozen = frozen_paths(self.freeze, state)
                self._places: TrainState = jax.tree.unflatten(structure, range(len(leaves)))
                self.paths: dict[str, int] = by_path(self._places)
            self.fixed = share_averages(leaves, self.paths, self.frozen)
            self.wide = [path for path, i in self.paths.items() if leaves[i].dtype in _WIDE]
            owned = {id(leaf) for i, leaf in enumerate(self._leaves) if i not in self._shared}
            uses = collections.Counter(map(id, leaves))
            self._shared = {
                i for i, a in enumerate(leaves) if id(a) not in owned or uses[id(a)] > 1
            }
            self._leaves, self._structure = leaves, structure
            self._note_change()
        return before != (structure, shapes_of(leaves), self.fixed)

    def _require_x64(self) -> None:
        """Raise if JAX would now round the weights to 32 bits."""
        if not self.wide or has_x64():
            return
        weights = [path for path in self.wide if path.partition("/")[0] == "params"]
        for path in (path for path in self.wide if path.partition("/")[0] == "states"):
            array = np.asarray(self._leaves[self.paths[path]].addressable_data(0))
            narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
            weights += [] if np.array_equal(array, narrow, equal_nan=True) else [path]
        if weights:
            raise ValueError(
                f"The model holds {listing(weights, 3)} in 64 bits, but jax_enable_x64 is off now, "
                "so JAX would round them. Make this call inside `with jax.enable_x64(True):`. To "
                "go on in 32 bits, call model.save(path), and load_weights(path) on a new model."
            )

    def narrow(self) -> bool:
        """Without `jax_enable_x64`, round any 64-bit sums and counts. Say if there were some."""
        if not self.wide or has_x64():
            return False
        with self.access.lock:
            self._require_x64()
            places = [self.paths[path] for path in self.wide]
            dtypes = {i: jax.dtypes.canonicalize_dtype(self._leaves[i].dtype) for i in places}
            with enable_x64(True):
                rounded = {i: self._leaves[i].astype(dtype) for i, dtype in dtypes.items()}
            return self.set(jax.tree.unflatten(self._structure, overlaid(self._leaves, rounded)))

    def defer(self, fetch: Callable[[], Leaves]) -> None:
        """Drop the arrays. `fetch` gives others of the same shapes, once any are needed."""
        with self.access.lock:
            vars(self).pop("_leaves", None)
            self._fetch, self._shared = fetch, set(self.paths.values())
            self.version += 1

    @property
    def is_at_hand(self) -> bool:
        return "_leaves" in vars(self)

    def is_as_at(self, version: int) -> bool:
        """Whether a call that failed has neither changed the arrays nor taken them."""
        return version == self.version and not any(leaf.is_deleted() for leaf in self._leaves)

    def claim(self, arrays: Iterable[Array]) -> None:
        """Say that nobody else holds these arrays of the state, so they need no copy."""
        own, uses = {*map(id, arrays)}, collections.Counter(map(id, self._leaves))
        self._shared -= {i for i, a in enumerate(self._leaves) if id(a) in own and uses[id(a)] == 1}

    @contextlib.contextmanager
    def locked(self) -> Iterator[TrainState]:
        """The state, for use in this block alone. No step runs meanwhile."""
        with self.access.lock:
            yield jax.tree.unflatten(self._structure, self._leaves)

    def share(self, field: str | None = None) -> PyTree:
        """The state or one field of it, whose arrays no later step will donate."""
        with self.access.lock:
            part = self._places if field is None else getattr(self._places, field)
            places, structure = jax.tree.flatten(part)
            self._shared.update(places)
            return jax.tree.unflatten(structure, [self._leaves[i] for i in places])

    def pin(self) -> Self:
        """A store to read the present state from. Drop it before the next step, to save a copy."""
        with self.access.lock:
            self._leaves = self._leaves  # Fetches those that were deferred.
            self._pins.add(pinned := copy.copy(self))
        return pinned

    @contextlib.contextmanager
    def without_zeros(self) -> Iterator[None]:
        """In this block, which is to `set` another state, large arrays of zeros take no memory.

        Those are most of a new state, so a run that could start can also resume.
        """
        with self.access.lock:
            zeros = {i for i, leaf in enumerate(self._leaves) if _is_large_zeros(leaf)}
            gone = {i: shapes_of(self._leaves[i]) for i in zeros - self.fixed.places}
            self._leaves = overlaid(self._leaves, gone)
            try:
                yield
            finally:
                if any(map(is_abstract, self._leaves)):
                    self._refill()

    def number(self, path: str) -> Any:
        """One small array of the state, as Python values."""
        with self.access.lock:
            return np.array(self._leaves[self.paths[path]]).tolist()

    def copies(self, paths: list[str]) -> Leaves:
        """Small arrays that later steps leave alone. This does not wait for the device."""
        with self.access.lock:
            return _copy([self._leaves[self.paths[path]] for path in paths])

    def assigned(self, **fields: PyTree) -> TrainState:
        """The state with other params, states or average. New params restart the average."""
        with self.locked() as state:
            new = {name: conform(name, tree, getattr(state, name)) for name, tree in fields.items()}
            for name in new.keys() - {"ema_params"}:  # `set` gives the average its dtypes.
                new[name] = cast_like(new[name], getattr(state, name))
            if "params" in new and state.ema_params is not None:
                new.setdefault("ema_params", new["params"])
            if "params" in new:  # What was gathered for the old ones does not apply.
                new["pending"] = jax.tree.map(jnp.zeros_like, state.pending)
                new["remainders"] = jax.tree.map(jnp.zeros_like, state.remainders)
            return state.replace(**new)

    def call(
        self, program: Callable[..., T], *arguments: PyTree, changed: Changes | None = None
    ) -> T:
        """`program(leaves, *arguments)`, for a program that only reads the state."""
        with self.access.lock:
            return program(overlaid(self._leaves, changed) if changed else self._leaves, *arguments)

    def run(self, program: Update[T], *arguments: PyTree, spare: bool = False) -> T:
        """Call `program(moving, fixed, *arguments)`, and keep the new moving leaves that it gives.

        The old ones are donated even if it fails. With `spare`, it gets copies and is waited for.
        """
        with self.access.lock:
            self.donating = True
            try:
                if spare:
                    moving, fixed = self.fixed.partition(self._leaves)
                    moving, result = jax.block_until_ready(
                        program(_copy(moving), fixed, *arguments)
                    )
                else:
                    moving, fixed = self._own()
                    moving, result = program(moving, fixed, *arguments)
                self._leaves, self.updates = self.fixed.combine(moving, fixed), self.updates + 1
                self._shared &= self.fixed.places
                self._note_change()
            finally:
                self.donating = False
        return result

    def params_are_finite(self) -> bool:
        return not self.spoiled("params")

    def spoiled(self, field: str) -> list[str]:
        """The "params" or "states" that training has put a NaN or an infinity in."""
        return sorted(self._nonfinite(field) - self.initially_nonfinite)

    def accept_infinities(self, before: TrainState) -> None:
        """Count as `initially_nonfinite` the weights that a user's assignment has made infinite."""
        for path in self.spoiled("params") + self.spoiled("states"):
            if all_finite(by_path(before)[path]) and not jnp.isnan(self.copies([path])[0]).any():
                self.initially_nonfinite |= {path}

    @cached_property
    def _leaves(self) -> Leaves:
        with self.access.lock, enable_x64(has_x64() or bool(self.wide)):
            if not self.is_at_hand:  # Another thread may have fetched them meanwhile.
                self._leaves, self._fetch = self._fetch(), list
            return self._leaves

    def _refill(self) -> None:
        with self.locked() as state:
            pairs = zip(self._leaves, self._placement.of_state(state), strict=True)
        self._leaves = [jnp.zeros_like(a, device=to) if is_abstract(a) else a for a, to in pairs]

    def _note_change(self) -> None:
        self.version += 1
        self.access.own.writes += 1

    def _own(self) -> tuple[Leaves, Leaves]:
        """The leaves that move, none of which anyone else can see, and those that are fixed."""
        if self._pins:
            pinned = {id(leaf) for pin in self._pins for leaf in pin._leaves}  # noqa: SLF001
            self._shared |= {i for i, leaf in enumerate(self._leaves) if id(leaf) in pinned}
        if places := sorted(self._shared - self.fixed.places):
            # Large arrays go one at a time, so that each that nobody holds is freed at once.
            large = [i for i in places if self._leaves[i].nbytes > _LARGE_ARRAY]
            for group in filter(None, [sorted({*places} - {*large}), *([i] for i in large)]):
                copies = jax.block_until_ready(_copy([self._leaves[i] for i in group]))
                self._leaves = overlaid(self._leaves, dict(zip(group, copies, strict=True)))
            self._shared &= self.fixed.places
        return self.fixed.partition(self._leaves)

    def _nonfinite(self, field: str) -> frozenset[str]:
        with self.access.lock:
            named = ((path, self._leaves[place]) for path, place in self.paths.items())
            arrays = {p: a for p, a in named if p.partition("/")[0] == field and is_inexact(a)}
            if isinstance(self._placement, OneDevice) and on_cpu():
                finite = [np.isfinite(a).all() for a in arrays.values()]  # No compiling.
            else:
                finite = jax.device_get(_each_finite(list(arrays.values()))) if arrays else []
        return frozenset(path for path, sound in zip(arrays, finite, strict=True) if not sound)


def _is_large_zeros(array: jax.Array) -> bool:
    is_large = is_inexact(array) and array.nbytes > _LARGE_ARRAY
    return is_large and not array.is_deleted() and not array.any()
