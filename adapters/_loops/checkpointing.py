"""Checkpoints of a running `fit`: the state, and where the loop stands."""

import dataclasses
from typing import Any

import jax

from adapters import _storage
from adapters._core import peers as processes
from adapters._core.trees import shapes_of
from adapters._runtime.engine import Engine
from adapters._saves import whole_state as saving

_POSITIONS = ("position", "validation_position")
"""The fields in which each process has a value of its own."""


@dataclasses.dataclass
class Bookmark:
    """Where a run stands, besides its `TrainState`."""

    epoch: int
    """The epoch that is under way, or the next one."""
    batches: int = 0
    """How many the whole run has taken."""
    done: int = 0
    """How many of those belong to this epoch."""
    first_step: int = 0
    """The step at which this epoch began, on which its shuffle depends."""
    begun: bool = False
    """Whether the state already shows what `on_epoch_begin` did to it."""
    keys: list[str] = dataclasses.field(default_factory=list)
    totals: list[Any] = dataclasses.field(default_factory=list)
    position: Any = None
    validation_position: Any = None
    fingerprint: int | None = None
    callbacks: dict[str, Any] = dataclasses.field(default_factory=dict)
    stopped_within: int | None = None
    """The `epochs` of a run that a callback ended."""


def write(folder: _storage.CheckpointFolder, engine: Engine, bookmark: Bookmark) -> None:
    """Start writing a checkpoint."""
    arrays, meta = saving.snapshot(engine, engine.holder.lend())
    fields = dict(vars(bookmark))
    for name in _POSITIONS:
        fields[name] = processes.gather(fields[name])
    run, more = _storage.pack(fields, "run")
    infinite = {prefix + path for path in engine.born_infinite for prefix in ("", "ema_")}
    folder.write(arrays | more, meta | {"run": run, "identity": _identity(engine)}, infinite)


def saved_columns(directory: Any) -> dict[str, list[str]]:
    """The order in which the run in this folder reads data frames; needed before the data is."""
    return (
        {} if directory is None else _storage.CheckpointFolder(directory).peek().get("columns", {})
    )


def read(folder: _storage.CheckpointFolder, engine: Engine, saved: _storage.Saved) -> Bookmark:
    """Return a checkpoint's bookmark, having made sure that it belongs to this model."""
    theirs, ours = saved.meta.get("identity", {}), _identity(engine)
    for key, value in ours.items():
        if theirs.get(key) != value:
            raise refusal(folder, f"its {key} is {theirs.get(key)!r}, and this one's is {value!r}.")
    # A callback's copy of the weights lies like the weights.
    like = {leaf.shape: leaf.sharding for leaf in reversed(engine.holder.leaves)}
    wanted = {name: shapes_of(s) for name, s in saved.shapes.items() if name.startswith("run/")}
    if (placement := engine.settings.placement) is not None:
        wanted = {
            n: s.update(sharding=like.get(s.shape, placement.replicated)) for n, s in wanted.items()
        }
    fields = _storage.unpack(saved.meta["run"], saved.read(wanted))
    count, index = jax.process_count(), jax.process_index()
    if fields["done"] and len(fields["position"]) != count:
        raise ValueError(
            f"The checkpoint in '{folder.directory}' stands midway through an epoch of "
            f"{len(fields['position'])} processes, but this run has {count}. Resume with as many, "
            f"or start a new run from model.load('{saved.path}')."
        )
    for name in _POSITIONS:
        fields[name] = fields[name][index % len(fields[name])]
    return Bookmark(**fields)


def refusal(folder: _storage.CheckpointFolder, reason: str) -> ValueError:
    """The error for a folder that holds another model."""
    return ValueError(
        f"'{folder.directory}' holds the checkpoints of another model, so nothing was changed. "
        f"Pass a new checkpoint_dir, or build the model as it was: {reason}"
    )


def _identity(engine: Engine) -> dict[str, Any]:
    """What tells apart two models whose arrays have the same shapes."""
    return {"seed": engine.seed, "loss": engine.trainer._objective.loss_names}
