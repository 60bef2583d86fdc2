"""How many steps go in one compiled call: the rule behind `steps_per_execution="auto"`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr, JaxprEqn

from adapters._jaxpr.analysis import calls_python, equations, has_effects, shape_of
from adapters._jaxpr.rewrite import has_other_layout

CALL_SECONDS = 0.1
"""How long a call should last: its overhead vanishes, and the bar and Ctrl-C stay prompt."""

_MOST_STEPS = 4096
_QUICK_SECONDS = 1e-3  # Python keeps ahead of an accelerator whose steps take longer than this.
_TRIPS = 16
_DISPATCH_SECONDS, _COMPILING_SECONDS = 1e-4, 1.0
_ASSUMED_WHILE_TRIPS = 10
# Rough rates: FLOPs per second, bytes per second, and seconds to start one operation.
_RATES = {"cpu": (2e11, 2e10, 1e-7)}
_ACCELERATOR_RATES = (2e13, 1e12, 2e-6)
# An accelerator starts a kernel for each of these, and for about one in ten other operations.
_KERNELS = ("dot_general", "conv_", "reduce_", "arg", "cum", "gather", "scatter", "sort", "top_k")


class CallPlan(NamedTuple):
    """`steps` run between two looks from Python: in compiled loops if `fused`, else singly.

    With `trips`, a loop has a length of at most that compiled in. An accelerator would otherwise
    wait at each step for the host to tell it whether to go on.
    """

    fused: bool
    steps: int
    reason: str
    trips: int | None = None
    seconds: float = 0  # An estimate for one step.

    def __str__(self) -> str:
        if not self.fused:
            return f"one step per compiled call: {self.reason}"
        most = min(self.steps, self.trips or self.steps)
        return f"up to {most:,} step{'s' * (most > 1)} per compiled call: {self.reason}"


EAGER = CallPlan(False, 1, "run_eagerly=True compiles nothing")


class Pace:
    """The `steps` of the next call: fewer than `most` if timing shows that Ctrl-C would wait.

    On a CPU the program is the same for any length, so this changes no bit.
    """

    def __init__(self, plan: CallPlan, most: int, timed: bool) -> None:
        self.steps = 1 if timed else most
        self._plan, self._most, self._timed = plan, most, timed
        self._rising, self.has_run = timed, False
        self._trips, self._wasted_seconds = 1, 0.0

    def expect(self, longest: int) -> None:
        """Choose the one length of loop that best fills calls of up to so many steps."""
        if self._plan.trips:
            self._trips = math.ceil(
                longest / math.ceil(longest / min(self._plan.trips, self._most))
            )
            self.steps = math.ceil(min(self.steps, self._most) / self._trips) * self._trips

    def loops(self, steps: int) -> Sequence[int | None]:
        """The length that is compiled into each loop of a call, or None for a loop of any length.

        The last may end in idle steps. Once those have cost as much as compiling another program
        would, leftover steps run singly.
        """
        if not self._plan.trips:
            return [None] if self._plan.fused else [1] * steps
        whole, left = divmod(steps, self._trips)
        waste = -steps % self._trips * self._plan.seconds - left * _DISPATCH_SECONDS
        self._wasted_seconds += max(waste, 0)
        runs_singly = waste > 0 and self._wasted_seconds > _COMPILING_SECONDS
        return [self._trips] * whole + ([1] * left if runs_singly else [self._trips] * bool(left))

    def is_trial(self, steps: int) -> bool:
        """Whether a call of this length must be waited for, to show how long it takes."""
        return self._rising and steps == self.steps < self._most

    def adjust(self, steps: int, seconds: float) -> None:
        compiled, self.has_run = self.has_run, True  # The first call was mostly compilation.
        if not (self._timed and compiled and steps == self.steps):
            return
        if self._rising:
            fitting = int(2 * CALL_SECONDS * steps / max(seconds, 1e-9))
            self.steps = max(1, min(self._most, fitting))
            self._rising = steps * 4 < self.steps
        elif seconds > 5 * CALL_SECONDS:
            self.steps = max(1, steps // 2)


def choose(
    jaxpr: ClosedJaxpr, platform: str, requested: int | str, large: bool = False
) -> CallPlan:
    """Decide from the traced step and the platform alone, so that every run decides alike.

    `large` is whether the step changes a state that is too large to copy.
    """
    seconds = _estimate(jaxpr, platform)
    return _plan(jaxpr, platform == "cpu", seconds, requested, large)._replace(seconds=seconds)


def _plan(
    jaxpr: ClosedJaxpr, is_cpu: bool, seconds: float, requested: int | str, large: bool
) -> CallPlan:
    steps = max(1, min(_MOST_STEPS, int(CALL_SECONDS / seconds)))
    reason = f"a step is estimated at {seconds * 1e6:,.0f} microseconds"
    if isinstance(requested, int):
        steps, reason = requested, f"steps_per_execution={requested}"
    if large and is_cpu:
        return CallPlan(False, steps, "in a loop, a CPU would hold all its gradients at once")
    # A loop of known length may end in an idle step, whose callbacks would still run.
    if not is_cpu and (calls_python(jaxpr) or any(map(has_effects, jaxpr.eqns))):
        return CallPlan(False, steps, "it calls Python")
    is_trapped = is_cpu and _slows_down_in_a_loop(jaxpr)
    gains = not is_trapped if is_cpu else seconds < _QUICK_SECONDS
    # On a CPU, a loop of one step gives the same bits as the longer loops that "auto" would run.
    if gains or (isinstance(requested, int) and requested > 1):
        return CallPlan(True, steps, reason, None if is_cpu else min(steps, _TRIPS))
    if is_trapped and requested == "auto":
        reason = "on a CPU, its convolutions would be much slower in a loop"
    return CallPlan(False, steps, reason)


def _slows_down_in_a_loop(jaxpr: ClosedJaxpr) -> bool:
    """Whether a convolution was out of the reach of `with_channels_last`, as in `shard_map`.

    One in a loop of the module's own is slow either way.
    """
    return any(
        has_other_layout(equation)
        and not any(outer.primitive.name in ("scan", "while") for outer in outers)
        for equation, outers in equations(jaxpr)
    )


def _estimate(jaxpr: ClosedJaxpr, platform: str) -> float:
    flop_rate, byte_rate, start = _RATES.get(platform, _ACCELERATOR_RATES)
    seconds = start
    for equation, outers in equations(jaxpr):
        written = sum(math.prod(shape_of(variable)) for variable in equation.outvars)
        # The compiler merges elementwise operations, so about one result in four is written.
        is_merged = platform != "cpu" and not equation.primitive.name.startswith(_KERNELS)
        cost = start / (10 if is_merged else 1) + _flops(equation) / flop_rate + written / byte_rate
        seconds += cost * _trips(outers)
    return seconds


def _trips(outers: tuple[JaxprEqn, ...]) -> int:
    """A `while` has no known length. Guessing low is safe: a call that proves slow is cut short."""
    trips = math.prod(e.params["length"] for e in outers if e.primitive.name == "scan")
    return trips * (_ASSUMED_WHILE_TRIPS if any(e.primitive.name == "while" for e in outers) else 1)


def _flops(equation: JaxprEqn) -> float:
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        depth = math.prod(shape_of(equation.invars[0])[axis] for axis in contracted)
    elif equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1]
        features = shape_of(kernel)[equation.params["dimension_numbers"].rhs_spec[0]]
        depth = math.prod(shape_of(kernel)) // max(features, 1)
    else:
        return 0
    return 2 * depth * math.prod(shape_of(equation.outvars[0]))
