"""The base class of losses."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.errors import check_number
from adapters._core.paths import by_path, require_match
from adapters._core.trees import Params, PyTree, is_inexact, widen
from adapters._scoring.scorer import LossArguments, Scorer, with_arrays
from adapters._scoring.terms import Measurable, Named, terms_of


class Loss(Measurable):
    """A term of the training loss, with a name and a weight.

    Wrap a function, or subclass and write `call`. Either takes its arguments by name (`y_true`,
    `y_pred`, `params`, ...) and returns one value per row or element, or the batch's mean.
    It may also return `(values, weights)`, or a dict of named terms.

    Args:
        fn: The function; leave it out in a subclass.
        name: The term's key in the logs. By default, the function's or class's, in snake case.
        weight: A factor for this term in the total.
    """

    _kind = "loss"
    call: Callable[..., Any]

    def __init__(
        self, fn: Callable[..., Any] | None = None, *, name: str | None = None, weight: float = 1.0
    ) -> None:
        f = getattr(self, "call", None) if fn is None else fn
        if f is None:
            raise TypeError(
                f"{type(self).__name__} needs a function, as in Loss(fn), or a method "
                "call(self, y_true, y_pred)."
            )
        super().__init__(f, name, self if fn is None else fn)
        self.weight = check_number("The weight of a loss", weight, -math.inf)

    def __call__(
        self,
        y_true: PyTree = None,
        y_pred: PyTree = None,
        sample_weight: PyTree = None,
        **others: Any,
    ) -> jax.Array:
        """Return this term for one batch: its weighted mean, times `weight`.

        Args:
            y_true: The labels.
            y_pred: The predictions.
            sample_weight: Weights per row or per element.
            **others: Whatever else the function asks for, such as `params`.
        """
        data = {"y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight}
        terms = self._measure().take(with_arrays(data | others))
        return functools.reduce(operator.add, (term.mean() for term in terms.values()))

    def _take(self, scorer: Scorer, offer: LossArguments, *, differentiated: bool = True) -> Named:
        terms = terms_of(scorer, offer, differentiated and offer.get("training") is not False)
        return {
            name: dataclasses.replace(t, total=t.total * self.weight) for name, t in terms.items()
        }


class PlainLoss(Loss):
    """A built-in loss with no options of its own."""

    def __init__(self, *, name: str | None = None, weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)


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
