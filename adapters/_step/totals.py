"""From the logs of single steps to exact figures for an epoch.

A step returns plain arrays, which is what a hand-written loop or a custom step wants. But an
epoch's RMSE is not the mean of its batches' RMSEs. So while `fit` traces a step, `report` also
remembers the sums behind each array that it hands out. A log value that is still that very array
is totalled from those sums; any other is averaged over rows.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from adapters._core.paths import by_path
from adapters._core.trees import is_array, select, shapes_of
from adapters._scoring import sums
from adapters._scoring.scorer import Scorer
from adapters._scoring.weighting import weigh_unlabelled
from adapters.metrics._base import Metric, Reading

SKIPPED = "skipped_steps"


class _SumOfMeans(Metric):
    def sums(self) -> None:
        """Unused: the trainer hands over terms that are already weighed."""

    def result(self, terms: Any) -> Any:
        return sum(term.mean() for term in terms)


TOTAL = _SumOfMeans(higher_is_better=False)
AVERAGE = _SumOfMeans()


class Scored(NamedTuple):
    """That a loss or metric read an output of this shape: what the input checks need to know."""

    scorer: Scorer
    output: str | None
    y_pred: jax.ShapeDtypeStruct


@dataclasses.dataclass
class Record:
    """What a step did while it was traced."""

    sources: dict[int, tuple[Any, Reading, int]] = dataclasses.field(default_factory=dict)
    scored: dict[Scored, None] = dataclasses.field(default_factory=dict)
    guarded: list[Any] = dataclasses.field(default_factory=list)
    """The logs of the standard training step, which guards, counts and averages for itself."""
    preds: Any = None
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)


class _Current(threading.local):
    record: Record | None = None


_current = _Current()


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    """Record the step that is traced in this block."""
    before, _current.record = _current.record, Record()
    try:
        yield _current.record
    finally:
        _current.record = before


def note_scored(scorer: Scorer, output: str | None, y_pred: Any) -> None:
    """Tell the input checks that `scorer` reads this output."""
    if _current.record is not None and is_array(y_pred):
        _current.record.scored[Scored(scorer, output, shapes_of(y_pred))] = None


def report(readings: Mapping[str, Reading], preds: Any, guarded: bool) -> dict[str, jax.Array]:
    """The logs of one batch."""
    logs = {}
    record = _current.record
    if record is None or record.trace != get_opaque_trace_state():  # Its tracers would leak.
        record = Record()
    record.preds = preds
    for name, reading in readings.items():
        values = by_path(reading.metric._batch_value(reading.measured), name)
        for position, (key, value) in enumerate(values.items()):
            logs[key] = jnp.array(value)  # A new object, even if two metrics give the same one.
            record.sources[id(logs[key])] = logs[key], reading, position
    if guarded:
        record.guarded += logs.values()
    return logs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Contribution:
    """What one step adds to an epoch. `keys` gives each log its reading, and its place in it."""

    readings: list[Reading]
    applied: Any
    keys: tuple[tuple[str, int, int], ...] = dataclasses.field(metadata={"static": True})

    def additive(self) -> list[Any]:
        """All the plain sums."""
        return [self.applied, [r.measured for r in self.readings if r.metric._additive]]

    def others(self) -> list[Reading]:
        """The readings of metrics that fold batches in their own way."""
        return [reading for reading in self.readings if not reading.metric._additive]


def contribution(
    logs: Mapping[str, Any], record: Record, rows: int, weights: Any, applied: Any
) -> Contribution:
    """Find the sums behind each log value. `applied` is None unless skipped steps are counted."""
    readings: dict[int, Reading] = {}
    keys = []
    for key, value in logs.items():
        if id(value) in record.sources:
            _, reading, position = record.sources[id(value)]
        else:
            term = weigh_unlabelled(repr(key), value, rows, weights, differentiated=False)
            reading, position = Reading([term], TOTAL if "loss" in key else AVERAGE), 0
        readings[id(reading)] = reading
        keys.append((key, list(readings).index(id(reading)), position))
    counts = None if applied is None else (jnp.float32(1), applied.astype(jnp.float32))
    return Contribution(list(readings.values()), counts, tuple(keys))


def start(like: Contribution) -> Any:
    """Empty totals."""
    return sums.zeros(like.additive()), [r.metric._start(r.measured) for r in like.others()]


def merge(totals: Any, new: Contribution, keep: Any = None) -> Any:
    """Add one step, unless `keep` is false."""
    others = zip(new.others(), totals[1], strict=True)
    merged = (
        sums.add(totals[0], new.additive()),
        [reading.metric._merge(total, reading.measured) for reading, total in others],
    )
    return merged if keep is None else select(keep, merged, totals)


class Reader:
    """Works out the figures from totals, on the host and in float64."""

    def __init__(self, like: Contribution) -> None:
        self._like = like
        self._unpack = sums.unpacker(like.additive())

    def __call__(self, totals: Any, steps: int) -> dict[str, Any]:
        counts, summed = self._unpack(np.asarray(totals[0]))
        summed, states = iter(summed), iter(totals[1])
        values = [
            r.metric.result(next(summed))
            if r.metric._additive
            else r.metric._finish(jax.tree.map(np.array, next(states)), r.measured)
            for r in self._like.readings
        ]
        logs = {key: _figure(values[reading], place) for key, reading, place in self._like.keys}
        if counts is not None:
            if not counts[0]:  # With every step left out there is no figure; 0 would look good.
                logs = {key: value * np.nan for key, value in logs.items()}
            logs[SKIPPED] = float(steps - counts[1])
        return logs


def _figure(result: Any, place: int) -> Any:
    value = result if isinstance(result, float) else jax.tree.leaves(result)[place]
    return np.asarray(value) if getattr(value, "ndim", 0) else float(value)
