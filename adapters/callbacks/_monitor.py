"""What the callbacks that follow one metric share."""

import functools
import math
from typing import Any

from adapters._core.errors import check_choice, check_number
from adapters._core.monitored import Monitored
from adapters.callbacks._base import Callback, Logs, is_validation_alone, scalars

check_value = functools.partial(check_number, low=-math.inf, finite=False)


class Monitoring(Callback):
    """A callback that reads one key of the logs and knows its best value so far.

    It takes its turn after each epoch. In a run by steps it takes it at each validation, or at
    each log if there are none.
    """

    _monitored: Monitored | None = None
    """The log that it acts on in this `fit`, if any."""
    _saved: tuple[str, ...] = ("best",)
    """The attributes that a checkpoint keeps. These names are the saved format."""
    _by_steps = False

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        if not isinstance(monitor, str):
            raise TypeError(f"monitor must be a key of the logs, such as 'loss', got {monitor!r}.")
        check_choice("mode", mode, ("auto", "min", "max"))
        self.monitor, self.mode = monitor, mode
        self.min_delta = abs(check_value("min_delta", min_delta))
        self.best: float | None = None

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        validates = params.get("do_validation", False)
        by_logs = {"max_steps", "log_every"} <= params.keys() and not validates
        self._monitored = Monitored(type(self).__name__, self.monitor, validates)
        self._by_steps, self._turns = "validate_every" in params or by_logs, 0
        self._higher: bool | None = None
        self._trained: Logs = {}  # The latest training metrics, for a validation that comes alone.

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self._by_steps:
            self._take_turn(epoch, logs or {}, f"epoch {epoch + 1}")

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        if not (self._by_steps and logs):
            return
        if not is_validation_alone(logs):
            self._trained = scalars(logs)
        is_known = self._trained or self.monitor.startswith("val_") or self.monitor in logs
        validated = any(str(key).startswith("val_") for key in logs)
        if is_known and (validated or not self.params.get("do_validation")):
            self._turns += 1
            self._take_turn(self._turns - 1, self._trained | logs, f"step {step}")

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._monitored:
            self._monitored.require_value()

    def get_state(self) -> dict[str, Any]:
        seen = bool(self._monitored and self._monitored.seen)
        state = {"monitor": self.monitor, "mode": self.mode, "seen": seen}
        state |= {"turns": self._turns, "trained": self._trained} if self._by_steps else {}
        return state | {name: getattr(self, name) for name in self._saved}

    def set_state(self, state: dict[str, Any]) -> None:
        if self._is_own(state):
            self._turns, self._trained = state.get("turns", 0), state.get("trained", {})
            for name in self._saved:
                setattr(self, name, state[name])
            if self._monitored:
                self._monitored.seen = state["seen"]
                self._monitored.has_value = state["seen"] and self.best is not None

    def _take_turn(self, turn: int, logs: Logs, when: str) -> None:
        """Act on the logs of an epoch or a validation. `when` says which, for a message."""
        raise NotImplementedError

    def _is_own(self, state: dict[str, Any]) -> bool:
        """Whether a state followed the same metric; the best of another one would mislead."""
        opposed = {state["mode"], self.mode} == {"min", "max"}
        return state["monitor"] == self.monitor and not opposed

    def _read(self, logs: Logs) -> float | None:
        """The monitored value, or None in an epoch that does not measure it."""
        assert self._monitored is not None
        if (value := self._monitored.read(logs)) is None:
            return None
        if self._higher is None and self.mode != "auto":
            self._higher = self.mode == "max"
        elif self._higher is None:
            self._higher = self.model._higher_is_better(self.monitor)  # noqa: SLF001
        if self._higher is None:
            raise ValueError(
                f"{self._monitored.label} cannot tell whether higher or lower is better. "
                'Pass mode="max" or mode="min".'
            )
        return value if self._monitored.counts(value, self._higher) else None

    def _improves(self, value: float, on: float | None) -> bool:
        if on is None:
            return not math.isnan(value)
        return value - self.min_delta > on if self._higher else value + self.min_delta < on
