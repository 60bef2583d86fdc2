"""Named axes, which a module that was written for `pmap` averages its batch statistics over."""

import functools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import jax

from adapters._core.added import collect, pass_on
from adapters._core.trees import PyTree

T = TypeVar("T")


def unbound_name(error: NameError) -> str | None:
    """The axis that an error complains of. JAX tells of an axis name in no other way."""
    found = re.search(r"unbound axis name: (\S+?)\.?(\s|$)", str(error))
    return found[1] if found else None


def is_bound(name: Hashable) -> bool:
    try:
        jax.lax.axis_size(name)
    except NameError:
        return False
    return True


def on_one_replica(names: Iterable[str], f: Callable[[], T]) -> T:
    """`f()`, with an axis of size 1 for each name that the caller has not bound.

    A module is always given the whole batch, even on several devices, so it is the only replica.
    """
    for name in sorted(names):
        f = f if is_bound(name) else functools.partial(_within, name, f)
    return f()


def _within(name: str, f: Callable[[], T]) -> T:
    def one() -> PyTree:
        with collect() as added:
            return f(), added

    stacked = jax.vmap(one, axis_size=1, axis_name=name)()
    result, added = jax.tree.map(lambda leaf: leaf[0], stacked)
    pass_on(added)
    return result
