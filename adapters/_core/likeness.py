"""When two traced programs are the same, or the same but for their constants."""

import copy
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.jaxprs import opened
from adapters._core.keys import is_key

T = TypeVar("T")

# These say how to differentiate, which nobody does to a finished step. Each trace makes them anew.
_FOR_DERIVATIVES = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "remat2": ("policy",),
}


class Likeness(NamedTuple):
    """Programs of equal `form` and equal `constants` compute the same.

    Attributes:
        form: The operations with their settings and shapes, and what each of them reads.
        constants: The numbers and arrays in the program, at any depth, in the order of their use.
    """

    form: Hashable
    constants: list[Any]


def likenesses(
    programs: Sequence[ClosedJaxpr], may_vary: Callable[[JaxprEqn], bool] = lambda equation: True
) -> list[Likeness]:
    """Each program's likeness. Where an operation may not vary, its constants are in the form."""
    known: dict[int, Likeness] = {}

    def of(closed: Jaxpr | ClosedJaxpr) -> Likeness:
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
    of: Callable[[Jaxpr | ClosedJaxpr], Likeness],
    may_vary: Callable[[JaxprEqn], bool],
) -> Likeness:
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
    return Likeness((len(jaxpr.constvars), inputs, body, *map(atom, jaxpr.outvars)), constants)


def _plain(value: Any) -> object:
    """A hashable form of an operation's setting. An unhashable setting equals no other."""
    if isinstance(value, float | complex | np.ndarray | np.generic):
        return np.shape(value), np.result_type(value), digest([value])
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value
