"""How long `fit` trains, and when it logs, validates and saves."""

import dataclasses
import os
from collections.abc import Collection, Container

import numpy as np

from adapters._core.errors import check_count, check_number
from adapters._data.source import Source
from adapters._loops.data_pass import NO_LIMIT
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList

_BY_STEPS = ("max_steps", "validate_every", "log_every")
_IN_PARTS = "validation_steps, with which each validation reads other batches"


@dataclasses.dataclass
class Schedule:
    """The arguments of `fit` that say how long to train, and when to log, validate and save."""

    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: int | Container[int]
    checkpoint_dir: str | os.PathLike[str] | None
    checkpoint_every: int | None
    max_steps: int | None
    max_time: float | None
    validate_every: int | None
    log_every: int | None

    def __post_init__(self) -> None:
        self.epochs = check_count("epochs", self.epochs, 0)
        self.initial_epoch = check_count("initial_epoch", self.initial_epoch, 0)
        for name in ("steps_per_epoch", "validation_steps", "checkpoint_every", *_BY_STEPS):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, check_count(name, count, int(name != "max_steps")))
        if self.max_time is not None:
            self.max_time = check_number("max_time, in seconds,", self.max_time, finite=False)
        if isinstance(self.validation_freq, str) or not isinstance(self.validation_freq, Container):
            self.validation_freq = check_count("validation_freq", self.validation_freq)
        if self.checkpoint_every is not None and self.checkpoint_dir is None:
            raise ValueError("checkpoint_every needs a place to save: pass checkpoint_dir too.")
        if self.validate_every and np.any(self.validation_freq != 1):
            raise ValueError(
                "validate_every counts batches and validation_freq epochs. Pass one of the two."
            )
        self.log_every = self.log_every or self.validate_every
        self.epochs = self.epochs if self.max_steps is None else NO_LIMIT

    @property
    def length(self) -> int:
        """The epochs or steps asked for. A run that a callback ended goes on if this is raised."""
        return self.epochs if self.max_steps is None else self.max_steps

    def for_callbacks(self) -> Logs:
        by_steps = {name: getattr(self, name) for name in _BY_STEPS}
        epochs = self.epochs if self.max_steps is None else None
        return {"epochs": epochs} | {name: n for name, n in by_steps.items() if n is not None}

    def validates(self, epoch: int) -> bool:
        """Whether a validation follows this epoch."""
        if isinstance(self.validation_freq, int):
            return not self.validate_every and (epoch + 1) % self.validation_freq == 0
        return epoch + 1 in self.validation_freq

    def check(self, train: Source, validation: Collection[Source]) -> None:
        """Raise if the run has no end, or data that can be read once is needed more often."""
        has_data, by_epochs = train.has_data, self.max_steps is None
        if not has_data and (self.max_steps, self.max_time, self.steps_per_epoch) == (None,) * 3:
            raise ValueError(
                "x is None, so no data says when an epoch ends. Pass max_steps, as in "
                "fit(None, max_steps=1000), or pass the data."
            )
        if self.validate_every and not validation:
            raise ValueError("validate_every needs data: pass validation_data or validation_split.")
        epochs = range(self.initial_epoch, self.epochs)
        if train.one_shot and by_epochs and self.steps_per_epoch is None and len(epochs) > 1:
            raise _one_shot("x", f"{len(epochs)} epochs", "steps_per_epoch")
        if self.validation_steps or not any(source.one_shot for source in validation):
            return
        one_epoch = self.steps_per_epoch is None and (train.one_shot or not has_data)
        if self.validate_every or not (by_epochs or one_epoch):
            raise _one_shot("validation_data", "several validations", _IN_PARTS)
        if by_epochs and (count := sum(map(self.validates, epochs))) > 1:
            raise _one_shot("validation_data", f"{count} epochs", _IN_PARTS)

    def total_steps(self, batches: int | None, accumulate_steps: int, first_step: int) -> int:
        """The updates of a run that begins at `first_step`, on data with so many `batches`."""
        if self.max_steps is not None:
            return self.max_steps - first_step
        if not (batches := self.steps_per_epoch or batches):
            raise ValueError(
                "The optimizer asks for total_steps, but the data does not say how many batches it "
                "has. Pass max_steps or steps_per_epoch to fit."
            )
        return (self.epochs - self.initial_epoch) * -(-batches // accumulate_steps)

    def require_steps_left(self, step: int) -> None:
        """For a run that begins now. An ensemble goes by the member that is furthest behind."""
        if self.max_steps is not None and step >= self.max_steps:
            raise ValueError(
                f"fit would train nothing: the model is at step {step}, and max_steps="
                f"{self.max_steps} counts from its first. For that many more, pass "
                f"max_steps=model.step + {self.max_steps or 1}."
            )

    def check_monitors(self, callbacks: CallbackList, has_data: bool, trained: list[str]) -> None:
        """Raise if a callback waits for a validation that never comes. `trained` are log keys."""
        epochs = range(self.initial_epoch, self.epochs)
        for log in callbacks.monitored() if epochs else ():
            if not log.key.startswith("val_") or log.key in trained:
                continue
            if not (has_data or callbacks.may_change_data()):  # The user's own may add the key.
                raise ValueError(
                    f"{log.label} needs a validation. Pass validation_data or validation_split to "
                    f"fit, or use monitor={log.key.removeprefix('val_')!r}."
                )
            by_steps = self.validate_every or self.max_steps is not None  # These end with one.
            if has_data and not (by_steps or any(map(self.validates, epochs))):
                raise ValueError(
                    f"{log.label} would do nothing: validation_freq={self.validation_freq} "
                    f"validates none of the epochs {epochs[0] + 1} to {epochs[-1] + 1}. Lower "
                    "validation_freq, or raise epochs."
                )


def _one_shot(name: str, readers: str, argument: str) -> ValueError:
    return ValueError(
        f"{name} is an iterator that can be read only once, but {readers} need it. "
        f"Pass a function that returns a new iterator, or set {argument}."
    )
