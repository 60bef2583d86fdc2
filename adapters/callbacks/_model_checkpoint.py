"""Saving the model as it trains."""

import os
import string
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from adapters._core.errors import NonFiniteError, address_of, check_count, not_among
from adapters.callbacks._base import Logs
from adapters.callbacks._monitor import Monitoring, check_value
from adapters.callbacks._progress import say


class ModelCheckpoint(Monitoring):
    """Save the model at each epoch, only when it is at its best, or keep the best few.

    To resume an interrupted run, use `fit(checkpoint_dir=...)`, which also keeps the position
    in the data, the history and the callbacks' state.

    Args:
        filepath: A path or a bucket's address. It may hold the epoch's number (from 1), the `step`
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
        keep: How many files to keep: the best by `monitor`, with or without `save_best_only`. The
            others that this callback wrote are deleted. If `monitor` is "val_loss" and the saves
            have no validation, it keeps the newest.
        trainable_only: Whether to leave out the frozen weights, as in `Model.save`.

    Attributes:
        best_path: Under `save_best_only` or `keep`, the best file so far. Else None.
    """

    _saved = ("best", "_batches")
    best_path: str | None = None
    keep: int | None = None
    trainable_only = False
    _kept: Mapping[str, float | None] = {}
    """The files that `keep` may delete, with their values. The best come first."""
    _floor: float | None = None
    """The value that each of those must beat."""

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
        *,
        keep: int | None = None,
        trainable_only: bool = False,
    ) -> None:
        super().__init__(monitor, mode)
        address_of(filepath)  # Before any message can repeat a credential.
        self.filepath = os.fspath(filepath)
        try:
            fields = [field for _, field, _, _ in string.Formatter().parse(self.filepath) if field]
        except ValueError as error:
            raise self._bad_template(error) from None
        if keep is not None and check_count("keep", keep) > 1 and not fields:
            raise ValueError(
                f"keep={keep} needs a name for each file, but filepath {self.filepath!r} is always "
                "the same. Put {epoch} or {step} in it."
            )
        self.keep, self.trainable_only = keep, trainable_only
        self.verbose, self.save_freq = verbose, save_freq
        self.save_best_only, self.save_weights_only = save_best_only, save_weights_only
        if save_freq != "epoch":
            check_count('save_freq, unless it is "epoch",', save_freq)
            if monitor.startswith("val_") and (save_best_only or (keep and monitor != "val_loss")):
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
        validates = params.get("do_validation") and self.save_freq == "epoch"
        has_measure = validates or self.monitor != "val_loss" or self.best is not None
        ranks = self.save_best_only or (self.keep and has_measure)
        self._monitored = self._monitored if ranks else None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.model._require_writable(self.filepath)  # noqa: SLF001
        if self._monitored and self.best is None:
            files, resumed = self.model._best_files, bool(self.params.get("resumed"))  # noqa: SLF001
            self.best_path, self.best = files.to_beat(self.filepath, self.monitor, resumed)
        if not self._kept:
            self._floor = self.best

    def get_state(self) -> dict[str, Any]:
        kept = [[path, value] for path, value in self._kept.items()]
        own = {"best_path": self.best_path, "kept": kept, "floor": self._floor}
        return super().get_state() | own

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        if self._is_own(state) and "kept" in state:
            kept, best = dict(state["kept"]), [state["best_path"]] * bool(state["best_path"])
            paths = self.model._best_files.existing(self.filepath, [*kept, *best])  # noqa: SLF001
            self._kept = {path: value for path, value in kept.items() if path in paths}
            self.best_path, self._floor = paths[0] if paths else None, state["floor"]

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
        value = self._read(logs) if self._monitored else None
        if self._monitored and (value is None or not self._improves(value, self._to_beat())):
            return
        step = {"step": self.model.step} if "{step" in self.filepath else {}
        path = self._path(step | logs | position)
        if value is not None and not self._improves(value, self._kept.get(path)):
            return  # A better one has this name.
        if not self.model._params_are_finite():  # noqa: SLF001
            raise NonFiniteError(
                f"The weights are not finite, so they were not saved to {path!r}. Lower the "
                "learning rate, or pass on_nonfinite='skip'.",
                self.model.step,
            )
        files = self.model._best_files  # noqa: SLF001
        with nullcontext() if value is None else files.saving(path, self.monitor, value):
            if self.save_weights_only or self.trainable_only:
                self.model._save(path, self.save_weights_only, self.trainable_only)  # noqa: SLF001
            else:
                self.model.save(path)
        reason = ""  # Only now, so that a failed save neither raises the bar nor costs a file.
        if value is not None and self._improves(value, self.best):
            self.best, self.best_path = value, path
            reason = f": {self.monitor} is at its best, {value:.5g}"
        if self.keep:
            self._rank(path, value)
        if self.verbose:
            say(f"Saved {path}{reason}.")

    def _to_beat(self) -> float | None:
        if not self.keep:
            return self.best
        values = list(self._kept.values())
        return values[self.keep - 1] if len(values) >= self.keep else self._floor

    def _rank(self, path: str, value: float | None) -> None:
        """Put a new file among the kept ones, and delete those that no longer have a place."""
        ranked = [(other, own) for other, own in self._kept.items() if other != path]
        place = 0 if value is None else sum(not self._improves(value, own) for _, own in ranked)
        ranked.insert(place, (path, value))
        self._kept, self.best_path = dict(ranked[: self.keep]), ranked[0][0]
        files, (best_path, best) = self.model._best_files, ranked[0]  # noqa: SLF001
        if best is not None:  # A later fit goes on from the file that was noted last.
            files.saved(best_path, self.monitor, best)
        for other, _ in ranked[self.keep :]:
            files.remove(other)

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
