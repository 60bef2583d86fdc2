"""Keras's `PyDataset`, also called `Sequence`: batches by index, and hooks around each epoch."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from adapters._core.batch import Batch
from adapters._core.registry import loaded_type
from adapters._data.layout import Layout
from adapters._data.prefetch import with_jax_settings
from adapters._data.source import Block, Options, Position
from adapters._data.streams import Stream, StreamSource


def is_py_dataset(data: Any) -> bool:
    return isinstance(data, loaded_type("keras.utils.PyDataset") or ())


class PyDatasetSource(StreamSource):
    """Calls the hooks in Keras's order, which decides the batches of a data set that reshuffles.

    Keras resets the data with an extra `on_epoch_end` before a fit, and before each evaluation.
    A hook may use the model, so it runs on the caller's thread, while nothing is being read.
    """

    def __init__(self, stream: Stream, layout: Layout, options: Options) -> None:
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
