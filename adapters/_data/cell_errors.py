"""Pointing at one cell of the user's data: its column, its value and its row."""

import itertools
import numbers
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing, printable, quoted
from adapters._core.paths import by_path
from adapters._core.trees import Array, is_array, is_inexact

Index = tuple[int, ...]

_GENERAL = "Encode it, fill its missing values, or leave it out."
_FOR_LABELS = "Drop unlabelled rows, and number the classes: np.unique(y, return_inverse=True)."


class RowOrigin(NamedTuple):
    """Where some arrays came from."""

    columns: dict[str, list[str]]  # By path, the column names of each former frame or series.
    rows: range | np.ndarray = range(sys.maxsize)  # The number of each row in the user's data.
    batches: int = 0  # In a stream, whose `rows` count within a pass: the batches end to end.
    title: str = ""  # What to call the data, unless it is the `x` and `y` of the call.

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
        bad, own = ~np.isfinite(leaf := np.atleast_1d(leaf)), batch.sample_weight
        weights: Any = own.get(path.removeprefix("y/")) if isinstance(own, Mapping) else own
        if is_array(weights) and weights.shape == bad.shape[: weights.ndim]:
            counted = (bad.T & (np.asarray(weights).T != 0)).T
            # A label without weight may be anything. An input may still reach other rows.
            bad = counted if counted.any() or _is_label(path) else bad
        if bad.any():
            index, names = first_of(bad), origin.columns.get(path, [])
            places = np.flatnonzero(bad.any(0)) if bad.shape[1:] == (len(names),) else ()
            others = [names[place] for place in places if place != index[1]]
            more = f", and there is more of that in {listing(others, 8)}" if others else ""
            yield path, origin.cell(path, leaf, index) + more


def not_numbers(path: str, array: np.ndarray, origin: RowOrigin) -> TypeError:
    """The error, with the cell most likely to blame: one is enough to make a column text."""
    found, advice = "", ""
    if array.size:
        place, advice = _culprit(array.ravel()) if array.dtype.kind in "OUT" else (0, "")
        index = tuple(map(int, np.unravel_index(place, array.shape)))
        cell = array[index]
        found = f", such as {quoted(str(cell) if isinstance(cell, str) else cell)}"
        found += f" in {origin.row(array, index)}" if index else ""
    return TypeError(
        f"{origin.subject(path)} holds text or objects (dtype {array.dtype}){found}, but a model "
        f"needs numbers. {advice or (_FOR_LABELS if _is_label(path) else _GENERAL)}"
    )


def _culprit(cells: np.ndarray) -> tuple[int, str]:
    """The place of the first cell that is no number, and any advice that fits it in particular."""
    bad = (place for place, cell in enumerate(cells) if not _reads_as_number(cell))
    if (first := next(bad, None)) is None:
        return 0, "Every cell reads as one: convert them, as with .astype(float) or .cast(float)."
    # A gap is to blame only where there is no text.
    place = next((i for i in itertools.chain([first], bad) if isinstance(cells[i], str)), None)
    if place is None:
        return first, ""
    if re.fullmatch(r"\s*[-+]?\d[\d.]{0,30},\d+\s*", cells[place]):
        return place, (
            "If the comma marks decimals, read the file with pd.read_csv(..., decimal=','); "
            "if thousands, with thousands=','."
        )
    if ";" in cells[place]:
        return place, f"If semicolons part the file's columns, read it with sep=';'. {_GENERAL}"
    some = cells[:: 1 + len(cells) // 1000]
    if 2 * sum(isinstance(cell, str) and _reads_as_number(cell) for cell in some) < len(some):
        return place, ""
    return place, (
        "Most other cells read as numbers. Mend this one, or read such cells as gaps with "
        "pd.read_csv(..., na_values=[...]) and fill those. Skip a title row with skiprows=."
    )


def _reads_as_number(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, numbers.Number | np.bool_)
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _is_label(path: str) -> bool:
    return path.partition("/")[0] == "y"
