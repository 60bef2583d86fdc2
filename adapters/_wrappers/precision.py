"""Mixed precision: matmuls in 16 bits, and all else as the module wrote it."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive

from adapters._core.added import Added, collect, pass_on
from adapters._core.contract import Adapter, Call, OutputStates
from adapters._core.paths import replace_by_path
from adapters._core.trees import Params, Preds, PyTree, States, cast_like, is_float, widen
from adapters._core.wrapper import Wrapper
from adapters._jaxpr.analysis import MATMULS
from adapters._jaxpr.rewrite import RewriteRule, Stretch, Values, bind, rewritten
from adapters._wrappers import attention

Results: TypeAlias = tuple[Preds, States, Added]
Forward: TypeAlias = Callable[..., Results]
"""One call of a module, as a function of some of its weights."""

CHOICES = (None, "float32", "bfloat16", "float16")
# Results that are small, or dear to compute again. "lt" makes a dropout mask from random bits.
_KEPT = (*MATMULS, "reduce_sum", "reduce_max", "lt", "sort", "top_k", "pure_callback")


def call_under(
    transform: Callable[[Forward], Results],
    apply: Callable[[Params], Call],
    params: Params,
    paths: Collection[str] = (),
) -> Call:
    """`apply(params)`, run by a transform that passes it the weights at these paths.

    What the module adds leaves the transform as a result, and is added again outside.
    """

    def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
        def forward(*weights: jax.Array) -> Results:
            given = replace_by_path(params, dict(zip(paths, weights, strict=True)))
            with collect() as added:
                out = apply(given)(*args, **kwargs)
            return out.preds, out.states, added

        preds, states, added = transform(forward)
        pass_on(added)
        return OutputStates(preds, params, states)

    return call


class HalfPrecision(Wrapper):
    """Runs the module's matmuls in 16 bits. Predictions are widened; states keep their dtypes."""

    def __init__(self, inner: Adapter, dtype: str) -> None:
        super().__init__(inner)
        self._dtype = dtype

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        rule = RewriteRule(_may_round, self._matmul, _recomputed)

        def rounded(forward: Forward) -> Results:
            preds, new_states, added = rewritten(forward, rule)
            return widen(preds), cast_like(new_states, states), added

        call = call_under(rounded, lambda p: self.inner.apply(p, states, training, rng), params)
        return attention.under(self._dtype, call)

    def init(self, rng: jax.Array) -> Call:
        return attention.under(self._dtype, self.inner.init(rng))

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: HalfPrecision(stage, self._dtype) for name, stage in super().stages.items()}

    def _matmul(self, equation: JaxprEqn, operands: Values) -> Values:
        dtype = jnp.dtype(self._dtype)
        given = [*(jnp.asarray(factor).astype(dtype) for factor in operands[:2]), *operands[2:]]
        return bind(equation, given, preferred_element_type=dtype, precision=None)


def _may_round(equation: JaxprEqn) -> bool:
    """Whether this is a matmul of wide floats that sums over something, at no chosen precision."""
    if equation.primitive.name not in MATMULS or not is_float(equation.outvars[0].aval):
        return False
    factors: list[Any] = [factor.aval for factor in equation.invars[:2]]
    is_wide = any(is_float(factor) and factor.dtype.itemsize > 2 for factor in factors)
    return is_wide and _terms(equation, factors[1].shape) != 1 and not _asks_for_precision(equation)


def _terms(equation: JaxprEqn, shape: tuple[int, ...]) -> int:
    """How many terms each result is a sum of, from the shape of the second factor."""
    numbers = equation.params.get("dimension_numbers")
    if isinstance(numbers, jax.lax.ConvDimensionNumbers):
        return math.prod(shape[axis] for axis in numbers.rhs_spec[1:])
    (_, axes), _ = numbers or equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return math.prod(shape[axis] for axis in axes)


def _asks_for_precision(equation: JaxprEqn) -> bool:
    """Whether the module chose the highest precision or an algorithm, and not JAX's default did."""
    asked = equation.params["precision"]
    default = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if isinstance(asked, tuple):
        return jax.lax.Precision.HIGHEST in asked and default not in ("highest", "float32")
    return asked is not None and getattr(asked, "name", "") != default


def _recomputed(stretch: Stretch) -> Values:
    """Run what lies between matmuls so that the backward pass redoes it from 16-bit results."""
    return jax.checkpoint(stretch, policy=_is_kept)()


def _is_kept(primitive: Primitive, *operands: Any, **params: Any) -> bool:
    """JAX rounds what it keeps with `reduce_precision`, which takes no complex numbers."""
    values = (*operands, *params.get("result_avals", ()))
    return primitive.name in _KEPT and not any(map(jnp.iscomplexobj, values))
