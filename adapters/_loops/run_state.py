"""Where a `fit` stands besides its `TrainState`, and the checkpoints that hold both."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from adapters._core.paths import by_path
from adapters._core.trees import Array
from adapters._data import loaders
from adapters._data.source import Position
from adapters._loops import resume_diff
from adapters._loops.resume_diff import Setup
from adapters._runtime.engine import Engine
from adapters._saving import model_state
from adapters._saving.archive import Saved
from adapters._saving.checkpoint_folder import CheckpointFolder, Pages, Part, is_history
from adapters._saving.manifest import COUNT, OrNull, Predicate, Schema, damaged, pack, unpack
from adapters._sharding.placement import shapes_in_place

# These describe packed values, in which a dict stands under the key "dict", as does an array.
_PLACE: dict[str, Schema] = {"offset": COUNT, "passes?": COUNT, "pass_step?": COUNT}
_LOADER: Schema = {"dict": {"passes": COUNT, "offset": COUNT, "state": str, "checksum": COUNT}}
_POSITION: Schema = {
    "dict": _PLACE | {"loader?": _LOADER, "sets?": {"dict": {"*": {"dict": _PLACE}}}}
}
_WINDOW: Schema = {"dict": {"every": COUNT, "since": COUNT, "keys": [str], "totals": [dict]}}
_SPAN = Predicate(
    "three counts", lambda span: type(span) is list and [*map(COUNT.holds, span)] == [True] * 3
)


def _saved(
    schema: Schema, default: Callable[[], Any], *, since: int = 1, per_process: bool = False
) -> Any:
    """A field of the saved format. A file from before version `since` may lack it."""
    metadata = {"schema": [schema] if per_process else schema, "per_process": per_process}
    return dataclasses.field(default_factory=default, metadata=metadata | {"since": since})


@dataclasses.dataclass
class RunState:
    """A checkpoint's `run`. docs/reference/file-format.md explains each field."""

    # The loop keeps these up to date.
    epoch: int = _saved(COUNT, int)
    begun: bool = _saved(bool, bool, since=2)
    done: int = _saved(COUNT, int)
    batches: int = _saved(COUNT, int)
    first_step: int = _saved(COUNT, int)
    fingerprint: int | None = _saved(OrNull(int), lambda: None, since=2)
    validated: int = _saved(COUNT, int, since=2)
    validations: int = _saved(COUNT, int, since=2)
    validation_position: Position | None = _saved(OrNull(_POSITION), lambda: None, per_process=True)

    # These are gathered for each checkpoint.
    position: Position = _saved(_POSITION, dict, per_process=True)
    keys: list[str] = _saved([str], list)
    totals: list[Any] = _saved([dict], list)
    windows: list[dict[str, Any]] = _saved([_WINDOW], list, since=2)
    callbacks: dict[str, Any] = _saved({"dict": {"*": [{"dict": dict}]}}, dict)
    history_pages: list[list[int]] = _saved([_SPAN], list, since=2)
    step_pages: list[list[int]] = _saved([_SPAN], list, since=2)
    stopped_within: int | None = _saved(OrNull(int), lambda: None)

    def count(self, done: int) -> None:
        """Note that so many batches of the epoch are done."""
        self.batches, self.done = self.batches + done - self.done, done

    def end_epoch(self) -> None:
        self.epoch, self.begun, self.done = self.epoch + 1, False, 0


_FIELDS = {field.name: field.metadata for field in dataclasses.fields(RunState)}
_PER_PROCESS = [name for name, field in _FIELDS.items() if field["per_process"]]
_RUN = {name + "?" * (field["since"] > 1): field["schema"] for name, field in _FIELDS.items()}


class PendingCheckpoint(NamedTuple):
    """A checkpoint that later changes do not reach: a snapshot, and the packed `RunState`."""

    engine: Engine
    setup: Setup
    run: Any
    arrays: dict[str, Array]


class Checkpoints:
    """The checkpoints of one run. They are written and read while `folder` is held."""

    def __init__(self, directory: str | os.PathLike[str], engine: Engine) -> None:
        def is_split() -> bool:
            with engine.state.locked() as state:
                return not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(state))

        self.folder = CheckpointFolder(
            directory,
            meta={"run": {"dict": _RUN}, "setup?": resume_diff.SCHEMA},
            is_split=is_split,
            # One member's weights that are not finite must not cost the others their checkpoints.
            only_finite=not engine.member_labels,
        )
        self._engine = engine
        self._pages: dict[tuple[str, int], Pages] = {}

    def prepare(self, run: RunState, setup: Setup) -> PendingCheckpoint:
        """The engine as it stands, with this run."""
        fields = vars(run) | {
            "position": loaders.to_save(run.position),
            "callbacks": self._with_histories(run.callbacks, Pages.rest_of),
            "history_pages": self._spans("history"),
            "step_pages": self._spans("step"),
        }
        fields |= {name: self._engine.processes.gather(fields[name]) for name in _PER_PROCESS}
        return PendingCheckpoint(self._engine.snapshot(), setup, *pack(fields, "run"))

    def write(self, pending: PendingCheckpoint, prunes: bool = True) -> None:
        """Start writing a checkpoint."""
        engine, store = pending.engine, pending.engine.state
        with store.locked() as state:
            arrays, meta = model_state.snapshot(engine, state)
        identity = {"seed": engine.seed, "loss": engine.step_config.objective.loss_names}
        meta |= {"run": pending.run, "identity": identity, "setup": pending.setup}
        infinite = {start + path for path in store.initially_nonfinite for start in ("", "ema_")}
        self.folder.write(arrays | pending.arrays, meta, infinite, store.frozen, prunes)

    def read(self, saved: Saved) -> tuple[RunState, int]:
        """Where a checkpoint stands for this process, and how many processes wrote it."""
        # A callback's copy of a weight is sharded like the weight of its shape.
        placement = self._engine.placement
        with self._engine.state.locked() as state:
            leaves = jax.tree.leaves(shapes_in_place(state, placement))
            known = saved.omitted_among(by_path(state))
        like = {leaf.shape: leaf.sharding for leaf in reversed(leaves)}
        wanted = {
            name: array.update(sharding=like.get(array.shape, placement.replicated))
            for name, array in saved.shapes.items()
            if name.startswith("run/") and name not in known
        }
        fields = unpack(saved.meta["run"], known | saved.read(wanted))
        processes = len(fields["position"])
        if not processes or any(len(fields[name]) != processes for name in _PER_PROCESS):
            raise damaged(saved.path, "its run has no position for each process")
        fields |= {
            name: fields[name][self._engine.processes.index % processes] for name in _PER_PROCESS
        }
        run = RunState(**{name: fields[name] for name in _FIELDS if name in fields})
        self._pages = {
            (kind, which): Pages(self.folder, kind, which, *span)
            for kind, spans in (("history", run.history_pages), ("step", run.step_pages))
            for which, *span in spans
        }
        run.callbacks = self._with_histories(run.callbacks, Pages.completed)
        return run, processes

    def _with_histories(
        self, callbacks: dict[str, Any], change: Callable[[Pages, Part], Part]
    ) -> dict[str, Any]:
        """The callbacks' states, with `change` applied to each history's epochs and logs."""

        def changed(kind: str, which: int, part: Part) -> Part:
            pages = Pages(self.folder, kind, which)
            return change(self._pages.setdefault((kind, which), pages), part)

        states = list(callbacks.get("History", ()))
        for which, state in enumerate(states):
            if is_history(state):
                epochs = {key: state[key] for key in ("epoch", "series")}
                states[which] = changed("history", which, epochs)
                if "steps" in state:
                    states[which] |= {"steps": changed("step", which, state["steps"])}
        return callbacks | {"History": states}

    def _spans(self, kind: str) -> list[list[int]]:
        return [[which, p.first, p.stop] for (of, which), p in self._pages.items() if of == kind]
