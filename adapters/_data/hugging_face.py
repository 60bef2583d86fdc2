"""Hugging Face `datasets` objects, whose items are rows unless `batch` has made them batches."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing, warn
from adapters._core.registry import loaded_type
from adapters._data.layout import NOT_INPUTS, Layout
from adapters._data.source import DEFAULT_BATCH_SIZE


def _is(value: Any, *kinds: str) -> bool:
    return any(isinstance(value, loaded_type(f"datasets.{kind}") or ()) for kind in kinds)


def readable(data: Any, layout: Layout, named: Collection[str] = ()) -> Any:
    """A data set or one of its columns as arrays, or as a stream of batches. Else `data` itself."""
    if _is(data, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"Got all the splits {listing(data)}. Pass one, as in data['train'].")
    dataset = data
    path: list[str] = []
    while _is(dataset, "Column", "IterableColumn"):
        dataset, path = dataset.source, [dataset.column_name, *path]
    if not _is(dataset, "Dataset", "IterableDataset"):
        return data
    dataset = dataset.select_columns(path[:1]) if path and not _transforms(dataset) else dataset
    reading = _Reading(layout, path, {*named, *layout.columns.get(NOT_INPUTS, ())})
    if _holds_batches(dataset, layout):
        return _Batches(dataset, reading, None)
    if _is(dataset, "IterableDataset"):
        return _Batches(dataset, reading, layout.batch_size or DEFAULT_BATCH_SIZE)
    if not _transforms(dataset):
        dataset = dataset.with_format("numpy", dataset.format["columns"])
    elif not layout.predicting:
        warn(
            "The data set is read whole, so its transform runs once and not for each epoch. For "
            "fresh random changes pass lambda: data.shuffle().iter(32), or Model(preprocess=)."
        )
    return reading.of(dataset[:])


@dataclasses.dataclass(frozen=True)
class _Reading:
    """Which part of some rows is wanted: one column, or all that a model could read."""

    layout: Layout
    path: list[str]
    named: set[str]

    def of(self, rows: Any) -> Any:
        if self.path:
            part = rows[self.path[0]]
            for name in self.path[1:]:
                part = [row[name] for row in part]
            return part
        if not isinstance(rows, Mapping):  # It is formatted as a frame.
            return rows
        layout = self.layout
        wanted = self.named.union(layout.inputs)
        columns = {key: part for key, part in rows.items() if key in wanted or not _is_text(part)}
        features = columns.keys() - self.named - {"label", "labels"}
        is_flat = len(features) > 1 and all(_depth(part) == 1 for part in columns.values())
        if not is_flat or layout.preprocessed or layout.lent:
            return {key: _pixels(part) for key, part in columns.items()}
        import pyarrow

        return pyarrow.table({key: np.asarray(part) for key, part in columns.items()})


@dataclasses.dataclass(frozen=True)
class _Batches:
    """The data set's items, or its rows in batches of this `size`."""

    dataset: Any
    reading: _Reading
    size: int | None

    def __iter__(self) -> Iterator[Batch]:
        batches = self.dataset if self.size is None else self.dataset.iter(self.size)
        return (Batch(self.reading.of(batch)) for batch in batches)

    def __len__(self) -> int:
        return len(self.dataset)


def _transforms(dataset: Any) -> bool:
    return _is(dataset, "Dataset") and dataset.format["type"] == "custom"


def _holds_batches(dataset: Any, layout: Layout) -> bool:
    """Whether the data set's items are batches, and not rows.

    Its `batch` method leaves no public mark, and a batch of numbers looks like a row of tokens.
    """
    if _is(dataset, "IterableDataset") and _went_through_batch(dataset):
        return True
    first: dict[str, Any] = next(
        iter(dataset.with_format("numpy") if not _transforms(dataset) else dataset), {}
    )
    if len({len(part) if _depth(part) else None for part in first.values()} - {None}) != 1:
        return False
    if min(depths := [_depth(part) for part in first.values()]) == 0:
        return False
    if _is(dataset, "Dataset") and _is_stored_in_batches(dataset, max(depths)):
        return True
    if len(depths) > 1 and max(depths) > 1 and layout.batch_size is None:
        raise ValueError(
            f"In this data set's first item, {listing(first)} all have the same length, so it "
            "could be a row or a batch. Pass batch_size= if it is a row, and lambda: iter(data) "
            "if it is a batch."
        )
    return False


def _went_through_batch(dataset: Any) -> bool:
    stage = vars(dataset).get("_ex_iterable")
    while stage is not None:
        function = getattr(stage, "function", None)
        function = getattr(function, "func", function)
        is_theirs = str(getattr(function, "__module__", "")).startswith("datasets.")
        if is_theirs and getattr(function, "__name__", "").startswith("_batch_"):
            return True
        stage = getattr(stage, "ex_iterable", None)
    return False


def _is_stored_in_batches(dataset: Any, depth: int) -> bool:
    """Whether each item has its own Arrow chunk, as after `batch`, or only the last is short."""
    column = dataset.data.column(0)
    if column.num_chunks == len(column):
        return len(column) > 1 or depth > 1
    if len(column) < 3 or not hasattr(column.chunk(0), "value_lengths"):
        return False
    *lengths, last = (n for chunk in column.chunks for n in chunk.value_lengths().to_pylist())
    return len(set(lengths)) == 1 and last < lengths[0]


def _depth(part: Any) -> int:
    """How many axes a cell or a column has, judging by its first entries."""
    if isinstance(part, list) or (isinstance(part, np.ndarray) and part.dtype == object):
        return 1 + _depth(part[0]) if len(part) else 1
    return np.ndim(part)


def _is_text(part: Any) -> bool:
    while isinstance(part, list | np.ndarray) and len(part):
        part = part[0]
    return isinstance(part, str | bytes)


def _pixels(part: Any) -> Any:
    """A list of Pillow's images of one size as an array. Any other column stays as it is."""
    is_images = isinstance(part, list) and part and hasattr(part[0], "__array_interface__")
    return np.stack(part) if is_images and len({np.shape(one) for one in part}) == 1 else part
