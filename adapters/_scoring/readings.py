"""What one batch contributes to a figure, and how batches are folded into that figure."""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp

from adapters._core.trees import PyTree, Shapes, shapes_of, static
from adapters._scoring import sums
from adapters._scoring.weighting import sum_of_means


class Fold(Protocol):
    """A way to total what was measured on each batch."""

    def start(self, like: Shapes) -> PyTree:
        """The total before any batch, from the shapes of what one batch measures."""

    def merge(self, total: PyTree, measured: PyTree) -> PyTree:
        """The total after one more batch."""

    def finish(self, total: PyTree, like: Shapes) -> PyTree:
        """The figure, from a total of JAX arrays or of NumPy arrays."""


@dataclasses.dataclass(frozen=True, eq=False)
class Summed:
    """The usual `Fold`: add the batches up, and call `result` on the sums."""

    result: Callable[[PyTree], PyTree]

    def start(self, like: Shapes) -> PyTree:
        return sums.zeros(like)

    def merge(self, total: PyTree, measured: PyTree) -> PyTree:
        return sums.add(total, measured)

    def finish(self, total: PyTree, like: Shapes) -> PyTree:
        return self.result(sums.read(total, like))


SUM_OF_MEANS = Summed(sum_of_means)
"""The fold for a list of `Weighted` terms."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """What one batch contributes to one loss or metric. If it is `void`, the figure is NaN.

    If it has `keys`, its result is a dict of logs in their own right. Beside each key stands
    whether higher is better.
    """

    measured: PyTree
    fold: Fold = static()
    higher_is_better: bool | None = static(default=None)
    void: jax.Array | None = None
    keys: tuple[tuple[str, bool | None], ...] | None = static(default=None)

    def direction(self, key: str) -> bool | None:
        return dict(self.keys or ()).get(key, self.higher_is_better)

    def value(self) -> PyTree:
        """The figure for this batch alone."""
        fold, measured = self.fold, self.measured
        if isinstance(fold, Summed):
            return voided(fold.result(measured), self.void)
        return fold.finish(fold.merge(fold.start(shapes_of(measured)), measured), measured)


def voided(tree: PyTree, void: jax.Array | None) -> PyTree:
    if void is None:
        return tree
    return jax.tree.map(lambda leaf: jnp.where(void, jnp.nan, leaf), tree)
