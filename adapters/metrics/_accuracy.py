"""Averages over class predictions: accuracy and perplexity."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.errors import check_count, check_number
from adapters._core.trees import PyTree
from adapters._scoring.labels import (
    Binary,
    Classes,
    Decisions,
    class_logits,
    crossentropy,
    has_classes,
)
from adapters._scoring.sums import namespace
from adapters.metrics._base import BuiltInMean


def cut_for(threshold: float, from_logits: bool) -> float:
    """The prediction above which the answer is yes."""
    threshold = check_number("threshold, which is a probability,", threshold, 0, 1)
    if not from_logits:
        return threshold
    if threshold in (0, 1):
        raise ValueError(
            f"threshold={threshold} would give every prediction the same answer. It is a "
            "probability even for logits: leave it out to cut at a logit of 0."
        )
    return math.log(threshold / (1 - threshold))


class Accuracy(BuiltInMean):
    """How often the highest score is the label's; with one output, as `BinaryAccuracy`.

    Args:
        from_logits: False if a single output is a probability.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    higher_is_better = _decides = True

    def __init__(
        self, *, from_logits: bool = True, ignore_label: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Decisions(from_logits=from_logits, ignore_label=ignore_label)
        self._cut = cut_for(0.5, from_logits)

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        if has_classes(y_pred):
            return y_pred.argmax(-1) == y_true
        return (y_pred > self._cut) == (y_true > 0.5)


class BinaryAccuracy(BuiltInMean):
    """How often each output is on its label's side of a threshold.

    Args:
        threshold: The probability above which the answer is yes.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    higher_is_better = _decides = True

    def __init__(
        self,
        *,
        threshold: float = 0.5,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Binary(from_logits=from_logits, ignore_label=ignore_label)
        self._cut = cut_for(threshold, from_logits)

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return (y_pred > self._cut) == (y_true > 0.5)


class TopKAccuracy(BuiltInMean):
    """How often the label is among the `k` highest scores. A tie goes to the later class.

    Args:
        k: How many classes count as a hit.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    higher_is_better = True

    def __init__(
        self, *, k: int = 5, ignore_label: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Classes(ignore_label=ignore_label, form="numbers")
        self._k = check_count("k", k)

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        label = y_true[..., None]
        own = jnp.take_along_axis(y_pred, label, axis=-1)
        classes = jax.lax.broadcasted_iota(label.dtype, y_pred.shape, y_pred.ndim - 1)
        # Counting the classes that it beats needs no sort, and a NaN beats none.
        beaten = jnp.where(classes > label, y_pred < own, y_pred <= own).sum(-1)
        return (beaten > max(y_pred.shape[-1] - self._k, 0)) & (y_true >= 0)


class Perplexity(BuiltInMean):
    """`exp` of the mean cross-entropy over all positions.

    Args:
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    higher_is_better = False

    def __init__(
        self, *, from_logits: bool = True, ignore_label: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Classes(from_logits=from_logits, ignore_label=ignore_label)
        self._from_logits = from_logits

    def result(self, sums: PyTree) -> Any:
        return namespace(sums.total).exp(sums.mean())

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return crossentropy(y_true, class_logits(y_pred, self._from_logits))
