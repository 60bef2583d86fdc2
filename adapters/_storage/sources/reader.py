"""What all sources of weights have in common."""

from collections.abc import Mapping
from typing import Protocol, TypeAlias, runtime_checkable

import jax

from adapters._core.trees import Array
from adapters._storage.buffers import Claim

Described: TypeAlias = Claim | jax.ShapeDtypeStruct | Array
"""Anything with the shape and dtype of an array."""
Shardings: TypeAlias = Mapping[str, jax.sharding.Sharding | None]
"""Where to read each array to, by name. None is the host."""


@runtime_checkable
class Reader(Protocol):
    """Named arrays, which are read one at a time."""

    @property
    def label(self) -> str:
        """What a message calls the source."""

    @property
    def shapes(self) -> Mapping[str, Described]:
        """What each array is like, in the source's own order."""

    def read(self, name: str) -> Array:
        """An array that nobody else can change, so that a device may keep its buffer."""


@runtime_checkable
class SplitReader(Reader, Protocol):
    """A reader that can give each device its part of an array, with the whole on no host."""

    def read_onto(self, shardings: Shardings) -> dict[str, Array]:
        """Several arrays in one call, which can cost far less than a call for each."""
