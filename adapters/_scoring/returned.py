"""What a user's loss or metric returned, and what its trace says of how that was computed."""

import functools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import jaxprs_in_params
from adapters._core.jaxprs import flow, opened, shape_of, union
from adapters._core.lending import Lender
from adapters._core.trees import PyTree, is_array

# What a value is computed from, as bits.
INPUTS, LABELS, MODEL, WEIGHTS = 1, 2, 4, 8
WEIGHT_MASK = 16  # Whether a weight is 0, but not its size.
LABEL_MASK = 32  # A comparison of the labels with a number, which is how padding is left out.
NORMALIZED = 64  # A division by the weights.
COUNTED = 128  # A division by a scalar that the data alone decides.
DATA = INPUTS | LABELS

_ARGUMENTS = {
    "batch": INPUTS,
    "x": INPUTS,
    "y_true": LABELS,
    "sample_weight": WEIGHTS,
    "params": MODEL,
    "y_pred": MODEL,
}
_LINEAR = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy"),
    *("reduce_sum", "neg", "add", "sub"),
)

Addends = frozenset[int]
"""The expressions of which a value is a sum, whatever their factors. Equal ones have one number."""


class Returned:
    """The `values` of one call. The function is traced again only if a question needs that.

    Args:
        call: Calls the function on an offer, without side effects.
        offer: What the function was given; `raw` is the same before its labels were prepared.
    """

    def __init__(
        self,
        values: PyTree,
        call: Callable[[Mapping[str, Any]], PyTree],
        offer: Mapping[str, Any],
        raw: Mapping[str, Any],
    ) -> None:
        self.values, self._call, self._offer = values, call, offer
        # The labels and the weights are in `batch` too, so each array gets its last role.
        self._arguments = {
            (id(leaf), mark == MODEL): (leaf, mark)
            for name, mark in _ARGUMENTS.items()
            for leaf in jax.tree.leaves((raw.get(name), offer.get(name)))
            if is_array(leaf)
        }

    @property
    def is_traceable(self) -> bool:
        """False for a function that works only when it is run eagerly."""
        return self._jaxpr is not None

    def sources(self, part: PyTree) -> int:
        """The bits of all that a part of the values is computed from."""
        return union([self._marks[id(leaf)] for leaf in jax.tree.leaves(part)])

    def is_divisor(self, part: PyTree) -> bool:
        """Whether the function divides by this array, or by its sum."""
        addends, divisors = self._sums
        return addends[id(part)] in divisors - {frozenset()}

    def includes(self, whole: PyTree, part: PyTree) -> bool:
        """Whether one array is the sum of another and something more."""
        addends = self._sums[0]
        return frozenset() < addends[id(part)] < addends[id(whole)]

    @functools.cached_property
    def _jaxpr(self) -> ClosedJaxpr | None:
        def traced(arrays: list[jax.Array]) -> list[Any]:
            new, offer = dict(zip(self._arguments, arrays, strict=True)), dict(self._offer)
            for name in _ARGUMENTS.keys() & offer.keys():
                leaves, structure = jax.tree.flatten(offer[name])
                keys = ((id(leaf), _ARGUMENTS[name] == MODEL) for leaf in leaves)
                offer[name] = jax.tree.unflatten(structure, map(new.get, keys, leaves))
            if isinstance(lender := offer.get("module"), Lender):
                offer["module"] = lender.on_trial(params=offer["params"])
            leaves = jax.tree.leaves(self._call(offer))
            return [a if is_array(a) or isinstance(a, numbers.Real) else 0 for a in leaves]

        try:
            return jax.make_jaxpr(traced)([leaf for leaf, _ in self._arguments.values()])
        except jax.errors.JAXTypeError:
            return None

    @functools.cached_property
    def _marks(self) -> dict[int, int]:
        assert self._jaxpr is not None
        return self._by_leaf(flow(self._jaxpr, [m for _, m in self._arguments.values()], _rule))

    @functools.cached_property
    def _sums(self) -> tuple[dict[int, Addends], set[Addends]]:
        assert self._jaxpr is not None
        sums = _Sums()
        given = [sums.new(place) for place in range(len(self._arguments))]
        return self._by_leaf(sums.of(self._jaxpr, given)), sums.divisors

    def _by_leaf(self, found: list[Any]) -> dict[int, Any]:
        return dict(zip(map(id, jax.tree.leaves(self.values)), found, strict=True))


def _rule(equation: JaxprEqn, marks: list[int]) -> int | None:
    name, mark = equation.primitive.name, union(marks)
    if name in ("eq", "ne", "gt", "ge", "lt", "le"):
        # Indexing by the labels uses `lt`, to wrap negative numbers around.
        is_test = marks == [LABELS, 0] and not shape_of(equation.invars[1]) and name != "lt"
        return mark & ~WEIGHTS | WEIGHT_MASK * bool(mark & WEIGHTS) | LABEL_MASK * is_test
    if name == "div" or (name == "integer_pow" and equation.params["y"] < 0):
        divisor, is_scalar = marks[-1], not shape_of(equation.invars[-1])
        by_weights = divisor & WEIGHTS or (divisor & WEIGHT_MASK and not mark & WEIGHTS)
        by_count = is_scalar and divisor and not divisor & MODEL
        return mark | NORMALIZED * bool(by_weights) | COUNTED * bool(by_count)
    return None


class _Sums:
    """Finds the `Addends` of a program's results, and of the scalars that it divides by."""

    def __init__(self) -> None:
        self.divisors: set[Addends] = set()
        self._numbers: dict[Hashable, int] = {}

    def new(self, expression: Hashable) -> Addends:
        return frozenset([self._numbers.setdefault(expression, len(self._numbers))])

    def of(self, program: Jaxpr | ClosedJaxpr, given: Sequence[Addends]) -> list[Addends]:
        jaxpr = opened(program)
        known = dict(zip(map(id, jaxpr.invars), given, strict=True))

        def addends(atom: Var | Literal) -> Addends:
            if id(atom) in known:
                return known[id(atom)]
            return self.new((id(atom),)) if shape_of(atom) else frozenset()  # A mere factor.

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(addends, equation.invars)))
            known.update(zip(map(id, equation.outvars), results, strict=True))
        return list(map(addends, jaxpr.outvars))

    def _results(self, equation: JaxprEqn, operands: list[Addends]) -> list[Addends]:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        are_scalars = not any(shape_of(result) for result in equation.outvars)
        if name == "jit":
            return self.of(inner[0], operands)
        if name == "div" and not shape_of(equation.invars[1]):
            self.divisors.add(operands[1])
            return operands[:1]
        # A count is often kept away from 0, as in `maximum(count, 1)`.
        is_scaled = (name == "mul" or (name == "max" and are_scalars)) and not all(operands)
        if name in _LINEAR or is_scaled or (are_scalars and not any(operands)):
            return [frozenset[int]().union(*operands)] * len(equation.outvars)
        numbers = [str(atom.val) for atom in equation.invars if isinstance(atom, Literal)]
        expression = name, id(equation) if inner else str(equation.params), *numbers, *operands
        return [self.new((*expression, place)) for place in range(len(equation.outvars))]
