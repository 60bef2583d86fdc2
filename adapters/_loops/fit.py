"""The loop of `fit`: epochs, validation, callbacks, checkpoints and signals."""

import contextlib
import dataclasses
from collections.abc import Container
from typing import Any

import jax
import numpy as np

from adapters import _storage
from adapters._core.errors import NonFiniteError, check_count, warn
from adapters._data.source import Source
from adapters._loops import checkpointing as resume
from adapters._loops.one_pass import TestEpoch, TrainEpoch
from adapters._loops.signals import Interrupts
from adapters._runtime import global_batches as together
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainStep
from adapters._saves import whole_state as saving
from adapters._step import totals as tally
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress

_SCALE_SEARCH_STEPS = 30


@dataclasses.dataclass
class Schedule:
    """The arguments of `fit` that say how long to train, and when to validate and save."""

    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: int | Container[int]
    checkpoint_dir: Any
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

    def validates(self, epoch: int) -> bool:
        """Whether this epoch ends with validation."""
        if isinstance(self.validation_freq, int):
            return (epoch + 1) % self.validation_freq == 0
        return epoch + 1 in self.validation_freq

    def check(self, train: Source, validation: Source | None) -> None:
        """Raise if data that can be read once is needed more often."""
        epochs = range(self.initial_epoch, self.epochs)
        if train.one_shot and self.steps_per_epoch is None and len(epochs) > 1:
            raise _one_shot("x", len(epochs), "steps_per_epoch")
        if validation is not None and validation.one_shot and self.validation_steps is None:
            count = sum(map(self.validates, epochs))
            if count > 1:
                raise _one_shot("validation_data", count, "validation_steps")


def _one_shot(name: str, count: int, argument: str) -> ValueError:
    return ValueError(
        f"{name} is an iterator that can be read only once, but {count} epochs need it. "
        f"Pass a function that returns a new iterator, or set {argument}."
    )


class Fit:
    """One call of `fit`. Data goes one way: source, batch, step, logs, callbacks."""

    def __init__(
        self,
        engine: Engine,
        model: Any,
        schedule: Schedule,
        train: Source,
        validation: Source | None,
        callbacks: list[Any],
        verbose: Any,
    ) -> None:
        self._engine, self._model, self._schedule = engine, model, schedule
        self._train, self._validation = train, validation
        self._params = {"epochs": schedule.epochs, "verbose": verbose}
        self._params |= {"steps": schedule.steps_per_epoch or train.steps, "resumed": False}
        self._params |= {"do_validation": validation is not None}
        self._callbacks = CallbackList(callbacks, model, self._params)
        self._progress = Progress(verbose, "train", schedule.epochs)
        self._signals = Interrupts(lambda: engine.holder.donating)
        self._interrupted = False
        self._folder: _storage.CheckpointFolder | None = None
        self._at = resume.Bookmark(schedule.initial_epoch)

    def run(self, step: TrainStep) -> None:
        """Train to the last epoch, or until a callback or a signal stops it."""
        self._model.stop_training = False
        with self._signals, contextlib.ExitStack() as stack:
            stack.callback(self._progress.close)
            stack.callback(self._callbacks.close)
            epoch = None
            if self._schedule.checkpoint_dir is not None:
                self._folder = stack.enter_context(
                    _storage.CheckpointFolder(self._schedule.checkpoint_dir)
                )
                epoch = self._resume(self._folder, step)
            self._callbacks.call("on_train_begin", {})
            self._callbacks.set_state(self._at.callbacks)
            logs: dict[str, Any] = {}
            while self._at.epoch < self._schedule.epochs and not self._should_stop():
                logs, epoch = self._run_epoch(epoch or self._new_epoch()) or logs, None
            if self._interrupted:
                return
            self._callbacks.call("on_train_end", logs)
        if not self._engine.params_are_finite():
            number = self._engine.holder.number("step")
            raise NonFiniteError(
                f"The weights are not finite after step {number - 1}, though its loss was: a "
                "gradient was not (a square root or norm at 0?). Mend that, or pass "
                "on_nonfinite='skip', which checks the gradients too.",
                number - 1,
            )

    def _new_epoch(self) -> TrainEpoch:
        return TrainEpoch(self._engine, self._train, self._callbacks, self._progress)

    def _run_epoch(self, epoch: TrainEpoch) -> dict[str, Any] | None:
        """Train, validate and report. If a signal cuts that short, save and return None."""
        at, schedule = self._at, self._schedule
        if not epoch.done:
            at.first_step = self._engine.holder.number("step")
        self._begin_epoch()
        self._progress.start(at.epoch, schedule.steps_per_epoch or self._train.steps, epoch.done)
        self._train_through(epoch)
        logs = epoch.logs()
        if not self._interrupted:
            self._engine.flush()
            logs |= self._engine.learning_rates() | self._validate()
        if self._interrupted:
            self._save(epoch)
            return None

        # Under float16, a few skipped steps are only the loss scale finding its level.
        telling = epoch.done > _SCALE_SEARCH_STEPS or self._engine.trainer._skips
        if logs.get(tally.SKIPPED) == epoch.done and telling:
            warn("Every step of an epoch was skipped as not finite, so it learned nothing.")
        self._progress.finish(epoch.done, logs)
        self._callbacks.call("on_epoch_end", at.epoch, logs)
        at.epoch += 1
        if self._validation is not None and self._validation.one_shot:
            at.validation_position = self._validation.position()
        self._save(epoch, finished=True)
        return logs

    def _begin_epoch(self) -> None:
        """In an epoch that is resumed, what the hook does to the model was already done."""
        holder, begun, self._at.begun = self._engine.holder, self._at.begun, False
        saved, structure = holder.lend() if begun else None, holder.structure
        self._callbacks.call("on_epoch_begin", self._at.epoch, {})
        if saved is not None and structure == holder.structure:
            self._engine.adopt(saved)

    def _train_through(self, epoch: TrainEpoch) -> None:
        at, limit, every = self._at, self._schedule.steps_per_epoch, self._schedule.checkpoint_every
        before = at.batches - epoch.done
        if every:
            epoch.room = every - at.batches % every
        calls = epoch.calls(limit and max(limit - epoch.done, 0), at.first_step + epoch.done)
        with contextlib.closing(calls):
            for _ in calls:
                moved, at.batches = at.batches != before + epoch.done, before + epoch.done
                if self._should_stop():
                    epoch.hurried = self._interrupted
                    break
                if every and moved:
                    epoch.room = every - at.batches % every
                    if epoch.room == every:
                        self._save(epoch)

    def _validate(self) -> dict[str, Any]:
        source = self._validation
        if source is None or not self._schedule.validates(self._at.epoch):
            return {}
        source.rewind()
        epoch = TestEpoch(self._engine, source, self._callbacks, Progress(0, "test"))
        self._callbacks.call("on_test_begin", {})
        with contextlib.closing(epoch.calls(self._schedule.validation_steps)) as calls:
            for _ in calls:
                if self._should_stop() and self._interrupted:
                    epoch.hurried = True
                    return {}
        logs = epoch.logs()
        self._callbacks.call("on_test_end", logs)
        return {f"val_{key}": value for key, value in logs.items()}

    def _should_stop(self) -> bool:
        """Signals are acted on only here, where all processes can agree on them."""
        signal, stop = self._signals.received, bool(self._model.stop_training)
        if self._engine.several_processes:
            signal, stop = together.gather(signal, stop).max(axis=0).tolist()
            self._model.stop_training = bool(stop)
            self._signals.received = self._signals.received or signal
        self._interrupted |= bool(signal)
        return bool(self._interrupted or stop)

    def _save(self, epoch: TrainEpoch, finished: bool = False) -> None:
        """Write a checkpoint: midway through `epoch`, or after it."""
        if self._folder is None:
            return
        at = dataclasses.replace(self._at, callbacks=self._callbacks.get_state())
        epoch.settle()
        at.position, at.begun = epoch.position(), not finished
        if finished:
            self._should_stop()  # The processes must agree on what a callback just decided.
            if self._schedule.steps_per_epoch is None:
                self._train.rewind()
                at.position = self._train.position()
        elif epoch.done:
            at.done, at.keys = epoch.done, epoch.keys()
            at.totals = [np.array(leaf) for leaf in jax.tree.leaves(epoch.totals)]
        at.fingerprint = self._train.fingerprint
        at.stopped_within = self._schedule.epochs if self._model.stop_training else None
        resume.write(self._folder, self._engine, at)

    def _resume(self, folder: _storage.CheckpointFolder, step: TrainStep) -> TrainEpoch | None:
        """Pick up the newest checkpoint, and return the epoch that it left unfinished, if any."""
        saved = folder.latest()
        if saved is None:
            return None
        at = resume.read(folder, self._engine, saved)
        stopped = at.stopped_within is not None and self._schedule.epochs <= at.stopped_within
        finished = stopped or at.epoch >= self._schedule.epochs
        how = "" if finished else self._train.seek(at.position)
        if self._validation is not None and at.validation_position and not finished:
            self._validation.seek(at.validation_position)
        epoch = self._new_epoch()
        if at.done:
            epoch.resume(step, at.done, at.keys, at.totals)
        try:
            saving.restore(self._engine, saved)
        except ValueError as error:
            raise resume.refusal(folder, str(error)) from None
        if jax.process_index() == 0 and at.fingerprint not in (None, self._train.fingerprint):
            warn(
                f"fit resumes from '{folder.directory}', which was trained on other data. "
                "If this is a new run, such as another fold, give it a checkpoint_dir of its own."
            )
        self._at = dataclasses.replace(at, done=0, keys=[], totals=[])
        self._model.stop_training = stopped
        self._params["resumed"] = True
        self._callbacks.call("set_params", self._params)
        where = f"at epoch {at.epoch + 1}, batch {at.done}"
        where = f"after epoch {at.epoch}, where the run ended" if finished else where
        self._progress.note(f"Resuming from '{saved.path}' {where}. {how}".rstrip())
        return epoch if at.done else None
