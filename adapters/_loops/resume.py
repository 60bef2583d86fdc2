"""Going on from a checkpoint: is it this run's, where did the data stand, and the state."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator

import jax.numpy as jnp

from adapters._core.devices import is_first_process
from adapters._core.errors import DamagedFileError, listing, printable, quoted, refuse, shortened
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import shapes_of
from adapters._data.source import Position
from adapters._loops import resume_diff
from adapters._loops.collectors import Totals
from adapters._loops.fit_data import FitData
from adapters._loops.resume_diff import RunSetup, Setup
from adapters._loops.run_state import Checkpoints
from adapters._loops.signals import Interrupts
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainProgram
from adapters._saving import hyperparams, model_state, version1
from adapters._saving.archive import Saved
from adapters._saving.hyperparams import Values
from adapters._sharding.placement import shapes_in_place
from adapters.callbacks._progress import Progress

_SLOW_SECONDS = 30.0
_SLOW = (
    "Reading the data again up to the checkpoint, so that it goes on in the same order. An "
    "iterator with get_state, such as Grain's, or a loader with state_dict resumes at once."
)


class Resume:
    """One checkpoint. Making this refuses that of another run; then call the methods in order.

    Attributes:
        run: Where the run stood.
        was_stopped: Whether a callback ended the run, and no longer one is asked for now.
    """

    def __init__(
        self, engine: Engine, checkpoints: Checkpoints, saved: Saved, setup: RunSetup, data: FitData
    ) -> None:
        self._engine, self._saved, self._setup, self._data = engine, saved, setup, data
        self._directory, self._schedule = checkpoints.folder.directory, data.schedule
        self._require_same_seed()
        self.run, self._processes = checkpoints.read(saved)
        self._theirs: Setup = saved.meta.get("setup") or {}
        self._require_not_ahead()
        self._is_as_left = resume_diff.is_as_left(engine, self._directory)
        self._new_hyperparams = self._compare()
        self.run.fingerprint = data.train.fingerprint

        within = self.run.stopped_within
        self.was_stopped = within is not None and self._schedule.length <= within
        self._is_finished = self.was_stopped or self.run.epoch >= self._schedule.epochs
        self._is_between_passes = self._has_all_batches = False

    def seek(self, signals: Interrupts, progress: Progress) -> None:
        """Bring the data to where the run stood, unless a signal comes first."""
        if self._is_finished:
            return
        run, train, gather = self.run, self._data.train, self._engine.processes.gather
        offset, length = run.position["offset"], _batches_in_pass(self._theirs, run.position)
        self._is_between_passes = all(gather(offset in (0, length)))
        if all(gather(self._has_same_batches())):
            slow_at = time.monotonic() + _SLOW_SECONDS
            for _ in itertools.takewhile(lambda _: not signals.received, self._replay()):
                if time.monotonic() > slow_at:
                    slow_at = math.inf
                    progress.note(_SLOW)
            if any(gather(train.position()["offset"] < offset and not signals.received)):
                self._refuse([f"it stands at batch {offset}, past this data's end"])
            return
        if not self._is_between_passes:
            whose = "other data" if self._has_same_processes else f"{self._processes} processes"
            self._refuse([f"it stands midway through an epoch of {whose}"])
        if self._schedule.steps_per_epoch is None:
            # An epoch that had all its batches ends, and any other starts again.
            self._has_all_batches = (
                bool(run.done) and self._is_between_passes and not train.one_shot
            )
            run.done *= self._has_all_batches

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Take the checkpoint's state. The callbacks are to get theirs in this block.

        If they had changed options, the optimizer's state fits only once those are back. So the
        weights come first, and the whole state after the block, which may assign such options.
        """
        if not (changes := self._theirs.get("changes")):
            self._restore(with_optimizer=True)
            yield
            return
        with contextlib.ExitStack() as stack:
            for member in self._engine.members:
                stack.enter_context(member.undone_on_error())
            if not self._engine.member_labels:
                self._restore(with_optimizer=False)
            yield
            lost = self._setup.redo(changes, self._is_as_left)
            self._data.prepare_training()
            self._require_changes(changes["traced"], lost)
        self._restore(with_optimizer=True)  # Only now, so that the old state can be freed.

    def restore_totals(self, totals: Totals) -> bool:
        """Go on with the run's sums. Say if the epoch is to end with no further batch."""
        run, train, length = self.run, self._data.train, self._schedule.steps_per_epoch
        program = self._engine.first_program(TrainProgram, train)
        for window in totals.windows:
            window.resume(run.windows, run.batches, program.accumulator, self._engine.placement)
        if self._is_finished:
            run.done = 0
        fits = self._saved.version == 1 or program.accumulator.fits(run.keys, run.totals)
        if run.done and not fits and (run.done >= length if length else self._is_between_passes):
            # No batch is left to measure the new metrics on, so this epoch has nothing to report.
            run.end_epoch()
            if length is None:
                train.rewind()
        if run.done:
            sums = version1.all_totals(self._saved, program.accumulator, run.keys, run.totals)
            totals.resume(program, run.done, *sums)
        totals.position = train.position()
        return self._has_all_batches and bool(run.done)

    def notice(self) -> str:
        run, how = self.run, self._data.train.how_it_resumed()
        where = f"at epoch {run.epoch + 1}, batch {run.done}. {how}"
        where = f"after epoch {run.epoch}, where the run ended." if self._is_finished else where
        return f"Resuming from '{self._saved.path}' {where}".rstrip()

    # Is it this run's?

    @property
    def _has_same_processes(self) -> bool:
        return self._processes == self._engine.processes.count

    def _require_same_seed(self) -> None:
        seed, ours = self._saved.meta.get("identity", {}).get("seed"), self._engine.seed
        # Versions before 3 did not follow Keras's seed.
        if seed != ours and not (self._saved.version < 3 and self._engine.link and seed == 0):
            raise self._other_model(f"its seed is {quoted(seed)}, and this one's is {ours}.")

    def _require_not_ahead(self) -> None:
        steps = self._setup.at_start["start"]["steps"]
        reached = resume_diff.steps_in(self._numbers(resume_diff.counters(self._engine)))
        if any(own > theirs for own, theirs in zip(steps, reached, strict=False)):
            raise ValueError(
                f"This model is at step {max(steps)}, and would go back to step {max(reached)} of "
                f"the run in '{self._directory}', so nothing was changed. To train it on, "
                "pass a new checkpoint_dir. To resume that run, make a new Model."
            )

    def _compare(self) -> Values:
        """Refuse another run, and return the hyperparameters that the user has changed."""
        old, new = self._theirs, self._setup.at_start
        changes = old.get("changes")
        found = [] if changes else self._other_losses()
        if not old and self.run.fingerprint not in (None, self._data.train.fingerprint):
            found += ["it was trained on other data"]
        if old and self._has_same_processes:  # Or else each has another share of the data.
            found += resume_diff.differences_of_data(old, new)
        other_settings = list(resume_diff.differences(old, new)) if old else []
        if changes and not list(resume_diff.differences(old | changes["traced"], new)):
            # This model has the callbacks' changes already. A later one may come without them.
            new |= {name: old[name] for name in old.keys() & changes["traced"].keys() - {"logs"}}
        else:
            found += other_settings

        # A model may resume a run if it is as the run left it, or as the run found it.
        began, first = old.get("start"), old.get("injected") or {}
        engine, own = self._engine, hyperparams.chosen(self._engine)
        before = hyperparams.as_text(self._numbers(own))
        goes_on = self._is_as_left or (new["start"] != began and self._has_params())
        if self._is_as_left:
            changed = hyperparams.assigned(engine)
        elif goes_on:
            changed = hyperparams.unlike(hyperparams.present(engine), before)
        else:  # Older versions hold the values that callbacks had left a trained model with.
            before = {} if self._saved.version < 3 and any(new["start"]["steps"]) else first
            changed = hyperparams.unlike(own, before)
        for path, now in hyperparams.as_text(changed).items():
            name = path.replace("hyperparams/", "")
            found += [f"the optimizer's {name} was {before.get(path)}, and is now {now}"]
        if goes_on:
            injected = new["injected"] | first | hyperparams.as_text(changed)
            new |= {"start": began, "injected": injected}
        elif began:
            found += resume_diff.other_start(began, new["start"])
        self._refuse(found)
        return changed

    def _other_losses(self) -> list[str]:
        theirs, ours = (
            self._saved.meta["identity"]["loss"],
            self._engine.step_config.objective.loss_names,
        )
        if set(map(str, theirs)) == set(ours):
            return []
        return [f"its losses are {listing(theirs)}, and this one's {listing(ours)}"]

    def _require_changes(self, traced: Setup, lost: list[str]) -> None:
        """Refuse unless the model now trains as the callbacks had left it."""
        found, now = self._other_losses(), self._setup.traced()
        # An eager step shows no parts, and no step shows all that a loss or metric computes.
        is_same = now == traced and now["parts"] and not (found or {"loss", "metrics"} & {*lost})
        if self._engine.processes.gather(bool(lost and not is_same))[0]:
            refuse(
                "changed_run",
                self._engine.step_config.allow,
                f"A callback changed {listing(lost)} in the run in '{self._directory}'. A "
                "checkpoint holds no code, so the run would go back to what the model began "
                "with. Nothing was changed. Let the callback note its change in get_state, and "
                "make it again in set_state.",
            )
        same: Setup = {"options": {}}
        self._refuse([*found, *resume_diff.differences(traced | same, now | same)])

    def _has_params(self) -> bool:
        """Whether the model's params equal the checkpoint's, which are read one at a time."""
        with self._engine.state.locked() as state:
            for name, own in by_path(state.params, "params").items():
                like = self._saved.shapes.get(name)
                if like is None or (like.shape, like.dtype) != (own.shape, own.dtype):
                    return False
                theirs = self._saved.read({name: like.update(sharding=own.sharding)})[name]
                if not jnp.array_equal(theirs, own):
                    return False
        return True

    def _numbers(self, paths: Iterable[str]) -> Values:
        """Those small arrays that the checkpoint has. Another kind of model's may lack some."""
        shapes = self._saved.shapes
        arrays = self._saved.read_to_host({path: shapes[path] for path in paths if path in shapes})
        return {path: array.tolist() for path, array in arrays.items()}

    def _refuse(self, found: list[str]) -> None:
        """Raise for these differences, unless they are allowed. The first process's count."""
        if found := self._engine.processes.gather(found)[0]:
            clauses = "; ".join(printable(shortened(clause, 300)) for clause in found)
            refuse(
                "changed_run",
                self._engine.step_config.allow,
                f"'{self._directory}' holds the checkpoints of another model or run, so "
                f"nothing was changed: {clauses}. Give a new run, such as another fold or trial, a "
                "checkpoint_dir of its own. To go on here would replace this model's weights with "
                "the checkpoint's, and train those with the new settings.",
            )

    def _other_model(self, reason: str) -> ValueError:
        return ValueError(
            f"'{self._directory}' holds the checkpoints of another model, so nothing was "
            f"changed. Pass a new checkpoint_dir, or build the model as it was: {reason}"
        )

    # The state

    def _restore(self, with_optimizer: bool) -> None:
        engine = self._engine
        with engine.lock:
            engine.expect(self._saved.shapes)
            paths, own = engine.state.paths, hyperparams.chosen(engine)
            try:
                resumes = self._take_state(with_optimizer)
                # Before version 3, loss terms with different weights were accumulated as one.
                groups = {path for path in engine.state.paths if "pending/groups/" in path}
                if self._saved.version < 3 and not groups <= paths.keys():
                    engine.flush()
            except DamagedFileError:
                raise
            except ValueError as error:
                raise self._other_model(str(error)) from None
            hyperparams.keep(engine, own, self._new_hyperparams if resumes else own)

    def _take_state(self, with_optimizer: bool) -> bool:
        """Say if the optimizer's state came too. Another kind starts afresh, as when assigned."""
        engine, saved = self._engine, self._saved
        try:
            return model_state.restore(engine, saved, with_optimizer)
        except ValueError:
            if engine.member_labels or "changed_run" not in engine.step_config.allow:
                raise
        model_state.restore(engine, saved, with_optimizer=False)
        held = {name: one for name, one in saved.shapes.items() if name.startswith("opt_state/")}
        with engine.state.locked() as state:
            wanted = by_path(shapes_in_place(state, engine.placement).opt_state, "opt_state")
            if fits := shapes_of(wanted) == held:  # The change is elsewhere, such as a new `ema`.
                engine.adopt(replace_by_path(state, saved.read(wanted)))
        return fits

    # The data

    def _has_same_batches(self) -> bool:
        """Whether the data is divided as the run's was, so that its position means the same."""
        theirs, train = self.run.position, self._data.train
        if train.one_shot and theirs.get("passes"):
            return False
        ours = train.position()
        # A setup holds the first process's length.
        lengths = {
            _batches_in_pass(self._theirs, theirs),
            _batches_in_pass(self._setup.at_start, ours),
        }
        same_length = len(lengths - {None}) < 2 or not is_first_process()
        same = theirs.get("shape") == ours.get("shape") and self._has_same_processes and same_length
        return same or not theirs["offset"]

    def _replay(self) -> Iterator[None]:
        """Read and discard what the run has read, in its order, and pause after each batch.

        Reading moves a loader's random state on, and two loaders may share that state.
        """
        run, schedule, every = self.run, self._schedule, self._schedule.validate_every
        train, validation = self._data.train, self._data.validation
        train.restore(run.position, validation.sets.values() if validation else ())
        epochs, batches = range(schedule.initial_epoch, run.epoch), itertools.count(1)
        count = run.validations if every else sum(map(schedule.validates, epochs))
        validations = (
            validation.discard(run.validation_position) for _ in range(count) if validation
        )
        for epoch in epochs:
            is_due = False
            for _ in train.discard(schedule.steps_per_epoch, run.position):
                yield
                if is_due:  # Before it validates, a run reads on to see if the epoch is over.
                    yield from next(validations, ())
                is_due = every is not None and next(batches) % every == 0
            if is_due or schedule.validates(epoch):
                yield from next(validations, ())
        # The run may have had another schedule, or batches without rows.
        for _ in range(run.position.get("passes", 0) - train.position().get("passes", 0)):
            yield from train.discard(None, run.position)
        yield from train.seek(run.position)
        yield from itertools.chain.from_iterable(validations)
        yield from validation.seek(run.validation_position) if validation else ()


def _batches_in_pass(setup: Setup, position: Position) -> int | None:
    """The length of a run's training data, if it is known."""
    if not setup:
        return None
    match position.get("shape"):
        case [int(rows), int(size)] if size:
            drops = setup["options"].get("drop_remainder") == "True"
            return rows // size if drops else math.ceil(rows / size)
    return setup["training"].get("the number of batches")
