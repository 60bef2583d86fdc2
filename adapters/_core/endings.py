"""Which results of a traced call are probabilities: those that end in a softmax or a sigmoid."""

from collections.abc import Sequence

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import jaxprs_in_params
from adapters._core.jaxprs import VIEWS, opened

OTHER, EXPONENTIAL, SUM, PROBABILITY = range(4)

_REARRANGING = (
    *VIEWS,
    "dynamic_slice",
    "gather",
    "rev",
    "copy",
    "stop_gradient",
    "sharding_constraint",
)
_JOINING = ("concatenate", "stack")


def are_probabilities(jaxpr: ClosedJaxpr) -> list[bool]:
    """Whether each result comes from a softmax or a sigmoid, apart from reshapes and casts."""
    return [kind == PROBABILITY for kind in _kinds(jaxpr, [OTHER] * len(jaxpr.in_avals))]


def _kinds(program: Jaxpr | ClosedJaxpr, given: Sequence[int]) -> list[int]:
    jaxpr = opened(program)
    known = dict(zip(map(id, jaxpr.invars), given, strict=True))

    def kinds(variables: Sequence[Var | Literal]) -> list[int]:
        return [known.get(id(variable), OTHER) for variable in variables]

    for equation in jaxpr.eqns:
        results = _results(equation, kinds(equation.invars))
        known.update(zip(map(id, equation.outvars), results, strict=False))
    return kinds(jaxpr.outvars)


def _results(equation: JaxprEqn, given: list[int]) -> list[int]:
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if len(inner) == 1 and len(inner[0].invars) == len(given):
        return _kinds(inner[0], given)
    if name == "logistic" or (name == "div" and given == [EXPONENTIAL, SUM]):
        return [PROBABILITY]
    if name == "exp":
        return [EXPONENTIAL]
    if name == "reduce_sum" and given == [EXPONENTIAL]:
        return [SUM]
    if name in _REARRANGING or (name in _JOINING and len(set(given)) == 1):
        return given[:1]
    return []
