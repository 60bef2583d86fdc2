"""Setting the learning rate at the start of each epoch."""

import inspect
from collections.abc import Callable

from adapters._core.errors import check_number
from adapters.callbacks._base import Callback, Logs
from adapters.callbacks._console import say


class LearningRateScheduler(Callback):
    """Set the learning rate before each epoch.

    The optimizer must expose a constant rate, as one given by its name does. With several
    optimizers, each one's rate goes through the schedule. For a rate by step, give the optimizer a
    schedule of its own instead.

    Args:
        schedule: A function of the epoch, counted from 0, and optionally of the present rate. It
            returns the new rate.
        verbose: 1 to announce each new rate.
    """

    def __init__(self, schedule: Callable[..., float], verbose: int = 0) -> None:
        if not callable(schedule):
            raise TypeError(f"schedule must be a function of (epoch, rate), got {schedule!r}.")
        self.schedule, self.verbose = schedule, verbose

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        if (old := self.model.learning_rate) is None:
            raise ValueError(
                "LearningRateScheduler needs to set the learning rate, which this optimizer does "
                "not expose. Give it by its name, such as 'adam', or make it like this: "
                "optax.inject_hyperparams(optax.adam)(1e-3)."
            )
        new: dict[str, float] | float
        if isinstance(old, dict):
            new = {pattern: self._next(epoch, rate) for pattern, rate in old.items()}
        else:
            new = self._next(epoch, old)
        self.model.learning_rate = new
        if self.verbose:
            say(f"The learning rate of epoch {epoch + 1} is {new}.")

    def _next(self, epoch: int, rate: float) -> float:
        arguments = inspect.signature(self.schedule).parameters.values()
        takes_rate = len(arguments) > 1 or any(a.kind is a.VAR_POSITIONAL for a in arguments)
        new = self.schedule(epoch, rate) if takes_rate else self.schedule(epoch)
        return check_number(f"The schedule's rate for epoch {epoch}", new)
