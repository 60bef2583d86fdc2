"""The loop of `fit`: open the data, then advance, report and save what is due, and repeat."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from adapters._core.errors import NonFiniteError
from adapters._data.source import Position
from adapters._data.streams import StreamSource
from adapters._loops import keras_objects, resume_diff
from adapters._loops.collectors import SavedTotals, Totals
from adapters._loops.data_pass import NO_LIMIT, Pass
from adapters._loops.fit_data import FitData
from adapters._loops.head_start import HeadStart
from adapters._loops.limits import Limits
from adapters._loops.reporting import Reporting
from adapters._loops.resume import Checkpoints, PendingCheckpoint, RunState, replay
from adapters._loops.saving import Saving
from adapters._loops.schedule import Schedule
from adapters._loops.signals import Interrupts
from adapters._runtime import data_checks
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainProgram
from adapters._saving import hyperparams
from adapters._step.report import SKIPPED
from adapters.callbacks import History
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList, as_list
from adapters.callbacks._progress import Progress, StepProgress

_SCALE_SEARCH_STEPS = 30  # Under float16, so many skipped steps may only be finding a loss scale.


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
        for member in engine.members:
            keras_objects.follow_trainable(member)
        self._limits = Limits(engine, schedule.max_steps, schedule.max_time)
        layout, directory = engine.layout(data.batch_size), schedule.checkpoint_dir
        self._checkpoints = None if directory is None else Checkpoints(directory, engine)
        layout.columns |= self._checkpoints.columns() if self._checkpoints else {}
        # A run that may be resumed must not depend on what this model did before it.
        self._first_pass = schedule.initial_epoch or (engine.passes if directory is None else 0)
        self._train, self._validation = data.open(engine, layout, schedule, self._first_pass)
        schedule.check(self._train, self._validation)

        self.history = History()
        self._params: Logs = schedule.for_callbacks() | {"verbose": verbose, "resumed": False}
        self._params |= {"steps": schedule.steps_per_epoch or self._train.steps}
        self._params |= {"do_validation": self._validation is not None}
        self._params |= {"members": engine.roster.labels} if engine.roster else {}
        self._callbacks = CallbackList([*as_list(callbacks), self.history], model, self._params)
        self._progress = Progress(verbose, "train", schedule.epochs, bool(engine.roster))
        if schedule.max_steps is not None:
            self._progress = StepProgress(
                verbose,
                schedule.max_steps,
                step=lambda: model.step,
                has_logs=bool(schedule.log_every),
                by_member=bool(engine.roster),
            )
        self._signals = Interrupts(lambda: engine.state.donating)
        self._interrupted = self._late = False
        self._reporting = Reporting(
            engine,
            schedule,
            self._validation,
            self._callbacks,
            self._progress,
            interrupted=lambda: self._should_stop() and self._interrupted,
        )
        self._at, self._head_start = RunState(schedule.initial_epoch), HeadStart()
        self._totals = self._new_totals()
        self._program = engine.prepare(TrainProgram, self._train, layout)
        if self._validation is not None:
            self._validation.prepare(layout, self._program.tally.keys)
            pauses = schedule.validate_every or schedule.steps_per_epoch
            if pauses and isinstance(self._train, StreamSource):
                self._train.require_own_workers(self._validation.sets.values())
        schedule.check_monitors(self._callbacks, bool(self._validation), self._program.tally.keys)
        self._watch = None
        if any(engine.peers.gather(self._callbacks.may_change_data())):
            self._watch = data.watch(engine, layout, schedule, self._train, self._validation)
        held_out = self._validation.sets.values() if self._validation else ()
        engine.keep_on_device(self._train, *held_out)
        if directory is not None:
            arguments = data.reading() | {"steps_per_epoch": schedule.steps_per_epoch}
            sources = self._train, self._validation
            self._at.setup = resume_diff.describe(engine, self._program, arguments, *sources)
        self._saving = Saving(self._checkpoints, schedule, self._draft, self._may_rescue)
        self._has_hooks = len(self._callbacks.callbacks) > 1
        self._pass: Pass | None = None
        self._skipped = 0  # The batches of the latest epochs that had all their steps skipped.
        self._ends_at_once = False  # Whether the epoch has all its batches, from other data.

    def run(self) -> None:
        """Train to the last epoch or step, or until time, a callback or a signal stops it."""
        self._model.stop_training = False
        with self._signals, contextlib.ExitStack() as stack:
            # These refer back to this object, which would keep a deleted model's arrays alive.
            for name in ("_reporting", "_saving"):
                stack.callback(delattr, self, name)
            for part in (self._progress, self._reporting, self._callbacks, self._head_start):
                stack.callback(part.close)
            if self._checkpoints is not None:
                stack.enter_context(self._checkpoints.folder)
                if not self._resume(self._checkpoints):
                    return
            if not self._params["resumed"]:
                self._limits.require_steps_left()
            if self._checkpoints is not None:
                stack.enter_context(self._checkpoints.marking_the_model())
            stack.enter_context(hyperparams.during_fit(self._engine))
            self._model.history = self.history
            self._callbacks.call("on_train_begin", {})
            self._callbacks.set_state(self._at.callbacks)
            stack.enter_context(self._callbacks.restoring_best())
            logs = self._run_epochs()
            if self._interrupted:
                return
            for member in self._engine.members:
                keras_objects.finish(member)
            self._callbacks.call("on_train_end", logs)
        data_checks.check_weights_after_fit(self._engine.state)
        if 0 < self._skipped == self._at.batches:
            raise data_checks.all_skipped(self._engine.state, self._skipped)

    def _run_epochs(self) -> Logs:
        logs: Logs = {}
        while self._at.epoch < self._schedule.epochs and not self._should_stop():
            if not (self._at.begun or self._limits.batches_left()):
                break
            logs = self._run_epoch() or logs
            if self._skipped > _SCALE_SEARCH_STEPS:
                raise data_checks.all_skipped(self._engine.state, self._skipped)
            if self._has_run_dry() and not self._should_stop():
                self._saving.write_pending()
                raise self._limits.ran_dry(self._train.position()["offset"])
        self._saving.write_pending()
        if "passes" in (position := self._train.position()):
            self._engine.passes = self._first_pass + position["passes"] + bool(position["offset"])
        return logs

    def _run_epoch(self) -> Logs | None:
        """Train, validate and report. If a signal cuts that short, save and return None."""
        with self._saving.before_epoch():
            self._begin_epoch()
        at, schedule, saving = self._at, self._schedule, self._saving
        position = self._train_through()
        logs = self._totals.logs()
        if self._interrupted:
            saving.write(saving.draft(position))
            return None
        if not self._late:
            self._engine.flush()
        stopped = bool(self._model.stop_training)
        # Whether max_time or max_steps ends the run here.
        cut = not stopped and (self._late or not self._limits.batches_left())
        last = cut or stopped or at.epoch + 1 == schedule.epochs or self._has_run_dry()
        validate = schedule.validates(at.epoch) or (cut and not schedule.validate_every)
        with saving.snapshot(position, at_once=cut or self._has_hooks) as trained:
            if cut:  # Saved as if nothing ended here, so that a longer run goes on unbroken.
                saving.write(trained())
            logs |= self._engine.learning_rates()
            logs |= self._reporting.report(at, validate=validate, last=last)
            if self._interrupted:
                saving.write(trained())
                return None
            self._end_epoch(logs)
        if self._checkpoints is not None and not cut:
            if schedule.steps_per_epoch is None:
                self._train.rewind()
                position = self._train.position()
            self._should_stop()  # The processes must agree on what a callback just decided.
            saving.after_epoch(at, position)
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
        if self._watch is not None:
            self._train = self._watch.current()
        for member in self._engine.members:
            keras_objects.follow_learning_rates(member)
        at.begun = True
        self._progress.start(at.epoch, self._schedule.steps_per_epoch or self._train.steps, done)

    def _train_through(self) -> Position:
        """Train to the end of the epoch or until a stop, and say where the data then stands."""
        at, totals, length = self._at, self._totals, self._schedule.steps_per_epoch
        limit = max(length - totals.done, 0) if length else NO_LIMIT
        limit = min(0 if self._ends_at_once else limit, left := self._limits.batches_left())
        self._ends_at_once = False
        goes_on = at.epoch + 1 < self._schedule.epochs and left >= 2 * (self._train.steps or 0)
        self._pass = training = Pass(
            self._engine,
            self._train,
            totals,
            self._callbacks,
            self._progress,
            limit=None if limit == NO_LIMIT else limit,
            first_step=at.first_step + totals.done,
            head_start=self._head_start if goes_on and not self._reporting.windows else None,
        )
        with training:
            while self._train_to_next_report(training):
                with self._saving.snapshot(training.position(), at_once=self._has_hooks):
                    self._reporting.report(at)
                if self._should_stop():
                    break
                self._saving.after_batch(at, training.position)
            training.close(hurry=self._interrupted)
        return training.position()

    def _train_to_next_report(self, training: Pass) -> bool:
        """Train until a log or a validation is due, and return True.

        Return False at a stop or at the epoch's end, where `_run_epoch` reports what is due.
        """
        at, totals, reporting, saving = self._at, self._totals, self._reporting, self._saving
        earlier = at.batches - totals.done

        def draft_after_error() -> PendingCheckpoint | None:
            with contextlib.suppress(NonFiniteError):  # A call in flight may have failed too.
                totals.settle()
            at.batches = earlier + totals.done
            reporting.deliver_deferred(at)
            sound = totals.resumable and self._engine.state.params_are_finite()
            return saving.draft(totals.failed_at or training.position()) if sound else None

        with saving.on_error(draft_after_error):
            must_report = False
            while most := self._limits.until(at):
                is_due = reporting.is_due(at)
                if is_due and training.has_batch:
                    if must_report := saving.is_due(at) or not reporting.defer(at):
                        break
                    is_due = False
                # Before a report, only read ahead: the epoch may be over.
                most = 0 if is_due else min(most, saving.until(at), reporting.until(at))
                if not training.advance(most):
                    break
                moved, at.batches = at.batches < earlier + totals.done, earlier + totals.done
                reporting.deliver_deferred(at)
                if self._should_stop():
                    break
                if moved and not reporting.is_due(at):
                    saving.after_batch(at, training.position)
            totals.settle()
        return must_report

    def _end_epoch(self, logs: Logs) -> None:
        at, done = self._at, self._totals.done
        is_idle = SKIPPED in logs and np.all(logs[SKIPPED] == done)
        self._skipped = self._skipped + done if is_idle else 0
        self._progress.finish(done, logs)
        self._callbacks.call("on_epoch_end", at.epoch, logs)
        at.epoch, at.begun = at.epoch + 1, False
        self._totals = self._new_totals()

    def _new_totals(self) -> Totals:
        return Totals(self._engine, "train", self._reporting.windows, self._head_start)

    def _has_run_dry(self) -> bool:
        """After an epoch: whether it took all of an iterator, and more steps are to come."""
        reads_all = self._train.one_shot and self._schedule.steps_per_epoch is None
        return reads_all and 0 < self._limits.batches_left() < NO_LIMIT

    def _should_stop(self) -> bool:
        """Signals and the clock are acted on only here, where all processes can agree on them."""
        signal, stop = self._signals.received, bool(self._model.stop_training)
        late = self._limits.is_late(self._at)
        if self._engine.peers.count > 1:
            signal, stop, late = map(max, *self._engine.peers.gather([signal, stop, late]))
            self._model.stop_training = bool(stop)
            self._signals.share(signal)
        self._interrupted, self._late = self._interrupted or bool(signal), bool(late)
        return bool(self._interrupted or stop or late)

    def _draft(self, checkpoints: Checkpoints, position: Position) -> PendingCheckpoint:
        at = dataclasses.replace(
            self._at,
            position=position,
            fingerprint=self._train.fingerprint,
            callbacks=self._callbacks.get_state(live=True),
            windows=[window.saved() for window in self._reporting.windows],
            stopped_within=self._schedule.length if self._model.stop_training else None,
        )
        return checkpoints.draft(at, self._totals.saved())

    def _may_rescue(self) -> bool:
        """Whether to save after an error. Saving takes all processes, so all must have met it."""
        data_failed = any(one and one.data_failed for one in (self._pass, self._validation))
        return (self._engine.peers.count == 1 or data_failed) and not self._signals.insisted

    def _resume(self, checkpoints: Checkpoints) -> bool:
        """Restore the newest checkpoint, if any. Return False if a signal comes first."""
        if (saved := checkpoints.folder.latest()) is None:
            return True
        at, totals = checkpoints.read(saved)
        ours = dataclasses.replace(self._at, fingerprint=self._train.fingerprint)
        ours.position, ours.processes = self._train.position(), self._engine.peers.count
        new_setup, changed = checkpoints.compare(saved, at, ours)
        stopped = at.stopped_within is not None and self._schedule.length <= at.stopped_within
        finished = stopped or at.epoch >= self._schedule.epochs
        if not finished:
            totals = self._seek(checkpoints, at, ours, totals, saved.version)
        if self._should_stop() and self._interrupted:
            return False
        if totals.done and not finished:
            self._totals.resume(self._program, totals, is_version_1=saved.version == 1)
        for window in self._reporting.windows:
            window.resume(at.windows, at.batches, self._program.tally, self._engine.placement)
        checkpoints.restore(saved, changed)
        at.setup = new_setup
        self._at, self._model.stop_training, self._params["resumed"] = at, stopped, True
        self._callbacks.call("set_params", self._params)
        where = f"at epoch {at.epoch + 1}, batch {totals.done}. {self._train.how_it_resumed()}"
        where = f"after epoch {at.epoch}, where the run ended." if finished else where
        self._progress.note(f"Resuming from '{saved.path}' {where}".rstrip())
        return True

    def _seek(
        self,
        checkpoints: Checkpoints,
        at: RunState,
        ours: RunState,
        totals: SavedTotals,
        version: int,
    ) -> SavedTotals:
        """Bring the data to where the run stood, and return the totals to go on with."""
        train, peers, per_epoch = self._train, self._engine.peers, self._schedule.steps_per_epoch
        offset, anew = at.position["offset"], SavedTotals(0, [], [])
        is_whole = all(peers.gather(offset in (0, at.batches_in_pass())))
        if any(peers.gather(not at.has_place_in(ours, train.one_shot))):
            if not is_whole:
                whose = "other data" if at.processes == peers.count else f"{at.processes} processes"
                checkpoints.refuse_changes([f"it stands midway through an epoch of {whose}"])
            # An epoch that had all its batches ends, and any other starts again.
            if per_epoch is None and not (totals.done and is_whole and not train.one_shot):
                return anew
            self._ends_at_once = per_epoch is None
        else:
            sources, note = (train, self._validation), self._progress.note
            replay(at, self._schedule, *sources, lambda: bool(self._signals.received), note)
            if any(
                peers.gather(train.position()["offset"] < offset and not self._signals.received)
            ):
                checkpoints.refuse_changes([f"it stands at batch {offset}, past this data's end"])
        fits = version == 1 or self._program.tally.fits(totals.keys, totals.sums)
        if totals.done and not fits and (totals.done >= per_epoch if per_epoch else is_whole):
            # No batch is left to measure the new metrics on, so this epoch has nothing to report.
            at.epoch, at.begun, self._ends_at_once = at.epoch + 1, False, False
            if per_epoch is None:
                train.rewind()
            return anew
        return totals
