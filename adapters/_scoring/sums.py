"""Running sums that stay exact in 32 bits.

A float32 stops counting at 2**24, and JAX has no 64-bit types by default. So each sum is a
pair whose second part holds what the first one rounded away: about 48 bits in all. The leaves
of a pytree share one vector, which keeps a step to a single small kernel.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.trees import PyTree, Shapes

_MOST = 2**29


class Fold(Protocol):
    """A way to total what was measured on each batch."""

    def start(self, like: Shapes) -> PyTree:
        """The total before any batch, from the shapes of what one batch measures."""

    def merge(self, total: PyTree, measured: PyTree) -> PyTree:
        """The total after one more batch."""

    def finish(self, total: PyTree, like: Shapes) -> PyTree:
        """The metric's value, from a total of JAX arrays or of NumPy arrays."""


@dataclasses.dataclass(frozen=True, eq=False)
class Summed:
    """The usual `Fold`: add the batches up, and call `result` on the sums."""

    result: Callable[[PyTree], PyTree]

    def start(self, like: Shapes) -> PyTree:
        return np.zeros((2, size(like)), jnp.result_type(float))

    def merge(self, total: PyTree, measured: PyTree) -> PyTree:
        if not (leaves := [jnp.ravel(leaf) for leaf in jax.tree.leaves(measured)]):
            return total
        value = jnp.concatenate([leaf.astype(total.dtype) for leaf in leaves])
        high, low = total[0], total[1]
        if any(map(_may_round, leaves)):
            low = low + jnp.concatenate([_rounded_away(leaf, total.dtype) for leaf in leaves])
        rough = high + value
        taken = rough - high
        low = low + ((high - (rough - taken)) + (value - taken))
        low = jnp.where(jnp.isfinite(rough), low, 0)  # An infinite sum stays infinite, not NaN.
        high = rough + low
        return jnp.stack([high, jnp.where(jnp.isfinite(rough), low - (high - rough), 0)])

    def finish(self, total: PyTree, like: Shapes) -> PyTree:
        """`result` gets the sums in the structure of `like`; in float64, from a NumPy array."""
        total = total.astype(np.float64) if isinstance(total, np.ndarray) else total
        flat, stop, parts = total[0] + total[1], 0, []
        leaves, structure = jax.tree.flatten(like)
        for leaf in leaves:
            start, stop = stop, stop + math.prod(leaf.shape)
            parts.append(flat[start:stop].reshape(leaf.shape) if leaf.shape else flat[start])
        return self.result(jax.tree.unflatten(structure, parts))


class Observed(NamedTuple):
    """What the host knows of some steps.

    Attributes:
        seconds: How long their `examples` took, of which the device `waited` some for data.
        gathered: For each call, what its steps left for a metric, stacked. Empty until a pass ends.
        fill: Gives the value that pads the arrays of a path and a dtype.
    """

    examples: float
    seconds: float
    waited: float
    gathered: Sequence[PyTree] = ()
    fill: Callable[[str, Any], float] = lambda path, dtype: 0


class OnHost(Summed):
    """The `Fold` of a metric that sums nothing. `read` gives its value, or None if it has none yet.

    If it `calls_module`, what it gathers comes from a call of its own.
    """

    def __init__(self, read: Callable[[Observed], Any], calls_module: bool = False) -> None:
        super().__init__(lambda _: math.nan)
        self.read, self.calls_module = read, calls_module


PLAIN_SUMS = Summed(lambda sums: sums)


def size(like: Shapes) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(like))


def require_room(who: str, count: int) -> None:
    if count > _MOST:
        raise ValueError(
            f"{who} would keep {count:,} sums, which take {8 * count / 1e9:,.0f} GB, and the limit "
            f"is {_MOST:,}. For many classes, use 'precision', 'recall' or 'f1', which keep three "
            "for each, or give AUC a lower num_thresholds."
        )


def ratio(total: PyTree, weight: Any) -> Any:
    """`total / weight`, or 0 where there is no weight; for NumPy and JAX arrays alike."""
    if isinstance(total, float) and isinstance(weight, float):  # Each epoch's logs: keep it quick.
        return total / weight if weight else total * 0
    return total / (weight + (weight == 0)) * (weight != 0)


def namespace(array: Any) -> Any:
    """`jax.numpy` for totals inside a step, and NumPy, with its float64, for those on the host."""
    return jnp if isinstance(array, jax.Array) else np


def _may_round(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize >= 4


def _rounded_away(leaf: jax.Array, dtype: Any) -> jax.Array:
    if not _may_round(leaf):
        return jnp.zeros(leaf.shape, dtype)
    difference = leaf - leaf.astype(dtype).astype(leaf.dtype)
    return difference.astype(jnp.int32).astype(dtype)  # An unsigned one may have wrapped around.
