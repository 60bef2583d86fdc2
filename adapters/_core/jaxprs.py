"""Reading traced programs."""

import functools
import itertools
import operator
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import jaxprs_in_params
from adapters._core.trees import is_inexact

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
REFS = ("new_ref", "get", "swap", "addupdate", "freeze")
VIEWS = ("reshape", "squeeze", "transpose", "slice", "broadcast_in_dim", "convert_element_type")
"""The operations that change only the shape or the dtype of their operand."""

# These give 0 if all their float operands are 0.
_LINEAR = (
    *VIEWS,
    *("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "cumsum", "reduce_window_sum"),
    *("concatenate", "stack", "split", "unstack", "pad", "rev", "real", "imag", "complex", "conj"),
    *("gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice", "fft"),
    *("copy", "reduce_precision", "optimization_barrier", "sharding_constraint", "reshard"),
    *("psum", "psum_invariant", "pvary", *REFS),
)

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = (os.path.dirname(jax.__file__) + os.sep, _PACKAGE + os.sep)
_STEP_FILE = os.path.join(_PACKAGE, "_runtime", "traced.py")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep

Rule = Callable[[JaxprEqn, list[int]], int | None]
"""Gives one mark for an operation's results from its inputs' marks; None leaves that to `flow`."""


def opened(program: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def shape_of(variable: Var | Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def variables(atoms: Iterable[Var | Literal]) -> Iterator[Var]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def equations(
    jaxpr: Jaxpr | ClosedJaxpr, outer: tuple[JaxprEqn, ...] = ()
) -> Iterator[tuple[JaxprEqn, tuple[JaxprEqn, ...]]]:
    """Every operation at any depth, with the operations that enclose it."""
    for equation in jaxpr.eqns:
        yield equation, outer
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner, (*outer, equation))


def has_effects(equation: JaxprEqn) -> bool:
    """Whether an operation has side effects. Using a named axis is none, though JAX lists it."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def is_callback(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("pure_callback", "io_callback", "debug_callback")


def calls_python(jaxpr: ClosedJaxpr) -> bool:
    """Whether the step runs Python code, which may raise at any time."""
    return any(is_callback(equation) for equation, _ in equations(jaxpr))


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """The program without the outermost operations that neither give a result nor have effects."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(id(result) in needed for result in equation.outvars):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return jaxpr.replace(eqns=kept[::-1])


def source_of(chain: Sequence[JaxprEqn]) -> str | None:
    """The innermost line of the user's own code, or failing that of a library other than ours."""
    library = None
    for equation in chain:
        traceback: Any = equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            name = frame.file_name
            if name == _STEP_FILE:
                break  # What lies further out is only the call of fit or inspect.
            if name.startswith((*_OURS, "<frozen")):
                continue
            if "site-packages" in name or "dist-packages" in name:
                library = library or f"{name.rpartition('-packages' + os.sep)[2]}:{frame.line_num}"
            elif not name.startswith(_STANDARD_LIBRARY):
                return f"{name}:{frame.line_num}"
    return library


def flow(jaxpr: Jaxpr | ClosedJaxpr, marks: Sequence[int], rule: Rule | None = None) -> list[int]:
    """Which inputs reach each result. A mark is a set of bits, and a value has its sources' bits.

    Where an operation is not understood, all its inputs count as reaching all its results. What
    is written to a Ref, or handed to an `io_callback`, counts as reaching all that is read so.
    """
    return _Flow(rule).settled(jaxpr, marks)


def may_be_nonzero(jaxpr: ClosedJaxpr, given: Sequence[bool]) -> list[bool]:
    """For each float result, False if it is sure to be 0 when only the `given` inputs are not."""

    def of_constant(atom: Var | Literal) -> int:
        return int(_is_inexact(atom) and (not isinstance(atom, Literal) or np.any(atom.val)))

    def rule(equation: JaxprEqn, marks: list[int]) -> int | None:
        name = equation.primitive.name
        if name in ("cond", "scan", "while") or is_call(equation):
            return None
        if equation.outvars and not any(map(_is_inexact, equation.outvars)):
            return 0
        if name in ("mul", *PRODUCTS):
            return int(all(itertools.compress(marks, map(_is_inexact, equation.invars))))
        if name == "div":
            return marks[0]
        return union(marks) if name in _LINEAR and any(map(_is_inexact, equation.invars)) else 1

    return list(map(bool, _Flow(rule, of_constant).settled(jaxpr, given)))


def is_call(equation: JaxprEqn) -> bool:
    """Whether an operation just runs one program on its operands."""
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    is_named = name in ("jit", "shard_map") or name.startswith("remat") or name.endswith("call")
    counts = [(len(one.invars), len(one.outvars)) for one in inner]
    return is_named and counts == [(len(equation.invars), len(equation.outvars))]


def union(marks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def scan_counts(scan: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried: those keep their rank."""
    [body] = jaxprs_in_params(scan.params)
    pairs = (scan.invars, body.invars), (scan.outvars, body.outvars)
    end, carried = (sum(map(_same_rank, *pair)) for pair in pairs)
    return end - carried, carried


class _Flow:
    """One run of `flow`. With `of_constant`, literals and constants have marks too."""

    def __init__(
        self, rule: Rule | None, of_constant: Callable[[Var | Literal], int] | None = None
    ) -> None:
        self._rule, self._of_constant = rule, of_constant
        self._stored = 0  # One mark for all Refs, since several names may stand for one.

    def settled(self, jaxpr: Jaxpr | ClosedJaxpr, marks: Sequence[int]) -> list[int]:
        """The results' marks. In a loop, a write also reaches the reads that stand before it."""
        while True:
            stored, results = self._stored, self._program(jaxpr, marks)
            if stored == self._stored:
                return results

    def _program(self, closed: Jaxpr | ClosedJaxpr, marks: Sequence[int]) -> list[int]:
        jaxpr, of_constant = opened(closed), self._of_constant
        marked = {id(variable): mark for variable, mark in zip(jaxpr.invars, marks, strict=True)}

        def read(atoms: Sequence[Var | Literal]) -> list[int]:
            return [marked.get(id(v), of_constant(v) if of_constant else 0) for v in atoms]

        for equation in jaxpr.eqns:
            given = read(equation.invars)
            if any(given) or of_constant or equation.effects:
                results = self._operation(equation, given)
                for place, variable in enumerate(equation.outvars):
                    marked[id(variable)] = results[place % len(results)]
        return read(jaxpr.outvars)

    def _operation(self, equation: JaxprEqn, given: list[int]) -> list[int]:
        """The mark of each result of an operation, or one mark for all."""
        is_asked = any(given) or self._of_constant
        ruled = self._rule(equation, given) if self._rule and is_asked else None
        if ruled is None and (results := self._inside(equation, given)) is not None:
            return results
        mark = union(given) if ruled is None or not equation.outvars else ruled
        if not has_effects(equation) or equation.primitive.name.startswith("debug"):
            return [mark]
        if equation.primitive.name not in ("new_ref", "get", "freeze"):
            self._stored |= mark
        return [mark | self._stored]

    def _inside(self, equation: JaxprEqn, given: list[int]) -> list[int] | None:
        """The marks of the results of a call, branch or loop."""
        name, params, results = equation.primitive.name, equation.params, len(equation.outvars)
        if not (inner := list(jaxprs_in_params(params))):
            return None
        chosen = getattr(equation.invars[0], "val", None) if given else None
        if params.get("name") == "_where" and chosen is not None:
            return [given[1] if chosen else given[2]]
        if name == "cond":
            inner = inner if chosen is None else [inner[int(chosen)]]
            branches = [self._program(branch, given[1:]) for branch in inner]
            self._stored |= given[0] * has_effects(equation)
            return [union([given[0], *marks]) for marks in zip(*branches, strict=True)]
        if name == "while":
            fixed, start = params["cond_nconsts"], len(given) - results
            carried = self._loop(params["body_jaxpr"], given[fixed:], start - fixed, results)
            trips = union(self._program(params["cond_jaxpr"], given[:fixed] + carried))
            self._stored |= trips * has_effects(equation)
            return [mark | trips for mark in carried]
        if name == "scan":
            return self._loop(inner[0], given, *scan_counts(equation))
        return self._program(inner[0], given) if is_call(equation) else None

    def _loop(
        self, body: Jaxpr | ClosedJaxpr, given: list[int], start: int, count: int
    ) -> list[int]:
        """The marks after any number of trips. `count` inputs from `start` on are carried."""
        while True:
            results, before = self._program(body, given), given[start : start + count]
            carried = list(map(operator.or_, before, results))
            if carried == before:
                return carried + results[count:]
            given = given[:start] + carried + given[start + count :]


def _is_inexact(atom: Var | Literal) -> bool:
    return is_inexact(atom.aval)


def _same_rank(a: Var | Literal, b: Var | Literal) -> bool:
    return len(shape_of(a)) == len(shape_of(b))
