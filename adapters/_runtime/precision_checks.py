"""Warnings of what low precision would spoil, read from a traced step and its first batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._core.batch import Batch
from adapters._core.errors import warn
from adapters._core.jaxprs import PRODUCTS, flow
from adapters._core.paths import by_path
from adapters._core.rewriting import Rule, Values, bind, evaluate
from adapters._core.trees import Array
from adapters._runtime.live_state import Leaves, LiveState
from adapters._runtime.programs import Program
from adapters._runtime.traced import Traced
from adapters._runtime.training import TrainProgram

_FP8_SCALES = "_overwrite_with_gradient"


class PrecisionChecks:
    """Looks once at a model's inputs, and once at the states that it trains with."""

    def __init__(self, precision: str | None, processes: int) -> None:
        is_half = precision in ("bfloat16", "float16")
        self._dtype = jnp.dtype(precision) if is_half and processes == 1 else None
        self._states_seen = False

    def check(self, program: Program, state: LiveState, batch: Batch) -> None:
        if isinstance(program, TrainProgram) and not self._states_seen:
            self._states_seen = True
            _check_states(state)
        if self._dtype is not None and program.traced.jaxpr is not None:
            dtype, self._dtype = self._dtype, None
            _check_inputs(program.traced, state, batch, dtype)


def _check_states(state: LiveState) -> None:
    if any(path.startswith("states/") and _FP8_SCALES in path.split("/") for path in state.paths):
        warn(
            f"The module keeps fp8 scales in Flax's {_FP8_SCALES!r} collection, which training "
            "here does not update, so they stay at their first values. Take the fp8 operations "
            "(dot_general_cls=...) out of its layers, and pass Model(..., precision='bfloat16')."
        )


def _check_inputs(traced: Traced[Any], state: LiveState, batch: Batch, dtype: np.dtype) -> None:
    """Only values show which columns meet a product, so the step is run as far as the first."""
    jaxpr, inputs = traced.jaxpr, by_path(Batch(batch.x))
    assert jaxpr is not None
    at_risk = {path: _at_risk(np.asarray(leaf), dtype) for path, leaf in inputs.items()}
    marks = [int(len(at_risk.get(path, ())) > 0) for path in by_path(batch)]
    casts = _first_casts(jaxpr, [0] * len(state.paths) + marks + [0], dtype) if any(marks) else ()
    for value in _spoiled_by(casts, traced, state, batch, dtype) if casts else ():
        for path in (path for path, values in at_risk.items() if value in values):
            rounded = float(jnp.asarray(value).astype(dtype))
            other = " pass precision='bfloat16', or" if np.isinf(rounded) else ""
            return warn(
                f"{path} holds {value:.10g}, which reaches a matrix product unscaled, where "
                f"{dtype} makes it {rounded:.10g}. Standardize such features first, as in "
                f"x = (x - x.mean(0)) / x.std(0), or{other} leave precision out."
            )


def _at_risk(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The sizes of the values that overflow, or that change in a column of whole numbers."""
    if array.dtype.kind not in "fiu" or array.itemsize == 1:
        return np.empty(0)
    sizes = np.abs(np.atleast_1d(array).astype(np.float32))
    is_whole = (sizes == np.floor(sizes)).all(axis=tuple(range(max(sizes.ndim - 1, 1))))
    with np.errstate(over="ignore"):
        rounded = sizes.astype(dtype).astype(np.float32)
    return sizes[(rounded != sizes) & (is_whole | np.isinf(rounded))]


def _first_casts(jaxpr: ClosedJaxpr, marks: list[int], dtype: np.dtype) -> set[int]:
    """The casts to `dtype` that marked values reach before any product, and not as indices."""
    found = set()

    def rule(equation: JaxprEqn, given: list[int]) -> int | None:
        name = equation.primitive.name
        if name == "convert_element_type" and equation.params["new_dtype"] == dtype:
            found.add(id(equation))
            return 0
        if name in ("gather", "dynamic_slice"):
            return given[0]
        return 0 if name in (*PRODUCTS, "eq", "ne", "lt", "le", "gt", "ge") else None

    flow(jaxpr, marks, rule)
    return found


def _spoiled_by(
    casts: set[int], traced: Traced[Any], state: LiveState, batch: Batch, dtype: np.dtype
) -> list[float]:
    """For each cast, the size of the largest value that overflows, or is whole and changes."""
    seen: list[Array] = []

    def watched(equation: JaxprEqn, operands: Values) -> Values:
        size, limits = jnp.abs(jnp.asarray(operands[0], jnp.float32)), jnp.finfo(dtype)
        rounded = jax.lax.reduce_precision(size, limits.nexp, limits.nmant)
        is_spoiled = (rounded != size) & (size == jnp.floor(size)) | (size > float(limits.max))
        jax.debug.callback(seen.append, size.max(where=is_spoiled, initial=0))
        return bind(equation, operands)

    def run(leaves: Leaves, batch: Batch) -> None:
        rule = Rule(lambda equation: id(equation) in casts, watched)
        assert traced.jaxpr is not None
        evaluate(traced.jaxpr, rule, *leaves, *jax.tree.leaves(traced.arrived(batch)), jnp.int32(0))

    state.call(jax.jit(run), traced.split.sent(batch))
    jax.effects_barrier()
    return sorted(map(float, seen), reverse=True)
