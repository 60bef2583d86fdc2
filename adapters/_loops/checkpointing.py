"""Checkpoints of a running `fit`: the state, and where the loop stands."""

import dataclasses
import os
from typing import Any

import jax

from adapters._data.convert import Columns
from adapters._data.source import Position
from adapters._loops.collectors import SavedTotals
from adapters._runtime.engine import Engine
from adapters._runtime.placement import shapes_in_place
from adapters._saves import whole_state
from adapters._storage.checkpoints import CheckpointFolder
from adapters._storage.packing import pack, unpack
from adapters._storage.reading import Saved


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


class Checkpoints:
    """The checkpoints of one run. Enter `folder` to write or read them."""

    def __init__(self, directory: str | os.PathLike[str], engine: Engine) -> None:
        self.folder, self._engine = CheckpointFolder(directory), engine

    def columns(self) -> Columns:
        """The order in which the saved run reads data frames; needed before the data is."""
        return self.folder.peek().get("columns", {})

    def write(self, at: Bookmark, totals: SavedTotals) -> None:
        """Start writing a checkpoint. The keys here are the saved format."""
        engine = self._engine
        fields = {
            "epoch": at.epoch,
            "batches": at.batches,
            "done": totals.done,
            "first_step": at.first_step,
            "begun": at.begun,
            "keys": totals.keys,
            "totals": totals.sums,
            "position": engine.peers.gather(at.position),
            "validation_position": engine.peers.gather(at.validation_position),
            "fingerprint": at.fingerprint,
            "callbacks": at.callbacks,
            "stopped_within": at.stopped_within,
        }
        run, more = pack(fields, "run")
        arrays, meta = whole_state.snapshot(engine, engine.state.lend())
        infinite = {start + path for path in engine.state.born_infinite for start in ("", "ema_")}
        meta |= {"run": run, "identity": self._identity()}
        self.folder.write(arrays | more, meta, infinite)

    def read(self, saved: Saved) -> tuple[Bookmark, SavedTotals]:
        """Where a checkpoint stands, once it is known to belong to this model."""
        theirs, peers = saved.meta.get("identity", {}), self._engine.peers
        for key, ours in self._identity().items():
            if (other := theirs.get(key)) != ours:
                raise self._refusal(f"its {key} is {other!r}, and this one's is {ours!r}.")
        # A callback's copy of the weights lies like the weights.
        placement = self._engine.placement
        with self._engine.state.borrowed() as state:
            leaves = jax.tree.leaves(shapes_in_place(state, placement))
        like = {leaf.shape: leaf.sharding for leaf in reversed(leaves)}
        wanted = {
            name: array.update(sharding=like.get(array.shape, placement.replicated))
            for name, array in saved.shapes.items()
            if name.startswith("run/")
        }
        run = {"begun": False, "fingerprint": None} | unpack(saved.meta["run"], saved.read(wanted))
        processes = len(run["position"])
        if run["done"] and processes != peers.count:
            raise ValueError(
                f"The checkpoint in '{self.folder.directory}' stands midway through an epoch of "
                f"{processes} processes, but this run has {peers.count}. Resume with as many, "
                f"or start a new run from model.load('{saved.path}')."
            )
        at = Bookmark(
            epoch=run["epoch"],
            batches=run["batches"],
            first_step=run["first_step"],
            begun=run["begun"],
            position=run["position"][peers.index % processes],
            validation_position=run["validation_position"][peers.index % processes],
            fingerprint=run["fingerprint"],
            callbacks=run["callbacks"],
            stopped_within=run["stopped_within"],
        )
        return at, SavedTotals(run["done"], run["keys"], run["totals"])

    def restore(self, saved: Saved) -> None:
        try:
            whole_state.restore(self._engine, saved)
        except ValueError as error:
            raise self._refusal(str(error)) from None

    def _identity(self) -> dict[str, Any]:
        """What tells apart two models whose arrays have the same shapes."""
        return {"seed": self._engine.seed, "loss": self._engine.recipe.objective.loss_names}

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"'{self.folder.directory}' holds the checkpoints of another model, so nothing was "
            f"changed. Pass a new checkpoint_dir, or build the model as it was: {reason}"
        )
