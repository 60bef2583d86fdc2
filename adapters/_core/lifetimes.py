"""How many bytes a traced program holds as it runs, and where it is cheapest to interrupt."""

import itertools
from collections.abc import Callable

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from adapters._core.cuts import _bytes as size_of
from adapters._core.cuts import variables
from adapters._core.jaxprs import equations, without_dead_code


def live_bytes(jaxpr: Jaxpr) -> list[int]:
    """For each place among the operations, the bytes that are made before it and needed after."""
    end = len(jaxpr.eqns)
    last_read = {v: place for place, e in enumerate(jaxpr.eqns) for v in variables(e.invars)}
    last_read |= dict.fromkeys(variables(jaxpr.outvars), end)
    changes = [0] * (end + 2)
    for place, equation in enumerate(jaxpr.eqns):
        for variable in filter(last_read.__contains__, equation.outvars):
            changes[place + 1] += size_of(variable)
            changes[last_read[variable] + 1] -= size_of(variable)
    return list(itertools.accumulate(changes[:-1]))


def peak_bytes(jaxpr: Jaxpr) -> int:
    """The most that a program holds beside its arguments, if the compiler merged nothing."""
    jaxpr = without_dead_code(jaxpr)

    def own(equation: JaxprEqn) -> int:
        inside = map(peak_bytes, jaxprs_in_params(equation.params))
        return max([sum(map(size_of, equation.outvars)), *inside])

    pairs = zip(live_bytes(jaxpr), jaxpr.eqns, strict=False)
    return max((live + own(equation) for live, equation in pairs), default=0)


def split_after(closed: ClosedJaxpr, selects: Callable[[JaxprEqn], bool]) -> tuple[Jaxpr, Jaxpr]:
    """Two programs that do the work of one, with all the selected operations in the first.

    Both take its constants and arguments. The second also takes the results of the first, which
    are as few bytes as they can be.
    """
    jaxpr = without_dead_code(closed.jaxpr)
    selected = {id((*outer, e)[0]) for e, outer in equations(jaxpr) if selects(e)}
    earliest = max((i + 1 for i, e in enumerate(jaxpr.eqns) if id(e) in selected), default=0)
    live = live_bytes(jaxpr)
    place = min(range(earliest, len(live)), key=live.__getitem__)
    before, after = jaxpr.eqns[:place], jaxpr.eqns[place:]
    needed = {*variables(jaxpr.outvars), *(v for e in after for v in variables(e.invars))}
    crossing = [v for equation in before for v in equation.outvars if v in needed]
    return (
        jaxpr.replace(eqns=before, outvars=crossing),
        jaxpr.replace(eqns=after, invars=[*jaxpr.invars, *crossing]),
    )
