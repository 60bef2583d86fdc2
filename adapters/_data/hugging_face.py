"""Hugging Face `datasets` objects: whether their items are rows or batches, and their values."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch
from adapters._core.errors import listing
from adapters._core.registry import loaded_type
from adapters._data.source import DEFAULT_BATCH_SIZE, NOT_INPUTS, DataSpec


def holds_text(column: Any) -> bool:
    kind = column.type
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return str(kind).removeprefix("large_").startswith(("string", "binary"))


def to_numpy(column: Any, dtype: np.dtype | None = None) -> Any:
    """A chunked column as an array, or a column of structs as a dict of them.

    A missing float is NaN. Any other gap, or rows of different lengths, give an array of objects,
    which is refused if the model reads it.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_struct(column.type):
        return {f.name: to_numpy(pc.struct_field(column, f.name), dtype) for f in column.type}
    values, shape = column, [len(column)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            storage = [chunk.storage for chunk in values.chunks]
            values = pa.chunked_array(storage, values.type.storage_type)
        if not isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            break
        lengths = pc.list_value_length(values).to_numpy()
        if values.null_count or (lengths != lengths[:1]).any():
            return _objects(column)
        values, shape = pc.list_flatten(values), [*shape, lengths.max(initial=0)]
    takes_nan = pa.types.is_floating(values.type) if dtype is None else dtype.kind == "f"
    if values.null_count and not takes_nan:
        return _objects(column)
    array = values.to_numpy().reshape(shape)
    return array.astype(dtype) if dtype is not None and array.dtype.kind in "biuf" else array


def _objects(column: Any) -> np.ndarray:
    return np.fromiter(column.to_pylist(), object)


_INDEX = re.compile(r"__index_level_\d+__")  # What `from_pandas` makes of a frame's index.


def _is(value: Any, *kinds: str) -> bool:
    return any(isinstance(value, loaded_type(f"datasets.{kind}") or ()) for kind in kinds)


def readable(data: Any, layout: DataSpec, named: Collection[str], are_rows: bool) -> Any:
    """A data set or a column as arrays, `Batches`, or a `Reader` that transforms. Else `data`."""
    if _is(data, "DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"Got all the splits {listing(data)}. Pass one, as in data['train'].")
    if inspect.isgenerator(data):
        batches = as_batches(data, layout, named)
        return iter(batches) if isinstance(batches, Batches) else data
    if (reader := _reader(data, layout, named)) is None:
        return data
    if not are_rows and _holds_batches(reader):
        return Batches(reader.dataset, None, reader)
    if _is(reader.dataset, "IterableDataset"):
        return Batches(reader.dataset, layout.batch_size or DEFAULT_BATCH_SIZE, reader)
    return reader if reader.transforms else reader.of(reader.formatted()[:])


def as_batches(data: Any, layout: DataSpec, named: Collection[str]) -> Any:
    """A data set, `iter(data)` or `data.iter(size)` as `Batches`. Anything else stays as it is.

    We read the data set behind such a generator, whose own items have lost dtypes and class names.
    """
    owner, arguments = data, {}
    is_new = inspect.isgenerator(data) and inspect.getgeneratorstate(data) == inspect.GEN_CREATED
    if is_new and re.fullmatch(r"(Iterable)?(Dataset|Column)\.(iter|__iter__)", data.__qualname__):
        arguments = dict(inspect.getgeneratorlocals(data))
        owner = arguments.get("self")
    if (reader := _reader(owner, layout, named)) is None:
        return data
    size, drops = arguments.get("batch_size"), arguments.get("drop_last_batch", False)
    return Batches(reader.dataset, size, reader, drops)


def _reader(data: Any, layout: DataSpec, named: Collection[str]) -> "Reader | None":
    path: list[str] = []
    while _is(data, "Column", "IterableColumn"):
        data, path = data.source, [data.column_name, *path]
    return Reader(data, path, layout, named) if _is(data, "Dataset", "IterableDataset") else None


class Reader:
    """Reads the column at `path` of a data set, or else all that a model could take."""

    def __init__(
        self, dataset: Any, path: list[str], layout: DataSpec, named: Collection[str]
    ) -> None:
        self.dataset, self.path, self.layout = dataset, path, layout
        self.named = {*named, *layout.columns.get(NOT_INPUTS, ())}
        self._format = dataset.format if _is(dataset, "Dataset") else {}
        self.transforms = self._format.get("type") == "custom"
        features = dataset.features or {}
        self._columns = self._format.get("columns", list(features))
        self._columns = path[:1] if path and not self.transforms else self._columns
        self._cells = {name: _innermost(features.get(name)) for name in self._columns}
        self._decoded = {k for k, cell in self._cells.items() if hasattr(cell, "decode_example")}
        dtype = self._format.get("format_kwargs", {}).get("dtype")
        dtype = str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype
        self._dtype = None if dtype is None else jnp.dtype(dtype)
        self._renumbered = self._other_classes()

    def formatted(self) -> Any:
        """A copy of the data set that gives what `of` takes.

        That is Arrow where we can have it: the NumPy format rounds float64 and widens uint8.
        """
        dataset = self.dataset
        if self.transforms:
            transform, keeps = (self._format[k] for k in ("format_kwargs", "output_all_columns"))

            def renumbering(rows: dict[str, Any]) -> Any:
                return transform["transform"]({k: self._renumber(k, v) for k, v in rows.items()})

            if self._renumbered:
                return dataset.with_transform(renumbering, self._columns, keeps)
            return dataset
        if _is(dataset, "Dataset"):
            return dataset.with_format("arrow", self._columns)
        if vars(dataset).get("_starting_state_dict"):  # The user's, which fits only their format.
            return copy.copy(dataset)
        # Rows that Python makes would reach Arrow one by one, and lose their dtypes on the way.
        plain = dataset.with_format(None)
        is_arrow = "Arrow" in plain.state_dict()["examples_iterable"].get("type", "")
        formatted = dataset.with_format("arrow") if is_arrow and not self._decoded else plain
        formatted.set_epoch(dataset.epoch)
        return formatted

    def of(self, rows: Any, first_only: bool = False) -> Any:
        """Some rows, or the first of them, as an array, a dict of arrays or a frame."""
        if not (isinstance(rows, Mapping) or hasattr(rows, "column_names")):  # A frame.
            return rows
        layout, names = self.layout, list(rows) if isinstance(rows, Mapping) else rows.column_names
        wanted = self.named.union(layout.inputs, layout.columns.get("x", ()))
        kept = (k for k in names if k in wanted or not (_INDEX.fullmatch(k) or _is_text(rows[k])))
        columns = {name: self._array(name, rows[name]) for name in self.path[:1] or kept}
        if first_only:
            columns = {name: _array(part[0]) for name, part in columns.items()}
        if self.path:
            part = columns
            for name in self.path:
                part = part[name] if isinstance(part, dict) else [row[name] for row in part]
            return part
        inputs = columns.keys() - self.named - {*LABEL_KEYS}
        is_flat = len(inputs) > 1 and all(_depth(part) == 1 for part in columns.values())
        is_one_text = first_only and "input_ids" in columns  # A frame would pass for a batch.
        if not is_flat or is_one_text or layout.preprocessed or layout.lent:
            return columns
        import pyarrow

        return pyarrow.table({name: np.asarray(part) for name, part in columns.items()})

    def _array(self, name: str, column: Any) -> Any:
        if self.transforms:
            return _array(column)
        cell: Any = self._cells.get(name)
        if not hasattr(column, "chunks"):
            is_typed = _is(cell, "Value", "ClassLabel") or hasattr(cell, "shape")
            array = _array(column, cell.dtype if is_typed else None)
        elif name in self._decoded:
            decoded = self.dataset.features.decode_column(column.to_pylist(), name)
            array = _array(decoded, self._dtype)
        else:
            array = to_numpy(column, self._dtype)
        if getattr(array, "dtype", None) == np.dtype(object) and _depth(array) > array.ndim:
            gaps = np.array([cell is None for cell in array.flat])
            if gaps.any():  # An error shows the first cell that is no number: let it be a gap.
                return np.where(gaps, np.array(None), 0)
        return self._renumber(name, array)

    def _other_classes(self) -> dict[str, list[str]]:
        """The model's class names, for each column that lists its own in another order."""
        layout, found = self.layout, {}
        unread = {*self.named, *LABEL_KEYS}.difference(layout.inputs) if layout.predicting else ()
        for name, cell in self._cells.items():
            if _is(cell, "ClassLabel") and name not in unread:
                key = f"(classes of {'label' if name in LABEL_KEYS else name})"
                if layout.training:
                    layout.columns.setdefault(key, list(cell.names))
                if layout.columns.get(key, cell.names) != cell.names:
                    found[name] = layout.columns[key]
        return found

    def _renumber(self, name: str, labels: Any) -> Any:
        """Labels by the model's numbers. Negative ones, which mark no class, stay."""
        if name not in self._renumbered or labels is None:
            return labels
        if isinstance(labels, list) or np.asarray(labels).dtype == object:
            return [self._renumber(name, one) for one in labels]
        own, known = self._cells[name].names, self._renumbered[name]
        result = np.array(labels)
        for number in np.unique(result[result >= 0]).astype(int):
            if own[number] not in known:
                raise ValueError(
                    f"The column {name!r} has the class {own[number]!r}, but the model was trained "
                    f"on {listing(known, 8)}. Leave such rows out with data.filter. To take the "
                    f"numbers as they are, pass data.cast_column({name!r}, ...) with "
                    "datasets.Value('int64') in place of the ClassLabel."
                )
            result[labels == number] = known.index(own[number])
        return result if result.ndim else result.item()


@dataclasses.dataclass
class Batches:
    """The items of a data set, or its rows in batches of this `size`."""

    dataset: Any
    size: int | None
    reader: Reader = dataclasses.field(compare=False)
    drops_last: bool = False
    _copy: Any = dataclasses.field(default=None, compare=False)  # The one that is being read.
    _start: Any = dataclasses.field(default=None, compare=False)

    def __iter__(self) -> Iterator[Batch]:
        dataset, start = self.reader.formatted(), self._start
        self._copy = self._start = None
        if start:
            dataset.load_state_dict(start)
        return self._read(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def state_dict(self) -> Any:
        return self._copy.state_dict() if _is(self._copy, "IterableDataset") else {}

    def load_state_dict(self, state: Any) -> None:
        self._start = state

    def _read(self, dataset: Any) -> Iterator[Batch]:
        self._copy = dataset
        for rows in dataset.iter(self.size or 1, self.drops_last):
            yield Batch(self.reader.of(rows, first_only=self.size is None))


def drops_examples(dataset: Any) -> bool:
    """Whether loading this data set's state would lose the examples in a shuffle buffer."""

    def shuffles(stage: Any) -> bool:
        parts = vars(stage)
        inner = [
            parts.get("_ex_iterable"),
            parts.get("ex_iterable"),
            *parts.get("ex_iterables", ()),
        ]
        return "Shuffle" in type(stage).__name__ or any(map(shuffles, filter(None, inner)))

    return _is(dataset, "IterableDataset") and shuffles(dataset)


def _holds_batches(reader: Reader) -> bool:
    """Whether the items are batches. Raises if they could as well be rows."""
    dataset, layout = reader.dataset, reader.layout
    # `batch` turns every feature into a list of free length.
    kinds = (dataset.features or {}).values()
    if any(not hasattr(kind, "feature") or getattr(kind, "length", -1) != -1 for kind in kinds):
        return False
    item: Any = next(iter(dataset if reader.transforms else dataset.with_format(None)), {})
    is_sized = (isinstance(cell, list) or getattr(cell, "ndim", 0) for cell in item.values())
    if not all(is_sized) or len(lengths := set(map(len, item.values()))) != 1:
        return False
    if _depth(item.get("input_ids")) == 1:
        return False
    inputs = item.keys() - reader.named - {*LABEL_KEYS}
    depths = {_depth(item[name]) for name in reader.path[:1] or inputs if not _is_text(item[name])}
    built = set(layout.input_ranks)
    if depths == {1} and inputs.issuperset(layout.columns.get("x", [None])):
        built = {1}  # The columns of a frame.
    size, [length] = layout.batch_size, lengths
    if built and depths == built and size in (None, length):
        return True
    if built and {depth + 1 for depth in depths} == built:
        return False
    if depths != built or not built:
        if len(item) == 1 and depths == {1}:  # It is read as any list of lists of numbers is.
            return False
        # Beside data.batch(n), batch_size=n may only repeat what the data says.
        if size and not (size == length and len(item) > 1 and max(depths, default=0) > 1):
            return False
    for_rows = "pass batch_size=" if size is None else "build the model on rows with model.init(x)"
    raise ValueError(
        f"The first item of this data set has {length} entries in {listing(item)}, so it could be "
        f"a row or a batch. If it is a batch, pass lambda: iter(data). If it is a row, {for_rows}, "
        "or pass the columns as NumPy arrays."
    )


def _innermost(feature: Any) -> Any:
    return _innermost(feature.feature) if hasattr(feature, "feature") else feature


def _depth(part: Any) -> int:
    """How many axes a cell or a column has, judging by its first entries."""
    if isinstance(part, list) or (getattr(part, "dtype", None) == np.dtype(object) and part.ndim):
        return 1 + _depth(part[0]) if len(part) else 1
    return np.ndim(part)


def _is_text(part: Any) -> bool:
    if hasattr(part, "chunks"):
        return holds_text(part)
    while isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
        part = next((one for one in part if one is not None), None)
    return isinstance(part, str | bytes)


def _array(part: Any, dtype: Any = None) -> Any:
    """A list of numbers, images or tensors as one array, if they have one shape."""
    if not isinstance(part, list):
        return part
    try:
        array = np.asarray(part)
    except ValueError:
        return np.fromiter(part, object)
    # NumPy would make a missing boolean False.
    is_cast = dtype is not None and (array.dtype.kind in "biuf" or str(dtype).startswith("float"))
    return array.astype(dtype) if is_cast else array
