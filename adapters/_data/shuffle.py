"""The order of the rows in one pass, as a function of a seed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_HELD_WHOLE = 2**16
_ROUNDS = 6


class Shuffle(NamedTuple):
    """One model's key for shuffling, and the number of steps that it is ahead of its ensemble."""

    key: Sequence[int]
    lead: int = 0


class Orders:
    """The order of a pass that starts at this step: one, or one for each lane of an ensemble."""

    def __init__(self, rows: int, shuffles: Sequence[Shuffle], step: int) -> None:
        # A member that holds its weights may be far behind, and any order will do for it.
        self._each = [Order(rows, [*key, max(step + lead, 0)]) for key, lead in shuffles]

    def batches(self, start: int, stop: int, size: int) -> np.ndarray:
        """The row numbers from `start` to `stop`: for each step, `size` of them from each lane."""
        each = [order.slice(start, stop) for order in self._each]
        return each[0] if len(each) == 1 else np.hstack([a.reshape(-1, size) for a in each]).ravel()


class Order:
    """A permutation of `range(rows)`, read in slices. Memory does not grow with `rows`."""

    def __init__(self, rows: int, seed: Sequence[int]) -> None:
        random = np.random.default_rng(seed)
        self._rows = rows
        self._whole = random.permutation(rows) if rows <= _HELD_WHOLE else None
        if self._whole is None:
            self._keys = random.integers(2**63, size=_ROUNDS, dtype=np.uint64)

    def slice(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[start:stop]
        rows = self._scramble(np.arange(start, stop, dtype=np.uint64))
        # Scrambling again until a value lands in range keeps the mapping one to one.
        outside = np.flatnonzero(rows >= self._rows)
        while outside.size:
            rows[outside] = self._scramble(rows[outside])
            outside = outside[rows[outside] >= self._rows]
        return rows.astype(np.int64)

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        """A Feistel network: a keyed permutation of all numbers of as many bits as `rows`."""
        bits = (self._rows - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for key in self._keys:
            mixed = (low ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xD6E8FEB86659FD93)
            high, low = low, high ^ (mixed >> (64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return (high << low_bits) | low
