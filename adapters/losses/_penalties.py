"""Losses on the size of the weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.paths import by_path, require_match
from adapters._core.trees import Params, is_inexact, widen
from adapters.losses._base import Loss


class _Penalty(Loss):
    _decays = True

    def __init__(
        self,
        *,
        weight: float = 0.01,
        paths: str | Sequence[str] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, weight=weight)
        patterns = [paths] if isinstance(paths, str) else paths
        is_list = isinstance(patterns, Sequence) and all(isinstance(p, str) for p in patterns)
        if patterns is not None and not (is_list and patterns):
            raise TypeError(f"paths must be a glob or a list, such as '*/kernel', got {paths!r}.")
        self._patterns = patterns

    def _chosen(self, params: Params) -> list[jax.Array]:
        leaves = by_path(params)
        if self._patterns is not None:
            found = [require_match(self._label, glob, list(leaves)) for glob in self._patterns]
            leaves = {path: leaves[path] for paths in found for path in paths}
        return widen([leaf for leaf in leaves.values() if is_inexact(leaf)])


class L1(_Penalty):
    """`weight` times the sum of the absolute values of the params.

    Args:
        weight: The strength of the penalty.
        paths: Globs for the params that it covers, such as `"*/kernel"`. By default, all.
        name: Its key in the logs.
    """

    def call(self, params: Params) -> Any:
        # The slope of jnp.abs at 0 is 1, which would push a weight of 0 away.
        sizes = (jnp.where(leaf == 0, 0, jnp.abs(leaf)) for leaf in self._chosen(params))
        return sum(size.sum() for size in sizes)


class L2(_Penalty):
    """`weight` times the sum of the squares of the params.

    Args:
        weight: The strength of the penalty.
        paths: Globs for the params that it covers, such as `"*/kernel"`. By default, all.
        name: Its key in the logs.
    """

    def call(self, params: Params) -> Any:
        return sum((leaf * leaf.conj()).real.sum() for leaf in self._chosen(params))
