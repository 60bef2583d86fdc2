"""The built-in metrics: for classes, for yes-or-no outputs, and for real-valued labels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import check_choice, check_count, check_number
from adapters._core.trees import Array, PyTree, Shapes, as_float, is_float
from adapters._scoring import labels
from adapters._scoring.labels import IGNORED, Binary, Classes, Decisions, LabelKind, has_classes
from adapters._scoring.scorer import LossArguments, Scorer
from adapters._scoring.sums import PLAIN_SUMS, Fold, namespace, ratio, require_room
from adapters._scoring.terms import BY_NAME
from adapters.metrics._base import BuiltInMean, Counting

__all__ = [
    "AUC",
    "Accuracy",
    "BinaryAccuracy",
    "ConfusionMatrix",
    "CosineSimilarity",
    "F1Score",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Perplexity",
    "Precision",
    "R2Score",
    "Recall",
    "RootMeanSquaredError",
    "TopKAccuracy",
]

_BUCKET, _REACH = 256, math.asinh(1000)


class Accuracy(BuiltInMean, names="accuracy acc categorical_accuracy sparse_categorical_accuracy"):
    """How often the highest score is the label's; with one output, as `BinaryAccuracy`.

    Args:
        from_logits: False if a single output is a probability.
    """

    higher_is_better = _decides = True

    def __init__(
        self, *, from_logits: bool = True, ignore_label: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Decisions(from_logits=from_logits, ignore_label=ignore_label)
        self._cut = _cut_for(0.5, from_logits)

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        if has_classes(y_pred):
            return y_pred.argmax(-1) == y_true
        return (y_pred > self._cut) == (y_true > 0.5)


class BinaryAccuracy(BuiltInMean, names="binary_accuracy"):
    """How often each output is on its label's side of a threshold."""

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
        self._cut = _cut_for(threshold, from_logits)

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return (y_pred > self._cut) == (y_true > 0.5)


class TopKAccuracy(
    BuiltInMean, names="top_k_accuracy top_k_categorical_accuracy sparse_top_k_categorical_accuracy"
):
    """How often the label is among the `k` highest scores. A tie goes to the later class.

    Args:
        k: How many classes count as a hit.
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


class Perplexity(BuiltInMean, names="perplexity"):
    """`exp` of the mean cross-entropy over all positions."""

    higher_is_better = False

    def __init__(
        self, *, from_logits: bool = True, ignore_label: int | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Classes(from_logits=from_logits, ignore_label=ignore_label)

    def result(self, sums: PyTree) -> Any:
        return namespace(sums.total).exp(sums.mean())

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return labels.crossentropy(y_true, self._label_kind.logits(y_pred))


class _Deciding(Counting):
    _decides = True

    def __init__(
        self,
        *,
        threshold: float | None = None,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._label_kind = Decisions(from_logits=from_logits, ignore_label=ignore_label)
        self._threshold = threshold
        self._cut = _cut_for(0.5 if threshold is None else threshold, from_logits)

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
    _score: Callable[..., Any]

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
        super().__init__(threshold=threshold, from_logits=from_logits, name=name)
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
        right = _by_cell(weights * (true == predicted), true, count)
        return _Counts(right, _by_cell(weights, predicted, count), _by_cell(weights, true, count))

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


class Precision(_ByClass, names="precision"):
    """The share of a class's predictions that are right; 0 if it has none."""

    def _score(self, counts: _Counts) -> Any:
        return ratio(counts.right, counts.predicted)


class Recall(_ByClass, names="recall"):
    """The share of a class's labels that are found; 0 if it has none."""

    def _score(self, counts: _Counts) -> Any:
        return ratio(counts.right, counts.true)


class F1Score(_ByClass, names="f1_score f1"):
    """The harmonic mean of precision and recall."""

    def _score(self, counts: _Counts) -> Any:
        return ratio(2 * counts.right, counts.predicted + counts.true)


class ConfusionMatrix(_Deciding, names="confusion_matrix"):
    """An array of total weights, with a row for each true class and a column for each predicted.

    Args:
        from_logits: False if a single output is a probability.
    """

    def sums(self, y_true: jax.Array, y_pred: jax.Array, sample_weight: PyTree = None) -> jax.Array:
        true, predicted, count = self._classes(y_true, y_pred)
        require_room(f"With {count:,} classes, {self._label}", count**2)
        cells = _by_cell(sample_weight.ravel(), true * count + predicted, count**2, spare=count)
        return jnp.reshape(cells, (count, count))

    def result(self, sums: PyTree) -> Any:
        return sums


class AUC(Counting, names="auc roc_auc"):
    """The area under a curve; for several classes, the mean of each against the rest.

    Scores are counted in bins that are evenly spaced in `asinh(logit)`, for logits from -1000 to
    1000. By default a bin is 0.0074 logits wide near 0, and 0.74% of the logit far from it.
    Scores in one bin count as tied. A class needs positive labels to count, and for "ROC" negative
    ones too; if none has, the value is NaN.

    Args:
        num_thresholds: The number of bins.
        curve: "ROC"; "PR" for precision against recall, interpolated as in Keras; or "AP" for
            that curve in steps, which is scikit-learn's average precision.
    """

    higher_is_better = True

    def __init__(
        self,
        *,
        num_thresholds: int = 2048,
        multi_label: bool = False,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
        curve: str = "ROC",
    ) -> None:
        super().__init__(name=name)
        self._curve = str(curve).upper()
        check_choice("curve", self._curve, ("ROC", "PR", "AP"))
        self._bins = check_count("num_thresholds", num_thresholds, 2)
        self._multi_label, self._from_logits = multi_label, from_logits
        kind: Any = Binary if multi_label else functools.partial(Decisions, by_rank=False)
        self._label_kind = kind(from_logits=from_logits, ignore_label=ignore_label)

    def sums(self, y_true: jax.Array, y_pred: jax.Array, sample_weight: PyTree = None) -> Any:
        count = y_pred.shape[-1] if has_classes(y_pred) else 1
        if count > 1 and not self._multi_label:
            logits = _against_the_rest(y_pred if self._from_logits else _log(y_pred))
            positive = jax.nn.one_hot(y_true, count, dtype=bool)
            sample_weight = jnp.broadcast_to(sample_weight[..., None], logits.shape)
        else:
            logits = y_pred if self._from_logits else _log(y_pred) - _log(1 - y_pred)
            positive = y_true > 0.5
        place = (jnp.arcsinh(logits) / _REACH + 1) * (self._bins / 2)
        bins = jnp.clip(place, 0, self._bins - 1).astype(int).reshape(-1, count)
        rows = positive.reshape(-1, count) * count + jnp.arange(count)[None]
        require_room(f"With {count:,} classes, {self._label}", size := 2 * count * self._bins)
        cells = _by_cell(sample_weight.ravel(), (rows * self._bins + bins).ravel(), size)
        return cells.reshape(2, count, self._bins), (sample_weight * jnp.isnan(logits)).sum()

    def result(self, sums: PyTree) -> Any:
        cells, unranked = sums
        xp = namespace(cells)
        totals = cells.sum(-1, keepdims=True)
        negatives, positives = ratio(cells, totals)
        if self._curve == "ROC":
            heights, defined = negatives.cumsum(-1) - negatives / 2, (totals > 0).all(0).sum()
        else:
            heights, defined = _precisions(cells, self._curve == "PR"), (totals[1] > 0).sum()
        unknown = (unranked > 0) | ((defined == 0) & (totals > 0).any())
        return xp.where(unknown, xp.nan, ratio((positives * heights).sum(), defined))


BY_NAME["metric"]["pr_auc"] = functools.partial(AUC, curve="PR")
BY_NAME["metric"]["average_precision"] = functools.partial(AUC, curve="AP")


class MeanAbsoluteError(BuiltInMean, names="mean_absolute_error mae"):
    """The mean of `abs(y_true - y_pred)`."""

    higher_is_better = False

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return jnp.abs(y_pred - y_true)


class MeanSquaredError(BuiltInMean, names="mean_squared_error mse"):
    """The mean of `(y_true - y_pred) ** 2`."""

    higher_is_better = False

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return (y_pred - y_true) ** 2


class RootMeanSquaredError(MeanSquaredError, names="root_mean_squared_error rmse"):
    """The square root of the mean squared error over all the data."""

    def result(self, sums: PyTree) -> Any:
        return sums.mean() ** 0.5


class CosineSimilarity(BuiltInMean, names="cosine_similarity"):
    """The mean cosine between labels and predictions along the last axis: 1 is best."""

    higher_is_better = True

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return labels.cosine(self._label, y_true, y_pred)


class R2Score(Counting, names="r2_score r2"):
    """The share of the labels' variance that the predictions explain, for each output.

    An output whose labels are all equal scores 1 if it is predicted exactly, and otherwise 0.

    Args:
        class_aggregation: How outputs are combined: "uniform_average",
            "variance_weighted_average", or None for an array by output.
    """

    higher_is_better = True
    _label_kind = LabelKind()

    def __init__(
        self, *, class_aggregation: str | None = "uniform_average", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        choices = ("uniform_average", "variance_weighted_average", None)
        check_choice("class_aggregation", class_aggregation, choices)
        self._aggregation = class_aggregation

    def sums(self, y_true: jax.Array, y_pred: jax.Array, sample_weight: PyTree = None) -> Any:
        count = y_pred.shape[-1] if has_classes(y_pred) else 1
        y, p, w = (as_float(a).reshape(-1, count) for a in (y_true, y_pred, sample_weight))
        origin = jnp.take_along_axis(y, w.argmax(0, keepdims=True), axis=0)
        terms = jnp.stack([w, w * (y - origin), w * (y - origin) ** 2, w * (y - p) ** 2])
        return origin[0], jnp.where(w[None] != 0, terms, 0).sum(1)

    def result(self, sums: PyTree) -> Any:
        weight, first, second, error = sums
        xp = namespace(sums)
        variance = xp.maximum(second - first * ratio(first, weight), 0)
        constant = xp.where(xp.isnan(error), error, error == 0)
        scores = xp.where(variance == 0, constant, 1 - ratio(error, variance))
        scores = scores * (weight > 0)
        if self._aggregation is None:
            return scores
        shares = weight > 0
        if self._aggregation == "variance_weighted_average":
            shares = xp.where(variance.any(), variance, shares)
        return ratio((shares * scores).sum(), shares.sum())

    def _fold(self) -> Fold:
        return _AroundOrigin(self.result)


class _AroundOrigin(NamedTuple):
    """The `Fold` of R2's sums. They are taken around one label, the origin, of the first batch.

    Plain squares of labels with a large mean would drown their variance.
    """

    result: Callable[[PyTree], PyTree]

    def start(self, like: Shapes) -> Any:
        origin, sums = like
        return np.zeros(origin.shape, origin.dtype), PLAIN_SUMS.start(sums)

    def merge(self, total: PyTree, measured: PyTree) -> Any:
        (origin, so_far), (own_origin, sums) = total, measured
        origin = jnp.where(PLAIN_SUMS.finish(so_far, sums)[0] > 0, origin, own_origin)
        weight, first, second, error = sums
        shift = own_origin - origin
        second = second + shift * (2 * first + shift * weight)
        moved = jnp.stack([weight, first + shift * weight, second, error])
        return origin, PLAIN_SUMS.merge(so_far, moved)

    def finish(self, total: PyTree, like: Shapes) -> Any:
        return self.result(PLAIN_SUMS.finish(total[1], like[1]))


def _cut_for(threshold: float, from_logits: bool) -> float:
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


def _by_cell(weights: jax.Array, cells: jax.Array, size: int, spare: int = 1) -> jax.Array:
    """The sum of the weights in each cell.

    Added one by one, many weights pile up rounding errors. So they are added in buckets, as many
    as fit in `4 * spare` times their own memory.
    """
    bucket = max(_BUCKET, size // (4 * spare))
    many = weights.size > bucket and is_float(weights)
    return jax.ops.segment_sum(weights, cells, size, bucket_size=bucket if many else None)


def _precisions(cells: Array, interpolated: bool) -> Array:
    """The precision once each bin is called positive, or its mean as the bin is taken in evenly.

    That mean is the integral of the interpolation by Davis and Goadrich (2006).
    """
    hits, calls = cells[1], cells.sum(0)
    all_hits, all_calls = (part[..., ::-1].cumsum(-1)[..., ::-1] for part in (hits, calls))
    if not interpolated:
        return ratio(all_hits, all_calls)
    slope, growth = ratio(hits, calls), namespace(cells).log1p(ratio(calls, all_calls - calls))
    return slope + (all_hits - slope * all_calls) * ratio(growth, calls)


def _log(probabilities: jax.Array) -> jax.Array:
    """A finite logarithm that, unlike a loss's, keeps the smallest probabilities apart."""
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))


def _against_the_rest(logits: jax.Array) -> jax.Array:
    """`log(p / (1 - p))` for each class, also where the top class's `p` rounds to 1."""
    top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    rest = jax.nn.logsumexp(jnp.where(top, -jnp.inf, logits), axis=-1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(top, logits - rest, log_p - jnp.log1p(-jnp.exp(log_p)))
