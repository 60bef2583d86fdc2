"""What each axis of a weight is for, read from the first product that the weight goes into."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from adapters._core.compat import jaxprs_in_params
from adapters._core.jaxprs import PRODUCTS, shape_of

RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_SLICES = ("slice", "dynamic_slice", "split")

Axes = frozenset[int]


class Use(NamedTuple):
    """The axes that a product sums over, and those that it keeps. The others index a stack."""

    summed: Axes
    kept: Axes


class _View(NamedTuple):
    """A value that is made from an input, with the input's axes that lie along each of its own."""

    input: int
    axes: tuple[Axes, ...]

    def along(self, axes: Iterable[int]) -> Axes:
        return frozenset().union(*(self.axes[axis] for axis in axes))


def uses(closed: ClosedJaxpr) -> dict[int, Use]:
    """The use of each of a program's inputs that reaches a product, by its place."""
    found: dict[int, Use] = {}
    sizes = enumerate(map(shape_of, closed.jaxpr.invars))
    views = [_View(i, tuple(frozenset([axis]) for axis in range(len(s)))) for i, s in sizes]
    _follow(closed.jaxpr, views, found)
    return found


def overlaps(old: Sequence[int], new: Sequence[int]) -> list[list[int]] | None:
    """For each axis of a reshaped array, the old ones that it spans. None if it is no reshape."""
    if not all(isinstance(size, int) for size in new) or math.prod(old) != math.prod(new):
        return None
    before, after = (
        list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))
        for shape in (old, new)
    )
    return [
        [axis for axis, (low, high) in enumerate(before) if max(low, start) < min(high, stop)]
        for start, stop in after
    ]


def _follow(
    jaxpr: Jaxpr, given: Sequence[_View | None], found: dict[int, Use]
) -> list[_View | None]:
    """The view that each result is, if any. Inputs line up from the end, as a `cond`'s do."""
    views: dict[int, _View | None] = {}
    for variable, view in zip(reversed(jaxpr.invars), reversed(given), strict=False):
        rank = len(shape_of(variable))  # Within a scan, the first axis is gone.
        if view and len(view.axes) - rank in (0, 1):
            views[id(variable)] = view._replace(axes=view.axes[len(view.axes) - rank :])
    for equation in jaxpr.eqns:
        operands = [views.get(id(variable)) for variable in equation.invars]
        if any(operands):
            results = _results(equation, operands, found)
            for variable, view in zip(equation.outvars, results, strict=False):
                fits = view is not None and len(view.axes) == len(shape_of(variable))
                views[id(variable)] = view if fits else None
    return [views.get(id(variable)) for variable in jaxpr.outvars]


def _results(
    equation: JaxprEqn, operands: list[_View | None], found: dict[int, Use]
) -> Sequence[_View | None]:
    if equation.primitive.name in PRODUCTS:
        for side, view in enumerate(operands[:2]):
            if view and (use := _use(equation, side, view)).summed and use.kept:
                found.setdefault(view.input, use)
        return ()
    if inner := list(jaxprs_in_params(equation.params)):
        return [_follow(jaxpr, operands, found) for jaxpr in inner][-1]
    place, view = next((place, view) for place, view in enumerate(operands) if view)
    old = shape_of(equation.invars[place])
    moved = (_sources(equation, old, shape_of(result)) for result in equation.outvars)
    return [None if s is None else view._replace(axes=tuple(map(view.along, s))) for s in moved]


def _sources(equation: JaxprEqn, old: Sequence[int], new: Sequence[int]) -> list[list[int]] | None:
    """For each axis of a result, the operand's axes that it has; None if it is no view of that."""
    name, params = equation.primitive.name, equation.params
    if name == "transpose":
        return [[axis] for axis in params["permutation"]]
    if name in RESHAPES:
        return overlaps(old, new)
    if name == "unstack":
        return [[axis] for axis in range(len(old)) if axis != params["axis"]]
    if name == "gather":
        numbers = params["dimension_numbers"]
        gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        left = (axis for axis in range(len(old)) if axis not in gone)
        same = dict(zip(numbers.offset_dims, left, strict=True))
    elif name in _SLICES or old == new:
        same = {axis: axis for axis in range(len(new))}
    else:
        return None
    return [[same[axis]] if axis in same and size != 1 else [] for axis, size in enumerate(new)]


def _use(product: JaxprEqn, side: int, view: _View) -> Use:
    axes, params = set(range(len(view.axes))), product.params
    if product.primitive.name == "conv_general_dilated":
        kept = {params["dimension_numbers"][side][0]}
        return Use(view.along(axes - kept), view.along(kept))
    ragged = params.get("ragged_dot_dimension_numbers")
    summed, batched = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged and side else ()
    return Use(
        view.along(summed[side]), view.along(axes - {*summed[side], *batched[side], *groups})
    )
