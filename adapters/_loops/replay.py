"""Bringing the data of a resumed run to where it stood."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

from adapters._core.errors import warn
from adapters._data.source import Source
from adapters._data.streams import StreamSource
from adapters._loops.checkpointing import Bookmark
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation

_REPLAY_SECONDS = 60.0


def replay(
    at: Bookmark,
    schedule: Schedule,
    train: Source,
    validation: Validation | None,
    interrupted: Callable[[], bool],
) -> None:
    """Read and discard what the run has read, unless interrupted."""
    if isinstance(train, StreamSource):
        train.restore(at.position, validation.sets.values() if validation else ())
    deadline = time.monotonic() + _REPLAY_SECONDS
    by_epochs = sum(map(schedule.validates, range(schedule.initial_epoch, at.epoch)))
    count = at.validations if schedule.validate_every else by_epochs
    # Shared by both uses below, so that each of the run's validations is replayed once.
    validations = (validation.discard(at.validation_position) for _ in range(count) if validation)

    def for_a_while(reads: Iterator[None]) -> Iterator[None]:
        nonlocal deadline
        for _ in reads:
            yield
            if time.monotonic() > deadline:
                deadline = math.inf
                _cut_short(at, train, validation)

    for _ in itertools.chain(
        for_a_while(_earlier_epochs(at, schedule, train, validations)),
        train.seek(at.position),
        for_a_while(itertools.chain.from_iterable(validations)),
        validation.seek(at.validation_position) if validation else (),
    ):
        if interrupted():
            return


def _earlier_epochs(
    at: Bookmark, schedule: Schedule, train: Source, validations: Iterator[Iterator[None]]
) -> Iterator[None]:
    """Read the finished epochs and their validations again, in the run's own order.

    Reading moves a loader's random state on, and two loaders may share that state.
    """
    every, batches = schedule.validate_every, itertools.count(1)
    for epoch in range(schedule.initial_epoch, at.epoch):
        is_due = False
        for _ in train.discard(schedule.steps_per_epoch, at.position):
            yield
            if is_due:  # Before it validates, a run reads on to see if the epoch is over.
                yield from next(validations, ())
            is_due = every is not None and next(batches) % every == 0
        if is_due or schedule.validates(epoch):
            yield from next(validations, ())
    for _ in range(_lags(train, at)):  # The run had another schedule, or batches without rows.
        yield from train.discard(None, at.position)


def _cut_short(at: Bookmark, train: Source, validation: Validation | None) -> None:
    sets = validation.sets.values() if validation else ()
    for source in (train, *sets):
        source.hurry()
    if _lags(train, at) or any(source.position().get("passes") for source in sets):
        warn(
            "Replaying the stream's earlier epochs took too long and was cut short. If it "
            "reshuffles, its order from here on may differ from that of an unbroken run. An "
            "iterator with get_state, such as Grain's, or a loader with state_dict resumes at once."
        )


def _lags(train: Source, at: Bookmark) -> int:
    """How many passes a stream is behind."""
    return max(at.position.get("passes", 0) - train.position().get("passes", 0), 0)
