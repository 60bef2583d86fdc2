"""`X`, `y` and `sample_weight` as checked arrays, with errors that point at the cell."""

import contextlib
import numbers
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from adapters._data.convert import index_columns

_IMPUTE = "Fill such cells first, as sklearn.impute.SimpleImputer does, or drop their rows."
_DROP = "Drop the rows that have no target."


class Table(NamedTuple):
    """Data for `Model.fit`, in the order of its `validation_data`."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Table":
        weights = None if self.weights is None else self.weights[rows]
        return Table(self.x[rows], self.y[rows], weights)


def read_features(estimator: BaseEstimator, X: Any, *, reset: bool) -> np.ndarray:
    """Dense numbers, of which integers stay integers. `reset` records the names and the count."""
    frame = _as_frame(X) if nw.dependencies.is_into_dataframe(X) else None
    fitted = () if reset else getattr(estimator, "feature_names_in_", ())
    if frame is not None and (index := index_columns(frame).difference(fitted)):
        frame = frame.drop(list(index))
        X = frame.to_native()
    options = {"accept_sparse": True, "allow_nd": True, "ensure_all_finite": False}
    if frame is None:
        x = _dense(validate_data(estimator, X, reset=reset, **options))
    else:  # The names come first: a column under a wrong name is often full of gaps too.
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        _require_numbers("X", frame, _IMPUTE)
        x = _dense(check_array(X, estimator=estimator, input_name="X", **options))
    if x.dtype.kind not in "iuf":
        x = x.astype(float)
    _require_finite("X", x, frame, _IMPUTE)
    # scikit-learn makes floats of the integers that pandas lets be missing.
    is_whole = frame is not None and all(dtype.is_integer() for dtype in frame.schema.values())
    return x.astype(np.int64) if is_whole and x.dtype.kind == "f" else x


def as_fitted(x: np.ndarray, fitted: np.dtype) -> np.ndarray:
    """Features in the dtype that the module was built for, if that changes no value."""
    if fitted.kind == "f":
        # Large ids go on in float64, where the model can see whether float32 would merge them.
        return x if x.dtype.kind == "f" else x.astype(np.promote_types(x.dtype, fitted))
    with np.errstate(invalid="ignore"):
        whole = x.astype(fitted, copy=False)
    return whole if np.array_equal(whole, x) else x


@contextlib.contextmanager
def noting_integers(x: np.ndarray) -> Iterator[None]:
    """Some layers, such as Haiku's, refuse integers without saying where those came from."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if x.dtype.kind != "f":
            error.add_note(
                "X holds integers, which reach the module as they are, for embeddings. If it "
                "needs floats, pass X.astype(float), or put a StandardScaler before it."
            )
        raise


def read_targets(estimator: BaseEstimator, y: Any, *, numeric: bool) -> np.ndarray:
    """A dense array with one or two axes and no gaps."""
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    frame = _as_frame(y)
    if frame is not None and numeric:
        _require_numbers("y", frame, _DROP)
    elif frame is not None:
        _require_cells("y", frame, _DROP)
    options = {"accept_sparse": True, "ensure_2d": False, "ensure_all_finite": False}
    y = _dense(check_array(y, dtype=float if numeric else None, input_name="y", **options))
    _require_finite("y", y, frame, _DROP)
    return y


def read_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    if isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(rows, sample_weight)
    options = {"ensure_2d": False, "ensure_non_negative": True, "input_name": "sample_weight"}
    weights = check_array(sample_weight, dtype=float, **options)
    if weights.shape != (rows,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but needs one weight a row: ({rows},)."
        )
    if not weights.any():
        raise ValueError("Every sample weight is zero. At least one must be a non-zero number.")
    return weights


def _as_frame(table: Any) -> nw.DataFrame[Any] | None:
    if nw.dependencies.is_into_series(table):
        return nw.from_native(table, series_only=True).to_frame()
    is_frame = nw.dependencies.is_into_dataframe(table)
    return nw.from_native(table, eager_only=True) if is_frame else None


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else array


def _require_cells(name: str, frame: nw.DataFrame[Any], fix: str) -> None:
    for column in frame.iter_columns():
        if len(gaps := column.is_null().arg_true()):
            raise _bad_cell(name, "a missing value (NaN)", column.name, gaps[0], fix)


def _require_numbers(name: str, frame: nw.DataFrame[Any], fix_for_gaps: str) -> None:
    _require_cells(name, frame, fix_for_gaps)
    for column in frame.iter_columns():
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            continue
        for row, cell in enumerate(column.to_list()):
            try:
                float(cell)
            except (TypeError, ValueError):
                fix = "That is not a number. Mend the cell, or if the column holds categories, "
                fix += "use a Classifier." if name == "y" else "encode it, as OneHotEncoder does."
                raise _bad_cell(name, reprlib.repr(cell), column.name, row, fix) from None


def _require_finite(
    name: str, array: np.ndarray, frame: nw.DataFrame[Any] | None, fix: str
) -> None:
    if array.dtype.kind == "O":
        bad = (array != array) | np.equal(array, np.array(None))
    elif array.dtype.kind == "f":
        bad = ~np.isfinite(array)
    else:
        return
    if bad.any():
        row, *rest = place = np.unravel_index(bad.argmax(), bad.shape)
        number = int(rest[0]) if rest else None
        column = number if frame is None else frame.columns[number or 0]
        is_infinite = array.dtype.kind == "f" and np.isinf(array[place])
        cell = f"infinity ({array[place]})" if is_infinite else "a missing value (NaN)"
        raise _bad_cell(name, cell, column, row, fix)


def _bad_cell(name: str, cell: str, column: object, row: int, fix: str) -> ValueError:
    where = "" if column in (None, "") else f"column {column!r}, "
    return ValueError(f"Input {name} contains {cell} in {where}row {row} (counted from 0). {fix}")
