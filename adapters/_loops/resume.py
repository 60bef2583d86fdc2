"""Checkpoints of a running `fit`: the state, and where the loop stands."""

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.devices import is_first_process
from adapters._core.errors import (
    DamagedFileError,
    NonFiniteError,
    listing,
    printable,
    quoted,
    refuse,
    shortened,
)
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Array, shapes_of
from adapters._data import loaders
from adapters._data.source import Columns, Position, Source
from adapters._data.streams import StreamSource
from adapters._loops import resume_diff
from adapters._loops.collectors import SavedTotals
from adapters._loops.resume_diff import Setup
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation
from adapters._runtime.engine import Engine
from adapters._runtime.state_store import PinnedState
from adapters._saving import hyperparams, migration, model_state
from adapters._saving.archive import Saved
from adapters._saving.checkpoint_folder import CheckpointFolder
from adapters._saving.hyperparams import Values
from adapters._saving.manifest import pack, unpack
from adapters._saving.schema import COUNT, OrNull, Predicate, Schema, damaged
from adapters._saving.shared_files import Pages, Part, is_history
from adapters._sharding.placement import shapes_in_place


def _is_span(value: Any) -> bool:
    return type(value) is list and len(value) == 3 and all(map(COUNT.holds, value))


_PLACE: dict[str, Schema] = {"offset": COUNT, "passes?": COUNT, "pass_step?": COUNT}
_LOADER: Schema = {"dict": {"passes": COUNT, "offset": COUNT, "state": str, "checksum": COUNT}}
_POSITION: Schema = {
    "dict": _PLACE | {"loader?": _LOADER, "sets?": {"dict": {"*": {"dict": _PLACE}}}}
}
_SPANS: Schema = [Predicate("three counts", _is_span)]
_RUN: Schema = {
    **dict.fromkeys(("epoch", "batches", "done", "first_step"), COUNT),
    "begun?": bool,
    "keys": [str],
    "totals": [dict],
    "position": [_POSITION],
    "validation_position": [OrNull(_POSITION)],
    "fingerprint?": OrNull(int),
    "callbacks": {"dict": {"*": [{"dict": dict}]}},
    **dict.fromkeys(("history_pages?", "step_pages?"), _SPANS),
    **dict.fromkeys(("validated?", "validations?"), COUNT),
    "windows?": [{"dict": {"every": COUNT, "since": COUNT, "keys": [str], "totals": [dict]}}],
    "stopped_within": OrNull(int),
}


@dataclasses.dataclass
class RunState:
    """Where a run stands, besides its `TrainState`. docs/file-format.md explains each field."""

    epoch: int
    batches: int = 0
    first_step: int = 0
    begun: bool = False
    position: Position = dataclasses.field(default_factory=dict)
    validation_position: Position | None = None
    fingerprint: int | None = None
    callbacks: dict[str, Any] = dataclasses.field(default_factory=dict)
    stopped_within: int | None = None
    validated: int = 0
    validations: int = 0
    windows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    setup: Setup | None = None
    processes: int = 1

    def has_place_in(self, other: "RunState", one_shot: bool) -> bool:
        """Whether another run's data, which may be `one_shot`, is divided as this one's was."""
        if one_shot and self.position.get("passes"):
            return False
        # A setup holds the first process's length.
        lengths = {self.batches_in_pass(), other.batches_in_pass()} - {None}
        same = self.position.get("shape") == other.position.get("shape")
        same &= self.processes == other.processes and (len(lengths) < 2 or not is_first_process())
        return same or not self.position["offset"]

    def batches_in_pass(self) -> int | None:
        """The length of the run's training data, if it is known."""
        if self.setup is None:
            return None
        match self.position.get("shape"):
            case [int(rows), int(size)] if size:
                drops = self.setup["options"].get("drop_remainder") == "True"
                return rows // size if drops else math.ceil(rows / size)
        return self.setup["training"].get("the number of batches")


class PendingCheckpoint(NamedTuple):
    """A checkpoint that later changes do not reach: the state, and the packed `run`."""

    loan: PinnedState
    frozen: list[str]
    run: Any
    arrays: dict[str, Array]
    at: RunState


class Checkpoints:
    """The checkpoints of one run. Enter `folder` to write or read them."""

    def __init__(self, directory: str | os.PathLike[str], engine: Engine) -> None:
        form: Schema = {"run": {"dict": _RUN}, "setup?": resume_diff.FORM}
        # One member's weights that are not finite must not cost the others their checkpoints.
        self.folder = CheckpointFolder(
            directory, meta=form, is_split=lambda: _is_split(engine), only_finite=not engine.roster
        )
        self._engine = engine
        self.batches = 0  # How many batches of the run the newest checkpoint holds.
        self._pages: dict[tuple[str, int], Pages] = {}

    def columns(self) -> Columns:
        """The order in which the saved run reads data frames; needed before the data is."""
        return self.folder.peek().get("columns", {})

    def draft(self, at: RunState, totals: SavedTotals) -> PendingCheckpoint:
        """The run as it stands. The keys here are the saved format."""
        engine, callbacks = self._engine, self._with_histories(at.callbacks, Pages.rest_of)
        fields = {
            "epoch": at.epoch,
            "batches": at.batches,
            "done": totals.done,
            "first_step": at.first_step,
            "begun": at.begun,
            "keys": totals.keys,
            "totals": totals.sums,
            "position": engine.peers.gather(loaders.to_save(at.position)),
            "validation_position": engine.peers.gather(at.validation_position),
            "fingerprint": at.fingerprint,
            "callbacks": callbacks,
            "history_pages": self._spans("history"),
            "step_pages": self._spans("step"),
            "stopped_within": at.stopped_within,
            "windows": at.windows,
            "validated": at.validated,
            "validations": at.validations,
        }
        return PendingCheckpoint(engine.state.loan(), engine.state.frozen, *pack(fields, "run"), at)

    def write(self, draft: PendingCheckpoint, prunes: bool = True) -> None:
        """Start writing a checkpoint."""
        engine = self._engine
        arrays, meta = model_state.snapshot(engine, draft.loan.state)
        infinite = {start + path for path in engine.state.born_infinite for start in ("", "ema_")}
        meta |= {"run": draft.run, "identity": self._identity(), "setup": draft.at.setup}
        self.folder.write(arrays | draft.arrays, meta, infinite, draft.frozen, prunes)
        self.batches = draft.at.batches

    def rescue(self, draft: Callable[[], PendingCheckpoint | None], error: BaseException) -> None:
        """Save what was learned since the last checkpoint, and add the outcome to the error."""
        try:
            if (latest := draft()) is None or latest.at.batches == self.batches:
                return
            # Weights on their way to diverging must not push out the earlier ones.
            self.write(latest, prunes=not isinstance(error, NonFiniteError))
            self.folder.wait()
        except Exception as failure:  # The first error is the one to raise.
            error.add_note(f"The run could not be saved after this: {failure}")
        else:
            how = "Run it again to go on."
            if isinstance(error, NonFiniteError):
                how = 'To go on with mended data or settings, pass Model(..., allow="changed_run").'
            error.add_note(f"The run is saved in '{self.folder.directory}'. {how}")

    def read(self, saved: Saved) -> tuple[RunState, SavedTotals]:
        """Where a checkpoint stands, once it is known to belong to this model."""
        theirs, peers = saved.meta.get("identity", {}), self._engine.peers
        if saved.version < 3 and self._engine.link and theirs.get("seed") == 0:
            theirs = theirs | {"seed": self._engine.seed}  # Those did not follow Keras's seed.
        if (seed := theirs.get("seed")) != self._engine.seed:
            raise self._refusal(
                f"its seed is {quoted(seed)}, and this one's is {self._engine.seed}."
            )
        # A callback's copy of a weight is sharded like the weight of its shape.
        placement = self._engine.placement
        with self._engine.state.borrowed() as state:
            leaves = jax.tree.leaves(shapes_in_place(state, placement))
            known = saved.omitted_among(by_path(state))
        like = {leaf.shape: leaf.sharding for leaf in reversed(leaves)}
        wanted = {
            name: array.update(sharding=like.get(array.shape, placement.replicated))
            for name, array in saved.shapes.items()
            if name.startswith("run/") and name not in known
        }
        run = migration.RUN_DEFAULTS | unpack(saved.meta["run"], known | saved.read(wanted))
        processes = len(run["position"])
        if not 0 < processes == len(run["validation_position"]):
            raise damaged(saved.path, "its run has no position for each process")
        directory, self.batches = self.folder.directory, run["batches"]
        self._pages = {
            (kind, which): Pages(directory, kind, which, *span)
            for kind in ("history", "step")
            for which, *span in run[f"{kind}_pages"]
        }
        at = RunState(
            epoch=run["epoch"],
            batches=run["batches"],
            first_step=run["first_step"],
            begun=run["begun"],
            position=run["position"][peers.index % processes],
            validation_position=run["validation_position"][peers.index % processes],
            fingerprint=run["fingerprint"],
            callbacks=self._with_histories(run["callbacks"], Pages.completed),
            stopped_within=run["stopped_within"],
            validated=run["validated"],
            validations=run["validations"],
            windows=list(run["windows"]),
            setup=saved.meta.get("setup"),
            processes=processes,
        )
        return at, SavedTotals(run["done"], run["keys"], run["totals"])

    def compare(self, saved: Saved, theirs: RunState, ours: RunState) -> tuple[Setup, Values]:
        """Refuse another run. Return the setup to go on with, and the new hyperparameters."""
        engine, old, new = self._engine, theirs.setup or {}, dict(ours.setup or {})
        losses, found = (saved.meta["identity"]["loss"], engine.recipe.objective.loss_names), []
        if set(map(str, losses[0])) != set(losses[1]):
            found += [f"its losses are {listing(losses[0])}, and this one's {listing(losses[1])}"]
        # Each of another number of processes has another share of the data.
        if old and theirs.processes == ours.processes:
            found += resume_diff.differences_of_data(old, new)
        elif not old and theirs.fingerprint not in (None, ours.fingerprint):
            found += ["it was trained on other data"]
        found += resume_diff.differences(old, new) if old else ()

        self._require_not_ahead(saved, new["start"]["steps"])
        # A model may resume a run if it is as the run left it, or as the run found it.
        began, start = old.get("start"), new["start"]
        first, own = old.get("injected") or {}, hyperparams.chosen(engine)
        before = hyperparams.as_text(_numbers(saved, own))
        if goes_on := all(
            m.origin == (step, self.folder.directory)
            for m, step in resume_diff.member_steps(engine)
        ):
            changed = hyperparams.assigned(engine)
        elif goes_on := start != began and _has_params(engine, saved):
            changed = hyperparams.unlike(hyperparams.present(engine), before)
        else:  # Older versions hold the values that callbacks had left a trained model with.
            before = {} if saved.version < 3 and any(start["steps"]) else first
            changed = hyperparams.unlike(own, before)
        for path, now in hyperparams.as_text(changed).items():
            name = path.replace("hyperparams/", "")
            found += [f"the optimizer's {name} was {before.get(path)}, and is now {now}"]
        found += resume_diff.other_start(began, start) if began and not goes_on else ()
        self.refuse_changes(found)
        if goes_on:
            new |= {
                "start": began,
                "injected": new["injected"] | first | hyperparams.as_text(changed),
            }
        return new, changed

    def refuse_changes(self, found: list[str]) -> None:
        """Raise for these differences, unless they are allowed. The first process's count."""
        if found := self._engine.peers.gather(found)[0]:
            clauses = "; ".join(printable(shortened(clause, 300)) for clause in found)
            refuse(
                "changed_run",
                self._engine.recipe.allow,
                f"'{self.folder.directory}' holds the checkpoints of another model or run, so "
                f"nothing was changed: {clauses}. Give a new run, such as another fold or trial, a "
                "checkpoint_dir of its own. To go on here would replace this model's weights with "
                "the checkpoint's, and train those with the new settings.",
            )

    def restore(self, saved: Saved, changed: Values) -> None:
        """Take a checkpoint's state, with these new hyperparameters."""
        engine = self._engine
        paths, own = engine.state.paths, hyperparams.chosen(engine)
        try:
            resumes = self._take_state(saved)
            migration.regroup(engine, saved, paths)
        except DamagedFileError:
            raise
        except ValueError as error:
            raise self._refusal(str(error)) from None
        hyperparams.keep(engine, own, changed if resumes else own)

    @contextlib.contextmanager
    def marking_the_model(self) -> Iterator[None]:
        """Let the model remember that what it has after this block is this folder's run."""
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # A step that failed may have taken the state.
                for member, step in resume_diff.member_steps(self._engine):
                    member.origin = step, self.folder.directory

    def _require_not_ahead(self, saved: Saved, steps: list[int]) -> None:
        reached = resume_diff.steps_in(_numbers(saved, resume_diff.counters(self._engine)))
        if any(own > theirs for own, theirs in zip(steps, reached, strict=False)):
            raise ValueError(
                f"This model is at step {max(steps)}, and would go back to step {max(reached)} of "
                f"the run in '{self.folder.directory}', so nothing was changed. To train it on, "
                "pass a new checkpoint_dir. To resume that run, make a new Model."
            )

    def _take_state(self, saved: Saved) -> bool:
        """Say if the optimizer's state came too. Another kind starts afresh, as when assigned."""
        engine = self._engine
        try:
            return model_state.restore(engine, saved)
        except ValueError:
            if engine.roster or "changed_run" not in engine.recipe.allow:
                raise
        model_state.restore(engine, saved, with_optimizer=False)
        with engine.state.borrowed() as state:
            wanted = by_path(shapes_in_place(state, engine.placement).opt_state, "opt_state")
            held = {
                name: one for name, one in saved.shapes.items() if name.startswith("opt_state/")
            }
            if fits := shapes_of(wanted) == held:  # The change is elsewhere, such as a new `ema`.
                engine.adopt(replace_by_path(state, saved.read(wanted)))
        return fits

    def _with_histories(
        self, callbacks: dict[str, Any], change: Callable[[Pages, Part], Part]
    ) -> dict[str, Any]:
        """The callbacks' states, with `change` applied to each history's epochs and logs."""

        def changed(kind: str, which: int, part: Part) -> Part:
            pages = Pages(self.folder.directory, kind, which)
            return change(self._pages.setdefault((kind, which), pages), part)

        states = list(callbacks.get("History", ()))
        for which, state in enumerate(states):
            if is_history(state):
                states[which] = changed(
                    "history", which, {k: state[k] for k in ("epoch", "series")}
                )
                if "steps" in state:
                    states[which] |= {"steps": changed("step", which, state["steps"])}
        return callbacks | {"History": states}

    def _spans(self, kind: str) -> list[list[int]]:
        return [[which, p.first, p.stop] for (of, which), p in self._pages.items() if of == kind]

    def _identity(self) -> dict[str, Any]:
        """What tells apart two models whose arrays have the same shapes."""
        return {"seed": self._engine.seed, "loss": self._engine.recipe.objective.loss_names}

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"'{self.folder.directory}' holds the checkpoints of another model, so nothing was "
            f"changed. Pass a new checkpoint_dir, or build the model as it was: {reason}"
        )


def _numbers(saved: Saved, paths: Iterable[str]) -> Values:
    """Those small arrays that a checkpoint has. Another kind of model's may lack some."""
    wanted = {path: saved.shapes[path] for path in paths if path in saved.shapes}
    return {path: array.tolist() for path, array in saved.read_to_host(wanted).items()}


def _has_params(engine: Engine, saved: Saved) -> bool:
    """Whether the model's params equal a checkpoint's, which are read one at a time."""
    with engine.state.borrowed() as state:
        for name, own in by_path(state.params, "params").items():
            like = saved.shapes.get(name)
            if like is None or (like.shape, like.dtype) != (own.shape, own.dtype):
                return False
            if not jnp.array_equal(
                saved.read({name: like.update(sharding=own.sharding)})[name], own
            ):
                return False
    return True


def _is_split(engine: Engine) -> bool:
    with engine.state.borrowed() as state:
        return not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(state))


_SLOW_SECONDS = 30.0
_SLOW = (
    "Reading the data again up to the checkpoint, so that it goes on in the same order. An "
    "iterator with get_state, such as Grain's, or a loader with state_dict resumes at once."
)


def replay(
    at: RunState,
    schedule: Schedule,
    train: Source,
    validation: Validation | None,
    interrupted: Callable[[], bool],
    note: Callable[[str], None],
) -> None:
    """Read and discard what the run has read, unless interrupted."""
    if isinstance(train, StreamSource):
        train.restore(at.position, validation.sets.values() if validation else ())
    slow_at = time.monotonic() + _SLOW_SECONDS
    by_epochs = sum(map(schedule.validates, range(schedule.initial_epoch, at.epoch)))
    count = at.validations if schedule.validate_every else by_epochs
    # Shared by both uses below, so that each of the run's validations is replayed once.
    validations = (validation.discard(at.validation_position) for _ in range(count) if validation)

    for _ in itertools.chain(
        _earlier_epochs(at, schedule, train, validations),
        train.seek(at.position),
        itertools.chain.from_iterable(validations),
        validation.seek(at.validation_position) if validation else (),
    ):
        if interrupted():
            return
        if time.monotonic() > slow_at:
            slow_at = math.inf
            note(_SLOW)


def _earlier_epochs(
    at: RunState, schedule: Schedule, train: Source, validations: Iterator[Iterator[None]]
) -> Iterator[None]:
    """Read the finished epochs and their validations again, in the run's own order.

    Reading moves a loader's random state on, and two loaders may share that state.
    """
    every, batches = schedule.validate_every, itertools.count(1)
    for epoch in range(schedule.initial_epoch, at.epoch):
        is_due = False
        for _ in train.discard(schedule.steps_per_epoch, at.position):
            yield
            if is_due:  # Before it validates, a run reads on to see if the epoch is over.
                yield from next(validations, ())
            is_due = every is not None and next(batches) % every == 0
        if is_due or schedule.validates(epoch):
            yield from next(validations, ())
    # The run may have had another schedule, or batches without rows.
    for _ in range(at.position.get("passes", 0) - train.position().get("passes", 0)):
        yield from train.discard(None, at.position)
