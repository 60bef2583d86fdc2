"""Arrow columns as NumPy arrays of their own dtype, with no Python object for each value."""

from typing import Any

import numpy as np


def holds_text(column: Any) -> bool:
    kind = column.type
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return str(kind).removeprefix("large_").startswith(("string", "binary"))


def to_numpy(column: Any, dtype: np.dtype | None = None) -> Any:
    """A chunked column as an array, or a column of structs as a dict of them.

    A missing float is NaN. Any other gap, or rows of different lengths, give an array of objects,
    which is refused if the model reads it.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_struct(column.type):
        return {f.name: to_numpy(pc.struct_field(column, f.name), dtype) for f in column.type}
    values, shape = column, [len(column)]
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            storage = [chunk.storage for chunk in values.chunks]
            values = pa.chunked_array(storage, values.type.storage_type)
        if not isinstance(values.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            break
        lengths = pc.list_value_length(values).to_numpy()
        if values.null_count or (lengths != lengths[:1]).any():
            return _objects(column)
        values, shape = pc.list_flatten(values), [*shape, lengths.max(initial=0)]
    takes_nan = pa.types.is_floating(values.type) if dtype is None else dtype.kind == "f"
    if values.null_count and not takes_nan:
        return _objects(column)
    array = values.to_numpy().reshape(shape)
    return array.astype(dtype) if dtype is not None and array.dtype.kind in "biuf" else array


def _objects(column: Any) -> np.ndarray:
    return np.fromiter(column.to_pylist(), object)
