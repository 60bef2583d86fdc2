"""A Hugging Face data set with a transform, which runs afresh for each batch."""

import dataclasses
import zlib
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch, Lanes
from adapters._data.arrays import SAMPLED_ROWS, ArraySource
from adapters._data.cells import Origin
from adapters._data.class_weights import with_class_weight
from adapters._data.convert import convert
from adapters._data.hugging_face import Reader
from adapters._data.layout import Layout
from adapters._data.loader_states import checksum
from adapters._data.named_parts import Naming
from adapters._data.source import DEFAULT_BATCH_SIZE, Block, Check, Options, Position
from adapters._data.streams import StreamSource


@dataclasses.dataclass(frozen=True)
class Transformed:
    """Some `rows` of data whose `parts` are `Reader`s, or arrays beside them."""

    parts: Batch
    rows: np.ndarray
    formatted: dict[int, Any]  # What each reader reads, by the `id` of the user's data set.
    naming: Naming
    layout: Layout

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


def transformed(parts: Batch, naming: Naming, layout: Layout) -> Transformed:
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

    def __init__(self, data: Transformed, size: int, layout: Layout, options: Options) -> None:
        plain = options._replace(may_reside=False, class_weight=None, kept=None)
        super().__init__(Batch(np.arange(len(data.rows))), size, plain, Origin({}))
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
        if kind is not Lanes:
            return self._transformed.batch(rows)
        lanes = [self._transformed.batch(lane) for lane in np.split(rows, self.lanes)]
        if len({tuple(a.shape for a in jax.tree.leaves(lane)) for lane in lanes}) > 1:
            raise ValueError(
                "The members of this ensemble shuffle differently, and the data set's transform "
                "gives their batches different shapes. Pad to one length, or pass shuffle=False."
            )
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *lanes)
