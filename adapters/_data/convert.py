"""Arrays, lists, tensors and data frames, turned into checked arrays."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing, warn
from adapters._core.paths import by_path, join, map_by_path
from adapters._core.trees import Array
from adapters._data.cells import Origin, first_of
from adapters._data.columns import as_array, holds_values, is_series
from adapters._data.frames import is_frame, read_frame, read_series
from adapters._data.layout import Layout

_NARROW = frozenset(map(np.dtype, ("float32", "int32", "uint8", "bool")))
_LARGEST_EXACT = 2**24  # Up to here, float32 holds every whole number.
_SAMPLED_VALUES = 2**15


def convert(batch: Batch, layout: Layout, whole: bool = False) -> Batch:
    """Make every leaf an array of numbers. Copies no array.

    All need the same rows, unless this is one `whole` batch that nobody will cut up.
    """
    if all(part is None or _is_plain(part, batch.x) for part in batch) and batch.x is not None:
        for name, part in zip(Batch._fields, batch, strict=True):
            _check_digits(name, part, layout)
        return batch
    converted = Batch(*(_part(*named, layout) for named in zip(Batch._fields, batch, strict=True)))
    leaves = by_path(converted)
    if not jax.tree.leaves(converted.x):
        raise ValueError(f"x is empty: it holds no array. Got {batch.x!r}.")
    for path, leaf in leaves.items():
        _check_digits(path, leaf, layout)
    if whole:
        return converted
    for path, leaf in leaves.items():
        if leaf.ndim == 0:
            raise ValueError(
                f"{path} is a single value, but data needs a first axis of rows. Write "
                "x[None] for one row, or bind a constant to the module with functools.partial."
            )
    if len({leaf.shape[0] for leaf in leaves.values()}) > 1:
        sizes = ", ".join(f"{path} has {leaf.shape[0]}" for path, leaf in leaves.items())
        raise ValueError(
            f"The data has parts of different lengths: {sizes}. "
            "Each needs the same number of rows on its first axis. If this is one whole batch, "
            "such as a graph, pass a list of batches: [(x, y)]. Bind an array that all rows share "
            "to the module with functools.partial."
        )
    return converted


def _is_plain(part: Any, x: Any) -> bool:
    """The usual case, which needs nothing."""
    plain = type(part) is type(x) is np.ndarray and part.dtype.kind in "fiub"
    return plain and part.ndim > 0 and part.shape[:1] == x.shape[:1]


def _part(name: str, tree: Any, layout: Layout) -> Any:
    def is_leaf(node: Any) -> bool:
        return is_frame(node) or holds_values(node)

    def one(keys: Any, leaf: Any) -> Any:
        path = join(name, jax.tree_util.keystr(keys, simple=True, separator="/"))
        if is_frame(leaf):
            return read_frame(path, leaf, layout)
        if is_series(leaf):
            return read_series(path, leaf, layout)
        return as_array(path, leaf, layout.origin)

    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        tree = dict(tree)
    if isinstance(tree, np.ndarray) and tree.dtype.names:
        tree = {field: tree[field] for field in tree.dtype.names}
    return jax.tree.map_with_path(one, tree, is_leaf=is_leaf)


def _check_digits(path: str, array: Any, layout: Layout) -> None:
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
