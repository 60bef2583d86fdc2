"""Labels and weights that are named by their keys in a dict, or their columns in a frame."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch, Keys, Names, Rest
from adapters._core.errors import listing, suggestion
from adapters._data.convert import as_table, index_columns, is_frame, unnested
from adapters._data.source import NOT_INPUTS, DataSpec


class Naming(NamedTuple):
    """Keys that were given for this data, or that it has `inherited` from the training data."""

    keys: Keys = Keys()
    inherited: bool = False

    def split(self, batch: Batch, layout: DataSpec) -> Batch:
        """The batch, with the named parts of `x` as its labels and weights."""
        x = batch.x
        if isinstance(x, Rest) or (type(x) is np.ndarray and not (x.dtype.names or any(self.keys))):
            return batch
        if isinstance(x, np.ndarray) and x.dtype.names:
            x = {field: x[field] for field in x.dtype.names}
        index = index_columns(x) if isinstance(x, Mapping) or is_frame(x) else set()
        x = unnested(x) if is_frame(x) else x
        # `read_frame` leaves a frame's index out, unless the model has been trained on it.
        index = index if isinstance(x, Mapping) else set()
        have = list(x) if isinstance(x, Mapping) else as_table(x).columns if is_frame(x) else []
        keys = self._keys_for(batch, have, layout)
        gone = {*keys.names(), *(layout.columns.get(NOT_INPUTS, ()) if layout.predicting else ())}
        if not ((gone or index) and have):
            return batch._replace(x=x)
        named = zip(keys, batch[1:], strict=True)
        y, weights = (part if names is None else _picked(x, names) for names, part in named)
        # Labels that the user did not name stay in `x`, where `preprocess=` may look for them.
        is_found = keys.y not in (None, self.keys.y)
        if is_found and layout.preprocessed and isinstance(x, Mapping):
            gone.remove(str(keys.y))
        if gone and not layout.predicting:
            layout.columns[NOT_INPUTS] = sorted(gone.union(layout.columns.get(NOT_INPUTS, ())))
        gone |= index
        kept = [name for name in have if name not in gone or name in layout.inputs]
        if isinstance(x, Mapping):
            return Batch(Rest({name: x[name] for name in kept}, keys), y, weights)
        # Not `table[kept]`: pandas may number its columns, and a list of numbers selects rows.
        return Batch(as_table(x).drop(list(set(have).difference(kept))), y, weights)

    def _keys_for(self, batch: Batch, have: list[str], layout: DataSpec) -> Keys:
        """The keys that apply to a batch whose `x` has the keys or columns `have`."""
        keys = self.keys
        if self.inherited and batch.y is not None:
            has_weights = set(Keys(None, keys.sample_weight).names()) <= set(have)
            fills = has_weights and batch.sample_weight is None
            return Keys(None, keys.sample_weight if fills else None)
        for argument, names, part in zip(keys._fields, keys, batch[1:], strict=True):
            if names is not None:
                self._check(argument, names, have, batch.x, part)
        if keys.y is None and batch.y is None and layout.wants_labels and not layout.predicting:
            return keys._replace(y=next((name for name in LABEL_KEYS if name in have), None))
        return keys

    def _check(self, argument: str, names: Names, have: list[str], x: Any, part: Any) -> None:
        data = "the validation data" if self.inherited else "the data"
        if not have or part is not None:
            found = f"its own {argument}" if have else f"a {type(x).__name__} as x"
            raise ValueError(
                f"{argument}={names!r} names a key of a dict or a column of a frame, but {data} "
                f"has {found}. Give it as one dict or frame, or leave that name out."
            )
        for name in Keys(names).names():
            if name not in have:
                raise ValueError(
                    f"{argument} names {name!r}, but {data} has no such key or column."
                    f"{suggestion(name, have)} It has: {listing(have)}."
                )


def names_in(value: Any) -> Names:
    """The keys that a `y` or `sample_weight` names, or None if it is data."""
    if isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value):
        return tuple(value)
    return value if isinstance(value, str) else None


def _picked(x: Any, names: str | tuple[str, ...]) -> Any:
    if isinstance(x, Mapping):
        return x[names] if isinstance(names, str) else {name: x[name] for name in names}
    return as_table(x)[names if isinstance(names, str) else list(names)]
