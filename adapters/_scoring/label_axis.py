"""Labels with or without a last axis of 1, whichever a user's function was written for.

Given (n,) and (n, 1), `y_true - y_pred` needs the axis added, and `y_true - y_pred[:, 0]` needs
it left out. The wrong choice fails or makes an n by n array, and a trace shows either.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from adapters._core.jaxprs import equations, shape_of
from adapters._core.trees import PyTree, is_array

_TRIAL_ROWS = 1013
"""A row count that no other axis is likely to have, so that n by n cannot be rows by classes."""


def aligned_labels(call: Callable[..., PyTree], offer: Mapping[str, Any], rows: int) -> PyTree:
    """The form of `offer["y_true"]` that suits `call`; the given one, if it does as well as any."""
    labels, structure = jax.tree.flatten(offer.get("y_true"))
    preds, other_structure = jax.tree.flatten(offer.get("y_pred"))
    if structure != other_structure:  # type: ignore[operator]
        return offer.get("y_true")
    forms = [_forms(label, pred) for label, pred in zip(labels, preds, strict=True)]
    closest = [options[-1] for options in forms]
    count = math.prod(map(len, forms))
    if count == 1:
        return offer.get("y_true")
    choices = itertools.product(*forms) if count <= 16 else (labels, closest)
    candidates = [jax.tree.unflatten(structure, choice) for choice in choices]
    for size in (_TRIAL_ROWS, rows):  # Some functions work at one batch size only.
        scores = [_square_arrays(call, {**offer, "y_true": y}, rows, size) for y in candidates]
        if min(scores) < math.inf:
            return candidates[scores.index(min(scores))]
    # The function cannot be traced: equal shapes are the safest, and the real call reports a fault.
    equal = [
        new if len(options) > 1 and new.shape == pred.shape else options[0]
        for new, pred, options in zip(closest, preds, forms, strict=True)
    ]
    return jax.tree.unflatten(structure, equal)


def unbroadcast(call: Callable[..., PyTree], offer: Mapping[str, Any], rows: int) -> PyTree:
    """`aligned_labels` for a function that makes its own predictions, whose shape is not known."""
    y_true = offer.get("y_true")
    if y_true is None or not is_array(y_true) or y_true.shape not in ((rows,), (rows, 1)):
        return y_true
    if not 0 < _square_arrays(call, dict(offer), rows, _TRIAL_ROWS) < math.inf:
        return y_true
    other = y_true[:, None] if y_true.ndim == 1 else y_true[:, 0]
    return y_true if _square_arrays(call, {**offer, "y_true": other}, rows, _TRIAL_ROWS) else other


def _forms(y_true: PyTree, y_pred: PyTree) -> list[Any]:
    if is_array(y_true) and is_array(y_pred) and y_true.shape != y_pred.shape:
        if y_pred.shape == (*y_true.shape, 1):
            return [y_true, y_true[..., None]]
        if y_true.ndim > 1 and y_true.shape[-1] == 1:
            return [y_true, y_true[..., 0]]
    return [y_true]


def _square_arrays(call: Callable[..., Any], offer: dict[str, Any], rows: int, size: int) -> float:
    """How many arrays with two row axes `call` makes for `size` rows; infinity if it fails."""

    def resized(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = (size, *leaf.shape[1:]) if leaf.shape[:1] == (rows,) else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    try:
        data = {name: offer.get(name) for name in ("x", "y_true", "y_pred", "sample_weight")}
        data = {name: jax.tree.map(resized, data[name]) for name in data.keys() & offer.keys()}
        jaxpr = jax.make_jaxpr(lambda data: call(offer | data))(data)
    except Exception:  # The wrong form can fail in any way. A real fault shows in the real call.
        return math.inf
    shapes = (shape_of(v) for e, _ in equations(jaxpr) for v in e.outvars)
    return sum(shape.count(size) > 1 for shape in shapes)
