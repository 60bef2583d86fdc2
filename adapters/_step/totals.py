"""Adding the reports of single steps up to exact figures for a pass."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.trees import PyTree, select, shapes_of
from adapters._scoring import sums
from adapters._scoring.readings import Reading, Summed
from adapters._step.report import SKIPPED, Report


class Tally:
    """Totals for reports of these shapes: one vector of plain sums, and each other fold's own."""

    def __init__(self, like: Report) -> None:
        for key, index, _ in like.keys:
            if isinstance((reading := like.readings[index]).fold, Summed):
                sums.require_room(f"The log {key!r}", sums.size(reading.measured))
        self._like = like
        self._unpack = sums.unpacker(_plain_sums(like))
        self.keys = [key for key, _, _ in like.keys]
        folded = [r.fold.start(r.measured) for r in _folded(like)]
        self.empty: PyTree = sums.zeros(_plain_sums(like)), folded
        self.layout = like.keys, shapes_of(self.empty)  # Equal if steps can share their totals.

    def fits(self, keys: list[str], saved: list[np.ndarray]) -> bool:
        """Whether saved totals have our log keys and shapes."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.empty)]
        return keys == self.keys and shapes == [leaf.shape for leaf in saved]

    def extended(self, keys: list[str], saved: list[np.ndarray]) -> list[np.ndarray] | None:
        """Pad saved totals that lack our last logs with empty ones. None if they are not such."""
        (plain, *folded), (own, *own_folded) = saved, jax.tree.leaves(self.empty)
        room = own.shape[1] - plain.shape[1]
        if len(keys) >= len(self.keys) or keys != self.keys[: len(keys)] or room < 0:
            return None
        rest = map(np.asarray, own_folded[len(folded) :])
        return [np.pad(plain, [(0, 0), (0, room)]), *folded, *rest]

    def add(self, totals: PyTree, report: Report, keep: jax.Array | None = None) -> PyTree:
        """Add one step, unless `keep` is false."""
        pairs = zip(_folded(report), totals[1], strict=True)
        folded = [reading.fold.merge(total, reading.measured) for reading, total in pairs]
        merged = _voided(sums.add(totals[0], _plain_sums(report)), report), folded
        return merged if keep is None else select(keep, merged, totals)

    def read(self, totals: PyTree, steps: int) -> dict[str, Any]:
        """The figures after this many steps, worked out on the host and in float64."""
        counts, summed = self._unpack(np.asarray(totals[0]))
        summed, folded = iter(summed), iter(totals[1])
        results = [
            r.fold.result(next(summed))
            if isinstance(r.fold, Summed)
            else r.fold.finish(jax.tree.map(np.array, next(folded)), r.measured)
            for r in self._like.readings
        ]
        logs = {key: _on_host(results[index], place) for key, index, place in self._like.keys}
        if counts is not None:
            kept, applied = counts
            if not kept:  # With every step left out there is no figure; 0 would look good.
                logs = {key: value * np.nan for key, value in logs.items()}
            logs[SKIPPED] = float(steps - applied)
        return logs


def _plain_sums(report: Report) -> PyTree:
    counts = None if report.applied is None else (np.float32(1), report.applied)
    return [counts, [r.measured for r in report.readings if isinstance(r.fold, Summed)]]


def _voided(vector: jax.Array, report: Report) -> jax.Array:
    """The plain sums, with NaN in those of each reading that is void. Counts cannot hold one."""
    summed = [reading for reading in report.readings if isinstance(reading.fold, Summed)]
    stop, places = vector.shape[1], jax.lax.broadcasted_iota(int, vector.shape, 1)
    for reading in reversed(summed):
        start = stop - sums.size(reading.measured)
        if reading.void is not None:
            vector = jnp.where(reading.void & (start <= places) & (places < stop), jnp.nan, vector)
        stop = start
    return vector


def _folded(report: Report) -> list[Reading]:
    return [reading for reading in report.readings if not isinstance(reading.fold, Summed)]


def _on_host(result: PyTree, place: int) -> float | np.ndarray:
    value = result if isinstance(result, float) else jax.tree.leaves(result)[place]
    return np.asarray(value) if getattr(value, "ndim", 0) else float(value)
