"""Data that arrives a batch at a time."""

import base64
import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core import meshes
from adapters._core.batch import Batch, as_batch, count_rows
from adapters._core.paths import require_shallow
from adapters._core.trees import nbytes
from adapters._data import arrays, hugging_face, loaders
from adapters._data.cells import Origin, nonfinite_cells
from adapters._data.class_weights import with_class_weight
from adapters._data.convert import convert
from adapters._data.frames import is_frame
from adapters._data.layout import Layout
from adapters._data.loader_states import LoaderState, Snapshot, checksum
from adapters._data.named_parts import Naming
from adapters._data.narrowing import narrow
from adapters._data.sample_weights import check_weights
from adapters._data.source import CHECKED_BYTES, Block, Check, Options, Position, Source, capacity
from adapters._data.stacking import Kind, Stack, restacked, rows_of_all

_END = object()
_MANY_BATCHES = 256


@dataclasses.dataclass(frozen=True)
class Stream:
    """An iterable of batches, or a function that returns one, as the user passed it."""

    data: Any
    naming: Naming


class _Shortcut(NamedTuple):
    """Items of the kind `raw` need no converting: their leaves at `places` make a batch."""

    raw: Kind
    converted: Kind
    places: list[int]


class StreamSource(Source):
    """A `Stream`, or an iterable of our own whose items are known to be batches."""

    prefetched = True

    def __init__(self, data: Any, layout: Layout, options: Options) -> None:
        self.is_from_user = isinstance(data, Stream)
        stream = data if isinstance(data, Stream) else Stream(data, Naming())
        data, self._naming = stream.data, stream.naming
        layout = dataclasses.replace(layout, origin=layout.origin._replace(batches=1))
        self._data, self._layout, self._options = data, layout, options
        first = options.first_epoch
        self._epochs = None if first is None else loaders.Epochs(data, first)
        self.one_shot = isinstance(data, Iterator)
        self.steps = self._length()
        self._had_rows = False
        self._iterator: Any = None
        self._given: Any = None  # The data, or what its function last returned.
        self._loader: Any = None  # What we read for that.
        self._workers: Any = None  # The persistent iterator behind ours, and its pass.
        self._workers_pass: object = None
        self._loader_state: LoaderState | None = None
        self._state_before: str | None = None  # The loader's, before the last item was drawn.
        self._snapshots: list[Snapshot] = []
        self._restored = False
        self._mesh = meshes.of_user()
        self._ahead: list[Any] = []  # The item that `first` drew, until it is drawn again.
        self._start_state: Position = {}
        self._passes = self._offset = self._discarded = 0
        self._shortcut: _Shortcut | None = None
        self._nonfinite: dict[str, str] = {}

    def first(self) -> Batch:
        if self._iterator is None:
            self._open()
        while True:
            if (item := self._draw()) is _END:
                raise self._empty()
            self._ahead = [item]
            if self.is_from_user:
                require_shallow(batch=item)
            batch = self._convert(item)
            if count_rows(batch):
                if self.is_from_user:
                    framed = is_frame(as_batch(item).x)
                    loaders.require_batches(self._data, self._loader, batch, self._layout, framed)
                check_weights(batch.sample_weight, self._layout.origin)
                return self._prepare(jax.tree.map(np.array, batch), self._layout.origin)
            self._skip()

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        stack, count = None, 0
        try:
            while count != limit:
                if self._iterator is None:
                    self._open()
                # An iterator's own state can only be read before the batch is drawn.
                position = self.position() if stack is None else None
                batch = self._draw()
                if batch is _END:
                    missing = limit - count if limit is not None and self._options.repeats else 0
                    self._end_pass(missing)
                    if not missing:
                        break
                    if stack is not None:
                        full, stack = stack, None
                        yield self._finish(full)
                    continue
                leaves, kind = self._flatten(batch)
                if self._state_before is not None:
                    self._snapshots.append(self._snapshot(self._state_before, leaves))
                self._offset += 1
                if stack is not None and stack.kind != kind:
                    full, stack = stack, None
                    position = full.position | {"offset": self._offset - 1}
                    yield self._finish(full)
                if leaves is None:  # A batch without rows is no step.
                    continue
                count, self._had_rows = count + 1, True
                if stack is None:
                    assert position is not None
                    stack = Stack(kind, capacity(nbytes(leaves), most=most_ahead), position)
                if stack.add(leaves):
                    full, stack = stack, None
                    yield self._finish(full)
        except Exception:
            if stack is not None:  # The batches before a failure still count.
                yield self._finish(stack)
            raise
        if stack is not None:
            yield self._finish(stack)

    def check_with(self, check: Check) -> None:
        check(self.sample, self._layout.origin)

    def all_labels(self) -> Iterator[Batch] | None:
        return self._labels_of_list() if type(self._data) is list else None

    def _labels_of_list(self) -> Iterator[Batch]:
        flat = (self._flatten(item) for item in self._data)
        for kind, alike in itertools.groupby(flat, key=lambda pair: pair[1]):
            while kind is not None and (some := list(itertools.islice(alike, _MANY_BATCHES))):
                each = (jax.tree.unflatten(kind[0], leaves or ())[1:] for leaves, _ in some)
                labels = jax.tree.map(lambda *parts: rows_of_all(np.array(parts)), *each)
                yield with_class_weight(Batch(None, *labels), self._options.class_weight)

    def position(self) -> Position:
        own = self._start_state if self._offset == 0 else self._own_state()
        own = own if self._iterator else {}
        if self._loader_state is not None:
            # The list grows with the batches of the block that begins here.
            self._snapshots = self._snapshots[-1:]
            own = own | {"snapshots": self._snapshots}
        return {"offset": self._offset, "passes": self._passes, **own}

    def restore(self, position: Position, others: Iterable[Source]) -> None:
        """Right after `first`, jump ahead by the loader's `state_dict` if that is sound.

        A state may lack a shuffle buffer or a random generator. So it must give the very batch
        that once followed it, or the loader is put back. `others` are the run's other sources.
        """
        saved, own, start = position.get("loader"), self._loader_state, self._state_before
        theirs = (other._loader for other in others if isinstance(other, StreamSource))  # noqa: SLF001
        if saved is None or own is None or start is None:
            return
        if any(loaders.share_randomness(own.loader, other) for other in theirs):
            return
        restore_randomness, offset = own.randomness(), self._offset
        with contextlib.suppress(Exception):  # It may be the state of another loader.
            self._passes, self._offset = saved["passes"], saved["offset"]
            own.load(saved["state"], self._begin_pass)
            self._ahead = [self._draw()]
            self._restored = checksum(self._flatten(self._ahead[0])[0] or []) == saved["checksum"]
        if self._restored:
            self._snapshots = [saved]
            return
        self._passes, self._offset = 0, offset
        own.rewind(start, self._begin_pass)
        self._ahead = [self._draw()]
        restore_randomness()

    def discard(self, count: int | None, until: Position | None) -> Iterator[None]:
        while count != 0 and self._is_before(until):
            if self._iterator is None:
                self._open()
            if not self._is_stateful and self._skip():
                count = count and count - 1
                yield
                continue
            if self.one_shot or (self._is_stateful and count and until):
                return
            goes_on = count and self._offset and self._options.repeats
            self._next_pass()
            if not goes_on:
                return

    def require_own_workers(self, others: Iterable[Source]) -> None:
        """After `first`: raise if reading any of the `others` would reset this stream."""
        theirs = [other._workers for other in others if isinstance(other, StreamSource)]  # noqa: SLF001
        if self._workers is not None and any(self._workers is other for other in theirs):
            raise ValueError(loaders.RESET_MIDWAY)

    def seek(self, position: Position) -> Iterator[None]:
        if "passes" not in position:
            return
        while self._passes < position["passes"] and not self.one_shot:
            if self._iterator is None:
                self._open()
            self._next_pass()
        if self._iterator is None:
            self._open()
        if self._is_stateful and "state" in position:
            state = position["state"]
            self._iterator.set_state(base64.b64decode(state) if position["encoded"] else state)
            self._ahead, self._offset = [], position["state_offset"]
        self._had_rows = position["offset"] > 0
        while self._offset < position["offset"] and self._skip():
            yield

    def how_it_resumed(self) -> str:
        if self._is_stateful:
            return "The stream was restored from its iterator's own state."
        if self._restored:
            return "The stream was restored from its own state_dict."
        return (
            f"No state restores the stream, so it was skipped ahead by {self._discarded} batches."
        )

    def identity(self) -> dict[str, int]:
        length = self._length()
        found = {} if length is None else {"the number of batches": length}
        if fold := loaders.fold(self._data):
            found["the loader's rows"] = arrays.checksum(fold)
        # Other streams may draw at random. A bad batch raises once training gets there.
        with contextlib.suppress(TypeError, ValueError):
            found |= self._checksums() if type(self._data) is list else {}
        return found

    def _checksums(self) -> dict[str, int]:
        sums: dict[str, int] = {}
        stride = 1 + nbytes(self.sample) * len(self._data) // CHECKED_BYTES
        for leaves, kind in map(self._flatten, self._data[::stride]):
            for name, part in (
                jax.tree.unflatten(kind[0], leaves)._asdict().items() if leaves else ()
            ):
                key = f"the batches' {name}"
                sums[key] = arrays.checksum(part, sums.get(key, 0))
        return sums

    def rewind(self) -> None:
        if self._offset and not self.one_shot:
            self._next_pass()

    def _length(self) -> int | None:
        try:
            length = len(self._data)
        except (TypeError, OverflowError, NotImplementedError):
            return None
        return length if length < 2**40 else None  # An endless Grain data set claims sys.maxsize.

    def _is_before(self, until: Position | None) -> bool:
        here = self._passes, self._offset
        return until is None or here < (until.get("passes", 0), until["offset"])

    def _next_pass(self) -> None:
        self._iterator, self._ahead = None, []
        self._passes, self._offset, self._had_rows = self._passes + 1, 0, False

    def _open(self) -> None:
        data = self._data
        if callable(data) and not hasattr(data, "__iter__"):
            data = hugging_face.as_batches(data(), self._layout, self._naming.keys.names())
        is_same = isinstance(data, hugging_face.Batches) and data == self._given
        if not (is_same or data is self._given):
            self._given, self._loader = data, loaders.own_workers(data, self)
            # A state cannot bring back a later loader of a function's.
            keeps_state = self._options.tracks_state and not self._passes
            self._loader_state = LoaderState.of(self._loader) if keeps_state else None
        self._begin_pass()

    def _begin_pass(self) -> None:
        if self._epochs is not None:
            self._epochs.announce(self._loader, self._passes)
        self._iterator, self._ahead, self._workers = self._iterate(self._loader), [], None
        self._start_state = self._own_state()

    def _snapshot(self, state: str, leaves: list[Any] | None) -> Snapshot:
        return Snapshot(
            passes=self._passes, offset=self._offset, state=state, checksum=checksum(leaves or [])
        )

    def _iterate(self, data: Any) -> Iterator[Any]:
        if hasattr(data, "as_numpy_iterator"):
            data = data.as_numpy_iterator()
        elif hasattr(data, "__getitem__") and not hasattr(data, "__iter__"):
            data = map(data.__getitem__, range(len(data)))
        if hasattr(data, "shape") or isinstance(data, Mapping) or not hasattr(data, "__iter__"):
            raise TypeError(
                f"The data function returned {type(data).__name__}, not an iterable of batches. "
                "Make it a generator that yields (x, y), or pass arrays directly."
            )
        return iter(data)

    def _own_state(self) -> Position:
        if not (self._options.tracks_state and hasattr(self._iterator, "get_state")):
            return {}
        state = self._iterator.get_state()
        encoded = isinstance(state, bytes)
        state = base64.b64encode(state).decode() if encoded else state
        return {"state": state, "encoded": encoded, "state_offset": self._offset}

    @property
    def _is_stateful(self) -> bool:
        return hasattr(self._iterator, "set_state")

    def _draw(self) -> Any:
        """The next item or `_END`, made under the user's mesh on whichever thread."""
        if (
            self._workers is not None
            and loaders.current_pass(self._workers) is not self._workers_pass
        ):
            self._begin_again()
        if self._ahead:
            return self._ahead.pop()
        own = self._loader_state
        self._state_before = None if own is None else own.read(self._iterator)
        with meshes.entered(self._mesh):
            item = next(self._iterator, _END)
        if not self._offset:
            self._workers = loaders.persistent_iterator(self._iterator)
        if self._workers is not None:
            self._workers_pass = loaders.current_pass(self._workers)
        return item

    def _begin_again(self) -> None:
        """Start the pass anew, because another reader has reset the workers behind it."""
        if self._offset or self.one_shot:
            raise ValueError(loaders.RESET_MIDWAY)
        self._open()

    def _skip(self) -> bool:
        """Pass over one batch, if there is one."""
        found = self._draw() is not _END
        self._offset, self._discarded = self._offset + found, self._discarded + found
        return found

    def _end_pass(self, missing: int) -> None:
        if not self._had_rows:
            raise self._empty()
        if self.one_shot and missing:
            raise ValueError(
                f"The iterator ran out after {self._offset} batches, {missing} short of the "
                "steps asked for (by steps_per_epoch, max_steps or validation_steps). Ask for "
                "fewer, or pass a function that returns a new iterator."
            )
        self.steps = self._offset
        self.rewind()

    def _empty(self) -> ValueError:
        return ValueError(
            "The data is empty: it gave no batch with rows. If it is a generator that was "
            "used up, pass a function that returns a new one each time."
        )

    def _convert(self, raw: Any) -> Batch:
        batch = self._naming.split(as_batch(raw), self._layout)
        if not self._layout.predicting:
            return convert(batch, self._layout, whole=True)
        inputs = convert(Batch(batch.x), self._layout, whole=True)
        # Only the labels tell how many rows a graph has, so empty weights keep their count.
        rows = count_rows(batch._replace(x=inputs.x))
        counter = None if rows == count_rows(inputs) else np.zeros((rows, 0), np.float32)
        return inputs._replace(sample_weight=counter)

    def _flatten(self, raw: Any) -> tuple[list[Any] | None, Any]:
        """The arrays of an item as a batch, and their `Kind`. Both are None if it has no rows."""
        leaves, structure = jax.tree.flatten(raw)
        plain = all(type(leaf) is np.ndarray for leaf in leaves)
        seen = (structure, [(leaf.shape, leaf.dtype) for leaf in leaves]) if plain else None
        if (shortcut := self._shortcut) is not None and shortcut.raw == seen:
            return [leaves[place] for place in shortcut.places], shortcut.converted
        converted, structure = jax.tree.flatten(batch := self._convert(raw))
        kind = (structure, [(leaf.shape, leaf.dtype) for leaf in converted])
        if not count_rows(batch):
            return None, None
        places = {id(leaf): place for place, leaf in enumerate(leaves)}
        if seen and len(places) == len(leaves) and all(id(leaf) in places for leaf in converted):
            self._shortcut = _Shortcut(seen, kind, [places[id(leaf)] for leaf in converted])
        return converted, kind

    def _prepare(self, batch: Batch, origin: Origin) -> Batch:
        check_weights(batch.sample_weight, origin, are_typical=False)
        return narrow(with_class_weight(batch, self._options.class_weight), origin)

    def nonfinite_cells(self) -> dict[str, str]:
        return self._nonfinite

    def _finish(self, stack: Stack) -> Block:
        """Convert a block's rows all at once, which costs a step next to nothing."""
        for buffer in stack.buffers if self._options.class_weight else ():
            buffer[stack.steps :] = buffer[0]  # Zeros would not pass for one-hot labels.
        stacked, length = jax.tree.unflatten(stack.kind[0], stack.buffers), len(stack.buffers[0])
        origin = self._layout.origin._replace(batches=length)
        batch = self._prepare(jax.tree.map(rows_of_all, stacked), origin)
        if origin.title and not self._nonfinite:  # A validation's batches are gone when it ends.
            self._nonfinite = dict(nonfinite_cells(batch, origin))
        labels = batch._replace(x=None)
        unchecked = jax.tree.map(lambda rows: rows[: stack.steps * len(rows) // length], labels)
        data = Batch(*map(restacked, batch, stacked, [length] * len(batch)))
        origin = origin._replace(batches=stack.steps)
        return Block(data, None, stack.steps, stack.position, unchecked, origin=origin)
