"""Stopping when a metric no longer improves."""

from typing import Any

from adapters._core.errors import check_count
from adapters._core.paths import by_path, replace_by_path
from adapters.callbacks._base import Logs
from adapters.callbacks._monitor import Monitoring, check_value
from adapters.callbacks._progress import say

# Assigning params resets ema_params, so the order matters.
_WEIGHTS = ("params", "states", "ema_params")


class EarlyStopping(Monitoring):
    """End `fit` when a metric has stopped improving.

    In a run by steps, each validation counts as an epoch in all that follows.

    Args:
        monitor: The key of the logs to follow. Epochs without validation do not count for a
            `val_` key.
        min_delta: The change that an improvement must exceed.
        patience: How many epochs without improvement end the run.
        verbose: 1 to say when it stops and what it restores.
        mode: "min", "max", or "auto" to ask the loss or metric which way is better.
        baseline: A value that an improvement must also beat to renew the patience.
        restore_best_weights: Whether to end with the params, states and moving average of the
            best epoch, even if the run does not stop early or ends in a `NonFiniteError`.
        start_from_epoch: How many epochs to ignore at the start.

    Attributes:
        best: The best value so far, or None.
        best_epoch: The index of its epoch.
        stopped_epoch: The index of the epoch that ended the run, or 0.
    """

    _saved = ("best", "best_epoch", "stopped_epoch", "wait")

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = check_count("patience", patience, 0)
        self.verbose = verbose
        self.baseline = None if baseline is None else check_value("baseline", baseline)
        self.restore_best_weights = restore_best_weights
        self.start_from_epoch = check_count("start_from_epoch", start_from_epoch, 0)
        self.wait = self.best_epoch = self.stopped_epoch = 0
        self._weights: dict[str, dict[str, Any]] = {}

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.best, self._weights = None, {}
        self.wait = self.best_epoch = self.stopped_epoch = 0

    def _take_turn(self, epoch: int, logs: Logs, when: str) -> None:
        if epoch < self.start_from_epoch:
            assert self._monitored is not None
            self._monitored.read(logs)  # A wrong key is refused at once all the same.
            return
        if (value := self._read(logs)) is None:
            return
        self.wait += 1
        if self._improves(value, self.best):
            self.best, self.best_epoch = value, epoch
            if self.restore_best_weights:
                self._weights = {name: by_path(getattr(self.model, name)) for name in _WEIGHTS}
            if self._improves(value, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch = epoch
            self.model.stop_training = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.verbose and self.stopped_epoch:
            last = self._named(self.stopped_epoch)
            say(f"Stopped after {last}: {self.monitor} no longer improves.")
        if (restored := self._restore()) and self.verbose:
            say(restored)
        super().on_train_end(logs)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"weights": self._weights}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self._is_own(state) and self.restore_best_weights:
            for name, saved in state["weights"].items():
                if not isinstance(saved, dict):  # Before format version 3, in the model's order.
                    saved = dict(zip(by_path(getattr(self.model, name)), saved, strict=False))
                self._weights[name] = saved
        # More epochs alone would not have kept an unbroken run from stopping here.
        if self.stopped_epoch and self.wait >= self.patience:
            self.model.stop_training = True
        if not self.model.stop_training:
            self.stopped_epoch = 0

    def _restore(self) -> str | None:
        """Assign the best weights, if there are any, and return a sentence that says so."""
        if not self._weights:
            return None
        # Freezing a Keras layer moves its weights between the two.
        either = self._weights["states"] | self._weights["params"]
        for name in _WEIGHTS:
            if by_path(tree := getattr(self.model, name)):
                setattr(self.model, name, replace_by_path(tree, either | self._weights[name]))
        best = f"{self.monitor} was {self.best:.5g}"
        return f"Restored the weights of {self._named(self.best_epoch)}, where {best}."

    def _after_nonfinite(self, error: Exception) -> None:
        if restored := self._restore():
            error.add_note(f"EarlyStopping: {restored}")

    def _named(self, turn: int) -> str:
        by_steps = "validation" if self.params.get("do_validation") else "log"
        return f"{by_steps if self._by_steps else 'epoch'} {turn + 1}"

    def _close(self) -> None:
        self._weights = {}  # A copy of the weights would otherwise stay on the device.
