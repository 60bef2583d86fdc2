"""Keras's losses: its formulas, under our weighting rule, or its own if they were compiled."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.typing import DTypeLike

from adapters._core.errors import warn
from adapters._core.injection import name_of, without_partial
from adapters._core.paths import snake_case
from adapters._core.trees import PyTree, Shapes, cast_like, strong, with_zeros
from adapters._scoring.labels import Binary, Classes, LabelKind, has_classes
from adapters._scoring.scorer import LossArguments, Scorer
from adapters._scoring.sums import ratio
from adapters._scoring.terms import Measurable, Measure, Named
from adapters._scoring.weighting import ROWS, BatchSums, Masked, Weighted, spread
from adapters.backends.keras import private_api
from adapters.backends.keras.copies import Copy, require_jax
from adapters.backends.keras.private_api import mask_of
from adapters.losses import Loss
from adapters.metrics import Metric
from adapters.metrics._resolve import as_metric

_ONE_LABEL_EACH = (
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "huber", "log_cosh", "poisson", "cosine_similarity"),
)


def translate_loss(given: Any) -> Any:
    if isinstance(given, keras.Metric):
        raise TypeError(
            f"Got the Keras metric {given.name!r} as a loss. Pass it in metrics=, and take the "
            "loss from keras.losses."
        )
    return KerasLoss(given) if callable(given) and not isinstance(given, type) else given


class KerasLoss(Loss):
    """A `keras.Loss`, or a function that takes the labels and the predictions by position.

    One that is `compiled` divides as in Keras: by the count of its values, not by their weights.
    """

    _per_output, _by_count = True, False

    def __init__(self, given: Any, name: str | None = None, compiled: bool = False) -> None:
        require_jax()
        self._by_count = compiled and getattr(given, "reduction", "") != "mean_with_sample_weight"
        self._given, is_object = given, isinstance(given, keras.Loss)
        self._call = given.call if is_object else given
        self._dtype: DTypeLike = given.dtype if is_object else float
        self._is_built_in, reduces = is_built_in(given), is_object and _reduces_itself(given)
        name = name or getattr(given, "name", None) or name_of(given).strip("<>")
        super().__init__(self._reduced if reduces else self._values, name=name)
        if self._is_built_in and not reduces:
            self._label_kind = _label_kind(given)

    def _take(self, scorer: Scorer, offer: LossArguments, *, differentiated: bool = True) -> Named:
        take = functools.partial(super()._take, scorer, differentiated=differentiated)
        terms = take(offer)
        if not self._by_count or offer.get("sample_weight") is None or self._f == self._reduced:
            return terms
        return {
            name: Weighted(terms[name].total, plain.weight, ROWS if plain.basis == ROWS else None)
            for name, plain in take({**offer, "sample_weight": None}).items()
        }

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array | Masked:
        if self._is_built_in and y_pred.ndim == 1:  # It would average the rows, as its last axis.
            y_pred = y_pred[:, None]
        if y_true.ndim == 1 and y_pred.shape[1:] == (1,) and self._call is self._given:
            y_true = y_true[:, None]  # Keras does that for a function.
        values = self._call(*(jnp.asarray(part, self._dtype) for part in (y_true, y_pred)))
        is_masked_by_kind = self._label_kind and self._label_kind.ignore_label is not None
        mask = None if is_masked_by_kind else mask_of(values)
        return values if mask is None else Masked(values, mask)

    def _reduced(
        self, y_true: jax.Array, y_pred: jax.Array, sample_weight: jax.Array | None = None
    ) -> jax.Array:
        is_mean = self._given.reduction in ("sum_over_batch_size", "mean")
        if sample_weight is not None and is_mean and not self._by_count:
            sample_weight = ratio(sample_weight, sample_weight.mean())  # It divides by the count.
        return self._given(y_true, y_pred, sample_weight)


def is_built_in(given: object) -> bool:
    inner = without_partial(given)
    return (inner if inspect.isfunction(inner) else type(inner)).__module__.startswith("keras.")


def _reduces_itself(loss: keras.Loss) -> bool:
    return loss.reduction == "sum" or type(loss).__call__ is not keras.Loss.__call__


def _label_kind(loss: Any) -> LabelKind | None:
    """What one of Keras's own losses expects. Keras itself checks neither labels nor scale."""
    if isinstance(loss, keras.Loss):
        name, settings = snake_case(type(loss).__name__), loss.get_config()
    else:
        arguments = inspect.signature(loss).parameters.values()
        name, settings = name_of(loss), {one.name: one.default for one in arguments}
    if settings.get("axis", -1) != -1:
        return None
    from_logits = bool(settings.get("from_logits"))
    if name == "sparse_categorical_crossentropy":
        ignored = settings["ignore_class"]
        return Classes(from_logits=from_logits, ignore_label=ignored, form="numbers_only")
    if name in ("categorical_crossentropy", "categorical_focal_crossentropy"):
        return Classes(from_logits=from_logits, form="rows")
    if name in ("binary_crossentropy", "binary_focal_crossentropy"):
        return Binary(from_logits=from_logits)
    return LabelKind() if name in _ONE_LABEL_EACH else None


_WEIGHTED_BY_ROW = keras.metrics.Mean, keras.metrics.FBetaScore, keras.metrics.R2Score


def translate_metric(given: Any, name: str | None = None) -> Any:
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
        self._metric, self.higher_is_better = metric, private_api.higher_is_better(metric)

    def _metric_for(self, batch: _Batch) -> keras.Metric:
        return self._metric

    def _of_batch(
        self, y_true: jax.Array, y_pred: jax.Array, sample_weight: jax.Array | None = None
    ) -> PyTree:
        """Traced only to see which form of the labels the metric was written for."""
        batch = _Batch(y_true, y_pred, None)
        return _total(_updated(Copy(self._metric_for(batch)).root, batch)).figure

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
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
        return BatchSums(batch, _UpdateState(metric), self.higher_is_better)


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

    def _measure(self) -> Measure[BatchSums]:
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
