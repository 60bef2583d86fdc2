"""Which axes of each prediction follow the batch.

The step's own trace settles that for most modules. Otherwise the step is traced once more, for a
batch twice as large, and the shapes are compared.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._core.batch import Batch, is_regular
from adapters._core.trees import Preds, PyTree
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import flow, has_effects, is_call, scan_counts, shape_of, union
from adapters._runtime.traced_step import Traced

Shape = tuple[int, ...]

_VARIES, _LOST, _FIRST_AXIS = 1, 2, 4
_MOST_TRIES = 32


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


class RowAxis(NamedTuple):
    """Where an array has the `rows` of an input: on one axis, `copies` times end to end.

    The axis counts from the last, which is -1, so a scan's slicing and stacking leave it as it is.
    """

    axis: int
    rows: int
    copies: int = 1

    def fits(self, shape: Shape) -> bool:
        return -self.axis <= len(shape) and shape[self.axis] % (self.rows * self.copies) == 0


class Reach(NamedTuple):
    """What reaches one result of a program.

    Attributes:
        varies: Whether it depends on any of the inputs that change from batch to batch.
        places: Where it has the rows.
        is_lost: Whether rows went into an operation that is not understood on their way here.
    """

    varies: bool
    places: list[RowAxis]
    is_lost: bool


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


def follow_rows(jaxpr: ClosedJaxpr, batch: range, varying: Sequence[int]) -> list[Reach]:
    """For each result, what reaches it of the `batch` inputs and of the other `varying` ones."""
    marks, given = _Marks(), [0] * len(jaxpr.in_avals)
    for number in (*batch, *varying):
        shape = shape_of(jaxpr.jaxpr.invars[number])
        has_rows = number in batch and shape and shape[0] > 1  # One row could be on any unit axis.
        given[number] = _VARIES | (marks.of(RowAxis(-len(shape), shape[0])) if has_rows else 0)
    return [
        Reach(bool(mark & _VARIES), marks.places(mark, shape_of(result)), bool(mark & _LOST))
        for mark, result in zip(flow(jaxpr, given, marks.rule), jaxpr.jaxpr.outvars, strict=True)
    ]


def growing_axes(shapes: Sequence[Shape]) -> Iterator[set[tuple[int, int]]]:
    """The sets of `(input, axis)` that may grow with the rows, the likeliest first.

    Every first axis does. Another of the same length may, as in an adjacency matrix.
    """
    firsts = {(number, 0) for number, shape in enumerate(shapes) if shape}
    lengths = {shapes[number][0] for number, _ in firsts}
    others = [
        (number, axis)
        for number, shape in enumerate(shapes)
        for axis in range(1, len(shape))
        if shape[axis] in lengths
    ]
    counts = dict.fromkeys([0, len(others), *range(len(others))])
    subsets = (some for count in counts for some in itertools.combinations(others, count))
    return (firsts.union(some) for some in itertools.islice(subsets, _MOST_TRIES))


class _Marks:
    """Gives each `RowAxis` a bit of its own, for `flow`."""

    def __init__(self) -> None:
        self._bits: dict[RowAxis, int] = {}

    def of(self, place: RowAxis) -> int:
        return self._bits.setdefault(place, _FIRST_AXIS << len(self._bits))

    def places(self, mark: int, shape: Shape) -> list[RowAxis]:
        return [place for place, bit in self._bits.items() if mark & bit and place.fits(shape)]

    def rule(self, equation: JaxprEqn, given: list[int]) -> int | None:
        if union(given) < _FIRST_AXIS:
            return None
        name, mark = equation.primitive.name, union(given) % _FIRST_AXIS
        shapes = list(map(shape_of, equation.invars))
        found = [(i, p) for i, shape in enumerate(shapes) for p in self.places(given[i], shape)]
        if name == "scan":
            start = sum(scan_counts(equation))
            is_over_rows = any(i >= start and -p.axis == len(shapes[i]) for i, p in found)
            return mark | _LOST if is_over_rows else None
        if name == "cond" or (is_call(equation) and name != "shard_map"):
            return None
        has_body = analysis.programs_in(equation) and not name.startswith("scatter")
        if has_body or has_effects(equation):
            return mark | _LOST
        if name == "concatenate" and (whole := _end_to_end(equation, found)):
            return mark | self.of(whole)
        for operand, place in found:
            moved = _moved(equation, operand, place)
            mark |= _LOST if moved is None else union(map(self.of, moved))
        return mark


def _moved(equation: JaxprEqn, operand: int, place: RowAxis) -> list[RowAxis] | None:
    """Where the result has these rows of an operand: nowhere if it sums them, None if unknown."""
    name, params = equation.primitive.name, equation.params
    old, results = shape_of(equation.invars[operand]), list(map(shape_of, equation.outvars))
    axis, new = len(old) + place.axis, results[0] if results else ()
    target: int | None = axis if len(old) == len(new) else None
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return _reshaped(place, old, new)
    if name == "tile":
        return [place._replace(copies=place.copies * params["reps"][axis])]
    if name == "transpose":
        target = params["permutation"].index(axis)
    elif name == "broadcast_in_dim":
        target = params["broadcast_dimensions"][axis]
    elif name in ("stack", "unstack") and (name == "stack" or axis != params["axis"]):
        target = axis + (axis >= params["axis"]) * (len(new) - len(old))
    elif name.startswith(("reduce_", "argm")) and "axes" in params:
        if axis in params["axes"]:
            return []
        target = axis - sum(other < axis for other in params["axes"])
    elif name == "dot_general":
        summed, batched = (pair[operand] for pair in params["dimension_numbers"])
        if axis in summed:
            return []
        free = [other for other in range(len(old)) if other not in (*summed, *batched)]
        between = len(new) - len(batched) - len(free) if operand else 0
        target = [*batched, *[None] * between, *free].index(axis)
    elif name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        target = numbers.out_spec[operand] if axis == numbers[operand][0] else None
    elif name == "gather":
        target = _gathered(equation, operand, axis)
    elif name == "reshape" or (name.startswith("scatter") and operand):
        target = None
    if target is None or any(shape[target : target + 1] != (old[axis],) for shape in results):
        return None
    return [place._replace(axis=target - len(new))]


def _reshaped(place: RowAxis, old: Shape, new: Shape) -> list[RowAxis] | None:
    before = math.prod(old[: place.axis]) * place.copies
    for axis in range(-len(new), 0):
        copies, rest = divmod(before, math.prod(new[:axis]) or before + 1)
        if copies and not rest and (moved := RowAxis(axis, place.rows, copies)).fits(new):
            return [moved]
    return None


def _gathered(gather: JaxprEqn, operand: int, axis: int) -> int | None:
    """The result's axis for an axis of a gather's table, which is operand 0, or of its indices."""
    numbers, of_table = gather.params["dimension_numbers"], analysis.gathered_axes(gather)
    if not operand and axis not in numbers.operand_batching_dims:
        return next((new for new, old in of_table.items() if old == axis), None)
    if not operand:
        axis = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
    of_indices = (a for a in range(len(shape_of(gather.outvars[0]))) if a not in of_table)
    return dict(enumerate(of_indices)).get(axis)


def _end_to_end(equation: JaxprEqn, found: list[tuple[int, RowAxis]]) -> RowAxis | None:
    """The place of the rows in a concatenation along them, if all its parts have them alike."""
    shapes = list(map(shape_of, equation.invars))
    axis = equation.params["dimension"] - len(shapes[0])
    forms = {(p.axis, p.rows, shapes[i][p.axis] // p.copies) for i, p in found}
    if [i for i, _ in found] != list(range(len(shapes))) or [f[0] for f in forms] != [axis]:
        return None
    return found[0][1]._replace(copies=sum(place.copies for _, place in found))
