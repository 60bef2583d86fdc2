"""The loss scale that float16 needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_STEPS_BEFORE_GROWTH = 2000


class LossScale(NamedTuple):
    """A factor that lifts small gradients into the range of float16."""

    factor: jax.Array
    good_steps: jax.Array

    @classmethod
    def start(cls) -> "LossScale":
        return cls(jnp.float32(2**15), jnp.int32(0))

    def adjust(self, overflowed: jax.Array) -> "LossScale":
        """Halve after an overflow, and double after a long run without one."""
        grow = ~overflowed & (self.good_steps + 1 >= _STEPS_BEFORE_GROWTH)
        factor = jnp.where(overflowed, self.factor / 2, self.factor * (1 + grow))
        good_steps = jnp.where(overflowed | grow, 0, self.good_steps + 1)
        return LossScale(jnp.clip(factor, 2.0**-14, 2.0**24), good_steps)
