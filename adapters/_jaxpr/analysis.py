"""Reading traced programs: the loop over their operations, and the analyses built on it."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import os
import re
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.added import collect
from adapters._core.contract import OutputStates
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, States, is_inexact, is_key

MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
REFS = ("new_ref", "get", "swap", "addupdate", "freeze")
VIEWS = ("reshape", "squeeze", "transpose", "slice", "broadcast_in_dim", "convert_element_type")
"""The operations that change only the shape or the dtype of their operand."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_OURS = (JAX_FOLDER, _PACKAGE + os.sep)
_RUNTIME = os.path.join(_PACKAGE, "_runtime", "")
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep

V = TypeVar("V")
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal
Nesting: TypeAlias = tuple[JaxprEqn, ...]
"""Operations that lie one inside the other."""
Operate: TypeAlias = Callable[[JaxprEqn, list[V]], Sequence[V]]
"""Gives an operation's results from its operands."""
Constant: TypeAlias = Callable[[Atom, Any], V]
"""Gives what stands for a literal or a constant, from its variable and its value."""
FlowRule: TypeAlias = Callable[[JaxprEqn, list[int]], int | None]
"""Gives one mark for an operation's results from its inputs' marks; None leaves that to `flow`."""


class Environment(Generic[V]):
    """What each variable of a program holds: an array, or what an analysis knows about one."""

    def __init__(
        self, program: AnyJaxpr, arguments: Iterable[V], constant: Constant[V] | None = None
    ) -> None:
        jaxpr, self._constant = opened(program), constant or (lambda atom, value: value)
        consts = itertools.zip_longest(jaxpr.constvars, getattr(program, "consts", ()))
        self._values = {variable: self._constant(variable, value) for variable, value in consts}
        self.write(jaxpr.invars, arguments)

    def read(self, atoms: Iterable[Atom]) -> list[V]:
        values, constant = self._values, self._constant
        return [constant(v, v.val) if isinstance(v, Literal) else values[v] for v in atoms]

    def write(self, names: Iterable[Var], values: Iterable[V]) -> None:
        self._values.update(zip(names, values, strict=True))

    def run(self, part: Iterable[JaxprEqn], step: Operate[V], results: Iterable[Atom]) -> list[V]:
        for equation in part:
            self.write(equation.outvars, step(equation, self.read(equation.invars)))
        return self.read(results)


def interpret(
    program: AnyJaxpr, arguments: Iterable[V], step: Operate[V], constant: Constant[V] | None = None
) -> list[V]:
    """A program's results, if `step` gives those of each of its outermost operations."""
    jaxpr = opened(program)
    return Environment(program, arguments, constant).run(jaxpr.eqns, step, jaxpr.outvars)


def opened(program: AnyJaxpr) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def shape_of(variable: Atom) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def programs_in(equation: JaxprEqn) -> list[AnyJaxpr]:
    """The programs directly inside an operation, with their constants."""
    values = (v for p in equation.params.values() for v in (p if isinstance(p, tuple) else [p]))
    return [value for value in values if isinstance(value, AnyJaxpr)]


def equations(jaxpr: AnyJaxpr, outer: Nesting = ()) -> Iterator[tuple[JaxprEqn, Nesting]]:
    """Every operation at any depth, with the operations that enclose it."""
    for equation in jaxpr.eqns:
        yield equation, outer
        for inner in programs_in(equation):
            yield from equations(inner, (*outer, equation))


def has_effects(equation: JaxprEqn) -> bool:
    """Whether an operation has side effects. Using a named axis is none, though JAX lists it."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects)


def is_callback(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ("pure_callback", "io_callback", "debug_callback")


def is_sampler(equation: JaxprEqn) -> bool:
    """Whether this is the call of a function of `jax.random`, such as `_normal`."""
    is_private = equation.primitive.name == "jit" and equation.params["name"].startswith("_")
    return (
        is_private
        and len(equation.outvars) == 1
        and any(is_key(v.aval) for v in equation.invars[:1])
    )


def calls_python(jaxpr: AnyJaxpr) -> bool:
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


def at_line(file: str, number: int) -> contextlib.AbstractContextManager[None]:
    """For `source_of`: what is traced in this block stands for a line that is not running."""
    return jax.named_scope(f"‹{file}:{number}›")  # noqa: RUF001


def source_of(nesting: Sequence[JaxprEqn]) -> str | None:
    """The innermost line of the user's own code, or failing that of a library other than ours."""
    library = None
    for equation in nesting:
        if lines := re.findall("‹(.*?)›", str(equation.source_info.name_stack)):  # noqa: RUF001
            return lines[-1]
        traceback: Any = equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            name = frame.file_name
            if name.startswith(_RUNTIME):
                break  # What lies further out is only the call of fit or inspect.
            if name.startswith((*_OURS, "<frozen")):
                continue
            if "site-packages" in name or "dist-packages" in name:
                library = library or f"{name.rpartition('-packages' + os.sep)[2]}:{frame.line_num}"
            elif not name.startswith(_STANDARD_LIBRARY):
                return f"{name}:{frame.line_num}"
    return library


def is_call(equation: JaxprEqn) -> bool:
    """Whether an operation just runs one program on its operands."""
    name, inner = equation.primitive.name, map(opened, programs_in(equation))
    is_named = name in ("jit", "shard_map") or name.startswith("remat") or name.endswith("call")
    counts = [(len(one.invars), len(one.outvars)) for one in inner]
    return is_named and counts == [(len(equation.invars), len(equation.outvars))]


def union(marks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, marks, 0)


def scan_counts(scan: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are fixed, and how many are carried: those keep their rank."""
    body = opened(scan.params["jaxpr"])
    end, carried = (
        sum(len(shape_of(a)) == len(shape_of(b)) for a, b in zip(*pair, strict=True))
        for pair in ((scan.invars, body.invars), (scan.outvars, body.outvars))
    )
    return end - carried, carried


def gathered_axes(gather: JaxprEqn) -> dict[int, int]:
    """The axes of a gather's result that come from its table, each with the table's axis."""
    numbers = gather.params["dimension_numbers"]
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    kept = (axis for axis in range(len(shape_of(gather.invars[0]))) if axis not in gone)
    return dict(zip(numbers.offset_dims, kept, strict=True))


def flow(jaxpr: AnyJaxpr, marks: Sequence[int], rule: FlowRule | None = None) -> list[int]:
    """Which inputs reach each result. A mark is a set of bits, and a value has its sources' bits.

    Where an operation is not understood, all its inputs count as reaching all its results. What
    is written to a Ref, or handed to an `io_callback`, counts as reaching all that is read so.
    """
    return _Flow(rule).settled(jaxpr, marks)


@dataclasses.dataclass
class _Flow:
    """One run of `flow`. With `constant`, literals and constants have marks too."""

    rule: FlowRule | None
    constant: Constant[int] | None = None
    stored: int = 0  # One mark for all Refs, since several names may stand for one.

    def settled(self, jaxpr: AnyJaxpr, marks: Sequence[int]) -> list[int]:
        """The results' marks. In a loop, a write also reaches the reads that stand before it."""
        while True:
            stored, results = self.stored, self._program(jaxpr, marks)
            if stored == self.stored:
                return results

    def _program(self, program: AnyJaxpr, marks: Sequence[int]) -> list[int]:
        return interpret(program, marks, self._operation, self.constant or (lambda *_: 0))

    def _operation(self, equation: JaxprEqn, given: list[int]) -> list[int]:
        name, is_reached = equation.primitive.name, any(given) or self.constant
        ruled = self.rule(equation, given) if self.rule and is_reached else None
        enters = ruled is None and (is_reached or equation.effects)
        if enters and (results := self._inside(equation, given)) is not None:
            return results
        mark = union(given) if ruled is None or not equation.outvars else ruled
        if has_effects(equation) and not name.startswith("debug"):
            self.stored |= 0 if name in ("new_ref", "get", "freeze") else mark
            mark |= self.stored
        return [mark] * len(equation.outvars)

    def _inside(self, equation: JaxprEqn, given: list[int]) -> list[int] | None:
        """The marks of the results of a call, branch or loop."""
        name, params, results = equation.primitive.name, equation.params, len(equation.outvars)
        if not (inner := programs_in(equation)):
            return None
        chosen = getattr(equation.invars[0], "val", None) if given else None
        if params.get("name") == "_where" and chosen is not None:
            return [given[1] if chosen else given[2]]
        if name == "cond":
            inner = inner if chosen is None else [inner[int(chosen)]]
            branches = [self._program(branch, given[1:]) for branch in inner]
            self.stored |= given[0] * has_effects(equation)
            return [union([given[0], *marks]) for marks in zip(*branches, strict=True)]
        if name == "while":
            fixed, start = params["cond_nconsts"], len(given) - results
            carried = self._loop(params["body_jaxpr"], given[fixed:], start - fixed, results)
            trips = union(self._program(params["cond_jaxpr"], given[:fixed] + carried))
            self.stored |= trips * has_effects(equation)
            return [mark | trips for mark in carried]
        if name == "scan":
            return self._loop(inner[0], given, *scan_counts(equation))
        return self._program(inner[0], given) if is_call(equation) else None

    def _loop(self, body: AnyJaxpr, given: list[int], start: int, count: int) -> list[int]:
        """The marks after any number of trips. `count` inputs from `start` on are carried."""
        while True:
            results, before = self._program(body, given), given[start : start + count]
            carried = list(map(operator.or_, before, results))
            if carried == before:
                return carried + results[count:]
            given = given[:start] + carried + given[start + count :]


# These give 0 if all their float operands are 0.
_LINEAR = (
    *VIEWS,
    *("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "cumsum", "reduce_window_sum"),
    *("concatenate", "stack", "split", "unstack", "pad", "rev", "real", "imag", "complex", "conj"),
    *("gather", "scatter", "scatter-add", "dynamic_slice", "dynamic_update_slice", "fft"),
    *("copy", "reduce_precision", "optimization_barrier", "sharding_constraint", "reshard"),
    *("psum", "psum_invariant", "pvary", *REFS),
)


def may_be_nonzero(jaxpr: ClosedJaxpr, given: Sequence[bool]) -> list[bool]:
    """For each float result, False if it is sure to be 0 when only the `given` inputs are not."""

    def constant(atom: Atom, value: Any) -> int:
        return int(is_inexact(atom.aval) and (not isinstance(atom, Literal) or np.any(value)))

    def rule(equation: JaxprEqn, marks: list[int]) -> int | None:
        name, are_inexact = equation.primitive.name, [is_inexact(v.aval) for v in equation.invars]
        if name in ("cond", "scan", "while") or is_call(equation):
            return None
        if equation.outvars and not any(is_inexact(v.aval) for v in equation.outvars):
            return 0
        if name in ("mul", *MATMULS):
            return int(all(itertools.compress(marks, are_inexact)))
        if name == "div":
            return marks[0]
        return union(marks) if name in _LINEAR and any(are_inexact) else 1

    return list(map(bool, _Flow(rule, constant).settled(jaxpr, given)))


_COPIES = ("convert_element_type", "copy", "stage", "broadcast_in_dim", "slice", "squeeze")


def state_use(call: Callable[[States], OutputStates], states: States) -> tuple[set[str], set[str]]:
    """The paths of the states that reach the outputs, and of those that the call changes."""

    def traced(states: States) -> PyTree:
        with collect() as added:
            out = call(states)
        return out.states, out.preds, added

    def computed(equation: JaxprEqn, marks: list[int]) -> int | None:
        is_copy = equation.primitive.name in _COPIES or programs_in(equation)
        return None if is_copy else union(marks) | 1

    bits = {path: 2 << place for place, path in enumerate(by_path(states))}
    marks = flow(jax.make_jaxpr(traced)(states), list(bits.values()), computed)
    outputs = union(marks[len(bits) :])
    written = {path for path, mark in zip(bits, marks, strict=False) if mark != bits[path]}
    return {path for path in bits if outputs & bits[path]}, written


# Which results of a traced call are probabilities, as after a softmax or a sigmoid.
#
# Each value gets the interval that it lies in whatever the inputs and weights. Logits have no
# bounds, so a result that cannot leave 0..1 is a probability, however the module spells that.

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


def taken_for_logits(jaxpr: ClosedJaxpr) -> Nesting | None:
    """Where one of Optax's cross-entropies starts on probabilities, if anywhere."""
    found: list[Nesting] = []
    _intervals(jaxpr, (), found)
    return next(filter(_is_in_cross_entropy, found), None)


def _is_in_cross_entropy(nesting: Nesting) -> bool:
    sources: list[Any] = [equation.source_info for equation in nesting]
    if any("transpose" in str(source.name_stack) for source in sources):
        return False  # A backward pass keeps the names, but has other operands.
    frames = (frame for source in sources if source.traceback for frame in source.traceback.frames)
    return any("optax" in f.file_name and "cross_entropy" in f.function_name for f in frames)


def _intervals(
    program: AnyJaxpr, given: Sequence[_Interval], squashed: list[Nesting], outer: Nesting = ()
) -> list[_Interval]:
    """Those of the results. Each start of a softmax or sigmoid of probabilities is `squashed`."""

    def constant(atom: Atom, value: Any) -> _Interval:
        is_number = isinstance(atom, Literal) and not shape_of(atom) and not np.iscomplexobj(value)
        return _Interval(float(value), float(value)) if is_number else _ANY

    def step(equation: JaxprEqn, operands: list[_Interval]) -> list[_Interval]:
        name, nesting = equation.primitive.name, (equation, *outer)
        inner = programs_in(equation)
        if _SQUASHING.search(str(equation.params.get("name", name))) and operands[0].is_probability:
            squashed.append(nesting)
        if name == "cond":
            branches = (_intervals(branch, operands[1:], squashed, nesting) for branch in inner)
            return list(map(_hull, zip(*branches, strict=True)))
        if name == "scan" or is_call(equation):
            return _intervals(inner[0], () if name == "scan" else operands, squashed, nesting)
        return [_result(equation, operands)] * len(equation.outvars)

    return interpret(program, given or [_ANY] * len(opened(program).invars), step, constant)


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


# Named parts of a step, whose outlines tell a resumed run what has changed.

_MARK = re.compile(r"«(.*?)»")
_LARGEST_ARRAY = 4096


class Outline(NamedTuple):
    """The distinct numbers in a part, and a checksum of its operations and their use of those."""

    numbers: list[str]
    checksum: int


def part(name: str) -> contextlib.AbstractContextManager[None]:
    """Mark what is traced in this block. Profilers show the name too."""
    return jax.named_scope(f"«{name}»")


def within(jaxpr: ClosedJaxpr, name: str) -> set[int]:
    """The `id` of each operation in the part of this name."""
    return {id(e) for e, outers in equations(jaxpr) if name in marks_of((*outers, e))}


def parts(jaxpr: AnyJaxpr) -> list[str]:
    """The names of the marked parts, in the order of their first operations."""
    return list(dict.fromkeys(name for e, _ in equations(jaxpr) for name in marks_of([e])))


def marks_of(nesting: Iterable[JaxprEqn]) -> list[str]:
    return _MARK.findall("/".join(str(equation.source_info.name_stack) for equation in nesting))


def outlines(jaxpr: ClosedJaxpr) -> dict[str, Outline]:
    """The outline of each marked part that bears on training."""
    arrays = {id(name): a for name, a in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)}
    found: dict[str, tuple[collections.Counter[str], set[str]]] = {}
    outer: set[str] = set()
    for equation, outers in equations(jaxpr):
        marks = marks_of((*outers, equation))
        if not marks or any(mark.startswith("metric") for mark in marks):
            continue
        if equation.primitive.name == "add_any":  # Which term's gradient is added to which other.
            continue
        outer.update(mark for mark in marks if mark.startswith("optimizer") and mark != marks[-1])
        numbers, rest = found.setdefault(marks[-1], (collections.Counter(), set()))
        rest.add(equation.primitive.name)
        if any(_is_of(v.aval, np.unsignedinteger, jax.dtypes.prng_key) for v in equation.outvars):
            continue  # Seeds may vary by process.
        for operand in equation.invars:
            value: Any = operand.val if isinstance(operand, Literal) else arrays.get(id(operand))
            is_small = value is not None and np.size(value) <= _LARGEST_ARRAY
            if is_small and _is_of(operand.aval, np.floating, np.signedinteger):
                numbers[f"{_summary(value) if np.ndim(value) else float(value):.6g}"] += 1
    # An optimizer that calls the loss has the batch's size among its numbers, so it is told apart.
    return {
        "loss-calling " * (name in outer) + name: _outline(*part) for name, part in found.items()
    }


def _outline(numbers: collections.Counter[str], operations: set[str]) -> Outline:
    # The counts tell a weight decay of 0.1 from one of 0.001, though Adam has both numbers.
    ordered = sorted(numbers, key=lambda number: np.nan_to_num(float(number)))
    uses = sorted(operations), [numbers[number] for number in ordered]
    return Outline(ordered, zlib.crc32(str(uses).encode()))


def _summary(array: Any) -> float:
    """A number that follows an array's values and their order. A checksum would follow rounding."""
    values = np.nan_to_num(np.asarray(array, float).ravel(), posinf=1, neginf=-1)
    return float(np.sum((abs(values) + values / 2) * np.linspace(1, 2, len(values))))


def _is_of(array: Any, *kinds: Any) -> bool:
    return hasattr(array, "dtype") and any(jax.dtypes.issubdtype(array.dtype, k) for k in kinds)
