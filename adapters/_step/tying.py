"""Training the copies of one weight as one.

Each copy keeps its own path, so a part can be frozen or loaded on its own. Copies count as one
weight for as long as they are equal: the optimizer sees their summed gradient at the first path,
and the others follow it.
"""

from collections.abc import Collection
from typing import Self

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter, origins_of
from adapters._core.errors import listing, warn
from adapters._core.paths import by_path, replace_by_path
from adapters._core.ties import Origin, copies
from adapters._core.trees import Params


class Ties:
    """For each copy among some paths: the path that it follows, and whether the two are equal."""

    def __init__(self, follows: dict[str, tuple[str, jax.Array]]) -> None:
        self._follows = follows

    @classmethod
    def among(cls, paths: Collection[str], adapter: Adapter, params: Params) -> Self:
        groups = copies(_origins(paths, adapter, params))[0]
        values = by_path(params) if groups else {}
        pairs = ((first, path) for first, *others in groups for path in others)
        return cls(
            {path: (first, jnp.array_equal(values[first], values[path])) for first, path in pairs}
        )

    def summed(self, grads: Params) -> Params:
        if not self._follows:
            return grads
        new = by_path(grads)
        for path, (first, equal) in self._follows.items():
            new[first] = new[first] + jnp.where(equal, new[path], 0)
            new[path] = jnp.where(equal, 0, new[path])
        return replace_by_path(grads, new)

    def followed(self, params: Params) -> Params:
        if not self._follows:
            return params
        new = by_path(params)
        for path, (first, equal) in self._follows.items():
            new[path] = jnp.where(equal, new[first], new[path])
        return replace_by_path(params, new)


def warn_of_untied(paths: Collection[str], adapter: Adapter, params: Params) -> None:
    """Warn of one array in different layers, which the user may mean as a tie but is none."""
    for group in copies(_origins(paths, adapter, params))[1][:1]:
        warn(
            f"{listing(group)} hold the same array in different layers, so they start equal but "
            "are not tied: each trains on its own. To tie them, hold the weight once, as "
            "eqx.nn.Shared does. To keep them apart, give each a copy."
        )


def _origins(paths: Collection[str], adapter: Adapter, params: Params) -> dict[str, Origin]:
    return {path: origin for path, origin in origins_of(adapter, params).items() if path in paths}
