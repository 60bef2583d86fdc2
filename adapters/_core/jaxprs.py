"""Reading traced programs."""

import functools
import operator
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import jaxprs_in_params

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
VIEWS = ("reshape", "squeeze", "transpose", "slice", "broadcast_in_dim", "convert_element_type")
"""The operations that change only the shape or the dtype of their operand."""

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


def last_operation(jaxpr: Jaxpr, variable: Var | Literal) -> JaxprEqn | None:
    """The operation that computes a value, looking through calls and changes of shape or dtype."""
    for equation in reversed(jaxpr.eqns):
        place = next((i for i, out in enumerate(equation.outvars) if out is variable), None)
        if place is None:
            continue
        inner = list(jaxprs_in_params(equation.params))
        if len(inner) == 1 and len(inner[0].outvars) == len(equation.outvars):
            return last_operation(inner[0], inner[0].outvars[place])
        if equation.primitive.name not in VIEWS:
            return equation
        variable = equation.invars[0]
    return None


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

    Where an operation is not understood, all its inputs count as reaching all its results.
    """
    jaxpr = opened(jaxpr)
    marked = {id(variable): mark for variable, mark in zip(jaxpr.invars, marks, strict=True)}
    for equation in jaxpr.eqns:
        given = [marked.get(id(variable), 0) for variable in equation.invars]
        if not any(given):
            continue
        ruled = rule(equation, given) if rule else None
        results = _through(equation, given, rule) if ruled is None else [ruled]
        for place, variable in enumerate(equation.outvars):
            marked[id(variable)] = results[place % len(results)]
    return [marked.get(id(variable), 0) for variable in jaxpr.outvars]


def union(marks: Sequence[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def scan_counts(scan: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried: those keep their rank."""
    [body] = jaxprs_in_params(scan.params)
    pairs = (scan.invars, body.invars), (scan.outvars, body.outvars)
    end, carried = (sum(map(_same_rank, *pair)) for pair in pairs)
    return end - carried, carried


def _through(equation: JaxprEqn, given: list[int], rule: Rule | None) -> list[int]:
    """The mark of each result of an operation, or one mark for all."""
    name, params, results = equation.primitive.name, equation.params, len(equation.outvars)
    inner = list(jaxprs_in_params(params))
    chosen = equation.invars[0].val if isinstance(equation.invars[0], Literal) else None
    if params.get("name") == "_where" and chosen is not None:
        return [given[1] if chosen else given[2]]
    if name == "cond":
        inner = inner if chosen is None else [inner[int(chosen)]]
        branches = [flow(branch, given[1:], rule) for branch in inner]
        return [union([given[0], *marks]) for marks in zip(*branches, strict=True)]
    if name == "while":
        fixed, start = params["cond_nconsts"], len(given) - results
        carried = _repeated(params["body_jaxpr"], given[fixed:], start - fixed, results, rule)
        trips = union(flow(params["cond_jaxpr"], given[:fixed] + carried, rule))
        return [mark | trips for mark in carried]
    if len(inner) != 1 or (len(inner[0].invars), len(inner[0].outvars)) != (len(given), results):
        return [union(given)]
    if name == "scan":
        return _repeated(inner[0], given, *scan_counts(equation), rule)
    is_call = name in ("jit", "shard_map") or name.startswith("remat") or "call" in name
    return flow(inner[0], given, rule) if is_call else [union(given)]


def _repeated(
    body: Jaxpr | ClosedJaxpr, given: list[int], start: int, count: int, rule: Rule | None
) -> list[int]:
    """The marks after any number of trips. `count` inputs from `start` on are the first results."""
    while True:
        results, before = flow(body, given, rule), given[start : start + count]
        carried = list(map(operator.or_, before, results))
        if carried == before:
            return carried + results[count:]
        given = given[:start] + carried + given[start + count :]


def _same_rank(a: Var | Literal, b: Var | Literal) -> bool:
    return len(shape_of(a)) == len(shape_of(b))
