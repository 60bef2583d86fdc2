"""The order of the rows in one pass, as a function of a seed."""

from collections.abc import Sequence

import numpy as np

_HELD_WHOLE = 2**16
_ROUNDS = 6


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
