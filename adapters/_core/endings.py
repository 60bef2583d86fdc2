"""Which results of a traced call are probabilities, as after a softmax or a sigmoid.

Each value gets the interval that it lies in whatever the inputs and weights. Logits have no bounds,
so a result that cannot leave 0..1 is a probability, however the module spells that.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import jaxprs_in_params
from adapters._core.jaxprs import VIEWS, is_call, opened, shape_of

Chain = tuple[JaxprEqn, ...]
"""An operation, and those that enclose it."""

_SLACK = 1e-3  # A probability is often kept away from 0 by adding a little.
_SQUASHING = re.compile("reduce_max|logsumexp|log_softmax|log_sigmoid")
_KEEPING = (
    *VIEWS,
    *("dynamic_slice", "gather", "rev", "split", "copy", "stop_gradient", "sharding_constraint"),
    *("reduce_max", "reduce_min", "name"),
)


class _Interval(NamedTuple):
    """`role` is what intervals alone cannot show: the value's part in a softmax or a mixture."""

    low: float = -math.inf
    high: float = math.inf
    role: str = ""

    @property
    def is_in_unit(self) -> bool:
        return self.low >= -_SLACK and self.high <= 1 + _SLACK

    @property
    def is_probability(self) -> bool:
        return self.is_in_unit and self.low < self.high


_ANY = _Interval()


def are_probabilities(jaxpr: ClosedJaxpr) -> list[bool]:
    """Whether each result varies, but only from 0 to 1."""
    return [one.is_probability for one in _intervals(jaxpr, (), [])]


def taken_for_logits(jaxpr: ClosedJaxpr) -> Chain | None:
    """Where one of Optax's cross-entropies starts on probabilities, if anywhere."""
    found: list[Chain] = []
    _intervals(jaxpr, (), found)
    return next(filter(_is_in_cross_entropy, found), None)


def _is_in_cross_entropy(chain: Chain) -> bool:
    sources: list[Any] = [equation.source_info for equation in chain]
    if any("transpose" in str(source.name_stack) for source in sources):
        return False  # A backward pass keeps the names, but has other operands.
    frames = (frame for source in sources if source.traceback for frame in source.traceback.frames)
    return any("optax" in f.file_name and "cross_entropy" in f.function_name for f in frames)


def _intervals(
    program: Jaxpr | ClosedJaxpr,
    given: Sequence[_Interval],
    squashed: list[Chain],
    outer: Chain = (),
) -> list[_Interval]:
    """Those of the results. Each start of a softmax or sigmoid of probabilities is `squashed`."""
    jaxpr = opened(program)
    known = dict(zip(map(id, jaxpr.invars), given, strict=False))

    def of(atom: Var | Literal) -> _Interval:
        if isinstance(atom, Literal) and not shape_of(atom) and not np.iscomplexobj(atom.val):
            return _Interval(float(atom.val), float(atom.val))
        return known.get(id(atom), _ANY)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(of, equation.invars))
        inner, chain = list(jaxprs_in_params(equation.params)), (equation, *outer)
        if _SQUASHING.search(str(equation.params.get("name", name))) and operands[0].is_probability:
            squashed.append(chain)
        if name == "cond":
            branches = (_intervals(branch, operands[1:], squashed, chain) for branch in inner)
            results = list(map(_hull, zip(*branches, strict=True)))
        elif name == "scan":
            results = _intervals(inner[0], (), squashed, chain)
        elif is_call(equation):
            results = _intervals(inner[0], operands, squashed, chain)
        else:
            results = [_result(equation, operands)] * len(equation.outvars)
        known.update(zip(map(id, equation.outvars), results, strict=False))
    return list(map(of, jaxpr.outvars))


def _result(equation: JaxprEqn, operands: list[_Interval]) -> _Interval:
    a, b, *_ = *operands, _ANY, _ANY
    match equation.primitive.name:
        case name if name in _KEEPING or (name == "abs" and a.low >= 0):
            return a
        case "logistic":
            return _Interval(0, 1)
        case "tanh":
            return _Interval(-1, 1)
        case "exp":
            return _Interval(0, 1 if a.high <= 0 else math.inf, "exp")
        case "log" if a.role == "sum":
            return _Interval(role="logsumexp")
        case "sub" if b.role == "logsumexp":
            return _Interval(high=0)
        case "div" if a.role in ("exp", "softmax", "share") and b.role == "sum":
            return _Interval(0, 1, "softmax")
        case "mul" | "dot_general" if "softmax" in (a.role, b.role) and _hull([a, b]).is_in_unit:
            return _Interval(0, 1, "share")
        case "reduce_sum" if a.role == "share":
            return _Interval(0, 1, "sum")
        case "reduce_sum" if a.low >= 0:
            count = math.prod(shape_of(equation.invars[0])[i] for i in equation.params["axes"])
            return _Interval(0, a.high * count, "sum")
        case "add":
            keeps_role = a.role == "logsumexp" or 0 <= b.low <= b.high <= _SLACK
            return _Interval(a.low + b.low, a.high + b.high, a.role * keeps_role)
        case "sub":
            return _Interval(a.low - b.high, a.high - b.low)
        case "mul" if min(a.low, b.low) >= 0:
            return _Interval(a.low * b.low, a.high * b.high)
        case "div" if a.low >= 0 and b.low > 0:
            return _Interval(a.low / b.high, a.high / b.low)
        case "max":
            return _Interval(max(a.low, b.low), max(a.high, b.high))
        case "min":
            return _Interval(min(a.low, b.low), min(a.high, b.high))
        case "clamp":
            return _Interval(a.low, operands[2].high)
        case "select_n":
            return _hull(operands[1:])
        case "concatenate" | "stack":
            return _hull(operands)
    return _ANY


def _hull(cases: Sequence[_Interval]) -> _Interval:
    lows, highs, roles = zip(*cases, strict=True)
    return _Interval(min(lows), max(highs), max(roles))
