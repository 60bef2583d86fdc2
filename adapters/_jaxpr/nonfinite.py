"""Running a program one operation at a time, to follow a NaN or an infinity back to its source."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import JaxprEqn

from adapters._core.trees import is_inexact
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import AnyJaxpr, Nesting
from adapters._jaxpr.rewrite import CUSTOM, bind, entered, is_control_flow


class Blame(NamedTuple):
    """Why a value is not finite.

    Attributes:
        source: The operation where that began, or nothing if it came with the batch.
        rows: The rows of the batch through which it came.
        is_nan: Or else it is only infinite, which a mask often is on purpose.
    """

    source: Nesting
    rows: frozenset[int]
    is_nan: bool


class _Value(NamedTuple):
    array: Any
    of_batch: bool = False
    blame: Blame | None = None


def blame_of(
    program: AnyJaxpr, arguments: Sequence[Any], of_batch: Sequence[bool], rows: int
) -> Blame | None:
    """That of the first result that is not finite. What a mask or a `where` drops is not blamed."""
    given = [
        _checked(array, True, [], (), rows) if is_data else _Value(array)
        for array, is_data in zip(arguments, of_batch, strict=True)
    ]
    return next((value.blame for value in _run(program, given, (), rows) if value.blame), None)


def _run(program: AnyJaxpr, given: list[_Value], outer: Nesting, rows: int) -> list[_Value]:
    """Like `interpret`, but it lets go of each array after its last use."""
    jaxpr = analysis.opened(program)
    values = analysis.Environment(program, given, lambda _, constant: _Value(constant))
    last = {v: equation for equation in jaxpr.eqns for v in analysis.variables(equation.invars)}
    last = {v: last[v] for v in last.keys() - {*analysis.variables(jaxpr.outvars)}}
    for equation in jaxpr.eqns:
        values.write(equation.outvars, _step(equation, values.read(equation.invars), outer, rows))
        used = [v for v in analysis.variables(equation.invars) if last.get(v) is equation]
        values.write(used, [_Value(None)] * len(used))
    return values.read(jaxpr.outvars)


def _step(equation: JaxprEqn, operands: list[_Value], outer: Nesting, rows: int) -> list[_Value]:
    nesting, of_batch = (equation, *outer), any(value.of_batch for value in operands)
    earlier = [value.blame for value in operands if value.blame]
    arrays = bind(equation, [value.array for value in operands])
    results = [_checked(array, of_batch, earlier, nesting, rows) for array in arrays]
    worst = max((v.blame.is_nan for v in results if v.blame), default=None)
    if worst is None or any(blame.is_nan >= worst for blame in earlier) or not _opens(equation):
        return results

    latest = earlier

    def run_inner(program: AnyJaxpr, *given: Any) -> list[Any]:
        """One call, or one trip of a loop. A value that is carried on keeps its blame."""
        nonlocal latest
        with jax.disable_jit(False):
            own = [_checked(array, of_batch, latest, nesting, rows) for array in given]
            found = _run(program, own, nesting, rows)
        latest = list(dict.fromkeys([*latest, *(value.blame for value in found if value.blame)]))
        return [value.array for value in found]

    given = [value.array for value in operands]
    if analysis.is_call(equation):
        run_inner(analysis.programs_in(equation)[0], *given)
    else:
        with jax.disable_jit():  # JAX's loops and branches then run in Python.
            entered(equation, run_inner, given)
    return [_checked(array, of_batch, latest, nesting, rows) for array in arrays]


def _opens(equation: JaxprEqn) -> bool:
    """Whether to look inside. JAX's own functions keep the lines of whoever first called them."""
    if equation.primitive.name not in ("jit", *CUSTOM):
        return is_control_flow(equation)
    defined = analysis.opened(analysis.programs_in(equation)[0]).debug_info.func_src_info
    return analysis.JAX_FOLDER not in (defined or "")


def _checked(array: Any, of_batch: bool, earlier: list[Blame], own: Nesting, rows: int) -> _Value:
    """The value, blamed on the `earlier` ones if there are any, and else on its `own` operation."""
    if not is_inexact(array):
        return _Value(array, of_batch)
    is_here = getattr(array, "is_fully_addressable", True)
    numbers = np.asarray(array if is_here else multihost_utils.process_allgather(array, tiled=True))
    if (is_finite := np.isfinite(numbers)).all():
        return _Value(array, of_batch)
    causes = [blame for blame in earlier if blame.is_nan] or earlier
    found = frozenset[int]().union(*(blame.rows for blame in causes))
    if of_batch and numbers.shape[:1] == (rows,):
        # Batch statistics spread one row's NaN to all, and a mask may drop some.
        here = frozenset(np.flatnonzero(~is_finite.reshape(rows, -1).all(1)).tolist())
        found = found & here or here
    source = causes[0].source if causes else own
    return _Value(array, of_batch, Blame(source, found, bool(np.isnan(numbers).any())))
