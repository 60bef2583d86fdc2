"""The loop of `fit`: open the data, then advance, fire what is due, and repeat."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from adapters._core.errors import NonFiniteError, warn
from adapters._core.peers import is_first_process
from adapters._data import opening
from adapters._data.convert import Layout
from adapters._data.source import Position, Source
from adapters._loops.checkpointing import Bookmark, Checkpoints
from adapters._loops.collectors import Totals
from adapters._loops.one_pass import NO_LIMIT, Pass
from adapters._loops.schedule import Schedule
from adapters._loops.signals import Interrupts
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TestProgram, TrainProgram
from adapters._step.report import SKIPPED
from adapters.callbacks import History
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList, as_list
from adapters.callbacks._progress import Progress

_SCALE_SEARCH_STEPS = 30


class FitData(NamedTuple):
    """The arguments of `fit` that say what to train and validate on."""

    x: Any
    y: Any
    sample_weight: Any
    class_weight: Mapping[int, float] | None
    batch_size: int | None
    shuffle: bool
    drop_remainder: bool
    validation_data: Any
    validation_split: float
    validation_batch_size: int | None

    def open(self, engine: Engine, layout: Layout, saves: bool) -> tuple[Source, Source | None]:
        """The sources for training and for validation. `saves` says that positions are kept."""
        data, held_out = opening.read(self.x, self.y, self.sample_weight, layout), None
        if self.validation_data is not None:
            held_out = opening.read_validation(self.validation_data, layout)
        elif self.validation_split:
            data, held_out = opening.split(data, self.validation_split)
        train = engine.open(
            data,
            layout,
            batch_size=self.batch_size,
            drop_remainder=self.drop_remainder,
            class_weight=self.class_weight,
            # The seed as the state holds it, so that a loaded model shuffles like the saved one.
            shuffle_seed=(lambda: engine.state.number("rng")) if self.shuffle else None,
            repeats=True,
            tracks_state=saves,
        )
        if held_out is None:
            return train, None
        size = self.batch_size if self.validation_batch_size is None else self.validation_batch_size
        # An iterator cannot start again, so with `repeats` it is an error for it to run out.
        repeats = isinstance(held_out, Iterator)
        return train, engine.open(held_out, layout, batch_size=size, repeats=repeats)


class Fit:
    """One call of `fit`. Making it opens and checks the data, and builds the model."""

    def __init__(
        self,
        engine: Engine,
        model: Any,
        data: FitData,
        schedule: Schedule,
        callbacks: Any,
        verbose: str | int,
    ) -> None:
        if jax.process_count() > engine.peers.count:
            raise ValueError(
                f"This run has {jax.process_count()} processes, and each would train a model of "
                "its own. Pass Model(..., sharding='data')."
            )
        self._engine, self._model, self._schedule = engine, model, schedule
        layout, directory = engine.layout(), schedule.checkpoint_dir
        self._checkpoints = None if directory is None else Checkpoints(directory, engine)
        layout.columns |= self._checkpoints.columns() if self._checkpoints else {}
        self._train, self._validation = data.open(engine, layout, saves=directory is not None)
        schedule.check(self._train, self._validation)

        self.history = History()
        self._params: Logs = {"epochs": schedule.epochs, "verbose": verbose}
        self._params |= {"steps": schedule.steps_per_epoch or self._train.steps, "resumed": False}
        self._params |= {"do_validation": self._validation is not None}
        self._callbacks = CallbackList([*as_list(callbacks), self.history], model, self._params)
        self._progress = Progress(verbose, "train", schedule.epochs)
        self._signals, self._interrupted = Interrupts(lambda: engine.state.donating), False
        self._at, self._totals = Bookmark(schedule.initial_epoch), Totals(engine, "train")
        self._program = engine.prepare(TrainProgram, self._train, layout)
        if self._validation is not None:
            engine.prepare(TestProgram, self._validation, layout)

    def run(self) -> None:
        """Train to the last epoch, or until a callback or a signal stops it."""
        self._model.stop_training = False
        with self._signals, contextlib.ExitStack() as stack:
            stack.callback(self._progress.close)
            stack.callback(self._callbacks.close)
            if self._checkpoints is not None:
                stack.enter_context(self._checkpoints.folder)
                self._resume(self._checkpoints)
            self._callbacks.call("on_train_begin", {})
            self._callbacks.set_state(self._at.callbacks)
            logs: Logs = {}
            while self._at.epoch < self._schedule.epochs and not self._should_stop():
                logs = self._run_epoch() or logs
            if self._interrupted:
                return
            self._callbacks.call("on_train_end", logs)
        if not self._engine.state.params_are_finite():
            step = self._engine.state.number("step") - 1
            raise NonFiniteError(
                f"The weights are not finite after step {step}, though its loss was: a "
                "gradient was not (a square root or norm at 0?). Mend that, or pass "
                "on_nonfinite='skip', which checks the gradients too.",
                step,
            )

    def _run_epoch(self) -> Logs | None:
        """Train, validate and report. If a signal cuts that short, save and return None."""
        self._begin_epoch()
        position = self._train_through()
        logs = self._totals.logs()
        if not self._interrupted:
            self._engine.flush()
            logs |= self._engine.learning_rates() | self._validate()
        if self._interrupted:
            self._save(position)
            return None
        self._end_epoch(logs, position)
        return logs

    def _begin_epoch(self) -> None:
        at, state, done = self._at, self._engine.state, self._totals.done
        if not done:
            at.first_step = state.number("step")
        # In an epoch that is resumed, what the hook does to the model was already done.
        saved, paths = state.lend() if at.begun else None, state.paths
        self._callbacks.call("on_epoch_begin", at.epoch, {})
        if saved is not None and paths == state.paths:
            self._engine.adopt(saved)
        at.begun = True
        self._progress.start(at.epoch, self._schedule.steps_per_epoch or self._train.steps, done)

    def _train_through(self) -> Position:
        """Train to the end of the epoch or until a stop, and say where the data then stands."""
        at, totals, limit = self._at, self._totals, self._schedule.steps_per_epoch
        training = Pass(
            *(self._engine, self._train, totals, self._callbacks, self._progress),
            limit=limit and max(limit - totals.done, 0),
            first_step=at.first_step + totals.done,
        )
        triggers = self._schedule.triggers(save=lambda: self._save(training.position()))
        earlier = at.batches - totals.done
        with training:
            while training.advance(min([NO_LIMIT, *(trigger.until(at) for trigger in triggers)])):
                moved, at.batches = at.batches < earlier + totals.done, earlier + totals.done
                if self._should_stop():
                    training.close(hurry=self._interrupted)
                    break
                for trigger in triggers if moved else ():
                    trigger.fire(at)
        return training.position()

    def _validate(self) -> Logs:
        source, limit = self._validation, self._schedule.validation_steps
        if source is None or not self._schedule.validates(self._at.epoch):
            return {}
        source.rewind()
        self._callbacks.call("on_test_begin", {})
        totals, silent = Totals(self._engine, "test"), Progress(0, "test")
        with Pass(self._engine, source, totals, self._callbacks, silent, limit=limit) as testing:
            while testing.advance():
                if self._should_stop() and self._interrupted:
                    testing.close(hurry=True)
                    return {}
        logs = totals.logs()
        self._callbacks.call("on_test_end", logs)
        return {f"val_{key}": value for key, value in logs.items()}

    def _end_epoch(self, logs: Logs, position: Position) -> None:
        at, done = self._at, self._totals.done
        # Under float16, a few skipped steps are only the loss scale finding its level.
        if logs.get(SKIPPED) == done and (done > _SCALE_SEARCH_STEPS or self._engine.recipe.skips):
            warn("Every step of an epoch was skipped as not finite, so it learned nothing.")
        self._progress.finish(done, logs)
        self._callbacks.call("on_epoch_end", at.epoch, logs)
        at.epoch, at.begun, self._totals = at.epoch + 1, False, Totals(self._engine, "train")
        if self._checkpoints is None:
            return
        if self._validation is not None and self._validation.one_shot:
            at.validation_position = self._validation.position()
        if self._schedule.steps_per_epoch is None:
            self._train.rewind()
            position = self._train.position()
        self._should_stop()  # The processes must agree on what a callback just decided.
        self._save(position)

    def _should_stop(self) -> bool:
        """Signals are acted on only here, where all processes can agree on them."""
        signal, stop = self._signals.received, bool(self._model.stop_training)
        if self._engine.peers.count > 1:
            signal, stop = map(max, *self._engine.peers.gather([signal, stop]))
            self._model.stop_training = bool(stop)
            self._signals.share(signal)
        self._interrupted |= bool(signal)
        return bool(self._interrupted or stop)

    def _save(self, position: Position) -> None:
        if self._checkpoints is None:
            return
        at = dataclasses.replace(
            self._at,
            position=position,
            fingerprint=self._train.fingerprint,
            callbacks=self._callbacks.get_state(),
            stopped_within=self._schedule.epochs if self._model.stop_training else None,
        )
        self._checkpoints.write(at, self._totals.saved())

    def _resume(self, checkpoints: Checkpoints) -> None:
        """Pick up the newest checkpoint, if there is one. The state changes last."""
        if (saved := checkpoints.folder.latest()) is None:
            return
        at, totals = checkpoints.read(saved)
        stopped = at.stopped_within is not None and self._schedule.epochs <= at.stopped_within
        finished = stopped or at.epoch >= self._schedule.epochs
        how = "" if finished else self._train.seek(at.position)
        if self._validation is not None and at.validation_position and not finished:
            self._validation.seek(at.validation_position)
        if totals.done:
            self._totals.resume(self._program, totals)
        checkpoints.restore(saved)
        if is_first_process() and at.fingerprint not in (None, self._train.fingerprint):
            warn(
                f"fit resumes from '{saved.path.parent}', which was trained on other data. If this "
                "is a new run, such as another fold, give it a checkpoint_dir of its own."
            )
        self._at, self._model.stop_training, self._params["resumed"] = at, stopped, True
        self._callbacks.call("set_params", self._params)
        where = f"at epoch {at.epoch + 1}, batch {totals.done}"
        where = f"after epoch {at.epoch}, where the run ended" if finished else where
        self._progress.note(f"Resuming from '{saved.path}' {where}. {how}".rstrip())
