"""Reading traced programs."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params


def inner_jaxprs(equation: JaxprEqn) -> list[Any]:
    """The programs that one operation holds: a loop's body, a branch, a jitted call."""
    return list(jaxprs_in_params(equation.params))


def equations(
    jaxpr: Any, outer: tuple[JaxprEqn, ...] = ()
) -> Iterator[tuple[JaxprEqn, tuple[JaxprEqn, ...]]]:
    """Every operation at any depth, with the operations that enclose it."""
    for equation in jaxpr.eqns:
        yield equation, outer
        for inner in inner_jaxprs(equation):
            yield from equations(inner, (*outer, equation))


def without_dead_code(jaxpr: Any) -> Any:
    """The program without the outermost operations that neither give a result nor have effects."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(id(result) in needed for result in equation.outvars):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1])
