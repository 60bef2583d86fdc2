"""How long `fit` trains, and when it validates and saves."""

import dataclasses
import os
from collections.abc import Callable, Container
from typing import NamedTuple, Protocol

from adapters._core.errors import check_count
from adapters._data.source import Source
from adapters._loops.checkpointing import Bookmark


class Trigger(Protocol):
    """Something that happens within an epoch. A pass advances by the least `until`."""

    def until(self, at: Bookmark) -> int:
        """How many batches may pass before it is next due."""

    def fire(self, at: Bookmark) -> None:
        """Act if it is due, after one or more batches."""


class Every(NamedTuple):
    """The `Trigger` that acts after every so many batches of the run."""

    batches: int
    act: Callable[[], None]

    def until(self, at: Bookmark) -> int:
        return self.batches - at.batches % self.batches

    def fire(self, at: Bookmark) -> None:
        if at.batches % self.batches == 0:
            self.act()


@dataclasses.dataclass
class Schedule:
    """The arguments of `fit` that say how long to train, and when to validate and save."""

    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: int | Container[int]
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        self.epochs = check_count("epochs", self.epochs, 0)
        self.initial_epoch = check_count("initial_epoch", self.initial_epoch, 0)
        for name in ("steps_per_epoch", "validation_steps", "checkpoint_every"):
            if getattr(self, name) is not None:
                setattr(self, name, check_count(name, getattr(self, name)))
        if isinstance(self.validation_freq, str) or not isinstance(self.validation_freq, Container):
            self.validation_freq = check_count("validation_freq", self.validation_freq)
        if self.checkpoint_every is not None and self.checkpoint_dir is None:
            raise ValueError("checkpoint_every needs a place to save: pass checkpoint_dir too.")

    def triggers(self, save: Callable[[], None]) -> list[Trigger]:
        return [Every(self.checkpoint_every, save)] if self.checkpoint_every else []

    def validates(self, epoch: int) -> bool:
        if isinstance(self.validation_freq, int):
            return (epoch + 1) % self.validation_freq == 0
        return epoch + 1 in self.validation_freq

    def check(self, train: Source, validation: Source | None) -> None:
        """Raise if data that can be read once is needed more often."""
        epochs = range(self.initial_epoch, self.epochs)
        if train.one_shot and self.steps_per_epoch is None and len(epochs) > 1:
            raise _one_shot("x", len(epochs), "steps_per_epoch")
        unlimited = validation is not None and validation.one_shot and not self.validation_steps
        if unlimited and (count := sum(map(self.validates, epochs))) > 1:
            raise _one_shot("validation_data", count, "validation_steps")


def _one_shot(name: str, count: int, argument: str) -> ValueError:
    return ValueError(
        f"{name} is an iterator that can be read only once, but {count} epochs need it. "
        f"Pass a function that returns a new iterator, or set {argument}."
    )
