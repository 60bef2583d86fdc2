"""What one step says about its batch.

An epoch's RMSE is not the mean of its batches' RMSEs, so each log comes with the sums behind it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.paths import by_path, unused_name
from adapters._core.trees import Preds, PyTree, States, select, shapes_of, static
from adapters._scoring.scorer import Scorer
from adapters._scoring.sums import PLAIN_SUMS, Observed, OnHost, Summed, require_room, size
from adapters._scoring.weighting import BatchSums

SKIPPED = "skipped_steps"
FAULTS = ("loss", "gradient", "state", "step")  # What was not finite. The last stands for any.


class LogValue(NamedTuple):
    """One log of one batch. Its value is leaf number `place` of what its sums give."""

    value: jax.Array
    sums: BatchSums
    place: int = 0


class Scored(NamedTuple):
    """A loss or metric, and the name and shape of the output that it read, for the data checks."""

    scorer: Scorer
    output: str | None
    y_pred: jax.ShapeDtypeStruct
    is_probability: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """A step's logs. The compiler drops the parts that a program does not use.

    Attributes:
        states: The module's states as its call left them, if they are known.
        keys: For each of `values`: its log key, which of `sums` it comes from, and its place.
        finite: In training, whether the step was finite.
        fault: If it was not, the place in `FAULTS` of what was not.
        applied: Whether the batch was learned from, if skipped steps are counted.
        weight_sources: In training, the keys that the step needs in the state's `mean_weights`.
    """

    values: list[jax.Array]
    sums: list[BatchSums]
    preds: Preds
    states: States
    keys: tuple[tuple[str, int, int], ...] = static()
    scored: tuple[Scored, ...] = static()
    finite: jax.Array | None = None
    applied: jax.Array | None = None
    fault: jax.Array | None = None
    weight_sources: tuple[str, ...] = static(default=())

    @classmethod
    def of(
        cls, logs: Mapping[str, LogValue], preds: Preds, states: States, scored: Any, sources: Any
    ) -> Self:
        """A report in which logs that share their sums hold them once."""
        sums = list(dict.fromkeys(log.sums for log in logs.values()))
        keys = tuple((key, sums.index(log.sums), log.place) for key, log in logs.items())
        values = [log.value for log in logs.values()]
        return cls(values, sums, preds, states, keys, scored, weight_sources=sources)

    def with_values(self) -> Self:
        """With the values that the sums give, once those of several reports have been added."""
        results = [jax.tree.leaves(sums.value()) for sums in self.sums]
        values = [jnp.array(results[index][place]) for _, index, place in self.keys]
        return dataclasses.replace(self, values=values)

    def log_values(self) -> dict[str, LogValue]:
        return {
            key: LogValue(value, self.sums[index], place)
            for value, (key, index, place) in zip(self.values, self.keys, strict=True)
        }

    def gathered(self) -> dict[int, PyTree]:
        """What the host is to get for some of the `sums`, by their place."""
        return {i: sums.gathered for i, sums in enumerate(self.sums) if sums.gathered is not None}

    def accumulator(self) -> "Accumulator":
        """What adds up reports of this one's shapes."""
        return Accumulator(self)


def log_values(sums: Mapping[str, BatchSums]) -> dict[str, LogValue]:
    """A log for each loss or metric, or for each leaf of one whose value is a pytree."""
    logs: dict[str, LogValue] = {}
    for name, own in sums.items():
        values = by_path(own.value(), name if own.keys is None else "")
        for place, (key, value) in enumerate(values.items()):
            # A copy, even if two give the same array.
            logs[unused_name(key, logs)] = LogValue(jnp.array(value), own, place)
    return logs


class Accumulator:
    """Totals for reports of these shapes: one vector of plain sums, and each other fold's own."""

    def __init__(self, like: Report) -> None:
        for key, index, _ in like.keys:
            if isinstance((sums := like.sums[index]).fold, Summed):
                require_room(f"The log {key!r}", size(sums.measured))
        self._like, self._plain = like, _plain_sums(like)
        self.keys = [key for key, _, _ in like.keys]
        folded = [sums.fold.start(sums.measured) for sums in _folded(like)]
        self.empty: PyTree = PLAIN_SUMS.start(self._plain), folded
        self.layout = like.keys, shapes_of(self.empty)  # Equal if steps can share their totals.

    def fits(self, keys: list[str], saved: list[np.ndarray]) -> bool:
        """Whether saved totals have our log keys and shapes."""
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.empty)]
        return keys == self.keys and shapes == [leaf.shape for leaf in saved]

    def add(self, totals: PyTree, report: Report, keep: jax.Array | None = None) -> PyTree:
        """Add one step, unless `keep` is false."""
        pairs = zip(_folded(report), totals[1], strict=True)
        folded = [sums.fold.merge(total, sums.measured) for sums, total in pairs]
        merged = _voided(PLAIN_SUMS.merge(totals[0], _plain_sums(report)), report), folded
        return merged if keep is None else select(keep, merged, totals)

    def read(self, totals: PyTree, steps: int, observed: Observed | None = None) -> dict[str, Any]:
        """The logs after this many steps, worked out on the host and in float64."""
        counts, summed = PLAIN_SUMS.finish(np.asarray(totals[0]), self._plain)
        summed, folded = iter(summed), iter(totals[1])
        results = [
            r.fold.result(next(summed))
            if isinstance(r.fold, Summed)
            else r.fold.finish(jax.tree.map(np.array, next(folded)), r.measured)
            for r in self._like.sums
        ]
        logs = {}
        for key, index, place in self._like.keys:
            if not isinstance(fold := self._like.sums[index].fold, OnHost):
                logs[key] = _on_host(results[index], place)
            elif observed is not None:
                own = [call[index] for call in observed.gathered if index in call]
                values = by_path(fold.read(observed._replace(gathered=own)), key)
                logs |= {name: _on_host(value, 0) for name, value in values.items()}
        if counts is not None:
            kept, applied = counts
            if not kept:  # With every step left out there is no value; 0 would look good.
                logs = {key: value * np.nan for key, value in logs.items()}
            logs[SKIPPED] = float(steps - applied)
        return logs


def _plain_sums(report: Report) -> PyTree:
    counts = None if report.applied is None else (np.float32(1), report.applied)
    return [counts, [r.measured for r in report.sums if isinstance(r.fold, Summed)]]


def _voided(vector: jax.Array, report: Report) -> jax.Array:
    """The plain sums, with NaN in those of each metric that is void. Counts cannot hold one."""
    stop, places = vector.shape[1], jax.lax.broadcasted_iota(int, vector.shape, 1)
    for sums in reversed(report.sums):
        if isinstance(sums.fold, Summed):
            start = stop - size(sums.measured)
            if sums.void is not None:
                vector = jnp.where(sums.void & (start <= places) & (places < stop), jnp.nan, vector)
            stop = start
    return vector


def _folded(report: Report) -> list[BatchSums]:
    return [sums for sums in report.sums if not isinstance(sums.fold, Summed)]


def _on_host(result: PyTree, place: int) -> float | np.ndarray:
    value = result if isinstance(result, float) else jax.tree.leaves(result)[place]
    return np.asarray(value) if getattr(value, "ndim", 0) else float(value)
