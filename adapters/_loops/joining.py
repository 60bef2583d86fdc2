"""Putting the outputs of several batches together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.paths import by_path
from adapters._core.trees import Preds, Shapes, is_inexact
from adapters._runtime.output_axes import Axes


class Part(NamedTuple):
    """The outputs of some batches of one shape, stacked, and the `axes` of each output.

    Of a batch's `rows`, those in `own` came from this process, if there are several.
    """

    outputs: Preds
    axes: list[Axes]
    rows: int
    own: slice | None = None


def joined(parts: list[Part]) -> Preds:
    """Each output along its batch axis; without one, once if shared, else once for each batch."""
    names = enumerate(by_path(parts[0].outputs, "output"))
    return jax.tree.map(
        lambda *arrays: _output(*next(names), arrays, parts), *(part.outputs for part in parts)
    )


def require_one_axis(shapes: Shapes, axes: list[Axes]) -> None:
    """Raise for an output that relates rows to each other, which no joining of batches can give."""
    for number, own in enumerate(axes):
        if len(own.along) > 1:
            name, leaf = list(by_path(shapes, "output").items())[number]
            raise ValueError(
                f"The module's {name} has shape {leaf.shape}, in which several axes follow the "
                "batch, so its batches cannot be joined. Predict all rows at once, in one process, "
                "with predict(x, batch_size=len(x)), or call predict_on_batch on each batch."
            )


def _output(
    number: int, name: str, arrays: tuple[np.ndarray, ...], parts: list[Part]
) -> np.ndarray:
    each = [part.axes[number] for part in parts]
    first, shapes = (
        each[0],
        [a.unsqueezed or x.shape[1:] for a, x in zip(each, arrays, strict=True)],
    )
    if not any(axes.along for axes in each) and len(set(shapes)) == 1:
        is_shared = first.is_shared and all(_all_equal(x, arrays[0][0]) for x in arrays)
        return np.array(arrays[0][0]) if is_shared else np.concatenate(arrays)
    axis = first.along[0] if first.along else 0
    forms = [
        (a.along, a.copies, len(s), s[:axis], s[axis + 1 :])
        for a, s in zip(each, shapes, strict=True)
    ]
    if len(set(forms)) > 1 or not (first.along or first.may_join):
        keys = forms if len(set(forms)) > 1 else shapes
        other = next(s for s, key in zip(shapes, keys, strict=True) if key != keys[0])
        raise ValueError(
            f"The module's {name} has shape {shapes[0]} in one batch and {other} in another, so "
            "they cannot be joined. Pad the batches to one shape, or call predict_on_batch on each."
        )
    before, after, pieces = shapes[0][:axis], shapes[0][axis + 1 :], []
    for array, shape, part in zip(arrays, shapes, parts, strict=True):
        length = shape[axis] // first.copies
        piece = array.reshape(len(array), *before, first.copies, length, *after)
        piece = piece.transpose(*range(1, axis + 2), 0, *range(axis + 2, piece.ndim))
        piece = piece[(*[slice(None)] * (axis + 2), _own(name, part, length))]
        rows = piece.shape[axis + 1] * piece.shape[axis + 2]
        pieces.append(piece.reshape(*before, first.copies, rows, *after))
    whole = np.concatenate(pieces, axis + 1)
    return whole.reshape(*before, first.copies * whole.shape[axis + 1], *after)


def _own(name: str, part: Part, length: int) -> slice:
    """This process's share of an axis of this length."""
    if part.own is None:
        return slice(None)
    ends = part.own.start * length, part.own.stop * length
    if any(end % part.rows for end in ends):
        raise ValueError(
            f"The module's {name} has {length} entries for the {part.rows} rows of all processes, "
            "so no process can tell which are its own. Return the same number for each row."
        )
    return slice(*(end // part.rows for end in ends))


def _all_equal(stacked: np.ndarray, first: np.ndarray) -> bool:
    """But for rounding. What reads no input may still read a batch's shape, as `len(x)` does."""
    if (is_equal := bool((stacked == first).all())) or not is_inexact(stacked):
        return is_equal
    tolerance, wide = float(jnp.finfo(stacked.dtype).eps) ** 0.5, first.astype(complex)
    size = np.abs(wide).max(where=np.isfinite(wide), initial=0)
    return np.allclose(stacked.astype(complex), wide, 0, tolerance * size, equal_nan=True)
