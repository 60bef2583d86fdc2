"""Refuses inputs that 16 bits would spoil, as read from a traced step and its first batch."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._core.batch import Batch, count_rows
from adapters._core.jaxprs import PRODUCTS, flow
from adapters._core.paths import by_path
from adapters._core.rewriting import Rule, Values, bind, evaluate
from adapters._runtime.live_state import Leaves, LiveState
from adapters._runtime.programs import Program
from adapters._runtime.traced import Traced

_ENOUGH_ROWS = 8


class PrecisionChecks:
    """Looks at a model's inputs, until a batch with enough rows to judge by has passed."""

    def __init__(self, precision: str | None, processes: int) -> None:
        is_half = precision in ("bfloat16", "float16")
        self._dtype = jnp.dtype(precision) if is_half and processes == 1 else None

    def check(self, program: Program, state: LiveState, batch: Batch) -> None:
        if self._dtype is not None:
            _check_inputs(program.traced, state, batch, self._dtype)
            self._dtype = None if count_rows(batch) >= _ENOUGH_ROWS else self._dtype


def _check_inputs(traced: Traced[Any], state: LiveState, batch: Batch, dtype: np.dtype) -> None:
    """Only values show which columns meet a product, so the step is run as far as the first."""
    inputs, jaxpr = by_path(Batch(batch.x)), traced.jaxpr
    at_risk = {path: _at_risk(np.asarray(leaf), dtype) for path, leaf in inputs.items()}
    if not any(marks := [int(len(at_risk.get(path, ())) > 0) for path in by_path(batch)]):
        return
    if jaxpr is None:
        with contextlib.suppress(Exception):  # An eager module may read its values in Python.
            jaxpr = traced.again(traced.batch_shapes).jaxpr
    casts = _first_casts(jaxpr, [0] * len(state.paths) + marks + [0], dtype) if jaxpr else ()
    if jaxpr is None or not casts:
        return
    sizes, seen = np.unique(np.concatenate(list(at_risk.values()))), [np.float32(0)]

    def watched(equation: JaxprEqn, operands: Values) -> Values:
        size = jnp.abs(jnp.asarray(operands[0], jnp.float32))
        is_at_risk = jnp.isin(size, sizes, method="binary_search")
        jax.debug.callback(seen.append, size.max(where=is_at_risk, initial=0))
        return bind(equation, operands)

    def run(leaves: Leaves, batch: Batch) -> None:
        rule = Rule(lambda equation: id(equation) in casts, watched)
        evaluate(jaxpr, rule, *leaves, *jax.tree.leaves(traced.arrived(batch)), jnp.int32(0))

    state.call(jax.jit(run), traced.split.sent(batch))
    jax.effects_barrier()
    value = max(map(float, seen))
    for path in (path for path, values in at_risk.items() if value in values):
        rounded = float(jnp.asarray(value).astype(dtype))
        other = f"If that does no harm, round them yourself: x.astype(jnp.{dtype}).astype(float)."
        other = "Or pass precision='bfloat16'." if np.isinf(rounded) else other
        raise ValueError(
            f"{path} holds {value:.10g}, which reaches a matrix product unscaled, where "
            f"{dtype} makes it {rounded:.10g}. Standardize such features first, as in "
            f"x = (x - x.mean(0)) / x.std(0), or give that layer precision='highest'. {other}"
        )


def _at_risk(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """For each column that would be spoiled, the size of its largest value that changes.

    That is one that overflows, or one of whole numbers, such as years, whose differences rounding
    blurs. Other numbers may lie close together only because the batch is a stretch of a series.
    """
    if array.dtype.kind not in "fiu" or array.itemsize == 1 or not array.size:
        return np.empty(0)
    columns = array.astype(np.float32).reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    with np.errstate(all="ignore"):
        errors = columns.astype(dtype).astype(np.float32) - columns
        noise, spread = np.sqrt(np.square(errors).mean(0)), columns.std(0, np.float64)
    share = 0.02 if len(columns) >= _ENOUGH_ROWS else 0.5  # A few values may be close by chance.
    is_blurred = (columns == np.floor(columns)).all(0) & (spread > 0) & (noise > share * spread)
    largest = np.abs(columns).max(0, where=np.abs(errors) > 0, initial=0)
    return largest[is_blurred | np.isinf(errors).any(0)]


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
