"""Convolutions in the one layout that is fast on a CPU even inside a loop.

XLA's fast kernel needs channels last. It rearranges other layouts, which every convolution's
gradient has, only outside loops. Inside one they take about five times as long.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.lax import ConvDimensionNumbers

from adapters._core.rewriting import Rule, Values, bind, rewritten

T = TypeVar("T")


def has_other_layout(equation: JaxprEqn) -> bool:
    """Whether this is a convolution whose channels do not come last."""
    if equation.primitive.name != "conv_general_dilated":
        return False
    numbers = equation.params["dimension_numbers"]
    return tuple(map(tuple, numbers)) != _channels_last(len(numbers.lhs_spec))


def with_channels_last(f: Callable[[], T]) -> T:
    """`f()`, with the operands of such convolutions rearranged, and their results put back."""
    return rewritten(f, Rule(has_other_layout, _rearranged))


def _channels_last(rank: int) -> ConvDimensionNumbers:
    image = 0, rank - 1, *range(1, rank - 1)
    return ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _rearranged(equation: JaxprEqn, operands: Values) -> Values:
    own = equation.params["dimension_numbers"]
    fast = _channels_last(len(own.lhs_spec))
    given = map(_moved, operands, own, fast)
    [result] = bind(equation, list(given), dimension_numbers=fast)
    return [_moved(result, fast.out_spec, own.out_spec)]


def _moved(array: jax.Array, places: Sequence[int], to: Sequence[int]) -> jax.Array:
    return jax.lax.transpose(array, np.take(places, np.argsort(to)).tolist())
