"""Computing in 16 bits with float32 weights, and the loss scale that float16 needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter, OutputStates, Wrapper
from adapters._core.trees import cast_floats, cast_like, widen

CHOICES = (None, "float32", "bfloat16", "float16")
_STEPS_BEFORE_GROWTH = 2000


class HalfPrecision(Wrapper):
    """Casts params and inputs down, and predictions back up. States keep their dtypes."""

    def __init__(self, inner: Adapter, dtype: str) -> None:
        super().__init__(inner)
        self._dtype = dtype

    def apply(
        self, params: Any, states: Any, training: bool, rng: jax.Array
    ) -> Callable[..., OutputStates]:
        def call(*args: Any, **kwargs: Any) -> OutputStates:
            half, args, kwargs = cast_floats((params, args, kwargs), self._dtype)
            out = self.inner.apply(half, states, training, rng)(*args, **kwargs)
            return OutputStates(widen(out.preds), params, cast_like(out.states, states))

        return call

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: HalfPrecision(stage, self._dtype) for name, stage in super().stages.items()}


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
