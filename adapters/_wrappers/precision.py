"""Computing in 16 bits with float32 weights."""

import jax

from adapters._core.contract import Adapter, Call, OutputStates, Wrapper
from adapters._core.trees import Params, PyTree, States, cast_floats, cast_like, widen

CHOICES = (None, "float32", "bfloat16", "float16")


class HalfPrecision(Wrapper):
    """Casts params and inputs down, and predictions back up. States keep their dtypes."""

    def __init__(self, inner: Adapter, dtype: str) -> None:
        super().__init__(inner)
        self._dtype = dtype

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            half, args, kwargs = cast_floats((params, args, kwargs), self._dtype)
            out = self.inner.apply(half, states, training, rng)(*args, **kwargs)
            return OutputStates(widen(out.preds), params, cast_like(out.states, states))

        return call

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: HalfPrecision(stage, self._dtype) for name, stage in super().stages.items()}
