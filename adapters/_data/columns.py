"""One array or column, from any library, as an array of numbers."""

import decimal
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.keys import is_key
from adapters._data.cells import Origin
from adapters._data.text_cells import not_numbers


def is_array_like(value: Any) -> bool:
    """Whether this is one array or column, from any library."""
    return hasattr(value, "__array__") or hasattr(value, "toarray")


def holds_values(value: Any) -> bool:
    """Whether this is a list of numbers or text, nested to any depth."""
    if not isinstance(value, list | range):
        return False
    first: Any = value
    while isinstance(first, list | tuple | range) and first:
        if isinstance(first, tuple) and any(getattr(part, "ndim", 0) for part in first):
            return False  # A batch that begins with a number or None.
        first = first[0]
    if first is None:  # Among numbers it is a gap. Otherwise it is an input, such as no cache.
        first = next(iter(jax.tree.leaves(value)), None)
    return isinstance(first, numbers.Number | np.generic | str | list | range)


def is_series(value: Any) -> bool:
    """Whether this is a column of a data frame."""
    return hasattr(type(value), "to_numpy") and hasattr(type(value), "name")


def as_array(path: str, value: Any, origin: Origin) -> Any:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        if is_key(value):
            raise TypeError(f"{path} holds typed keys. Pass jax.random.key_data({path}) instead.")
        return value
    if hasattr(value, "toarray"):
        raise TypeError(f"{path} is a sparse matrix. Pass {path}.toarray(), or dense batches.")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{path} has masked values. Fill them, and give them sample_weight 0.")
    if hasattr(value, "detach"):
        value = from_tensor(value.detach().cpu())
    try:
        array = value if isinstance(value, np.memmap) else _stacked(np.asarray(value))
    except ValueError as error:
        raise ValueError(
            f"{origin.subject(path)} has rows of different lengths. Pad them to one length, "
            "or pass a function that yields batches."
        ) from error
    if array.dtype == object and _holds_decimals(array):
        return array.astype(float)
    if array.dtype.kind in "OUSTMm" or array.dtype.names:
        raise not_numbers(path, array, origin)
    return array


def _holds_decimals(array: np.ndarray) -> bool:
    kinds = set(map(type, array.flat))
    return decimal.Decimal in kinds and kinds <= {decimal.Decimal, int, float}


def from_tensor(tensor: Any) -> np.ndarray:
    """PyTorch gives NumPy no bfloat16 or 8-bit floats, so those cross as float32."""
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        return tensor.float().numpy().astype(jnp.dtype(name))
    return tensor.numpy()


def _stacked(array: np.ndarray) -> np.ndarray:
    """Stack a column of lists, which comes as an array with one object for each row."""
    if array.dtype != object or array.ndim != 1 or not len(array):
        return array
    if not all(isinstance(row, np.ndarray | list) for row in array):
        return array
    return np.stack([_stacked(np.asarray(row)) for row in array])
