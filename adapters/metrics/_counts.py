"""Metrics that count decisions by class: precision, recall, F1 and the confusion matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.errors import check_choice
from adapters._core.trees import PyTree
from adapters._scoring.labels import IGNORED, Binary, Decisions, has_classes, masked_weights
from adapters._scoring.scorer import LossArguments, Scorer
from adapters._scoring.sums import ratio, require_room
from adapters._scoring.weighting import by_cell, tallies
from adapters.metrics._accuracy import cut_for
from adapters.metrics._base import Metric


class Counting(Metric):
    """A built-in metric whose `sums` is given one weight for each label, 0 for an ignored one."""

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> Any:
        prepared, mask = scorer.prepare(offer)
        y_true, y_pred = prepared["y_true"], prepared["y_pred"]
        weights = tallies(self._label, masked_weights(offer, y_true.shape), mask, y_true.shape)
        return self.sums(y_true, y_pred, weights)


class _Deciding(Counting):
    _decides = True

    def __init__(self, threshold: float | None, from_logits: bool, name: str | None) -> None:
        super().__init__(name=name)
        self._threshold = threshold
        self._cut = cut_for(0.5 if threshold is None else threshold, from_logits)

    def _classes(self, y_true: jax.Array, y_pred: jax.Array) -> tuple[jax.Array, jax.Array, int]:
        """True and predicted class numbers, flat, and how many classes there are."""
        if not has_classes(y_pred):
            true, predicted = y_true > 0.5, y_pred > self._cut
            return true.ravel().astype(int), predicted.ravel().astype(int), 2
        if self._threshold is not None:
            raise ValueError(
                f"{self._label} has a threshold, but predictions of shape {y_pred.shape} are "
                "decided by the highest score. Leave threshold out or, to judge each output on "
                "its own, pass multi_label=True to Precision, Recall or F1Score."
            )
        return y_true.ravel(), y_pred.argmax(-1).ravel(), y_pred.shape[-1]


class _Counts(NamedTuple):
    """Total weights by class."""

    right: Any
    predicted: Any
    true: Any


class _ByClass(_Deciding):
    higher_is_better = True

    def __init__(
        self,
        *,
        average: str | None = "auto",
        multi_label: bool = False,
        threshold: float | None = None,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(threshold, from_logits, name)
        binary = () if multi_label else ("binary",)
        check_choice("average", average, ("auto", *binary, "micro", "macro", "weighted", None))
        kind = Binary if multi_label else Decisions
        self._label_kind = kind(from_logits=from_logits, ignore_label=ignore_label)
        self._average, self._multi_label = average, multi_label

    def sums(self, y_true: jax.Array, y_pred: jax.Array, sample_weight: PyTree = None) -> _Counts:
        if self._multi_label:
            true, predicted = y_true > 0.5, y_pred > self._cut
            count = y_pred.shape[-1] if has_classes(y_pred) and self._average != "micro" else 1
            cases = (true & predicted, predicted, true)
            return _Counts(*((sample_weight * case).reshape(-1, count).sum(0) for case in cases))
        true, predicted, count = self._classes(y_true, y_pred)
        if self._average == "binary" and count != 2:
            raise ValueError(
                f"{self._label} has average='binary', but the predictions have {count} classes. "
                "Pass average='macro', 'micro', 'weighted' or None."
            )
        weights = sample_weight.ravel()
        return _Counts(
            by_cell(weights * (true == predicted), true, count),
            by_cell(weights, predicted, count),
            by_cell(weights, true, count),
        )

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> _Counts:
        """An ignored class is no class: to predict it is a miss, and it has no score to average."""
        counts = super()._batch_sums(scorer, offer)
        if self._multi_label or not has_classes(offer["y_pred"]):
            return counts
        for label in (scorer.ignore_label, offer.get(IGNORED)):
            if label is not None and 0 <= label < len(counts.predicted):
                counts = counts._replace(predicted=counts.predicted.at[label].set(0))
        return counts

    def result(self, sums: _Counts) -> Any:
        average = self._average
        if average == "auto":
            average = "binary" if len(sums.true) == 2 and not self._multi_label else "macro"
        if average == "micro":
            return self._score(_Counts(*(counts.sum() for counts in sums)))
        scores = self._score(sums)
        if average is None:
            return scores
        if average == "binary":
            return scores[1]
        # As in scikit-learn, a class that is neither seen nor predicted is left out.
        present = (sums.true + sums.predicted > 0) | self._multi_label
        shares = sums.true if average == "weighted" else present
        return ratio((shares * scores).sum(), shares.sum())

    def _score(self, counts: _Counts) -> Any:
        raise NotImplementedError


class Precision(_ByClass):
    """The share of a class's predictions that are right; 0 if it has none.

    Args:
        average: "binary" (class 1 of two), "micro", "macro", "weighted", or None for an array by
            class. "auto" is "binary" for one output or two classes, and otherwise "macro".
        multi_label: Whether each output is a yes or no of its own.
        threshold: The probability above which a yes-or-no output is a yes; 0.5 by default.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    def _score(self, counts: _Counts) -> Any:
        return ratio(counts.right, counts.predicted)


class Recall(_ByClass):
    """The share of a class's labels that are found; 0 if it has none.

    Args:
        average: "binary" (class 1 of two), "micro", "macro", "weighted", or None for an array by
            class. "auto" is "binary" for one output or two classes, and otherwise "macro".
        multi_label: Whether each output is a yes or no of its own.
        threshold: The probability above which a yes-or-no output is a yes; 0.5 by default.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    def _score(self, counts: _Counts) -> Any:
        return ratio(counts.right, counts.true)


class F1Score(_ByClass):
    """The harmonic mean of precision and recall.

    Args:
        average: "binary" (class 1 of two), "micro", "macro", "weighted", or None for an array by
            class. "auto" is "binary" for one output or two classes, and otherwise "macro".
        multi_label: Whether each output is a yes or no of its own.
        threshold: The probability above which a yes-or-no output is a yes; 0.5 by default.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    def _score(self, counts: _Counts) -> Any:
        return ratio(2 * counts.right, counts.predicted + counts.true)


class ConfusionMatrix(_Deciding):
    """An array of total weights, with a row for each true class and a column for each predicted.

    Args:
        threshold: The probability above which a single output is a yes; 0.5 by default.
        from_logits: False if a single output is a probability.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
    """

    def __init__(
        self,
        *,
        threshold: float | None = None,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(threshold, from_logits, name)
        self._label_kind = Decisions(from_logits=from_logits, ignore_label=ignore_label)

    def sums(self, y_true: jax.Array, y_pred: jax.Array, sample_weight: PyTree = None) -> jax.Array:
        true, predicted, count = self._classes(y_true, y_pred)
        require_room(f"With {count:,} classes, {self._label}", count**2)
        cells = by_cell(sample_weight.ravel(), true * count + predicted, count**2, spare=count)
        return jnp.reshape(cells, (count, count))

    def result(self, sums: PyTree) -> Any:
        return sums
