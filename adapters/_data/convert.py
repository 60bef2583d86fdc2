"""Arrays, lists, tensors and data frames, turned into checked arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.paths import by_path, join
from adapters._data.columns import as_array, holds_values, is_series
from adapters._data.frames import is_frame, read_frame, read_series, require_one_order
from adapters._data.layout import Layout

_MOST_SHOWN = 8


def convert(batch: Batch, layout: Layout, whole: bool = False) -> Batch:
    """Make every leaf an array of numbers. Copies no array.

    All need the same rows, unless this is one `whole` batch that nobody will cut up.
    """
    if all(part is None or _is_plain(part, batch.x) for part in batch) and batch.x is not None:
        return batch
    converted = Batch(*(_part(*named, layout) for named in zip(Batch._fields, batch, strict=True)))
    leaves = by_path(converted)
    if not jax.tree.leaves(converted.x):
        raise ValueError(f"x is empty: it holds no array. Got {batch.x!r}.")
    require_one_order({"x": batch.x, "y": batch.y, "sample_weight": batch.sample_weight})
    if whole:
        return converted
    for path, leaf in leaves.items():
        if leaf.ndim == 0:
            raise ValueError(
                f"{path} is a single value, but data needs a first axis of rows. Write "
                "x[None] for one row, or bind a constant to the module with functools.partial."
            )
    if len({leaf.shape[0] for leaf in leaves.values()}) > 1:
        raise _different_lengths({path: leaf.shape[0] for path, leaf in leaves.items()}, batch.x)
    return converted


def _different_lengths(lengths: Mapping[str, int], x: Any) -> ValueError:
    paths = list(lengths)
    shown = paths if len(paths) <= _MOST_SHOWN else [*paths[: _MOST_SHOWN - 1], paths[-1]]
    sizes = ", ".join(f"{path} has {lengths[path]}" for path in shown)
    more = f" (of {len(paths)} arrays)" * (shown is not paths)
    fix = (
        "If this is one whole batch, such as a graph, pass a list of batches: [(x, y)] or "
        "[(x, y, sample_weight)]. Bind an array that all rows share to the module with "
        "functools.partial."
    )
    if isinstance(x, list | tuple) and not hasattr(x, "_fields") and len(x) > _MOST_SHOWN:
        fix = (
            "If each item is one example, such as a graph, join and pad them into batches, and "
            "pass a list of (x, y, sample_weight)."
        )
    return ValueError(
        f"The data has parts of different lengths: {sizes}{more}. "
        f"Each needs the same number of rows on its first axis. {fix}"
    )


def _is_plain(part: Any, x: Any) -> bool:
    """Whether `part` and `x` are NumPy arrays with the same rows, and `part` holds numbers."""
    plain = type(part) is type(x) is np.ndarray and part.dtype.kind in "fiub"
    return plain and part.ndim > 0 and part.shape[:1] == x.shape[:1]


def _part(name: str, tree: Any, layout: Layout) -> Any:
    def is_leaf(node: Any) -> bool:
        return is_frame(node) or holds_values(node)

    def one(keys: Any, leaf: Any) -> Any:
        path = join(name, jax.tree_util.keystr(keys, simple=True, separator="/"))
        if is_frame(leaf):
            return read_frame(path, leaf, layout)
        if is_series(leaf):
            return read_series(path, leaf, layout)
        return as_array(path, leaf, layout.origin)

    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        tree = dict(tree)
    if isinstance(tree, np.ndarray) and tree.dtype.names:
        tree = {field: tree[field] for field in tree.dtype.names}
    return jax.tree.map_with_path(one, tree, is_leaf=is_leaf)
