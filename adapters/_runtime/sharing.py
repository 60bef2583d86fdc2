"""Compiled programs, shared by all models of a process whose traced programs are the same.

Each model traces its own Python, and the result is the key. So whatever changes what a step
computes, be it a global variable or an edited function, also finds another program.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from adapters._core.jaxprs import calls_python
from adapters._core.likeness import digest, likenesses, snapshot
from adapters._core.trees import PyTree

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


class Shared:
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
