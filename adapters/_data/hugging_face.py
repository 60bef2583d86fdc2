"""Hugging Face `datasets` objects: as arrays, as a stream, or as rows that a transform makes."""

import copy
import dataclasses
import inspect
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch, PerMemberBatch
from adapters._core.errors import listing
from adapters._data import padding, source, streams
from adapters._data.arrays import SAMPLED_ROWS, ArraySource, checksum
from adapters._data.cell_errors import RowOrigin
from adapters._data.convert import convert, index_columns, is_instance, take_labels
from adapters._data.source import Blocks, Check, DataSpec, Options, Position
from adapters._data.streams import StreamSource
from adapters._data.weights import with_class_weight


def readable(data: Any, spec: DataSpec, are_rows: bool = True) -> Any:
    """`data`, with each data set or column as arrays, `Batches`, or a `Reader` that transforms."""
    if type(data) is dict:
        return {key: readable(part, spec) for key, part in data.items()}
    if type(data) is tuple:
        return tuple(readable(part, spec) for part in data)
    if is_instance(data, "datasets.DatasetDict", "datasets.IterableDatasetDict"):
        raise TypeError(f"Got all the splits {listing(data)}. Pass one, as in data['train'].")
    if inspect.isgenerator(data):
        return iter(as_batches(data, spec))
    if (reader := _reader(data, spec)) is None:
        return data
    if not are_rows and reader.holds_batches():
        return Batches(reader.dataset, None, False, reader)
    if reader.is_iterable or (spec.by_batch and not are_rows):
        return Batches(reader.dataset, spec.batch_size or source.DEFAULT_BATCH_SIZE, False, reader)
    return reader if reader.transforms else reader.of(reader.formatted()[:])


def as_batches(data: Any, spec: DataSpec) -> Any:
    """A data set, `iter(data)` or `data.iter(size)` as `Batches`. Anything else stays as it is.

    We read the data set behind such a generator, whose own items have lost dtypes and class names.
    """
    given: Mapping[str, Any] = {"self": data}
    is_new = inspect.isgenerator(data) and inspect.getgeneratorstate(data) == inspect.GEN_CREATED
    if is_new and re.fullmatch(r"(Iterable)?(Dataset|Column)\.(iter|__iter__)", data.__qualname__):
        given = inspect.getgeneratorlocals(data)
    if (reader := _reader(given.get("self"), spec)) is None:
        return data
    size, drops_last = given.get("batch_size"), given.get("drop_last_batch", False)
    return Batches(reader.dataset, size, drops_last, reader)


def _reader(data: Any, spec: DataSpec) -> "Reader | None":
    path: list[str] = []
    while is_instance(data, "datasets.Column", "datasets.IterableColumn"):
        data, path = data.source, [data.column_name, *path]
    is_dataset = is_instance(data, "datasets.Dataset", "datasets.IterableDataset")
    return Reader(data, path, spec) if is_dataset else None


class Reader:
    """Reads the column at `path` of a data set, or else all that a model could take."""

    def __init__(self, dataset: Any, path: list[str], spec: DataSpec) -> None:
        self.dataset, self._path, self._spec = dataset, path, spec
        self._named = {*spec.keys.names(), *spec.columns.get(source.NOT_INPUTS, ())}
        self.is_iterable = is_instance(dataset, "datasets.IterableDataset")
        self._format = {} if self.is_iterable else dataset.format
        self.transforms = self._format.get("type") == "custom"
        features = dataset.features or {}
        self._columns = self._format.get("columns", list(features))
        self._columns = path[:1] if path and not self.transforms else self._columns
        self._cells = {name: _innermost(features.get(name), "feature") for name in self._columns}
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
        if self.transforms and self._renumbered:
            keeps = self._format["output_all_columns"]
            return dataset.with_transform(self._renumber_and_transform, self._columns, keeps)
        if not self.is_iterable:
            return dataset if self.transforms else dataset.with_format("arrow", self._columns)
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
        spec, names = self._spec, rows if isinstance(rows, Mapping) else rows.column_names
        wanted = self._named.union(spec.inputs, spec.columns.get("x", ()))
        index = index_columns(dict.fromkeys(names))
        kept = (k for k in names if k in wanted or not (k in index or _is_text(rows[k])))
        columns: Any = {name: self._column(name, rows[name]) for name in self._path[:1] or kept}
        if first_only:
            columns = {name: _array(part[0]) for name, part in columns.items()}
        for name in self._path:
            columns = columns[name] if isinstance(columns, dict) else [row[name] for row in columns]
        if (
            self._path
            or spec.preprocessed
            or spec.losses_call_module
            or len(self._inputs(columns)) < 2
        ):
            return columns
        is_one_text = first_only and "input_ids" in columns  # A frame would pass for a batch.
        if is_one_text or any(_depth(part) != 1 for part in columns.values()):
            return columns
        import pyarrow

        return pyarrow.table({name: np.asarray(part) for name, part in columns.items()})

    def holds_batches(self) -> bool:
        """Whether the items are batches. Raises if they could as well be rows."""
        dataset, spec = self.dataset, self._spec
        # `batch` turns every feature into a list of free length.
        kinds = (dataset.features or {}).values()
        if any(not hasattr(kind, "feature") or getattr(kind, "length", -1) != -1 for kind in kinds):
            return False
        item: Any = next(iter(dataset if self.transforms else dataset.with_format(None)), {})
        is_sized = (isinstance(cell, list) or getattr(cell, "ndim", 0) for cell in item.values())
        if not all(is_sized) or len(lengths := set(map(len, item.values()))) != 1:
            return False
        if _depth(item.get("input_ids")) == 1 or streams.are_examples([item], spec):
            return False
        inputs, size, [length] = self._inputs(item), spec.batch_size, lengths
        depths = {_depth(item[k]) for k in self._path[:1] or inputs if not _is_text(item[k])}
        is_frame = depths == {1} and inputs.issuperset(spec.columns.get("x", [None]))
        built = {1} if is_frame else set(spec.input_ranks)
        fits_built = bool(built) and depths == built
        if fits_built and size in (None, length):
            return True
        lacks_axis = built and {depth + 1 for depth in depths} == built
        is_plain_list = len(item) == 1 and depths == {1}  # Read as any list of lists of numbers is.
        # Beside data.batch(n), batch_size=n may only repeat what the data says.
        may_repeat = size == length and len(item) > 1 and max(depths, default=0) > 1
        if not fits_built and (lacks_axis or is_plain_list or (size and not may_repeat)):
            return False
        fix = "pass batch_size=" if size is None else "build the model on rows with model.init(x)"
        raise ValueError(
            f"The first item of this data set has {length} entries in {listing(item)}, so it could "
            "be a row or a batch. If it is a batch, pass lambda: iter(data). If it is a row, "
            f"{fix}, or pass the columns as NumPy arrays."
        )

    def _inputs(self, columns: Mapping[str, Any]) -> set[str]:
        return columns.keys() - self._named - {*LABEL_KEYS}

    def _column(self, name: str, column: Any) -> Any:
        if self.transforms:
            return _array(column)
        cell: Any = self._cells.get(name)
        if not hasattr(column, "chunks"):
            is_scalar = is_instance(cell, "datasets.Value", "datasets.ClassLabel")
            array = _array(column, cell.dtype if is_scalar or hasattr(cell, "shape") else None)
        elif name in self._decoded:
            decoded = self.dataset.features.decode_column(column.to_pylist(), name)
            array = _array(decoded, self._dtype)
        else:
            array = _from_arrow(column, self._dtype)
        if getattr(array, "dtype", None) == np.dtype(object) and _depth(array) > array.ndim:
            gaps = np.array([cell is None for cell in array.flat])
            if gaps.any():  # An error shows the first cell that is no number: let it be a gap.
                return np.where(gaps, np.array(None), 0)
        return self._renumber(name, array)

    def _other_classes(self) -> dict[str, list[str]]:
        """The model's class names, for each column that lists its own in another order."""
        spec, found = self._spec, {}
        unread = {*self._named, *LABEL_KEYS}.difference(spec.inputs) if spec.predicting else ()
        for name, cell in self._cells.items():
            if is_instance(cell, "datasets.ClassLabel") and name not in unread:
                key = f"(classes of {'label' if name in LABEL_KEYS else name})"
                if spec.training:
                    spec.columns.setdefault(key, list(cell.names))
                if spec.columns.get(key, cell.names) != cell.names:
                    found[name] = spec.columns[key]
        return found

    def _renumber_and_transform(self, rows: dict[str, Any]) -> Any:
        transform = self._format["format_kwargs"]["transform"]
        return transform({name: self._renumber(name, column) for name, column in rows.items()})

    def _renumber(self, name: str, labels: Any) -> Any:
        """Labels by the model's numbers. Negative ones, which mark no class, stay."""
        if name not in self._renumbered or labels is None:
            return labels
        if isinstance(labels, list) or np.asarray(labels).dtype == object:
            return [self._renumber(name, one) for one in labels]
        own, known, result = self._cells[name].names, self._renumbered[name], np.array(labels)
        for number in np.unique(result[result >= 0]).astype(int):
            if own[number] not in known:
                raise ValueError(
                    f"The column {name!r} has the class {own[number]!r}, but the model was trained "
                    f"on {listing(known, 8)}. Leave such rows out with data.filter. To keep the "
                    f"numbers, pass data.cast_column({name!r}, datasets.Value('int64'))."
                )
            result[labels == number] = known.index(own[number])
        return result if result.ndim else result.item()


def _from_arrow(column: Any, dtype: np.dtype | None) -> Any:
    """A chunked column as an array, or a column of structs as a dict of them.

    A missing float is NaN. Any other gap, or rows of different lengths, give an array of objects,
    which is refused if the model reads it.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_struct(column.type):
        return {f.name: _from_arrow(pc.struct_field(column, f.name), dtype) for f in column.type}
    values, shape = column, [len(column)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            storage = [chunk.storage for chunk in values.chunks]
            values = pa.chunked_array(storage, values.type.storage_type)
        if not isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            break
        lengths = pc.list_value_length(values).to_numpy()
        if values.null_count or (lengths != lengths[:1]).any():
            items = pc.list_flatten(values)
            is_numeric = pa.types.is_integer(items.type) or pa.types.is_floating(items.type)
            if len(shape) == 1 and is_numeric and not (values.null_count or items.null_count):
                return (
                    values.to_numpy()
                )  # An array in each row, and no Python object for each item.
            return np.fromiter(column.to_pylist(), object)
        values, shape = pc.list_flatten(values), [*shape, lengths.max(initial=0)]
    takes_nan = pa.types.is_floating(values.type) if dtype is None else dtype.kind == "f"
    if values.null_count and not takes_nan:
        return np.fromiter(column.to_pylist(), object)
    array = values.to_numpy().reshape(shape)
    return array.astype(dtype) if dtype is not None and array.dtype.kind in "biuf" else array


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


def _innermost(kind: Any, inner: str) -> Any:
    """The type of the cells of nested lists, whose types each have the attribute `inner`."""
    return _innermost(getattr(kind, inner), inner) if hasattr(kind, inner) else kind


def _depth(part: Any) -> int:
    """How many axes a cell or a column has, judging by its first entries."""
    if isinstance(part, list) or (getattr(part, "dtype", None) == np.dtype(object) and part.ndim):
        return 1 + _depth(part[0]) if len(part) else 1
    return np.ndim(part)


def _is_text(part: Any) -> bool:
    if hasattr(part, "chunks"):
        return bool(re.match("(large_)?(string|binary)", str(_innermost(part.type, "value_type"))))
    while isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
        part = next((one for one in part if one is not None), None)
    return isinstance(part, str | bytes)


@dataclasses.dataclass
class Batches:
    """A stream of the items of a data set, or of its rows in batches of this `size`."""

    dataset: Any
    size: int | None
    drops_last: bool
    reader: Reader = dataclasses.field(compare=False)
    _copy: Any = dataclasses.field(default=None, compare=False)  # The one that is being read.
    _start: Any = dataclasses.field(default=None, compare=False)
    _rows: Any = dataclasses.field(default=None, compare=False)  # Those that were read last.

    def __iter__(self) -> Iterator[Batch]:
        dataset, start = self.reader.formatted(), self._start
        self._copy = self._start = None
        if start:
            dataset.load_state_dict(start)
        return self._read(dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    def state_dict(self) -> Any:
        return self._copy.state_dict() if self._copy is not None and self.reader.is_iterable else {}

    def load_state_dict(self, state: Any) -> None:
        self._start = state

    def latest(self) -> Any:
        """The rows that were read last, with every column."""
        rows = self._rows.to_pydict() if hasattr(self._rows, "to_pydict") else self._rows
        return rows if self.size else {name: column[0] for name, column in rows.items()}

    def _read(self, dataset: Any) -> Iterator[Batch]:
        self._copy = dataset
        for rows in dataset.iter(self.size or 1, self.drops_last):
            self._rows = rows
            yield Batch(self.reader.of(rows, first_only=self.size is None))


def drops_examples(dataset: Any) -> bool:
    """Whether loading this data set's state would lose the examples in a shuffle buffer."""

    def shuffles(stage: Any) -> bool:
        own = vars(stage)
        inner = [own.get("_ex_iterable"), own.get("ex_iterable"), *own.get("ex_iterables", ())]
        return "Shuffle" in type(stage).__name__ or any(map(shuffles, filter(None, inner)))

    return is_instance(dataset, "datasets.IterableDataset") and shuffles(dataset)


@dataclasses.dataclass(frozen=True)
class Transformed:
    """Some `rows` of data whose `parts` are `Reader`s that transform, or arrays beside them."""

    parts: Batch
    rows: np.ndarray
    formatted: dict[int, Any]  # What each reader reads, by the `id` of the user's data set.
    spec: DataSpec

    def batch(self, places: slice | np.ndarray) -> Batch:
        rows = self.rows[places]
        # Once for all columns, so that a random crop of an image is that of its mask.
        drawn = {key: dataset[rows.tolist()] for key, dataset in self.formatted.items()}

        def one(part: Any) -> Any:
            return part.of(drawn[id(part.dataset)]) if isinstance(part, Reader) else part[rows]

        return convert(take_labels(jax.tree.map(one, self.parts), self.spec), self.spec, whole=True)

    def labels(self) -> Iterator[Batch]:
        """The labels and weights in parts. Only the transform can tell them."""
        size = self.spec.batch_size or source.DEFAULT_BATCH_SIZE
        for start in range(0, len(self.rows), size):
            labels = self.batch(slice(start, start + size))._replace(x=None)
            yield padding.pad(labels, self.spec.origin).batch

    def joined_labels(self) -> Batch:
        """All labels and weights, or none if their shapes differ from batch to batch."""
        parts, rows = list(self.labels()), len(self.rows)
        if len({tuple(a.shape[1:] for a in jax.tree.leaves(part)) for part in parts}) != 1:
            return Batch(None)
        first = self.batch(slice(1)).x  # It stands in for all rows, where only shapes count.
        first = padding.pad(Batch(first), self.spec.origin).batch.x
        x = jax.tree.map(lambda a: np.broadcast_to(a[:1], (rows, *a.shape[1:])), first)
        return _joined(parts)._replace(x=x)


def transformed(parts: Batch, spec: DataSpec) -> Transformed | None:
    """If any part has a transform: convert the others, and check that all have the same rows."""
    leaves, structure = jax.tree.flatten(parts, lambda node: type(node) not in (Batch, dict, tuple))
    if not (readers := [leaf for leaf in leaves if isinstance(leaf, Reader)]):
        return None
    numbers = {reader: np.arange(len(reader.dataset)) for reader in readers}  # Stand-ins.
    leaves = [numbers[leaf] if isinstance(leaf, Reader) else leaf for leaf in leaves]
    by_id = {id(rows): reader for reader, rows in numbers.items()}
    converted = convert(jax.tree.unflatten(structure, leaves), spec)
    parts = jax.tree.map(lambda leaf: by_id.get(id(leaf), leaf), converted)
    formatted = {id(reader.dataset): reader.formatted() for reader in readers}
    return Transformed(parts, numbers[readers[0]], formatted, spec)


class TransformedSource(ArraySource):
    """Orders and batches the numbers of the rows as arrays are, and then fetches each batch."""

    prefetched, fingerprint = True, None  # type: ignore[assignment]

    def __init__(self, data: Transformed, size: int, spec: DataSpec, options: Options) -> None:
        plain = options._replace(may_reside=False, class_weight=None, kept=None)
        super().__init__(Batch(np.arange(len(data.rows))), size, plain, RowOrigin({}))
        self._transformed, self._spec, self._by_class = data, spec, options.class_weight
        self._is_random = True
        if options.kept is not None and options.kept.y is not None:
            self.split = options.kept, data.joined_labels()

    def first(self) -> Batch:
        twice = (self._transformed.batch(slice(self._batch_size)) for _ in range(2))
        self._first, again = (self._stream([batch]) for batch in twice)
        self._is_random = checksum(self._first.sample) != checksum(again.sample)
        return self._first.sample

    def lengths(self) -> padding.Lengths:
        return self._first.lengths()

    def examples(self, rows: np.ndarray) -> padding.Padded:
        return self._first.examples(rows)

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Blocks:
        for block in super().blocks(limit, step, most_ahead):
            kind = type(block.data)
            fetch = self._for_members if kind is PerMemberBatch else self._transformed.batch
            batches = map(fetch, block.data.x[: block.steps])
            for part in self._stream(batches).blocks(None, step, most_ahead):
                position = block.position_after(part.position["offset"])
                rows = self._transformed.rows[block.data.x[part.position["offset"] :]].ravel()
                origin = part.origin and part.origin._replace(rows=rows)
                yield part._replace(data=kind(*part.data), position=position, origin=origin)

    def check_with(self, check: Check) -> None:
        check(self.sample, self._spec.origin._replace(batches=1))

    def all_labels(self) -> Iterator[Batch]:
        return (with_class_weight(part, self._by_class) for part in self._transformed.labels())

    def at_hand(self) -> Iterator[Any]:
        return iter(())

    def identity(self) -> dict[str, int]:
        """Of the stored rows, since the transform may be random."""
        rows, crc = self._transformed.rows[:: 1 + self.rows // SAMPLED_ROWS].tolist(), 0
        for dataset in self._transformed.formatted.values():
            table = dataset.with_format("arrow")[rows]
            # An image or a sound is a struct, whose path may lead into this machine's cache.
            names = sorted(one.name for one in table.schema if "struct" not in str(one.type))
            crc += zlib.crc32(str(table.select(names).to_pydict()).encode())
        return {"the number of rows": self.rows, "the data set's rows": crc}

    def discard(self, count: int | None, until: Position | None) -> Iterator[None]:
        return self._replay(count, 0)

    def seek(self, position: Position) -> Iterator[None]:
        count = position["offset"] - self._offset
        yield from self._replay(count + self.steps * (count < 0), position.get("pass_step", 0))
        yield from super().seek(position)

    def _replay(self, count: int | None, step: int) -> Iterator[None]:
        """Run a random transform as often as the run did, so that a seeded one draws alike."""
        return (None for _ in (self.blocks(count, step, 1) if self._is_random else ()))

    def _stream(self, batches: Any) -> StreamSource:
        return StreamSource(batches, self._spec, Options(class_weight=self._by_class))

    def _for_members(self, rows: np.ndarray) -> Batch:
        lanes = [self._transformed.batch(lane) for lane in np.split(rows, self.lanes)]
        shapes = {tuple(a.shape for a in jax.tree.leaves(lane)) for lane in lanes}
        if len(shapes) > 1 or padding.is_ragged(lanes):
            raise ValueError(
                "The members of this ensemble shuffle differently, and the data set's transform "
                "gives their batches different shapes. Pad to one length, or pass shuffle=False."
            )
        return _joined(lanes)


def _joined(batches: list[Batch]) -> Batch:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
