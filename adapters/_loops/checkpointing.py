"""Checkpoints of a running `fit`: the state, and where the loop stands."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from adapters._core.errors import DamagedFileError, NonFiniteError, listing, warn
from adapters._core.paths import by_path
from adapters._core.peers import is_first_process
from adapters._core.text import quoted
from adapters._core.trees import Array
from adapters._data import loader_states
from adapters._data.layout import Columns
from adapters._data.source import Position
from adapters._loops import setup
from adapters._loops.collectors import SavedTotals
from adapters._loops.history_pages import Pages, Part, is_history
from adapters._loops.setup import Setup
from adapters._runtime.engine import Engine
from adapters._runtime.live_state import Loan
from adapters._runtime.placement import shapes_in_place
from adapters._saves import migration, whole_state
from adapters._storage.checkpoints import CheckpointFolder
from adapters._storage.forms import COUNT, Form, OrNull, Rule, damaged
from adapters._storage.packing import pack, unpack
from adapters._storage.reading import Saved


def _is_span(value: Any) -> bool:
    return type(value) is list and len(value) == 3 and all(map(COUNT.holds, value))


_PLACE: dict[str, Form] = {"offset": COUNT, "passes?": COUNT, "pass_step?": COUNT}
_LOADER: Form = {"dict": {"passes": COUNT, "offset": COUNT, "state": str, "checksum": COUNT}}
_POSITION: Form = {
    "dict": _PLACE | {"loader?": _LOADER, "sets?": {"dict": {"*": {"dict": _PLACE}}}}
}
_SPANS: Form = [Rule("three counts", _is_span)]
_RUN: Form = {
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
class Bookmark:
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


class Draft(NamedTuple):
    """A checkpoint that later changes do not reach: the state, and the packed `run`."""

    loan: Loan
    frozen: list[str]
    run: Any
    arrays: dict[str, Array]
    at: Bookmark


class Checkpoints:
    """The checkpoints of one run. Enter `folder` to write or read them."""

    def __init__(self, directory: str | os.PathLike[str], engine: Engine) -> None:
        form: Form = {"run": {"dict": _RUN}, "setup?": setup.FORM}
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

    def draft(self, at: Bookmark, totals: SavedTotals) -> Draft:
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
            "position": engine.peers.gather(loader_states.to_save(at.position)),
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
        return Draft(engine.state.loan(), engine.state.frozen, *pack(fields, "run"), at)

    def write(self, draft: Draft, prunes: bool = True) -> None:
        """Start writing a checkpoint."""
        engine = self._engine
        arrays, meta = whole_state.snapshot(engine, draft.loan.state)
        infinite = {start + path for path in engine.state.born_infinite for start in ("", "ema_")}
        meta |= {"run": draft.run, "identity": self._identity(), "setup": draft.at.setup}
        self.folder.write(arrays | draft.arrays, meta, infinite, draft.frozen, prunes)
        self.batches = draft.at.batches

    def rescue(self, draft: Callable[[], Draft | None], error: BaseException) -> None:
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
            error.add_note(f"The run is saved in '{self.folder.directory}'. Run it again to go on.")

    def read(self, saved: Saved) -> tuple[Bookmark, SavedTotals]:
        """Where a checkpoint stands, once it is known to belong to this model."""
        theirs, peers = saved.meta.get("identity", {}), self._engine.peers
        if saved.version < 3 and self._engine.link and theirs.get("seed") == 0:
            theirs = theirs | {"seed": self._engine.seed}  # Those did not follow Keras's seed.
        for key, ours in self._identity().items():
            if (other := theirs.get(key)) != ours:
                raise self._refusal(f"its {key} is {quoted(other)}, and this one's is {ours!r}.")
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
        if run["done"] and processes != peers.count:
            raise ValueError(
                f"The checkpoint in '{self.folder.directory}' stands midway through an epoch of "
                f"{processes} processes, but this run has {peers.count}. Resume with as many, "
                f"or start a new run from model.load('{saved.path}')."
            )
        directory, self.batches = self.folder.directory, run["batches"]
        self._pages = {
            (kind, which): Pages(directory, kind, which, *span)
            for kind in ("history", "step")
            for which, *span in run[f"{kind}_pages"]
        }
        at = Bookmark(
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
        )
        return at, SavedTotals(run["done"], run["keys"], run["totals"])

    def restore(self, saved: Saved, theirs: Bookmark, ours: Bookmark, finished: bool) -> Setup:
        """Take a checkpoint's state, and warn of what differs. Return the setup to go on with."""
        engine, old, new = self._engine, theirs.setup, dict(ours.setup or {})
        step, other_base = engine.state.number("step"), _other_frozen_weights(engine, saved)
        paths = engine.state.paths
        try:
            whole_state.restore(engine, saved)
            migration.regroup(engine, saved, paths)
        except DamagedFileError:
            raise
        except ValueError as error:
            raise self._refusal(str(error)) from None
        if old is None:
            same = theirs.fingerprint in (None, ours.fingerprint)
            found = [] if same else ["it was trained on other data"]
        elif step:  # A model that has trained holds the present hyperparameters, not the first.
            present = setup.injected(engine) if step == engine.state.number("step") else {}
            found = setup.differences(old | {"injected": present}, new)
        else:
            found = setup.differences(old, new)
        if other_base:
            found.append(
                f"its frozen weights differ at {listing(other_base, 3)}, and replace this model's"
            )
        if found and is_first_process():
            outcome = "had ended, so nothing is trained" if finished else "goes on from there"
            warn(
                f"fit resumes from '{self.folder.directory}', whose run differs from this one: "
                f"{'; '.join(found)}. That run {outcome}. If this is a new run, such as another "
                "fold or trial, give it a checkpoint_dir of its own."
            )
        return new | {"injected": (old or {}).get("injected")}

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


def _other_frozen_weights(engine: Engine, saved: Saved) -> list[str]:
    """The paths of the frozen weights for which a checkpoint has other values than the model."""
    with engine.state.borrowed() as state:
        same = saved.omitted_among(by_path(state))
    other = {entry.path for name, entry in saved.omitted.items() if name not in same}
    return sorted(path.partition("/")[2] for path in other)


def _is_split(engine: Engine) -> bool:
    with engine.state.borrowed() as state:
        return not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(state))
