"""Choosing inside a program: by a branch on a CPU, and by selecting where a branch would wait."""

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from adapters._core.platforms import on_cpu
from adapters._core.rewriting import bind
from adapters._core.trees import PyTree, select

T = TypeVar("T")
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
