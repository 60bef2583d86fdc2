"""The head of a module: its last matmul and what follows, taken out to run in chunks.

The module's program runs as it is, and a recipe for the logits of any few positions travels beside
the logits of all. If only the recipe is used, the compiler drops the rest.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._core.trees import is_float, static
from adapters._jaxpr.analysis import MATMULS, VIEWS, equations, flow, programs_in, shape_of
from adapters._jaxpr.rewrite import RewriteRule, StandIn, Values, bind, evaluate, retraced

T = TypeVar("T")
Arrays = Sequence[jax.Array]

_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "neg", "max", "min", "clamp", "select_n", "tanh", "logistic"),
    *("convert_element_type", "reduce_precision", "copy", "name"),
)
_ENTERED = ("jit", "closed_call", "remat2")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """`logits(features, weights)` gives the logits of any positions, with the classes last.

    Each of the `features` has the axes of the positions and one more. All share the `weights`.
    """

    features: Arrays
    weights: Arrays
    logits: Callable[[Arrays, Arrays], jax.Array] = static()


def with_heads(f: Callable[[], T], classes: Container[int]) -> tuple[T, dict[int, Head]]:
    """`f()`, and by `id` the head of each result whose last axis a matmul gave so many classes."""
    heads: dict[int, Head] = {}

    def run(jaxpr: ClosedJaxpr) -> Values:
        starts = _starts(jaxpr, classes)
        rule = RewriteRule(lambda e: id(e) in starts, lambda e, given: starts[id(e)](e, given))
        results = evaluate(jaxpr, rule)
        for one in results:
            if isinstance(one, _Logits) and one.head.features and one.axis == one.value.ndim - 1:
                heads[id(one.value)] = one.head
        return _plain(results)

    return retraced(f, run, f), heads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Logits(StandIn):
    """An array with classes on one `axis`, and the `head` that gives it."""

    value: jax.Array
    head: Head
    axis: int = static()

    def array(self) -> jax.Array:
        return self.value

    def stacked(self) -> StandIn:
        raise AssertionError("It enters no loop.")

    def through(self, equation: JaxprEqn, operands: Values) -> Values | None:
        name = equation.primitive.name
        if name not in ("scan", "while", "cond") and programs_in(equation):
            return None
        results = bind(equation, _plain(operands))
        if name in _ELEMENTWISE:
            head, axis = self._combined(equation, operands), self.axis
        elif name in (*VIEWS, "sharding_constraint"):
            head, axis = self._rearranged(equation)
        else:
            head = None
        return results if head is None else [_Logits(results[0], head, axis)]

    def _combined(self, equation: JaxprEqn, operands: Values) -> Head | None:
        heads: list[Head] = []
        for operand in operands:
            if (head := self._head_of(operand)) is None:
                return None
            heads.append(head)
        parts = [(one.logits, len(one.features), len(one.weights)) for one in heads]

        def logits(features: Arrays, weights: Arrays) -> jax.Array:
            given = []
            for f, a, b in parts:
                given.append(f(features[:a], weights[:b]))
                features, weights = features[a:], weights[b:]
            return bind(equation, jnp.broadcast_arrays(*given), **_unsharded(equation))[0]

        features = [array for one in heads for array in one.features]
        return Head(features, [array for one in heads for array in one.weights], logits)

    def _head_of(self, operand: Any) -> Head | None:
        """For an operand beside this one: other logits, a number, or a bias."""
        if isinstance(operand, _Logits):
            is_alike = (operand.axis, operand.value.shape) == (self.axis, self.value.shape)
            return operand.head if is_alike else None
        shape = jnp.shape(operand)
        if math.prod(shape) != (shape[self.axis] if shape else 1):
            return None
        return _shared(operand)

    def _rearranged(self, equation: JaxprEqn) -> tuple[Head | None, int]:
        """The head of a view, and where that has the classes."""
        name, params, head, axis = equation.primitive.name, equation.params, self.head, self.axis
        old, new = self.value.shape, shape_of(equation.outvars[0])

        def moved(f: Callable[[jax.Array], jax.Array]) -> Head:
            return dataclasses.replace(head, features=list(map(f, head.features)))

        if name == "transpose":
            order = [own - (own > axis) for own in params["permutation"] if own != axis]
            return moved(lambda a: a.transpose(*order, -1)), params["permutation"].index(axis)
        if axis != len(old) - 1 or params.get("dimensions" * (name == "reshape")):
            return None, axis
        if name == "slice":
            strides = params["strides"] or [1] * len(old)
            *cuts, last = map(slice, params["start_indices"], params["limit_indices"], strides)
            inner, head = head.logits, moved(lambda a: a[tuple(cuts)])
            return dataclasses.replace(head, logits=lambda *given: inner(*given)[..., last]), axis
        if new[-1:] != old[-1:] or math.prod(new) != math.prod(old):
            return None, axis
        return moved(lambda a: a.reshape(*new[:-1], -1)), len(new) - 1


@dataclasses.dataclass
class _Matmul:
    """Which operand is the matrix with the classes, and whether a transpose made it."""

    side: int
    is_transposed: bool

    def __call__(self, equation: JaxprEqn, operands: Values) -> Values:
        [value], side = bind(equation, operands := _plain(operands)), self.side
        summed = [axes[0] for axes in equation.params["dimension_numbers"][0]]
        features, matrix = jnp.moveaxis(operands[1 - side], summed[1 - side], -1), operands[side]
        # The compiler folds a transpose into a matmul, but not into one that lies in a loop.
        matrix, inner = (
            (matrix.T, 1 - summed[side]) if self.is_transposed else (matrix, summed[side])
        )

        def logits(features: Arrays, weights: Arrays) -> jax.Array:
            numbers = ((features[0].ndim - 1,), (inner,)), ((), ())
            return bind(equation, [*features, *weights], dimension_numbers=numbers)[0]

        return [_Logits(value, Head([features], [matrix], logits), side * (value.ndim - 1))]


def _shared(array: jax.Array) -> Head:
    return Head([], [jnp.ravel(array)], lambda _, weights: weights[0])


def _spread_bias(equation: JaxprEqn, operands: Values) -> Values:
    [value], [bias] = bind(equation, operands := _plain(operands)), operands
    axis = equation.params["broadcast_dimensions"][bias.shape.index(bias.size)]
    return [_Logits(value, _shared(bias), axis)]


def _starts(jaxpr: ClosedJaxpr, classes: Container[int]) -> dict[int, Callable[..., Values]]:
    """By `id`, the operations that bring in the classes, outside loops and branches."""
    transposed = set[tuple[int, int]]()

    def rule(equation: JaxprEqn, marks: list[int]) -> int | None:
        name = equation.primitive.name
        if name in MATMULS:
            transposed.update((id(equation), side) for side in (0, 1) if marks[side] & 2)
        if programs_in(equation) or not marks:
            return None
        return marks[0] ^ 2 * (name == "transpose") if name in (*VIEWS, "reduce_precision") else 1

    inner = jaxpr.jaxpr
    given = [*inner.constvars, *inner.invars]
    flow(inner.replace(constvars=[], invars=given), [1] * len(given), rule)
    found: dict[int, Callable[..., Values]] = {}
    for equation, outers in equations(jaxpr):
        is_open = all(outer.primitive.name in _ENTERED for outer in outers)
        if equation.primitive.name == "broadcast_in_dim" and is_open:
            old, new = map(shape_of, (equation.invars[0], equation.outvars[0]))
            if (size := math.prod(old)) in classes and size in old and math.prod(new) > size:
                found[id(equation)] = _spread_bias
        elif equation.primitive.name == "dot_general" and is_open:
            for side in filter(functools.partial(_has_classes, equation, classes), (0, 1)):
                found[id(equation)] = _Matmul(side, (id(equation), side) in transposed)
    return found


def _has_classes(matmul: JaxprEqn, classes: Container[int], side: int) -> bool:
    summed, batched = (pair[side] for pair in matmul.params["dimension_numbers"])
    shape, result = shape_of(matmul.invars[side]), matmul.outvars[0].aval
    is_matrix = len(shape) == 2 and len(summed) == 1 and not batched
    is_plain = is_float(result) and not any(result.sharding.spec)  # type: ignore[attr-defined]
    return is_matrix and is_plain and shape[1 - summed[0]] in classes


def _unsharded(equation: JaxprEqn) -> dict[str, None]:
    """A cast may name a sharding, which is for arrays of its own rank."""
    return dict.fromkeys(equation.params.keys() & {"sharding"})


def _plain(values: Values) -> list[Any]:
    return [one.value if isinstance(one, _Logits) else one for one in values]
