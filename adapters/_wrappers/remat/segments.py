"""Running a traced program in segments, each of which the backward pass recomputes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from adapters._core.jaxprs import has_effects, opened, variables
from adapters._core.rewriting import Values, bind
from adapters._wrappers.remat.cuts import BODIES, Plan, Segment, best_plan

Policy = Callable[..., Any] | None
"""One of `jax.checkpoint_policies`, or None to recompute everything."""
Known = dict[Var, Any]


def in_segments(closed: ClosedJaxpr, policy: Policy, arguments: Values) -> Values:
    """A program's results, in segments that suit a gradient with respect to its arguments.

    If the program has no arguments, its constants count as differentiated instead.
    """
    differentiated = closed.jaxpr.invars or closed.jaxpr.constvars
    return _run(best_plan(closed, differentiated), policy, *arguments)


def _run(plan: Plan, policy: Policy, *arguments: Any) -> Values:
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


def _cut_inside(equation: JaxprEqn, plans: list[Plan], policy: Policy, operands: Values) -> Values:
    """Run a call, loop or branch with segments in it, and no checkpoint around it."""
    name = equation.primitive.name
    if name == "remat2":
        return _run(plans[0], equation.params["policy"] or policy, *operands)
    bodies = tuple(_traced(plan, policy) for plan in plans)
    return bind(equation, operands, **{BODIES[name]: bodies if name == "cond" else bodies[0]})


def _traced(plan: Plan, policy: Policy) -> ClosedJaxpr:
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
