"""Users' streams, such as PyTorch, Grain and Keras loaders: their epochs, workers and states."""

import base64
import collections
import contextlib
import copy
import gc
import itertools
import json
import random
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch, as_batch
from adapters._core.paths import require_shallow
from adapters._core.trees import nbytes
from adapters._data import hugging_face, padding, streams
from adapters._data.arrays import checksum
from adapters._data.convert import from_tensor, is_frame, is_instance
from adapters._data.source import (
    CHECKED_BYTES,
    DEFAULT_BATCH_SIZE,
    Blocks,
    Options,
    Position,
    Source,
)
from adapters._data.streams import END, FlatBatch, Stream, StreamSource
from adapters._data.weights import with_class_weight

_PARTS = "sampler", "batch_sampler", "dataset"
_SAMPLED_VALUES = 2**14
_SMALL_STATE = 2**16
_PATIENCE = 20  # Reading a larger state gets at most one part in so many of the time.
_RESET_MIDWAY = (
    "A DataLoader with persistent_workers=True has one iterator, which a second reader resets "
    "midway through a pass. Pass the DataLoader itself, and not an iterator or a generator over "
    "it. Or make a second DataLoader for the other reader."
)

# The epoch that we last set on each loader, by `id`. Any other number in it is the user's.
_told: dict[int, int] = {}
# Who reads the persistent workers of each loader, by its `id`.
_readers = weakref.WeakValueDictionary[int, Source]()


class LoaderSource(StreamSource):
    """A user's stream.

    It resumes by its iterator's `set_state`, as Grain's does, or by its `load_state_dict`, or else
    by being read again up to the position.
    """

    is_from_user = True

    def __init__(self, stream: Stream, options: Options) -> None:
        super().__init__(stream.data, stream.spec, options)
        self.steps, self._first_epoch = self._length(), options.first_epoch
        if options.first_epoch is not None:
            chosen = (part.epoch for part in _listeners(stream.data) if _is_set_by_user(part))
            self._first_epoch = next(chosen, options.first_epoch)
        self._given: Any = None  # The data, or what its function last returned.
        self.loader: Any = None  # That, or a copy with workers of its own.
        self.workers: Any = None  # The iterator of persistent workers behind ours, if any.
        self._workers_pass: object = None
        self._iterator_state: Position = {}
        self._state_dict: _StateDict | None = None
        self._restored, self._discarded = False, 0

    def all_labels(self) -> Iterator[Batch] | None:
        return self._labels_of_list() if type(self._data) is list else None

    def require_own_workers(self, others: Iterable[Source]) -> None:
        theirs = (other.workers for other in others if isinstance(other, LoaderSource))
        if self.workers is not None and any(self.workers is other for other in theirs):
            raise ValueError(_RESET_MIDWAY)

    def identity(self) -> dict[str, int]:
        found = {} if (length := self._length()) is None else {"the number of batches": length}
        if rows := _rows_of(self._data):
            found["the loader's rows"] = checksum(rows)
        if type(self._data) is not list:  # Other streams may draw at random.
            return found
        sums: dict[str, int] = {}
        with contextlib.suppress(TypeError, ValueError):  # A bad batch raises when its turn comes.
            stride = 1 + nbytes(self.sample) * len(self._data) // CHECKED_BYTES
            for flat in map(self._flatten, self._data[::stride]):
                for name, part in flat.batch()._asdict().items() if flat.leaves else ():
                    sums[name] = checksum(part, sums.get(name, 0))
            found |= {f"the batches' {name}": crc for name, crc in sums.items()}
        return found

    def position(self) -> Position:
        position = super().position()
        if self._iterator is not None:
            if self._offset and not self._ahead:  # It must not be past an item that is unused.
                self._iterator_state = self._read_iterator_state()
            position |= self._iterator_state
        if (own := self._state_dict) is not None:
            # The list grows with the batches of the block that begins here.
            position["snapshots"] = own.snapshots = own.snapshots[-1:]
        return position

    def restore(self, position: Position, others: Iterable[Source]) -> None:
        saved, own, offset = position.get("loader"), self._state_dict, self._offset
        theirs = (other.loader for other in others if isinstance(other, LoaderSource))
        if saved is None or own is None or (start := own.latest) is None:
            return
        if any(_share_randomness(self.loader, other) for other in theirs):
            return
        # A state may be another loader's, or lack a shuffle buffer or a random generator. So it
        # must give the very batch that once followed it, or the loader is put back.
        undo = _saved_randomness(self.loader)
        with contextlib.suppress(Exception):
            self._passes, self._offset = saved["passes"], saved["offset"]
            own.load(saved["state"], self._begin_pass)
            self._restored = _sampled_checksum(self._peek_flat()) == saved["checksum"]
        if self._restored:
            own.snapshots = [saved]
            return
        self._passes, self._offset = 0, offset
        own.undo.close()
        own.load(start, self._begin_pass)
        self._peek()
        undo.close()

    def discard(self, count: int | None, until: Position | None) -> Iterator[None]:
        while count != 0 and self._is_before(until):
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

    def seek(self, position: Position) -> Iterator[None]:
        if "passes" not in position:
            return
        self._open()
        while self._passes < position["passes"] and not self.one_shot:
            self._next_pass()
            self._open()
        if self._is_stateful and "state" in position:
            state = position["state"]
            self._iterator.set_state(base64.b64decode(state) if position["encoded"] else state)
            self._ahead, self._offset = [], position["state_offset"]
        self._had_rows = position["offset"] > 0
        while self._offset < position["offset"] and self._skip():
            yield

    def latest_batch(self) -> Any:
        is_read = isinstance(self.loader, hugging_face.Batches) and not self._examples_per_batch
        return self.loader.latest() if is_read else super().latest_batch()

    def how_it_resumed(self) -> str:
        if self._is_stateful:
            return "The stream was restored from its iterator's own state."
        if self._restored:
            return "The stream was restored from its own state_dict."
        return (
            f"No state restores the stream, so it was skipped ahead by {self._discarded} batches."
        )

    @property
    def _is_stateful(self) -> bool:
        return hasattr(self._iterator, "set_state")

    def _length(self) -> int | None:
        try:
            length = len(self._data)
        except (TypeError, OverflowError, NotImplementedError):
            return None
        if length >= 2**40:  # An endless Grain data set claims sys.maxsize.
            return None
        return -(-length // (self._examples_per_batch or 1))

    def _is_before(self, until: Position | None) -> bool:
        here = self._passes, self._offset
        return until is None or here < (until.get("passes", 0), until["offset"])

    def _open(self) -> None:
        if self._iterator is not None:
            return
        data = self._data
        if callable(data) and not hasattr(data, "__iter__"):
            data = hugging_face.as_batches(data(), self._spec)
        is_same = isinstance(data, hugging_face.Batches) and data == self._given
        if not (is_same or data is self._given):
            self._given = self.loader = data
            # Persistent workers have one iterator, which each `iter` resets and returns.
            is_persistent = getattr(data, "persistent_workers", False)
            if is_persistent and _readers.setdefault(id(data), self) is not self:
                self.loader = copy.copy(data)
                self.loader._iterator = None  # noqa: SLF001
            # A state cannot bring back a later loader of a function's.
            keeps_state = self._options.tracks_state and not self._passes and _has_state(data)
            self._state_dict = _StateDict(self.loader) if keeps_state else None
        self._begin_pass()

    def _begin_pass(self) -> None:
        if self._first_epoch is not None:
            _set_epoch(self.loader, self._first_epoch + self._passes)
        self._iterator, self._ahead, self.workers = self._iterate(self.loader), [], None
        self._iterator_state = self._read_iterator_state()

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

    def _read_iterator_state(self) -> Position:
        if not (self._options.tracks_state and hasattr(self._iterator, "get_state")):
            return {}
        encoded = isinstance(state := self._iterator.get_state(), bytes)
        state = base64.b64encode(state).decode() if encoded else state
        return {"state": state, "encoded": encoded, "state_offset": self._offset}

    def _peek(self) -> Any:
        if self.workers is not None and _pass_of(self.workers) is not self._workers_pass:
            if self._offset or self.one_shot:
                raise ValueError(_RESET_MIDWAY)
            self._iterator = None
            self._open()
        if self._ahead:
            return self._ahead[0]
        if self._state_dict is not None:
            self._state_dict.read(self._iterator)
        item = super()._peek()
        if not self._offset:
            self.workers = _persistent_iterator(self._iterator)
        if self.workers is not None:
            self._workers_pass = _pass_of(self.workers)
        return item

    def _use(self, batch: FlatBatch) -> None:
        if (own := self._state_dict) is not None and own.latest is not None:
            snapshot = {"state": own.latest, "checksum": _sampled_checksum(batch)}
            own.snapshots.append({"passes": self._passes, "offset": self._offset} | snapshot)
        self._ahead, self._offset = [], self._offset + 1

    def _skip(self) -> bool:
        """Pass over one item without converting it, if there is one."""
        found, self._ahead = self._peek() is not END, []
        self._offset, self._discarded = self._offset + found, self._discarded + found
        return found

    def _first_with_rows(self) -> Batch:
        self._open()
        require_shallow(batch=(item := self._peek()))
        is_new = not (self._examples_per_batch or item is END or _makes_batches(self.loader))
        if is_new and streams.are_examples([item], self._spec):
            self._examples_per_batch = self._spec.batch_size or DEFAULT_BATCH_SIZE
            self._ahead, self.steps = [self._whole_batch(item)], self._length()
        batch, loader = super()._first_with_rows(), self.loader
        fix = "Join each part of the rows with np.stack and pass those arrays, or yield batches."
        if is_instance(loader, "torch.utils.data.Dataset"):
            fix = "Pass torch.utils.data.DataLoader(data, batch_size=32, shuffle=True)."
        elif isinstance(loader, hugging_face.Batches):
            fix = "Pass the data set itself, with batch_size=32."
        elif hasattr(loader, "batch"):
            fix = "Pass data.batch(32)."
        is_batched = padding.is_ragged(batch) or self._examples_per_batch or _makes_batches(loader)
        is_batched = bool(is_batched) or is_frame(as_batch(self._ahead[0]).x)
        streams.require_batches(self._data, batch, self._spec, is_batched, fix)
        return batch

    def _labels_of_list(self) -> Iterator[Batch]:
        for kind, alike in itertools.groupby(map(self._flatten, self._data), lambda one: one.kind):
            while kind and (some := [one.batch()[1:] for one in itertools.islice(alike, 256)]):
                labels = jax.tree.map(lambda *parts: streams.merge_rows(np.array(parts)), *some)
                yield with_class_weight(Batch(None, *labels), self._options.class_weight)


class PyDatasetSource(LoaderSource):
    """Keras's `PyDataset`, also called `Sequence`: batches by index, and hooks around each epoch.

    The hooks come in Keras's order, which decides the batches of a data set that reshuffles: Keras
    resets the data with an extra `on_epoch_end` before a fit, and before each evaluation. A hook
    may use the model, so it runs on the caller's thread, while nothing is being read.
    """

    def __init__(self, stream: Stream, options: Options) -> None:
        super().__init__(stream, options)
        self._trains, self._within_epoch = options.first_epoch is not None, False
        self._key: list[int] | None = None  # Known once the model is built.
        self._unshuffled_pass: int | None = None

    def first(self) -> Batch:
        if self._spec.predicting:
            self._begin_epoch()
            return super().first()
        # Keras too builds from a look at the first batch, and reads it again after the hooks.
        batch = super().first()
        self._stop_reading()
        self._offset = 0
        if self._trains:
            self._data.on_epoch_end()
        return batch

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Blocks:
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
        if not (self._trains or self._spec.predicting):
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

    def _iterate(self, data: Any) -> Iterator[Any]:
        length, start = self._length(), self._offset
        indices: Iterable[int] = itertools.count(start) if length is None else range(start, length)
        if length is not None and self._key is not None and self._is_shuffled:
            seed = [*self._key, (self._options.first_epoch or 0) + self._passes]
            indices = np.random.default_rng(seed).permutation(length)[start:].tolist()
        # A data set that was written for processes need not be safe on threads.
        if data.workers <= 1 or data.use_multiprocessing:
            yield from (data[index] for index in indices)
            return
        read = streams.with_jax_settings(data.__getitem__)
        pool = ThreadPoolExecutor(data.workers, "adapters-worker")
        coming: collections.deque[Future[Any]] = collections.deque()
        try:
            for index in indices:
                coming.append(pool.submit(read, index))
                if len(coming) >= max(data.max_queue_size, data.workers):
                    yield coming.popleft().result()
            while coming:
                yield coming.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _then_stop_reading(self, blocks: Blocks) -> Blocks:
        try:
            yield from blocks
        finally:
            self._stop_reading()

    def _stop_reading(self) -> None:
        """End the workers and drop what they have read ahead. The next read goes on from here."""
        if self._iterator is not None:
            self._iterator.close()
        self._iterator, self._ahead = None, []


def _makes_batches(loader: Any) -> bool:
    """Whether the loader itself says that it makes batches."""
    if isinstance(loader, hugging_face.Batches):
        return loader.size is not None
    if is_instance(loader, "torch.utils.data.DataLoader"):
        return loader.batch_sampler is not None or hasattr(loader.sampler, "batch_size")
    if is_instance(loader, "grain.DataLoader"):
        return any("Batch" in type(op).__name__ for op in vars(loader).get("_operations", ()))
    if is_instance(loader, "grain.MapDataset", "grain.IterDataset"):
        return "Batch" in type(loader).__name__ or any(map(_makes_batches, loader.parents))
    return is_instance(loader, "keras.utils.PyDataset")


def _set_epoch(loader: Any, number: int) -> None:
    """Call `set_epoch` on whatever shuffles by it, unless a callback has just done so."""
    for part in _listeners(loader):
        if not _is_set_by_user(part) or part.epoch == number:
            part.set_epoch(number)
            _told[id(part)] = number


def _listeners(loader: Any, depth: int = 3) -> list[Any]:
    """The loader, or else its samplers and data set, as far as they have `set_epoch`."""
    if callable(getattr(loader, "set_epoch", None)):
        return [loader]
    parts = (getattr(loader, name, None) for name in _PARTS if depth)
    found = (one for part in parts if part is not None for one in _listeners(part, depth - 1))
    return list({id(one): one for one in found}.values())


def _is_set_by_user(part: Any) -> bool:
    epoch = getattr(part, "epoch", 0)
    return type(epoch) is int and epoch not in (0, _told.get(id(part)))


def _persistent_iterator(iterator: Any, depth: int = 3) -> Any:
    """The iterator of persistent workers that this one is, or that it loops over. Else None."""
    if is_instance(iterator, "torch.utils.data.dataloader._BaseDataLoaderIter"):
        return iterator if vars(iterator).get("_persistent_workers") else None
    is_wrapper = isinstance(iterator, Iterator) or (type(iterator) is tuple and len(iterator) < 9)
    if not (depth and is_wrapper and "torch" in sys.modules):
        return None
    found = (_persistent_iterator(part, depth - 1) for part in gc.get_referents(iterator))
    return next((one for one in found if one is not None), None)


def _pass_of(workers: Any) -> object:
    """An object that is replaced whenever a reader resets these persistent workers."""
    return vars(workers).get("_sampler_iter")


def _rows_of(loader: Any) -> list[Any]:
    """Arrays that say which rows a PyTorch loader reads, as far as it does not compute them."""
    data: Any = getattr(loader, "dataset", None)
    found = []
    if is_instance(getattr(loader, "sampler", None), "torch.utils.data.SubsetRandomSampler"):
        found.append(np.sort(loader.sampler.indices).astype(np.int64))
    while is_instance(data, "torch.utils.data.Subset"):
        found.append(np.sort(data.indices).astype(np.int64))
        data = data.dataset
    if is_instance(data, "torch.utils.data.TensorDataset"):
        found += [from_tensor(one[:: 1 + one.nbytes // CHECKED_BYTES]) for one in data.tensors]
    return found


def _has_state(loader: Any) -> bool:
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    parts = loader, getattr(loader, "dataset", None)
    return is_stateful and not any(map(hugging_face.drops_examples, parts))


class _StateDict:
    """Reads and loads the state of a loader. Make it just before the loader's first pass."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._due = loader, 0.0
        self.latest: str | None = None  # The state before the last item was drawn.
        self.snapshots: list[dict[str, Any]] = []  # Such states, each with its batch's checksum.
        # torchdata's state leaves out a number that each pass draws from a user's generator.
        generator = getattr(loader, "generator", None)
        self._generator = generator if hasattr(generator, "set_state") else None
        self.undo = _saved_randomness(loader)  # Puts back what the first state may leave out.
        self.undo.callback(_attributes(loader).update, dict(_attributes(loader)))

    def read(self, iterator: Any) -> None:
        """Note the state, unless it is too soon, or only pickle could save it."""
        self.latest, began = None, time.monotonic()
        if began < self._due:
            return
        # A torchdata loader answers for its newest iterator, which may be that of a validation.
        owner = iterator if hasattr(iterator, "state_dict") else self._loader
        with contextlib.suppress(Exception):  # It need not have one at all times.
            state = [owner.state_dict(), self._generator and self._generator.get_state()]
            self.latest = json.dumps(_encoded(state))
            if len(self.latest) > _SMALL_STATE:
                self._due = began + _PATIENCE * (time.monotonic() - began)

    def load(self, text: str, begin: Callable[[], None]) -> None:
        """Load a state, and `begin` the pass that it is for."""
        state, of_generator = _decoded(json.loads(text))
        self._loader.load_state_dict(state)
        begin()
        if self._generator is not None:
            self._generator.set_state(of_generator)


def _share_randomness(loader: Any, other: Any) -> bool:
    generator = getattr(loader, "generator", None)
    if generator is not None and generator is getattr(other, "generator", None):
        return True
    return getattr(loader, "sampler", loader) is getattr(other, "sampler", other)


def _saved_randomness(loader: Any) -> contextlib.ExitStack:
    """Closing this puts the global random generators, and the loader's, back as they are now."""
    owners = loader, getattr(loader, "dataset", None), getattr(loader, "sampler", None)
    torch = sys.modules.get("torch")
    shared: list[Any] = [random, np.random, torch and torch.default_generator]
    undo = contextlib.ExitStack()
    for one in shared + [value for owner in owners for value in _attributes(owner).values()]:
        if one is random or type(one) is random.Random:
            undo.callback(one.setstate, one.getstate())
        elif one is np.random or is_instance(one, "numpy.random.RandomState", "torch.Generator"):
            undo.callback(one.set_state, one.get_state())
        elif isinstance(one, np.random.Generator):
            undo.callback(setattr, one.bit_generator, "state", one.bit_generator.state)
    return undo


def _attributes(owner: Any) -> dict[str, Any]:
    return getattr(owner, "__dict__", {})


def _sampled_checksum(batch: FlatBatch) -> int:
    return checksum([np.asarray(a).flat[:: 1 + a.size // _SAMPLED_VALUES] for a in batch.leaves])


def to_save(position: Position) -> Position:
    """A position with only one of its `snapshots`: that of the last batch which has been used."""
    saved, here = dict(position), (position.get("passes"), position.get("offset"))
    earlier = [one for one in saved.pop("snapshots", ()) if (one["passes"], one["offset"]) < here]
    return saved | {"loader": earlier[-1]} if earlier else saved


def _encoded(node: Any) -> Any:
    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) is list:
        return [*map(_encoded, node)]
    if type(node) is tuple:
        return {"tuple": [*map(_encoded, node)]}
    if isinstance(node, dict):
        return {"dict": [[_encoded(key), _encoded(value)] for key, value in node.items()]}
    if type(node) is bytes:
        return {"bytes": base64.b64encode(node).decode()}
    kind = "scalar" if isinstance(node, np.generic) else type(node).__name__
    if kind in ("scalar", "ndarray", "Tensor") and (array := np.asarray(node)).dtype.kind in "biuf":
        return {kind: [array.dtype.str, list(array.shape), _encoded(array.tobytes())]}
    raise TypeError(f"JSON cannot hold a {kind}.")


def _decoded(node: Any) -> Any:
    if not isinstance(node, dict):
        return [*map(_decoded, node)] if isinstance(node, list) else node
    [(kind, value)] = node.items()
    if kind == "bytes":
        return base64.b64decode(value)
    parts = _decoded(value)
    if kind in ("tuple", "dict"):
        return tuple(parts) if kind == "tuple" else dict(parts)
    array = np.frombuffer(parts[2], parts[0]).reshape(parts[1]).copy()
    if kind == "Tensor":
        return sys.modules["torch"].from_numpy(array)
    return array[()] if kind == "scalar" else array
