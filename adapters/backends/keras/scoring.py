"""Keras's losses and metrics, and a model's own `compute_loss` and `compute_metrics`."""

import dataclasses
import functools
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.typing import DTypeLike

from adapters._core import added
from adapters._core.errors import warn
from adapters._core.injection import name_of, without_partial
from adapters._core.paths import snake_case
from adapters._core.trees import PyTree, Shapes, cast_like, strong, with_zeros
from adapters._scoring.labels import (
    ADDED,
    AS_COMPILED,
    LOSSES,
    OUTPUTS,
    Binary,
    Classes,
    LabelKind,
    has_classes,
)
from adapters._scoring.scorer import LossArguments, Scorer, rows_of
from adapters._scoring.sums import ratio
from adapters._scoring.terms import Measurable, Measure, Named
from adapters._scoring.weighting import ROWS, BatchSums, Masked, Weighted, spread, weigh_mean
from adapters.backends.keras import private_api
from adapters.backends.keras.copies import Copy, refresh_normalization, require_jax
from adapters.losses import Loss
from adapters.metrics import Metric
from adapters.metrics._resolve import as_metric

REGULARIZATION = "regularization"
_WEIGHTED_BY_ROW = keras.metrics.Mean, keras.metrics.FBetaScore, keras.metrics.R2Score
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

    _per_output = True

    def __init__(self, given: Any, name: str | None = None, compiled: bool = False) -> None:
        require_jax()
        self._by_count = compiled and getattr(given, "reduction", "") != "mean_with_sample_weight"
        self._given, is_object = given, isinstance(given, keras.Loss)
        self._call = given.call if is_object else given
        self._dtype: DTypeLike = given.dtype if is_object else float
        inner = without_partial(given)
        owner = inner if inspect.isfunction(inner) else type(inner)
        self._is_built_in = owner.__module__.startswith("keras.")
        calls_plainly = type(given).__call__ is keras.Loss.__call__
        reduces = is_object and (given.reduction == "sum" or not calls_plainly)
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
        mask = None if is_masked_by_kind else private_api.mask_of(values)
        return values if mask is None else Masked(values, mask)

    def _reduced(
        self, y_true: jax.Array, y_pred: jax.Array, sample_weight: jax.Array | None = None
    ) -> jax.Array:
        is_mean = self._given.reduction in ("sum_over_batch_size", "mean")
        if sample_weight is not None and is_mean and not self._by_count:
            sample_weight = ratio(sample_weight, sample_weight.mean())  # It divides by the count.
        return self._given(y_true, y_pred, sample_weight)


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
        return _update_metric(Copy(self._metric_for(batch)).root, batch)

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        prepared, _ = scorer.prepare(offer)
        batch = _Batch(prepared["y_true"], prepared["y_pred"], prepared.get("sample_weight"))
        metric = self._metric_for(batch)
        base = next(cls for cls in type(metric).__mro__ if cls.__module__.startswith("keras."))
        by_element = base is not keras.Metric and not issubclass(base, _WEIGHTED_BY_ROW)
        if batch.sample_weight is not None and by_element:
            # Keras would match the weights with the last axes, and not the first.
            is_sparse = getattr(metric, "sparse_y_true", True)
            shape = batch.y_true.shape if is_sparse else batch.y_true.shape[:-1]
            batch = batch._replace(sample_weight=spread(scorer.label, batch.sample_weight, shape))
        weights, is_mean = batch.sample_weight, issubclass(base, keras.metrics.Mean)
        if weights is not None and weights.ndim > 1 and is_mean and not offer.get(AS_COMPILED):
            # Keras averages each row's weights, so a batch with more padding would count less.
            batch = batch._replace(sample_weight=weights * float(math.prod(weights.shape[1:])))
        fold = _VariablesFold(functools.partial(_empty_metric, metric), _update_metric)
        return BatchSums(batch, fold, self.higher_is_better)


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


class _Total(NamedTuple):
    """A checkpoint holds the leaves in this order."""

    variables: list[jax.Array]
    result: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class _VariablesFold:
    """The `Fold` that carries the variables of Keras's metrics from batch to batch.

    Attributes:
        empty: Gives a reset copy of a metric or model, its variables and a result. It is shown a
            batch, as some metrics make their variables only then.
        update: Adds a batch to that copy, and gives the result so far.
    """

    empty: Callable[[Any], tuple[Any, list[keras.Variable], PyTree]]
    update: Callable[[Any, Any], PyTree]

    def start(self, like: Shapes) -> _Total:
        return jax.jit(lambda: self._total(*self.empty(with_zeros(like))[1:]))()

    def merge(self, total: _Total, measured: Any) -> _Total:
        holder, variables, _ = self.empty(measured)
        for variable, value in zip(variables, total.variables, strict=True):
            variable.assign(value)
        return cast_like(self._total(variables, self.update(holder, measured)), total)

    def finish(self, total: _Total, like: Shapes) -> PyTree:
        return total.result

    def _total(self, variables: list[keras.Variable], result: PyTree) -> _Total:
        return jax.tree.map(strong, _Total([variable.value for variable in variables], result))


def _empty_metric(original: keras.Metric, batch: _Batch) -> tuple[Any, Any, PyTree]:
    metric = Copy(original).root
    metric.reset_state()
    metric.update_state(batch.y_true, batch.y_pred, sample_weight=batch.sample_weight)
    metric.reset_state()
    return metric, metric.variables, _arrays(metric.result())


def _update_metric(metric: keras.Metric, batch: _Batch) -> PyTree:
    metric.update_state(batch.y_true, batch.y_pred, sample_weight=batch.sample_weight)
    return _arrays(metric.result())


def _arrays(result: PyTree) -> PyTree:
    return keras.tree.map_structure(keras.ops.convert_to_tensor, result)


class ComputeLoss(Loss):
    """The whole loss: `compute_loss` decides what becomes of regularizers and sample weights.

    `loss` and `loss_weights` are those that `super().compute_loss` is to use.
    """

    def __init__(self, loss: Any, loss_weights: Any) -> None:
        super().__init__(self._compute, name="compute_loss")
        self._loss, self._loss_weights = loss, loss_weights

    def _measure(self) -> Measure[Named]:
        return super()._measure()._replace(absorbs=REGULARIZATION)

    def _take(self, scorer: Scorer, offer: LossArguments, *, differentiated: bool = True) -> Named:
        value = scorer.invoke({**offer, "added": offer[ADDED], "masks": offer[OUTPUTS].masks})
        return {"": weigh_mean(value, rows_of(offer))}

    def _compute(
        self,
        module: keras.Model,
        x: PyTree,
        y_pred: PyTree,
        training: bool,
        y_true: PyTree = None,
        sample_weight: PyTree = None,
        added: jax.Array | None = None,
        masks: dict[str, jax.Array | None] | None = None,
    ) -> jax.Array:
        private_api.set_masks(y_pred, masks or {})
        private_api.set_losses(module, [] if added is None else [added])
        asks = "training" in inspect.signature(module.compute_loss).parameters
        with private_api.leaving_variables_empty():
            keras.Model.compile(module, None, self._loss, self._loss_weights)
            mode = {"training": training} if asks else {}
            return module.compute_loss(x, y_true, y_pred, sample_weight, **mode)


class _ModelBatch(NamedTuple):
    """The arguments of one call of `compute_metrics`, and all that it may read of the model."""

    arguments: tuple[PyTree, PyTree, PyTree, PyTree]
    masks: dict[str, jax.Array | None]
    weights: list[jax.Array]
    tracked: dict[str, jax.Array]  # The loss, and the other means that Keras has updated by then.
    rows: jax.Array


class ComputeMetrics(Metric):
    """Logs what the method returns. Its `super()` updates the metrics that were `compiled`."""

    def __init__(self, **compiled: Any) -> None:
        Measurable.__init__(self, lambda y_pred, y_true=None: None, "compute_metrics", None)
        self._compiled = {name: metrics for name, metrics in compiled.items() if metrics}

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        models, losses = [], offer[LOSSES]

        def weights_of(given: dict[str, keras.Model]) -> list[jax.Array]:
            models.append(given["module"])
            return [weight.value for weight in given["module"].weights]

        with added.collect():  # The forward pass has added the regularizers already.
            weights = offer["module"].pass_to(weights_of)
        tracked = {name: term.mean() for name, term in losses.logged.items()} | losses.added.metrics
        tracked["loss"] = sum(term.mean() for term in losses.terms.values())
        floats = jax.tree.map(lambda one: keras.ops.cast(one, "float32"), (tracked, rows_of(offer)))
        arguments = offer["x"], offer["y_true"], offer["y_pred"], offer["sample_weight"]
        batch = _ModelBatch(arguments, dict(offer[OUTPUTS].masks), weights, *floats)
        fold = _VariablesFold(functools.partial(self._empty, models[-1]), self._update)
        metrics = fold.empty(batch)[0].metrics
        metrics += [inner for metric in metrics for inner in getattr(metric, "metrics", ())]
        keys = tuple((metric.name, private_api.higher_is_better(metric)) for metric in metrics)
        return BatchSums(batch, fold, keys=keys)

    def _empty(self, original: keras.Model, batch: _ModelBatch) -> tuple[Any, Any, PyTree]:
        model, compiled = Copy((original, self._compiled)).root
        for weight, value in zip(model.weights, batch.weights, strict=True):
            weight.assign(value)
        refresh_normalization(model)
        private_api.forget_compiled(model)
        keras.Model.compile(model, None, **compiled)
        model.reset_metrics()
        logs = self._update(model, batch)
        model.reset_metrics()
        return model, model.metrics_variables, logs

    def _update(self, model: keras.Model, batch: _ModelBatch) -> PyTree:
        """Call the method, and leave out what it only passes on: the step logs those itself."""
        for metric in model.metrics:
            if isinstance(metric, keras.metrics.Mean) and metric.name in batch.tracked:
                metric.update_state(batch.tracked[metric.name], sample_weight=batch.rows)
        private_api.set_masks(batch.arguments[2], batch.masks)
        logs, array = model.compute_metrics(*batch.arguments), keras.ops.convert_to_tensor
        return OrderedDict((k, array(one)) for k, one in logs.items() if k not in batch.tracked)
