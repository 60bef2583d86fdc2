"""Bringing the data of a resumed run to where it stood."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

from adapters._data.source import Source
from adapters._data.streams import StreamSource
from adapters._loops.checkpointing import Bookmark
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation

_SLOW_SECONDS = 30.0
_SLOW = (
    "Reading the data again up to the checkpoint, so that it goes on in the same order. An "
    "iterator with get_state, such as Grain's, or a loader with state_dict resumes at once."
)


def replay(
    at: Bookmark,
    schedule: Schedule,
    train: Source,
    validation: Validation | None,
    interrupted: Callable[[], bool],
    note: Callable[[str], None],
) -> None:
    """Read and discard what the run has read, unless interrupted."""
    if isinstance(train, StreamSource):
        train.restore(at.position, validation.sets.values() if validation else ())
    slow_at = time.monotonic() + _SLOW_SECONDS
    by_epochs = sum(map(schedule.validates, range(schedule.initial_epoch, at.epoch)))
    count = at.validations if schedule.validate_every else by_epochs
    # Shared by both uses below, so that each of the run's validations is replayed once.
    validations = (validation.discard(at.validation_position) for _ in range(count) if validation)

    for _ in itertools.chain(
        _earlier_epochs(at, schedule, train, validations),
        train.seek(at.position),
        itertools.chain.from_iterable(validations),
        validation.seek(at.validation_position) if validation else (),
    ):
        if interrupted():
            return
        if time.monotonic() > slow_at:
            slow_at = math.inf
            note(_SLOW)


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
    # The run may have had another schedule, or batches without rows.
    for _ in range(at.position.get("passes", 0) - train.position().get("passes", 0)):
        yield from train.discard(None, at.position)
