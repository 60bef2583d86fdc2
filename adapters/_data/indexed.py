"""Keras's `PyDataset`, also called `Sequence`: batches by index, and hooks around each epoch."""

import collections
import dataclasses
import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch, PerMemberBatch
from adapters._core.registry import loaded_type
from adapters._data.arrays import SAMPLED_ROWS, ArraySource
from adapters._data.cell_errors import RowOrigin
from adapters._data.convert import convert
from adapters._data.hugging_face import Reader
from adapters._data.loaders import checksum
from adapters._data.named_parts import Naming
from adapters._data.source import DEFAULT_BATCH_SIZE, Block, Check, DataSpec, Options, Position
from adapters._data.streams import Stream, StreamSource, with_jax_settings
from adapters._data.weights import with_class_weight


def is_py_dataset(data: Any) -> bool:
    return isinstance(data, loaded_type("keras.utils.PyDataset") or ())


class PyDatasetSource(StreamSource):
    """Calls the hooks in Keras's order, which decides the batches of a data set that reshuffles.

    Keras resets the data with an extra `on_epoch_end` before a fit, and before each evaluation.
    A hook may use the model, so it runs on the caller's thread, while nothing is being read.
    """

    def __init__(self, stream: Stream, layout: DataSpec, options: Options) -> None:
        super().__init__(stream, layout, options)
        self._trains, self._within_epoch = options.first_epoch is not None, False
        self._key: list[int] | None = None  # Known once the model is built.
        self._unshuffled_pass: int | None = None

    def first(self) -> Batch:
        if self._layout.predicting:
            self._begin_epoch()
            return super().first()
        # Keras too builds from a look at the first batch, and reads it again after the hooks.
        batch = super().first()
        self._stop_reading()
        self._offset = 0
        if self._trains:
            self._data.on_epoch_end()
        return batch

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        self._begin_epoch()
        return self._then_stop_reading(super().blocks(limit, step, most_ahead))

    def anticipate(self, step: int) -> None:
        self._end_epoch()

    def position(self) -> Position:
        return super().position() | {"shuffled": self._is_shuffled}

    def discard(self, count: int | None, until: Position | None) -> Iterator[None]:
        if self._is_before(until):
            self._begin_epoch()
            yield from super().discard(count, until)
            # Under `steps_per_epoch`, the rest of a pass is only a part of an epoch.
            if count or not self._options.repeats:
                self._end_epoch()

    def seek(self, position: Position) -> Iterator[None]:
        if position["offset"] and not position.get("shuffled"):  # As format versions 1 and 2 are.
            self._unshuffled_pass = position.get("passes")
        if self._is_before(position):
            self._begin_epoch()
        yield from super().seek(position)

    @property
    def _is_shuffled(self) -> bool:
        return self._options.shuffle is not None and self._passes != self._unshuffled_pass

    def _begin_epoch(self) -> None:
        if self._options.shuffle is not None:
            self._key = [*self._options.shuffle()[0].key]
        if not (self._trains or self._layout.predicting):
            self._data.on_epoch_end()
        elif self._within_epoch:
            return
        self._data.on_epoch_begin()
        self._within_epoch, self.steps = True, self._length()

    def _end_epoch(self) -> None:
        self._stop_reading()
        # Without `steps_per_epoch` an epoch is a whole pass, even if `max_steps` paused it.
        if not (self._trains and self._offset and not self._options.repeats):
            self._within_epoch = False
            self._data.on_epoch_end()

    def _length(self) -> int | None:
        try:
            return self._data.num_batches
        except NotImplementedError:  # Keras's own `__iter__` takes that for endless.
            return None

    def _iterate(self, data: Any) -> Generator[Any, None, None]:
        length, start = self._length(), self._offset
        indices: Iterable[int] = itertools.count(start) if length is None else range(start, length)
        if length is not None and self._key is not None and self._is_shuffled:
            seed = [*self._key, (self._options.first_epoch or 0) + self._passes]
            indices = np.random.default_rng(seed).permutation(length)[start:].tolist()
        # A data set that was written for processes need not be safe on threads.
        if data.workers > 1 and not data.use_multiprocessing:
            read = with_jax_settings(data.__getitem__)
            yield from _on_threads(read, indices, data.workers, data.max_queue_size)
        else:
            yield from (data[index] for index in indices)

    def _then_stop_reading(self, blocks: Iterator[Block]) -> Generator[Block, None, None]:
        try:
            yield from blocks
        finally:
            self._stop_reading()

    def _stop_reading(self) -> None:
        """End the workers and drop what they have read ahead. The next read goes on from here."""
        if self._iterator is not None:
            self._iterator.close()
        self._iterator, self._ahead = None, []


def _on_threads(
    read: Callable[[int], Any], indices: Iterable[int], workers: int, queued: int
) -> Iterator[Any]:
    """The batches in order, with up to `queued` in the making, or one for each worker."""
    pool = ThreadPoolExecutor(workers, "adapters-worker")
    coming: collections.deque[Future[Any]] = collections.deque()
    try:
        for index in indices:
            coming.append(pool.submit(read, index))
            if len(coming) >= max(queued, workers):
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@dataclasses.dataclass(frozen=True)
class Transformed:
    """Some `rows` of data whose `parts` are `Reader`s, or arrays beside them."""

    parts: Batch
    rows: np.ndarray
    formatted: dict[int, Any]  # What each reader reads, by the `id` of the user's data set.
    naming: Naming
    layout: DataSpec

    def batch(self, places: slice | np.ndarray) -> Batch:
        rows = self.rows[places]
        # Once for all columns, so that a random crop of an image is that of its mask.
        drawn = {key: dataset[rows.tolist()] for key, dataset in self.formatted.items()}

        def one(part: Any) -> Any:
            return part.of(drawn[id(part.dataset)]) if isinstance(part, Reader) else part[rows]

        batch = self.naming.split(jax.tree.map(one, self.parts), self.layout)
        return convert(batch, self.layout, whole=True)

    def labels(self) -> Iterator[Batch]:
        """The labels and weights in parts. Only the transform can tell them."""
        size = self.layout.batch_size or DEFAULT_BATCH_SIZE
        for start in range(0, len(self.rows), size):
            yield self.batch(slice(start, start + size))._replace(x=None)

    def joined_labels(self) -> Batch:
        """All labels and weights, or none if their shapes differ from batch to batch."""
        parts = list(self.labels())
        if len({tuple(a.shape[1:] for a in jax.tree.leaves(part)) for part in parts}) != 1:
            return Batch(None)
        joined, rows = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts), len(self.rows)
        x = self.batch(slice(1)).x  # It stands in for all rows, where only shapes count.
        return joined._replace(
            x=jax.tree.map(lambda a: np.broadcast_to(a[:1], (rows, *a.shape[1:])), x)
        )


def _is_part(node: Any) -> bool:
    return type(node) not in (Batch, dict, tuple)


def has_transform(parts: Batch) -> bool:
    return any(isinstance(leaf, Reader) for leaf in jax.tree.leaves(parts, _is_part))


def transformed(parts: Batch, naming: Naming, layout: DataSpec) -> Transformed:
    """Convert the parts that have no transform, and check that all have the same rows."""
    readers: dict[int, Reader] = {}

    def numbers(part: Any) -> Any:
        if not isinstance(part, Reader):
            return part
        readers[id(rows := np.arange(len(part.dataset)))] = part
        return rows

    converted = convert(jax.tree.map(numbers, parts, is_leaf=_is_part), layout)
    return Transformed(
        jax.tree.map(lambda leaf: readers.get(id(leaf), leaf), converted),
        np.arange(len(jax.tree.leaves(converted)[0])),
        {id(reader.dataset): reader.formatted() for reader in readers.values()},
        naming,
        layout,
    )


class TransformedSource(ArraySource):
    """Orders and batches the numbers of the rows as arrays are, and then fetches each batch."""

    prefetched = True
    fingerprint = None  # type: ignore[assignment]

    def __init__(self, data: Transformed, size: int, layout: DataSpec, options: Options) -> None:
        plain = options._replace(may_reside=False, class_weight=None, kept=None)
        super().__init__(Batch(np.arange(len(data.rows))), size, plain, RowOrigin({}))
        self._transformed, self._layout, self._given = data, layout, options
        self._replays = True
        if options.kept is not None and options.kept.y is not None:
            self.split = options.kept, data.joined_labels()

    def first(self) -> Batch:
        twice = (self._transformed.batch(slice(self._batch_size)) for _ in range(2))
        once, again = (self._stream([batch]).first() for batch in twice)
        self._replays = checksum(jax.tree.leaves(once)) != checksum(jax.tree.leaves(again))
        return once

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        for block in super().blocks(limit, step, most_ahead):
            kind = type(block.data)
            batches = (self._fetch(rows, kind) for rows in block.data.x[: block.steps])
            for part in self._stream(batches).blocks(None, step, most_ahead):
                position = block.position_after(part.position["offset"])
                yield part._replace(data=kind(*part.data), position=position)

    def check_with(self, check: Check) -> None:
        check(self.sample, self._layout.origin._replace(batches=1))

    def all_labels(self) -> Iterator[Batch]:
        return (with_class_weight(b, self._given.class_weight) for b in self._transformed.labels())

    def at_hand(self) -> Iterator[Block]:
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
        blocks = self.blocks(count, step, 1)
        while self._replays and next(blocks, None):
            yield

    def _stream(self, batches: Any) -> StreamSource:
        return StreamSource(batches, self._layout, Options(class_weight=self._given.class_weight))

    def _fetch(self, rows: np.ndarray, kind: type[Batch]) -> Batch:
        if kind is not PerMemberBatch:
            return self._transformed.batch(rows)
        lanes = [self._transformed.batch(lane) for lane in np.split(rows, self.lanes)]
        if len({tuple(a.shape for a in jax.tree.leaves(lane)) for lane in lanes}) > 1:
            raise ValueError(
                "The members of this ensemble shuffle differently, and the data set's transform "
                "gives their batches different shapes. Pad to one length, or pass shuffle=False."
            )
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *lanes)
