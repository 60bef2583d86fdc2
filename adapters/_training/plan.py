"""How many steps go in one compiled call: the rule behind `steps_per_execution="auto"`."""

import math
from typing import Any, NamedTuple

from adapters._core.jaxprs import equations

CALL_SECONDS = 0.1
"""How long a call should last: its overhead vanishes, and the bar and Ctrl-C stay prompt."""

_MOST_STEPS = 4096
_ASSUMED_WHILE_TRIPS = 100
# Rough rates: FLOPs per second, bytes per second, and seconds to start one operation.
_RATES = {"cpu": (5e10, 2e10, 1e-7)}
_ACCELERATOR_RATES = (2e13, 1e12, 2e-6)


class Plan(NamedTuple):
    """`steps` run between two looks from Python: in one compiled loop if `fused`, else singly."""

    fused: bool
    steps: int
    reason: str

    def __str__(self) -> str:
        if not self.fused:
            return f"one step per compiled call: {self.reason}"
        return f"up to {self.steps:,} steps per compiled call: {self.reason}"


EAGER = Plan(False, 1, "run_eagerly=True compiles nothing")


def choose(jaxpr: Any, platform: str, requested: int | str) -> Plan:
    """Decide from the traced step and the platform alone, so that every run decides alike."""
    trapped = platform == "cpu" and _has_free_convolution(jaxpr)
    if isinstance(requested, int):
        # A loop of one step gives the same bits as the longer loops that "auto" would run.
        return Plan(requested > 1 or not trapped, requested, f"steps_per_execution={requested}")
    seconds = _estimate(jaxpr, platform)
    steps = max(1, min(_MOST_STEPS, int(CALL_SECONDS / seconds)))
    if trapped:
        return Plan(False, steps, "on a CPU, convolutions run several times slower inside a loop")
    return Plan(True, steps, f"a step is estimated at {seconds * 1e6:,.0f} microseconds")


def calls_python(jaxpr: Any) -> bool:
    """Whether the step runs Python code, which may raise at any time."""
    return any(
        e.primitive.name in ("pure_callback", "io_callback", "debug_callback")
        for e, _ in equations(jaxpr)
    )


def _has_free_convolution(jaxpr: Any) -> bool:
    """One that is inside a loop of the module's own is slow already, and loses nothing by ours."""
    return any(
        equation.primitive.name == "conv_general_dilated"
        and not any(outer.primitive.name in ("scan", "while") for outer in outers)
        for equation, outers in equations(jaxpr)
    )


def _estimate(jaxpr: Any, platform: str) -> float:
    flop_rate, byte_rate, start = _RATES.get(platform, _ACCELERATOR_RATES)
    seconds = start
    for equation, outers in equations(jaxpr):
        written = sum(_size(variable) for variable in equation.outvars)
        # The compiler merges elementwise operations, so about one result in four is written.
        cost = start + _flops(equation) / flop_rate + written / byte_rate
        seconds += cost * math.prod(map(_trips, outers))
    return seconds


def _trips(equation: Any) -> int:
    if equation.primitive.name == "scan":
        return equation.params["length"]
    return _ASSUMED_WHILE_TRIPS if equation.primitive.name == "while" else 1


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _flops(equation: Any) -> float:
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    elif equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1]
        features = kernel.aval.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        depth = _size(kernel) // max(features, 1)
    else:
        return 0
    return 2 * depth * _size(equation.outvars[0])
