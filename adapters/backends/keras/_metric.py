"""Keras's metrics, whose variables go from batch to batch among the totals of a pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import keras
import numpy as np

from adapters._core.errors import warn
from adapters._core.injection import name_of
from adapters._core.trees import PyTree, Shapes, cast_like, strong, with_zeros
from adapters._scoring.label_kinds import LabelKind, has_classes
from adapters._scoring.measure import Measurable, Measure
from adapters._scoring.readings import Reading
from adapters._scoring.scorer import Offer, Scorer
from adapters._scoring.weighting import spread
from adapters.backends.keras import _private
from adapters.backends.keras._copy import Copy, require_jax
from adapters.backends.keras._loss import KerasLoss
from adapters.metrics import Metric
from adapters.metrics._resolve import as_metric

_WEIGHTED_BY_ROW = keras.metrics.Mean, keras.metrics.FBetaScore, keras.metrics.R2Score


def translate(given: Any, name: str | None = None) -> Any:
    """Ours for a Keras metric or loss, or for a function of labels and predictions by position."""
    if isinstance(given, keras.Loss):
        return KerasLoss(given, name)
    if isinstance(given, type) or not callable(given):
        return given
    if not isinstance(given, keras.Metric):
        given = keras.metrics.MeanMetricWrapper(given, name=name_of(given).strip("<>"))
    return KerasMetric(given, name or given.name)


class _Batch(NamedTuple):
    y_true: jax.Array
    y_pred: jax.Array
    sample_weight: jax.Array | None


class _Total(NamedTuple):
    variables: list[jax.Array]
    figure: PyTree


class KerasMetric(Metric):
    """A `keras.Metric`, run on copies so that the user's object is never updated."""

    _per_output = True

    def __init__(self, metric: keras.Metric, name: str) -> None:
        require_jax()
        Measurable.__init__(self, self._of_batch, name, metric)
        self._metric, self.higher_is_better = metric, _private.higher_is_better(metric)

    def _metric_for(self, batch: _Batch) -> keras.Metric:
        return self._metric

    def _of_batch(
        self, y_true: jax.Array, y_pred: jax.Array, sample_weight: jax.Array | None = None
    ) -> PyTree:
        """Traced only to see which form of the labels the metric was written for."""
        batch = _Batch(y_true, y_pred, None)
        return _total(_updated(Copy(self._metric_for(batch)).root, batch)).figure

    def _take(self, scorer: Scorer, offer: Offer) -> Reading:
        prepared, _ = scorer.prepare(offer)
        batch = _Batch(prepared["y_true"], prepared["y_pred"], prepared.get("sample_weight"))
        metric = self._metric_for(batch)
        if batch.sample_weight is not None and _weighs_elements(metric):
            # Keras would match the weights with the last axes, and not the first.
            labels = (
                batch.y_true if getattr(metric, "sparse_y_true", True) else batch.y_true[..., 0]
            )
            weights = spread(scorer.label, batch.sample_weight, labels.shape)
            batch = batch._replace(sample_weight=weights)
        return Reading(batch, _UpdateState(metric), self.higher_is_better)


class KerasAccuracy(KerasMetric):
    """What Keras makes of the name "accuracy", which depends on the shapes."""

    def __init__(self, name: str) -> None:
        super().__init__(keras.metrics.BinaryAccuracy(), name)
        self._by_number = keras.metrics.SparseCategoricalAccuracy()
        self._by_row = keras.metrics.CategoricalAccuracy()
        self._label_kind = _CutAtHalf()

    def _metric_for(self, batch: _Batch) -> keras.Metric:
        if not has_classes(batch.y_pred):
            return self._metric
        is_row = batch.y_true.ndim == batch.y_pred.ndim and batch.y_true.shape[-1] > 1
        return self._by_row if is_row else self._by_number


class Unweighted(Metric):
    """Any metric, with no sample weights: in Keras, only `weighted_metrics` get those."""

    def __init__(self, given: Any) -> None:
        self._inner = as_metric(given)
        self.name = self._inner.scorer.name

    def _measure(self) -> Measure[Reading]:
        inner = self._inner
        return inner._replace(take=lambda offer: inner.take({**offer, "sample_weight": None}))


class _CutAtHalf(LabelKind):
    """Takes any labels, and warns if a single output, which Keras cuts at 0.5, is a logit."""

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        return y_true, None

    def check_predictions(self, who: str, y_pred: Callable[[], np.ndarray]) -> None:
        if not has_classes(given := y_pred()) and ((given < 0) | (given > 1)).any():
            warn(
                f"As in Keras, {who} says yes above 0.5, but the predictions are not "
                "probabilities. For logits, compile with "
                "keras.metrics.BinaryAccuracy(threshold=0.0)."
            )


@dataclasses.dataclass(frozen=True, eq=False)
class _UpdateState:
    """The `Fold` that updates a metric with each batch."""

    metric: keras.Metric

    def start(self, like: Shapes) -> _Total:
        return jax.jit(lambda: _total(self._reset(with_zeros(like))))()

    def merge(self, total: _Total, measured: _Batch) -> _Total:
        metric = self._reset(measured)
        for variable, value in zip(metric.variables, total.variables, strict=True):
            variable.assign(value)
        return cast_like(_total(_updated(metric, measured)), total)

    def finish(self, total: _Total, like: Shapes) -> PyTree:
        return total.figure

    def _reset(self, batch: _Batch) -> keras.Metric:
        """An empty copy. It is shown a batch first, as some metrics make their variables then."""
        metric = Copy(self.metric).root
        metric.reset_state()
        _updated(metric, batch).reset_state()
        return metric


def _updated(metric: keras.Metric, batch: _Batch) -> keras.Metric:
    metric.update_state(batch.y_true, batch.y_pred, sample_weight=batch.sample_weight)
    return metric


def _total(metric: keras.Metric) -> _Total:
    figure = keras.tree.map_structure(keras.ops.convert_to_tensor, metric.result())
    return jax.tree.map(strong, _Total([variable.value for variable in metric.variables], figure))


def _weighs_elements(metric: keras.Metric) -> bool:
    """Whether a metric is, or extends, one of Keras's that count hits and misses by element."""
    own = next(cls for cls in type(metric).__mro__ if cls.__module__.startswith("keras."))
    return own is not keras.Metric and not issubclass(own, _WEIGHTED_BY_ROW)
