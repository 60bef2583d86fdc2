"""Following the rows of a batch through a traced program, from axis to axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import flow, has_effects, is_call, scan_counts, shape_of, union

Shape = tuple[int, ...]

_VARIES, _LOST, _FIRST_AXIS = 1, 2, 4
_MOST_TRIES = 32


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
