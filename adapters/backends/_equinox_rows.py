"""Calling an Equinox module once for each row of a batch."""

import copy
from collections.abc import Callable, Collection, Hashable
from typing import Any

import equinox as eqx
import jax

from adapters._core.added import collect, pass_on
from adapters._core.batch import is_regular
from adapters._core.errors import listing
from adapters._core.trees import PyTree
from adapters.backends._axes import is_bound
from adapters.backends._layers import intercept

_BATCH = "batch"
_WHOLE = "adapters.EquinoxAdapter(module, batched=True)"


def per_row(
    label: str, call: Callable[..., PyTree], axis: Hashable, key: jax.Array, inputs: PyTree
) -> tuple[PyTree, PyTree]:
    """The outputs of `call(key, args, kwargs)` for all rows, and the one state that they give."""
    rows, shared = eqx.partition(inputs, lambda leaf: eqx.is_array(leaf) and leaf.ndim > 0)
    if not jax.tree.leaves(rows):
        raise ValueError(
            f"{label} is called once for each row, but no input has rows. Pass a batch, "
            f"or call it on the inputs whole with {_WHOLE}."
        )
    if not is_regular(rows):
        raise ValueError(
            f"{label} is called once for each row, but its inputs have the lengths "
            f"{listing(leaf.shape[0] for leaf in jax.tree.leaves(rows))}. For a graph or another "
            f"whole batch, pass {_WHOLE}. Bind an array that all rows share with functools.partial."
        )

    def one(key: jax.Array, row: PyTree) -> PyTree:
        with collect() as added:
            out, changed = call(key, *eqx.combine(row, shared))
        return out, added, changed

    keys = jax.random.split(key, (jax.tree.leaves(rows)[0].shape[0],))
    try:
        out, added, changed = jax.vmap(one, out_axes=(0, 0, None), axis_name=axis)(keys, rows)
    except (ValueError, TypeError, IndexError) as error:
        if "out_axes" in str(error):
            error.add_note(
                f"If the state of {label} differs from row to row, average it with "
                f"jax.lax.pmean(value, {axis!r}), or write the module for a whole batch and "
                f"pass {_WHOLE}."
            )
        else:
            error.add_note(
                f"{label} is called on one row at a time. If it takes a whole batch, pass {_WHOLE}."
            )
        raise
    pass_on(added)
    return out, changed


def _axis_names(layer: Any) -> tuple[Hashable, ...]:
    names = vars(layer).get("axis_name")
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def bind_axis_names(layers: list[Any], missed: Collection[str]) -> Hashable:
    """The name for the axis of rows. If the layers use several, they are all given one."""
    names = {name for layer in layers for name in _axis_names(layer)} | set(missed)
    if len(names) == 1:
        return names.pop()
    for layer in layers:
        if _axis_names(layer) and callable(layer):
            intercept(layer, _over_rows)
    return _BATCH


def _over_rows(layer: Any, call: Callable[..., Any], *args: PyTree, **kwargs: PyTree) -> Any:
    """Call a layer with the rows standing for each axis that the module itself has not named."""
    names = tuple(dict.fromkeys(n if is_bound(n) else _BATCH for n in _axis_names(layer)))
    layer = copy.copy(layer)
    object.__setattr__(layer, "axis_name", names[0] if len(names) == 1 else names)
    return call(layer, *args, **kwargs)
