"""The error for an array or column that holds something other than numbers."""

import numbers
import re
from typing import Any

import numpy as np

from adapters._core.text import quoted
from adapters._data.cells import Origin

_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d[\d.]{0,30},\d+\s*")
_GENERAL = "Encode it, fill its missing values, or leave it out."
_FOR_LABELS = (
    "Drop the rows that have no label, and number the classes: "
    "classes, y = np.unique(y, return_inverse=True)."
)


def not_numbers(path: str, array: np.ndarray, origin: Origin) -> TypeError:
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
