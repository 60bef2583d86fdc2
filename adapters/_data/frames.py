"""Data frames and Arrow tables: a matrix, or a dict of columns."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from adapters._core.errors import listing
from adapters._core.paths import join
from adapters._data.columns import as_array
from adapters._data.layout import Layout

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
    labels = {str(label): label for label in table.columns}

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
    matrix = np.stack([column(name) for name in wanted], axis=1)
    layout.columns[path] = layout.origin.columns[path] = list(wanted)
    return matrix
