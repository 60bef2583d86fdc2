"""Data that arrives a batch at a time: stacking it into blocks, and reading it on a thread."""

import contextlib
import copy
import dataclasses
import itertools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from adapters._core import devices
from adapters._core.batch import Batch, as_batch, count_rows, is_regular
from adapters._core.compat import enable_x64
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import is_array, nbytes
from adapters._data import padding, source
from adapters._data.cell_errors import RowOrigin, nonfinite_cells
from adapters._data.convert import (
    convert,
    holds_values,
    is_array_like,
    is_frame,
    is_instance,
    narrow,
    note_lengths,
    take_labels,
)
from adapters._data.padding import MASK_KEY, Lengths, Padded
from adapters._data.source import Block, Blocks, Check, DataSpec, Options, Position, Source
from adapters._data.weights import check_weights, with_class_weight

T = TypeVar("T")

_FILL_SECONDS = 0.05  # A slow stream's block goes out part full, so that the device does not wait.
_POLL_SECONDS = 0.1
_JOIN_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Stream:
    """An iterable of batches, or a function that returns one, as the user passed it."""

    data: Any
    spec: DataSpec


@dataclasses.dataclass(slots=True)
class FlatBatch:
    """A converted item. Those of one `kind` stack. One without rows has no leaves and no kind."""

    leaves: list[Any]
    kind: Any = None  # Its pytree structure, and the shape and dtype of each leaf.
    padded: Padded | None = None

    def batch(self) -> Batch:
        return jax.tree.unflatten(self.kind[0], self.leaves)


END = FlatBatch([])


class StreamSource(Source):
    """Stacks the batches of one of our own iterables. `LoaderSource` reads those of users."""

    prefetched, is_from_user = True, False

    def __init__(self, data: Any, spec: DataSpec, options: Options) -> None:
        self._data, self._options, self.one_shot = data, options, isinstance(data, Iterator)
        self._spec = dataclasses.replace(spec, origin=spec.origin._replace(batches=1))
        self._mesh = devices.of_user()
        self._iterator: Any = None
        self._ahead: list[Any] = []  # The item that has been drawn but not used, if any.
        self._passes, self._offset, self._had_rows = 0, 0, False
        # A kind of item that needs no converting, its kind as a batch, and its leaves' order there.
        self._shortcut: tuple[Any, Any, list[int]] = (), None, []
        self._nonfinite: dict[str, str] = {}
        self.origin = self._spec.origin
        self._first: Padded | None = None  # It has no lengths if the batch came as arrays.
        self._examples_per_batch = 0  # If the items are single examples.
        self._latest: Any = None  # The last item that was drawn, or the examples of the last batch.
        self._counted = 0, 0  # An offset, and the rows of the pass before it.

    def first(self) -> Batch:
        padded = self._padded(self._first_with_rows())
        check_weights(padded.batch.sample_weight, self.origin)
        batch = self._prepare(jax.tree.map(np.array, padded.batch), self.origin)
        self._first = padded._replace(batch=batch)
        return batch

    def lengths(self) -> Lengths:
        return self._first.lengths if self._first else {}

    def examples(self, rows: np.ndarray) -> Padded:
        assert self._first is not None
        return self._first.take(rows)

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Blocks:
        left = sys.maxsize if limit is None else limit
        while left:
            self._open()
            # An iterator's own state can only be read before the batch is drawn.
            position, batch = self.position(), self._peek_flat()
            if batch is END:
                left = left if limit and self._options.repeats else 0
                self._end_pass(missing=left)
            elif not batch.leaves:  # A batch without rows is no step.
                self._use(batch)
            else:
                most = 1 if batch.padded else most_ahead
                length = source.capacity(nbytes(batch.leaves), most=most)
                buffers = [np.zeros((length, *leaf.shape), leaf.dtype) for leaf in batch.leaves]
                stack, self._had_rows = FlatBatch(buffers, batch.kind, batch.padded), True
                try:
                    self._fill(stack, min(length, left))
                except Exception:  # The batches before a failure still count.
                    yield self._block(stack, position)
                    raise
                left -= self._offset - position["offset"]
                yield self._block(stack, position)

    def rewind(self) -> None:
        if self._offset and not self.one_shot:
            self._next_pass()

    def check_with(self, check: Check) -> None:
        check(self.sample, self._spec.origin)

    def nonfinite_cells(self) -> dict[str, str]:
        return self._nonfinite

    def position(self) -> Position:
        return {"offset": self._offset, "passes": self._passes}

    def latest_batch(self) -> Any:
        """The batch that was drawn last, as the user's data gave it."""
        return padding.with_text(self._latest) if self._examples_per_batch else self._latest

    def _open(self) -> None:
        """Begin a pass, unless one is under way."""
        if self._iterator is None:
            self._iterator = iter(self._data)

    def _peek(self) -> Any:
        """The next item or `END`, made under the user's mesh on whichever thread."""
        if not self._ahead and self._mesh is None:
            self._ahead.append(self._whole_batch(next(self._iterator, END)))
        elif not self._ahead:
            with jax.set_mesh(self._mesh):
                self._ahead.append(self._whole_batch(next(self._iterator, END)))
        return self._ahead[0]

    def _whole_batch(self, item: Any) -> Any:
        """The item; or if that is one example, a batch of it and those after it."""
        self._latest = item
        if item is END or not self._examples_per_batch:
            return item
        rest = itertools.islice(self._iterator, self._examples_per_batch - 1)
        self._latest = [copy.deepcopy(one) for one in itertools.chain([item], rest)]
        return self._collated(self._latest)

    def _collated(self, examples: list[Any]) -> Batch:
        batch = padding.collated(examples, self._spec.keys.names())
        return as_batch(batch) if isinstance(batch, tuple) else Batch(batch)

    def _peek_flat(self) -> FlatBatch:
        if type(item := self._peek()) is not FlatBatch:
            item = self._ahead[0] = self._flatten(item)
        return item

    def _use(self, batch: FlatBatch) -> None:
        """Move past the item that is ahead."""
        self._ahead, self._offset = [], self._offset + 1

    def _first_with_rows(self) -> Batch:
        self._open()
        while (item := self._peek()) is not END:
            if count_rows(batch := self._convert(item)):
                return batch
            self._use(FlatBatch([]))
        raise ValueError(_EMPTY)

    def _end_pass(self, missing: int) -> None:
        if not self._had_rows:
            raise ValueError(_EMPTY)
        if self.one_shot and missing:
            raise ValueError(
                f"The iterator ran out after {self._offset} batches, {missing} short of the "
                "steps asked for (by steps_per_epoch, max_steps or validation_steps). Ask for "
                "fewer, or pass a function that returns a new iterator."
            )
        self.steps, self._ahead = self._offset, []
        self.rewind()

    def _next_pass(self) -> None:
        self._iterator, self._ahead = None, []
        self._passes, self._offset, self._had_rows = self._passes + 1, 0, False

    def _convert(self, item: Any) -> Batch:
        is_pair = isinstance(item, list) and len(item) in (2, 3) and _rank(item[0]) > 1
        if isinstance(item, list) and not is_pair and are_examples(item, self._spec):
            item = self._collated(item)
        batch = take_labels(as_batch(item), self._spec)
        if not self._spec.predicting:
            return convert(batch, self._spec, whole=True)
        inputs = convert(Batch(batch.x), self._spec, whole=True)
        # Only the labels tell how many rows a graph has, so empty weights keep their count.
        rows = count_rows(batch._replace(x=inputs.x))
        counter = None if rows == count_rows(inputs) else np.zeros((rows, 0), np.float32)
        return inputs._replace(sample_weight=counter)

    def _padded(self, batch: Batch) -> Padded:
        """Arrays count as sequences too, if they differ from the first batch's in length alone."""
        has_weights, fills = self._options.class_weight is not None, self._spec.fills
        if not fills.apply_to(batch.x):
            return Padded(batch, {}, {})
        came_padded = not padding.is_ragged(batch)
        if self._first and not (came_padded and (has_weights or batch.sample_weight is not None)):
            old, new = by_path(self._first.batch), by_path(batch)
            kept = (
                p for p, a in new.items() if p in old and is_array(a) and a.ndim == old[p].ndim > 1
            )
            known = self._first.lengths
            other = [p for p in kept if p in known or new[p].shape[1] != old[p].shape[1]]
            if is_regular(batch) and all(new[p].shape[2:] == old[p].shape[2:] for p in other):
                ragged = {p: padding.from_array(new[p], fills.of(p, new[p].dtype)) for p in other}
                note_lengths(batch := replace_by_path(batch, ragged), self._spec)
        return padding.pad(batch, self.origin, has_weights)._replace(came_padded=came_padded)

    def _flatten(self, item: Any) -> FlatBatch:
        given, structure = jax.tree.flatten(item)
        seen = structure, [(leaf.shape, leaf.dtype) for leaf in given if type(leaf) is np.ndarray]
        known, kind, order = self._shortcut
        if seen == known:
            return FlatBatch([given[place] for place in order], kind)
        if not count_rows(batch := self._convert(item)):
            return FlatBatch([])
        leaves, structure = jax.tree.flatten((padded := self._padded(batch)).batch)
        kind = (structure, [(leaf.shape, leaf.dtype) for leaf in leaves])
        if padded.lengths:
            return FlatBatch(leaves, kind, padded)
        places = {id(leaf): place for place, leaf in enumerate(given) if type(leaf) is np.ndarray}
        if len(places) == len(given) and all(id(leaf) in places for leaf in leaves):
            self._shortcut = seen, kind, [places[id(leaf)] for leaf in leaves]
        return FlatBatch(leaves, kind)

    def _fill(self, stack: FlatBatch, most: int) -> None:
        """Copy in the next batches of this kind, each at once: a loader may reuse its arrays."""
        deadline = time.monotonic() + _FILL_SECONDS
        for step in range(most):
            if (batch := self._peek_flat()).kind != stack.kind or batch.padded is not stack.padded:
                return
            for buffer, leaf in zip(stack.leaves, batch.leaves, strict=True):
                buffer[step] = leaf
            self._use(batch)
            if time.monotonic() > deadline:
                return

    def _block(self, stack: FlatBatch, position: Position) -> Block:
        """Check and cast the batches since `position` together, which costs a step very little."""
        steps, length = self._offset - position["offset"], len(stack.leaves[0])
        for buffer in stack.leaves if self._options.class_weight else ():
            buffer[steps:] = buffer[0]  # Zeros would not pass for one-hot labels.
        stacked, origin = stack.batch(), self._spec.origin._replace(batches=length)
        rows = self._prepare(jax.tree.map(merge_rows, stacked), origin)
        if origin.title and not self._nonfinite:  # A validation's batches are gone when it ends.
            self._nonfinite = dict(nonfinite_cells(rows, origin))
        unchecked = jax.tree.map(lambda a: a[: steps * len(a) // length], rows._replace(x=None))
        # The weights come last, and class weights may have made or widened them.
        leaves, structure = jax.tree.flatten(rows)
        leaves = [
            new if np.ndim(old) == 1 else new.reshape(length, len(new) // length, *new.shape[1:])
            for new, old in itertools.zip_longest(leaves, stack.leaves)
        ]
        data = jax.tree.unflatten(structure, leaves)
        origin = origin._replace(batches=steps, rows=self._numbers(position, steps, data))
        padded = stack.padded and stack.padded._replace(batch=rows)
        return Block(data, None, steps, position, unchecked, origin=origin, padded=padded)

    def _numbers(self, position: Position, steps: int, data: Batch) -> range:
        """The places of a block's rows in the pass, unless a resume has skipped some uncounted."""
        offset, first = self._counted if position["offset"] else (0, 0)
        if offset != position["offset"]:
            return range(0)
        self._counted = self._offset, first + steps * count_rows(data, 1)
        return range(first, self._counted[1])

    def _prepare(self, batch: Batch, origin: RowOrigin) -> Batch:
        check_weights(batch.sample_weight, origin, are_typical=False)
        return narrow(with_class_weight(batch, self._options.class_weight), origin)


_EMPTY = (
    "The data is empty: it gave no batch with rows. If it is a generator that was used up, pass "
    "a function that returns a new one each time."
)


def merge_rows(stacked: np.ndarray) -> np.ndarray:
    """The rows of all batches on one axis. A scalar counts as a batch of one row."""
    return stacked.reshape(math.prod(stacked.shape[:2]), *stacked.shape[2:])


def are_examples(items: Sequence[Any], spec: DataSpec, has_labels: bool = False) -> bool:
    """Whether these are single examples, for a model that pads. Else they are batches or inputs."""
    first = items[0] if items else None
    x, y, _ = as_batch(first) if type(first) is tuple and 0 < len(first) <= 3 else Batch(first)
    is_data = is_array_like(x) or isinstance(x, Mapping | tuple) or holds_values(x)
    if not (spec.fills.apply_to(x) and is_data) or is_frame(x):
        return False
    if any(isinstance(item, Mapping) != isinstance(first, Mapping) for item in items[:3]):
        return False
    if isinstance(x, Mapping) and MASK_KEY in x:
        return _rank(x[MASK_KEY]) == 1
    are_inputs = 1 < len(spec.required_inputs) <= len(items) <= len(spec.inputs)
    rank = max(map(_rank, _parts_of(x)), default=0)
    if not rank or (are_inputs and x is first and not isinstance(x, Mapping)):
        return False
    if rank == 1 or has_labels or any(_rank(part) == 0 for part in _parts_of(y)):
        return True
    if spec.input_ranks:
        return rank < max(spec.input_ranks)
    # Batches differ in their rows only at the end, and `batch_size` would say nothing of them.
    inputs = (item[0] if type(item) is tuple else item for item in items)
    lengths = {max(len(part) for part in _parts_of(one) if _rank(part)) for one in inputs}
    has_number = any(_rank(part) == 0 for part in _parts_of(x))
    return has_number or len(lengths) > 2 or spec.batch_size not in (None, *lengths)


def _parts_of(item: Any) -> list[Any]:
    """The arrays, lists and numbers in an example or a batch."""
    if isinstance(item, Mapping | tuple):
        parts = item.values() if isinstance(item, Mapping) else item
        return [leaf for part in parts for leaf in _parts_of(part)]
    return [] if item is None or isinstance(item, str) else [item]


def _rank(part: Any) -> int:
    is_listed = isinstance(part, list | tuple) or getattr(part, "dtype", None) == np.dtype(object)
    return 1 + _rank(next(iter(part), 0)) if is_listed else getattr(part, "ndim", 0)


def require_batches(data: Any, first: Batch, spec: DataSpec, is_batched: bool, fix: str) -> None:
    """Raise if a stream's `first` item is a single row, or could as well be one as a batch.

    Unless its loader says that it `is_batched`, that is judged by shapes. If the user's `data` is
    a function, it states that the items are batches, which only evidence overrules.
    """
    ranks = [leaf.ndim for leaf in jax.tree.leaves(first.x)]
    is_flat = max(leaf.ndim for leaf in jax.tree.leaves(first[:2])) == 1
    is_whole = type(data) is list and len(data) == 1
    are_vectors = {*ranks} == {1} and is_regular(first.x)
    doubt = "are single rows"
    if is_instance(data, "torch.utils.data.TensorDataset") or _is_a_row(first):
        otherwise = ""
    elif is_batched:
        return
    elif [rank + 1 for rank in ranks] == spec.input_ranks:
        otherwise = " The model was built on inputs with one more axis."
    elif are_vectors and not is_whole and spec.reads_features(narrow(Batch(first.x, first.y))):
        otherwise = " The module's weights take that axis for features. One feature is x[:, None]."
    elif ranks == spec.input_ranks:
        return
    elif sign := _sign_of_tokens(first):
        otherwise = f" {sign}. If they are batches all the same, call model.init(x) on one first."
    elif is_flat and is_regular(first.x) and spec.batch_size not in (None, count_rows(first)):
        otherwise = f" If they are batches, leave out batch_size={spec.batch_size}."
        otherwise += "" if callable(data) else " And pass lambda: iter(data)."
    elif callable(data) or is_whole:
        return
    elif _is_dataset_of_rows(data, first.x) or (is_flat and _could_be_tokens(first.x)):
        otherwise = " If they are batches, pass a function that gives them: lambda: iter(data)."
        doubt = "could be single rows"
    else:
        return
    shapes = tuple(jax.tree.map(np.shape, part) for part in first[:2] if part is not None)
    raise ValueError(
        f"The items of {spec.origin.title or 'x'}, a {type(data).__name__}, have the shapes "
        f"{shapes} and {doubt}, but a stream must give batches. {fix}{otherwise}"
    )


def _is_a_row(batch: Batch) -> bool:
    """Whether only a single row has such shapes. A graph, with its uneven arrays, is a batch."""
    inputs, y = jax.tree.leaves(batch.x), batch.y
    if not is_array(y):
        return False
    if all(leaf.ndim == 0 for leaf in inputs) or (y.ndim == 0 and is_regular(inputs)):
        return True
    if y.ndim != 1 or len(inputs) > 1 or len(y) in inputs[0].shape[:2]:
        return False
    is_one_hot = y.dtype.kind == "f" and np.count_nonzero(y) == 1 == y.sum()
    return inputs[0].ndim == 1 or len(y) == 1 or is_one_hot


def _is_dataset_of_rows(data: Any, x: Any) -> bool:
    """Whether this is a kind of data that gives rows as a rule, or dicts of single numbers."""
    if isinstance(x, Mapping) and not any(leaf.ndim for leaf in jax.tree.leaves(x)):
        return True
    kinds = "torch.utils.data.Dataset", "grain.MapDataset", "grain.IterDataset"
    return is_instance(data, *kinds) and is_regular(x)


def _sign_of_tokens(first: Batch) -> str:
    """What shows that an item is one text, if anything does."""
    if isinstance(first.x, Mapping) and np.ndim(first.x.get("input_ids", 0)) == 1:
        return "A 1-D input_ids is one text"
    y = np.asarray(first.y if is_array(first.y) else ())
    if y.ndim == 1 and y.dtype.kind in "iu" and len(y) > 4 and (y[:-1] != y[0]).any():
        inputs = (x for x in jax.tree.leaves(first.x) if x.shape == y.shape)
        if any(np.array_equal(np.asarray(x)[1:], y[:-1]) for x in inputs):
            return "Labels that are the inputs shifted by one belong to one text"
    return ""


def _could_be_tokens(x: Any) -> bool:
    """Whether flat inputs are integers, but for masks, and not a graph's nodes and edges."""
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(x) if leaf.ndim]
    ids = [a for a in arrays if a.dtype.kind in "iu" and len(a) > 1]
    if not ids or any(a.dtype.kind not in "iu" and not np.isin(a, (0, 1)).all() for a in arrays):
        return False
    if not (is_regular(arrays) or isinstance(x, Mapping) or type(x) in (tuple, list)):
        return False
    # Senders and receivers have one length, and are places in an array of another.
    return not any(
        len(a) == len(b) != len(nodes) > np.max([a, b], initial=0)
        for a, b in itertools.combinations(ids, 2)
        for nodes in arrays
    )


def with_jax_settings(f: Callable[..., T]) -> Callable[..., T]:
    """`f` for another thread, under the settings that JAX's context managers give this one."""
    names = ["default_device", "default_matmul_precision", "default_prng_impl"]
    names += ["threefry_partitionable", "numpy_dtype_promotion", "numpy_rank_promotion"]
    contexts = {name: getattr(jax, name) for name in names} | {"enable_x64": enable_x64}
    values = {name: getattr(jax.config, f"jax_{name}") for name in contexts}

    def call(*args: Any) -> T:
        with contextlib.ExitStack() as stack:
            for name, context in contexts.items():
                stack.enter_context(context(values[name]))
            return f(*args)

    return call


def prefetch(items: Iterator[T], hurried: Callable[[], bool]) -> Generator[T | None, None, None]:
    """Yield the items, and None at once if none is ready, then every so often for Ctrl-C.

    An exception arrives in its turn, with its traceback. Closing the generator ends the thread,
    and waits for the item in the making unless `hurried()`.
    """
    ready: queue.Queue[Any] = queue.Queue(2)
    closed = threading.Event()

    @with_jax_settings
    def produce() -> None:
        try:
            for item in itertools.chain(items, [END]):
                ready.put(item)
                if closed.is_set():
                    return
        except BaseException as error:
            ready.put(error)

    # A daemon, since a generator that is stuck in a read cannot be made to return.
    thread = threading.Thread(target=produce, name="adapters-prefetch", daemon=True)
    thread.start()
    patience, item = _JOIN_SECONDS, None
    try:
        while True:
            try:
                item = ready.get(timeout=_POLL_SECONDS if item is None else 0)
            except queue.Empty:
                item = None
            if item is END:
                return
            if isinstance(item, BaseException):
                raise item
            yield item
    except KeyboardInterrupt:
        patience = _POLL_SECONDS
        raise
    finally:
        closed.set()
        while not ready.empty():
            ready.get_nowait()  # Make room for the thread's last item.
        thread.join(_POLL_SECONDS if hurried() else patience)
