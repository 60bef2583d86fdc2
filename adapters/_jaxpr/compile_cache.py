"""When two traced programs are the same, and compiling those once for all models of a process.

Each model traces its own Python, and the result is the key. So whatever changes what a step
computes, be it a global variable or an edited function, also finds another program.
"""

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
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import cpu_convolution_options
from adapters._core.devices import on_cpu
from adapters._core.trees import PyTree, is_key
from adapters._jaxpr.analysis import AnyJaxpr, Atom, calls_python, equations, interpret, opened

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


def program_keys(
    programs: Sequence[AnyJaxpr], may_vary: Callable[[JaxprEqn], bool] = lambda equation: True
) -> list[ProgramKey]:
    """Each program's key. Inside an operation that may not vary, constants count as form."""
    named = functools.cache(repr)

    @functools.cache
    def key(program: AnyJaxpr) -> ProgramKey:
        constants: list[Any] = []
        body: list[Hashable] = []

        def constant(atom: Atom, value: Any) -> Any:
            constants.append(value)
            return type(atom), len(constants), atom.aval

        def setting(value: Any, within: JaxprEqn) -> object:
            if isinstance(value, tuple | list):
                return tuple(setting(part, within) for part in value)
            if not isinstance(value, AnyJaxpr):
                return _hashable(value)
            form, own = key(value)
            constants.extend(own if may_vary(within) else ())
            return form if may_vary(within) else (form, digest(own))

        def step(e: JaxprEqn, operands: list[Any]) -> list[Any]:
            ignored = _FOR_DERIVATIVES.get(e.primitive.name, ())
            params = [(k, setting(v, e)) for k, v in e.params.items() if k not in ignored]
            shapes = tuple(result.aval for result in e.outvars)
            body.append((e.primitive, named(e.ctx), shapes, *params, *operands))
            return [(len(body), place) for place in range(len(shapes))]

        inputs = tuple(variable.aval for variable in opened(program).invars)
        results = interpret(program, range(len(inputs)), step, constant)
        return ProgramKey((inputs, len(constants), tuple(body), *results), constants)

    return list(map(key, programs))


def _hashable(value: Any) -> object:
    """A hashable form of an operation's setting. An unhashable setting equals no other."""
    if isinstance(value, float | complex | np.ndarray | np.generic):
        return np.shape(value), np.result_type(value), digest([value])
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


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


def snapshot(value: T, copies: dict[int, Any] | None = None) -> T:
    """A program or a constant with arrays of its own, which no change to the originals reaches.

    A trace only refers to a NumPy array, and on a CPU a JAX array may share the memory of one.
    """
    copies = {} if copies is None else copies
    if id(value) not in copies:  # The original is kept, or another object could take its id.
        copies[id(value)] = value, _copied(value, functools.partial(snapshot, copies=copies))
    return copies[id(value)][1]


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
    if isinstance(old, AnyJaxpr):
        jaxpr = opened(old)
        equations = [
            one.replace(invars=of(one.invars), params={k: of(v) for k, v in one.params.items()})
            for one in jaxpr.eqns
        ]
        new = jaxpr.replace(eqns=equations, outvars=of(jaxpr.outvars))
        return ClosedJaxpr(new, of(old.consts)) if isinstance(old, ClosedJaxpr) else new
    return copy.deepcopy(old) if hasattr(old, "__array__") else old


_MOST_PROGRAMS = 64
_MOST_CONSTANT_BYTES = 2**22  # A shared program outlives its model, and keeps its constants alive.


@jax.tree_util.register_static
class _Context:
    """Stands for the settings of JAX that bear on a trace, such as the precision of matmuls."""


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
        [(form, constants)] = program_keys([jaxpr])
        size = sum(getattr(constant, "nbytes", 0) for constant in constants)
        are_local = all(getattr(c, "is_fully_addressable", True) for c in constants)
        if size > _MOST_CONSTANT_BYTES or not are_local:
            return self._own
        options, layout = jax.tree.flatten(self._options)
        around = _context.eval_shape(), jax.tree.structure(arguments), layout, *options
        key, results = (form, digest(constants), around), jax.tree.structure(traced.out_info)
        return _compiled(_CacheEntry(key, results, jaxpr, self._name, self._options))


@dataclasses.dataclass(unsafe_hash=True)
class _CacheEntry:
    key: Hashable
    results: Any
    jaxpr: ClosedJaxpr = dataclasses.field(compare=False)
    name: str = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(program: _CacheEntry) -> jax.stages.Wrapped:
    # JAX reads the constants again for each device or call, and their owner may have changed them.
    program.jaxpr = snapshot(program.jaxpr)

    def run(*arguments: PyTree) -> PyTree:
        if not _is_found.get():
            raise _OtherCall
        closed = program.jaxpr
        results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(program.results, results)

    run.__name__ = program.name
    names = (equation.primitive.name for equation, _ in equations(program.jaxpr))
    if on_cpu() and "conv_general_dilated" in names and "compiler_options" not in program.options:
        return jax.jit(run, **program.options, compiler_options=cpu_convolution_options())
    return jax.jit(run, **program.options)
