"""Reading traced programs."""

from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

_RESHAPING = ("reshape", "squeeze", "transpose", "slice", "broadcast_in_dim")


def equations(
    jaxpr: Jaxpr | ClosedJaxpr, outer: tuple[JaxprEqn, ...] = ()
) -> Iterator[tuple[JaxprEqn, tuple[JaxprEqn, ...]]]:
    """Every operation at any depth, with the operations that enclose it."""
    for equation in jaxpr.eqns:
        yield equation, outer
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, (*outer, equation))


def last_operation(jaxpr: Jaxpr, variable: Var | Literal) -> JaxprEqn | None:
    """What computes a value, looking through calls and changes of shape or dtype."""
    for equation in reversed(jaxpr.eqns):
        place = next((i for i, out in enumerate(equation.outvars) if out is variable), None)
        if place is None:
            continue
        inner = list(jaxprs_in_params(equation.params))
        if len(inner) == 1 and len(inner[0].outvars) == len(equation.outvars):
            return last_operation(inner[0], inner[0].outvars[place])
        if equation.primitive.name not in (*_RESHAPING, "convert_element_type"):
            return equation
        variable = equation.invars[0]
    return None


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """The program without the outermost operations that neither give a result nor have effects."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(id(result) in needed for result in equation.outvars):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1])
