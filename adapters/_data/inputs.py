"""Telling arrays from streams, and opening either."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch, Keys, as_batch, count_rows
from adapters._core.errors import check_count
from adapters._core.paths import require_shallow
from adapters._data import hugging_face
from adapters._data.arrays import ArraySource, take
from adapters._data.convert import (
    as_table,
    convert,
    holds_values,
    is_array_like,
    is_frame,
    read_frame,
)
from adapters._data.indexed import (
    PyDatasetSource,
    Transformed,
    TransformedSource,
    has_transform,
    is_py_dataset,
    transformed,
)
from adapters._data.named_parts import Naming, names_in
from adapters._data.source import DEFAULT_BATCH_SIZE, DataSpec, NoData, Options, Source
from adapters._data.streams import Stream, StreamSource


def read(
    x: Any,
    y: Any,
    sample_weight: Any,
    layout: DataSpec,
    whole: bool = False,
    inherited: Keys | None = None,
) -> Batch | Stream | Transformed:
    """The user's data as one batch of all its rows, as a stream, or as rows yet to be made.

    `whole` is as for `convert`. If `y` and `sample_weight` name no keys, those in `inherited`,
    which are the training data's, apply.
    """
    if x is None and y is None and sample_weight is None and not layout.predicting:
        return Batch(None)
    require_shallow(x=x, y=y, sample_weight=sample_weight)
    # Beside an array, a list of words is more likely labels that are yet to be numbered.
    keys = (
        Keys()
        if is_array_like(x) and isinstance(y, list) and not is_frame(x)
        else keys_in(y, sample_weight)
    )
    y, sample_weight = (
        None if names else a for names, a in zip(keys, (y, sample_weight), strict=True)
    )
    naming = Naming(keys) if any(keys) or inherited is None else Naming(inherited, True)
    x = _readable(x, layout, naming, are_rows=y is not None or sample_weight is not None)
    y, sample_weight = (_readable(part, layout, naming) for part in (y, sample_weight))
    if has_transform(parts := Batch(x, y, sample_weight)) and not _is_stream(x):
        data = transformed(parts, naming, layout)
        return data.batch(slice(None)) if whole else data
    if isinstance(x, list) and not holds_values(x):
        x = _read_list(x, y, layout, naming.keys)
    if isinstance(x, _Batches):
        x = list(x)  # Messages name the type that the user passed.
    elif not _is_stream(x):
        rows = [np.stack(part) if _lists_rows_of(part, x) else part for part in (y, sample_weight)]
        return convert(naming.split(Batch(x, *rows), layout), layout, whole)
    if y is not None or sample_weight is not None:
        raise ValueError(
            f"x is a stream ({type(x).__name__}), so it must bring its own labels and weights. "
            "Leave y and sample_weight out, and yield (x, y) or (x, y, sample_weight). Or yield "
            "dicts, and pass the keys, as in y='labels'."
        )
    return Stream(x, naming)


def keys_in(y: Any, sample_weight: Any) -> Keys:
    return Keys(names_in(y), names_in(sample_weight))


def read_validation(data: Any, layout: DataSpec, inherited: Keys) -> Batch | Stream | Transformed:
    """Like `read`, for `validation_data`: `(x, y)`, `(x, y, sample_weight)`, or `x` alone."""
    is_pair = isinstance(data, list) and 1 < len(data) <= 3 and is_array_like(data[-1])
    if is_pair and (names := _shared_columns(data)):  # Frames that bring their labels are batches.
        is_pair = layout.wants_labels and names.isdisjoint([*inherited.names(), *LABEL_KEYS])
    batch = as_batch(data) if is_pair or isinstance(data, tuple) else Batch(data)
    return read(*batch, layout, inherited=inherited)


def _readable(part: Any, layout: DataSpec, naming: Naming, are_rows: bool = True) -> Any:
    """`part`, with Hugging Face's objects as arrays or streams, in a dict or a tuple too."""
    one = functools.partial(hugging_face.readable, layout=layout, named=naming.keys.names())
    if type(part) is dict:
        return {key: one(value, are_rows=True) for key, value in part.items()}
    if type(part) is tuple:
        return tuple(one(value, are_rows=True) for value in part)
    return one(part, are_rows=are_rows)


def with_labels(data: Batch | Transformed) -> Batch:
    """The data with its labels at hand, which a transform takes a pass to make."""
    return data if isinstance(data, Batch) else data.joined_labels()


def split(data: Batch | Stream | Transformed, fraction: float) -> tuple[Any, Any]:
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


def open_source(data: Any, layout: DataSpec, options: Options) -> Source:
    """A source for what `read` returned, or for an iterable of `Batch`es."""
    size, processes = options.batch_size, options.processes
    size = DEFAULT_BATCH_SIZE if size is None else check_count("batch_size", size)
    if isinstance(data, Stream) and is_py_dataset(data.data):
        return PyDatasetSource(data, layout, options)
    if not isinstance(data, Batch | Transformed):
        return StreamSource(data, layout, options)
    if isinstance(data, Batch) and data.x is None:
        return NoData(options)
    if size % processes:
        raise ValueError(
            f"batch_size={size} cannot be shared equally by {processes} processes. "
            f"Pass a multiple of {processes}."
        )
    if isinstance(data, Transformed):
        return TransformedSource(data, size // processes, layout, options)
    return ArraySource(data, size // processes, options, layout.origin)


class _Batches(list[Any]):
    """A list that is known to hold batches."""


def _is_stream(x: Any) -> bool:
    if isinstance(x, str | bytes) or is_array_like(x) or is_frame(x) or holds_values(x):
        return False
    if isinstance(x, Mapping) or not jax.tree_util.all_leaves([x]):
        return False
    return callable(x) or hasattr(x, "__iter__") or hasattr(x, "__getitem__")


def _lists_rows_of(part: Any, x: Any) -> bool:
    """Whether `part` is a list with one array for each row of `x`, not one for each output."""
    if not isinstance(part, list) or holds_values(part) or not is_array_like(x):
        return False
    are_rows = (is_array_like(row) and np.shape(row)[:1] != (len(x),) for row in part)
    return len(part) == len(x) and all(are_rows)


def _count(y: Any) -> int:
    """The number of rows that the labels have."""
    labels = jax.tree.leaves(y, lambda part: holds_values(part) or is_frame(part))[0]
    return len(labels) if hasattr(labels, "__len__") else 0


def _shared_columns(items: list[Any]) -> set[str]:
    """The names of the columns, if all items are frames that have the same."""
    each = {frozenset(map(str, as_table(i).columns) if is_frame(i) else ()) for i in items}
    return set(*each) if len(each) == 1 else set()


def _read_frames(x: list[Any], y: Any, layout: DataSpec, keys: Keys) -> Any:
    """A list of frames may hold batches, inputs, or one example each."""
    names, lengths = _shared_columns(x), {len(frame) for frame in x}
    inputs = tuple(x) if len(x) <= len(layout.inputs) else x  # A module may take them as one list.
    if y is None:
        known = *keys.names(), *LABEL_KEYS, *layout.inputs, *layout.columns.get("x", ())
        if not names.isdisjoint(known):
            return _Batches(x)
        takes_several = max(len(layout.required_inputs), len(layout.input_ranks)) > 1
        if len(lengths) == 1 and (takes_several or not names):
            return inputs
        are_examples = layout.input_rank == 3
        if names and not are_examples and (layout.input_rank or len(lengths) > 1 or len(x) == 1):
            return _Batches(x)
    else:
        if lengths == {rows := _count(y)}:
            return inputs if len(x) > 1 else x[0]
        are_examples = rows == len(x)
    if are_examples and names and len(lengths) == 1:
        return np.stack([read_frame("x/0", frame, layout) for frame in x])
    raise ValueError(
        f"x is a list of {len(x)} frames, which could be parts of one table, several inputs or one "
        "example each. Pass pd.concat(x) for one table, tuple(x) for inputs of the same rows, or "
        "np.stack(x) for examples."
    )


def _read_list(x: list[Any], y: Any, layout: DataSpec, keys: Keys) -> Any:
    """A list of arrays may hold inputs, rows or batches. Refuse it when nothing says which."""
    if all(map(is_frame, x)):
        return _read_frames(x, y, layout, keys)
    if not all(is_array_like(item) for item in x):
        if all(isinstance(item, Mapping) for item in x) and y is not None and _count(y) == len(x):
            raise ValueError(
                f"x is a list of {len(x)} dicts, one for each label, but rows must lie in arrays. "
                "Pass {key: np.stack([row[key] for row in x]) for key in x[0]}. If they differ in "
                "size, as graphs do, pad them into batches, and pass a list of (x, y)."
            )
        return _Batches(x) if y is None else x
    if 1 < len(layout.required_inputs) <= len(x) <= len(layout.inputs):
        return tuple(x)
    shapes = {np.shape(item) for item in x}
    rank = len(next(iter(shapes)))
    if y is not None:
        labels = y if isinstance(y, list) else jax.tree.leaves(y, holds_values)[0]
        if len(labels) != len(x):
            return tuple(x) if len(x) <= len(layout.inputs) else x
    elif layout.input_rank == rank:
        return tuple(x) if 1 < len(x) <= len(layout.inputs) else _Batches(x)
    elif layout.input_rank != rank + 1 and (rank > 1 or len(shapes) > 1):
        raise ValueError(
            f"x is a list of {len(x)} arrays, which could be rows, inputs or batches. "
            "Pass np.stack(x) for rows, tuple(x) for inputs, or lambda: iter(x) for batches."
        )
    if len(shapes) > 1:
        raise ValueError("x has rows of different lengths. Pad them, or pass a stream of batches.")
    return np.stack(x)
