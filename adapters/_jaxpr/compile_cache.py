"""When two traced programs are the same, or the same but for their constants."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.trees import PyTree, is_key
from adapters._jaxpr.analysis import calls_python, opened

T = TypeVar("T")

# These say how to differentiate, which nobody does to a finished step. Each trace makes them anew.
_FOR_DERIVATIVES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
}


class ProgramKey(NamedTuple):
    """Programs of equal `form` and equal `constants` compute the same.

    Attributes:
        form: The operations with their settings and shapes, and what each of them reads.
        constants: The numbers and arrays in the program, at any depth, in the order of their use.
    """

    form: Hashable
    constants: list[Any]


def likenesses(
    programs: Sequence[ClosedJaxpr], may_vary: Callable[[JaxprEqn], bool] = lambda equation: True
) -> list[ProgramKey]:
    """Each program's likeness. Where an operation may not vary, its constants are in the form."""
    known: dict[int, ProgramKey] = {}

    def of(closed: Jaxpr | ClosedJaxpr) -> ProgramKey:
        if id(closed) not in known:
            known[id(closed)] = _likeness(closed, of, may_vary)
        return known[id(closed)]

    return list(map(of, programs))


def digest(constants: list[Any]) -> bytes:
    """A checksum of the constants' bits, so 0.0 differs from -0.0, and a NaN equals itself."""
    checksum = hashlib.sha256()
    for array in map(on_host, constants):
        checksum.update(array.dtype.char.encode() + array.tobytes())
    return checksum.digest()


def on_host(constant: Any) -> np.ndarray:
    """A constant as a NumPy array. A random key gives its raw data."""
    is_typed = isinstance(constant, jax.Array) and is_key(constant)
    return np.asarray(jax.random.key_data(constant) if is_typed else constant)


def snapshot(value: T) -> T:
    """A program or a constant with arrays of its own, which no change to the originals reaches.

    A trace only refers to a NumPy array, and on a CPU a JAX array may share the memory of one.
    """
    copies: dict[int, Any] = {}

    def of(old: Any) -> Any:
        if id(old) not in copies:
            copies[id(old)] = old, _copied(old, of)  # Kept, or another object could take its id.
        return copies[id(old)][1]

    return of(value)


def _copied(old: Any, of: Callable[[Any], Any]) -> Any:
    if isinstance(old, Var | jax.core.Tracer):
        return old
    if isinstance(old, jax.Array):
        with jax.ensure_compile_time_eval():
            return jax.device_put(old, may_alias=False)
    if isinstance(old, Literal):
        return Literal(of(old.val), old.aval)
    if type(old) in (tuple, list):
        return type(old)(map(of, old))
    if isinstance(old, Jaxpr | ClosedJaxpr):
        jaxpr = opened(old)
        equations = [
            one.replace(invars=of(one.invars), params={k: of(v) for k, v in one.params.items()})
            for one in jaxpr.eqns
        ]
        new = jaxpr.replace(eqns=equations, outvars=of(jaxpr.outvars))
        return ClosedJaxpr(new, of(old.consts)) if isinstance(old, ClosedJaxpr) else new
    return copy.deepcopy(old) if hasattr(old, "__array__") else old


def _likeness(
    closed: Jaxpr | ClosedJaxpr,
    of: Callable[[Jaxpr | ClosedJaxpr], ProgramKey],
    may_vary: Callable[[JaxprEqn], bool],
) -> ProgramKey:
    jaxpr, constants = opened(closed), list(getattr(closed, "consts", ()))
    numbers: dict[int, int] = {}
    named = functools.cache(repr)

    def atom(one: Var | Literal) -> Hashable:
        if isinstance(one, Literal):
            constants.append(one.val)
            return one.aval
        if id(one) in numbers:
            return numbers[id(one)]
        numbers[id(one)] = len(numbers)
        return (one.aval,)

    def setting(value: Any, within: JaxprEqn) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            inner = of(value)
            if not may_vary(within):
                return inner.form, digest(inner.constants)
            constants.extend(inner.constants)
            return inner.form
        if isinstance(value, tuple | list):
            return tuple(setting(part, within) for part in value)
        return _plain(value)

    def operation(equation: JaxprEqn) -> Hashable:
        ignored = _FOR_DERIVATIVES.get(equation.primitive.name, ())
        params = [(k, setting(v, equation)) for k, v in equation.params.items() if k not in ignored]
        return equation.primitive, named(equation.ctx), *params, *map(atom, equation.invars)

    inputs = tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars]))
    body = tuple((operation(e), *map(atom, e.outvars)) for e in jaxpr.eqns)
    return ProgramKey((len(jaxpr.constvars), inputs, body, *map(atom, jaxpr.outvars)), constants)


def _plain(value: Any) -> object:
    """A hashable form of an operation's setting. An unhashable setting equals no other."""
    if isinstance(value, float | complex | np.ndarray | np.generic):
        return np.shape(value), np.result_type(value), digest([value])
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


# Compiled programs, shared by all models of a process whose traced programs are the same.
#
# Each model traces its own Python, and the result is the key. So whatever changes what a step
# computes, be it a global variable or an edited function, also finds another program.


_MOST_PROGRAMS = 64
_MOST_CONSTANT_BYTES = 2**22  # A shared program outlives its model, and keeps its constants alive.


@jax.tree_util.register_static
class _Context:
    """Stands for the settings of JAX that bear on a trace, such as the precision of products."""


# JAX traces this once for each such context, and gives the same object from then on.
_context = jax.jit(lambda: _Context())


# A shared program may be traced only for the shapes and the context that it was found for.
_is_found = contextvars.ContextVar("is_found", default=False)


class _OtherCall(Exception):
    """JAX would trace a shared program again, so the call is unlike the one it was found for."""


class CachedJit:
    """`jax.jit(f, **options)`, which compiles nothing that an equal one has."""

    def __init__(self, f: Callable[..., PyTree], **options: Any) -> None:
        self._own, self._options = jax.jit(f, **options), options
        self._name = getattr(f, "__name__", "program")
        self._found: dict[Hashable, jax.stages.Wrapped] = {}
        self._latest: jax.stages.Wrapped | None = None

    def __call__(self, *arguments: PyTree) -> PyTree:
        # Nearly every call is like the last, and JAX's own dispatch tells that at no cost.
        if self._latest is not None:
            with contextlib.suppress(_OtherCall):
                return self._latest(*arguments)
        with self._found_for(arguments) as program:
            return program(*arguments)

    def lower(self, *arguments: PyTree) -> jax.stages.Lowered:
        with self._found_for(arguments) as program:
            return program.lower(*arguments)

    @contextlib.contextmanager
    def _found_for(self, arguments: tuple[PyTree, ...]) -> Iterator[jax.stages.Wrapped]:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            yield self._own
            return
        leaves, structure = jax.tree.flatten(arguments)
        call = _context.eval_shape(), structure, *map(jax.typeof, leaves)
        if call not in self._found:
            self._found[call] = self._find(arguments)
        self._latest, token = self._found[call], _is_found.set(True)
        try:
            yield self._found[call]
        finally:
            _is_found.reset(token)

    def _find(self, arguments: tuple[PyTree, ...]) -> jax.stages.Wrapped:
        traced = self._own.trace(*arguments)
        jaxpr = traced.jaxpr
        if jaxpr.effects or calls_python(jaxpr):
            return self._own
        [(form, constants)] = likenesses([jaxpr])
        if not _may_outlive_model(constants):
            return self._own
        options, layout = jax.tree.flatten(self._options)
        around = _context.eval_shape(), jax.tree.structure(arguments), layout, *options
        key, results = (form, digest(constants), around), jax.tree.structure(traced.out_info)
        return _compiled(_Program(key, results, jaxpr, self._name, self._options))


@dataclasses.dataclass(unsafe_hash=True)
class _Program:
    key: Hashable
    results: Any
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)
    name: str = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(program: _Program) -> jax.stages.Wrapped:
    # JAX reads the constants again for each device or call, and their owner may have changed them.
    program.jaxpr = snapshot(program.jaxpr)

    def run(*arguments: PyTree) -> PyTree:
        if not _is_found.get():
            raise _OtherCall
        closed = program.jaxpr
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(program.results, results)

    run.__name__ = program.name
    return jax.jit(run, **program.options)


def _may_outlive_model(constants: list[Any]) -> bool:
    arrays = [constant for constant in constants if isinstance(constant, jax.Array)]
    size = sum(getattr(constant, "nbytes", 0) for constant in constants)
    return size <= _MOST_CONSTANT_BYTES and all(array.is_fully_addressable for array in arrays)
