"""The callbacks that set the learning rate."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from adapters._core.errors import check_count, check_number
from adapters.callbacks._base import Callback, Logs
from adapters.callbacks._monitor import Monitoring
from adapters.callbacks._progress import say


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
        new = _map_rates(lambda rate: self._next(epoch, rate), _exposed_rate(self))
        self.model.learning_rate = new
        if self.verbose:
            say(f"The learning rate of epoch {epoch + 1} is {new}.")

    def _next(self, epoch: int, rate: float) -> float:
        arguments = inspect.signature(self.schedule).parameters.values()
        takes_rate = len(arguments) > 1 or any(a.kind is a.VAR_POSITIONAL for a in arguments)
        new = self.schedule(epoch, rate) if takes_rate else self.schedule(epoch)
        return check_number(f"The schedule's rate for epoch {epoch}", new)


class ReduceLROnPlateau(Monitoring):
    """Lower the learning rate when a metric has stopped improving.

    The optimizer must expose a constant rate: `"adam"`, a Keras optimizer, or
    `optax.inject_hyperparams(optax.adam)(1e-3)`. With several optimizers, each one's rate is
    lowered. In a run by steps, each validation counts as an epoch.

    Args:
        monitor: The key of the logs to follow. Epochs without validation do not count for a
            `val_` key.
        factor: What the rate is multiplied by; below 1.
        patience: How many epochs without improvement lower the rate.
        verbose: 1 to announce each new rate.
        mode: "min", "max", or "auto" to ask the loss or metric which way is better.
        min_delta: The change that an improvement must exceed.
        cooldown: How many epochs to wait after a reduction before counting again.
        min_lr: The rate is not lowered below this.
    """

    _saved = ("best", "wait", "cooldown_counter")

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: str = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.factor = check_number("factor", factor, -np.inf)
        if not 0 <= self.factor < 1:
            raise ValueError(f"factor must be at least 0 and below 1, such as 0.5, got {factor!r}.")
        self.min_lr = check_number("min_lr", min_lr, finite=False)
        self.patience = check_count("patience", patience, 0)
        self.verbose = verbose
        self.cooldown = check_count("cooldown", cooldown, 0)
        self.wait = self.cooldown_counter = 0

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.best, self.wait, self.cooldown_counter = None, 0, 0
        self.model.learning_rate = _exposed_rate(self)  # A schedule is refused now, not later.

    def _take_turn(self, turn: int, logs: Logs, when: str) -> None:
        if (value := self._read(logs)) is None:
            return
        if self.cooldown_counter:
            self.cooldown_counter, self.wait = self.cooldown_counter - 1, 0
        if self._improves(value, self.best):
            self.best, self.wait = value, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience:
                self._reduce(when)

    def _reduce(self, when: str) -> None:
        old = self.model.learning_rate
        if (new := _map_rates(self._lowered, old)) == old:
            return
        self.model.learning_rate = new
        self.cooldown_counter, self.wait = self.cooldown, 0
        if self.verbose:
            rates = new.items() if isinstance(new, dict) else [(None, new)]
            shown = (f"{rate:.4g}" + (f" for {glob!r}" if glob else "") for glob, rate in rates)
            say(f"Lowered the learning rate to {', '.join(shown)} after {when}.")

    def _lowered(self, rate: float) -> float:
        # The optimizer holds the rate in 32 bits, which may round min_lr up.
        at_floor = np.float32(rate) <= np.float32(self.min_lr)
        return rate if at_floor else max(rate * self.factor, self.min_lr)


def _exposed_rate(callback: Callback) -> float | dict[str, float]:
    if (rate := callback.model.learning_rate) is None:
        raise ValueError(
            f"{type(callback).__name__} needs to set the learning rate, which this optimizer does "
            "not expose. Give it by its name, such as 'adam', or make it like this: "
            "optax.inject_hyperparams(optax.adam)(1e-3)."
        )
    return rate


def _map_rates(f: Callable[[float], float], rate: float | dict[str, float]) -> Any:
    return {glob: f(own) for glob, own in rate.items()} if isinstance(rate, dict) else f(rate)
