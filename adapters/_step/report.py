"""What one step says about its batch.

An epoch's RMSE is not the mean of its batches' RMSEs, so each log comes with the sums behind it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from adapters._core.paths import by_path, unused_name
from adapters._core.trees import Preds, States, static
from adapters._scoring.readings import Reading
from adapters._scoring.scorer import Scorer

SKIPPED = "skipped_steps"
FAULTS = ("loss", "gradient", "state", "step")
"""What can keep a step from being finite. The last stands for any of them."""


class Figure(NamedTuple):
    """One log of one batch. Its value is leaf number `place` of what its reading gives."""

    value: jax.Array
    reading: Reading
    place: int = 0


class Scored(NamedTuple):
    """A loss or metric, and the name and shape of the output that it read, for the data checks."""

    scorer: Scorer
    output: str | None
    y_pred: jax.ShapeDtypeStruct
    is_probability: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Report:
    """A step's logs. The compiler drops the parts that a program does not use.

    Attributes:
        states: The module's states as its call left them, if they are known.
        keys: For each of `values`: its log key, which of `readings` it comes from, and its place.
        finite: In training, whether the step was finite.
        fault: If it was not, the place in `FAULTS` of what was not.
        applied: Whether the batch was learned from, if skipped steps are counted.
        weight_sources: In training, the keys that the step needs in the state's `mean_weights`.
    """

    values: list[jax.Array]
    readings: list[Reading]
    preds: Preds
    states: States
    keys: tuple[tuple[str, int, int], ...] = static()
    scored: tuple[Scored, ...] = static()
    finite: jax.Array | None = None
    applied: jax.Array | None = None
    fault: jax.Array | None = None
    weight_sources: tuple[str, ...] = static(default=())

    @classmethod
    def of(
        cls, figures: Mapping[str, Figure], preds: Preds, states: States, scored: tuple[Scored, ...]
    ) -> Self:
        """A report in which figures that share a reading share its sums."""
        readings = list(dict.fromkeys(figure.reading for figure in figures.values()))
        keys = tuple((key, readings.index(f.reading), f.place) for key, f in figures.items())
        return cls(
            [figure.value for figure in figures.values()], readings, preds, states, keys, scored
        )

    def figures(self) -> dict[str, Figure]:
        return {
            key: Figure(value, self.readings[index], place)
            for value, (key, index, place) in zip(self.values, self.keys, strict=True)
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reports(Report):
    """The reports of an ensemble's members. `values` are the stacked leaves of those reports.

    Attributes:
        each: The structure of each member's report.
        kinds: One member for each kind of program among them.
        finite: In training, whether any member is left that has not diverged.
        live: In training, which members took this step.
        failed: Which of those diverged in it.
    """

    each: tuple[Any, ...] = static(default=())
    kinds: tuple[int, ...] = static(default=())
    live: jax.Array | None = None
    failed: jax.Array | None = None


def figures_of(readings: Mapping[str, Reading]) -> dict[str, Figure]:
    """A figure for each reading, or for each leaf of one whose result is a pytree."""
    figures: dict[str, Figure] = {}
    for name, reading in readings.items():
        values = by_path(reading.value(), name if reading.keys is None else "")
        for place, (key, value) in enumerate(values.items()):
            # A copy, even if two give the same array.
            figures[unused_name(key, figures)] = Figure(jnp.array(value), reading, place)
    return figures
