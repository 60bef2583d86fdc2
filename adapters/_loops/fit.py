"""The loop of `fit`. Read `Fit._run_epochs` and the methods after it for the order of events."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from adapters._core.errors import warn
from adapters._loops import resume_diff
from adapters._loops.collectors import Totals
from adapters._loops.data_pass import NO_LIMIT, Pass
from adapters._loops.fit_data import FitArguments, FitData
from adapters._loops.periodic import Log, Periodic, Save, Stop, Validate
from adapters._loops.resume import Resume
from adapters._loops.resume_diff import RunSetup, member_steps
from adapters._loops.run_state import Checkpoints, RunState
from adapters._loops.schedule import Schedule
from adapters._loops.signals import Interrupted
from adapters._runtime import nonfinite, weights
from adapters._runtime.engine import Engine
from adapters._saving import hyperparams
from adapters._step.optimizers import takes_total_steps, with_total_steps
from adapters._step.report import SKIPPED
from adapters.callbacks import History
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList, as_list
from adapters.callbacks._progress import Progress, StepProgress

_SCALE_SEARCH_STEPS = 30  # Under float16, so many skipped steps may only be finding a loss scale.
_EARLY_WARNING_SECONDS, _LAST_WARNING_SECONDS = 30.0, 0.5
_OWN_SECONDS_PER_BATCH = 0.002  # A shorter wait may be for our own stacking of the batches.


class Fit:
    """One call of `fit`. Making it opens and checks the data, and builds the model."""

    def __init__(
        self,
        engine: Engine,
        model: Any,
        arguments: FitArguments,
        schedule: Schedule,
        callbacks: Any,
        verbose: str | int,
    ) -> None:
        if jax.process_count() > engine.processes.count:
            raise ValueError(
                f"This run has {jax.process_count()} processes, and each would train a model of "
                "its own. Pass Model(..., sharding='data')."
            )
        self._engine, self._model, self._schedule = engine, model, schedule
        for member in engine.members:
            member.follow_trainable()
        self._stop = stop = Stop(engine, model, schedule)
        directory = schedule.checkpoint_dir
        self._checkpoints = checkpoints = (
            None if directory is None else Checkpoints(directory, engine)
        )
        saved = checkpoints.folder.peek() if checkpoints else {}
        self._data = data = FitData(engine, arguments, schedule, saved.get("columns", {}))
        _make_optimizers(engine, data, (saved.get("setup", {}).get("start") or {}).get("steps", []))

        self.history, members = History(), list(engine.member_labels)
        self._params: Logs = schedule.for_callbacks() | {
            "verbose": verbose,
            "resumed": False,
            "steps": schedule.steps_per_epoch or data.train.steps,
            "do_validation": data.validation is not None,
            **({"members": members} if members else {}),
        }
        self._callbacks = hooks = CallbackList(
            [*as_list(callbacks), self.history], model, self._params
        )
        self._progress = progress = _progress_of(model, schedule, verbose, bool(members))
        data.prepare(hooks)

        self._run = RunState(epoch=schedule.initial_epoch, fingerprint=data.train.fingerprint)
        self._validate = Validate(data, hooks, progress.for_validation(), stop)
        self._log = Log(engine, schedule.log_every, hooks, progress, self._validate)
        self._totals = Totals(engine, "train", self._log.windows)
        self._setup = RunSetup(engine, data)
        self._save = Save(checkpoints, schedule, self._setup, self._totals, hooks, model)
        self.has_begun = self._has_warned = False
        self._first_batch = 0  # Of this call, in a run that it resumes.
        self._skipped = 0  # The batches of the latest epochs that had all their steps skipped.
        self._has_all_batches = False  # Whether a resumed epoch had them all, from other data.

    def run(self) -> None:
        """Train to the last epoch or step, or until time, a callback or a signal stops it."""
        self._model.stop_training = False
        try:
            with self._stop.signals, contextlib.ExitStack() as stack:
                self._begin(stack)
                with self._callbacks.restoring_best():
                    with self._saved_at_the_end():
                        logs = self._run_epochs()
                    self._warn_of_waiting(_LAST_WARNING_SECONDS)
                    for member in self._engine.members:
                        weights.finish_fit(member)
                    self._callbacks.call("on_train_end", logs)
        except Interrupted:
            return
        nonfinite.check_weights_after_fit(self._engine.state)
        if 0 < self._skipped == self._run.batches:
            raise nonfinite.all_skipped(self._engine.state, self._skipped)

    def _run_epochs(self) -> Logs:
        run, stop, logs = self._run, self._stop, {}
        self._first_batch = run.batches
        while run.epoch < self._schedule.epochs and not stop.is_requested(run):
            if not (run.begun or stop.batches_left()):
                break
            self._begin_epoch()
            with self._open_epoch() as data_pass:
                self._train(data_pass)
            logs = self._end_epoch()
            if self._skipped > _SCALE_SEARCH_STEPS:
                raise nonfinite.all_skipped(self._engine.state, self._skipped)
            if self._has_run_dry() and not stop.is_requested(run):
                raise self._data.ran_dry()
        return logs

    def _train(self, data_pass: Pass) -> None:
        """Train until the epoch's data ends or the run stops, and do each task when it is due."""
        run, stop, save = self._run, self._stop, self._save
        reports: list[Periodic] = [self._validate, self._log]
        tasks: list[Periodic | Stop] = [stop, *reports, save]
        while data_pass.advance(min(task.batches_until_due(run) for task in tasks)):
            run.count(self._totals.done)
            if stop.is_requested(run) or stop.batches_until_due(run) == 0:
                break
            if due := [task for task in reports if task.batches_until_due(run) == 0]:
                if not data_pass.has_batch:
                    continue  # Only read on: a report at the last batch waits for the epoch's end.
                data_pass.settle()
                with save.as_before(run):
                    for task in due:
                        task.fire(run)
                if stop.is_requested(run):
                    break
            if save.batches_until_due(run) == 0:
                data_pass.settle()
                save.fire(run)
            self._warn_of_waiting(_EARLY_WARNING_SECONDS)

    def _begin_epoch(self) -> None:
        run, engine, data, hooks = self._run, self._engine, self._data, self._callbacks
        if not run.done:
            run.first_step = engine.state.number("step")
        # In an epoch that is resumed, what the hook does to the model was already done.
        with self._setup.effects_undone(hooks) if run.begun else self._save.as_before(run):
            hooks.call("on_epoch_begin", run.epoch, {})
        hooks.call("_before_steps")
        data.follow_changes()
        for member in engine.members:
            weights.follow_learning_rates(member)
        run.begun, self._totals.position = True, data.train.position()
        self._progress.start(
            run.epoch, self._schedule.steps_per_epoch or data.train.steps, run.done
        )

    def _open_epoch(self) -> Pass:
        run, length = self._run, self._schedule.steps_per_epoch
        limit = min(max(length - run.done, 0) if length else NO_LIMIT, self._stop.batches_left())
        limit, self._has_all_batches = 0 if self._has_all_batches else limit, False
        return Pass(
            self._engine,
            self._data.train,
            self._totals,
            self._callbacks,
            self._progress,
            limit=None if limit == NO_LIMIT else limit,
            first_step=run.first_step + run.done,
            resident=self._data.sources,
        )

    def _end_epoch(self) -> Logs:
        """Finish the update, validate, log, call `on_epoch_end` and save."""
        run, schedule, stop, save = self._run, self._schedule, self._stop, self._save
        logs = self._totals.logs()
        if not stop.is_late:
            self._engine.flush()
        stopped = bool(self._model.stop_training)
        is_cut = not stopped and (stop.is_late or not stop.batches_left())
        is_last = is_cut or stopped or run.epoch + 1 == schedule.epochs or self._has_run_dry()
        if is_cut:  # Saved as if nothing ended here, so that a longer run goes on unbroken.
            save.fire(run)
        with save.as_before(run):
            logs |= self._engine.learning_rates()
            if schedule.validate_every:
                is_due = self._validate.batches_until_due(run) == 0
                validates = is_due or (is_last and run.validated != run.batches)
            else:
                validates = is_cut or schedule.validates(run.epoch)
            if validates:
                self._validate.fire(run)
            self._log.fire(run, is_last)
            logs |= self._validate.logs(run)
            is_idle = SKIPPED in logs and np.all(logs[SKIPPED] == run.done)
            self._skipped = self._skipped + run.done if is_idle else 0
            self._log.end_epoch(run, logs)
        run.end_epoch()
        self._totals.reset()
        if is_cut:
            save.count_as_saved(run)
        elif self._checkpoints and schedule.steps_per_epoch is None:
            self._data.train.rewind()
            self._totals.position = self._data.train.position()
        stop.is_requested(run)  # The processes must agree on what a callback just decided.
        save.after_epoch(run)
        return logs

    def _warn_of_waiting(self, least: float) -> None:
        """Once the data has cost `least` seconds and most of the time, say so once."""
        timing, train = self._totals.overall, self._data.train
        if timing.waited < least or self._has_warned or not train.prefetched:
            return
        batches = self._run.batches - self._first_batch
        if timing.waited > max(timing.seconds / 2, batches * _OWN_SECONDS_PER_BATCH):
            self._has_warned = True
            warn(
                f"This run waits for its data {timing.waited / timing.seconds:.0%} of the time. "
                "Give the loader more workers, move its work into preprocess=, or prepare the data "
                'once. To follow that share, pass metrics=["input_wait"].'
            )

    def _has_run_dry(self) -> bool:
        """After an epoch: whether it took all of an iterator, and more steps are to come."""
        reads_all = self._data.train.one_shot and self._schedule.steps_per_epoch is None
        return reads_all and 0 < self._stop.batches_left() < NO_LIMIT

    @contextlib.contextmanager
    def _saved_at_the_end(self) -> Iterator[None]:
        """However this block ends, save the run from where it last was consistent."""
        run, save, interrupted = self._run, self._save, False
        try:
            yield
        except Interrupted:
            interrupted = True
        except BaseException as error:
            # Saving takes all processes, and only an error of the data reaches them all.
            met_by_all = self._engine.processes.count == 1 or Pass.is_of_data(error)
            if met_by_all and not self._stop.signals.insisted:
                save.after_error(run, error)
            raise
        if save.is_behind(run):
            save.fire(run)
        self._data.note_passes()
        if interrupted:
            raise Interrupted

    def _begin(self, stack: contextlib.ExitStack) -> None:
        """Resume from the newest checkpoint, if there is one, and call `on_train_begin`."""
        stack.callback(self._progress.close)
        stack.callback(self._callbacks.close)
        checkpoints = self._checkpoints
        folder = checkpoints and stack.enter_context(checkpoints.folder.held(self._progress.note))
        if checkpoints and folder and (saved := folder.latest()):
            with resume_diff.as_saved(self._engine, folder.directory) as has_changed:
                if has_changed:
                    self._data.prepare_training()
                self._setup.describe()
                self._resume(
                    Resume(self._engine, checkpoints, saved, self._setup, self._data), stack
                )
            self._save.options = self._setup.options()
        else:
            if checkpoints:
                self._setup.describe()
            self._schedule.require_steps_left(min(step for _, step in member_steps(self._engine)))
            stack.enter_context(hyperparams.during_fit(self._engine))
            self._begin_training()
        self.has_begun = True
        if checkpoints:
            stack.callback(self._mark_as_left, checkpoints)

    def _resume(self, resume: Resume, stack: contextlib.ExitStack) -> None:
        self._run = run = resume.run
        resume.seek(self._stop.signals, self._progress)
        self._stop.is_requested(run)
        self._save.count_as_saved(run)
        stack.enter_context(hyperparams.during_fit(self._engine))
        with resume.restoring():
            self._model.stop_training, self._params["resumed"] = resume.was_stopped, True
            self._callbacks.call("set_params", self._params)
            self._begin_training()
        self._has_all_batches = resume.restore_totals(self._totals)
        self._progress.note(resume.notice())

    def _begin_training(self) -> None:
        self._model.history = self.history
        self._callbacks.call("on_train_begin", {})
        self._callbacks.set_state(self._run.callbacks)

    def _mark_as_left(self, checkpoints: Checkpoints) -> None:
        options = self._save.options or self._setup.options()
        with contextlib.suppress(RuntimeError):  # A step that failed may have taken the state.
            resume_diff.mark_as_left(self._engine, checkpoints.folder.directory, options)


def _make_optimizers(engine: Engine, data: FitData, first_steps: list[int]) -> None:
    """Call each function of `total_steps`. A resumed run counts from its members' `first_steps`."""
    for number, member in enumerate(engine.members):
        if not takes_total_steps(make := member.config.optimizer):
            continue
        data.train.sample  # noqa: B018 - only that shows whether a stream's items are batches
        each = engine.processes.gather(data.train.steps)
        batches = None if None in each else max(filter(None, each), default=None)
        first, *_ = *first_steps[number:], member.state.number("step") if member.built else 0
        total = data.schedule.total_steps(batches, member.step_config.accumulate_steps, first)
        member.configure(optimizer=make, fit_optimizer=with_total_steps(make, max(total, 1)))
        member.left_hyperparams = {}


def _progress_of(model: Any, schedule: Schedule, verbose: str | int, by_member: bool) -> Progress:
    if schedule.max_steps is None:
        return Progress(verbose, "train", schedule.epochs, by_member)
    has_logs = bool(schedule.log_every)
    return StepProgress(verbose, schedule.max_steps, lambda: model.step, has_logs, by_member)
