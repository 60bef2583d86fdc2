"""A stream's batches, stacked into the arrays of a block."""

import itertools
import math
import time
from typing import Any, TypeAlias

import jax
import numpy as np

from adapters._core.trees import PyTree
from adapters._data.source import Position

_FILL_SECONDS = 0.05
"""A slow stream hands over a block that is not full, rather than keep the device waiting."""

Kind: TypeAlias = tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]
"""A batch's pytree structure, and the shape and dtype of each leaf. Batches of one kind stack."""


class Stack:
    """A block being filled. Batches are copied as they come: a loader may reuse its arrays."""

    def __init__(self, kind: Kind, length: int, position: Position) -> None:
        self.kind, self.position, self.steps = kind, position, 0
        self.buffers = [np.zeros((length, *shape), dtype) for shape, dtype in kind[1]]
        self._deadline = time.monotonic() + _FILL_SECONDS

    def add(self, leaves: list[Any]) -> bool:
        """Add a batch, and say whether the block is ready."""
        for buffer, leaf in zip(self.buffers, leaves, strict=True):
            buffer[self.steps] = leaf
        self.steps += 1
        return self.steps == len(self.buffers[0]) or time.monotonic() > self._deadline


def rows_of_all(stacked: np.ndarray) -> np.ndarray:
    """The rows of all batches on one axis. A scalar counts as a batch of one row."""
    return stacked.reshape(math.prod(stacked.shape[:2]), *stacked.shape[2:])


def restacked(merged: PyTree, stacked: PyTree, length: int) -> PyTree:
    """Undo `rows_of_all` for a part of a batch. Class weights may have made or widened one."""
    scalars = [leaf.ndim == 1 for leaf in jax.tree.leaves(stacked)]
    leaves, structure = jax.tree.flatten(merged)
    pairs = itertools.zip_longest(leaves, scalars)
    new = [
        a if scalar else a.reshape(length, len(a) // length, *a.shape[1:]) for a, scalar in pairs
    ]
    return jax.tree.unflatten(structure, new)
