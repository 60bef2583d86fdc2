"""The loss scale that float16 needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.trees import Params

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
