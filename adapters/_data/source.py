"""What the loops ask of data: a `Source`, which gives `Block`s of batches."""

import dataclasses
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from adapters._core.batch import Batch, Keys, count_rows
from adapters._core.compat import cached_property
from adapters._core.trees import Array, PyTree
from adapters._data.cell_errors import RowOrigin
from adapters._data.padding import Fills, Lengths, Padded
from adapters._data.weights import ClassWeights

DEFAULT_BATCH_SIZE = 32
CHECKED_BYTES = 2**26  # About the most that an `identity` reads.

Position = dict[str, Any]
"""A place in the data that JSON can hold. Its "offset" counts batches into the current pass."""

Check = Callable[[Batch, RowOrigin | None], None]
"""Raises or warns if the labels and weights of a batch are unsound."""

Columns = dict[str, list[str]]
"""The order in which each frame's columns were first seen, by the frame's path.

Under `NOT_INPUTS` stand the keys of dicts that have been labels or weights, and under
"(classes of <column>)" the names of a Hugging Face `ClassLabel`, in the order first trained on.
Under "(length of <path>)" stands the first path whose sequences are as long as those at this one.
"""
NOT_INPUTS, LENGTH_OF = "(not inputs)", "(length of {})"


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
    losses_call_module: bool = False  # If so, the batch need not be the input of the module.
    predicting: bool = False
    by_batch: bool = False  # Whether each batch goes back to the user, so that it may hold ids.
    training: bool = False  # Whether this is the data that a `fit` trains on.
    batch_size: int | None = None  # The one that the user gave, if any.
    keys: Keys = dataclasses.field(default_factory=Keys)  # Named by `y=` and `sample_weight=`.
    inherits_keys: bool = False  # Whether they were named for the training data, and not for this.
    fills: Fills = dataclasses.field(default_factory=Fills)
    origin: RowOrigin = dataclasses.field(default_factory=lambda: RowOrigin({}))

    @property
    def input_ranks(self) -> list[int]:
        return [leaf.ndim for leaf in jax.tree.leaves(self.built_on)]


class Shuffle(NamedTuple):
    """One model's key for shuffling, and the number of steps that it is ahead of its ensemble."""

    key: Sequence[int]
    lead: int = 0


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
    padded: Padded | None = None  # Its one batch, if the examples differ in length.
    parts: Sequence[Batch] = ()  # That batch, cut into parts of similar length to train on.

    @property
    def operands(self) -> tuple[Batch, Array | None]:
        """`data` and `picks` for a compiled loop: their copies on the devices, if any."""
        return self.sent or (self.data, self.picks)

    @property
    def rows(self) -> int:
        """The size of each batch."""
        return count_rows(self.data, 1) if self.picks is None else self.picks.shape[1]

    @property
    def capacity(self) -> int:
        """How many batches its arrays have room for."""
        return len(jax.tree.leaves((self.picks, self.data))[0])

    def batch(self, step: int) -> Batch:
        where = step if self.picks is None else self.picks[step]
        return jax.tree.map(lambda leaf: leaf[where], self.data)

    def origin_of(self, step: int) -> RowOrigin:
        origin = self.origin or RowOrigin({}, batches=1)
        if origin.batches or self.own_rows:
            return origin._replace(batches=1)
        return origin.part(slice(step * self.rows, None))

    def numbers(self, step: int, rows: Iterable[int]) -> list[int]:
        """Where some rows of a batch stand in the user's data, if that is this process's."""
        own = range(self.rows)[self.own_rows or slice(None)]
        numbers = self.origin.rows[step * len(own) :] if self.origin else ()
        return sorted({int(numbers[own.index(r)]) for r in rows if r in own and len(numbers)})

    def position_after(self, steps: int) -> Position:
        """Where the data stands once this many of the block's batches are used."""
        return self.position | {"offset": self.position["offset"] + steps}


Blocks: TypeAlias = Generator[Block, None, None]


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


class Source:
    """Data that is read a pass at a time, and can be picked up again at a saved position.

    A subclass defines `first` and `blocks`, and whichever other methods apply to it.
    """

    steps: int | None = None  # The batches in one pass, if known.
    prefetched = False  # Whether making blocks is enough work for a thread of its own.
    has_data = True
    is_from_user = True  # Or else it holds the one batch of a call such as `train_on_batch`.
    lanes = 1  # As in `Options`.
    is_live = False  # Whether it reads arrays that a callback may be writing to.
    one_shot = False  # Whether the data can be read only once.
    fingerprint: int | None = None  # A checksum of a few rows. Older checkpoints lack `identity`.
    split: tuple[Batch, Batch] | None = None  # A `validation_split`'s training and held-out rows.
    origin = RowOrigin({}, batches=1)  # That of the `examples`.
    padder: Any = None  # Once prepared: what gives padded blocks their final shapes.
    order: np.ndarray | None = None  # If it has been sorted, the number of each row's example.

    # Reading.

    @cached_property
    def sample(self) -> Batch:
        """The first batch, kept because a process whose data has run out still needs its shapes."""
        return self.first()

    def first(self) -> Batch:
        """The first batch, which stays in the data."""
        raise NotImplementedError

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Blocks:
        """The rest of this pass, or `limit` batches.

        `step` numbers the first of them; a pass is shuffled by the number that it starts at.
        A stream puts at most `most_ahead` batches in a block.
        """
        raise NotImplementedError

    def reside(self, room: int | None) -> None:
        """Before any block is read, move to the device if that takes at most `room` bytes."""

    def evict(self) -> bool:
        """Undo `reside`, and say if that frees any memory."""
        return False

    def after_eviction(self, block: Block, used: int) -> Iterator[Block] | None:
        """If a block's data has left the device, blocks from the host for its unused batches."""

    def anticipate(self, step: int) -> None:
        """Once `blocks` has run to its end, get ready for a pass that may start at this step."""

    def rewind(self) -> None:
        """Make the next read start a new pass, if the data can be read again."""

    # Examples of different lengths.

    def lengths(self) -> Lengths:
        """After `first`: those of the examples at hand, which are all or else the first batch's."""
        return {}

    def examples(self, rows: np.ndarray) -> Padded:
        """Some of those examples, padded."""
        raise NotImplementedError

    # Checking.

    def check_with(self, check: Check) -> None:
        """Run a check over the labels that are at hand. Blocks bring any others as `unchecked`."""

    def all_labels(self) -> Iterator[Batch] | None:
        """The labels and weights in parts, if all can be read without moving on."""

    def at_hand(self) -> Iterable[Block]:
        """The batches that can be looked at without moving on, inputs and all."""
        return ()

    def nonfinite_cells(self) -> dict[str, str]:
        """By path, where arrays first hold a NaN or an infinity: in a stream, those read so far."""
        return {}

    def require_own_workers(self, others: Iterable["Source"]) -> None:
        """After `first`: raise if reading any of the `others` would reset this data's workers."""

    # Resuming.

    def identity(self) -> dict[str, int]:
        """Numbers that change when the data does, by the name of what they cover."""
        return {}

    def position(self) -> Position:
        """Where reading stands, once `blocks` has run to its end."""
        return {"offset": 0}

    def restore(self, position: Position, others: Iterable["Source"]) -> None:
        """After `first`: jump ahead if a loader's own state allows. The run also reads `others`."""

    def discard(self, count: int | None, until: Position | None) -> Iterator[None]:
        """Read what `blocks(count)` would, but not past `until`, pausing after each batch."""
        return iter(())

    def seek(self, position: Position) -> Iterator[None]:
        """Go to a position from an earlier run, pausing after each batch that must be read."""
        return iter(())

    def how_it_resumed(self) -> str:
        """A sentence on what `restore`, `discard` and `seek` did, if there is anything to say."""
        return ""


class NoData(Source):
    """Empty batches that each count as one row. A pass has one, or is endless under `repeats`."""

    has_data = False
    _PICKS = np.zeros((4096, 1), np.int32)

    def __init__(self, options: Options) -> None:
        self._most = 2**62 if options.repeats else 1

    def first(self) -> Batch:
        return Batch(None)

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Blocks:
        count, length = self._most if limit is None else limit, len(self._PICKS)
        for start in range(0, count, length):
            yield Block(Batch(None), self._PICKS, min(count - start, length), self.position())
