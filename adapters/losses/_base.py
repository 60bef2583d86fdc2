"""The base class of losses."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax

from adapters._core.errors import check_number
from adapters._core.trees import PyTree
from adapters._scoring.returned import Returned, terms_of
from adapters._scoring.scorer import LossArguments, Scorer
from adapters._scoring.terms import Measurable, Measure, Named, resolve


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
    _is_weight_decay = False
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
        terms = self._take_by_hand(data | others)
        return functools.reduce(operator.add, (term.mean() for term in terms.values()))

    def _take(self, scorer: Scorer, offer: LossArguments, *, differentiated: bool = True) -> Named:
        differentiated &= offer.get("training") is not False
        return {
            name: t.replace(total=t.total * self.weight, is_weight_decay=self._is_weight_decay)
            for name, t in terms_of(Returned.by(scorer, offer, differentiated)).items()
        }


def as_loss(given: Any) -> Measure[Named]:
    """The loss that one name, function or instance stands for."""
    if not isinstance(loss := resolve("loss", given, Loss), Loss):
        raise TypeError(
            f"Got the metric {type(loss).__name__} as a loss. Pass it in metrics=, "
            "and take the loss from adapters.losses."
        )
    return loss._measure()  # noqa: SLF001
