"""PyTorch's general operations in JAX, by their ATen names. The others are decomposed into these.

A function takes the operation's arguments by position, and its keyword-only ones by name. `dtype`
is that of the result, which is cast to it afterwards in any case. A function that takes `rng` gets
a key of its own. An argument that a function does not take must have its default.

Where a derivative is a matter of choice, as that of `abs` at 0 is, these make PyTorch's choice.
An index out of range gives NaN where the result can hold one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import torch
from jax import lax
from jax.scipy import special

from adapters._core.trees import is_array, is_inexact, widen

F = TypeVar("F", bound=Callable[..., Any])
X = jax.Array
Axes = int | Sequence[int] | None

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(names: str) -> Callable[[F], F]:
    def register(f: F) -> F:
        OPERATIONS.update(dict.fromkeys(names.split(), f))
        return f

    return register


def _unary(f: Callable[..., X]) -> Callable[..., X]:
    return lambda x: f(x)


def _binary(f: Callable[..., X]) -> Callable[..., X]:
    return lambda a, b: f(a, b)


# Element by element

_SAME_NAME = """
    acos acosh asin asinh atan atanh ceil cos cosh exp exp2 expm1 floor log log10 log1p log2 sign
    sin sinh sqrt tan tanh trunc reciprocal isinf isnan isfinite logical_not bitwise_not
"""
_UNARY = {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfinv", "digamma")},
    **{"neg": jnp.negative, "sigmoid": jax.nn.sigmoid, "lgamma": special.gammaln},
    **{"rsqrt": lambda x: lax.rsqrt(x * 1.0), "_conj": jnp.conj, "detach": lax.stop_gradient},
    **dict.fromkeys(("alias", "clone", "_to_copy"), jnp.asarray),
    "abs": lambda x: jnp.where(x == 0, 0, abs(x)),
    "view_as_real": lambda x: jnp.stack([x.real, x.imag], -1),
    "view_as_complex": lambda x: lax.complex(x[..., 0], x[..., 1]),
}
_SAME_NAME = """
    atan2 maximum minimum remainder fmod logaddexp logical_and logical_or logical_xor bitwise_and
    bitwise_or bitwise_xor
"""
_BINARY = {name: getattr(jnp, name) for name in _SAME_NAME.split()} | {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "mul")},
    **{"__lshift__": jnp.left_shift, "__rshift__": jnp.right_shift},
    "copysign": lambda a, b: _UNARY["abs"](a) * jnp.where(jnp.signbit(b), -1, 1),
    "complex": lambda a, b: a + 1j * b,
    "polar": lambda size, angle: size * jnp.exp(1j * angle),
}
OPERATIONS |= {name: _unary(f) for name, f in _UNARY.items()}
OPERATIONS |= {name: _binary(f) for name, f in _BINARY.items()}
OPERATIONS |= {
    "add": lambda a, b, *, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, *, alpha=1: a - (b if alpha == 1 else alpha * b),
    "round": lambda x, *, decimals=0: jnp.round(x, decimals),
    "where": lambda condition, a, b: jnp.where(condition, a, b),
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value).astype(x.dtype), x),
    "copy": lambda x, source: jnp.broadcast_to(source, x.shape),
    "_local_scalar_dense": lambda x: lax.stop_gradient(x.reshape(())),
}


@operation("div")
def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> X:
    if rounding_mode is None:
        return jnp.true_divide(a, b)
    a, b = (jnp.asarray(lax.stop_gradient(one), jnp.result_type(a, b)) for one in (a, b))
    if rounding_mode == "floor":
        return a // b
    return jnp.trunc(a / b) if is_inexact(a) else lax.div(*jnp.broadcast_arrays(a, b))


@operation("pow")
def _pow(x: Any, power: Any, *, dtype: Any) -> X:
    is_whole = isinstance(power, float) and power.is_integer()
    return widen(jnp.asarray(x, dtype)) ** (int(power) if is_whole else power)


@operation("clamp")
def _clamp(x: X, low: Any = None, high: Any = None) -> X:
    for limit, is_beyond, nearer in (
        (low, operator.lt, jnp.maximum),
        (high, operator.gt, jnp.minimum),
    ):
        if _clamp_passes_at_limit() and limit is not None:
            x = jnp.where(is_beyond(x, limit), limit, x)
        elif limit is not None:
            x = (
                nearer(x, limit)
                if is_array(limit)
                else jnp.where(x == limit, limit, nearer(x, limit))
            )
    return x


@functools.cache
def _clamp_passes_at_limit() -> bool:
    """Whether a value at the limit gets its gradient, which depends on PyTorch's version."""
    with torch.inference_mode(False), torch.enable_grad():
        zero = torch.zeros((), device="cpu", requires_grad=True)
        return bool(*torch.autograd.grad(zero.clamp(min=0), zero))


# Making arrays

OPERATIONS |= {
    "full": lambda shape, value, *, dtype: jnp.full(shape, value, dtype),
    "full_like": lambda x, value, *, dtype: jnp.full(x.shape, value, dtype),
    "scalar_tensor": lambda value, *, dtype: jnp.full((), value, dtype),
    "empty": lambda shape, *, dtype: jnp.zeros(shape, dtype),
    "empty_strided": lambda shape, strides, *, dtype: jnp.zeros(shape, dtype),
    "empty_permuted": lambda shape, order, *, dtype: jnp.zeros(shape, dtype),
    "one_hot": lambda x, classes: jax.nn.one_hot(x, classes, dtype=int),
    "rand": lambda shape, *, dtype, rng: jax.random.uniform(rng, shape, dtype),
    "randn": lambda shape, *, dtype, rng: jax.random.normal(rng, shape, dtype),
    "rand_like": lambda x, *, dtype, rng: jax.random.uniform(rng, x.shape, dtype),
    "randn_like": lambda x, *, dtype, rng: jax.random.normal(rng, x.shape, dtype),
    "randperm": lambda count, *, rng: jax.random.permutation(rng, count),
    "uniform": lambda x, low, high, *, rng: jax.random.uniform(rng, x.shape, float, low, high),
    "exponential": lambda x, rate, *, rng: jax.random.exponential(rng, x.shape) / rate,
    "normal_functional": lambda x, mean, std, *, rng: mean + std * jax.random.normal(rng, x.shape),
}


@operation("arange")
def _arange(*limits: Any, dtype: Any) -> X:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    length = -((start - end) // step) if isinstance(step, int) else math.ceil((end - start) / step)
    count = jnp.arange(int(length) if isinstance(length, float) else length)
    return count if (start, step) == (0, 1) else start + step * count


@operation("randint")
def _randint(*arguments: Any, rng: X) -> X:
    *limits, shape = arguments
    low, high = [0, *limits][-2:]
    return jax.random.randint(rng, shape, low, high)


@operation("bernoulli")
def _bernoulli(x: X, odds: Any = None, *, rng: X) -> X:
    return jax.random.bernoulli(rng, widen(x if odds is None else odds), x.shape)


@operation("normal")
def _normal(mean: Any, std: Any = 1, shape: Sequence[int] | None = None, *, rng: X) -> X:
    shape = jnp.broadcast_shapes(jnp.shape(mean), jnp.shape(std)) if shape is None else shape
    return lax.stop_gradient(mean + std * jax.random.normal(rng, shape))


# Shapes

OPERATIONS |= {
    "view": lambda x, shape: _view(x, shape),
    "permute": lambda x, order: x.transpose(order),
    "unsqueeze": lambda x, axis: jnp.expand_dims(x, axis),
    "flip": lambda x, axes: jnp.flip(x, axes) if x.ndim else x,
    "repeat": lambda x, counts: jnp.tile(x, counts),
    "tril": lambda x, diagonal: jnp.tril(x, diagonal),
    "triu": lambda x, diagonal: jnp.triu(x, diagonal),
    "diagonal": lambda x, offset, first, second: jnp.diagonal(x, offset, first, second),
    "roll": lambda x, shifts, axes: jnp.roll(x, shifts, axes or None),
    "select": lambda x, axis, place: x[_at(x, axis, place)],
    "slice": lambda x, axis, start, end, step: x[_at(x, axis, _range(start, end, step))],
    "select_scatter": lambda x, new, axis, at: x.at[_at(x, axis, at)].set(new.astype(x.dtype)),
    "sym_size": lambda x, axis: x.shape[axis],
}


def _view(x: X, shape: Any) -> X:
    if not isinstance(shape, Sequence):
        raise NotImplementedError("to another dtype")
    return x.reshape(shape)


def _at(x: X, axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), index)


def _range(start: Any, end: Any, step: int) -> slice:
    return slice(start, None if isinstance(end, int) and end >= 2**31 else end, step)


@operation("slice_scatter")
def _slice_scatter(x: X, new: X, axis: int, start: Any, end: Any, step: int) -> X:
    return x.at[_at(x, axis, _range(start, end, step))].set(new.astype(x.dtype))


@operation("diagonal_scatter")
def _diagonal_scatter(x: X, new: X, offset: int, first: int, second: int) -> X:
    places = jnp.diagonal(jnp.arange(x.size).reshape(x.shape), offset, first, second)
    return x.ravel().at[places].set(new).reshape(x.shape)


@operation("expand")
def _expand(x: X, shape: Sequence[Any]) -> X:
    own = [1] * (len(shape) - x.ndim) + list(x.shape)
    sizes = zip(own, shape, strict=True)
    return jnp.broadcast_to(x, [old if isinstance(n, int) and n < 0 else n for old, n in sizes])


@operation("squeeze")
def _squeeze(x: X, axes: Axes = None) -> X:
    return x.squeeze([axis for axis in _axes(x, axes, ()) if x.shape[axis] == 1])


@operation("cat")
def _cat(parts: Sequence[X], axis: int) -> X:
    return jnp.concatenate([part for part in parts if part.shape != (0,)] or parts[:1], axis)


@operation("split_with_sizes")
def _split(x: X, sizes: Sequence[int], axis: int) -> Sequence[X]:
    return lax.split(x, sizes, axis % x.ndim)


@operation("unfold")
def _unfold(x: X, axis: int, size: int, step: int) -> X:
    starts = step * jnp.arange((x.shape[axis] - size) // step + 1)
    return jnp.moveaxis(x.take(starts[:, None] + jnp.arange(size), axis), axis % x.ndim + 1, -1)


@operation("constant_pad_nd")
def _pad(x: X, widths: Sequence[int], value: Any) -> X:
    pairs = [(widths[at], widths[at + 1], 0) for at in range(0, len(widths), 2)][::-1]
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


# Indexing

_CHECKED: dict[str, Any] = {"mode": "fill", "wrap_negative_indices": False}


def _along(x: X, axis: int, index: X) -> tuple[X, ...]:
    """Where in `x` each place of `index` points, if it stands for this axis."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[axis] = index
    return tuple(places)


def _spoiled_unless(fits: X, x: X) -> X:
    """A write out of range would be dropped in silence."""
    return jnp.where(fits.all(), x, jnp.nan) if is_inexact(x) else x


_tangent_alone = jax.custom_jvp(lambda x: jnp.zeros_like(x))
_tangent_alone.defjvps(lambda tangent, result, x: tangent)


def _written(how: str, x: X, at: Any, new: X) -> X:
    """Of several values that are set in one place, each gets that place's gradient."""
    if how != "set" or not is_inexact(x):
        return getattr(x.at[at], how)(new)
    return x.at[at].set(lax.stop_gradient(new)).at[at].add(_tangent_alone(new))


def rows_at(x: X, index: X, axis: int = 0) -> X:
    return x.at[_at(x, axis, index)].get(**_CHECKED)


@operation("index_select")
def _index_select(x: X, axis: int, index: X) -> X:
    return rows_at(x, index.ravel(), axis) if x.ndim else x


@operation("gather")
def _gather(x: X, axis: int, index: X) -> X:
    if not (x.ndim and index.ndim):
        return _gather(x.ravel(), 0, index.ravel()).reshape(index.shape)
    ends = [slice(None if a == axis % x.ndim else size) for a, size in enumerate(index.shape)]
    index = jnp.where(index < 0, x.shape[axis], index)
    return jnp.take_along_axis(x[tuple(ends)], index, axis, mode="fill")


@operation("index")
def _index(x: X, indices: Sequence[X | None]) -> X:
    return x.at[tuple(slice(None) if one is None else one for one in indices)].get(mode="fill")


@operation("index_put")
def _index_put(x: X, indices: Sequence[X | None], new: X, accumulate: bool) -> X:
    given, new = {a: one for a, one in enumerate(indices) if one is not None}, new.astype(x.dtype)
    if not any(one.dtype == bool for one in given.values()):
        at = tuple(slice(None) if one is None else one for one in indices)
        fits = [((one >= -x.shape[a]) & (one < x.shape[a])).all() for a, one in given.items()]
        return _spoiled_unless(
            jnp.stack(fits), _written("add" if accumulate else "set", x, at, new)
        )
    if len(given) > 1:
        raise NotImplementedError("with a mask beside other indices")
    [(first, mask)] = given.items()
    if new.ndim > (after := x.ndim - first - mask.ndim):  # One value for each true place.
        turns = jnp.cumsum(mask).reshape(mask.shape) - 1
        new = new.take(turns, new.ndim - after - 1, mode="clip")
    return jnp.where(mask.reshape(mask.shape + (1,) * after), x + new if accumulate else new, x)


@operation("masked_scatter")
def _masked_scatter(x: X, mask: X, new: X) -> X:
    x, mask = jnp.broadcast_arrays(x, mask)
    turns = jnp.cumsum(mask).reshape(x.shape) - 1
    return jnp.where(mask, new.ravel().take(turns), x)


def _scatter(how: str, x: X, axis: int, index: X, new: Any) -> X:
    new = new[tuple(map(slice, index.shape))] if jnp.ndim(new) else new
    out = _written(how, x, _along(x, axis, index), jnp.asarray(new, x.dtype))
    return _spoiled_unless((index >= 0) & (index < x.shape[axis]), out)


OPERATIONS |= {
    "scatter": lambda x, axis, index, new: _scatter("set", x, axis, index, new),
    "scatter_add": lambda x, axis, index, new: _scatter("add", x, axis, index, new),
}


@operation("scatter_reduce")
def _scatter_reduce(x: X, axis: int, index: X, new: X, how: str, *, include_self: bool) -> X:
    if how == "prod":
        raise NotImplementedError("with reduce='prod'")
    if not include_self:
        limits: Any = (jnp.finfo if is_inexact(x) else jnp.iinfo)(x.dtype)
        x = _scatter("set", x, axis, index, {"amax": limits.min, "amin": limits.max}.get(how, 0))
    out = _scatter({"amax": "max", "amin": "min"}.get(how, "add"), x, axis, index, new)
    if how != "mean":
        return out
    counts = jnp.maximum(_scatter("add", jnp.full_like(x, include_self), axis, index, 1), 1)
    return out / counts if is_inexact(x) else out // counts


# Reducing and sorting


def _axes(x: X, axes: Axes, if_empty: Sequence[int] | None = None) -> tuple[int, ...]:
    """A scalar has an axis 0 in name only. For most operations, an empty list means all axes."""
    if isinstance(axes, int):
        return (axes,) if x.ndim else ()
    axes = axes if axes or axes is None else if_empty
    return tuple(range(x.ndim) if axes is None or not x.ndim else axes)


def _reduction(f: Callable[..., X]) -> Callable[..., X]:
    def reduce(x: X, axes: Axes = None, keepdim: bool = False, *, dtype: Any) -> X:
        return f(widen(x.astype(dtype)), _axes(x, axes), keepdims=keepdim)

    return reduce


def _position(f: Callable[..., X]) -> Callable[..., X]:
    return lambda x, axis=None, keepdim=False: f(x, axis if x.ndim else None, keepdims=keepdim)


def _extreme(position: Callable[..., X], value: Callable[..., X]) -> Callable[..., Any]:
    def extreme(x: X, axis: int | None = None, keepdim: bool = False) -> Any:
        if axis is None or not x.ndim:
            return value(x) if axis is None else (x, 0)
        index = position(x, axis, keepdims=True)
        both = jnp.take_along_axis(x, index, axis), index
        return both if keepdim else [one.squeeze(axis) for one in both]

    return extreme


def _running(f: Callable[..., X]) -> Callable[..., X]:
    return lambda x, axis, *, dtype: f(widen(x.astype(dtype)), axis % x.ndim) if x.ndim else x


_REDUCTIONS: dict[str, Any] = {"amax": jnp.max, "amin": jnp.min, "logsumexp": jax.nn.logsumexp}
_REDUCTIONS |= {name: getattr(jnp, name) for name in ("sum", "mean", "prod", "any")}
OPERATIONS |= {name: _reduction(f) for name, f in _REDUCTIONS.items()}
OPERATIONS |= {
    **{"argmax": _position(jnp.argmax), "argmin": _position(jnp.argmin)},
    **{"max": _extreme(jnp.argmax, jnp.max), "min": _extreme(jnp.argmin, jnp.min)},
    **{"cumsum": _running(jnp.cumsum), "cumprod": _running(jnp.cumprod)},
    "logcumsumexp": _running(lax.cumlogsumexp),
}


def _running_extreme(f: Callable[..., X]) -> Callable[..., Sequence[X]]:
    def extreme(x: X, axis: int) -> Sequence[X]:
        places = lax.broadcasted_iota(int, x.shape, axis := axis % x.ndim)
        index = lax.cummax(jnp.where(x == f(lax.stop_gradient(x), axis), places, 0), axis)
        return jnp.take_along_axis(x, index, axis), index

    return extreme


OPERATIONS |= {"cummax": _running_extreme(lax.cummax), "cummin": _running_extreme(lax.cummin)}


def _root(x: X, power: float = 2) -> X:
    """A root whose derivative at 0 is 0."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if power == 2 else safe ** (1 / power))


def _spread(is_root: bool, with_mean: bool) -> Callable[..., Any]:
    def spread(x: X, axes: Axes, *, correction: Any, keepdim: bool) -> Any:
        x, over = widen(x), {"axis": _axes(x, axes), "keepdims": keepdim}
        variance = x.var(**over, ddof=1 if correction is None else correction)
        result = _root(variance) if is_root else variance
        return (result, x.mean(**over)) if with_mean else result

    return spread


OPERATIONS |= {
    name: _spread("std" in name, "mean" in name) for name in ("var", "std", "var_mean", "std_mean")
}


@operation("linalg_vector_norm")
def _norm(x: X, order: float, axes: Axes, keepdim: bool) -> X:
    x, over = widen(x), dict[str, Any](axis=_axes(x, axes), keepdims=keepdim)
    sizes = x if order == 2 and not jnp.iscomplexobj(x) else _UNARY["abs"](x)
    if math.isinf(order):
        return sizes.max(**over) if order > 0 else sizes.min(**over)
    if order == 0:
        return (x != 0).sum(**over)
    return _root(_pow(sizes, order, dtype=sizes.dtype).sum(**over), order)


@operation("_cdist_forward")
def _distances(a: X, b: X, order: float, how: Any) -> X:
    return _norm(a[..., None, :] - b[..., None, :, :], order, -1, False)


@operation("sort")
def _sort(x: X, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Sequence[X]:
    order = jnp.argsort(x, dim, descending=descending, stable=True)
    return jnp.take_along_axis(x, order, dim), order


@operation("topk")
def _topk(x: X, count: int, axis: int, largest: bool, in_order: bool) -> Sequence[X]:
    if largest:
        return [jnp.moveaxis(one, -1, axis) for one in lax.top_k(jnp.moveaxis(x, axis, -1), count)]
    return [one[_at(x, axis, slice(count))] for one in _sort(x, axis)]


@operation("bucketize")
def _bucketize(x: X, limits: X, *, out_int32: bool, right: bool) -> X:
    return jnp.searchsorted(limits, x, "right" if right else "left")


@operation("searchsorted")
def _searchsorted(limits: X, x: X, *, out_int32: bool, right: bool, side: str | None) -> X:
    find = functools.partial(_bucketize, out_int32=out_int32, right=right or side == "right")
    return (
        find(x, limits)
        if limits.ndim == 1
        else jnp.vectorize(find, signature="(m),(n)->(m)")(x, limits)
    )


@operation("histc")
def _histogram(x: X, bins: int, low: float, high: float) -> X:
    return jnp.histogram(lax.stop_gradient(x), bins, None if low == high == 0 else (low, high))[0]


# Matmuls and transforms

OPERATIONS |= dict.fromkeys(("matmul", "mm", "bmm"), _binary(jnp.matmul))


@operation("addmm")
def _addmm(bias: X, a: X, b: X, *, beta: float, alpha: float) -> X:
    product = a @ b if alpha == 1 else alpha * (a @ b)
    return product if beta == 0 else OPERATIONS["add"](product, bias, alpha=beta)


@operation("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_mm(x: X, weights: X, ends: X | None) -> X:
    if ends is None or (x.ndim, weights.ndim) != (2, 3):
        raise NotImplementedError("on other than rows and a stack of matrices")
    return lax.ragged_dot(x, weights, jnp.diff(ends, prepend=0))


def _fourier(x: X, axes: Sequence[int], scaling: int, forward: bool, f: Any, **more: Any) -> X:
    """`scaling` is 0 for none, 1 for the root of the size, and 2 for the size."""
    norms = ("backward", "ortho", "forward")
    return f(x, axes=axes, norm=norms[scaling if forward else 2 - scaling], **more)


@operation("_fft_c2c")
def _fft(x: X, axes: Sequence[int], scaling: int, forward: bool) -> X:
    return _fourier(x, axes, scaling, forward, jnp.fft.fftn if forward else jnp.fft.ifftn)


@operation("_fft_r2c")
def _real_fft(x: X, axes: Sequence[int], scaling: int, onesided: bool) -> X:
    return _fourier(x, axes, scaling, True, jnp.fft.rfftn if onesided else jnp.fft.fftn)


@operation("_fft_c2r")
def _inverse_real_fft(x: X, axes: Sequence[int], scaling: int, last: int) -> X:
    sizes = [*(x.shape[axis] for axis in axes[:-1]), last]
    return _fourier(x, axes, scaling, False, jnp.fft.irfftn, s=sizes)
