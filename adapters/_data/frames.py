"""Data frames and Arrow tables: a matrix, or a dict of columns."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from adapters._core.errors import listing
from adapters._core.paths import join
from adapters._data.columns import as_array, holds_values
from adapters._data.layout import Layout
from adapters._data.narrowing import require_digits

if TYPE_CHECKING:
    import narwhals


def is_frame(value: Any) -> bool:
    """Whether this is a pandas, polars or similar data frame."""
    if type(value).__name__ == "LazyFrame":
        raise TypeError("Got a lazy data frame, which has no rows yet. Pass frame.collect().")
    return hasattr(type(value), "columns") and not isinstance(value, Mapping | tuple)


def as_table(frame: Any) -> "narwhals.DataFrame[Any]":
    import narwhals

    if type(frame).__name__ == "RecordBatch":
        return narwhals.from_arrow(frame, backend="pyarrow")
    return narwhals.from_native(frame, eager_only=True)


def index_columns(data: Any) -> set[str]:
    """The keys of a dict or the columns of a frame under which Arrow has stored a pandas index."""
    names: Iterable[Any] = data
    stored: list[Any] = []
    if not isinstance(data, Mapping):
        table = as_table(data)
        names = table.columns
        if table.implementation.is_pyarrow():
            stored = (table.to_native().schema.pandas_metadata or {}).get("index_columns", [])
    return {name for name in names if str(name).startswith("__index_level_") or name in stored}


def require_one_order(parts: Mapping[str, Any]) -> None:
    """Raise if pandas objects among these arguments have one index in two orders."""
    distinct: dict[str, Any] = {}  # The columns of one frame count as one.
    for name, part in parts.items():
        tree = dict(part) if isinstance(part, Mapping) else part
        for keys, leaf in jax.tree.leaves_with_path(tree, holds_values):
            own = leaf.to_native() if hasattr(type(leaf), "to_native") else leaf
            if hasattr(type(own), "iloc") and not any(map(own.index.equals, distinct.values())):
                distinct[name + jax.tree_util.keystr(keys)] = own.index
    for (first, a), (second, b) in itertools.combinations(distinct.items(), 2):
        if _is_reordering(a, b):
            align = f"pass {second}.loc[{first}.index]"
            align = align if a.is_unique else "give each row an index of its own, then " + align
            raise ValueError(
                f"{first} and {second} have the same pandas index in different orders, as after "
                f"sorting or shuffling one of them. To pair their rows by index, {align}. To pair "
                f"them by position, pass {second}.to_numpy()."
            )


def _is_reordering(a: Any, b: Any) -> bool:
    """Whether two indexes have the same entries, each as often, in another order."""
    if len(a) != len(b) or a.nlevels != b.nlevels or not a[:1].isin(b).all():
        return False
    entries = a.unique()
    ours, theirs = entries.get_indexer(a), entries.get_indexer(b)
    return (ours != theirs).any() and np.array_equal(np.sort(ours), np.sort(theirs))


def unnested(frame: Any) -> Any:
    """A frame with lists in its cells as a dict of columns. Any other frame stays as it is."""
    table = as_table(frame)
    first = table.row(0) if len(table) else ()
    if not any(isinstance(cell, list | np.ndarray) for cell in first):
        return frame
    return {str(column.name): column for column in table.iter_columns()}


def read_series(path: str, series: Any, layout: Layout) -> Any:
    if series.name not in (None, ""):
        layout.origin.columns[path] = [str(series.name)]
    return as_array(path, series.to_numpy(), layout.origin)


def read_frame(path: str, frame: Any, layout: Layout) -> Any:
    """A dict of the columns if the model names them, or else a matrix in the order first seen."""
    table = as_table(frame)
    unwanted = index_columns(table).difference(
        layout.columns.get(path, ()), layout.inputs, layout.outputs
    )
    labels = {str(label): label for label in table.columns if label not in unwanted}

    def column(name: str) -> Any:
        origin = layout.origin._replace(columns={path: [name]})
        return as_array(path, table.get_column(labels[name]).to_numpy(), origin)

    if path == "x":
        named = [name for name in layout.inputs if name in labels]
        wanted = [name for name in layout.required_inputs if name != layout.label_input]
        by_name = len(wanted) > 1 or len(named) > 1
    else:
        by_name = "/" not in path and any(name in labels for name in layout.outputs)
        wanted = []
    if not by_name:
        wanted = layout.columns.get(path, list(labels))
    if missing := [name for name in wanted if name not in labels]:
        raise ValueError(
            f"{path} lacks the column {listing(missing)}. The model reads {listing(wanted)}, "
            f"and this frame has {listing(labels)}."
        )
    if by_name:
        layout.origin.columns.update({join(path, name): [name] for name in labels})
        return {name: column(name) for name in labels}
    if not wanted:
        raise ValueError(f"{path} is empty: the frame has no columns.")
    columns = {name: column(name) for name in wanted}
    matrix = np.stack(list(columns.values()), axis=1)
    for name, values in columns.items() if matrix.dtype == float else ():
        # Beyond 2**53, the matrix itself has lost what a later check would look for.
        if values.dtype.kind in "iu" and values.max(initial=0) > 2**53:
            require_digits(path, values, layout.origin._replace(columns={path: [name]}))
    layout.columns[path] = layout.origin.columns[path] = list(wanted)
    return matrix
