"""Metrics for real-valued labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import check_choice
from adapters._core.trees import PyTree, Shapes, as_float
from adapters._scoring.labels import LabelKind, cosine, has_classes
from adapters._scoring.sums import PLAIN_SUMS, Fold, namespace, ratio
from adapters.metrics._base import BuiltInMean, Counting


class MeanAbsoluteError(BuiltInMean, names="mean_absolute_error mae"):
    """The mean of `abs(y_true - y_pred)`."""

    higher_is_better = False
    _label_kind = LabelKind()

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return jnp.abs(y_pred - y_true)


class MeanSquaredError(BuiltInMean, names="mean_squared_error mse"):
    """The mean of `(y_true - y_pred) ** 2`."""

    higher_is_better = False
    _label_kind = LabelKind()

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return (y_pred - y_true) ** 2


class RootMeanSquaredError(MeanSquaredError, names="root_mean_squared_error rmse"):
    """The square root of the mean squared error over all the data."""

    def result(self, sums: PyTree) -> Any:
        return sums.mean() ** 0.5


class CosineSimilarity(BuiltInMean, names="cosine_similarity"):
    """The mean cosine between labels and predictions along the last axis: 1 is best."""

    higher_is_better = True
    _label_kind = LabelKind()

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return cosine(self._label, y_true, y_pred)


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
