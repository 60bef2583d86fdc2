"""The adapter behind `remat=`."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.contract import Adapter, Call
from adapters._core.paths import by_path
from adapters._core.trees import Params, States, is_inexact
from adapters._core.wrapper import Wrapper
from adapters._jaxpr.analysis import (
    PRODUCTS,
    VIEWS,
    has_effects,
    opened,
    scan_counts,
    variables,
    without_dead_code,
)
from adapters._jaxpr.memory import length_of, live_bytes, size_of
from adapters._jaxpr.rewrite import Values, bind, retraced
from adapters._wrappers.precision import Forward, Results, call_under

# Where to cut a traced program, so that its backward pass holds the fewest bytes.
#
# That pass holds the values that cross a cut, and what it recomputes of one segment at a time.


BODIES = {"jit": "jaxpr", "remat2": "jaxpr", "scan": "jaxpr", "cond": "branches"}
"""The operations that can be cut inside, and the parameter that holds their programs."""

# The compiler merges these into the operations that read them.
_FUSED = (*VIEWS, "add", "sub", "mul", "neg", "square", "integer_pow", "select_n", "stop_gradient")
_SCRATCH = 1.5  # A segment's backward pass needs about half as much again as it recomputes.
_NEXT_BUDGET = 0.85


class Operation(NamedTuple):
    """An equation, with the bytes that its backward pass needs if nothing is recomputed."""

    equation: JaxprEqn
    size: int
    has_gradient: bool
    bodies: list["Program"]

    @property
    def indivisible(self) -> int:
        return max((body.indivisible for body in self.bodies), default=self.size)


class Segment(NamedTuple):
    """Consecutive equations, or a single one with a plan for each program inside it."""

    equations: list[JaxprEqn]
    results: list[Var]
    bodies: list["RematPlan"]


class RematPlan(NamedTuple):
    """A program in segments, with the bytes that cross its cuts and that its largest one needs."""

    program: Jaxpr | ClosedJaxpr
    segments: list[Segment]
    kept: int
    largest: int

    @property
    def peak(self) -> float:
        return self.kept + _SCRATCH * self.largest


def best_plan(jaxpr: ClosedJaxpr, differentiated: Iterable[Var]) -> RematPlan:
    """The plan that holds the fewest bytes, of those for ever smaller segments."""
    program = Program(jaxpr, differentiated)
    best = plan = program.plan(budget := program.size)
    while budget > program.indivisible and plan.kept < best.peak:
        budget = max(int(min(budget, plan.largest) * _NEXT_BUDGET), program.indivisible)
        plan = program.plan(budget)
        best = min(best, plan, key=lambda one: one.peak)
    return best


class Program:
    """What a traced program makes, how long each value lives, and where gradients go.

    Attributes:
        size: The bytes that its backward pass needs if nothing is recomputed.
        indivisible: The most of those that belong to one operation, which no cut can lower.
        gives_gradient: Whether a result depends on a differentiated value.
    """

    def __init__(self, closed: Jaxpr | ClosedJaxpr, differentiated: Iterable[Var]) -> None:
        jaxpr = without_dead_code(opened(closed))
        equations, reached = _views_last(jaxpr.eqns), set(differentiated)
        self._closed, self._results = closed, set(variables(jaxpr.outvars))
        self._operations = [_operation(equation, reached) for equation in equations]
        self._made = {v: place for place, e in enumerate(equations) for v in e.outvars}
        self._reads = [[v for v in variables(e.invars) if v in self._made] for e in equations]
        self._last_read = {v: place for place, read in enumerate(self._reads) for v in read}
        self._bytes = {v: size_of(v) for v in self._last_read}
        self._live = live_bytes(equations)
        self._alone = [self._stands_alone(operation) for operation in self._operations]
        self.size = sum(operation.size for operation in self._operations)
        learning = (operation for operation in self._operations if operation.has_gradient)
        self.indivisible = max((operation.indivisible for operation in learning), default=0)
        self.gives_gradient = not reached.isdisjoint(self._results)

    def plan(self, budget: int) -> RematPlan:
        """The cheapest cuts that leave no segment above `budget` bytes, as far as there are any."""
        pairs = zip(self._operations, self._alone, strict=True)
        sizes = [budget + 1 if alone else operation.size for operation, alone in pairs]
        segments, crossing, inside, largest = [], set[Var](), 0, 0
        for start, end in itertools.pairwise(_cheapest_cuts(sizes, self._live, budget)):
            operations = self._operations[start:end]
            first = operations[0]
            bodies = [body.plan(budget) for body in first.bodies if sizes[start] > budget]
            segments.append(self._segment(start, end, bodies))
            if not any(operation.has_gradient for operation in operations):
                continue
            read = itertools.chain.from_iterable(self._reads[start:end])
            crossing |= {v for v in read if self._made[v] < start}
            if bodies:
                inside += _over_all_trips(first.equation, sum(body.kept for body in bodies))
                largest = max(largest, *(body.largest for body in bodies))
            else:
                gradients = max(self._live[start], self._live[end])
                largest = max(largest, gradients + sum(operation.size for operation in operations))
        return RematPlan(
            self._closed, segments, inside + sum(self._bytes[v] for v in crossing), largest
        )

    def _segment(self, start: int, end: int, bodies: list[RematPlan]) -> Segment:
        equations = [operation.equation for operation in self._operations[start:end]]
        made = (v for equation in equations for v in equation.outvars)
        results = [v for v in made if v in self._results or self._last_read.get(v, 0) >= end]
        return Segment(equations, results, bodies)

    def _stands_alone(self, operation: Operation) -> bool:
        """Whether an effect needs its own segment, since its results are read afterwards."""
        equation = operation.equation
        is_awaited = any(v in self._last_read or v in self._results for v in equation.outvars)
        return is_awaited and has_effects(equation)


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


def _operation(equation: JaxprEqn, reached: set[Var]) -> Operation:
    """Weigh an equation, and add its results to the values that depend on a differentiated one."""
    name = equation.primitive.name
    given = [isinstance(v, Var) and v in reached for v in equation.invars]
    bodies = [Program(body, _inputs(name, body, given)) for body in _bodies(equation)]
    if bodies:
        size = _over_all_trips(equation, sum(body.size for body in bodies))
        passes_gradient = any(body.gives_gradient for body in bodies)
    else:
        passes_gradient = any(given) and name != "stop_gradient"
        size = sum(map(size_of, _held(equation, passes_gradient)))
    if passes_gradient:
        reached.update(v for v in equation.outvars if is_inexact(v.aval))
    return Operation(equation, size, passes_gradient, bodies)


def _held(equation: JaxprEqn, passes_gradient: bool) -> Iterable[Var]:
    """The values that count towards a segment's size.

    A frozen product counts, or all the frozen layers would be recomputed with the next segment.
    """
    if passes_gradient:
        return () if equation.primitive.name in _FUSED else equation.outvars
    is_product = equation.primitive.name in PRODUCTS
    return variables([*equation.invars, *equation.outvars]) if is_product else ()


def _bodies(equation: JaxprEqn) -> Sequence[Jaxpr | ClosedJaxpr]:
    held = equation.params.get(BODIES.get(equation.primitive.name, ""), ())
    return held if isinstance(held, tuple) else [held]


def _inputs(name: str, body: Jaxpr | ClosedJaxpr, given: list[bool]) -> Iterable[Var]:
    """The differentiated inputs of a body. A loop may carry one operand's gradient to any other."""
    inputs = opened(body).invars
    if name == "scan":
        return inputs if any(given) else ()
    return itertools.compress(reversed(inputs), reversed(given))  # A branch's index comes first.


def _over_all_trips(equation: JaxprEqn, size: int) -> int:
    """The bytes that an operation keeps: `size`, or for a scan that and its carry on each trip."""
    if equation.primitive.name != "scan":
        return size
    carried = equation.outvars[: scan_counts(equation)[1]]
    return length_of(equation.params["length"]) * (size + sum(map(size_of, carried)))


Policy = Callable[..., Any] | None
"""One of `jax.checkpoint_policies`, or None to recompute everything."""
Known = dict[Var, Any]


def in_segments(closed: ClosedJaxpr, policy: Policy, arguments: Values) -> Values:
    """A program's results, in segments that suit a gradient with respect to its arguments.

    If the program has no arguments, its constants count as differentiated instead.
    """
    differentiated = closed.jaxpr.invars or closed.jaxpr.constvars
    return _run(best_plan(closed, differentiated), policy, *arguments)


def _run(plan: RematPlan, policy: Policy, *arguments: Any) -> Values:
    jaxpr = opened(plan.program)
    given = [*getattr(plan.program, "consts", ()), *arguments]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
    for segment in plan.segments:
        if segment.bodies:
            [equation] = segment.equations
            results = _cut_inside(equation, segment.bodies, policy, _read(equation.invars, known))
            known.update(zip(equation.outvars, results, strict=True))
        else:
            _run_segment(segment, policy, known)
    return _read(jaxpr.outvars, known)


def _run_segment(segment: Segment, policy: Policy, known: Known) -> None:
    """Run a segment under a checkpoint, then its effects: JAX refuses most of them inside one."""
    pure = [equation for equation in segment.equations if not has_effects(equation)]
    effects = list(filter(has_effects, segment.equations))
    made = {v for equation in pure for v in equation.outvars}
    inputs = [v for v in _operands(pure) if v not in made]
    outputs = [v for v in dict.fromkeys([*segment.results, *_operands(effects)]) if v in made]

    def recomputed(*given: Any) -> Values:
        inside = dict(zip(inputs, given, strict=True))
        _evaluate(pure, inside)
        return _read(outputs, inside)

    if outputs:
        results = jax.checkpoint(recomputed, policy=policy)(*_read(inputs, known))
        known.update(zip(outputs, results, strict=True))
    _evaluate(effects, known)


def _cut_inside(
    equation: JaxprEqn, plans: list[RematPlan], policy: Policy, operands: Values
) -> Values:
    """Run a call, loop or branch with segments in it, and no checkpoint around it."""
    name = equation.primitive.name
    if name == "remat2":
        return _run(plans[0], equation.params["policy"] or policy, *operands)
    bodies = tuple(_traced(plan, policy) for plan in plans)
    return bind(equation, operands, **{BODIES[name]: bodies if name == "cond" else bodies[0]})


def _traced(plan: RematPlan, policy: Policy) -> ClosedJaxpr:
    inputs = opened(plan.program).invars
    return jax.make_jaxpr(functools.partial(_run, plan, policy))(*(v.aval for v in inputs))


def _evaluate(equations: Sequence[JaxprEqn], known: Known) -> None:
    for equation in equations:
        results = bind(equation, _read(equation.invars, known))
        known.update(zip(equation.outvars, results, strict=True))


def _operands(equations: Sequence[JaxprEqn]) -> list[Var]:
    return list(dict.fromkeys(v for equation in equations for v in variables(equation.invars)))


def _read(atoms: Sequence[Var | Literal], known: Known) -> Values:
    return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]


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
            return in_segments(jaxpr, None if self._policy is True else self._policy, weights)

        def segmented(forward: Forward) -> Results:
            return retraced(forward, run, lambda: forward(*weights), weights)

        def apply(params: Params) -> Call:
            return self.inner.apply(params, states, training, rng)

        return call_under(segmented, apply, params, trainable)

    @property
    def stages(self) -> dict[str, Adapter]:
        return {name: Remat(stage, self._policy) for name, stage in super().stages.items()}
