"""The base class of losses."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.scoring import Offer, Scorer
from adapters._core.weighting import Masked, Weighted


class Loss(Scorer):
    """A term of the training loss, with a name and a weight.

    Wrap a function, or subclass and write `call`. Either takes its arguments by name (`y_true`,
    `y_pred`, `params`, ...) and returns one value per row or element, or the batch's mean.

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
        if not callable(f):
            raise TypeError(f"Loss needs a function, or a subclass with a call method, got {fn!r}.")
        if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
            raise ValueError(f"The weight of a loss must be a finite number, got {weight!r}.")
        super().__init__(f, name, self if fn is None else fn)
        self.weight = weight

    def __call__(
        self, y_true: Any = None, y_pred: Any = None, sample_weight: Any = None, **others: Any
    ) -> jax.Array:
        """Return this term for one batch: its weighted mean, times `weight`.

        Args:
            y_true: The labels.
            y_pred: The predictions.
            sample_weight: Weights per row or per element.
            **others: Whatever else the function asks for, such as `params`.
        """
        data = {"y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight}
        data = {k: jnp.asarray(v) if isinstance(v, list) else v for k, v in data.items()}
        return self._measure(data | others).mean()

    def _measure(self, offer: Offer) -> Weighted:
        values = self._call(offer)
        if not isinstance(values, Masked | numbers.Real) and not hasattr(values, "shape"):
            raise TypeError(
                f"{self._label} returned {type(values).__name__}, but a loss must return an array. "
                "For several terms, pass a list or dict of losses."
            )
        sums = self._weigh(values, offer, differentiated=offer.get("training", True))
        return Weighted(sums.total * self.weight, sums.weight, sums.basis)
