"""The one weighting rule: every loss and metric is `sum(w * value) / sum(w)`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.trees import PyTree, as_float, is_array, shapes_of, static
from adapters._scoring.sums import Fold, Summed, ratio

ROWS, ROW_WEIGHTS = "rows", "row_weights"
OWN = "own"  # The `source` of weights that a loss returned, until its term has a name.


class Masked(NamedTuple):
    """Values of which only those under a true `mask` count."""

    values: PyTree
    mask: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    """The two sums of a weighted mean.

    `basis` is `ROWS` or `ROW_WEIGHTS` when `weight` is known to be the batch's row count or the
    sum of its row weights. Terms with one basis can share one accumulated gradient.
    A term that `is_penalty` has no labels and no value for each weight, so weights do not apply.
    If they do, `count` says how many are not 0, and `source` where they come from.
    """

    total: PyTree
    weight: Any
    basis: str | None = static(default=None)
    is_penalty: bool = static(default=False)
    is_weight_decay: bool = static(default=False)
    count: Any = None
    source: str | None = static(default=None)

    def replace(self, **changes: Any) -> "Weighted":
        return dataclasses.replace(self, **changes)

    def mean(self) -> Any:
        """The weighted mean. With no weight it is 0 inside a step, and NaN in the logs."""
        return math.nan if self.is_empty else ratio(self.total, self.weight)

    @property
    def is_empty(self) -> bool:
        """Whether these are totals on the host, in which nothing was scored."""
        return isinstance(self.weight, float) and not self.weight

    def for_logs(self) -> "Weighted":
        """The two sums alone, in a pytree structure that is the same for every batch."""
        return Weighted(self.total, self.weight, is_penalty=self.is_penalty)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BatchSums:
    """What one batch contributes to one loss or metric. If it is `void`, the value is NaN.

    With `keys`, the value is a dict of logs. Beside each key stands whether higher is better.
    What is `gathered` goes to the host, for a fold that is `OnHost`.
    """

    measured: PyTree
    fold: Fold = static()
    higher_is_better: bool | None = static(default=None)
    void: jax.Array | None = None
    keys: tuple[tuple[str, bool | None], ...] | None = static(default=None)
    gathered: PyTree = None

    @classmethod
    def of(cls, *terms: Weighted, higher_is_better: bool | None = None) -> "BatchSums":
        """For the sum of these terms' means."""
        return cls([term.for_logs() for term in terms], SUM_OF_MEANS, higher_is_better)

    def direction(self, key: str) -> bool | None:
        return dict(self.keys or ()).get(key, self.higher_is_better)

    def value(self) -> PyTree:
        """The value for this batch alone."""
        fold, measured = self.fold, self.measured
        if isinstance(fold, Summed):
            return self.voided(fold.result(measured))
        return fold.finish(fold.merge(fold.start(shapes_of(measured)), measured), measured)

    def voided(self, tree: PyTree) -> PyTree:
        if (void := self.void) is None:
            return tree
        return jax.tree.map(lambda leaf: jnp.where(void, jnp.nan, leaf), tree)


def _sum_of_means(terms: Sequence[Weighted]) -> Any:
    """A term with no weight adds nothing. Penalties alone would pass for a perfect loss."""
    are_empty = [term.is_empty for term in terms if not term.is_penalty]
    if are_empty and all(are_empty):
        return math.nan
    return sum(term.mean() for term in terms if not term.is_empty)


SUM_OF_MEANS = Summed(_sum_of_means)


def count_dtype(size: int) -> Any:
    """A dtype that counts to `size` exactly; floats where they do, as they add up more cheaply."""
    return jnp.float32 if size <= 2**24 else jnp.int32


def count_scored(weights: jax.Array) -> jax.Array:
    return (weights != 0).sum(dtype=float)


def weights_fit(weights: PyTree, shape: tuple[int, ...]) -> bool:
    """Whether weights broadcast to `shape` from the row axis on, apart from last axes of 1."""
    own = jnp.asarray(weights).shape
    padded = (*shape, *[1] * len(own))
    return all(have in (want, 1) for have, want in zip(own, padded, strict=False))


def takes_weights(weights: PyTree, shape: tuple[int, ...], rows: int) -> bool:
    """Whether values of this shape have one or more for each of these weights."""
    return shape[:1] == (rows,) and is_array(weights) and weights_fit(weights, shape)


def spread(label: str, sample_weight: PyTree, shape: tuple[int, ...]) -> jax.Array:
    """One weight for each element of `shape`, from weights per row or per element."""
    if sample_weight is None:
        return jnp.ones(shape, float)
    if not weights_fit(weights := as_float(sample_weight), shape):
        raise ValueError(
            f"{label} gives values of shape {shape}, which sample_weight of shape "
            f"{weights.shape} does not fit. Pass one weight per row, or one per value."
        )
    padded = (*weights.shape, *[1] * len(shape))
    return jnp.broadcast_to(weights.reshape(padded[: len(shape)]), shape)


def weigh(label: str, values: PyTree, sample_weight: PyTree, differentiated: bool) -> Weighted:
    """Sum values that have a row axis.

    A NaN with weight 0 is left out, unless the result is `differentiated`: its gradient would
    still be NaN, and a finite loss would hide that from the guard.
    """
    values, mask = values if isinstance(values, Masked) else (values, None)
    values = jnp.asarray(values)
    per_row = mask is None and values.size == values.shape[0]
    if sample_weight is None:
        dtype = count_dtype(values.size)
        values = values.astype(dtype) if values.dtype == bool else as_float(values)
        if mask is None:
            count = jnp.asarray(values.size, dtype)
            return Weighted(values.sum(), count, ROWS if per_row else None)
        mask = jnp.broadcast_to(mask, values.shape)
        return Weighted(jnp.where(mask, values, 0).sum(), mask.sum(dtype=dtype))
    values, weights = as_float(values), spread(label, sample_weight, values.shape)
    if mask is not None:
        weights, values = weights * mask, jnp.where(mask, values, 0)
    if not differentiated:
        values = jnp.where(weights != 0, values, 0)
    basis = ROW_WEIGHTS if per_row else None
    return Weighted((weights * values).sum(), weights.sum(), basis, count=count_scored(weights))


def weigh_mean(
    value: Any, rows: int, sample_weight: PyTree = None, differentiated: bool = True
) -> Weighted:
    """Sums for a value that is already a batch's mean, under `sample_weight` if that is given."""
    value = as_float(value).mean()
    if sample_weight is None:
        return Weighted(value * rows, jnp.asarray(rows, count_dtype(rows)), ROWS)
    weight = as_float(sample_weight).sum()
    if not differentiated:  # The mean of a batch with no weight is 0 / 0.
        value = jnp.where(weight != 0, value, 0)
    basis = ROW_WEIGHTS if jnp.size(sample_weight) == rows else None
    return Weighted(value * weight, weight, basis, count=count_scored(sample_weight))


def weigh_unlabelled(value: Any, rows: int, weights: PyTree, differentiated: bool) -> Weighted:
    """Sums for a value that ignores the labels, such as a penalty; weights apply if they fit."""
    if (shape := jnp.shape(value))[:1] != (rows,):
        return weigh_mean(value, rows).replace(is_penalty=True)
    if weights is None or takes_weights(weights, shape, rows):
        return weigh("", value, weights, differentiated)
    return weigh("", value, None, differentiated).replace(is_penalty=True)
