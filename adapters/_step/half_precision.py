"""The loss scale that float16 needs."""

from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.paths import by_path, map_by_path
from adapters._core.trees import Params, is_narrow, widen

_FIRST, _LOWEST = 2**15, 2.0**-14
_STEPS_BEFORE_GROWTH = 2000


class LossScale(NamedTuple):
    """A factor that lifts small gradients into the range of float16."""

    factor: jax.Array
    good_steps: jax.Array

    @classmethod
    def start(cls) -> "LossScale":
        return cls(jnp.float32(_FIRST), jnp.int32(0))

    @property
    def can_fall(self) -> jax.Array:
        return self.factor > _LOWEST

    def adjust(self, overflowed: jax.Array, grads: Params) -> "LossScale":
        """Halve after an overflow, and double after a long run without one.

        A gradient that is NaN for another reason halves it too. So that this cannot sink it, the
        run is shorter, below the first scale, the smaller the scaled gradients are.
        """
        sizes = [jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(grads)]
        largest = self.factor * jnp.array(sizes, float).max(initial=0)
        wait = jnp.where(self.factor < _FIRST, largest, jnp.inf)
        grow = ~overflowed & (self.good_steps + 1 >= jnp.minimum(wait, _STEPS_BEFORE_GROWTH))
        factor = jnp.where(overflowed, self.factor / 2, self.factor * (1 + grow))
        good_steps = jnp.where(overflowed | grow, 0, self.good_steps + 1)
        return LossScale(jnp.clip(factor, _LOWEST, 2.0**24), good_steps)


# Weights that are held in 16 bits, and the remainders that make them as exact as float32.
#
# In bfloat16, 1 - 0.001 is 1. So the optimizer works on `weight + remainder`, in float32, and what
# the weight cannot hold of the result is kept for the next update.


Remainders = dict[str, jax.Array] | None


def start(params: Params, trainable: Collection[str]) -> Remainders:
    narrow = {p: a for p, a in by_path(params).items() if p in trainable and is_narrow(a)}
    return jax.tree.map(jnp.zeros_like, widen(narrow)) or None


def exact(params: Params, remainders: Remainders) -> Params:
    """The params with their remainders added."""
    if not remainders:
        return params
    return map_by_path(lambda p, a: widen(a) + remainders[p] if p in remainders else a, params)


def split(exact: Params, like: Params, remainders: Remainders) -> tuple[Params, Remainders]:
    """The inverse of `exact`: params in the dtypes of `like`, and new remainders."""
    if not remainders:
        return exact, remainders
    wide, old = by_path(exact), by_path(like)
    # Without the barrier, the compiler may skip a cast down that is followed by a cast up.
    held = jax.lax.optimization_barrier({p: wide[p].astype(old[p].dtype) for p in remainders})
    left = {p: jnp.nan_to_num(wide[p] - widen(a), nan=0) for p, a in held.items()}
    return map_by_path(held.get, exact), left
