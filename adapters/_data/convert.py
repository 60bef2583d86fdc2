"""Arrays, lists, tensors and data frames, as checked arrays of the dtypes that JAX computes in."""

import decimal
import functools
import itertools
import numbers
from collections.abc import Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch, Keys, Rest
from adapters._core.errors import listing, suggestion
from adapters._core.paths import by_path, join, map_by_path, names_of
from adapters._core.registry import loaded_type
from adapters._core.trees import Array, is_array, is_key
from adapters._data import padding
from adapters._data.cell_errors import RowOrigin, first_of, not_numbers
from adapters._data.padding import MASK_KEY, Ragged
from adapters._data.source import LENGTH_OF, NOT_INPUTS, DataSpec

TO_PAD = "To have sequences padded, pass Model(..., pad=0) with the value that the module ignores."


def is_instance(value: Any, *class_names: str) -> bool:
    """Like `isinstance`, for other libraries' classes, which it does not import."""
    return any(isinstance(value, loaded_type(name) or ()) for name in class_names)


def is_array_like(value: Any) -> bool:
    """Whether this is one array or column, from any library."""
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def is_frame(value: Any) -> bool:
    """Whether this is a pandas, polars or similar data frame."""
    if type(value).__name__ == "LazyFrame":
        raise TypeError("Got a lazy data frame, which has no rows yet. Pass frame.collect().")
    return hasattr(type(value), "columns") and not isinstance(value, Mapping | tuple)


def is_series(value: Any) -> bool:
    """Whether this is a column of a data frame."""
    return hasattr(type(value), "to_numpy") and hasattr(type(value), "name")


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


def is_one_part(value: Any) -> bool:
    """Whether this is read whole, although JAX might take it for a container."""
    return is_frame(value) or holds_values(value)


def convert(batch: Batch, spec: DataSpec, whole: bool = False) -> Batch:
    """Make every leaf an array of numbers. Copies no array.

    All need the same rows, unless this is one `whole` batch that nobody will cut up.
    """
    if batch.x is not None and all(part is None or _is_plain(part, batch.x) for part in batch):
        return batch
    batch = Batch(*map(_as_dict, batch))
    if pads := spec.fills.apply_to(batch.x):
        batch = _with_columns(batch, spec)

    def one(keys: Any, leaf: Any) -> Any:
        path = join(*names_of(keys))
        if is_frame(leaf):
            return read_frame(path, leaf, spec)
        if is_series(leaf) and leaf.name not in (None, ""):
            spec.origin.columns[path] = [str(leaf.name)]
        leaf = leaf.to_numpy() if is_series(leaf) else leaf
        if pads and padding.holds_sequences(leaf):
            lengths = padding.lengths_of(path, leaf, spec.origin)
            if np.ptp(lengths) or _are_sequences(path, lengths, spec, unusual):
                return padding.joined(path, list(map(_example, leaf)), spec.fills, spec.origin)
        return leaf if isinstance(leaf, Ragged) else as_array(path, leaf, spec.origin)

    unusual: set[int] = set()
    converted = jax.tree.map_with_path(one, batch, is_leaf=is_one_part)
    if not jax.tree.leaves(converted.x):
        raise ValueError(f"x is empty: it holds no array. Got {batch.x!r}.")
    require_one_order(batch._asdict())
    if has_sequences := pads and padding.is_ragged(converted):
        spec.fills.require_known(by_path(converted))
        note_lengths(converted, spec)
    if has_sequences or not whole:
        _require_same_rows(converted)
    return converted


def _with_columns(batch: Batch, spec: DataSpec) -> Batch:
    """The batch, where a list with an array for each example is no longer a list of inputs."""
    x = batch.x
    if isinstance(x, list) and 1 < len(spec.required_inputs) <= len(x) <= len(spec.inputs):
        x = tuple(x)
    mask = x.get(MASK_KEY) if isinstance(x, dict) else None
    x = padding.as_column(x, len(mask) if isinstance(mask, Sized) else None)
    first: Any = next(iter(jax.tree.leaves(x, is_one_part)), None)
    rows = len(first) if isinstance(first, Sized) and getattr(first, "ndim", 1) != 0 else 0
    return Batch(x, *padding.as_column(batch[1:], rows))


def _are_sequences(path: str, lengths: np.ndarray, spec: DataSpec, unusual: set[int]) -> bool:
    """Whether to pad lists of one length: if they have been, or are `unusual` for the model.

    That is a length of an input other than the one that the model was built on.
    """
    built, length = by_path(spec.built_on, "x").get(path), int(lengths[0])
    if spec.fills.pad is not None and built is not None and built.shape[1:2] != (length,):
        unusual.add(length)
    return LENGTH_OF.format(path) in spec.columns or length in unusual


def _example(cell: Any) -> np.ndarray:
    try:
        return from_tensor(cell) if hasattr(cell, "detach") else _stacked(cell)
    except ValueError:  # Its own items differ in length.
        return np.fromiter(cell, object)


def note_lengths(batch: Batch, spec: DataSpec) -> None:
    """Keep which arrays hold sequences, for later data whose examples happen to be equally long."""
    lengths = {path: a.lengths for path, a in by_path(batch).items() if isinstance(a, Ragged)}
    for paths in padding.groups_of(lengths):
        for key in map(LENGTH_OF.format, paths):
            if spec.columns.get(key, [None])[0] not in paths:
                spec.columns[key] = paths[:1]


def _is_plain(part: Any, x: Any) -> bool:
    """Whether `part` and `x` are NumPy arrays with the same rows, and `part` holds numbers."""
    plain = type(part) is type(x) is np.ndarray and part.dtype.kind in "fiub"
    return plain and part.ndim > 0 and part.shape[:1] == x.shape[:1]


def _as_dict(part: Any) -> Any:
    """A structured array or any other mapping as a dict, which JAX can walk."""
    if isinstance(part, np.ndarray) and part.dtype.names:
        return {field: part[field] for field in part.dtype.names}
    return dict(part) if isinstance(part, Mapping) and not isinstance(part, dict) else part


def _require_same_rows(batch: Batch) -> None:
    leaves = by_path(batch)
    if scalars := [path for path, leaf in leaves.items() if leaf.ndim == 0]:
        raise ValueError(
            f"{scalars[0]} is a single value, but data needs a first axis of rows. Write "
            "x[None] for one row, or bind a constant to the module with functools.partial."
        )
    if len({leaf.shape[0] for leaf in leaves.values()}) == 1:
        return
    sizes = [f"{path} has {leaf.shape[0]}" for path, leaf in leaves.items()]
    shown = sizes if len(sizes) <= 8 else [*sizes[:7], f"{sizes[-1]} (of {len(sizes)} arrays)"]
    fix = (
        "If this is one whole batch, such as a graph, pass a list of batches: [(x, y)] or "
        "[(x, y, sample_weight)]. Bind an array that all rows share with functools.partial."
    )
    if type(batch.x) in (list, tuple) and len(batch.x) > 8:
        fix = (
            "If each item is one example, such as a graph, join and pad them into batches, and "
            "pass a list of (x, y, sample_weight)."
        )
    if len(leaves) > 8:
        fix += f" {TO_PAD}"
    raise ValueError(
        f"The data has parts of different lengths: {', '.join(shown)}. "
        f"Each needs the same number of rows on its first axis. {fix}"
    )


def as_array(path: str, value: Any, origin: RowOrigin) -> Any:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        if is_key(value):
            raise TypeError(f"{path} holds typed keys. Pass jax.random.key_data({path}) instead.")
        return value
    if hasattr(value, "toarray"):
        raise TypeError(f"{path} is a sparse matrix. Pass {path}.toarray(), or dense batches.")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{path} has masked values. Fill them, and give them sample_weight 0.")
    value = from_tensor(value) if hasattr(value, "detach") else value
    try:
        array = value if isinstance(value, np.memmap) else _stacked(value)
    except ValueError as error:
        message = f"{origin.subject(path)} has rows of different lengths. {TO_PAD}"
        raise ValueError(message) from error
    if array.dtype == object and set(map(type, array.flat)) - {int, float} == {decimal.Decimal}:
        return array.astype(float)
    if array.dtype.kind in "OUSTMm" or array.dtype.names:
        raise not_numbers(path, array, origin)
    return array


def from_tensor(tensor: Any) -> np.ndarray:
    """PyTorch gives NumPy no bfloat16 or 8-bit floats, so those cross as float32."""
    tensor, name = tensor.detach().cpu(), str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        return tensor.float().numpy().astype(jnp.dtype(name))
    return tensor.numpy()


def _stacked(value: Any) -> np.ndarray:
    """Like `np.asarray`, but it also stacks a column of lists, which has an object in each row."""
    array = np.asarray(value)
    if array.dtype != object or array.ndim != 1 or not len(array):
        return array
    are_lists = all(isinstance(row, np.ndarray | list) for row in array)
    return np.stack([_stacked(row) for row in array]) if are_lists else array


# Frames.


def as_table(frame: Any) -> Any:
    """Any library's frame as one of Narwhals, which is slow to import."""
    import narwhals

    if type(frame).__name__ == "RecordBatch":
        return narwhals.from_arrow(frame, backend="pyarrow")
    return narwhals.from_native(frame, eager_only=True)


def index_columns(data: Any) -> set[str]:
    """The keys of a dict or the columns of a frame under which Arrow has stored a pandas index."""
    names, stored = data, []
    if not isinstance(data, Mapping):
        names = (table := as_table(data)).columns
        if table.implementation.is_pyarrow():
            stored = (table.to_native().schema.pandas_metadata or {}).get("index_columns", [])
    return {name for name in names if str(name).startswith("__index_level_") or name in stored}


def read_frame(path: str, frame: Any, spec: DataSpec) -> Any:
    """A dict of the columns if the model names them, or else a matrix in the order first seen."""
    table = as_table(frame)
    index = index_columns(table).difference(spec.columns.get(path, ()), spec.inputs, spec.outputs)
    labels = {str(label): label for label in table.columns if label not in index}
    if path == "x":
        wanted = [name for name in spec.required_inputs if name != spec.label_input]
        by_name = len(wanted) > 1 or len(labels.keys() & spec.inputs) > 1
    else:
        wanted, by_name = [], "/" not in path and not labels.keys().isdisjoint(spec.outputs)
    wanted = wanted if by_name else spec.columns.get(path, list(labels))
    if missing := [name for name in wanted if name not in labels]:
        raise ValueError(
            f"{path} lacks the column {listing(missing)}. The model reads {listing(wanted)}, "
            f"and this frame has {listing(labels)}."
        )
    if not (by_name or wanted):
        raise ValueError(f"{path} is empty: the frame has no columns.")
    origins = {
        k: spec.origin._replace(columns={path: [k]}) for k in (labels if by_name else wanted)
    }
    columns = {
        k: as_array(path, table.get_column(labels[k]).to_numpy(), origins[k]) for k in origins
    }
    if by_name:
        spec.origin.columns.update({join(path, name): [name] for name in labels})
        return columns
    matrix = np.stack(list(columns.values()), axis=1)
    for name, values in columns.items() if matrix.dtype == float else ():
        # Beyond 2**53, the matrix itself has lost what a later check would look for.
        if values.dtype.kind in "iu" and values.max(initial=0) > 2**53:
            require_digits(path, values, origins[name])
    spec.columns[path] = spec.origin.columns[path] = list(wanted)
    return matrix


def require_one_order(parts: Mapping[str, Any]) -> None:
    """Raise if pandas objects among these arguments have one index in two orders."""
    distinct: dict[str, Any] = {}  # The columns of one frame count as one.
    for name, part in parts.items():
        for keys, leaf in jax.tree.leaves_with_path(_as_dict(part), holds_values):
            own = leaf.to_native() if hasattr(type(leaf), "to_native") else leaf
            if hasattr(type(own), "iloc") and not any(map(own.index.equals, distinct.values())):
                distinct[name + jax.tree_util.keystr(keys)] = own.index
    for (first, a), (second, b) in itertools.combinations(distinct.items(), 2):
        if len(a) != len(b) or a.nlevels != b.nlevels or not a[:1].isin(b).all():
            continue
        ours, theirs = map(a.unique().get_indexer, (a, b))
        if (ours != theirs).any() and np.array_equal(np.sort(ours), np.sort(theirs)):
            prepare = "" if a.is_unique else "give each row an index of its own, then "
            raise ValueError(
                f"{first} and {second} have the same pandas index in different orders, as after "
                f"sorting or shuffling one of them. To pair their rows by index, {prepare}pass "
                f"{second}.loc[{first}.index]. To pair them by position, pass {second}.to_numpy()."
            )


# Labels and weights that are named by their keys in a dict, or their columns in a frame.


def take_labels(batch: Batch, spec: DataSpec) -> Batch:
    """The batch, with the parts of `x` that `spec.keys` names as its labels and weights."""
    if isinstance(x := _as_dict(batch.x), Rest) or (type(x) is np.ndarray and not any(spec.keys)):
        return batch
    have, index = [], set()
    if isinstance(x, dict):
        have, index = list(x), index_columns(x)
    elif is_frame(x):
        have = (table := as_table(x)).columns
        # With lists in its cells it is a dict. Otherwise `read_frame` sees to the index.
        if len(table) and any(isinstance(cell, list | np.ndarray) for cell in table.row(0)):
            x, index = {str(one.name): one for one in table.iter_columns()}, index_columns(table)
            have = list(x)
    keys = _keys_for(batch, have, spec)
    not_inputs = spec.columns.get(NOT_INPUTS, [])
    gone = {*keys.names(), *(not_inputs if spec.predicting else ())}
    if spec.by_batch and have:
        gone |= _ids({name: (x if isinstance(x, dict) else table)[name] for name in have}, spec)
    if not ((gone or index) and have):
        return batch._replace(x=x)

    def picked(names: Any) -> Any:
        if not isinstance(x, dict):
            return table[names if isinstance(names, str) else list(names)]
        return x[names] if isinstance(names, str) else {name: x[name] for name in names}

    y, weights = (own if k is None else picked(k) for k, own in zip(keys, batch[1:], strict=True))
    # Labels that the user did not name stay in `x`, where `preprocess=` may look for them.
    if keys.y not in (None, spec.keys.y) and spec.preprocessed and isinstance(x, dict):
        gone.remove(str(keys.y))
    if gone and not spec.predicting:
        spec.columns[NOT_INPUTS] = sorted(gone.union(not_inputs))
    gone = (gone | index).intersection(have).difference(spec.inputs)
    if isinstance(x, dict):
        return Batch(Rest({name: x[name] for name in have if name not in gone}, keys), y, weights)
    # Not `table[kept]`: pandas may number its columns, and a list of numbers selects rows.
    return Batch(table.drop(list(gone)), y, weights)


def _ids(columns: Mapping[str, Any], spec: DataSpec) -> set[str]:
    """The columns that are no input: text, or one number for each row beside known inputs.

    One whose name is nearly that of an input stays, so that it is refused as misspelt.
    """
    ranks = {name: _rank_of_numbers(column) for name, column in columns.items()}
    built = spec.built_on if isinstance(spec.built_on, Mapping) else ()
    known = ranks.keys() & {*spec.inputs, *built, *spec.columns.get("x", ())}
    if not known and hasattr(spec.built_on, "ndim"):
        known = {name for name, rank in ranks.items() if rank == spec.built_on.ndim > 1}
    others, unfilled = ranks.keys() - known, {*spec.inputs} - known
    flat = {name for name in others if ranks[name] == 1 and not suggestion(name, unfilled)}
    return {name for name in others if not ranks[name]} | (flat if known else set())


def _rank_of_numbers(column: Any) -> int:
    """The axes of a column, judging by its first cell, or 0 if that is text or another object."""
    column = column.to_numpy() if is_series(column) else column
    if isinstance(column, list | tuple) or getattr(column, "dtype", None) == np.dtype(object):
        first = next((cell for cell in column if cell is not None), None)
        if isinstance(first, numbers.Number | np.bool_):
            return 1
        return (rank := _rank_of_numbers(first)) and rank + 1
    if isinstance(column, Mapping):
        return max(map(_rank_of_numbers, column.values()), default=0)
    is_numeric = is_array_like(column) and getattr(column.dtype, "kind", "f") not in "USTMm"
    return max(np.ndim(column), 1) if is_numeric else 0


def _keys_for(batch: Batch, have: list[str], spec: DataSpec) -> Keys:
    """The keys that apply to a batch whose `x` has the keys or columns `have`."""
    keys, data = spec.keys, "the validation data" if spec.inherits_keys else "the data"
    if spec.inherits_keys and batch.y is not None:
        weights = keys._replace(y=None)
        fills = batch.sample_weight is None and set(weights.names()) <= set(have)
        return weights if fills else Keys()
    for argument, names, part in zip(keys._fields, keys, batch[1:], strict=True):
        if names is not None and (not have or part is not None):
            found = f"its own {argument}" if have else f"a {type(batch.x).__name__} as x"
            raise ValueError(
                f"{argument}={names!r} names a key of a dict or a column of a frame, but {data} "
                f"has {found}. Give it as one dict or frame, or leave that name out."
            )
        if missing := [name for name in Keys(names).names() if name not in have]:
            raise ValueError(
                f"{argument} names {missing[0]!r}, but {data} has no such key or column."
                f"{suggestion(missing[0], have)} It has: {listing(have)}."
            )
    if keys.y is None and batch.y is None and spec.wants_labels and not spec.predicting:
        return keys._replace(y=next((name for name in LABEL_KEYS if name in have), None))
    return keys


# From 64 bits to 32.

_NARROW = frozenset(map(np.dtype, ("float32", "int32", "uint8", "bool")))
_LARGE = 2**21  # Below this, float32 moves no number by more than 1/16.
_GRAIN = 1 / 16  # Large numbers that differ by less than this differ only by noise.
_FEW_VALUES = 2**14
_ROWS, _ONE_BATCH = RowOrigin({}), RowOrigin({}, batches=1)


def narrow(batch: Batch, origin: RowOrigin = _ROWS) -> Batch:
    """Give host arrays the dtypes that JAX will use, refusing values that would not survive."""
    if all(leaf.dtype in _NARROW for leaf in jax.tree.leaves(batch)):
        return batch
    return map_by_path(functools.partial(narrow_array, origin=origin), batch)


def narrow_array(path: str, array: Any, origin: RowOrigin = _ONE_BATCH) -> Any:
    if (dtype := jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))) == array.dtype:
        return array
    # Data that is held whole has been judged once, by all of its rows.
    if origin.batches and _is_double(array) and not path.startswith("sample_weight"):
        require_digits(path, array, origin)
    if dtype.kind in "iu" and array.size:
        low, high, limits = array.min(), array.max(), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise _overflow(path, array, low if low < limits.min else high, dtype, origin)
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype)
    except FloatingPointError:
        finite = array[np.isfinite(array)]
        raise _overflow(path, array, finite[np.abs(finite).argmax()], dtype, origin) from None


def _overflow(path: str, array: Array, value: Any, dtype: Any, origin: RowOrigin) -> ValueError:
    found = f"{path} holds {value}"
    if path in origin.columns:
        found = origin.cell(path, array, first_of(np.asarray(array == value)))
    return ValueError(
        f"{found}, which would overflow {dtype}, the type that JAX computes in. "
        'Rescale or renumber it, or call jax.config.update("jax_enable_x64", True) first.'
    )


def check_digits(batch: Batch, origin: RowOrigin) -> None:
    """Refuse float64 inputs and labels whose values float32 would not keep apart."""
    if any(map(_is_double, jax.tree.leaves(batch[:2]))):  # Paths take longer to make.
        for path, leaf in by_path(Batch(batch.x, batch.y)).items():
            if _is_double(leaf):
                require_digits(path, leaf, origin)


def _is_double(array: Any) -> bool:
    return is_array(array) and array.dtype.kind == "f" and array.itemsize > 4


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
