"""The operations of `torch.nn` in JAX, under the conventions of `tensor_ops`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from adapters._core.devices import on_cpu
from adapters._core.trees import widen
from adapters._wrappers.attention import suits_cudnn
from adapters.backends.torch.tensor_ops import OPERATIONS, F, X, operation, rows_at

Sizes = Sequence[int]

_FEW_TAPS = 25  # Each is compiled on its own.

# Activations

OPERATIONS |= {
    "relu": lambda x: jax.nn.relu(x),
    "silu": lambda x: jax.nn.silu(x),
    "log_sigmoid": lambda x: jax.nn.log_sigmoid(widen(x)),
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, slope * x),
    "hardtanh": lambda x, low, high: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "_softmax": lambda x, axis: jax.nn.softmax(widen(x), axis if x.ndim else ()),
    "_log_softmax": lambda x, axis: jax.nn.log_softmax(widen(x), axis if x.ndim else ()),
}


@operation("gelu")
def _gelu(x: X, *, approximate: str) -> X:
    x = widen(x)
    return jax.nn.gelu(x) if approximate == "tanh" else 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


@operation("elu")
def _elu(x: X, alpha: float, scale: float, input_scale: float) -> X:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))


@operation("softplus")
def _softplus(x: X, beta: float, threshold: float) -> X:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


@operation("native_dropout")
def _dropout(x: X, rate: float, training: bool | None, *, rng: X) -> Sequence[X]:
    if training is False or not rate:
        return [x]
    kept = _bernoulli(rng, 1 - rate, x.shape)
    return [jnp.where(kept, widen(x) * (1 / (1 - rate) if rate < 1 else 0), 0).astype(x.dtype)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bernoulli(key: X, odds: float, shape: tuple[int, ...]) -> X:
    """A mask from a keyed hash of each place: MurmurHash3's finalizer, twice.

    With JAX's own bits, dropout takes a quarter of a transformer's step on a CPU. The checks of
    the mode know a mask by this function's name, which is that of the one in `jax.random`.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.bits(key, (2,), jnp.uint32):
        bits ^= word
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
        bits ^= bits >> 16
    return bits < np.uint32(min(odds * 2**32, 2**32 - 1))


# Layers with weights


@operation("linear")
def _linear(x: X, weight: X, bias: X | None = None) -> X:
    out = lax.dot_general(x, weight, (([x.ndim - 1], [weight.ndim - 1]), ([], [])))
    return out if bias is None else out + bias


@operation("embedding")
def _embedding(table: X, ids: X, padding: int) -> X:
    rows = rows_at(table, ids)
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


@operation("embedding_bag")
def _embedding_bag(
    table: X,
    ids: X,
    starts: X,
    by_frequency: bool,
    mode: int,
    factors: X | None,
    has_end: bool,
    padding: int | None = None,
) -> Sequence[X]:
    """`mode` is 0 for each bag's sum, 1 for its mean and 2 for its maximum."""
    if by_frequency:
        raise NotImplementedError("with scale_grad_by_freq=")
    count, rows = starts.shape[0] - has_end, rows_at(table, ids)
    bags = jnp.searchsorted(starts, jnp.arange(ids.shape[0]), "right") - 1
    bags = bags if padding is None else jnp.where(ids == padding % table.shape[0], count, bags)
    sizes = jax.ops.segment_sum(jnp.ones_like(ids), bags, count)[:, None]
    if mode == 2:
        return [jnp.where(sizes > 0, jax.ops.segment_max(rows, bags, count), 0)]
    sums = jax.ops.segment_sum(rows if factors is None else rows * factors[:, None], bags, count)
    return [sums / jnp.maximum(sizes, 1) if mode else sums]


@operation("bilinear")
def _bilinear(a: X, b: X, weight: X, bias: X | None) -> X:
    out = jnp.einsum("...i,oij,...j->...o", a, weight, b)
    return out if bias is None else out + bias


def _each(sizes: Sizes, rank: int) -> list[int]:
    return list(sizes) * (rank // len(sizes))


def _channels_last(f: F) -> F:
    """Give a function its first argument with the channels last, and move its result's back.

    Only that layout is fast on a CPU. The compiler cancels the moves between two such operations.
    """

    @functools.wraps(f)
    def moved(x: X, *arguments: Any) -> Any:
        result = f(jnp.moveaxis(x, 1, -1), *arguments)
        if isinstance(result, list):
            return [jnp.moveaxis(result[0], -1, 1), *result[1:]]
        return jnp.moveaxis(result, -1, 1)

    return cast(F, moved)


@operation("convolution")
@_channels_last
def _convolution(
    x: X,
    weight: X,
    bias: X | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> X:
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (_each(s, rank) for s in (stride, padding, dilation, extra))
    margins, spread = [(size, size) for size in padding], None
    if transposed:
        reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        margins = [(r - p, r - p + e) for r, p, e in zip(reach, padding, extra, strict=True)]
        stride, spread = [1] * rank, stride
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), range(2, 2 + rank))
    # On a CPU, XLA's grouped convolutions are 5 to 20 times as slow as these other forms.
    if groups > 1 and on_cpu() and weight.shape[1] > 1:
        blocks = jnp.eye(groups, dtype=weight.dtype).repeat(weight.shape[0] // groups, 0)
        weight = jnp.einsum("og,oi...->ogi...", blocks, weight)
        weight, groups = weight.reshape(len(blocks), -1, *weight.shape[3:]), 1
    if groups == len(weight) > 1 and on_cpu() and not transposed and weight[0].size <= _FEW_TAPS:
        sizes = x.shape[1:-1], weight.shape[2:], stride, padding, dilation, [False] * rank
        out = _depthwise(x, weight, list(map(_Window, *sizes)))
    else:
        image = 0, rank + 1, *range(1, rank + 1)
        layout = lax.ConvDimensionNumbers(image, tuple(range(rank + 2)), image)
        out = lax.conv_general_dilated(x, weight, stride, margins, spread, dilation, layout, groups)
    return out if bias is None else out + bias


def _depthwise(x: X, weight: X, windows: Sequence["_Window"]) -> X:
    padded = jnp.pad(widen(x), [(0, 0), *(one.margins for one in windows), (0, 0)])
    taps = zip(
        itertools.product(*(one.taps for one in windows)),
        weight.reshape(len(weight), -1).T,
        strict=True,
    )
    return functools.reduce(jnp.add, (padded[:, *tap] * factors for tap, factors in taps))


@operation("scaled_dot_product_attention")
def _attention(
    query: X,
    key: X,
    value: X,
    mask: X | None,
    rate: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    rng: X,
) -> X:
    if enable_gqa:
        key, value = (a.repeat(query.shape[-3] // a.shape[-3], -3) for a in (key, value))
    # cuDNN has no dropout here, and may give an added bias no gradient.
    is_plain = not rate and query.ndim == key.ndim == 4 and (mask is None or mask.dtype == bool)
    if is_plain and (not is_causal or query.shape == key.shape):
        by_position = query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2)
        if suits_cudnn(*by_position, is_masked=mask is not None):
            return _fused_attention(by_position, mask, is_causal, scale)
    scores = widen(jnp.einsum("...qd,...kd->...qk", query, key))
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if mask is not None:  # A query that may attend to nothing gives 0.
        is_open = (mask if mask.dtype == bool else mask != -jnp.inf).any(-1, keepdims=True)
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
        scores = jnp.where(is_open, scores, 0)
    [weights] = _dropout(jax.nn.softmax(scores), rate, True, rng=rng)
    out = weights.astype(value.dtype) @ value
    return out if mask is None else jnp.where(is_open, out, 0)


def _fused_attention(operands: Sequence[X], mask: X | None, is_causal: bool, scale: Any) -> X:
    options: Any = {"scale": scale, "is_causal": is_causal, "implementation": "cudnn"}
    query, key, value = operands
    if mask is None:
        return jax.nn.dot_product_attention(query, key, value, **options).swapaxes(1, 2)
    least = len(query), 1, query.shape[1], key.shape[1]
    mask = jnp.broadcast_to(mask, np.broadcast_shapes(mask.shape, least))
    is_open = mask.any(-1, keepdims=True)
    out = jax.nn.dot_product_attention(query, key, value, mask=mask | ~is_open, **options)
    return jnp.where(is_open, out.swapaxes(1, 2), 0)


@operation("adapters::recurrent")
def _recurrent(
    kind: str,
    x: X,
    first: Sequence[X],
    weights: Sequence[X],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    rng: X,
) -> Sequence[X]:
    """An RNN, GRU or LSTM. It gives its outputs, and then each part of its last state."""
    x, ways, lasts = x.swapaxes(0, 1) if batch_first else x, 1 + bidirectional, []
    count = len(weights) // (layers * ways)
    for layer in range(layers):
        if layer:
            [x] = _dropout(x, rate, training, rng=jax.random.fold_in(rng, layer))
        outputs = []
        for place in range(layer * ways, (layer + 1) * ways):
            of_input, of_state, *rest = weights[place * count : (place + 1) * count]
            biases: Sequence[Any] = rest[:2] if has_biases else (None, None)
            step = functools.partial(_cell, kind, of_state, biases[1], rest[2 * has_biases :])
            state, inputs = [part[place] for part in first], _linear(x, of_input, biases[0])
            state, out = lax.scan(step, state, inputs, reverse=bool(place % ways))
            outputs.append(out)
            lasts.append(state)
        x = jnp.concatenate(outputs, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*lasts, strict=True))]


def _cell(
    kind: str, weight: X, bias: X | None, projection: Sequence[X], state: list[X], given: X
) -> tuple[list[X], X]:
    own, sigmoid = _linear(state[0], weight, bias), jax.nn.sigmoid
    if kind == "lstm":
        admit, forget, new, show = jnp.split(given + own, 4, -1)
        cell = sigmoid(forget) * state[1] + sigmoid(admit) * jnp.tanh(new)
        out = sigmoid(show) * jnp.tanh(cell)
        state = [_linear(out, *projection) if projection else out, cell]
    elif kind == "gru":
        (reset, keep, new), others = jnp.split(given, 3, -1), jnp.split(own, 3, -1)
        new = jnp.tanh(new + sigmoid(reset + others[0]) * others[2])
        state = [new + sigmoid(keep + others[1]) * (state[0] - new)]
    else:
        state = [(jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(given + own)]
    return state, state[0]


# Normalization


def _moments(x: X, axes: Sequence[int]) -> tuple[X, X]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _standardized(x: X, axes: Sequence[int], eps: float) -> X:
    mean, variance = _moments(x := widen(x), axes)
    return (x - mean) * lax.rsqrt(variance + eps)


def _affine(x: X, weight: X | None, bias: X | None) -> X:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@operation("layer_norm")
def _layer_norm(x: X, shape: Sizes, weight: X | None, bias: X | None, eps: float) -> X:
    return _affine(_standardized(x, range(-len(shape), 0), eps), weight, bias)


@operation("group_norm")
@_channels_last
def _group_norm(x: X, groups: int, weight: X | None, bias: X | None, eps: float) -> X:
    grouped = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups)
    return _affine(_standardized(grouped, [1, 3], eps).reshape(x.shape), weight, bias)


@operation("_native_batch_norm_legit")
@_channels_last
def _batch_norm_without_statistics(
    x: X, weight: X | None, bias: X | None, training: bool, momentum: float, eps: float
) -> list[X]:
    return [_affine(_standardized(x, range(x.ndim - 1), eps), weight, bias)]


@operation("_native_batch_norm_legit_no_training")
def _batch_norm_in_inference(
    x: X, weight: X | None, bias: X | None, mean: X, variance: X, momentum: float, eps: float
) -> list[X | None]:
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:1]


@operation("_native_batch_norm_legit_functional")
@_channels_last
def _batch_norm(
    x: X,
    weight: X | None,
    bias: X | None,
    mean: X,
    variance: X,
    training: bool,
    momentum: float,
    eps: float,
) -> list[X | None]:
    """It gives the output, two values that only PyTorch's derivative needs, and the statistics."""
    x, *used = widen([x, mean, variance])
    new = used
    if training:
        used = [one.ravel() for one in _moments(x, range(x.ndim - 1))]
        count = x.size // x.shape[-1]
        seen = lax.stop_gradient([used[0], used[1] * (count / (count - 1))])
        new = [old + momentum * (own - old) for old, own in zip(new, seen, strict=True)]
    return [_affine((x - used[0]) * lax.rsqrt(used[1] + eps), weight, bias), None, None, *new]


# Pooling and resizing


def _pooling(rank: int, f: Callable[..., Any]) -> Callable[..., Any]:
    """`f(x, windows, *options)` as an operation on a batch or on one example."""

    def pool(x: X, size: Sizes, step: Sizes, pad: Sizes, *options: Any) -> Any:
        gap, ceil, *options = options if isinstance(options[0], list) else ([1], *options)  # type: ignore[assignment]
        sizes = (_each(one, rank) for one in (size, step or size, pad, gap))
        windows = list(map(_Window, x.shape[-rank:], *sizes, [ceil] * rank))
        result = f(jnp.moveaxis(x, -rank - 1, -1), windows, *options)
        return jax.tree.map(lambda one: jnp.moveaxis(one, -1, -rank - 1), result)

    return pool


class _Window(NamedTuple):
    """A pooling along one axis."""

    length: int
    size: int
    step: int
    pad: int
    gap: int
    ceil: bool

    @property
    def starts(self) -> range:
        """Where each window begins in the padded axis. None begins in the padding at its end."""
        last = self.length + 2 * self.pad - self.reach + self.ceil * (self.step - 1)
        return range(0, min(last + 1, self.length + self.pad), self.step)

    @property
    def reach(self) -> int:
        return self.gap * (self.size - 1) + 1

    @property
    def taps(self) -> list[slice]:
        """For each place in a window, the slice of the padded axis that all windows have there."""
        places = range(0, self.reach, self.gap)
        return [slice(at, at + self.starts[-1] + 1, self.step) for at in places]

    @property
    def margins(self) -> tuple[int, int]:
        return self.pad, max(self.starts[-1] + self.reach - self.length - self.pad, 0)


def _reduced(x: X, windows: Sequence[_Window], first: Any, f: Callable[[X, X], X]) -> X:
    before = [(1, 1, (0, 0))] * (x.ndim - len(windows) - 1)
    axes = [*before, *((w.size, w.step, w.margins) for w in windows), (1, 1, (0, 0))]
    return lax.reduce_window(x, first, f, *zip(*axes, strict=True))


def _max_and_places(x: X, windows: Sequence[_Window]) -> Sequence[X]:
    """Axis by axis from the last, so that of equal values the first wins."""
    shape = x.shape[-len(windows) - 1 : -1]
    places = jnp.broadcast_to(jnp.arange(math.prod(shape)).reshape(*shape, 1), x.shape)
    for axis, window in reversed(list(enumerate(windows, x.ndim - len(windows) - 1))):
        margins = [(*window.margins, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        both = lax.pad(x, jnp.array(-np.inf, x.dtype), margins), lax.pad(places, 0, margins)
        (x, places), *others = (
            [lax.slice_in_dim(one, tap.start, tap.stop, tap.step, axis) for one in both]
            for tap in window.taps
        )
        for other, its_places in others:
            wins = (other > x) | jnp.isnan(other)
            x, places = jnp.where(wins, other, x), jnp.where(wins, its_places, places)
    return x, places


def _max_pool(x: X, windows: Sequence[_Window]) -> X:
    """For small windows, the derivative of `reduce_window` is several times slower."""
    if all(one.gap == 1 for one in windows) and max(one.size for one in windows) > 4:
        return _reduced(x, windows, -np.inf, lax.max)
    return _max_and_places(x, windows)[0]


def _average_pool(x: X, windows: Sequence[_Window], counts_pad: bool, divisor: int | None) -> X:
    counts = np.ones((), np.float32)
    for one in windows:
        starts, beyond = np.array(one.starts) - one.pad, one.pad * counts_pad
        inside = np.minimum(starts + one.size, one.length + beyond) - np.maximum(starts, -beyond)
        counts = np.multiply.outer(counts, inside)
    return _reduced(widen(x), windows, 0.0, lax.add) / (divisor or counts[..., None])


def _adaptive_pool(reduce: Callable[..., X]) -> Callable[..., X]:
    def pool(x: X, sizes: Sizes) -> X:
        x = widen(x)
        for axis, count in enumerate(sizes, x.ndim - len(sizes)):
            length = x.shape[axis]
            if length % count == 0:
                x = reduce(x.reshape(*x.shape[:axis], count, -1, *x.shape[axis + 1 :]), axis + 1)
            else:
                ends = [
                    (at * length // count, -(-(at + 1) * length // count)) for at in range(count)
                ]
                parts = (lax.slice_in_dim(x, *two, axis=axis) for two in ends)
                x = jnp.stack([reduce(part, axis) for part in parts], axis)
        return x

    return pool


def _first_max(x: X, axis: int) -> X:
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis).squeeze(axis)


def _adaptive_max_pool(x: X, sizes: Sizes) -> Sequence[X]:
    """From the last axis on, so that of equal values the first gets the gradient."""
    for axis in range(1, len(sizes) + 1):
        x = _adaptive_pool(_first_max)(x.swapaxes(-axis, -1), [sizes[-axis]]).swapaxes(-axis, -1)
    return [x]


def _resize(name: str) -> Callable[..., X]:
    """Resizing is linear along each axis, so PyTorch's result for unit vectors is its matrix."""

    def resized(x: X, sizes: Sizes | None, *rest: Any) -> X:
        *options, factors = rest
        for axis in range(2, x.ndim):
            # The other axes have a length of 2 and keep it. With 1, antialiasing goes wrong.
            def alone(values: Any, others: int, axis: int = axis) -> Any:
                return values and [v if a == axis else others for a, v in enumerate(values, 2)]

            length, resize = x.shape[axis], getattr(torch.ops.aten, name).vec
            units = torch.eye(length, device="cpu").view(length, 1, *alone(x.shape[2:], 1))
            units = units.expand(length, 1, *alone(x.shape[2:], 2))
            spread = resize(units, alone(sizes, 2), *options, alone(factors, 1)).movedim(axis, 1)
            matrix = spread.flatten(2)[..., 0].numpy()
            times = matrix.shape[1] // len(matrix)
            if np.array_equal(matrix, np.eye(len(matrix)).repeat(times, 1)):
                x = x.repeat(times, axis)
            else:
                x = jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0), precision="highest"), -1, axis)
        return x

    return resized


for _rank in (2, 3):
    OPERATIONS |= {
        f"max_pool{_rank}d": _pooling(_rank, _max_pool),
        f"max_pool{_rank}d_with_indices": _pooling(_rank, _max_and_places),
        f"avg_pool{_rank}d": _pooling(_rank, _average_pool),
        f"adaptive_max_pool{_rank}d": _adaptive_max_pool,
    }
OPERATIONS |= {f"adaptive_avg_pool{rank}d": _adaptive_pool(jnp.mean) for rank in (1, 2, 3)}
_RESIZES = """
    upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
OPERATIONS |= {name: _resize(name) for name in _RESIZES.split()}
