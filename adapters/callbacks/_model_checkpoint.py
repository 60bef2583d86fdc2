"""Saving the model as it trains."""

import os
import string
from contextlib import nullcontext
from typing import Any

from adapters._core.errors import NonFiniteError, check_count, not_among
from adapters.callbacks._base import Logs
from adapters.callbacks._monitor import Monitoring, check_value
from adapters.callbacks._progress import say


class ModelCheckpoint(Monitoring):
    """Save the model at each epoch, or only when it is at its best.

    To resume an interrupted run, use `fit(checkpoint_dir=...)`, which also keeps the position
    in the data, the history and the callbacks' state.

    Args:
        filepath: Where to save. It may hold fields for the epoch's number (from 1), the `step`
            and any log key: `"{epoch:03d}-{val_loss:.2f}.safetensors"`; also `batch` if
            `save_freq` is a number. Missing folders are made.
        monitor: The key of the logs that `save_best_only` follows.
        verbose: 1 to announce each save.
        save_best_only: Whether to save only when `monitor` is at its best so far. The best value
            carries over to a later `fit` with the same callback, and comes from the file if the
            model was loaded from that or saved to it at its best.
        save_weights_only: Whether to leave out the optimizer's state.
        mode: "min", "max", or "auto" to ask the loss or metric which way is better.
        save_freq: "epoch", which in a run by steps means each validation, or a number of batches.
        initial_value_threshold: A value that the first save under `save_best_only` must beat,
            whatever the file holds.
    """

    _saved = ("best", "_batches")

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        initial_value_threshold: float | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.filepath = os.fspath(filepath)
        try:
            list(string.Formatter().parse(self.filepath))
        except ValueError as error:
            raise self._bad_template(error) from None
        self.verbose, self.save_freq = verbose, save_freq
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        if save_freq != "epoch":
            check_count('save_freq, unless it is "epoch",', save_freq)
            if save_best_only and monitor.startswith("val_"):
                raise ValueError(
                    f"save_freq={save_freq} saves between batches, where {monitor!r} is not "
                    "known. Leave save_freq out, and pass fit(..., validate_every=...) to "
                    'validate by batches. Or monitor a training metric such as "loss".'
                )
        if initial_value_threshold is not None:
            self.best = check_value("initial_value_threshold", initial_value_threshold)
        self._epoch = self._batches = 0

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self.filepath = os.fspath(self.filepath)
        self._idle = (ModelCheckpoint.on_train_batch_end,) if self.save_freq == "epoch" else ()
        self._monitored = self._monitored if self.save_best_only else None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.model._require_writable(self.filepath)  # noqa: SLF001
        if self.save_best_only and self.best is None:
            files, resumed = self.model._best_files, bool(self.params.get("resumed"))  # noqa: SLF001
            self.best = files.to_beat(self.filepath, self.monitor, resumed)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if isinstance(self.save_freq, str):
            return
        self._batches += 1
        if self._batches >= self.save_freq:
            self._batches = 0
            self._save(logs or {}, epoch=self._epoch + 1, batch=batch + 1)

    def _take_turn(self, turn: int, logs: Logs, when: str) -> None:
        if self.save_freq == "epoch":
            self._save(logs, epoch=(self._epoch if self._by_steps else turn) + 1)

    def _save(self, logs: Logs, **position: int) -> None:
        best, reason = None, ""
        if self.save_best_only:
            best = self._read(logs)
            if best is None or not self._improves(best, self.best):
                return
            reason = f": {self.monitor} is at its best, {best:.5g}"
        step = {"step": self.model.step} if "{step" in self.filepath else {}
        path = self._path(step | logs | position)
        if not self.model._params_are_finite():  # noqa: SLF001
            raise NonFiniteError(
                f"The weights are not finite, so they were not saved to {path!r}. Lower the "
                "learning rate, or pass on_nonfinite='skip'.",
                self.model.step,
            )
        files = self.model._best_files  # noqa: SLF001
        with nullcontext() if best is None else files.saving(path, self.monitor, best):
            if self.save_weights_only:
                self.model._save(path, weights_only=True)  # noqa: SLF001
            else:
                self.model.save(path)
        if best is not None:
            self.best = best  # Only now, so that a failed save does not raise the bar.
        if self.verbose:
            say(f"Saved {path}{reason}.")

    def _path(self, fields: dict[str, Any]) -> str:
        try:
            return os.path.expanduser(self.filepath.format_map(fields))
        except KeyError as error:
            problem = f"filepath {self.filepath!r} asks for {error}, which is not in these logs"
            raise not_among(error.args[0], fields, "On offer", problem) from None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self._bad_template(error) from None

    def _bad_template(self, error: Exception) -> ValueError:
        return ValueError(
            f"filepath {self.filepath!r} cannot be filled in ({error}). Write fields like "
            "{epoch:03d} or {val_loss:.2f}, and double a brace that is part of the name."
        )
