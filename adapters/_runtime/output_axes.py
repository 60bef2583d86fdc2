"""Which axes of each prediction follow the batch.

The step's own trace settles that for most modules. Otherwise the step is traced once more, for a
batch twice as large, and the shapes are compared.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from adapters._core.batch import Batch, is_regular
from adapters._core.trees import Preds, PyTree
from adapters._jaxpr.batch_axes import Reach, Shape, follow_rows, growing_axes
from adapters._runtime.traced_step import Traced


class Axes(NamedTuple):
    """How one output follows the batch.

    Attributes:
        along: The axes that grow with it.
        copies: How many times such an axis goes through the rows, as after `jnp.tile`.
        is_shared: Whether it has no such axis, and depends on neither inputs nor noise.
        unsqueezed: Its shape with the axes that a batch of one row has lost.
        may_join: Whether it may follow an input's later axis, as of a graph's `(2, edges)`.
    """

    along: tuple[int, ...]
    copies: int = 1
    is_shared: bool = False
    unsqueezed: Shape | None = None
    may_join: bool = False

    @property
    def is_as_given(self) -> bool:
        """Whether joining a lone batch leaves the output as it is."""
        return bool(self.along or self.is_shared) and self.unsqueezed is None


class _Outputs(NamedTuple):
    """The outputs for one batch, as shapes or as arrays, and what reaches each."""

    batch: Batch
    preds: Preds
    reach: list[Reach]

    @property
    def shapes(self) -> list[Shape]:
        return [leaf.shape for leaf in jax.tree.leaves(self.preds)]

    @property
    def lengths(self) -> set[int]:
        return {leaf.shape[0] for leaf in jax.tree.leaves(self.batch) if leaf.shape}


_Again = Callable[[Batch], _Outputs]
"""Gives the outputs for a batch of other shapes."""


def from_traces(traced: Traced[Any]) -> list[Axes]:
    def read(jaxpr: ClosedJaxpr, batch: Batch, results: PyTree) -> _Outputs:
        """The step takes the state's leaves, the batch's and a number, and gives changes first."""
        (changed, preds), last = results, len(jaxpr.in_avals) - 1
        inputs = range(last - len(jax.tree.leaves(batch)), last)
        return _Outputs(batch, preds, follow_rows(jaxpr, inputs, [*changed, last])[len(changed) :])

    def again(batch: Batch) -> _Outputs:
        other = traced.again(batch)
        return read(other.jaxpr, batch, other.out_info)

    batch, jaxpr = traced.batch_shapes, traced.jaxpr
    return _compared(again(batch) if jaxpr is None else read(jaxpr, batch, traced.shapes), again)


def from_runs(traced: Traced[Any], run: Callable[..., PyTree], batch: Batch) -> list[Axes]:
    """For an eager step, which `run(batch, number)` calls. It is traced only if in doubt."""
    results = [traced.shapes[1]]
    unknown = [Reach(True, [], True)] * len(jax.tree.leaves(results))

    def again(shapes: Batch) -> _Outputs:
        other = jax.tree.map(lambda a, s: jnp.resize(jnp.atleast_1d(a)[:1], s.shape), batch, shapes)
        results.append(run(other, 1)[1])
        return _Outputs(shapes, results[-1], unknown)

    first = _Outputs(traced.batch_shapes, results[0], unknown)
    found = _compared(first, again)
    pairs = zip(found, first.shapes, strict=True)
    if all(a.along and (a.unsqueezed or s)[a.along[0]] in first.lengths for a, s in pairs):
        return found
    with contextlib.suppress(Exception):
        return from_traces(traced)
    if len(results) == 1:
        return found
    # Python reads the values. Then an output is shared if other rows and other noise leave it be.
    same = map(np.array_equal, jax.tree.leaves(run(batch, 0)[1]), jax.tree.leaves(results[-1]))
    return [a._replace(is_shared=s and not a.along) for a, s in zip(found, same, strict=False)]


def _compared(first: _Outputs, again: _Again, may_squeeze: bool = True) -> list[Axes]:
    found = [_by_one_trace(first, *pair) for pair in zip(first.shapes, first.reach, strict=True)]
    if all(map(_is_settled, first.shapes, first.reach)) or not (second := _doubled(first, again)):
        return found
    if list(map(len, first.shapes)) != list(map(len, second.shapes)):
        if not (may_squeeze and 1 in first.lengths):
            return found
        return list(map(_unsqueezed, _compared(second, again, False), first.shapes, second.shapes))
    for number, (old, new) in enumerate(zip(first.shapes, second.shapes, strict=True)):
        reach, along = first.reach[number], [a for a in range(len(old)) if old[a] != new[a]]
        # Rows on an axis that does not grow show that the module has its batch size built in.
        if reach.is_lost or {len(old) + place.axis for place in reach.places} <= set(along):
            found[number] = _axes(first.batch, old, along, second.reach[number])
    return found


def _is_settled(shape: Shape, reach: Reach) -> bool:
    """Whether the rows came to one axis, and no other is as long, as one of `jnp.eye(rows)` is."""
    if reach.is_lost or len(reach.places) != 1:
        return False
    [place] = reach.places
    return shape.count(place.rows) == (shape[place.axis] == place.rows)


def _doubled(outputs: _Outputs, again: _Again) -> _Outputs | None:
    """The outputs for twice the rows, or None if the module takes only one batch size."""
    leaves, structure = jax.tree.flatten(outputs.batch)
    for growing in growing_axes([leaf.shape for leaf in leaves]):
        larger = [
            leaf.update(shape=[n * (1 + ((i, a) in growing)) for a, n in enumerate(leaf.shape)])
            for i, leaf in enumerate(leaves)
        ]
        with contextlib.suppress(Exception):
            other = again(jax.tree.unflatten(structure, larger))
            return other if len(other.shapes) == len(outputs.shapes) else None
    return None


def _by_one_trace(outputs: _Outputs, shape: Shape, reach: Reach) -> Axes:
    """Only where the trace has lost sight of the rows does an axis count for its length."""
    along = sorted({len(shape) + place.axis for place in reach.places})
    if not along and (reach.is_lost or (reach.varies and 1 in outputs.lengths)):
        along = [axis for axis, size in enumerate(shape) if size in outputs.lengths][:1]
    return _axes(outputs.batch, shape, along, reach)


def _axes(batch: Batch, shape: Shape, along: list[int], reach: Reach) -> Axes:
    is_graph = not is_regular(batch)
    if is_graph and len({shape[axis] for axis in along}) == len(along):
        along = along[:1]  # As in queries by keys, the others follow other inputs.
    copies = (place.copies for place in reach.places if [len(shape) + place.axis] == along)
    return Axes(tuple(along), next(copies, 1), not (along or reach.varies), may_join=is_graph)


def _unsqueezed(axes: Axes, squeezed: Shape, shape: Shape) -> Axes:
    """The axes of an output of this `shape` for two rows, which is `squeezed` for one."""
    if len(squeezed) == len(shape) or not axes.along:
        return axes
    halved = (size // 2 if axis in axes.along else size for axis, size in enumerate(shape))
    return axes._replace(unsqueezed=tuple(halved))
