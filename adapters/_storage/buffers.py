"""Arrays on the host that a CPU device can take over without a copy."""

import math
from typing import NamedTuple

import jax
import numpy as np

_ALIGNMENT = 64  # XLA copies a buffer that starts anywhere else, and keeps one that starts here.


class Claim(NamedTuple):
    """What a file says of an array that has not been read."""

    shape: tuple[int, ...]
    dtype: np.dtype


def opaque(name: str) -> np.dtype:
    """The dtype of raw bytes, which stands in for one that NumPy lacks and keeps its name."""
    return np.dtype("V1", metadata={"opaque": name})


def dtype_name(dtype: np.dtype) -> str:
    return (getattr(dtype, "metadata", None) or {}).get("opaque", str(dtype))


def empty_bytes(size: int) -> np.ndarray:
    spacious = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % _ALIGNMENT
    return spacious[start : start + size]


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, empty_bytes(math.prod(shape) * dtype.itemsize))


def copied(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """A copy in C order, cast to `dtype` if one is given."""
    copy = empty(array.shape, array.dtype if dtype is None else dtype)
    np.copyto(copy, array, casting="unsafe")
    return copy


def fits_jax(dtype: np.dtype) -> bool:
    """Whether JAX would keep this dtype, and not round it to 32 bits."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def handed_over(data: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Put `data` on these devices or the default one, which may keep its buffer.

    Each process must pass the whole array.
    """
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(data, sharding)
    return jax.make_array_from_callback(data.shape, sharding, data.__getitem__, data.dtype)
