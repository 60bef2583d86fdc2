"""The base class of callbacks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from adapters._core.errors import listing, suggestion
from adapters._core.monitored import scalar

Logs = dict[str, Any]
Hook = Callable[..., Any] | None


class Callback:
    """Code that runs at set points of `fit`, `evaluate` and `predict`.

    Subclass it and write the hooks that you need. `epoch` and `batch` count from 0, the latter in
    each pass over the data. `logs` is empty unless the hook says otherwise, and later callbacks
    get the same dict. Writing a per-batch hook makes the loop return to Python after every batch,
    which slows small models.

    Attributes:
        model: The `Model` that is running. Set `self.model.stop_training = True` to end `fit`.
        params: The call's `epochs`, `steps` (None if unknown) and `verbose`. `fit` adds
            `do_validation`, and `resumed=True` when it carries on from a checkpoint. It also adds
            those of `max_steps` (then `epochs` is None), `log_every` and `validate_every` in use,
            and for an `Ensemble`, `members`: a label for each.
    """

    model: Any = None
    params: dict[str, Any]
    _idle: tuple[Callable[..., None], ...] = ()
    """Per-batch hooks of the class that have nothing to do, given this instance's arguments."""
    _period = 0
    """Every so many batches, their metrics go to `_on_period`, whatever `log_every` is."""

    def set_model(self, model: Any) -> None:
        """Keep the model as `self.model`, before any hook.

        Args:
            model: The `Model` or `Ensemble` that is being called.
        """
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        """Keep the call's settings as `self.params`, before any hook.

        Args:
            params: The settings, by name.
        """
        self.params = params

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Run when `fit` starts."""

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Run when `fit` ends without an exception, with the last epoch's metrics."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Run before an epoch, and again if it is resumed midway."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Run after an epoch and its validation. Keys that you add to `logs` reach the history."""

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        """Run at each log by step, with `model.step` and the metrics since the last log.

        Under `log_every` or `validate_every`, each validation comes here too: with the log if it
        falls on one, or else alone. Keys that you add to `logs` reach `history.steps`.
        """

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Run before a training batch; by default, call `on_batch_begin`."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Run after a training batch, with the metrics so far; by default, call `on_batch_end`."""
        self.on_batch_end(batch, logs)

    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Another name for `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Another name for `on_train_batch_end`."""

    def on_test_begin(self, logs: Logs | None = None) -> None:
        """Run when `evaluate` or a validation starts."""

    def on_test_end(self, logs: Logs | None = None) -> None:
        """Run when `evaluate` or a validation ends, with its metrics."""

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Run before a batch of `evaluate` or of a validation."""

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Run after a batch of `evaluate` or of a validation, with the metrics so far."""

    def on_predict_begin(self, logs: Logs | None = None) -> None:
        """Run when `predict` starts."""

    def on_predict_end(self, logs: Logs | None = None) -> None:
        """Run when `predict` ends."""

    def on_predict_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Run before a batch of `predict`."""

    def on_predict_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Run after a batch of `predict`, whose predictions are `logs["outputs"]`."""

    def get_state(self) -> dict[str, Any]:
        """Return a snapshot of what a resumed `fit` needs to carry on.

        It may nest dicts with string keys, lists, numbers, strings, None and arrays.
        """
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Carry on from a checkpoint. A resumed `fit` calls it after `on_train_begin`.

        Within an epoch, it does so again after `on_epoch_begin`, so that hook counts once.

        Args:
            state: What `get_state` gave.
        """

    def _before_steps(self) -> None:
        """Run after `on_epoch_begin`, once what that did in a resumed epoch has been undone."""

    def _on_period(self, step: int, logs: Logs) -> None: ...

    def _on_added(self, step: int, logs: Logs) -> None:
        """In a run that logs by step, run with what `on_epoch_end` has added to the logs."""

    def _after_nonfinite(self, error: Exception) -> None:
        """Run in place of `on_train_end` after a `NonFiniteError`, once the run is saved."""

    def _close(self) -> None:
        """Release files. Unlike `on_train_end`, this is also called after an exception."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


def is_validation_alone(logs: Logs) -> bool:
    """Whether a log has no training metrics, which would come first."""
    return str(next(iter(logs), "")).startswith("val_")


def scalars(logs: Logs | None) -> dict[str, float]:
    """The logs that are single numbers."""
    return {k: number for k, v in (logs or {}).items() if (number := scalar(v)) is not None}


def of_member(logs: Logs, number: int, count: int) -> Logs:
    """One member's own metrics, from an ensemble's. Others that a callback added stay whole."""
    own = {key: one[number] if _is_by_member(one, count) else one for key, one in logs.items()}
    return {key: one.item() if isinstance(one, np.generic) else one for key, one in own.items()}


def with_member_keys(logs: Logs | None, params: dict[str, Any]) -> Logs:
    """For a file, an ensemble's metrics with a key for each member: "loss/0" and so on."""
    count = len(params.get("members", ()))
    found: Logs = {}
    for key, value in (logs or {}).items():
        if count and _is_by_member(value, count):
            found |= {f"{key}/{n:0{len(str(count - 1))}}": own for n, own in enumerate(value)}
        else:
            found[key] = value
    return found


def _is_by_member(value: Any, count: int) -> bool:
    return (isinstance(value, list) or getattr(value, "ndim", 0) > 0) and len(value) == count


class LambdaCallback(Callback):
    """A callback whose hooks are the given functions.

    Args:
        on_epoch_begin: A function of `(epoch, logs)`.
        on_epoch_end: A function of `(epoch, logs)`.
        on_train_begin: A function of `(logs)`.
        on_train_end: A function of `(logs)`.
        on_train_batch_begin: A function of `(batch, logs)`.
        on_train_batch_end: A function of `(batch, logs)`.
        **hooks: Any other hook of `Callback`, by name.
    """

    def __init__(
        self,
        on_epoch_begin: Hook = None,
        on_epoch_end: Hook = None,
        on_train_begin: Hook = None,
        on_train_end: Hook = None,
        on_train_batch_begin: Hook = None,
        on_train_batch_end: Hook = None,
        **hooks: Hook,
    ) -> None:
        hooks |= {"on_epoch_begin": on_epoch_begin, "on_train_batch_begin": on_train_batch_begin}
        hooks |= {"on_epoch_end": on_epoch_end, "on_train_batch_end": on_train_batch_end}
        hooks |= {"on_train_begin": on_train_begin, "on_train_end": on_train_end}
        for name, function in hooks.items():
            if name not in HOOKS:
                raise TypeError(
                    f"LambdaCallback got {name!r}, which is not a hook.{suggestion(name, HOOKS)} "
                    f"The hooks are: {listing(HOOKS)}."
                )
            if callable(function):
                setattr(self, name, function)
            elif function is not None:
                raise TypeError(f"{name} must be a function, got {function!r}.")
