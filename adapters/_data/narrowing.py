"""Data in the 32 bits that JAX computes in, and the values that do not survive that."""

import functools
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing, warn
from adapters._core.paths import map_by_path
from adapters._core.trees import Array
from adapters._data.cells import Origin, first_of
from adapters._data.layout import Layout

_NARROW = frozenset(map(np.dtype, ("float32", "int32", "uint8", "bool")))
_LARGEST_EXACT = 2**24  # Up to here, float32 holds every whole number.
_SAMPLED_VALUES = 2**15


def warn_of_lost_digits(path: str, array: Any, layout: Layout) -> None:
    """Warn of ids and timestamps that float32 would blur, judging by the first and last rows."""
    if not isinstance(array, np.ndarray) or array.dtype != np.float64 or array.size < 2:
        return
    rows = max(2, min(1024, _SAMPLED_VALUES * len(array) // array.size))
    sample = array if len(array) <= 2 * rows else np.concatenate([array[:rows], array[-rows:]])
    is_large = np.abs(sample) > _LARGEST_EXACT
    if not is_large.any() or path in layout.rounded or jax.dtypes.canonicalize_dtype(float) == "f8":
        return
    width = sample.shape[-1] if sample.ndim > 1 else 1
    columns, names = sample.reshape(-1, width).T, layout.columns.get(path, ())
    large = np.flatnonzero(is_large.reshape(-1, width).any(axis=0)).tolist()
    if blurred := [names[i] if len(names) == width else i for i in large if _blurs(columns[i])]:
        layout.rounded.add(path)
        where = f"Column {listing(blurred, 8)} of {path}" if array.ndim > 1 else path
        warn(
            f"{where} holds whole numbers above 2**24, whose last digits are lost in float32, "
            "the type that JAX computes in. Renumber ids, as in "
            "np.unique(ids, return_inverse=True)[1], or pass them as an integer input of their "
            "own. Count times from their start, as in t - t.min()."
        )


def _blurs(column: np.ndarray) -> bool:
    """Whether float32 merges many of these whole numbers, or moves one far for their spread."""
    values = np.unique(column[np.abs(column) <= np.finfo(np.float32).max])
    if len(values) < 2 or (values != np.floor(values)).any():
        return False
    rounded = values.astype(np.float32)
    merges = len(np.unique(rounded)) < 0.9 * len(values)
    return merges or np.abs(rounded - values).max() > 1e-3 * np.ptp(values)


def narrow(batch: Batch, origin: Origin | None = None) -> Batch:
    """Give host arrays the dtypes that JAX will use, refusing values that would not survive."""
    if all(leaf.dtype in _NARROW for leaf in jax.tree.leaves(batch)):
        return batch
    return map_by_path(functools.partial(narrow_array, origin=origin), batch)


def narrow_array(path: str, array: Any, origin: Origin | None = None) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype == array.dtype:
        return array
    if dtype.kind in "iu" and array.size:
        low, high, limits = array.min(), array.max(), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise _overflow(path, array, low if low < limits.min else high, dtype, origin)
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        finite = array[np.isfinite(array)]
        largest = finite[np.abs(finite).argmax()]
        raise _overflow(path, array, largest, dtype, origin) from None


def _overflow(
    path: str, array: Array, value: Any, dtype: np.dtype, origin: Origin | None
) -> ValueError:
    found = f"{path} holds {value}"
    if origin is not None and path in origin.columns:
        found = origin.cell(path, array, first_of(np.asarray(array == value)))
    return ValueError(
        f"{found}, which would overflow {dtype}, the type that JAX computes in. "
        'Rescale or renumber it, or call jax.config.update("jax_enable_x64", True) first.'
    )
