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
from adapters._core.errors import listing
from adapters._core.paths import by_path, replace_by_path
from adapters._core.ties import copies
from adapters._core.trees import Params


class Ties:
    """For each copy among some paths: the path that it follows, and whether the two are equal."""

    def __init__(self, follows: dict[str, tuple[str, jax.Array]]) -> None:
        self._follows = follows

    @classmethod
    def among(cls, paths: Collection[str], adapter: Adapter, params: Params) -> Self:
        origins = origins_of(adapter, params)
        groups, doubtful = copies({p: origin for p, origin in origins.items() if p in paths})
        if doubtful:
            raise ValueError(
                f"{listing(doubtful[0])} hold the same array in different layers, which may be "
                "meant as one weight or as two. To tie them, hold it once, as eqx.nn.Shared does. "
                "To train each on its own, give one a copy: jnp.copy(array)."
            )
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
