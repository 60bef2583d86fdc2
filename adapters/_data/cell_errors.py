"""Pointing at one cell of the user's data: its column, its value and its row."""

import numbers
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing, printable, quoted
from adapters._core.paths import by_path
from adapters._core.trees import Array, PyTree, is_array, is_inexact

Index = tuple[int, ...]


class RowOrigin(NamedTuple):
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


def nonfinite_cells(batch: Batch, origin: RowOrigin) -> Iterator[tuple[str, str]]:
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


_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d[\d.]{0,30},\d+\s*")
_GENERAL = "Encode it, fill its missing values, or leave it out."
_FOR_LABELS = (
    "Drop the rows that have no label, and number the classes: "
    "classes, y = np.unique(y, return_inverse=True)."
)


def not_numbers(path: str, array: np.ndarray, origin: RowOrigin) -> TypeError:
    """The error, with the cell most likely to blame: one is enough to make a column text."""
    found, advice = "", _GENERAL
    if array.size:
        place, advice = _culprit(array.ravel())
        index = tuple(map(int, np.unravel_index(place, array.shape)))
        cell = array[index]
        found = f", such as {quoted(str(cell) if isinstance(cell, str) else cell)}"
        found += f" in {origin.row(array, index)}" if index else ""
    if advice == _GENERAL and path.partition("/")[0] == "y":
        advice = _FOR_LABELS
    return TypeError(
        f"{origin.subject(path)} holds text or objects (dtype {array.dtype}){found}, but a model "
        f"needs numbers. {advice}"
    )


def _culprit(cells: np.ndarray) -> tuple[int, str]:
    """The place of the first cell that cannot be read as a number, and what to do about it."""
    if cells.dtype.kind not in "OUT":
        return 0, _GENERAL
    place = next((i for i, cell in enumerate(cells) if not _reads_as_number(cell)), None)
    if place is None:
        return 0, "Every cell reads as one: convert them, as with .astype(float) or .cast(float)."
    if not isinstance(cells[place], str):  # A gap is to blame only where there is no text.
        words = (i for i, c in enumerate(cells) if isinstance(c, str) and not _reads_as_number(c))
        place = next(words, place)
    cell = cells[place]
    if not isinstance(cell, str):
        return place, _GENERAL
    if _DECIMAL_COMMA.fullmatch(cell):
        return place, (
            "If the comma marks decimals, read the file with pd.read_csv(..., decimal=','); "
            "if thousands, with thousands=','."
        )
    if ";" in cell:
        return place, f"If semicolons part the file's columns, read it with sep=';'. {_GENERAL}"
    some = cells[:: 1 + len(cells) // 1000]
    if 2 * sum(isinstance(c, str) and _reads_as_number(c) for c in some) >= len(some):
        return place, (
            "Most other cells read as numbers. Mend this one, or read such cells as gaps with "
            "pd.read_csv(..., na_values=[...]) and fill those. If it is a heading, skip the "
            "file's title with skiprows=."
        )
    return place, _GENERAL


def _reads_as_number(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, numbers.Number | np.bool_)
    try:
        float(cell)
    except ValueError:
        return False
    return True
