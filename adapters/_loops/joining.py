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
    shapes = [axes.unsqueezed or x.shape[1:] for axes, x in zip(each, arrays, strict=True)]
    first, axis = each[0], each[0].along[0] if each[0].along else 0
    if not any(axes.along for axes in each) and len(set(shapes)) == 1:
        is_shared = first.is_shared and all(_all_equal(x, arrays[0][0]) for x in arrays)
        return np.array(arrays[0][0]) if is_shared else np.concatenate(arrays)
    has_rows = (first.along or first.may_join) and len({axes.along for axes in each}) == 1
    forms = sorted({s[:axis] + s[axis + 1 :] if has_rows else s for s in shapes})
    if len(forms) > 1 or not has_rows:
        raise ValueError(
            f"The module's {name} has {'rows of ' * bool(has_rows)}shape {forms[0]} in one batch "
            f"and {forms[-1]} in another, so they cannot be joined. "
            "Pad the batches to one shape, or call predict_on_batch on each."
        )
    copies = first.copies if len({axes.copies for axes in each}) == 1 else 1
    before, after, pieces = shapes[0][:axis], shapes[0][axis + 1 :], []
    for array, shape, axes, part in zip(arrays, shapes, each, parts, strict=True):
        length = shape[axis] // axes.copies
        piece = array.reshape(len(array), *before, axes.copies, length, *after)
        piece = piece[(*[slice(None)] * (axis + 2), _own(name, part, length))]
        rows = len(piece) * axes.copies * piece.shape[axis + 2] // copies
        place = axis + (copies > 1)  # Within each copy of the rows, batch follows batch.
        piece = np.moveaxis(piece, 0, place) if place else piece
        pieces.append(piece.reshape(*before, copies, rows, *after))
    whole = np.concatenate(pieces, axis + 1)
    return whole.reshape(*before, copies * whole.shape[axis + 1], *after)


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
