"""Layers that bring their input to zero mean and unit variance."""

from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.errors import check_number
from adapters._core.trees import as_float
from adapters.nn._layers import with_axes
from adapters.nn._module import Module


class _Norm(Module):
    def __init__(
        self,
        *,
        epsilon: float = 1e-6,
        use_scale: bool = True,
        use_bias: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_number("epsilon", epsilon, finite=False)
        self.epsilon, self.use_scale, self.use_bias = epsilon, use_scale, use_bias

    def _normalize(self, x: jax.Array, mean: jax.Array, var: jax.Array) -> jax.Array:
        def spread(array: jax.Array) -> jax.Array:
            return jnp.broadcast_to(array, x.shape)

        y = (x - spread(mean)) * spread(jax.lax.rsqrt(var + self.epsilon))
        if self.use_scale:
            y = y * spread(self.add_parameter("scale", lambda: jnp.ones(x.shape[-1])))
        if self.use_bias:
            y = y + spread(self.add_parameter("bias", lambda: jnp.zeros(x.shape[-1])))
        # Statistics are taken in float32, but a 16-bit input must not turn the next layer 32-bit.
        return y.astype(jnp.result_type(x, float))


class BatchNorm(_Norm):
    """Normalizes each feature over all other axes in training, and by running averages otherwise.

    Args:
        momentum: The share of a running average that each training step keeps.
        epsilon: Added to the variance.
        use_scale: Whether to learn a factor for each feature.
        use_bias: Whether to learn an offset for each feature.
        name: Its name in paths.
    """

    def __init__(
        self,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(epsilon=epsilon, use_scale=use_scale, use_bias=use_bias, name=name)
        check_number("The momentum of BatchNorm", momentum, 0, 1)
        self.momentum = momentum

    def call(self, x: Any, training: bool) -> jax.Array:
        x = with_axes(self, x, 2, "(batch, ..., features)")
        old_mean = self.add_parameter("mean", lambda: jnp.zeros(x.shape[-1]), trainable=False)
        old_var = self.add_parameter("var", lambda: jnp.ones(x.shape[-1]), trainable=False)
        if not training:
            return self._normalize(x, old_mean, old_var)
        axes = tuple(range(x.ndim - 1))
        mean, var = as_float(x).mean(axes), as_float(x).var(axes)
        self.update_parameter("mean", self.momentum * old_mean + (1 - self.momentum) * mean)
        self.update_parameter("var", self.momentum * old_var + (1 - self.momentum) * var)
        return self._normalize(x, mean, var)


class LayerNorm(_Norm):
    """Normalizes over the last axis.

    Args:
        epsilon: Added to the variance.
        use_scale: Whether to learn a factor for each feature.
        use_bias: Whether to learn an offset for each feature.
        name: Its name in paths.
    """

    def call(self, x: Any) -> jax.Array:
        x = with_axes(self, x, 2, "(batch, ..., features)")
        wide = as_float(x)
        return self._normalize(x, wide.mean(-1, keepdims=True), wide.var(-1, keepdims=True))
