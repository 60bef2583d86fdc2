"""Choosing inside a program: by a branch on a CPU, and by selecting where a branch would wait."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from adapters._core.platforms import on_cpu
from adapters._core.rewriting import bind
from adapters._core.trees import PyTree, select

T = TypeVar("T")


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
    """Like `when`, with no branch, before which a step would have to hold all its gradients.

    Each new array is selected as soon as it is made, and whatever follows reads the selection.
    If the weights read the moments from before their selection, the compiler would have to keep
    the old moments beside the new ones.
    """
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return jax.lax.cond(condition, change, lambda same: same, old)
    structure: Any
    leaves, structure = jax.tree.flatten(old)
    closed = jax.make_jaxpr(lambda old: structure.flatten_up_to(change(old)))(old)
    jaxpr = closed.jaxpr
    known = dict(zip(map(id, jaxpr.constvars + jaxpr.invars), closed.consts + leaves, strict=True))
    replaces = dict(zip(map(id, jaxpr.outvars), leaves, strict=True))
    chosen = set()

    def read(variable: PyTree) -> jax.Array:
        return variable.val if isinstance(variable, Literal) else known[id(variable)]

    for equation in jaxpr.eqns:
        results = bind(equation, list(map(read, equation.invars)))
        for name, result in zip(map(id, equation.outvars), results, strict=True):
            if name in replaces:
                result = jnp.where(condition, result, replaces[name])
                chosen.add(name)
            known[name] = result

    def result_for(variable: PyTree, leaf: jax.Array) -> jax.Array:
        is_selected = id(variable) in chosen and replaces[id(variable)] is leaf
        return read(variable) if is_selected else select(condition, read(variable), leaf)

    return structure.unflatten(map(result_for, jaxpr.outvars, leaves))
