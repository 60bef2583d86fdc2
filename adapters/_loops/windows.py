"""The batches since the last log, whose sums are kept beside those of the epoch."""

import dataclasses
from typing import Any

import jax
import numpy as np

from adapters._core.trees import PyTree
from adapters._sharding.placement import Placement
from adapters._step.report import Accumulator
from adapters.callbacks._base import Logs


@dataclasses.dataclass
class Window:
    """The sums of the run's batches after number `since`. It closes at multiples of `every`."""

    every: int
    since: int = 0
    tally: Accumulator | None = None
    sums: PyTree = None

    def is_due(self, batches: int) -> bool:
        return batches > self.since and batches % self.every == 0

    def close(self, batches: int) -> "Window":
        """Return what it holds up to this batch of the run, and start again from there."""
        closed = dataclasses.replace(self)
        self.since, self.tally, self.sums = batches, None, None
        return closed

    def logs(self, batches: int) -> Logs:
        return {} if self.tally is None else self.tally.read(self.sums, batches - self.since)

    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds. The keys are the saved format."""
        keys = self.tally.keys if self.tally else []
        sums = [np.array(leaf) for leaf in jax.tree.leaves(self.sums)]
        return {"every": self.every, "since": self.since, "keys": keys, "totals": sums}

    def resume(
        self, saved: list[dict[str, Any]], batches: int, tally: Accumulator, placement: Placement
    ) -> None:
        """Go on from a saved window like this one. Failing that, open at the run's `batches`."""
        self.since = batches
        for one in saved:
            if one["every"] == self.every and tally.fits(one["keys"], one["totals"]):
                sums = placement.replicate(one["totals"])
                self.since, self.tally = min(one["since"], batches), tally
                self.sums = jax.tree.unflatten(jax.tree.structure(tally.empty), sums)
