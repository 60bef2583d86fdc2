"""Several processes, each with its own part of the data, taking the same steps."""

import zlib
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from adapters._core.batch import Batch, is_regular
from adapters._core.peers import Peers
from adapters._core.trees import nbytes
from adapters._data.source import Block, Position, capacity, pad
from adapters._runtime.rows import Split


def first_row(batch: Batch, peers: Peers) -> Batch:
    """The first process's first row, so that all build the same model. Alone, the whole batch."""
    if peers.count == 1:
        return batch
    _require_regular(batch, 0)
    row = jax.tree.map(lambda leaf: np.asarray(leaf[:1]), batch)
    _require_alike(peers.gather(_fingerprint(row, 1)))
    return jax.tree.map(lambda rows: rows[0], multihost_utils.process_allgather(row))


def global_blocks(
    blocks: Iterator[Block | None], peers: Peers, split: Split, sample: Batch, position: Position
) -> Iterator[Block]:
    """Join the batches of all processes, step by step, until none has any left.

    Equal batches are joined in place. Where they differ in size, or a process has run out, the
    rows are exchanged instead, so that each counts exactly once and nobody waits for ever.
    """
    ready = (block for block in blocks if block is not None)
    block, used = peers.on_all(lambda: next(ready, None)), 0
    data = jax.tree.map(lambda leaf: np.asarray(leaf)[None], sample)

    def following() -> Block | None:
        return next(ready, None) if block is not None and used == block.steps else block

    while True:
        new = peers.on_all(following)  # If one loader fails, all processes stop here.
        if block is not None and new is not block:
            position, block, used = block.position_after(used), new, 0
        if block is not None:
            data, position = block.data, block.position_after(used)
        _require_regular(data, 1)
        steps, rows = (block.steps - used, block.rows) if block else (0, 0)
        in_place = bool(rows) and _holds_own_rows(split, rows)
        own = [steps, rows, _fingerprint(data, 2), in_place]
        all_steps, all_rows, shapes, all_in_place = np.array(peers.gather(own)).T
        if not all_steps.any():
            return
        _require_alike(shapes)
        start = int(all_rows[: jax.process_index()].sum())
        unchecked = block.unchecked if block and not used else None
        own_rows = slice(start, start + rows)
        if all_in_place.all() and len(set(all_rows)) == 1:
            length = capacity(nbytes(data) // len(jax.tree.leaves(data)[0]))
            count = min(int(all_steps.min()), length)
            joined = _join(data, slice(used, used + count), length, split)
            yield Block(joined, None, count, position, unchecked, own_rows)
        else:
            count = 1
            joined = _exchange(data, used if block else 0, all_rows)
            # A process that has run out stays where it is, though the step counts.
            stays = position | {"offset": position["offset"] - (block is None)}
            yield Block(joined, None, 1, stays, unchecked, own_rows)
        used += count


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
    own = all_rows[jax.process_index()]

    def one(leaf: np.ndarray) -> np.ndarray:
        # Padded for the journey only.
        parts = multihost_utils.process_allgather(pad(leaf[step, :own], all_rows.max()))
        return np.concatenate([part[:n] for part, n in zip(parts, all_rows, strict=True)])[None]

    return jax.tree.map(one, data)
