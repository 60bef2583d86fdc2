"""The one weighting rule: every loss and metric is `sum(w * value) / sum(w)`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.sums import ratio

ROWS, ROW_WEIGHTS = "rows", "row_weights"


class Masked(NamedTuple):
    """Values of which only those under a true `mask` count."""

    values: Any
    mask: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    """The two sums of a weighted mean.

    `basis` is `ROWS` or `ROW_WEIGHTS` when `weight` is known to be the batch's row count or the
    sum of its row weights. Terms with one basis can share one accumulated gradient.
    """

    total: Any
    weight: Any
    basis: str | None = dataclasses.field(default=None, metadata={"static": True})

    def mean(self) -> Any:
        """The weighted mean, or 0 where there is no weight."""
        return ratio(self.total, self.weight)


def as_float(values: Any) -> jax.Array:
    """An array of at least float32."""
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def _leading(weights: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
    """`weights` with the rank of `shape`, matched from the row axis on; None if they do not fit."""
    while weights.ndim > len(shape) and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.ndim > len(shape):
        return None
    if any(have not in (want, 1) for have, want in zip(weights.shape, shape, strict=False)):
        return None
    return weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))


def weights_fit(sample_weight: Any, shape: tuple[int, ...]) -> bool:
    """Whether these weights can be given to values of this shape."""
    return _leading(jnp.asarray(sample_weight), shape) is not None


def spread(label: str, sample_weight: Any, shape: tuple[int, ...]) -> jax.Array:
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


def weigh(label: str, values: Any, sample_weight: Any, *, differentiated: bool) -> Weighted:
    """Sum values that have a row axis.

    A NaN with weight 0 is left out, unless the result is `differentiated`: its gradient would
    still be NaN, and a finite loss would hide that from the guard.
    """
    values, mask = values if isinstance(values, Masked) else (values, None)
    values = as_float(values)
    per_row = mask is None and values.size == values.shape[0]
    if sample_weight is None and mask is None:
        return Weighted(values.sum(), jnp.asarray(values.size), ROWS if per_row else None)
    if sample_weight is None:
        mask = jnp.broadcast_to(mask, values.shape)
        return Weighted(jnp.where(mask, values, 0).sum(), mask.sum())
    weights = spread(label, sample_weight, values.shape)
    if mask is not None:
        weights, values = weights * mask, jnp.where(mask, values, 0)
    if not differentiated:
        values = jnp.where(weights != 0, values, 0)
    return Weighted((weights * values).sum(), weights.sum(), ROW_WEIGHTS if per_row else None)


def weigh_mean(value: Any, rows: int, sample_weight: Any = None) -> Weighted:
    """Sums for a value that is already a batch's mean, under `sample_weight` if that is given."""
    value = as_float(value).mean()
    if sample_weight is None:
        return Weighted(value * rows, jnp.asarray(rows), ROWS)
    weight = as_float(sample_weight).sum()
    basis = ROW_WEIGHTS if jnp.size(sample_weight) == rows else None
    return Weighted(value * weight, weight, basis)


def weigh_unlabelled(
    label: str, value: Any, rows: int, sample_weight: Any, *, differentiated: bool
) -> Weighted:
    """Sums for a value that ignores the labels, such as a penalty; weights apply if they fit."""
    shape = jnp.shape(value)
    if shape[:1] != (rows,):
        return weigh_mean(value, rows)
    if not hasattr(sample_weight, "shape") or not weights_fit(sample_weight, shape):
        sample_weight = None
    return weigh(label, value, sample_weight, differentiated=differentiated)
