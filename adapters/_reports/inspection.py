"""The largest arrays of a traced step, and what the compiler expects it to cost."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from adapters._core.compat import jaxprs_in_params
from adapters._core.jaxprs import equations, source_of

_SHOWN = 10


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
            f"{_table(self.arrays[:_SHOWN])}\n\n"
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
        f"{error}\n\n{_table(intermediates(jaxpr)[:5])}\n\n"
        "Lower batch_size (accumulate_steps keeps the gradient the same), or try remat, precision "
        "or sharding. model.inspect(x, y) gives the full report without running anything."
    )


def intermediates(jaxpr: Any) -> list[Intermediate]:
    """The arrays that a program computes, largest first, once for each shape and place."""
    found: dict[Any, Intermediate] = {}
    for equation, outers in equations(jaxpr):
        operation = equation.primitive.name
        if list(jaxprs_in_params(equation.params)) and operation != "scan":
            continue  # Its results are listed where they are made; only a scan stacks new ones.
        for variable in equation.outvars:
            aval: Any = variable.aval
            if not getattr(aval, "shape", ()):
                continue
            source = source_of([equation, *reversed(outers)]) or "the training step"
            inside = tuple(o.primitive.name for o in outers if o.primitive.name != "jit")
            size = math.prod(aval.shape) * aval.dtype.itemsize
            array = Intermediate(aval.shape, str(aval.dtype), size, operation, source, inside)
            found.setdefault((array.shape, array.dtype, source, inside), array)
    return sorted(found.values(), key=lambda array: -array.bytes)


def _size(count: float) -> str:
    unit = min(int(math.log2(max(count, 1)) // 10), 5)
    value = count / 1024**unit
    digits = 0 if unit == 0 or value >= 100 else 1
    return f"{value:.{digits}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[unit]}"


def _table(arrays: list[Intermediate]) -> str:
    rows = [("size", "array", "operation", "where")]
    for array in arrays:
        inside = f" in {' > '.join(array.inside)}" if array.inside else ""
        shape = f"{array.dtype}{list(array.shape)}"
        rows.append((_size(array.bytes), shape, array.operation + inside, array.source))
    a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
    lines = [f"  {size:>{a}}  {shape:<{b}}  {op:<{c}}  {where}" for size, shape, op, where in rows]
    title = "Largest intermediate arrays, as traced (the compiler may merge some away):"
    return "\n".join([title, *lines])
