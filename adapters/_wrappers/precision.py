"""Computing in 16 bits with float32 weights."""

from collections.abc import Callable
from typing import Any

import jax

from adapters._core.contract import Adapter, OutputStates, Wrapper
from adapters._core.trees import cast_floats, cast_like, widen

CHOICES = (None, "float32", "bfloat16", "float16")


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
