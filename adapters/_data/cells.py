"""Pointing at one cell of the user's data: its column, its value and its row."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing
from adapters._core.paths import by_path
from adapters._core.text import printable, quoted
from adapters._core.trees import Array, PyTree, is_array, is_inexact

Index = tuple[int, ...]


class Origin(NamedTuple):
    """Where some arrays came from.

    Attributes:
        columns: The names of each array's columns, by its path, if it was a frame or a series.
        rows: The number that each row has in the user's data.
        batches: For a stream, whose rows have no numbers, how many batches lie end to end here.
        title: What to call the data, unless it is the `x` and `y` of the call.
    """

    columns: dict[str, list[str]]
    rows: range | np.ndarray = range(sys.maxsize)
    batches: int = 0
    title: str = ""

    def part(self, rows: slice | np.ndarray) -> Self:
        """The origin of some of these rows."""
        if isinstance(rows, slice):
            return self._replace(rows=self.rows[rows])
        is_range = isinstance(self.rows, range)
        return self._replace(rows=rows + self.rows[0] if is_range else np.take(self.rows, rows))

    def subject(self, path: str, index: Index = ()) -> str:
        """The column that a cell is in, or else its array."""
        names = self.columns.get(path, [])
        names = names[index[1] : index[1] + 1] if len(index) > 1 and len(names) > 1 else names
        if len(names) == 1:  # A column that fills an input has its name in its path too.
            path = path.removesuffix(f"/{names[0]}")
        of = f"column {listing(names, 8)} of " if names else ""
        return of + printable(path) + (f" in {self.title}" if self.title else "")

    def row(self, array: Array, index: Index) -> str:
        if self.batches:
            return f"row {index[0] % max(len(array) // self.batches, 1)} of the batch"
        return f"row {self.rows[index[0]]} (from 0)"

    def cell(self, path: str, array: Array, index: Index) -> str:
        """A clause like "column 'age' of x holds nan in row 5 (from 0)"."""
        value: Any = np.asarray(array[index])
        shown = quoted(value.tolist()) if value.ndim else str(value[()])
        return f"{self.subject(path, index)} holds {shown} in {self.row(array, index)}"


def first_of(marked: np.ndarray) -> Index:
    """The index of the first cell that is True."""
    return tuple(map(int, np.unravel_index(marked.argmax(), marked.shape)))


def nonfinite_cells(batch: Batch, origin: Origin) -> Iterator[tuple[str, str]]:
    """The path of each array that holds a NaN or an infinity, and where it first does."""
    for path, leaf in by_path(batch).items():
        if not is_inexact(leaf) or np.isfinite(leaf).all():
            continue
        bad = ~np.isfinite(leaf := np.atleast_1d(leaf))
        counted = _with_weight(bad, _weights_of(path, batch.sample_weight))
        # A label without weight may be anything. An input may still reach other rows.
        bad = counted if counted.any() or path.partition("/")[0] == "y" else bad
        if bad.any():
            index, names = first_of(bad), origin.columns.get(path, [])
            yield path, origin.cell(path, leaf, index) + _other_columns(names, bad, index)


def _other_columns(names: list[str], bad: np.ndarray, shown: Index) -> str:
    places = np.flatnonzero(bad.any(0)) if bad.shape[1:] == (len(names),) else ()
    others = [names[place] for place in places if place != shown[1]]
    return f", and there is more of that in {listing(others, 8)}" if others else ""


def _weights_of(path: str, sample_weight: PyTree) -> Any:
    if isinstance(sample_weight, Mapping):
        return sample_weight.get(path.removeprefix("y/"))
    return sample_weight


def _with_weight(marked: np.ndarray, weights: Any) -> np.ndarray:
    if not is_array(weights) or weights.shape != marked.shape[: weights.ndim]:
        return marked
    return (marked.T & (np.asarray(weights).T != 0)).T
