"""Layers that slide a window over `(batch, *space, channels)`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

from adapters._core.errors import check_choice, check_count
from adapters._core.trees import as_float
from adapters.nn._layers import LECUN_NORMAL, Initializer, weight, with_axes
from adapters.nn._module import Module, label_of

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | tuple[int, int]]

_LAYOUT = "(batch, *space, channels)"


def _checked_sizes(argument: str, sizes: Sizes) -> Sizes:
    if isinstance(sizes, Sequence):
        return tuple(check_count(argument, size) for size in sizes)
    return check_count(argument, sizes)


def _checked_padding(padding: Padding) -> Padding:
    if not isinstance(padding, str):
        return padding
    check_choice("padding", padding.upper(), ("SAME", "VALID"))
    return padding.upper()


def _per_axis(module: Module, argument: str, x: jax.Array) -> tuple[Any, ...]:
    """One of the module's settings, with an entry for each spatial axis of `x`."""
    value, axes = getattr(module, argument), x.ndim - 2
    if not isinstance(value, Sequence):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(
            f"{label_of(module)} has {argument}={value}, but its input of shape {x.shape}, read as "
            f"{_LAYOUT}, has {axes} spatial axes. If channels are missing, pass x[..., None]."
        )
    return tuple(value)


def _pads(
    module: "Conv | _Pool", x: jax.Array, window: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """The padding before and after each spatial axis."""
    space = x.shape[1:-1]
    if isinstance(module.padding, str):
        pads = jax.lax.padtype_to_pads(space, window, strides, module.padding)
    else:
        sizes = _per_axis(module, "padding", x)
        pads = [(p[0], p[1]) if isinstance(p, Sequence) else (p, p) for p in sizes]
    if any(size + sum(pad) < w for size, pad, w in zip(space, pads, window, strict=True)):
        raise ValueError(
            f"{label_of(module)} has a window of {tuple(window)}, which does not fit in its input "
            f"of shape {x.shape}. Use a smaller window or padding='SAME'."
        )
    return list(pads)


class Conv(Module):
    """A convolution over `(batch, *space, channels)`, with any number of spatial axes.

    An integer size stands for all spatial axes; a sequence gives one for each.

    Args:
        features: The number of output channels.
        kernel_size: The size of the window.
        strides: The step between windows.
        padding: "SAME", "VALID", a size, or a `(before, after)` pair for each axis.
        dilation: The step between the elements of a window.
        groups: The number of groups of channels that are convolved apart.
        use_bias: Whether to add a bias.
        kernel_init: A function of `(key, shape)`; by default LeCun normal.
        bias_init: The same for the bias; by default zeros.
        name: Its name in paths.
    """

    def __init__(
        self,
        features: int,
        kernel_size: Sizes,
        *,
        strides: Sizes = 1,
        padding: Padding = "SAME",
        dilation: Sizes = 1,
        groups: int = 1,
        use_bias: bool = True,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = initializers.zeros,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.features = check_count("features", features)
        self.kernel_size = _checked_sizes("kernel_size", kernel_size)
        self.strides = _checked_sizes("strides", strides)
        self.padding = _checked_padding(padding)
        self.dilation = _checked_sizes("dilation", dilation)
        self.groups, self.use_bias = check_count("groups", groups), use_bias
        self.kernel_init, self.bias_init = kernel_init, bias_init

    def call(self, x: Any) -> jax.Array:
        x = with_axes(self, x, 3, _LAYOUT)
        size, strides = _per_axis(self, "kernel_size", x), _per_axis(self, "strides", x)
        dilation = _per_axis(self, "dilation", x)
        if x.shape[-1] % self.groups or self.features % self.groups:
            raise ValueError(
                f"{label_of(self)} has groups={self.groups}, which must divide both its "
                f"{x.shape[-1]} input channels and its {self.features} features."
            )
        shape = (*size, x.shape[-1] // self.groups, self.features)
        kernel = weight(self, "kernel", self.kernel_init, shape)
        reach = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
        last, dtype = x.ndim - 1, jnp.result_type(x, kernel)
        data_axes, kernel_axes = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
        y = jax.lax.conv_general_dilated(
            x.astype(dtype),
            kernel.astype(dtype),
            strides,
            _pads(self, x, reach, strides),
            rhs_dilation=dilation,
            dimension_numbers=jax.lax.ConvDimensionNumbers(data_axes, kernel_axes, data_axes),
            feature_group_count=self.groups,
        )
        if self.use_bias:
            y = y + jnp.broadcast_to(weight(self, "bias", self.bias_init, y.shape[-1:]), y.shape)
        return y


class _Pool(Module):
    def __init__(
        self,
        window: Sizes,
        *,
        strides: Sizes | None = None,
        padding: Padding = "VALID",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.window = _checked_sizes("window", window)
        self.strides = self.window if strides is None else _checked_sizes("strides", strides)
        self.padding = _checked_padding(padding)

    def _reduce(self, x: jax.Array, start: Any, operation: Any) -> jax.Array:
        window, strides = _per_axis(self, "window", x), _per_axis(self, "strides", x)
        pads = [(0, 0), *_pads(self, x, window, strides), (0, 0)]
        start = np.array(start, x.dtype)
        return jax.lax.reduce_window(x, start, operation, (1, *window, 1), (1, *strides, 1), pads)


class MaxPool(_Pool):
    """The largest value in each window of `(batch, *space, channels)`.

    Args:
        window: Its size: an integer for all spatial axes, or one for each.
        strides: The step between windows; by default, the window's size.
        padding: "SAME", "VALID", a size, or a `(before, after)` pair for each axis.
        name: Its name in paths.
    """

    def call(self, x: Any) -> jax.Array:
        x = with_axes(self, x, 3, _LAYOUT)
        if x.dtype == bool:
            return self._reduce(x, False, jax.lax.max)
        lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
        return self._reduce(x, lowest, jax.lax.max)


class AvgPool(_Pool):
    """The mean of each window of `(batch, *space, channels)`. Padding counts as zeros.

    Args:
        window: Its size: an integer for all spatial axes, or one for each.
        strides: The step between windows; by default, the window's size.
        padding: "SAME", "VALID", a size, or a `(before, after)` pair for each axis.
        name: Its name in paths.
    """

    def call(self, x: Any) -> jax.Array:
        x = with_axes(self, x, 3, _LAYOUT)
        mean = self._reduce(as_float(x), 0, jax.lax.add) / math.prod(_per_axis(self, "window", x))
        return mean.astype(jnp.result_type(x, float))
