"""Data that is held whole: in memory, on a device or in a memory map."""

import functools
import itertools
import zlib
from collections.abc import Generator, Iterator, Sequence

import jax
import numpy as np

from adapters._core.batch import Batch, PerMemberBatch, count_rows
from adapters._core.devices import on_cpu
from adapters._core.trees import PyTree, nbytes
from adapters._data.cell_errors import RowOrigin, nonfinite_cells
from adapters._data.convert import check_digits, narrow
from adapters._data.source import (
    CHECKED_BYTES,
    Block,
    Check,
    Options,
    Orders,
    Position,
    Shuffle,
    Source,
    capacity,
    pad,
)
from adapters._data.weights import check_weights, with_class_weight

_SLICE_ROWS = 2**16
_MANY_BATCHES_BYTES = 2**21  # Small, since the first block travels while the device is idle.
SAMPLED_ROWS = 64
_CPU_ROOM = 2**30  # A CPU does not say how much memory it has left.


def take(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def _copied(batch: Batch) -> Batch:
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch)


def checksum(tree: PyTree, crc: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        crc = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, crc)
    return crc


class ArraySource(Source):
    """Batches of rows. If they fit, the arrays stay on the device and only row numbers travel."""

    steps: int

    def __init__(self, data: Batch, batch_size: int, options: Options, origin: RowOrigin) -> None:
        leaves = jax.tree.leaves(data)
        self.rows = count_rows(data)
        if self.rows == 0:
            raise ValueError("The data is empty: x has 0 rows. Pass at least one.")
        if options.drop_remainder and self.rows < batch_size:
            raise ValueError(
                f"drop_remainder=True leaves no data: there are {self.rows} rows, and "
                f"batch_size is {batch_size}. Lower batch_size, or keep the remainder."
            )
        check_weights(data.sample_weight, origin)
        check_digits(data, origin)
        self._batch_size = min(batch_size, self.rows)
        self._full_steps, remainder = divmod(self.rows, self._batch_size)
        self.steps = self._full_steps + bool(remainder and not options.drop_remainder)
        self._options, self._class_weight = options, options.class_weight
        self._origin, self.split = origin, options.kept and (options.kept, data)
        self._offset = self._pass_step = 0
        self._shuffles: Sequence[Shuffle] = ()
        self._shuffled: tuple[int, Orders] | None = None
        self.lanes = options.lanes

        self._is_mapped = any(isinstance(leaf, np.memmap) for leaf in leaves)
        self._may_reside = options.may_reside and not self._is_mapped
        self._resident: Batch | None = None
        self._may_change = False
        self._data = data if self._may_reside else jax.tree.map(np.asarray, data)
        size = nbytes(leaves) // self.rows * self._batch_size * self.lanes
        most = max(capacity(size), capacity(size, _MANY_BATCHES_BYTES, 1024))
        # Powers of four: few enough sizes to compile, however many lengths of data arrive.
        self._capacity = min(most, 4 ** (((self._full_steps - 1).bit_length() + 1) // 2))

    @property
    def prefetched(self) -> bool:  # type: ignore[override]
        # Rows in memory and in order are mere views, which only an accelerator must be sent.
        laborious = self._is_mapped or self._options.shuffle is not None or not on_cpu()
        return self._resident is None and laborious and self._full_steps > self._capacity

    def expect_changes(self, may_copy: bool) -> None:
        """Before `reside`: the user's arrays may be written to while a pass reads them."""
        self._may_change, self.is_live = True, not may_copy
        self._may_reside &= may_copy

    def reside(self, room: int | None) -> None:
        # On a CPU, JAX shares the memory of an array that happens to be aligned.
        own = _copied if self._may_change and not self.is_live else lambda batch: batch
        on_host = [leaf for leaf in jax.tree.leaves(self._data) if isinstance(leaf, np.ndarray)]
        if not self._may_reside or nbytes(on_host) > (_CPU_ROOM if room is None else room):
            self._data = own(jax.tree.map(np.asarray, self._data))
            return
        self._data = narrow(with_class_weight(self._data, self._class_weight), self._origin)
        self._class_weight, self._resident = None, jax.device_put(own(self._data))
        self._capacity = max(1, min(self._full_steps, _SLICE_ROWS // self._batch_size))

    def first(self) -> Batch:
        return self._read(slice(self._batch_size))

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        left = self.steps - self._offset
        if limit is not None:
            left = limit if self._options.repeats else min(limit, left)
        while left:
            if self._offset in (0, self.steps):
                self._offset, self._pass_step = 0, step
            block = self._block(self._offset, self._order(self._pass_step), left)
            self._offset += block.steps
            left, step = left - block.steps, step + block.steps
            yield block
        if limit is None or (self._offset == self.steps and not self._options.repeats):
            self.rewind()

    def anticipate(self, step: int) -> Block | None:
        if self._offset:
            return None
        order = self._order(step)
        return None if self._resident is None else self._block(0, order, self.steps)

    def check_with(self, check: Check) -> None:
        for start, labels in zip(itertools.count(0, _SLICE_ROWS), self.all_labels()):
            check(labels, self._origin.part(slice(start, start + _SLICE_ROWS)))

    def all_labels(self) -> Iterator[Batch]:
        labels = jax.tree.map(np.asarray, self._data._replace(x=None))  # `first` saw the inputs.
        for start in range(0, self.rows, _SLICE_ROWS):
            part = take(labels, slice(start, start + _SLICE_ROWS))
            yield with_class_weight(part, self._class_weight)

    def at_hand(self) -> Iterator[Block]:
        offset = 0
        while offset < self.steps:
            yield (block := self._block(offset, None, self.steps))
            offset += block.steps

    @functools.cached_property
    def fingerprint(self) -> int:  # type: ignore[override]
        return checksum(take(self._data, slice(None, None, 1 + self.rows // SAMPLED_ROWS)))

    def identity(self) -> dict[str, int]:
        def sampled(part: Batch) -> Batch:
            return take(part, slice(None, None, 1 + nbytes(part) // CHECKED_BYTES))

        inputs, rest = sampled(Batch(self._data.x)), sampled(self._data._replace(x=None))
        rest = with_class_weight(rest, self._class_weight)
        parts = narrow(rest._replace(x=inputs.x))._asdict()
        return {name: checksum(part) for name, part in parts.items()}

    def position(self) -> Position:
        shape = [self.rows, self._batch_size]
        return {"offset": self._offset, "pass_step": self._pass_step, "shape": shape}

    def seek(self, position: Position) -> Iterator[None]:
        self._offset, self._pass_step = position["offset"], position.get("pass_step", 0)
        return iter(())

    def rewind(self) -> None:
        self._offset = 0

    def nonfinite_cells(self) -> dict[str, str]:
        size = max(CHECKED_BYTES * self.rows // max(nbytes(self._data), 1), 1)
        found: dict[str, str] = {}
        for rows in (slice(start, start + size) for start in range(0, self.rows, size)):
            part = take(self._data, rows) if size < self.rows else self._data
            found = dict(nonfinite_cells(part, self._origin.part(rows))) | found
        return found

    def _order(self, step: int) -> Orders | None:
        if self._options.shuffle is None:
            return None
        if self._shuffled is None or self._shuffled[0] != step:
            self._shuffles = self._shuffles or self._options.shuffle()
            self._shuffled = step, Orders(self.rows, self._shuffles, step)
        return self._shuffled[1]

    def _read(self, rows: slice | np.ndarray) -> Batch:
        data = with_class_weight(take(self._data, rows), self._class_weight)
        is_view = self.is_live and isinstance(rows, slice)
        return narrow(_copied(data) if is_view else data, self._origin.part(rows))

    def _block(self, offset: int, order: Orders | None, most: int) -> Block:
        steps = min(self._full_steps - offset, self._capacity, most)
        start, size, length = offset * self._batch_size, self._batch_size, self._capacity
        if steps == 0:  # The short last batch runs at its own size: no row is ever padded.
            steps, size, length = 1, self.rows - start, 1
        stop = start + steps * size
        rows = slice(start, stop) if order is None else order.batches(start, stop, size)
        origin = self._origin.part(rows)
        kind, size = (
            (PerMemberBatch, size * self.lanes) if order and self.lanes > 1 else (Batch, size)
        )
        if self._resident is not None:
            numbers = np.arange(start, stop) if isinstance(rows, slice) else rows
            picks = pad(numbers.astype(np.int32).reshape(steps, size), length)
            return Block(kind(*self._resident), picks, steps, self.position(), origin=origin)
        data = self._read(rows)
        data = jax.tree.map(lambda a: pad(a.reshape(steps, size, *a.shape[1:]), length), data)
        return Block(kind(*data), None, steps, self.position(), origin=origin)
