"""Data that arrives a batch at a time."""

import base64
import contextlib
import dataclasses
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np

from adapters._core import devices
from adapters._core.batch import Batch, as_batch, count_rows
from adapters._core.compat import Context, enable_x64
from adapters._core.paths import require_shallow
from adapters._core.trees import PyTree, nbytes
from adapters._data import arrays, hugging_face, loaders
from adapters._data.cell_errors import RowOrigin, nonfinite_cells
from adapters._data.convert import convert, is_frame, narrow
from adapters._data.loaders import LoaderState, Snapshot, checksum
from adapters._data.named_parts import Naming
from adapters._data.source import (
    CHECKED_BYTES,
    Block,
    Check,
    DataSpec,
    Options,
    Position,
    Source,
    capacity,
)
from adapters._data.weights import check_weights, with_class_weight

_FILL_SECONDS = 0.05
"""A slow stream hands over a block that is not full, rather than keep the device waiting."""

Kind: TypeAlias = tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]
"""A batch's pytree structure, and the shape and dtype of each leaf. Batches of one kind stack."""


class BlockBuffer:
    """A block being filled. Batches are copied as they come: a loader may reuse its arrays."""

    def __init__(self, kind: Kind, length: int, position: Position) -> None:
        self.kind, self.position, self.steps = kind, position, 0
        self.buffers = [np.zeros((length, *shape), dtype) for shape, dtype in kind[1]]
        self._deadline = time.monotonic() + _FILL_SECONDS

    def add(self, leaves: list[Any]) -> bool:
        """Add a batch, and say whether the block is ready."""
        for buffer, leaf in zip(self.buffers, leaves, strict=True):
            buffer[self.steps] = leaf
        self.steps += 1
        return self.steps == len(self.buffers[0]) or time.monotonic() > self._deadline


def rows_of_all(stacked: np.ndarray) -> np.ndarray:
    """The rows of all batches on one axis. A scalar counts as a batch of one row."""
    return stacked.reshape(math.prod(stacked.shape[:2]), *stacked.shape[2:])


def restacked(merged: PyTree, stacked: PyTree, length: int) -> PyTree:
    """Undo `rows_of_all` for a part of a batch. Class weights may have made or widened one."""
    scalars = [leaf.ndim == 1 for leaf in jax.tree.leaves(stacked)]
    leaves, structure = jax.tree.flatten(merged)
    pairs = itertools.zip_longest(leaves, scalars)
    new = [
        a if scalar else a.reshape(length, len(a) // length, *a.shape[1:]) for a, scalar in pairs
    ]
    return jax.tree.unflatten(structure, new)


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

    def __init__(self, data: Any, layout: DataSpec, options: Options) -> None:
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
        self._mesh = devices.of_user()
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
                    stack = BlockBuffer(kind, capacity(nbytes(leaves), most=most_ahead), position)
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
        with devices.entered(self._mesh):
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

    def _prepare(self, batch: Batch, origin: RowOrigin) -> Batch:
        check_weights(batch.sample_weight, origin, are_typical=False)
        return narrow(with_class_weight(batch, self._options.class_weight), origin)

    def nonfinite_cells(self) -> dict[str, str]:
        return self._nonfinite

    def _finish(self, stack: BlockBuffer) -> Block:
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


P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.1
_DEPTH = 2
_JOIN_SECONDS = 10.0
_SETTINGS: dict[str, Callable[[Any], Context]] = {
    "jax_enable_x64": enable_x64,
    "jax_default_device": jax.default_device,
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_threefry_partitionable": jax.threefry_partitionable,
    "jax_numpy_dtype_promotion": jax.numpy_dtype_promotion,
    "jax_numpy_rank_promotion": jax.numpy_rank_promotion,
}


def with_jax_settings(f: Callable[P, T]) -> Callable[P, T]:
    """`f` for another thread, under the settings that JAX's context managers give this one."""
    settings = [(context, getattr(jax.config, name)) for name, context in _SETTINGS.items()]

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for context, value in settings:
                stack.enter_context(context(value))
            return f(*args, **kwargs)

    return call


def prefetch(items: Iterator[T], hurried: Callable[[], bool]) -> Generator[T | None, None, None]:
    """Yield the items, and None every so often while none is ready, so that Ctrl-C is noticed.

    An exception arrives in its turn, with its traceback. Closing the generator ends the thread,
    and waits for the item in the making unless `hurried()`.
    """
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(_DEPTH)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((True, item))
                if closed.is_set():
                    return
            ready.put((False, None))
        except BaseException as error:
            ready.put((False, error))

    # A daemon, since a generator that is stuck in a read cannot be made to return.
    thread = threading.Thread(
        target=with_jax_settings(produce), name="adapters-prefetch", daemon=True
    )
    thread.start()
    interrupted = False
    try:
        while True:
            try:
                is_item, value = ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                yield None
                continue
            if is_item:
                yield value
            elif value is None:
                return
            else:
                raise value
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        closed.set()
        while not ready.empty():
            ready.get_nowait()  # Make room for the thread's last item.
        thread.join(_POLL_SECONDS if interrupted or hurried() else _JOIN_SECONDS)
