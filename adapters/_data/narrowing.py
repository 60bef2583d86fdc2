"""Data in the 32 bits that JAX computes in, and the values that do not survive that."""

import functools
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.paths import by_path, map_by_path
from adapters._core.trees import Array
from adapters._data.cells import Origin, first_of

_NARROW = frozenset(map(np.dtype, ("float32", "int32", "uint8", "bool")))
_LARGE = 2**21  # Below this, float32 moves no number by more than 1/16.
_GRAIN = 1 / 16  # Large numbers that differ by less than this differ only by noise.
_FEW_VALUES = 2**14


def check_digits(batch: Batch, origin: Origin) -> None:
    """Refuse float64 inputs and labels whose values float32 would not keep apart."""
    if any(_is_double(leaf) for leaf in jax.tree.leaves(batch[:2])):
        for path, leaf in by_path(Batch(batch.x, batch.y)).items():
            if _is_double(leaf):
                require_digits(path, leaf, origin)


def _is_double(array: Any) -> bool:
    return (
        isinstance(array, np.ndarray | jax.Array) and array.dtype.kind == "f" and array.itemsize > 4
    )


def require_digits(path: str, array: Array, origin: Origin) -> None:
    """Raise if a column holds ids or times that would merge in the floats that JAX computes in."""
    if (dtype := jax.dtypes.canonicalize_dtype(float)) == array.dtype or array.size < 2:
        return
    array = np.asarray(array)
    if -_LARGE <= array.min() <= array.max() <= _LARGE:
        return
    columns = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    is_large = (np.fmax.reduce(columns) > _LARGE) | (np.fmin.reduce(columns) < -_LARGE)
    for number in np.flatnonzero(is_large).tolist():
        if moved := _spoiled_value(columns[:, number], dtype):
            has_name = path in origin.columns or columns.shape[1] == 1
            subject = f"column {number} of " * (not has_name) + origin.subject(path, (0, number))
            x64 = ' Or call jax.config.update("jax_enable_x64", True) first.' * (dtype != "f8")
            raise ValueError(
                f"{subject} holds numbers that are too close for their size, as ids and timestamps "
                f"are: {dtype}, the type that JAX computes in, makes {moved} into "
                f"{float(dtype.type(moved))}. Renumber ids, as in np.unique(ids, "
                "return_inverse=True)[1], and count times from their start, as in t - t.min(). If "
                f'those digits do not matter, round them yourself: .astype("{dtype}").{x64}'
            )


def _spoiled_value(column: np.ndarray, dtype: np.dtype) -> float | None:
    """The value that moves furthest in `dtype`, if the column loses what tells its values apart."""
    values = np.unique(column)
    values = values[(values != 0) & (np.abs(values) <= np.finfo(dtype).max)]  # Blocks end in zeros.
    large = values[np.abs(values) > _LARGE]
    if len(large) < 2 or (spread := values[-1].item() - values[0].item()) < _GRAIN:
        return None
    rounded = large.astype(dtype)
    kept = 1 + np.count_nonzero(np.diff(rounded))
    if kept > 0.91 * len(large) and spread > 100 * np.spacing(np.abs(rounded).max()):
        return None
    is_float = large.dtype.kind == "f"
    # NumPy would subtract 64-bit integers in float64, which hides what that loses.
    errors = np.abs(rounded.astype(float if is_float else np.longdouble) - large)
    gaps = np.diff(large)
    lost = 1 + np.count_nonzero(np.diff(large // _GRAIN) if is_float else gaps) - kept
    is_coarse = errors.max() > spread / 100 and (lost > 0 or len(values) > 2)
    # Prices and measurements merge too, once there are enough of them. But then many values are
    # left, which lie far from each other for their size, and at uneven gaps.
    merges = lost > max(3, kept / 10) and (
        kept < _FEW_VALUES
        or (lost > kept / 2 and large[-1] - large[0] < abs(large[0]) / 10)
        or np.isclose(gaps, np.median(gaps), rtol=0.01).mean() > 0.75
    )
    return large[errors.argmax()].item() if is_coarse or merges else None


def narrow(batch: Batch, origin: Origin | None = None) -> Batch:
    """Give host arrays the dtypes that JAX will use, refusing values that would not survive."""
    if all(leaf.dtype in _NARROW for leaf in jax.tree.leaves(batch)):
        return batch
    if origin is not None and origin.batches:  # Arrays are judged once, by all of their rows.
        check_digits(batch, origin)
    return map_by_path(functools.partial(_narrowed, origin=origin), batch)


def narrow_array(path: str, array: np.ndarray) -> np.ndarray:
    """Like `narrow`, for one array that is all of the data."""
    if array.dtype.kind == "f":
        require_digits(path, array, Origin({}))
    return _narrowed(path, array, None)


def _narrowed(path: str, array: Any, origin: Origin | None) -> Any:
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
