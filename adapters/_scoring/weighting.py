"""The one weighting rule: every loss and metric is `sum(w * value) / sum(w)`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.trees import PyTree, as_float, is_array, is_float, static
from adapters._scoring.sums import ratio

ROWS, ROW_WEIGHTS = "rows", "row_weights"
OWN = "own"
"""The `source` of weights that a loss returned, until its term has a name."""
_BUCKET = 256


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
    count: Any = None
    source: str | None = static(default=None)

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


def sum_of_means(terms: Sequence[Weighted]) -> Any:
    """A term with no weight adds nothing. Penalties alone would pass for a perfect loss."""
    scored = [term.is_empty for term in terms if not term.is_penalty]
    if scored and all(scored):
        return math.nan
    return sum(term.mean() for term in terms if not term.is_empty)


def count_dtype(size: int) -> Any:
    """A dtype that counts to `size` exactly; floats where they do, as they add up more cheaply."""
    return jnp.float32 if size <= 2**24 else jnp.int32


def _leading(weights: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
    """`weights` with the rank of `shape`, matched from the row axis on; None if they do not fit."""
    while weights.ndim > len(shape) and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.ndim > len(shape):
        return None
    if any(have not in (want, 1) for have, want in zip(weights.shape, shape, strict=False)):
        return None
    return weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))


def weights_fit(sample_weight: PyTree, shape: tuple[int, ...]) -> bool:
    return _leading(jnp.asarray(sample_weight), shape) is not None


def spread(label: str, sample_weight: PyTree, shape: tuple[int, ...]) -> jax.Array:
    """One weight for each element of `shape`, from weights per row or per element."""
    if sample_weight is None:
        return jnp.ones(shape, float)
    weights = _leading(as_float(sample_weight), shape)
    if weights is None:
        raise ValueError(
            f"{label} gives values of shape {shape}, which sample_weight of shape "
            f"{jnp.shape(sample_weight)} does not fit. Pass one weight per row, or one per value."
        )
    return jnp.broadcast_to(weights, shape)


def tallies(label: str, sample_weight: PyTree, mask: PyTree, shape: tuple[int, ...]) -> jax.Array:
    """What each element of `shape` adds to a count: its weight or 1, and 0 where masked out."""
    if sample_weight is None:
        weights = jnp.ones(shape, count_dtype(math.prod(shape)))
    else:
        weights = spread(label, sample_weight, shape)
    return weights if mask is None else jnp.where(mask, weights, 0)


def weigh(label: str, values: PyTree, sample_weight: PyTree, *, differentiated: bool) -> Weighted:
    """Sum values that have a row axis.

    A NaN with weight 0 is left out, unless the result is `differentiated`: its gradient would
    still be NaN, and a finite loss would hide that from the guard.
    """
    values, mask = values if isinstance(values, Masked) else (values, None)
    values = jnp.asarray(values)
    per_row = mask is None and values.size == values.shape[0]
    if sample_weight is None:
        counter = count_dtype(values.size)
        values = values.astype(counter) if values.dtype == bool else as_float(values)
        if mask is None:
            count = jnp.asarray(values.size, counter)
            return Weighted(values.sum(), count, ROWS if per_row else None)
        mask = jnp.broadcast_to(mask, values.shape)
        return Weighted(jnp.where(mask, values, 0).sum(), mask.sum(dtype=counter))
    values = as_float(values)
    weights = spread(label, sample_weight, values.shape)
    if mask is not None:
        weights, values = weights * mask, jnp.where(mask, values, 0)
    if not differentiated:
        values = jnp.where(weights != 0, values, 0)
    basis = ROW_WEIGHTS if per_row else None
    return Weighted((weights * values).sum(), weights.sum(), basis, count=count_scored(weights))


def weigh_mean(
    value: Any, rows: int, sample_weight: PyTree = None, *, differentiated: bool = True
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


def count_scored(weights: jax.Array) -> jax.Array:
    return (weights != 0).sum(dtype=float)


def takes_weights(sample_weight: PyTree, shape: tuple[int, ...], rows: int) -> bool:
    """Whether values of this shape have one or more for each of these weights."""
    return shape[:1] == (rows,) and is_array(sample_weight) and weights_fit(sample_weight, shape)


def weigh_unlabelled(
    label: str, value: Any, rows: int, sample_weight: PyTree, *, differentiated: bool
) -> Weighted:
    """Sums for a value that ignores the labels, such as a penalty; weights apply if they fit."""
    shape = jnp.shape(value)
    if shape[:1] != (rows,):
        return dataclasses.replace(weigh_mean(value, rows), is_penalty=True)
    if sample_weight is None or takes_weights(sample_weight, shape, rows):
        return weigh(label, value, sample_weight, differentiated=differentiated)
    sums = weigh(label, value, None, differentiated=differentiated)
    return dataclasses.replace(sums, is_penalty=True)


def without_idle_nans(y_true: PyTree, sample_weight: PyTree) -> PyTree:
    """Labels with 1 for each NaN or infinity of weight 0, which would spoil a gradient."""

    def one(labels: Any) -> Any:
        if not is_float(labels) or not weights_fit(sample_weight, labels.shape):
            return labels
        idle = spread("", sample_weight, labels.shape) == 0
        return jnp.where(idle & ~jnp.isfinite(labels), 1, labels)

    return jax.tree.map(one, y_true) if is_array(sample_weight) else y_true


def by_cell(weights: jax.Array, cells: jax.Array, size: int, spare: int = 1) -> jax.Array:
    """The sum of the weights in each cell.

    Added one by one, many weights pile up rounding errors. So they are added in buckets, as many
    as fit in `4 * spare` times their own memory.
    """
    bucket = max(_BUCKET, size // (4 * spare))
    many = weights.size > bucket and is_float(weights)
    return jax.ops.segment_sum(weights, cells, size, bucket_size=bucket if many else None)
