"""Other libraries' loaders: setting their epoch, and refusing those that yield single rows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, is_regular
from adapters._core.errors import warn
from adapters._core.registry import loaded_type
from adapters._core.trees import is_array
from adapters._data.layout import Layout

_PARTS = ("sampler", "batch_sampler", "dataset")

# The epoch that we last set on each loader, by `id`. Any other number in it is the user's.
_told: dict[int, int] = {}


class Epochs:
    """Numbers a loader's passes from `first`, or from where the user has set it."""

    def __init__(self, loader: Any, first: int) -> None:
        chosen = (part.epoch for part in _listeners(loader) if _is_set_by_user(part))
        self.first = next(chosen, first)

    def announce(self, loader: Any, passes: int) -> None:
        """Call `set_epoch` on whatever shuffles by it, unless a callback has just done so."""
        number = self.first + passes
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


def require_batches(data: Any, first: Batch, training: Layout | None) -> None:
    """Raise if a stream's `first` item is a single row, and warn if it may be one.

    `training` is the layout of a fit, whose input rank and batch size are further evidence.
    """
    rank, size = (training.input_rank, training.batch_size) if training else (None, None)
    is_flat = all(leaf.ndim == 1 for leaf in jax.tree.leaves(first))
    could_be_batch = is_regular(first) and any(a.ndim > 1 for a in jax.tree.leaves(first))
    is_dataset = _is(data, "torch.utils.data.Dataset") or _is_unbatched_grain(data)
    certain = _is(data, "torch.utils.data.TensorDataset") or _is_a_row(first, rank)
    # A row of tokens looks like a batch of numbers. A batch_size that differs suggests a row.
    doubted = is_flat and (size not in (None, count_rows(first)) or _is_tokenized(data, first))
    if not (is_dataset or certain or doubted):
        return
    fix = "Pass arrays, as in np.stack(rows), or a stream whose items are batches."
    if _is(data, "torch.utils.data.Dataset"):
        fix = "Pass torch.utils.data.DataLoader(data, batch_size=32, shuffle=True)."
    elif hasattr(data, "batch"):
        fix = "Pass data.batch(32)."
    shapes = tuple(jax.tree.map(np.shape, part) for part in first if part is not None)
    if certain or (is_dataset and not could_be_batch and is_regular(first.x)):
        raise ValueError(
            f"The items of this {type(data).__name__} are single rows, of the shapes {shapes}, "
            f"but a stream must give batches. {fix}"
        )
    if is_regular(first.x):
        warn(
            f"Each item of this {type(data).__name__}, of the shapes {shapes}, is taken as a batch "
            f"of {count_rows(first)} rows. If that is right, pass lambda: iter(data) and no "
            f"batch_size. If it is one row: {fix}"
        )


def _is(value: Any, kind: str) -> bool:
    return isinstance(value, loaded_type(kind) or ())


def _is_tokenized(data: Any, first: Batch) -> bool:
    """Tokenizers call one text `input_ids`. A data function is how a user vouches for batches."""
    return isinstance(first.x, Mapping) and "input_ids" in first.x and not callable(data)


def _is_unbatched_grain(data: Any) -> bool:
    def batches(stage: Any) -> bool:
        return "Batch" in type(stage).__name__ or any(map(batches, stage.parents))

    return (_is(data, "grain.MapDataset") or _is(data, "grain.IterDataset")) and not batches(data)


def _is_a_row(batch: Batch, rank: int | None) -> bool:
    """Whether only a single row has such shapes. A graph, with its uneven arrays, is a batch."""
    inputs, y = jax.tree.leaves(batch.x), batch.y
    if all(leaf.ndim == 0 for leaf in inputs):
        return is_array(y)
    if is_array(batch.x) and rank is not None and batch.x.ndim == rank - 1:
        return True
    if not (is_array(y) and y.ndim <= 1 and (len(inputs) == 1 or is_regular(inputs))):
        return False
    if y.ndim == 0:
        return True
    is_one_hot = y.dtype.kind == "f" and np.count_nonzero(y) == 1 == y.sum()
    fits = any(len(y) in leaf.shape[:2] for leaf in inputs)
    return not fits and len(inputs) == 1 and (inputs[0].ndim == 1 or len(y) == 1 or is_one_hot)
