"""From a call's arguments to a `Source`: telling arrays from streams, and opening either."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch, Keys, Names, as_batch, count_rows
from adapters._core.errors import check_count
from adapters._core.paths import require_shallow
from adapters._data import convert, hugging_face, padding, streams
from adapters._data.arrays import ArraySource, RaggedSource, take
from adapters._data.cell_errors import RowOrigin
from adapters._data.convert import TO_PAD, holds_values, is_array_like, is_frame
from adapters._data.hugging_face import Transformed, TransformedSource
from adapters._data.loaders import LoaderSource, PyDatasetSource
from adapters._data.source import DEFAULT_BATCH_SIZE, DataSpec, NoData, Options, Source
from adapters._data.streams import Stream, StreamSource

Data = Batch | Stream | Transformed
"""The user's data: one batch of all its rows, a stream, or rows that a transform is yet to make."""


def read(x: Any, y: Any, sample_weight: Any, spec: DataSpec, whole: bool = False) -> Data:
    """Read a call's arguments. `whole` is as for `convert`."""
    if x is None and y is None and sample_weight is None and not spec.predicting:
        return Batch(None)
    require_shallow(x=x, y=y, sample_weight=sample_weight)
    # Beside an array, a list of words is more likely labels that are yet to be numbered.
    are_labels = isinstance(y, list) and is_array_like(x) and not is_frame(x)
    if not are_labels and any(keys := keys_in(y, sample_weight)):
        spec = dataclasses.replace(spec, keys=keys, inherits_keys=False)
        y, sample_weight = None if keys.y else y, None if keys.sample_weight else sample_weight
    has_labels = y is not None or sample_weight is not None
    x = hugging_face.readable(x, spec, are_rows=has_labels)
    y, sample_weight = (hugging_face.readable(part, spec) for part in (y, sample_weight))
    if _is_stream(x):
        x = Stream(x, spec)
    elif data := hugging_face.transformed(Batch(x, y, sample_weight), spec):
        return data.batch(slice(None)) if whole else data
    elif isinstance(x, list) and streams.are_examples(x, spec, has_labels):
        x = padding.collated(x, spec.keys.names())
        if isinstance(x, tuple) and not has_labels and len(x) != len(spec.required_inputs):
            x, y, sample_weight = as_batch(x)
        return convert.convert(convert.take_labels(Batch(x, y, sample_weight), spec), spec, whole)
    elif isinstance(x, list) and (not holds_values(x) or _holds_batches(x, spec)):
        x = _read_frames(x, y, spec) if all(map(is_frame, x)) else _read_list(x, y, spec)
    if not isinstance(x, Stream):
        rows = [y, sample_weight]
        if not spec.fills.apply_to(x):
            rows = [np.stack(part) if _lists_rows_of(part, x) else part for part in rows]
        return convert.convert(convert.take_labels(Batch(x, *rows), spec), spec, whole)
    if has_labels:
        raise ValueError(
            f"x is a stream ({type(x.data).__name__}), so it must bring its own labels and "
            "weights. Leave y and sample_weight out, and yield (x, y) or (x, y, sample_weight). "
            "Or yield dicts, and pass the keys, as in y='labels'."
        )
    return x


def keys_in(y: Any, sample_weight: Any) -> Keys:
    """The keys or columns that these arguments name, where they are not data."""

    def names(value: Any) -> Names:
        if isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value):
            return tuple(value)
        return value if isinstance(value, str) else None

    return Keys(names(y), names(sample_weight))


def read_validation(data: Any, spec: DataSpec, inherited: Keys) -> Data:
    """Read `(x, y)`, `(x, y, sample_weight)` or `x`, by the training data's keys or its own."""
    is_pair = isinstance(data, list) and 1 < len(data) <= 3 and is_array_like(data[-1])
    if is_pair and (names := _shared_columns(data)):  # Frames that bring their labels are batches.
        is_pair = spec.wants_labels and names.isdisjoint([*inherited.names(), *LABEL_KEYS])
    batch = as_batch(data) if is_pair or isinstance(data, tuple) else Batch(data)
    return read(*batch, dataclasses.replace(spec, keys=inherited, inherits_keys=True))


def with_labels(data: Batch | Transformed) -> Batch:
    """The data with its labels at hand, which a transform takes a pass to make."""
    return data if isinstance(data, Batch) else data.joined_labels()


def with_padded_labels(data: Batch | Transformed) -> Batch:
    """The same as arrays. Inputs of different lengths become stand-ins, of which shapes count."""
    if not padding.is_ragged(data := with_labels(data)):
        return data
    x = jax.tree.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape), data.x)
    return padding.pad(data._replace(x=x), RowOrigin({})).batch


def split(data: Data, fraction: float) -> tuple[Any, Any]:
    """Hold out the last rows, before any shuffling, as Keras does."""
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split must lie between 0 and 1, got {fraction!r}.")
    if isinstance(data, Transformed):
        first, last = split(Batch(data.rows), fraction)
        return dataclasses.replace(data, rows=first.x), dataclasses.replace(data, rows=last.x)
    if not isinstance(data, Batch) or data.x is None:
        raise ValueError("validation_split needs arrays. With a stream, pass validation_data.")
    rows = count_rows(data)
    kept = math.floor(rows * (1 - fraction) + 1e-9)
    if not 0 < kept < rows:
        raise ValueError(
            f"validation_split={fraction} of {rows} rows leaves {kept} to train on and "
            f"{rows - kept} to validate on. Neither may be empty: pass more data."
        )
    return take(data, slice(kept)), take(data, slice(kept, None))


def open_source(data: Any, spec: DataSpec, options: Options) -> Source:
    """A source for what `read` returned, or for an iterable of `Batch`es."""
    size, processes = options.batch_size, options.processes
    size = DEFAULT_BATCH_SIZE if size is None else check_count("batch_size", size)
    if isinstance(data, Stream):
        is_of_keras = convert.is_instance(data.data, "keras.utils.PyDataset")
        return (PyDatasetSource if is_of_keras else LoaderSource)(data, options)
    if not isinstance(data, Batch | Transformed):
        return StreamSource(data, spec, options)
    if isinstance(data, Batch) and data.x is None:
        return NoData(options)
    if size % processes:
        raise ValueError(
            f"batch_size={size} cannot be shared equally by {processes} processes. "
            f"Pass a multiple of {processes}."
        )
    if isinstance(data, Transformed):
        return TransformedSource(data, size // processes, spec, options)
    kind = RaggedSource if padding.is_ragged(data) else ArraySource
    return kind(data, size // processes, options, spec.origin)


def as_given(x: Any, source: Source, size: int) -> Iterator[Any]:
    """Each batch of `x` in its own form. A stream's is the one that the source has just read."""
    if isinstance(source, StreamSource):
        while True:
            yield source.latest_batch()
    assert isinstance(source, ArraySource)

    def cut(part: Any, rows: slice) -> Any:
        if isinstance(part, Mapping):
            return {key: cut(column, rows) for key, column in part.items()}
        if isinstance(part, list) and len(part) == source.rows:
            return padding.with_text(part[rows]) if isinstance(part[0], Mapping) else part[rows]
        if is_frame(part) or jax.tree_util.all_leaves([part]):
            return getattr(part, "iloc", part)[rows]
        return jax.tree.map(lambda one: cut(one, rows), part, is_leaf=lambda one: one is not part)

    for start in range(0, source.rows, size):
        yield cut(x, slice(start, start + size))


def _is_stream(x: Any) -> bool:
    if isinstance(x, str | bytes | list | Mapping) or is_array_like(x) or convert.is_one_part(x):
        return False
    can_be_read = callable(x) or hasattr(x, "__iter__") or hasattr(x, "__getitem__")
    return can_be_read and jax.tree_util.all_leaves([x])


def _holds_batches(x: list[Any], spec: DataSpec) -> bool:
    """Whether the items are `(x, y)` with a list of sequences for each, to be padded."""
    first = x[0][0] if x and type(x[0]) is tuple and x[0] else None
    return spec.fills.apply_to(first) and padding.holds_sequences(first)


def _lists_rows_of(part: Any, x: Any) -> bool:
    """Whether `part` is a list with one array for each row of `x`, not one for each output."""
    if not isinstance(part, list) or holds_values(part) or not is_array_like(x):
        return False
    are_rows = (is_array_like(row) and np.shape(row)[:1] != (len(x),) for row in part)
    return len(part) == len(x) and all(are_rows)


def _count(y: Any) -> int:
    """The number of rows that the labels have."""
    labels = jax.tree.leaves(y, convert.is_one_part)[0]
    return len(labels) if hasattr(labels, "__len__") else 0


def _shared_columns(items: list[Any]) -> set[str]:
    """The names of the columns, if all items are frames that have the same."""
    each = {frozenset(map(str, convert.as_table(i).columns) if is_frame(i) else ()) for i in items}
    return set(*each) if len(each) == 1 else set()


def _read_frames(x: list[Any], y: Any, spec: DataSpec) -> Any:
    """A list of frames may hold batches, inputs, or one example each."""
    names, lengths = _shared_columns(x), {len(frame) for frame in x}
    inputs = tuple(x) if len(x) <= len(spec.inputs) else x  # A module may take them as one list.
    if y is None:
        if names & {*spec.keys.names(), *LABEL_KEYS, *spec.inputs, *spec.columns.get("x", ())}:
            return Stream([*x], spec)
        takes_several = max(len(spec.required_inputs), len(spec.input_ranks)) > 1
        if len(lengths) == 1 and (takes_several or not names):
            return inputs
        built_rank = getattr(spec.built_on, "ndim", None)
        are_examples = built_rank == 3
        if names and not are_examples and (built_rank or len(lengths) > 1 or len(x) == 1):
            return Stream([*x], spec)
    elif lengths == {_count(y)}:
        return inputs if len(x) > 1 else x[0]
    else:
        are_examples = _count(y) == len(x)
    if are_examples and names and len(lengths) == 1:
        return np.stack([convert.read_frame("x/0", frame, spec) for frame in x])
    raise ValueError(
        f"x is a list of {len(x)} frames, which could be parts of one table, several inputs or one "
        "example each. Pass pd.concat(x) for one table, tuple(x) for inputs of the same rows, or "
        "np.stack(x) for examples."
    )


def _read_list(x: list[Any], y: Any, spec: DataSpec) -> Any:
    """A list of arrays may hold inputs, rows or batches. Refuse it when nothing says which."""
    if not all(map(is_array_like, x)):
        if y is not None and all(isinstance(item, Mapping) for item in x) and _count(y) == len(x):
            raise ValueError(
                f"x is a list of {len(x)} dicts, one for each label, but rows must lie in arrays. "
                "Pass {key: np.stack([row[key] for row in x]) for key in x[0]}. If they differ in "
                "size, as graphs do, pad them into batches, and pass a list of (x, y). "
                f"{TO_PAD}"
            )
        return Stream([*x], spec) if y is None else x
    if 1 < len(spec.required_inputs) <= len(x) <= len(spec.inputs):
        return tuple(x)
    shapes = {np.shape(item) for item in x}
    rank, built_rank = len(next(iter(shapes))), getattr(spec.built_on, "ndim", None)
    if y is not None:
        if (len(y) if isinstance(y, list) else _count(y)) != len(x):
            return tuple(x) if len(x) <= len(spec.inputs) else x
    elif built_rank == rank:
        return tuple(x) if 1 < len(x) <= len(spec.inputs) else Stream([*x], spec)
    elif built_rank != rank + 1 and (rank > 1 or len(shapes) > 1):
        raise ValueError(
            f"x is a list of {len(x)} arrays, which could be rows, inputs or batches. "
            "Pass np.stack(x) for rows, tuple(x) for inputs, or lambda: iter(x) for batches. "
            f"{TO_PAD}"
        )
    if len(shapes) > 1:
        raise ValueError(f"x has rows of different lengths. {TO_PAD}")
    return np.stack(x)
