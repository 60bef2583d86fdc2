"""When a `fit` saves: after so many batches, after an epoch, and after an error."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from adapters._data.source import Position
from adapters._loops.data_pass import NO_LIMIT
from adapters._loops.resume import Checkpoints, PendingCheckpoint, RunState
from adapters._loops.schedule import Schedule

Drafter: TypeAlias = Callable[[], PendingCheckpoint | None]


class Saving:
    """Writes the checkpoints that are due. With `checkpoints` None, every draft is None.

    Args:
        draft: Makes a draft of the run as it stands, with its data at a given position.
        may_rescue: Whether a save is possible after the error at hand.
    """

    def __init__(
        self,
        checkpoints: Checkpoints | None,
        schedule: Schedule,
        draft: Callable[[Checkpoints, Position], PendingCheckpoint],
        may_rescue: Callable[[], bool],
    ) -> None:
        self._checkpoints, self._draft, self._may_rescue = checkpoints, draft, may_rescue
        self._every = schedule.checkpoint_every
        # By steps, a pass over the data may be far shorter than the time between saves.
        self._every_epoch = schedule.max_steps is None or self._every is None
        self._unsaved: Position | None = None

    def draft(self, position: Position) -> PendingCheckpoint | None:
        return None if self._checkpoints is None else self._draft(self._checkpoints, position)

    def write(self, draft: PendingCheckpoint | None) -> None:
        if self._checkpoints is not None and draft is not None:
            self._checkpoints.write(draft)

    def until(self, at: RunState) -> int:
        """How many batches may pass before a save is due."""
        return NO_LIMIT if self._every is None else self._every - at.batches % self._every

    def is_due(self, at: RunState) -> bool:
        return self._every is not None and at.batches % self._every == 0

    def after_batch(self, at: RunState, position: Callable[[], Position]) -> None:
        if self.is_due(at):
            self.write(self.draft(position()))

    def after_epoch(self, at: RunState, position: Position) -> None:
        """Save now, or leave that to `write_pending`."""
        every, saved = self._every or 1, self._checkpoints.batches if self._checkpoints else 0
        self._unsaved = position
        if self._every_epoch or at.batches // every > saved // every:
            self.write_pending()

    def write_pending(self) -> None:
        """Between epochs, save the last one if that was put off."""
        self.write(self._unsaved_draft())

    @contextlib.contextmanager
    def before_epoch(self) -> Iterator[None]:
        """Wraps an epoch's beginning, the last moment at which the one before can be saved."""
        with self.on_error(self._unsaved_draft):
            yield
        self._unsaved = None

    @contextlib.contextmanager
    def on_error(self, draft: Drafter) -> Iterator[None]:
        """After an error in this block, save what `draft` returns."""
        try:
            yield
        except BaseException as error:
            if self._checkpoints is not None and self._may_rescue():
                self._checkpoints.rescue(draft, error)
            raise

    @contextlib.contextmanager
    def snapshot(self, position: Position, at_once: bool) -> Iterator[Drafter]:
        """Yield a drafter of the run as it was before this block, and save that after an error.

        The user's hooks may stop halfway, having changed themselves or the model. If there are
        any, the draft must be taken `at_once`.
        """
        before = self.draft(position) if at_once else None

        def draft() -> PendingCheckpoint | None:
            return before or self.draft(position)

        with self.on_error(draft):
            yield draft

    def _unsaved_draft(self) -> PendingCheckpoint | None:
        position, self._unsaved = self._unsaved, None
        return None if position is None else self.draft(position)
