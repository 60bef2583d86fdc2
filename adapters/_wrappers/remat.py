"""`remat=`: cutting a traced call into segments, so that its backward pass holds the fewest bytes.

That pass holds the values that cross a cut, and what it recomputes of one segment at a time.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from adapters._core.contract import Adapter, Call
from adapters._core.paths import by_path
from adapters._core.trees import Params, States, is_inexact
from adapters._core.wrapper import Wrapper
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import MATMULS, VIEWS, AnyJaxpr, has_effects, opened, variables
from adapters._jaxpr.memory import length_of, live_bytes, size_of
from adapters._jaxpr.rewrite import Segment, Values, bind, retraced, run_segments
from adapters._wrappers.precision import Forward, Results, call_under

Policy = Callable[..., Any] | None
"""One of `jax.checkpoint_policies`, or None to recompute everything."""

# The operations that can be cut inside, and the parameter that holds their programs.
_BODIES = {"jit": "jaxpr", "remat2": "jaxpr", "scan": "jaxpr", "cond": "branches"}
# The compiler merges these into the operations that read them.
_FUSED = (*VIEWS, "add", "sub", "mul", "neg", "square", "integer_pow", "select_n", "stop_gradient")
_SCRATCH = 1.5  # A segment's backward pass needs about half as much again as it recomputes.
_NEXT_BUDGET = 0.85


class Remat(Wrapper):
    """Cuts the module's traced call into segments, and runs each under `jax.checkpoint`."""

    def __init__(self, inner: Adapter, policy: Any) -> None:
        if policy is not True and not callable(policy):
            raise ValueError(
                f"remat={policy!r} is not a valid choice. Choose from: False, True, or a policy "
                "from jax.checkpoint_policies."
            )
        super().__init__(inner)
        self._policy = policy

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        calling, frozen = self._get_calling(), self._info().frozen(params)
        leaves = by_path(params).items()
        trainable = {p: leaf for p, leaf in leaves if not (p in frozen or calling.is_frozen(p))}
        weights = list(trainable.values())

        def run(jaxpr: ClosedJaxpr) -> Values:
            return _best_plan(jaxpr).run(None if self._policy is True else self._policy, *weights)

        def cut(forward: Forward) -> Results:
            return retraced(forward, run, lambda: forward(*weights), weights)

        apply = self.inner.apply
        return call_under(cut, lambda p: apply(p, states, training, rng), params, trainable)

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: Remat(stage, self._policy) for name, stage in super().stages.items()}


class _Plan(NamedTuple):
    """A program in segments, with the bytes that cross its cuts and that its largest one needs.

    A segment is consecutive equations, or a single one with a plan for each program inside it.
    """

    program: AnyJaxpr
    segments: list[tuple[list[JaxprEqn], list["_Plan"]]]
    kept: int
    largest: int

    @property
    def peak(self) -> float:
        return self.kept + _SCRATCH * self.largest

    def run(self, policy: Policy, *arguments: Any) -> Values:
        segments = []
        for equations, bodies in self.segments:
            if bodies:
                segments.append(Segment(equations, functools.partial(_cut_inside, bodies, policy)))
                continue
            if pure := [equation for equation in equations if not has_effects(equation)]:
                segments.append(Segment(pure, around=lambda f: jax.checkpoint(f, policy=policy)()))
            # Effects follow the checkpoint, since JAX refuses most of them inside one.
            segments.append(Segment(list(filter(has_effects, equations))))
        return run_segments(self.program, arguments, segments)


def _cut_inside(plans: list[_Plan], policy: Policy, equation: JaxprEqn, operands: Values) -> Values:
    """Run a call, loop or branch with segments in it, and no checkpoint around it."""
    name = equation.primitive.name
    if name == "remat2":
        return plans[0].run(equation.params["policy"] or policy, *operands)
    inputs = [variable.aval for variable in opened(plans[0].program).invars]
    bodies = tuple(jax.make_jaxpr(functools.partial(plan.run, policy))(*inputs) for plan in plans)
    return bind(equation, operands, **{_BODIES[name]: bodies if name == "cond" else bodies[0]})


def _best_plan(closed: ClosedJaxpr) -> _Plan:
    """The plan that holds the fewest bytes, of those for ever smaller segments.

    It suits a gradient with respect to the program's arguments, or if it has none, its constants.
    """
    costs = _Costs(closed, closed.jaxpr.invars or closed.jaxpr.constvars)
    best = plan = costs.plan(budget := costs.size)
    while budget > costs.indivisible and plan.kept < best.peak:
        budget = max(int(min(budget, plan.largest) * _NEXT_BUDGET), costs.indivisible)
        plan = costs.plan(budget)
        best = min(best, plan, key=lambda one: one.peak)
    return best


class _Operation(NamedTuple):
    """An equation's part in `_Costs`, with those of the programs inside it."""

    size: int
    indivisible: int
    has_gradient: bool
    bodies: list["_Costs"]


class _Costs:
    """What a traced program makes, how long each value lives, and where gradients go.

    Attributes:
        size: The bytes that its backward pass needs if nothing is recomputed.
        indivisible: The most of those that belong to one operation, which no cut can lower.
        has_gradient: Whether a result depends on a differentiated value.
    """

    def __init__(self, program: AnyJaxpr, differentiated: Iterable[Var]) -> None:
        jaxpr = analysis.without_dead_code(opened(program))
        equations, reached = _views_last(jaxpr.eqns), set(differentiated)
        self._program, self._equations, self._live = program, equations, live_bytes(equations)
        self._operations = operations = [_operation(equation, reached) for equation in equations]
        self._made = {v: place for place, e in enumerate(equations) for v in e.outvars}
        self._reads = [[v for v in variables(e.invars) if v in self._made] for e in equations]
        self._bytes = {v: size_of(v) for read in self._reads for v in read}
        # An effect whose results are read afterwards needs a segment of its own.
        awaited = {*self._bytes, *variables(jaxpr.outvars)}
        self._alone = [has_effects(e) and not awaited.isdisjoint(e.outvars) for e in equations]
        self.size = sum(one.size for one in operations)
        self.indivisible = max((o.indivisible for o in operations if o.has_gradient), default=0)
        self.has_gradient = not reached.isdisjoint(variables(jaxpr.outvars))

    def plan(self, budget: int) -> _Plan:
        """The cheapest cuts that leave no segment above `budget` bytes, as far as there are any."""
        pairs = zip(self._operations, self._alone, strict=True)
        sizes = [budget + 1 if alone else operation.size for operation, alone in pairs]
        segments, crossing, inside, largest = [], set[Var](), 0, 0
        for start, end in itertools.pairwise(_cheapest_cuts(sizes, self._live, budget)):
            operations = self._operations[start:end]
            bodies = [body.plan(budget) for body in operations[0].bodies if sizes[start] > budget]
            segments.append((self._equations[start:end], bodies))
            if not any(operation.has_gradient for operation in operations):
                continue
            crossing |= {
                v for read in self._reads[start:end] for v in read if self._made[v] < start
            }
            if bodies:
                inside += _over_all_trips(self._equations[start], sum(body.kept for body in bodies))
                largest = max(largest, *(body.largest for body in bodies))
            else:
                gradients = max(self._live[start], self._live[end])
                largest = max(largest, gradients + sum(operation.size for operation in operations))
        kept = inside + sum(self._bytes[v] for v in crossing)
        return _Plan(self._program, segments, kept, largest)


def _operation(equation: JaxprEqn, reached: set[Var]) -> _Operation:
    """Weigh an equation, and add its results to the values that depend on a differentiated one."""
    name, given = (
        equation.primitive.name,
        [isinstance(v, Var) and v in reached for v in equation.invars],
    )
    if name in _BODIES:
        # A loop may carry one operand's gradient to any other. A branch's index is no input.
        given = [any(given)] * len(given) if name == "scan" else given[name == "cond" :]
        inner = analysis.programs_in(equation)
        bodies = [_Costs(body, itertools.compress(opened(body).invars, given)) for body in inner]
        size = _over_all_trips(equation, sum(body.size for body in bodies))
        indivisible = max(body.indivisible for body in bodies)
        has_gradient = any(body.has_gradient for body in bodies)
    else:
        bodies, has_gradient = [], any(given) and name != "stop_gradient"
        size = indivisible = sum(map(size_of, _held(equation, has_gradient)))
    if has_gradient:
        reached.update(v for v in equation.outvars if is_inexact(v.aval))
    return _Operation(size, indivisible, has_gradient, bodies)


def _held(equation: JaxprEqn, has_gradient: bool) -> Iterable[Var]:
    """The values that count towards a segment's size.

    A frozen matmul counts, or all the frozen layers would be recomputed with the next segment.
    """
    name = equation.primitive.name
    if has_gradient:
        return () if name in _FUSED else equation.outvars
    return variables([*equation.invars, *equation.outvars]) if name in MATMULS else ()


def _over_all_trips(equation: JaxprEqn, size: int) -> int:
    """The bytes that an operation keeps: `size`, or for a scan that and its carry on each trip."""
    if equation.primitive.name != "scan":
        return size
    carried = equation.outvars[: analysis.scan_counts(equation)[1]]
    return length_of(equation.params["length"]) * (size + sum(map(size_of, carried)))


def _cheapest_cuts(sizes: Sequence[int], costs: Sequence[int], budget: int) -> list[int]:
    """The places, from 0 to the end, whose costs sum to the least with `budget` between them.

    An item that exceeds the budget has a cut on each side.
    """
    before = [0, *itertools.accumulate(sizes)]
    total, previous = [0], [0]
    starts = collections.deque([0])  # Those within reach, by rising total.
    for end in range(1, len(before)):
        while len(starts) > 1 and before[end] - before[starts[0]] > budget:
            starts.popleft()
        previous.append(starts[0])
        total.append(total[starts[0]] + costs[end] + 1)
        while starts and total[starts[-1]] >= total[end]:
            starts.pop()
        starts.append(end)
    cuts = [len(sizes)]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


def _views_last(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Move each cast or view of an argument to its first use, so that it crosses no cut."""
    computed: set[Var] = set()
    for equation in equations:
        reads_computed = not computed.isdisjoint(variables(equation.invars))
        if reads_computed or equation.primitive.name not in VIEWS:
            computed.update(equation.outvars)
    end, first_use, order = len(equations), dict[Var, int](), []
    for place, equation in reversed(list(enumerate(equations))):
        is_view = equation.primitive.name in VIEWS and equation.outvars[0] not in computed
        due = first_use.get(equation.outvars[0], end) if is_view else place
        first_use.update({v: min(due, first_use.get(v, end)) for v in variables(equation.invars)})
        order.append((due, place))
    return [equations[place] for _, place in sorted(order)]
