"""How many bytes a traced program holds as it runs, and the report of `Model.inspect`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import AnyJaxpr, Atom, equations, variables

_SYMBOLIC_LENGTH = 32  # Stands for an axis of any length, such as an exported model's batch.
_SHOWN = 10


def length_of(axis: Any) -> int:
    return _SYMBOLIC_LENGTH if jax.export.is_symbolic_dim(axis) else int(axis)


def size_of(variable: Var) -> int:
    array: Any = variable.aval
    is_array = hasattr(array, "dtype")
    return math.prod(map(length_of, array.shape)) * array.dtype.itemsize if is_array else 0


def live_bytes(
    operations: Sequence[JaxprEqn], results: Sequence[Atom] = (), size: Callable[..., int] = size_of
) -> list[int]:
    """For each place among the operations, the bytes that are made before it and needed after."""
    last_read = {v: place for place, e in enumerate(operations) for v in variables(e.invars)}
    last_read |= dict.fromkeys(variables(results), len(operations))
    changes = [0] * (len(operations) + 2)
    for place, equation in enumerate(operations):
        for variable in filter(last_read.__contains__, equation.outvars):
            changes[place + 1] += size(variable)
            changes[last_read[variable] + 1] -= size(variable)
    return list(itertools.accumulate(changes[:-1]))


def peak_bytes(program: AnyJaxpr) -> int:
    """The most that a program holds beside its arguments, if the compiler merged nothing."""
    jaxpr = analysis.without_dead_code(analysis.opened(program))

    def own(equation: JaxprEqn) -> int:
        inside = map(peak_bytes, analysis.programs_in(equation))
        return max([sum(map(size_of, equation.outvars)), *inside])

    pairs = zip(live_bytes(jaxpr.eqns, jaxpr.outvars), jaxpr.eqns, strict=False)
    return max((live + own(equation) for live, equation in pairs), default=0)


def split_after(closed: ClosedJaxpr, selects: Callable[[JaxprEqn], bool]) -> tuple[Jaxpr, Jaxpr]:
    """Two programs that do the work of one, with all the selected operations in the first.

    Both take its constants and arguments. The second also takes the results of the first, which
    are as few bytes as they can be.
    """

    def cost(variable: Var) -> int:  # A `Ref` cannot go from one program to the next.
        return size_of(variable) if isinstance(variable.aval, jax.core.ShapedArray) else 2**62

    jaxpr = analysis.without_dead_code(closed.jaxpr)
    selected = {id((*outer, e)[0]) for e, outer in equations(jaxpr) if selects(e)}
    earliest = max((i + 1 for i, e in enumerate(jaxpr.eqns) if id(e) in selected), default=0)
    live = live_bytes(jaxpr.eqns, jaxpr.outvars, cost)
    place = min(range(earliest, len(live)), key=live.__getitem__)
    before, after = jaxpr.eqns[:place], jaxpr.eqns[place:]
    needed = {*variables(jaxpr.outvars), *(v for e in after for v in variables(e.invars))}
    crossing = [v for equation in before for v in equation.outvars if v in needed]
    first = jaxpr.replace(eqns=before, outvars=crossing)
    return first, jaxpr.replace(eqns=after, invars=[*jaxpr.invars, *crossing])


class Intermediate(NamedTuple):
    """One array that a step computes."""

    shape: tuple[int, ...]
    dtype: str
    bytes: int
    operation: str
    source: str
    inside: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    """What `Model.inspect` found; print it to read it.

    Attributes:
        arrays: The intermediate arrays, largest first, each with `shape`, `dtype`, `bytes`,
            `operation`, `source` (file and line) and `inside` (the enclosing loops and calls).
        memory: The compiler's estimates in bytes: "arguments", "outputs" and "temporaries".
        flops: The compiler's count of floating-point operations, with each loop's body once.
        plan: How `fit` would run the step.
        jaxpr: The traced step.
    """

    arrays: list[Intermediate]
    memory: dict[str, int]
    flops: float | None
    plan: str
    jaxpr: Any
    _trouble: str = ""

    def __str__(self) -> str:
        memory = ", ".join(f"{name} {_size(count)}" for name, count in self.memory.items())
        flops = "unknown" if self.flops is None else f"{self.flops:.3g}"
        return (
            f"{_largest_table(self.arrays[:_SHOWN])}\n\n"
            f"Compiler's memory estimate, per device: {memory or self._trouble or 'unknown'}\n"
            f"Compiler's FLOP estimate, each loop's body once: {flops}\n"
            f"Execution plan: {self.plan}"
        )

    def __repr__(self) -> str:
        largest = _size(self.arrays[0].bytes) if self.arrays else "none"
        return f"<Inspection of a training step; largest array: {largest}>"


def inspect(jaxpr: Any, lowered: jax.stages.Lowered, plan: str) -> Inspection:
    """Report on a traced step. It is compiled, but nothing is allocated or run."""
    arrays = intermediates(jaxpr)
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # An accelerator refuses what cannot fit.
        return Inspection(arrays, {}, None, plan, jaxpr, str(error).splitlines()[0])
    stats, cost = compiled.memory_analysis(), compiled.cost_analysis() or {}
    names = {"arguments": "argument", "outputs": "output", "temporaries": "temp"}
    memory = {k: getattr(stats, f"{v}_size_in_bytes") for k, v in names.items()} if stats else {}
    return Inspection(arrays, memory, cost.get("flops"), plan, jaxpr)


def out_of_memory(error: Exception, jaxpr: Any) -> str:
    """The message of an error for lack of memory, with the likely culprits."""
    if jaxpr is None:
        return str(error)
    return (
        f"{error}\n\n{_largest_table(intermediates(jaxpr)[:5])}\n\n"
        "Lower batch_size (accumulate_steps keeps the gradient the same), or try remat, precision "
        "or sharding. model.inspect(x, y) gives the full report without running anything."
    )


def intermediates(jaxpr: Any) -> list[Intermediate]:
    """The arrays that a program computes, largest first, once for each shape and place."""
    found: dict[Any, Intermediate] = {}
    for equation, outers in equations(jaxpr):
        operation = equation.primitive.name
        if analysis.programs_in(equation) and operation != "scan":
            continue  # Its results are listed where they are made; only a scan stacks new ones.
        for variable in filter(analysis.shape_of, equation.outvars):
            source = analysis.source_of([equation, *reversed(outers)]) or "the training step"
            inside = tuple(o.primitive.name for o in outers if o.primitive.name != "jit")
            aval: Any = variable.aval
            shape, dtype = aval.shape, str(aval.dtype)
            array = Intermediate(shape, dtype, size_of(variable), operation, source, inside)
            found.setdefault((shape, dtype, source, inside), array)
    return sorted(found.values(), key=lambda array: -array.bytes)


def _size(count: float) -> str:
    unit = min(int(math.log2(max(count, 1)) // 10), 5)
    value = count / 1024**unit
    digits = 0 if unit == 0 or value >= 100 else 1
    return f"{value:.{digits}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[unit]}"


def _largest_table(arrays: list[Intermediate]) -> str:
    rows = [("size", "array", "operation", "where")]
    for array in arrays:
        inside = f" in {' > '.join(array.inside)}" if array.inside else ""
        shape = f"{array.dtype}{list(array.shape)}"
        rows.append((_size(array.bytes), shape, array.operation + inside, array.source))
    a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
    lines = [f"  {size:>{a}}  {shape:<{b}}  {op:<{c}}  {where}" for size, shape, op, where in rows]
    title = "Largest intermediate arrays, as traced (the compiler may merge some away):"
    return "\n".join([title, *lines])
