"""Running a function with some of its operations replaced, at any depth of its traced program."""

import collections
import contextlib
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.lax import ConvDimensionNumbers

from adapters._core.compat import (
    bind_primitive,
    jaxprs_in_params,
    set_current_trace,
    take_current_trace,
)
from adapters._core.devices import on_cpu
from adapters._core.trees import PyTree, is_float, is_inexact, select
from adapters._jaxpr.analysis import REFS, equations, opened, scan_counts

T = TypeVar("T")
Values = Sequence[Any]
Stretch = Callable[[], Values]
Run = Callable[..., Values]

CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}


class RewriteRule(NamedTuple):
    """Which operations to replace, and by what.

    Attributes:
        selects: Whether an operation is one of them.
        replace: Its results, from its operands. Both may be floats of another width than was
            traced; every other operation gets them cast back.
        between: Runs a stretch of the other operations, which has no effects and no loop.
    """

    selects: Callable[[JaxprEqn], bool]
    replace: Callable[[JaxprEqn, Values], Values]
    between: Callable[[Stretch], Values] = lambda stretch: stretch()


class StandIn(ABC):
    """A pytree in the place of an array, which is made only for an operation that needs it."""

    @abstractmethod
    def array(self) -> jax.Array:
        """The array that it stands for."""

    @abstractmethod
    def through(self, equation: JaxprEqn, operands: Values) -> Values | None:
        """The results of an operation that reads it, or None if that needs the array."""

    @abstractmethod
    def stacked(self) -> "StandIn":
        """An equal stand-in whose leaves `scan` can slice along the first axis."""


def substituted(f: Callable[..., T], stand_ins: Sequence[StandIn]) -> T:
    """Call a function of arrays on stand-ins, making an array only where one is needed."""
    as_it_is = RewriteRule(lambda equation: False, bind)
    return retraced(
        f,
        lambda jaxpr: _arrays(evaluate(jaxpr, as_it_is, *stand_ins)),
        lambda: f(*_arrays(stand_ins)),
        jax.eval_shape(_arrays, stand_ins),
    )


def rewritten(f: Callable[[], T], rule: RewriteRule) -> T:
    """`f()` under the rule. What it reads and returns need not be arrays."""
    return retraced(f, lambda jaxpr: evaluate(jaxpr, rule), lambda: _one_by_one(f, rule))


def retraced(
    f: Callable[..., T],
    run: Callable[[ClosedJaxpr], Values],
    otherwise: Callable[[], T],
    arguments: Values = (),
) -> T:
    """`f(*arguments)`, with the arrays in its result computed by `run` from its traced program.

    Where a trace of its own would change what `f` does, the result is `otherwise()`.
    """
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return otherwise()
    leaves: list[Any] = []
    structures = []

    def tracers(*given: Any) -> dict[int, Any]:
        leaves[:], structure = jax.tree.flatten(f(*given))
        structures.append(structure)
        return {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

    jaxpr, places = jax.make_jaxpr(tracers, return_shape=True)(*arguments)
    if any(map(_derivative_closes_over_values, jaxpr.eqns)):
        return otherwise()
    for place, value in zip(places, run(jaxpr), strict=True):
        # A constant comes back in a type of JAX's own, which varies by version and has no `at`.
        leaves[place] = value if isinstance(value, jax.core.Tracer) else jnp.asarray(value)
    return jax.tree.unflatten(structures[0], leaves)


def evaluate(jaxpr: Jaxpr | ClosedJaxpr, rule: RewriteRule, *arguments: Any) -> Values:
    """A program's results under the rule, in the dtypes that they were traced with."""
    return _as_traced(opened(jaxpr).outvars, _evaluate(jaxpr, rule, arguments))


def bind(equation: JaxprEqn, operands: Values, **changes: Any) -> Values:
    """Run one operation, with some of its parameters changed. It keeps its line and its name."""
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        results = bind_primitive(primitive, operands, equation.params | changes)
    return results if primitive.multiple_results else [results]


def _evaluate(closed: Jaxpr | ClosedJaxpr, rule: RewriteRule, arguments: Values) -> Values:
    jaxpr = opened(closed)
    given = [*getattr(closed, "consts", ()), *arguments]
    values = dict(zip(map(id, [*jaxpr.constvars, *jaxpr.invars]), given, strict=True))
    uses = _uses(jaxpr.eqns) + collections.Counter(map(id, jaxpr.outvars))

    def read(variables: Sequence[Var | Literal]) -> Values:
        return [v.val if isinstance(v, Literal) else values[id(v)] for v in variables]

    def run(stretch: list[JaxprEqn], kept: list[Var]) -> Values:
        for equation in stretch:
            results = _one(equation, rule, read(equation.invars))
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return read(kept)

    for part in _parts(jaxpr.eqns, rule):
        if isinstance(part, list):
            inside = _uses(part)
            made = [v for e in part for v in e.outvars if uses[id(v)] > inside[id(v)]]
            results = rule.between(functools.partial(run, part, made))
        else:
            made, results = part.outvars, _one(part, rule, read(part.invars))
        values.update(zip(map(id, made), results, strict=True))
    return read(jaxpr.outvars)


def _uses(operations: Sequence[JaxprEqn]) -> collections.Counter[int]:
    return collections.Counter(id(v) for equation in operations for v in equation.invars)


def _parts(
    operations: Sequence[JaxprEqn], rule: RewriteRule
) -> Iterator[JaxprEqn | list[JaxprEqn]]:
    """Yield loops, effects and the rule's operations singly, and the rest in stretches.

    A stretch is put off until one of those reads its results, which makes it as long as can be.
    """
    stretch: list[JaxprEqn] = []
    for equation in operations:
        is_loop = equation.primitive.name in ("scan", "while")
        if not (is_loop or equation.effects or _concerns(equation, rule)):
            stretch.append(equation)
            continue
        if _uses([equation]).keys() & {id(v) for earlier in stretch for v in earlier.outvars}:
            yield stretch
            stretch = []
        yield equation
    if stretch:
        yield stretch


def _concerns(equation: JaxprEqn, rule: RewriteRule) -> bool:
    within = (e for inner in jaxprs_in_params(equation.params) for e, _ in equations(inner))
    return rule.selects(equation) or any(map(rule.selects, within))


def _one(equation: JaxprEqn, rule: RewriteRule, operands: Values) -> Values:
    name, params = equation.primitive.name, equation.params
    if rule.selects(equation):
        with equation.ctx.manager:  # It may have been traced under other axes of a mesh.
            return rule.replace(equation, operands)
    stand_ins = [operand for operand in operands if isinstance(operand, StandIn)]
    if stand_ins and (results := stand_ins[-1].through(equation, operands)) is not None:
        return results
    enters = _concerns(equation, rule) or (stand_ins and name not in CUSTOM)
    if enters and name in CUSTOM and not _is_special(equation):
        return _DERIVED[name](equation, rule, list(_as_traced(equation.invars, operands)))
    if not (enters and is_control_flow(equation)):
        return _unchanged(equation, *operands)
    if name in _CALLS:
        return _evaluate(params[_CALLS[name]], rule, operands)
    return entered(equation, lambda inner, *given: evaluate(inner, rule, *given), operands)


def is_control_flow(equation: JaxprEqn) -> bool:
    """Whether this is a call, branch or loop that can be `entered`."""
    return equation.primitive.name in (*_CALLS, *_ENCLOSING) and not _is_special(equation)


def entered(equation: JaxprEqn, run: Run, operands: Values) -> Values:
    """The operation built anew, with `run(program, *arguments)` for each program within it."""
    if (name := equation.primitive.name) in _CALLS:
        return run(equation.params[_CALLS[name]], *operands)
    given = operands if name == "remat2" else _as_traced(equation.invars, operands)
    return _ENCLOSING[name](equation, run, list(given))


def _is_special(equation: JaxprEqn) -> bool:
    """Whether an operation would lose a feature if JAX's public functions built it anew."""
    name, params = equation.primitive.name, equation.params
    if name in CUSTOM:
        return bool(params["symbolic_zeros"] or params["num_consts"])
    if name == "while":  # Under vmap, each row has its own end.
        return bool(params["cond_jaxpr"].out_avals[0].shape)
    return bool(params.get("branches_platforms"))


def _unchanged(equation: JaxprEqn, *operands: Any) -> Values:
    given = _as_traced(equation.invars, _arrays(operands))
    if equation.primitive.name == "custom_vjp_call":  # Its rules may index a constant by a tracer.
        given = [v if isinstance(v, jax.core.Tracer) else jnp.asarray(v) for v in given]
    return bind(equation, given)


def _arrays(values: Values) -> list[Any]:
    return [value.array() if isinstance(value, StandIn) else value for value in values]


def _as_traced(variables: Sequence[Any], values: Values) -> Values:
    def cast(value: Any, aval: Any) -> jax.Array:
        mesh = aval.sharding.mesh  # Under explicit axes, only their own mesh will do.
        with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
            return value.astype(aval.dtype)

    return [
        cast(value, v.aval) if is_float(value) and value.dtype != v.aval.dtype else value
        for v, value in zip(variables, values, strict=True)
    ]


def _remat(equation: JaxprEqn, run: Run, operands: list[Any]) -> Values:
    params = equation.params
    body = functools.partial(run, params["jaxpr"])
    if params["differentiated"]:  # All it does now is keep the compiler from reusing results.
        return body(
            *(jax.lax.optimization_barrier(operands) if params["prevent_cse"] else operands)
        )
    options = {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}
    return jax.checkpoint(body, **options)(*operands)


def _scan(equation: JaxprEqn, run: Run, operands: list[Any]) -> Values:
    params, (start, count) = equation.params, scan_counts(equation)

    def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], Values]:
        results = run(params["jaxpr"], *operands[:start], *carry, *slices)
        return _arrays(results[:count]), results[count:]

    first = _arrays(operands[start : start + count])
    scanned = [v.stacked() if isinstance(v, StandIn) else v for v in operands[start + count :]]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = jax.lax.scan(body, first, scanned, **options)
    return [*last, *stacked]


def _while(equation: JaxprEqn, run: Run, operands: list[Any]) -> Values:
    params = equation.params
    split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    goes_on = functools.partial(run, params["cond_jaxpr"], *operands[:split])
    body = functools.partial(run, params["body_jaxpr"], *operands[split:start])
    first = _arrays(operands[start:])
    return jax.lax.while_loop(lambda c: goes_on(*c)[0], lambda c: _arrays(body(*c)), first)


def _cond(equation: JaxprEqn, run: Run, operands: list[Any]) -> Values:
    def taken(branch: ClosedJaxpr, *given: Any) -> Values:
        return _arrays(run(branch, *given))

    branches = [functools.partial(taken, branch) for branch in equation.params["branches"]]
    return jax.lax.switch(operands[0], branches, *operands[1:])


def _custom_jvp(equation: JaxprEqn, rule: RewriteRule, operands: list[Any]) -> Values:
    own = functools.partial(_unchanged, equation)
    f = jax.custom_jvp(lambda *given: evaluate(equation.params["call_jaxpr"], rule, *given))
    f.defjvp(lambda given, tangents: rewritten(lambda: jax.jvp(own, given, tangents), rule))
    return f(*operands)


def _custom_vjp(equation: JaxprEqn, rule: RewriteRule, operands: list[Any]) -> Values:
    own = functools.partial(_unchanged, equation)
    f = jax.custom_vjp(lambda *given: evaluate(equation.params["call_jaxpr"], rule, *given))
    f.defvjp(
        lambda *given: rewritten(lambda: jax.vjp(own, *given), rule),
        lambda pull_back, cotangents: rewritten(lambda: pull_back(cotangents), rule),
    )
    return f(*operands)


_ENCLOSING = {"remat2": _remat, "scan": _scan, "while": _while, "cond": _cond}
_DERIVED = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}


def _derivative_closes_over_values(equation: JaxprEqn) -> bool:
    """Whether a custom derivative closes over tracers, which are gone when JAX traces it later."""
    if equation.primitive.name not in CUSTOM or equation.params["symbolic_zeros"]:
        return False
    params, fixed = equation.params, equation.params["num_consts"]
    [function] = jaxprs_in_params(params)
    if os.path.dirname(jax.__file__) + os.sep in function.debug_info.func_src_info:
        return False

    def derivative(*given: Any) -> Any:
        own = functools.partial(_unchanged, equation, *given[:fixed])
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(own, given[fixed:], tuple(map(_tangent_like, given[fixed:])))
        results, pull_back = jax.vjp(own, *given[fixed:])
        return pull_back(list(map(_tangent_like, results)))

    with contextlib.suppress(NotImplementedError):  # What has no derivative closes over nothing.
        held = jax.make_jaxpr(derivative)(*(v.aval for v in equation.invars)).consts
        return any(isinstance(value, jax.core.Tracer) for value in held)
    return False


def _tangent_like(value: Any) -> Any:
    return value if is_inexact(value) else np.zeros(value.shape, jax.dtypes.float0)


def _one_by_one(f: Callable[[], T], rule: RewriteRule) -> T:
    """`f()` with no trace of its own, so `print` and `if` see values if the caller has them."""
    with take_current_trace() as outer:
        pass

    class OneByOne(jax.core.Trace):
        def process_primitive(self, primitive: Primitive, operands: Values, params: Any) -> Any:
            with set_current_trace(outer), jax.disable_jit(False):
                if primitive.name in REFS:  # A Ref cannot leave a trace.
                    return primitive.bind(*operands, **params)
                return rewritten(lambda: primitive.bind(*operands, **params), plain)

    plain, trace = RewriteRule(rule.selects, rule.replace), OneByOne()
    for name in dir(outer):
        if name.startswith(("process_", "stage_")) and name != "process_primitive":
            setattr(trace, name, getattr(outer, name))
    with set_current_trace(trace):
        return f()


# Convolutions in the one layout that is fast on a CPU even inside a loop.
#
# XLA's fast kernel needs channels last. It rearranges other layouts, which every convolution's
# gradient has, only outside loops. Inside one they take about five times as long.


def has_other_layout(equation: JaxprEqn) -> bool:
    """Whether this is a convolution whose channels do not come last."""
    if equation.primitive.name != "conv_general_dilated":
        return False
    numbers = equation.params["dimension_numbers"]
    return tuple(map(tuple, numbers)) != _channels_last(len(numbers.lhs_spec))


def with_channels_last(f: Callable[[], T]) -> T:
    """`f()`, with the operands of such convolutions rearranged, and their results put back."""
    return rewritten(f, RewriteRule(has_other_layout, _rearranged))


def _channels_last(rank: int) -> ConvDimensionNumbers:
    image = 0, rank - 1, *range(1, rank - 1)
    return ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _rearranged(equation: JaxprEqn, operands: Values) -> Values:
    own = equation.params["dimension_numbers"]
    fast = _channels_last(len(own.lhs_spec))
    given = map(_moved, operands, own, fast)
    [result] = bind(equation, list(given), dimension_numbers=fast)
    return [_moved(result, fast.out_spec, own.out_spec)]


def _moved(array: jax.Array, places: Sequence[int], to: Sequence[int]) -> jax.Array:
    return jax.lax.transpose(array, np.take(places, np.argsort(to)).tolist())


Keep = Callable[[jax.Array, jax.Array], jax.Array]
"""Selects between a new array and the old one."""


def either(condition: jax.Array | bool, if_so: Callable[[], T], if_not: Callable[[], T]) -> T:
    """One of two results. An accelerator computes both, as it would wait for the host to branch."""
    if on_cpu():
        return jax.lax.cond(condition, if_so, if_not)
    return select(condition, if_so(), if_not())


def when(condition: jax.Array, change: Callable[[T], T], old: T) -> T:
    """`change(old)` if the condition holds, and else `old`. A CPU branches to skip the work."""
    if on_cpu():
        return jax.lax.cond(condition, change, lambda same: same, old)
    return selected(condition, change, old)


def selected(condition: jax.Array, change: Callable[[T], T], old: T) -> T:
    """Like `when`, with no branch, before which a step would have to hold all its gradients."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return jax.lax.cond(condition, change, lambda same: same, old)
    structure: Any
    leaves, structure = jax.tree.flatten(old)
    keeps = [keep_if(condition)] * len(leaves)
    return structure.unflatten(run_selected(trace_change(change, old), leaves, keeps))


def keep_if(condition: jax.Array) -> Keep:
    return lambda new, old: jnp.where(condition, new, old)


def trace_change(change: Callable[..., T], old: T, *others: PyTree) -> ClosedJaxpr:
    """`change(old, *others)`, with one result for each leaf of `old`."""
    structure: Any = jax.tree.structure(old)
    return jax.make_jaxpr(lambda *given: structure.flatten_up_to(change(*given)))(old, *others)


def run_selected(
    program: ClosedJaxpr,
    given: Sequence[jax.Array],
    keeps: Sequence[Keep],
    late: Container[int] = (),
) -> list[jax.Array]:
    """The results, as each of `keeps` selects between one and the argument in the same place.

    Each is selected as soon as it is made, unless its place is `late`, and whatever follows reads
    the selection. If the weights read the moments from before their selection, the compiler would
    have to keep the old moments beside the new ones.
    """
    jaxpr = program.jaxpr
    known = dict(
        zip(map(id, jaxpr.constvars + jaxpr.invars), [*program.consts, *given], strict=True)
    )
    places = {id(result): i for i, result in enumerate(jaxpr.outvars) if i not in late}
    chosen = set()

    def read(variable: PyTree) -> jax.Array:
        return variable.val if isinstance(variable, Literal) else known[id(variable)]

    for equation in jaxpr.eqns:
        results = bind(equation, list(map(read, equation.invars)))
        for name, result in zip(map(id, equation.outvars), results, strict=True):
            if (place := places.get(name)) is not None:
                result = keeps[place](result, given[place])
                chosen.add(place)
            known[name] = result
    final = enumerate(zip(map(read, jaxpr.outvars), given, strict=False))
    return [new if i in chosen or new is old else keeps[i](new, old) for i, (new, old) in final]
