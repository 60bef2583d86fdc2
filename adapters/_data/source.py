"""What the training loop asks of data."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows
from adapters._core.trees import Array, PyTree
from adapters._data.cell_errors import RowOrigin
from adapters._data.weights import ClassWeights

_HELD_WHOLE = 2**16
_ROUNDS = 6


class Shuffle(NamedTuple):
    """One model's key for shuffling, and the number of steps that it is ahead of its ensemble."""

    key: Sequence[int]
    lead: int = 0


class Orders:
    """The order of a pass that starts at this step: one, or one for each lane of an ensemble."""

    def __init__(self, rows: int, shuffles: Sequence[Shuffle], step: int) -> None:
        # A member that holds its weights may be far behind, and any order will do for it.
        self._each = [Order(rows, [*key, max(step + lead, 0)]) for key, lead in shuffles]

    def batches(self, start: int, stop: int, size: int) -> np.ndarray:
        """The row numbers from `start` to `stop`: for each step, `size` of them from each lane."""
        each = [order.slice(start, stop) for order in self._each]
        return each[0] if len(each) == 1 else np.hstack([a.reshape(-1, size) for a in each]).ravel()


class Order:
    """A permutation of `range(rows)`, read in slices. Memory does not grow with `rows`."""

    def __init__(self, rows: int, seed: Sequence[int]) -> None:
        random = np.random.default_rng(seed)
        self._rows = rows
        self._whole = random.permutation(rows) if rows <= _HELD_WHOLE else None
        if self._whole is None:
            self._keys = random.integers(2**63, size=_ROUNDS, dtype=np.uint64)

    def slice(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[start:stop]
        rows = self._scramble(np.arange(start, stop, dtype=np.uint64))
        # Scrambling again until a value lands in range keeps the mapping one to one.
        outside = np.flatnonzero(rows >= self._rows)
        while outside.size:
            rows[outside] = self._scramble(rows[outside])
            outside = outside[rows[outside] >= self._rows]
        return rows.astype(np.int64)

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        """A Feistel network: a keyed permutation of all numbers of as many bits as `rows`."""
        bits = (self._rows - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> low_bits, values & ((1 << low_bits) - 1)
        for key in self._keys:
            mixed = (low ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> 32)) * np.uint64(0xD6E8FEB86659FD93)
            high, low = low, high ^ (mixed >> (64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return (high << low_bits) | low


DEFAULT_BATCH_SIZE = 32
CHECKED_BYTES = 2**26  # About the most that an `identity` reads.

Position = dict[str, Any]
"""A place in the data that JSON can hold. Its "offset" counts batches into the current pass."""

Check = Callable[[Batch, RowOrigin | None], None]
"""Raises or warns if the labels and weights of a batch are unsound."""


class Block(NamedTuple):
    """Consecutive batches of one shape, for one compiled loop.

    With `picks`, step `i` is the rows `picks[i]` of `data`. Without, it is `data[i]`. Either
    may be longer than `steps`, so that blocks share a compiled program; the excess is never read.
    """

    data: Batch
    picks: np.ndarray | None
    steps: int
    position: Position
    unchecked: Batch | None = None  # Its labels and weights, if no check has seen them yet.
    own_rows: slice | None = None  # The rows of each batch that this process gave, of several.
    origin: RowOrigin | None = None  # Where its rows came from, with the batches end to end.
    sent: tuple[Batch, Array | None] | None = None  # `data` and `picks`, on the devices.

    @property
    def operands(self) -> tuple[Batch, Array | None]:
        """`data` and `picks` for a compiled loop: their copies on the devices, if any."""
        return self.sent or (self.data, self.picks)

    @property
    def rows(self) -> int:
        """The size of each batch."""
        return count_rows(self.data, 1) if self.picks is None else self.picks.shape[1]

    def batch(self, step: int) -> Batch:
        where = step if self.picks is None else self.picks[step]
        return jax.tree.map(lambda leaf: leaf[where], self.data)

    def origin_of(self, step: int) -> RowOrigin:
        origin = self.origin or RowOrigin({}, batches=1)
        if origin.batches:
            return origin._replace(batches=1)
        return origin.part(slice(step * self.rows, None))

    def position_after(self, steps: int) -> Position:
        """Where the data stands once this many of the block's batches are used."""
        return self.position | {"offset": self.position["offset"] + steps}


class Options(NamedTuple):
    """How data is read. Arrays and streams each take the options that apply to them."""

    batch_size: int | None = None  # The rows of all `processes` together.
    processes: int = 1
    shuffle: Callable[[], Sequence[Shuffle]] | None = None  # Gives a `Shuffle` for each lane.
    lanes: int = 1  # How many members of an ensemble each get rows of their own.
    drop_remainder: bool = False
    class_weight: ClassWeights | None = None
    may_reside: bool = True  # Whether arrays may stay on the device.
    repeats: bool = False  # Whether to go on into a new pass when a limit asks for more.
    tracks_state: bool = False  # Whether each position holds the iterator's own state.
    kept: Batch | None = None  # The training rows, if this data is their `validation_split`.
    first_epoch: int | None = None  # The first number for a loader's `set_epoch`. Only in training.


class Source(ABC):
    """Data that can be read an epoch at a time, and picked up again at a saved position."""

    steps: int | None  # The batches in one pass, if known.
    prefetched: bool  # Whether making blocks is enough work for a thread of its own.
    has_data = True
    is_from_user = True  # Or else it holds the one batch of a call such as `train_on_batch`.
    lanes = 1  # As in `Options`.
    is_live = False  # Whether it reads arrays that a callback may be writing to.
    one_shot = False  # Whether the data can be read only once.
    fingerprint: int | None = None  # A checksum of a few rows. Older checkpoints lack `identity`.
    split: tuple[Batch, Batch] | None = None  # A `validation_split`'s training and held-out rows.

    @functools.cached_property
    def sample(self) -> Batch:
        """The first batch, kept because a process whose data has run out still needs its shapes."""
        return self.first()

    @abstractmethod
    def first(self) -> Batch:
        """The first batch, which stays in the data."""

    @abstractmethod
    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        """The rest of this pass, or `limit` batches.

        `step` numbers the first of them; a pass is shuffled by the number that it starts at.
        A stream puts at most `most_ahead` batches in a block.
        """

    def reside(self, room: int | None) -> None:  # noqa: B027 - optional
        """Before any block is read, move to the device if that takes at most `room` bytes."""

    def anticipate(self, step: int) -> Block | None:
        """Once `blocks` has run to its end, get ready for a pass that may start at this step.

        Return that pass's first block if the data is on the device, and else None.
        """
        return None

    @abstractmethod
    def check_with(self, check: Check) -> None:
        """Run a check over the labels that are at hand. Blocks bring any others as `unchecked`."""

    def all_labels(self) -> Iterator[Batch] | None:
        """The labels and weights in parts, if all can be read without moving on."""
        return None

    def at_hand(self) -> Iterator[Block]:
        """The batches that can be looked at without moving on, inputs and all."""
        return iter(())

    def nonfinite_cells(self) -> dict[str, str]:
        """By path, where arrays first hold a NaN or an infinity: in a stream, those read so far."""
        return {}

    @abstractmethod
    def position(self) -> Position:
        """Where reading stands, once `blocks` has run to its end."""

    def discard(self, count: int | None, until: Position | None) -> Iterator[None]:
        """Read what `blocks(count)` would, but not past `until`, pausing after each batch."""
        return iter(())

    @abstractmethod
    def seek(self, position: Position) -> Iterator[None]:
        """Go to a position from an earlier run, pausing after each batch that must be read."""

    def how_it_resumed(self) -> str:
        """A sentence on what `discard` and `seek` did, if there is anything to say."""
        return ""

    @abstractmethod
    def identity(self) -> dict[str, int]:
        """Numbers that change when the data does, by the name of what they cover."""

    @abstractmethod
    def rewind(self) -> None:
        """Make the next read start a new pass, if the data can be read again."""


def capacity(batch_bytes: int, budget: int = 2**22, most: int = 64) -> int:
    """How many batches of this size go in one block."""
    return max(1, min(most, budget // max(batch_bytes, 1)))


def pad(array: np.ndarray, length: int) -> np.ndarray:
    """Lengthen the first axis with zeros."""
    if len(array) == length:
        return array
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


Columns = dict[str, list[str]]
"""The order in which each frame's columns were first seen, by the frame's path.

Under `NOT_INPUTS` stand the keys of dicts that have been labels or weights, and under
"(classes of <column>)" the names of a Hugging Face `ClassLabel`, in the order first trained on.
"""
NOT_INPUTS = "(not inputs)"


@dataclasses.dataclass
class DataSpec:
    """What is needed to read frames, dicts and lists, for one call of a model."""

    inputs: Collection[str] = ()  # The names of the module's inputs.
    required_inputs: Collection[str] = ()
    outputs: Collection[str] = ()  # The keys of the outputs that losses and metrics read.
    built_on: PyTree = None  # The shapes of the `x` that the model was built on, if any.
    # Whether the module's weights take the axis of a batch's 1-D inputs for features.
    reads_features: Callable[[Batch], bool] = lambda _: False
    columns: Columns = dataclasses.field(default_factory=dict)
    label_input: str | None = None  # An input that the labels fill, if `x` does not.
    wants_labels: bool = False  # Whether a loss, a metric or the module asks for them.
    preprocessed: bool = False  # Whether `preprocess=` reads the batch, and not the module.
    lent: bool = False  # Whether the losses read the batch, and call the module themselves.
    predicting: bool = False
    training: bool = False  # Whether this is the data that a `fit` trains on.
    batch_size: int | None = None  # The one that the user gave, if any.
    origin: RowOrigin = dataclasses.field(
        default_factory=lambda: RowOrigin({})
    )  # Filled in by reading.

    @property
    def input_rank(self) -> int | None:
        """The axes of `x`, if the model was built on one array."""
        return getattr(self.built_on, "ndim", None)

    @property
    def input_ranks(self) -> list[int]:
        return [leaf.ndim for leaf in jax.tree.leaves(self.built_on)]


_PICKS = np.zeros((4096, 1), np.int32)


class NoData(Source):
    """Empty batches that each count as one row. A pass has one, or is endless under `repeats`."""

    steps, prefetched, has_data = None, False, False

    def __init__(self, options: Options) -> None:
        self._most = 2**62 if options.repeats else 1

    def first(self) -> Batch:
        return Batch(None)

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        count = self._most if limit is None else limit
        for start in range(0, count, len(_PICKS)):
            yield Block(Batch(None), _PICKS, min(count - start, len(_PICKS)), self.position())

    def check_with(self, check: Check) -> None:
        pass

    def position(self) -> Position:
        return {"offset": 0}

    def seek(self, position: Position) -> Iterator[None]:
        return iter(())

    def identity(self) -> dict[str, int]:
        return {}

    def rewind(self) -> None:
        pass
