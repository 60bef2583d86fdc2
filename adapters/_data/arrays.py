"""Data that is held whole (in memory, on a device or in a memory map), and its shuffle."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from adapters._core.batch import Batch, PerMemberBatch, count_rows
from adapters._core.compat import JaxError, cached_property
from adapters._core.devices import moved, on_cpu
from adapters._core.paths import by_path, map_by_path
from adapters._core.trees import PyTree, nbytes
from adapters._data import padding, source
from adapters._data.cell_errors import RowOrigin, nonfinite_cells
from adapters._data.convert import check_digits, narrow, narrow_array
from adapters._data.padding import Lengths, Padded, Ragged
from adapters._data.source import Block, Blocks, Check, Options, Position, Source
from adapters._data.weights import check_weights, with_class_weight

SAMPLED_ROWS = 64
_SLICE_ROWS, _RAGGED_ROWS = 2**16, 256
_MANY_BATCHES_BYTES = 2**21  # Small, since the first block travels while the device is idle.
_CPU_ROOM = 2**30  # A CPU does not say how much memory it has left.

Order = Callable[[slice], np.ndarray]
"""The numbers of the rows at some places of a shuffled pass."""


def take(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def checksum(tree: PyTree, crc: int = 0) -> int:
    for leaf in jax.tree.leaves(tree):
        crc = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, crc)
    return crc


class ArraySource(Source):
    """Batches of rows. If they fit, the arrays stay on the device and only row numbers travel."""

    steps: int

    def __init__(self, data: Batch, batch_size: int, options: Options, origin: RowOrigin) -> None:
        self.rows, self.lanes = count_rows(data), options.lanes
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
        # The keys are in the model's state, so they are read once, when it has been built.
        self._shuffles = functools.cache(options.shuffle or list)
        self._orders: dict[int, list[Order]] = {}  # The latest pass's, by its first step.

        self._is_mapped = any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(data))
        self._may_reside, self._copies = options.may_reside and not self._is_mapped, False
        self._resident: Batch | None = None
        self._data = data if self._may_reside else jax.tree.map(np.asarray, data)
        size = nbytes(data) // self.rows * self._batch_size * self.lanes
        most = max(source.capacity(size), source.capacity(size, _MANY_BATCHES_BYTES, 1024))
        # Powers of four: few enough sizes to compile, however many lengths of data arrive.
        self._capacity = self._capacity_on_host = min(
            most, 4 ** (((self._full_steps - 1).bit_length() + 1) // 2)
        )

    @property
    def prefetched(self) -> bool:  # type: ignore[override]
        # Rows in memory and in order are mere views, which only an accelerator must be sent.
        laborious = self._is_mapped or self._options.shuffle is not None or not on_cpu()
        return self._resident is None and laborious and self._full_steps > self._capacity

    def expect_changes(self, may_copy: bool) -> None:
        """Before `reside`: the user's arrays may be written to while a pass reads them."""
        self._copies, self.is_live = may_copy, not may_copy
        self._may_reside &= may_copy

    def reside(self, room: int | None) -> None:
        # On a CPU, JAX shares the memory of an array that happens to be aligned.
        own = _copied if self._copies else lambda batch: batch
        on_host = [leaf for leaf in jax.tree.leaves(self._data) if isinstance(leaf, np.ndarray)]
        if self._may_reside and nbytes(on_host) <= (_CPU_ROOM if room is None else room):
            self._data = narrow(with_class_weight(self._data, self._class_weight), self._origin)
            self._class_weight = None
            try:
                self._resident = jax.block_until_ready(jax.device_put(moved(own(self._data))))
                self._capacity = max(1, min(self._full_steps, _SLICE_ROWS // self._batch_size))
                return
            except jax.errors.JaxRuntimeError as error:  # On a shared GPU, `room` is only a hope.
                if not JaxError.OUT_OF_MEMORY.found_in(error):
                    raise
        self._data = own(jax.tree.map(np.asarray, self._data))

    def evict(self) -> bool:
        if self._resident is None:
            return False
        pairs = zip(jax.tree.leaves(self._data), jax.tree.leaves(self._resident), strict=True)
        if not (copies := [copy for leaf, copy in pairs if isinstance(leaf, np.ndarray)]):
            return False
        fetch, data = (np.array, self._resident) if self._copies else (np.asarray, self._data)
        self._data, self._resident = jax.tree.map(fetch, data), None
        self._capacity = self._capacity_on_host
        for copy in copies:
            copy.delete()  # Blocks still refer to it.
        return True

    def after_eviction(self, block: Block, used: int) -> Iterator[Block] | None:
        if block.picks is None or self._resident is not None:
            return None
        first, orders = block.position["offset"], self._orders_from(block.position["pass_step"])

        def rest(offset: int, stop: int) -> Iterator[Block]:
            while offset < stop:
                part = self._block(offset, orders, stop - offset)
                yield part._replace(position=block.position_after(offset - first))
                offset += part.steps

        return rest(first + used, first + block.steps)

    def first(self) -> Batch:
        return self._read(slice(self._batch_size))

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Blocks:
        left = self.steps - self._offset
        if limit is not None:
            left = limit if self._options.repeats else min(limit, left)
        while left:
            if self._offset in (0, self.steps):
                self._offset, self._pass_step = 0, step
            block = self._block(self._offset, self._orders_from(self._pass_step), left)
            self._offset += block.steps
            left, step = left - block.steps, step + block.steps
            yield block
        if limit is None or (self._offset == self.steps and not self._options.repeats):
            self.rewind()

    def anticipate(self, step: int) -> None:
        if not self._offset:
            self._orders_from(step)

    def rewind(self) -> None:
        self._offset = 0

    def check_with(self, check: Check) -> None:
        for rows, labels in zip(self._slices(_SLICE_ROWS), self.all_labels(), strict=True):
            check(labels, self._origin.part(rows))

    def all_labels(self) -> Iterator[Batch]:
        labels = jax.tree.map(np.asarray, self._data._replace(x=None))  # `first` saw the inputs.
        for rows in self._slices(_SLICE_ROWS):
            yield with_class_weight(take(labels, rows), self._class_weight)

    def at_hand(self) -> Iterator[Block]:
        offset = 0
        while offset < self.steps:
            yield (block := self._block(offset, [], self.steps))
            offset += block.steps

    def nonfinite_cells(self) -> dict[str, str]:
        size = max(source.CHECKED_BYTES * self.rows // max(nbytes(self._data), 1), 1)
        found: dict[str, str] = {}
        for rows in self._slices(size):
            part = take(self._data, rows) if size < self.rows else self._data
            found = dict(nonfinite_cells(part, self._origin.part(rows))) | found
        return found

    @cached_property
    def fingerprint(self) -> int:  # type: ignore[override]
        return checksum(take(self._data, slice(None, None, 1 + self.rows // SAMPLED_ROWS)))

    def identity(self) -> dict[str, int]:
        def sampled(part: Batch) -> Batch:
            return take(part, slice(None, None, 1 + nbytes(part) // source.CHECKED_BYTES))

        labels = with_class_weight(sampled(self._data._replace(x=None)), self._class_weight)
        parts = narrow(labels._replace(x=sampled(Batch(self._data.x)).x))._asdict()
        return {name: checksum(part) for name, part in parts.items()}

    def position(self) -> Position:
        shape = [self.rows, self._batch_size]
        return {"offset": self._offset, "pass_step": self._pass_step, "shape": shape}

    def seek(self, position: Position) -> Iterator[None]:
        self._offset, self._pass_step = position["offset"], position.get("pass_step", 0)
        return iter(())

    def _slices(self, size: int) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, self.rows, size))

    def _orders_from(self, step: int) -> list[Order]:
        """Each lane's order for the pass that starts at this step. Empty without shuffling."""
        if step not in self._orders:
            # A member that holds its weights may be far behind, and any order will do for it.
            seeds = ([*key, max(step + lead, 0)] for key, lead in self._shuffles())
            self._orders = {step: [_permutation(self.rows, seed) for seed in seeds]}
        return self._orders[step]

    def _read(self, rows: slice | np.ndarray) -> Batch:
        data = with_class_weight(take(self._data, rows), self._class_weight)
        is_view = self.is_live and isinstance(rows, slice)
        return narrow(_copied(data) if is_view else data, self._origin.part(rows))

    def _block(self, offset: int, orders: list[Order], most: int) -> Block:
        steps = min(self._full_steps - offset, self._capacity, most)
        start, size, length = offset * self._batch_size, self._batch_size, self._capacity
        if steps == 0:  # The short last batch runs at its own size: no row is ever padded.
            steps, size, length = 1, self.rows - start, 1
        places, kind = slice(start, start + steps * size), Batch
        rows = orders[0](places) if len(orders) == 1 else places
        if len(orders) > 1:  # Each step has a batch from each lane.
            rows = np.hstack([order(places).reshape(steps, size) for order in orders]).ravel()
            kind, size = PerMemberBatch, size * self.lanes

        def by_step(array: np.ndarray) -> np.ndarray:
            return source.pad(array.reshape(steps, size, *array.shape[1:]), length)

        if self._resident is None:
            data, picks = jax.tree.map(by_step, self._read(rows)), None
        else:
            numbers = np.arange(start, places.stop) if isinstance(rows, slice) else rows
            data, picks = self._resident, by_step(numbers.astype(np.int32))
        return Block(kind(*data), picks, steps, self.position(), origin=self._origin.part(rows))


class RaggedSource(ArraySource):
    """Examples of different lengths. It batches their numbers, and pads to the longest."""

    prefetched = False  # type: ignore[assignment]

    def __init__(self, data: Batch, batch_size: int, options: Options, origin: RowOrigin) -> None:
        plain = options._replace(may_reside=False, class_weight=None, kept=None)
        super().__init__(Batch(np.arange(count_rows(data))), batch_size, plain, origin)
        self._examples = jax.tree.map(lambda a: a if isinstance(a, Ragged) else np.asarray(a), data)
        self._capacity, self._by_class, self.origin = 1, options.class_weight, origin
        if options.kept is not None and not padding.is_ragged(data.y):
            self.split = options.kept._replace(x=None), data._replace(x=None)
        check_digits(jax.tree.map(lambda a: getattr(a, "values", a), self._examples), origin)
        self._examples = map_by_path(_narrow_values, self._examples)
        for rows in self._slices(_RAGGED_ROWS) if data.sample_weight is not None else ():
            weights = padding.pad(take(self._examples._replace(x=None), rows), origin.part(rows))
            check_weights(weights.batch.sample_weight, origin.part(rows), are_typical=False)

    def sort(self) -> None:
        """Read the longest examples first."""
        self.order = np.argsort(-sum(self.lengths().values()), kind="stable")
        self._data = Batch(self.order)

    def lengths(self) -> Lengths:
        leaves = by_path(self._examples).items()
        return {path: leaf.lengths for path, leaf in leaves if isinstance(leaf, Ragged)}

    def examples(self, rows: np.ndarray | slice, with_inputs: bool = True) -> Padded:
        origin, data = self.origin.part(rows), self._examples
        data = take(data if with_inputs else data._replace(x=None), rows)
        padded = padding.pad(data, origin, self._by_class is not None)
        batch = with_class_weight(padded.batch, self._by_class)
        return padded._replace(batch=narrow(batch, origin))

    def first(self) -> Batch:
        return self.examples(slice(self._batch_size)).batch

    def check_with(self, check: Check) -> None:
        for rows, labels in zip(self._slices(_RAGGED_ROWS), self.all_labels(), strict=True):
            check(labels, self.origin.part(rows))

    def all_labels(self) -> Iterator[Batch]:
        return (self.examples(rows, with_inputs=False).batch for rows in self._slices(_RAGGED_ROWS))

    def nonfinite_cells(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for rows in self._slices(_RAGGED_ROWS):
            found = dict(nonfinite_cells(self.examples(rows).batch, self.origin.part(rows))) | found
        return found

    @cached_property
    def fingerprint(self) -> int:  # type: ignore[override]
        return checksum(self.examples(slice(None, None, 1 + self.rows // SAMPLED_ROWS)).batch)

    def identity(self) -> dict[str, int]:
        def sampled(leaf: Ragged | np.ndarray) -> list[np.ndarray]:
            parts = [leaf.values, leaf.lengths] if isinstance(leaf, Ragged) else [leaf]
            return [part[:: 1 + part.nbytes // source.CHECKED_BYTES] for part in parts]

        parts = narrow(jax.tree.map(sampled, self._examples))._asdict()
        return {name: checksum(part) for name, part in parts.items()}

    def _block(self, offset: int, orders: list[Order], most: int) -> Block:
        block = super()._block(offset, orders, most)
        padded = self.examples(rows := block.data.x[0])
        padded = padded._replace(batch=type(block.data)(*padded.batch))
        data = jax.tree.map(lambda array: array[None], padded.batch)
        return block._replace(data=data, padded=padded, origin=self.origin.part(rows))


def _narrow_values(path: str, leaf: Ragged | np.ndarray) -> Ragged | np.ndarray:
    if not isinstance(leaf, Ragged):
        return leaf
    return dataclasses.replace(leaf, values=narrow_array(path, leaf.values, RowOrigin({})))


def _copied(batch: Batch) -> Batch:
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch)


def _permutation(rows: int, seed: Sequence[int]) -> Order:
    """A permutation of `range(rows)`. Beyond 2**16 rows it is computed, and not held in memory."""
    random, bits = np.random.default_rng(seed), (rows - 1).bit_length()
    if rows <= 2**16:
        return random.permutation(rows).__getitem__
    round_keys = random.integers(2**63, size=6, dtype=np.uint64)

    def scramble(values: np.ndarray) -> np.ndarray:
        """A Feistel network: a keyed permutation of all numbers of as many bits as `rows`."""
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for key in round_keys:
            mixed = (low ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xD6E8FEB86659FD93)
            high, low = low, high ^ (mixed >> (64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return (high << low_bits) | low

    def order(places: slice) -> np.ndarray:
        found = scramble(np.arange(places.start, places.stop, dtype=np.uint64))
        # Scrambling again until a value lands in range keeps the mapping one to one.
        outside = np.flatnonzero(found >= rows)
        while outside.size:
            found[outside] = scramble(found[outside])
            outside = outside[found[outside] >= rows]
        return found.astype(np.int64)

    return order
