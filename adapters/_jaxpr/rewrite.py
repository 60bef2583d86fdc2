"""Running a function with some of its operations replaced, at any depth of its traced program."""

import collections
import contextlib
import functools
import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.lax import ConvDimensionNumbers

from adapters._core import compat
from adapters._core.devices import on_cpu
from adapters._core.trees import PyTree, is_float, is_inexact, select
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import AnyJaxpr, Operate

T = TypeVar("T")
Values = Sequence[Any]
Stretch = Callable[[], Values]
Run = Callable[..., Values]

_MANY_VALUES = 2**17  # With fewer, an array stays in the processor's cache.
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
    between: Callable[[Stretch], Values] = operator.call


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


def evaluate(program: AnyJaxpr, rule: RewriteRule, *arguments: Any) -> Values:
    """A program's results under the rule, in the dtypes that they were traced with."""
    return _as_traced(analysis.opened(program).outvars, _evaluate(program, rule, arguments))


def bind(equation: JaxprEqn, operands: Values, **changes: Any) -> Values:
    """Run one operation, with some of its parameters changed. It keeps its line and its name."""
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        results = compat.bind_primitive(primitive, operands, equation.params | changes)
    return results if primitive.multiple_results else [results]


class Segment(NamedTuple):
    """Operations that `step` runs one by one, inside one transform such as `jax.checkpoint`."""

    equations: Sequence[JaxprEqn]
    step: Operate[Any] = bind
    around: Callable[[Stretch], Values] = operator.call


def run_segments(program: AnyJaxpr, arguments: Values, segments: Sequence[Segment]) -> Values:
    """A program's results, from segments that hold all the operations that they need."""
    values, results = analysis.Environment(program, arguments), analysis.opened(program).outvars
    uses = _uses(e for segment in segments for e in segment.equations)
    uses.update(map(id, results))
    for equations, step, around in segments:
        inside = _uses(equations)
        made = [v for e in equations for v in e.outvars if uses[id(v)] > inside[id(v)]]
        values.write(made, around(functools.partial(values.run, equations, step, made)))
    return values.read(results)


def _uses(equations: Iterable[JaxprEqn]) -> collections.Counter[int]:
    return collections.Counter(id(v) for equation in equations for v in equation.invars)


def _evaluate(program: AnyJaxpr, rule: RewriteRule, arguments: Values) -> Values:
    """Loops, effects and the rule's operations run singly, and the rest in stretches.

    A stretch is put off until one of those reads its results, which makes it as long as can be.
    """
    step, segments, stretch = functools.partial(_step, rule), [], []
    for equation in analysis.opened(program).eqns:
        is_loop = equation.primitive.name in ("scan", "while")
        if not (is_loop or equation.effects or _concerns(equation, rule)):
            stretch.append(equation)
            continue
        if _uses([equation]).keys() & {id(v) for earlier in stretch for v in earlier.outvars}:
            segments.append(Segment(stretch, step, rule.between))
            stretch = []
        segments.append(Segment([equation], step))
    segments += [Segment(stretch, step, rule.between)] if stretch else []
    return run_segments(program, arguments, segments)


def _concerns(equation: JaxprEqn, rule: RewriteRule) -> bool:
    within = (e for inner in analysis.programs_in(equation) for e, _ in analysis.equations(inner))
    return rule.selects(equation) or any(map(rule.selects, within))


def _step(rule: RewriteRule, equation: JaxprEqn, operands: Values) -> Values:
    name, params = equation.primitive.name, equation.params
    if rule.selects(equation):
        with equation.ctx.manager:  # It may have been traced under other axes of a mesh.
            return rule.replace(equation, operands)
    stand_ins = [operand for operand in operands if isinstance(operand, StandIn)]
    if stand_ins and (results := stand_ins[-1].through(equation, operands)) is not None:
        return results
    enters = _concerns(equation, rule) or (stand_ins and name not in CUSTOM)
    if enters and name in CUSTOM and not _is_special(equation):
        return _with_derivative(equation, rule)(*_as_traced(equation.invars, operands))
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
    if not params["differentiated"]:
        options = {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}
        return jax.checkpoint(body, **options)(*operands)
    # All it does now is keep the compiler from reusing results.
    return body(*(jax.lax.optimization_barrier(operands) if params["prevent_cse"] else operands))


def _scan(equation: JaxprEqn, run: Run, operands: list[Any]) -> Values:
    params, (start, count) = equation.params, analysis.scan_counts(equation)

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
    branches = [lambda *given, b=b: _arrays(run(b, *given)) for b in equation.params["branches"]]
    return jax.lax.switch(operands[0], branches, *operands[1:])


_ENCLOSING = {"remat2": _remat, "scan": _scan, "while": _while, "cond": _cond}


def _with_derivative(equation: JaxprEqn, rule: RewriteRule) -> Run:
    """A function with a custom derivative, with both under the rule."""
    own = functools.partial(_unchanged, equation)

    def call(*given: Any) -> Values:
        return evaluate(equation.params["call_jaxpr"], rule, *given)

    if equation.primitive.name == "custom_jvp_call":
        forward = jax.custom_jvp(call)
        forward.defjvp(lambda *given: rewritten(lambda: jax.jvp(own, *given), rule))
        return forward
    backward = jax.custom_vjp(call)
    backward.defvjp(
        lambda *given: rewritten(lambda: jax.vjp(own, *given), rule),
        lambda pull_back, cotangents: rewritten(lambda: pull_back(cotangents), rule),
    )
    return backward


def _derivative_closes_over_values(equation: JaxprEqn) -> bool:
    """Whether a custom derivative closes over tracers, which are gone when JAX traces it later."""
    if equation.primitive.name not in CUSTOM or equation.params["symbolic_zeros"]:
        return False
    function, fixed = analysis.opened(equation.params["call_jaxpr"]), equation.params["num_consts"]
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
    with compat.take_current_trace() as outer:
        pass

    class OneByOne(jax.core.Trace):
        def process_primitive(self, primitive: Primitive, operands: Values, params: Any) -> Any:
            with compat.set_current_trace(outer), jax.disable_jit(False):
                if primitive.name in analysis.REFS:  # A Ref cannot leave a trace.
                    return primitive.bind(*operands, **params)
                return rewritten(lambda: primitive.bind(*operands, **params), plain)

    plain, trace = RewriteRule(rule.selects, rule.replace), OneByOne()
    for name in dir(outer):
        if name.startswith(("process_", "stage_")) and name != "process_primitive":
            setattr(trace, name, getattr(outer, name))
    with compat.set_current_trace(trace):
        return f()


# Convolutions in the one layout that is fast on a CPU even inside a loop.
#
# XLA's fast kernel needs channels last. It rearranges other layouts, which every convolution's
# gradient has, only outside loops. Inside one they take about five times as long.


def has_other_layout(equation: JaxprEqn) -> bool:
    """Whether this is a convolution whose channels do not come last, or would not stay there."""
    if equation.primitive.name != "conv_general_dilated":
        return False
    numbers = equation.params["dimension_numbers"]
    is_last = tuple(map(tuple, numbers)) == _channels_last(len(numbers.lhs_spec))
    return not is_last or _has_larger_kernel(equation)


def _has_larger_kernel(convolution: JaxprEqn) -> bool:
    """If so, the compiler swaps the kernel and the image, and runs a hundred times as slowly."""
    params, shapes = convolution.params, map(analysis.shape_of, convolution.invars)
    image, kernel = (
        math.prod(s[a] for a in spec[2:])
        for s, spec in zip(shapes, params["dimension_numbers"], strict=False)
    )
    return kernel > image and params["feature_group_count"] == params["batch_group_count"] == 1


def with_channels_last(f: Callable[[], T]) -> T:
    """`f()`, with the operands of such convolutions rearranged, and their results put back."""
    return rewritten(f, RewriteRule(has_other_layout, _rearranged))


def _channels_last(rank: int) -> ConvDimensionNumbers:
    image = 0, rank - 1, *range(1, rank - 1)
    return ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _rearranged(equation: JaxprEqn, operands: Values) -> Values:
    def moved(array: jax.Array, places: Sequence[int], to: Sequence[int]) -> jax.Array:
        return _transposed(array, np.take(places, np.argsort(to)).tolist())

    own = equation.params["dimension_numbers"]
    fast = _channels_last(len(own.lhs_spec))
    image, kernel = map(moved, operands, own, fast)
    if _has_larger_kernel(equation):
        result = _as_matmul(equation, image, kernel)
    else:
        [result] = bind(equation, [image, kernel], dimension_numbers=fast)
    return [moved(result, fast.out_spec, own.out_spec)]


def _transposed(array: jax.Array, order: list[int]) -> jax.Array:
    """The compiler would fuse the operations around a transpose into it, and so run them against
    the order of memory, several times as slowly. It fuses nothing across a branch.
    """
    is_whole = jax.typeof(array).sharding.mesh.empty
    if order[-1] == array.ndim - 1 or array.size < _MANY_VALUES or not is_whole:
        return jax.lax.transpose(array, order)

    def flat(same: jax.Array) -> jax.Array:
        return jax.lax.transpose(same, order).ravel()

    result = jax.lax.cond(jax.lax.optimization_barrier(True), flat, flat, array)
    return result.reshape([array.shape[axis] for axis in order])


def _as_matmul(convolution: JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """The product of the image's patches and the kernel, both with their channels last."""
    params, rank = convolution.params, image.ndim - 2
    margins = [
        (*two, n - 1) for two, n in zip(params["padding"], params["lhs_dilation"], strict=True)
    ]
    image = jax.lax.pad(image, image.dtype.type(0), [(0, 0, 0), *margins, (0, 0, 0)])
    for axis in reversed(range(rank)):
        taps = params["rhs_dilation"][axis] * np.arange(kernel.shape[axis])
        starts = np.arange(0, image.shape[axis + 1] - taps[-1], params["window_strides"][axis])
        image = image.take(starts[:, None] + taps, axis + 1, mode="clip")
    summed = [*range(2, 2 * rank + 1, 2), image.ndim - 1], range(rank + 1)
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    return jax.lax.dot_general(image, kernel, (summed, ([], [])), **options)


# Undoing a change without a branch.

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
    leaves, structure = jax.tree.flatten(old)
    keeps = [keep_if(condition)] * len(leaves)
    return jax.tree.unflatten(structure, run_selected(trace_change(change, old), leaves, keeps))


def keep_if(condition: jax.Array) -> Keep:
    return lambda new, old: jnp.where(condition, new, old)


def trace_change(change: Callable[..., T], old: T, *others: PyTree) -> ClosedJaxpr:
    """`change(old, *others)`, with one result for each leaf of `old`."""
    structure: Any = jax.tree.structure(old)
    return jax.make_jaxpr(lambda *given: structure.flatten_up_to(change(*given)))(old, *others)


def run_selected(
    program: ClosedJaxpr, given: Values, keeps: Sequence[Keep], late: Container[int] = ()
) -> list[jax.Array]:
    """The results, as each of `keeps` selects between one and the argument in the same place.

    Each is selected as soon as it is made, unless its place is `late`, and whatever follows reads
    the selection. If the weights read the moments from before their selection, the compiler would
    have to keep the old moments beside the new ones.
    """
    places = {id(result): i for i, result in enumerate(program.jaxpr.outvars) if i not in late}
    chosen = set()

    def kept(variable: Any, new: jax.Array) -> jax.Array:
        chosen.add(place := places.get(id(variable)))
        return new if place is None else keeps[place](new, given[place])

    def step(equation: JaxprEqn, operands: Values) -> Values:
        return list(map(kept, equation.outvars, bind(equation, operands)))

    final = enumerate(zip(analysis.interpret(program, given, step), given, strict=False))
    return [new if i in chosen or new is old else keeps[i](new, old) for i, (new, old) in final]
