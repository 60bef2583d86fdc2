"""Arrays, lists, tensors and data frames, turned into checked arrays."""

import decimal
import functools
import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing
from adapters._core.paths import by_path, join, map_by_path
from adapters._core.trees import Array, is_key
from adapters._data.cell_errors import RowOrigin, first_of, not_numbers
from adapters._data.source import DataSpec


def is_array_like(value: Any) -> bool:
    """Whether this is one array or column, from any library."""
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def holds_values(value: Any) -> bool:
    """Whether this is a list of numbers or text, nested to any depth."""
    if not isinstance(value, list | range):
        return False
    first: Any = value
    while isinstance(first, list | tuple | range) and first:
        if isinstance(first, tuple) and any(getattr(part, "ndim", 0) for part in first):
            return False  # A batch that begins with a number or None.
        first = first[0]
    if first is None:  # Among numbers it is a gap. Otherwise it is an input, such as no cache.
        first = next(iter(jax.tree.leaves(value)), None)
    return isinstance(first, numbers.Number | np.generic | str | list | range)


def is_series(value: Any) -> bool:
    """Whether this is a column of a data frame."""
    return hasattr(type(value), "to_numpy") and hasattr(type(value), "name")


def as_array(path: str, value: Any, origin: RowOrigin) -> Any:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        if is_key(value):
            raise TypeError(f"{path} holds typed keys. Pass jax.random.key_data({path}) instead.")
        return value
    if hasattr(value, "toarray"):
        raise TypeError(f"{path} is a sparse matrix. Pass {path}.toarray(), or dense batches.")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{path} has masked values. Fill them, and give them sample_weight 0.")
    if hasattr(value, "detach"):
        value = from_tensor(value.detach().cpu())
    try:
        array = value if isinstance(value, np.memmap) else _stacked(np.asarray(value))
    except ValueError as error:
        raise ValueError(
            f"{origin.subject(path)} has rows of different lengths. Pad them to one length, "
            "or pass a function that yields batches."
        ) from error
    if array.dtype == object and _holds_decimals(array):
        return array.astype(float)
    if array.dtype.kind in "OUSTMm" or array.dtype.names:
        raise not_numbers(path, array, origin)
    return array


def _holds_decimals(array: np.ndarray) -> bool:
    kinds = set(map(type, array.flat))
    return decimal.Decimal in kinds and kinds <= {decimal.Decimal, int, float}


def from_tensor(tensor: Any) -> np.ndarray:
    """PyTorch gives NumPy no bfloat16 or 8-bit floats, so those cross as float32."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        return tensor.float().numpy().astype(jnp.dtype(name))
    return tensor.numpy()


def _stacked(array: np.ndarray) -> np.ndarray:
    """Stack a column of lists, which comes as an array with one object for each row."""
    if array.dtype != object or array.ndim != 1 or not len(array):
        return array
    if not all(isinstance(row, np.ndarray | list) for row in array):
        return array
    return np.stack([_stacked(np.asarray(row)) for row in array])


_NARROW = frozenset(map(np.dtype, ("float32", "int32", "uint8", "bool")))
_LARGE = 2**21  # Below this, float32 moves no number by more than 1/16.
_GRAIN = 1 / 16  # Large numbers that differ by less than this differ only by noise.
_FEW_VALUES = 2**14


def check_digits(batch: Batch, origin: RowOrigin) -> None:
    """Refuse float64 inputs and labels whose values float32 would not keep apart."""
    if any(_is_double(leaf) for leaf in jax.tree.leaves(batch[:2])):
        for path, leaf in by_path(Batch(batch.x, batch.y)).items():
            if _is_double(leaf):
                require_digits(path, leaf, origin)


def _is_double(array: Any) -> bool:
    return (
        isinstance(array, np.ndarray | jax.Array) and array.dtype.kind == "f" and array.itemsize > 4
    )


def require_digits(path: str, array: Array, origin: RowOrigin) -> None:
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


def narrow(batch: Batch, origin: RowOrigin | None = None) -> Batch:
    """Give host arrays the dtypes that JAX will use, refusing values that would not survive."""
    if all(leaf.dtype in _NARROW for leaf in jax.tree.leaves(batch)):
        return batch
    if origin is not None and origin.batches:  # Arrays are judged once, by all of their rows.
        check_digits(batch, origin)
    return map_by_path(functools.partial(_narrowed, origin=origin), batch)


def narrow_array(path: str, array: np.ndarray) -> np.ndarray:
    """Like `narrow`, for one array that is all of the data."""
    if array.dtype.kind == "f":
        require_digits(path, array, RowOrigin({}))
    return _narrowed(path, array, None)


def _narrowed(path: str, array: Any, origin: RowOrigin | None) -> Any:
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
    path: str, array: Array, value: Any, dtype: np.dtype, origin: RowOrigin | None
) -> ValueError:
    found = f"{path} holds {value}"
    if origin is not None and path in origin.columns:
        found = origin.cell(path, array, first_of(np.asarray(array == value)))
    return ValueError(
        f"{found}, which would overflow {dtype}, the type that JAX computes in. "
        'Rescale or renumber it, or call jax.config.update("jax_enable_x64", True) first.'
    )


if TYPE_CHECKING:
    import narwhals


def is_frame(value: Any) -> bool:
    """Whether this is a pandas, polars or similar data frame."""
    if type(value).__name__ == "LazyFrame":
        raise TypeError("Got a lazy data frame, which has no rows yet. Pass frame.collect().")
    return hasattr(type(value), "columns") and not isinstance(value, Mapping | tuple)


def as_table(frame: Any) -> "narwhals.DataFrame[Any]":
    import narwhals

    if type(frame).__name__ == "RecordBatch":
        return narwhals.from_arrow(frame, backend="pyarrow")
    return narwhals.from_native(frame, eager_only=True)


def index_columns(data: Any) -> set[str]:
    """The keys of a dict or the columns of a frame under which Arrow has stored a pandas index."""
    names: Iterable[Any] = data
    stored: list[Any] = []
    if not isinstance(data, Mapping):
        table = as_table(data)
        names = table.columns
        if table.implementation.is_pyarrow():
            stored = (table.to_native().schema.pandas_metadata or {}).get("index_columns", [])
    return {name for name in names if str(name).startswith("__index_level_") or name in stored}


def require_one_order(parts: Mapping[str, Any]) -> None:
    """Raise if pandas objects among these arguments have one index in two orders."""
    distinct: dict[str, Any] = {}  # The columns of one frame count as one.
    for name, part in parts.items():
        tree = dict(part) if isinstance(part, Mapping) else part
        for keys, leaf in jax.tree.leaves_with_path(tree, holds_values):
            own = leaf.to_native() if hasattr(type(leaf), "to_native") else leaf
            if hasattr(type(own), "iloc") and not any(map(own.index.equals, distinct.values())):
                distinct[name + jax.tree_util.keystr(keys)] = own.index
    for (first, a), (second, b) in itertools.combinations(distinct.items(), 2):
        if _is_reordering(a, b):
            align = f"pass {second}.loc[{first}.index]"
            align = align if a.is_unique else "give each row an index of its own, then " + align
            raise ValueError(
                f"{first} and {second} have the same pandas index in different orders, as after "
                f"sorting or shuffling one of them. To pair their rows by index, {align}. To pair "
                f"them by position, pass {second}.to_numpy()."
            )


def _is_reordering(a: Any, b: Any) -> bool:
    """Whether two indexes have the same entries, each as often, in another order."""
    if len(a) != len(b) or a.nlevels != b.nlevels or not a[:1].isin(b).all():
        return False
    entries = a.unique()
    ours, theirs = entries.get_indexer(a), entries.get_indexer(b)
    return (ours != theirs).any() and np.array_equal(np.sort(ours), np.sort(theirs))


def unnested(frame: Any) -> Any:
    """A frame with lists in its cells as a dict of columns. Any other frame stays as it is."""
    table = as_table(frame)
    first = table.row(0) if len(table) else ()
    if not any(isinstance(cell, list | np.ndarray) for cell in first):
        return frame
    return {str(column.name): column for column in table.iter_columns()}


def read_series(path: str, series: Any, layout: DataSpec) -> Any:
    if series.name not in (None, ""):
        layout.origin.columns[path] = [str(series.name)]
    return as_array(path, series.to_numpy(), layout.origin)


def read_frame(path: str, frame: Any, layout: DataSpec) -> Any:
    """A dict of the columns if the model names them, or else a matrix in the order first seen."""
    table = as_table(frame)
    unwanted = index_columns(table).difference(
        layout.columns.get(path, ()), layout.inputs, layout.outputs
    )
    labels = {str(label): label for label in table.columns if label not in unwanted}

    def column(name: str) -> Any:
        origin = layout.origin._replace(columns={path: [name]})
        return as_array(path, table.get_column(labels[name]).to_numpy(), origin)

    if path == "x":
        named = [name for name in layout.inputs if name in labels]
        wanted = [name for name in layout.required_inputs if name != layout.label_input]
        by_name = len(wanted) > 1 or len(named) > 1
    else:
        by_name = "/" not in path and any(name in labels for name in layout.outputs)
        wanted = []
    if not by_name:
        wanted = layout.columns.get(path, list(labels))
    if missing := [name for name in wanted if name not in labels]:
        raise ValueError(
            f"{path} lacks the column {listing(missing)}. The model reads {listing(wanted)}, "
            f"and this frame has {listing(labels)}."
        )
    if by_name:
        layout.origin.columns.update({join(path, name): [name] for name in labels})
        return {name: column(name) for name in labels}
    if not wanted:
        raise ValueError(f"{path} is empty: the frame has no columns.")
    columns = {name: column(name) for name in wanted}
    matrix = np.stack(list(columns.values()), axis=1)
    for name, values in columns.items() if matrix.dtype == float else ():
        # Beyond 2**53, the matrix itself has lost what a later check would look for.
        if values.dtype.kind in "iu" and values.max(initial=0) > 2**53:
            require_digits(path, values, layout.origin._replace(columns={path: [name]}))
    layout.columns[path] = layout.origin.columns[path] = list(wanted)
    return matrix


_MOST_SHOWN = 8


def convert(batch: Batch, layout: DataSpec, whole: bool = False) -> Batch:
    """Make every leaf an array of numbers. Copies no array.

    All need the same rows, unless this is one `whole` batch that nobody will cut up.
    """
    if all(part is None or _is_plain(part, batch.x) for part in batch) and batch.x is not None:
        return batch
    converted = Batch(*(_part(*named, layout) for named in zip(Batch._fields, batch, strict=True)))
    leaves = by_path(converted)
    if not jax.tree.leaves(converted.x):
        raise ValueError(f"x is empty: it holds no array. Got {batch.x!r}.")
    require_one_order({"x": batch.x, "y": batch.y, "sample_weight": batch.sample_weight})
    if whole:
        return converted
    for path, leaf in leaves.items():
        if leaf.ndim == 0:
            raise ValueError(
                f"{path} is a single value, but data needs a first axis of rows. Write "
                "x[None] for one row, or bind a constant to the module with functools.partial."
            )
    if len({leaf.shape[0] for leaf in leaves.values()}) > 1:
        raise _different_lengths({path: leaf.shape[0] for path, leaf in leaves.items()}, batch.x)
    return converted


def _different_lengths(lengths: Mapping[str, int], x: Any) -> ValueError:
    paths = list(lengths)
    shown = paths if len(paths) <= _MOST_SHOWN else [*paths[: _MOST_SHOWN - 1], paths[-1]]
    sizes = ", ".join(f"{path} has {lengths[path]}" for path in shown)
    more = f" (of {len(paths)} arrays)" * (shown is not paths)
    fix = (
        "If this is one whole batch, such as a graph, pass a list of batches: [(x, y)] or "
        "[(x, y, sample_weight)]. Bind an array that all rows share to the module with "
        "functools.partial."
    )
    if isinstance(x, list | tuple) and not hasattr(x, "_fields") and len(x) > _MOST_SHOWN:
        fix = (
            "If each item is one example, such as a graph, join and pad them into batches, and "
            "pass a list of (x, y, sample_weight)."
        )
    return ValueError(
        f"The data has parts of different lengths: {sizes}{more}. "
        f"Each needs the same number of rows on its first axis. {fix}"
    )


def _is_plain(part: Any, x: Any) -> bool:
    """Whether `part` and `x` are NumPy arrays with the same rows, and `part` holds numbers."""
    plain = type(part) is type(x) is np.ndarray and part.dtype.kind in "fiub"
    return plain and part.ndim > 0 and part.shape[:1] == x.shape[:1]


def _part(name: str, tree: Any, layout: DataSpec) -> Any:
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
