"""How many bytes a traced program holds as it runs, and where it is cheapest to interrupt."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from adapters._core.compat import jaxprs_in_params
from adapters._core.jaxprs import equations, variables, without_dead_code

_SYMBOLIC_LENGTH = 32  # Stands for an axis of any length, such as an exported model's batch.


def length_of(axis: Any) -> int:
    return _SYMBOLIC_LENGTH if jax.export.is_symbolic_dim(axis) else int(axis)


def size_of(variable: Var) -> int:
    array: Any = variable.aval
    if not hasattr(array, "dtype"):
        return 0
    return math.prod(map(length_of, array.shape)) * array.dtype.itemsize


def live_bytes(
    operations: Sequence[JaxprEqn],
    results: Iterable[Var] = (),
    size: Callable[[Var], int] = size_of,
) -> list[int]:
    """For each place among the operations, the bytes that are made before it and needed after."""
    last_read = {v: place for place, e in enumerate(operations) for v in variables(e.invars)}
    last_read |= dict.fromkeys(results, len(operations))
    changes = [0] * (len(operations) + 2)
    for place, equation in enumerate(operations):
        for variable in filter(last_read.__contains__, equation.outvars):
            changes[place + 1] += size(variable)
            changes[last_read[variable] + 1] -= size(variable)
    return list(itertools.accumulate(changes[:-1]))


def peak_bytes(jaxpr: Jaxpr) -> int:
    """The most that a program holds beside its arguments, if the compiler merged nothing."""
    jaxpr = without_dead_code(jaxpr)

    def own(equation: JaxprEqn) -> int:
        inside = map(peak_bytes, jaxprs_in_params(equation.params))
        return max([sum(map(size_of, equation.outvars)), *inside])

    pairs = zip(live_bytes(jaxpr.eqns, variables(jaxpr.outvars)), jaxpr.eqns, strict=False)
    return max((live + own(equation) for live, equation in pairs), default=0)


def split_after(closed: ClosedJaxpr, selects: Callable[[JaxprEqn], bool]) -> tuple[Jaxpr, Jaxpr]:
    """Two programs that do the work of one, with all the selected operations in the first.

    Both take its constants and arguments. The second also takes the results of the first, which
    are as few bytes as they can be.
    """
    jaxpr = without_dead_code(closed.jaxpr)
    selected = {id((*outer, e)[0]) for e, outer in equations(jaxpr) if selects(e)}
    earliest = max((i + 1 for i, e in enumerate(jaxpr.eqns) if id(e) in selected), default=0)
    live = live_bytes(jaxpr.eqns, variables(jaxpr.outvars), _cost_of_passing)
    place = min(range(earliest, len(live)), key=live.__getitem__)
    before, after = jaxpr.eqns[:place], jaxpr.eqns[place:]
    needed = {*variables(jaxpr.outvars), *(v for e in after for v in variables(e.invars))}
    crossing = [v for equation in before for v in equation.outvars if v in needed]
    return (
        jaxpr.replace(eqns=before, outvars=crossing),
        jaxpr.replace(eqns=after, invars=[*jaxpr.invars, *crossing]),
    )


def _cost_of_passing(variable: Var) -> int:
    """Only an array can go from one program to the next, and a `Ref` cannot."""
    return size_of(variable) if isinstance(variable.aval, jax.core.ShapedArray) else 2**62
