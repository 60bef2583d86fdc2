"""Where the rows of a batch lie, on their way into a program and out of it."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from adapters._core.batch import Batch, count_rows, is_regular
from adapters._core.devices import Processes, moved
from adapters._core.paths import by_path
from adapters._core.trees import Array, Preds, PyTree, Shapes, nbytes
from adapters._data.padding import Padded
from adapters._data.source import Block, Position, capacity, pad


class Rows:
    """How the rows of a batch lie. This base class has them all on the default device.

    Between programs, JAX splits arrays only evenly. So rows that `parts` does not divide are padded
    in transit, and the program cuts the padding off before anything reads them.
    """

    parts = 1

    def sent(self, batch: Batch, axis: int = 0) -> Batch:
        """Put a batch on the devices. If it is on the host, all processes must hold it alike."""
        return jax.device_put(moved(batch))

    def travelling(self, shapes: Batch) -> Batch:
        """The shapes and shardings of such a batch once it is `sent`."""
        return shapes

    def arrived(self, batch: Batch, like: Batch) -> Batch:
        """Inside a program, a batch that was `sent`, with the shapes that it had before."""
        return batch

    def leaving(self, preds: Preds, rows: int) -> Preds:
        """Inside a program, outputs that can stay split until they have `returned`."""
        return jax.tree.map(lambda leaf: self._padded(leaf, rows, 0, jnp.pad), preds)

    def returned(self, preds: Preds, like: Shapes, axis: int = 0) -> Preds:
        """Arrays without padding: as long on this axis as those of `like` are on their first."""

        def one(leaf: Array, own: Shapes) -> Array:
            is_padded = leaf.shape[axis:] != own.shape
            return leaf[(*[slice(None)] * axis, slice(own.shape[0]))] if is_padded else leaf

        return preds if self.parts == 1 else jax.tree.map(one, preds, like)

    def of_outputs(self, shapes: Shapes, rows: int, axis: int = 0) -> PyTree:
        """The outputs' shardings, after `axis` leading axes. Each process gets all rows."""
        return None

    def _padded(self, leaf: Array, rows: int, axis: int, extend: Callable[..., Array]) -> Array:
        if not (missing := -rows % self.parts) or not _has(leaf, rows, axis):
            return leaf
        return extend(leaf, [(0, missing * (own == axis)) for own in range(leaf.ndim)])


class Split(Rows):
    """Rows split over some axes of a mesh. Arrays that do not have the rows are copied to each."""

    def __init__(self, mesh: Mesh, axes: tuple[str, ...]) -> None:
        self._mesh, self.axes = mesh, axes
        self.parts = math.prod(mesh.shape[axis] for axis in axes)
        self._copied = NamedSharding(mesh, PartitionSpec())

    def sharding(self, axis: int = 0) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, self.axes or None))

    def sent(self, batch: Batch, axis: int = 0) -> Batch:
        rows = count_rows(batch, axis)
        padded = jax.tree.map(lambda leaf: self._padded(leaf, rows, axis, np.pad), batch)
        return jax.tree.map(put, padded, self._shardings(batch, rows, axis))

    def travelling(self, shapes: Batch) -> Batch:
        rows = count_rows(shapes)

        def one(leaf: Shapes, sharding: Sharding) -> Shapes:
            padded = (rows + -rows % self.parts, *leaf.shape[1:])
            return leaf.update(shape=padded if _has(leaf, rows) else leaf.shape, sharding=sharding)

        return jax.tree.map(one, shapes, self._shardings(shapes, rows))

    def arrived(self, batch: Batch, like: Batch) -> Batch:
        shardings = self._shardings(like, count_rows(like))
        return jax.lax.with_sharding_constraint(self.returned(batch, like), shardings)

    def of_outputs(self, shapes: Shapes, rows: int, axis: int = 0) -> PyTree:
        if not self._copied.is_fully_addressable:
            return self._copied
        split = self.sharding(axis)
        return jax.tree.map(lambda leaf: split if _has(leaf, rows) else self._copied, shapes)

    def _shardings(self, tree: Shapes, rows: int, axis: int = 0) -> PyTree:
        split = self.sharding(axis)
        return jax.tree.map(lambda leaf: split if _has(leaf, rows, axis) else self._copied, tree)


def send(block: Block, rows: Rows) -> Block:
    """Start moving a block to the devices."""
    if block.picks is None:
        return block._replace(sent=(rows.sent(block.data, 1), None))
    return block._replace(sent=(block.data, rows.sent(Batch(block.picks)).x))


def put(array: Array, sharding: Sharding | None) -> jax.Array:
    """Place an array of which every process holds the same copy."""
    if sharding is None:
        return jnp.asarray(array)
    if getattr(array, "sharding", None) == sharding:
        return array  # type: ignore[return-value]
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(put(jax.random.key_data(array), sharding))
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def _has(leaf: Shapes, rows: int, axis: int = 0) -> bool:
    return leaf.shape[axis : axis + 1] == (rows,)


def first_row(batch: Batch, processes: Processes) -> Batch:
    """The first process's first row, so that all build the same model. Alone, the whole batch."""
    if processes.count == 1:
        return batch
    _require_regular(batch, 0)
    row = jax.tree.map(lambda leaf: np.asarray(leaf[:1]), batch)
    _require_alike(processes.gather(_fingerprint(row, 1)))
    return jax.tree.map(lambda rows: rows[0], multihost_utils.process_allgather(row))


def global_blocks(
    blocks: Iterator[Block | None],
    processes: Processes,
    split: Split,
    sample: Batch,
    position: Position,
    fills: dict[str, float],
) -> Iterator[Block]:
    """Join the batches of all processes, step by step, until none has any left.

    Equal batches are joined in place. Where they differ in size, or a process has run out, the
    rows are exchanged instead, so that each counts exactly once and nobody waits for ever.
    The arrays at the paths of `fills` are padded with those, to the longest in any process.
    """
    ready = (block for block in blocks if block is not None)
    block, used = processes.on_all(lambda: next(ready, None)), 0
    data = jax.tree.map(lambda leaf: np.asarray(leaf)[None], sample)

    def following() -> Block | None:
        return next(ready, None) if block is not None and used == block.steps else block

    while True:
        new = processes.on_all(following)  # If one loader fails, all processes stop here.
        if block is not None and new is not block:
            position, block, used = block.position_after(used), new, 0
        if block is not None:
            data, position = block.data, block.position_after(used)
        _require_regular(data, 1)
        if padded := _padded_alike(data, block, fills, processes):
            data = jax.tree.map(lambda array: array[None], padded.batch)
        steps, rows = (block.steps - used, block.rows) if block else (0, 0)
        in_place = bool(rows) and _holds_own_rows(split, rows)
        own = [steps, rows, _fingerprint(data, 2), in_place]
        all_steps, all_rows, shapes, all_in_place = np.array(processes.gather(own)).T
        if not all_steps.any():
            return
        _require_alike(shapes)
        start = int(all_rows[: jax.process_index()].sum())
        unchecked = block.unchecked if block and not used else None
        own_rows = slice(start, start + rows)
        origin = block and block.origin and block.origin.part(slice(used * rows, None))
        if all_in_place.all() and len(set(all_rows)) == 1:
            length = capacity(nbytes(data) // len(jax.tree.leaves(data)[0]))
            count = min(int(all_steps.min()), length)
            joined = _join(data, slice(used, used + count), length, split)
            yield Block(joined, None, count, position, unchecked, own_rows, origin, padded=padded)
        else:
            count = 1
            joined = _exchange(data, used if block else 0, all_rows)
            # A process that has run out stays where it is, though the step counts.
            stays = position | {"offset": position["offset"] - (block is None)}
            yield Block(joined, None, 1, stays, unchecked, own_rows, origin, padded=padded)
        used += count


def _padded_alike(
    data: Batch, block: Block | None, fills: dict[str, float], processes: Processes
) -> Padded | None:
    """The one batch in `data`, padded to the longest in any process that still has a `block`."""
    if not fills:
        return None
    batch = jax.tree.map(lambda array: array[0], data)
    sizes = {p: a.shape[1] * bool(block) for p, a in by_path(batch).items() if p in fills}
    no_lengths = dict.fromkeys(sizes, np.zeros(0, int))
    own = block.padded if block and block.padded else Padded(batch, no_lengths, fills)
    return own.resized(jax.tree.map(lambda *each: max(each), *processes.gather(sizes)))


def _fingerprint(data: Batch, leading: int) -> int:
    leaves, structure = jax.tree.flatten(data)
    text = str((structure, [(leaf.shape[leading:], leaf.dtype) for leaf in leaves]))
    return zlib.crc32(text.encode())


def _require_regular(data: Batch, axis: int) -> None:
    if not is_regular(data, axis):
        raise ValueError(
            "Several processes join their batches row by row, but the arrays of this batch differ "
            "in length. Give each a first axis of rows, such as one padded graph for each row, "
            "and bind what all rows share to the module with functools.partial."
        )


def _require_alike(fingerprints: Iterable[int]) -> None:
    if len(set(fingerprints)) > 1:
        raise ValueError(
            "The processes' batches differ in more than their number of rows. At each step, all "
            "need the same structure, dtypes and row shape: pad sequences to a common length."
        )


def _holds_own_rows(split: Split, rows: int) -> bool:
    """Whether this process's devices take exactly its share of an evenly split batch."""
    total, start = rows * jax.process_count(), rows * jax.process_index()
    if total % split.parts:
        return False
    parts = split.sharding().addressable_devices_indices_map((total,)).values()
    held = {row for part in parts if part for row in range(*part[0].indices(total))}
    return held == set(range(start, start + rows))


def _join(data: Batch, steps: slice, length: int, split: Split) -> Batch:
    def one(leaf: np.ndarray) -> jax.Array:
        shape = length, leaf.shape[1] * jax.process_count(), *leaf.shape[2:]
        own = pad(leaf[steps], length)
        return jax.make_array_from_process_local_data(split.sharding(1), own, shape)

    return jax.tree.map(one, data)


def _exchange(data: Batch, step: int, all_rows: np.ndarray) -> Batch:
    """One batch of all processes' rows. Those are padded only in transit."""
    own = all_rows[jax.process_index()]

    def one(leaf: np.ndarray) -> np.ndarray:
        parts = multihost_utils.process_allgather(pad(leaf[step, :own], all_rows.max()))
        return np.concatenate([part[:n] for part, n in zip(parts, all_rows, strict=True)])[None]

    return jax.tree.map(one, data)
