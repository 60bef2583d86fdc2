"""The one live `TrainState` of a model, and who may see its arrays."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.paths import by_path
from adapters._step.state import TrainState


@jax.jit
def _copy(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]


class Holder:
    """Keeps the state as a flat list, which a compiled call takes at no cost for any backend.

    Steps donate these arrays. Any that someone else may hold is marked as shared, and is copied
    before the next step. Hold `lock` while using `leaves`: a data generator on the prefetch
    thread may call the model too.
    """

    def __init__(self, state: TrainState) -> None:
        self.lock = threading.RLock()
        self.donating = False
        self.leaves: list[Any] = []
        self.structure: Any = jax.tree.structure(None)
        self._shared: set[int] = set()
        self.set(state)

    def set(self, state: TrainState) -> None:
        """Replace the state. New arrays count as shared."""
        with self.lock:
            owned = {id(leaf) for i, leaf in enumerate(self.leaves) if i not in self._shared}
            self.leaves, structure = jax.tree.flatten(state)
            self._shared = {i for i, leaf in enumerate(self.leaves) if id(leaf) not in owned}
            if structure != self.structure:
                self.structure = structure
                self.index = {path: i for i, path in enumerate(by_path(state))}
                self.__dict__.pop("_positions", None)

    def view(self) -> TrainState:
        """The state, for use before the next step."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def lend(self, field: str | None = None) -> Any:
        """The state or one field of it, to keep for ever."""
        with self.lock:
            part = self._positions if field is None else getattr(self._positions, field)
            positions, structure = jax.tree.flatten(part)
            self._shared.update(positions)
            return jax.tree.unflatten(structure, [self.leaves[i] for i in positions])

    def number(self, path: str) -> Any:
        """One small array of the state, as Python values."""
        with self.lock:
            return np.array(self.leaves[self.index[path]]).tolist()

    def private(self) -> list[Any]:
        """The leaves, none of which anyone else can see."""
        if self._shared:
            self.leaves = self.copied(self._shared)
            self._shared = set()
        return self.leaves

    def copied(self, positions: Iterable[int]) -> list[Any]:
        """The leaves, with copies at these positions."""
        positions, leaves = sorted(positions), list(self.leaves)
        originals = [leaves[i] for i in positions]
        for i, copy in zip(positions, _copy(originals), strict=True):
            leaves[i] = copy
        return leaves

    def advance(self, leaves: list[Any]) -> None:
        """Take a step's result."""
        self.leaves, self._shared = leaves, set()

    @functools.cached_property
    def _positions(self) -> TrainState:
        return jax.tree.unflatten(self.structure, range(len(self.leaves)))
