"""A Keras model's own `compute_metrics`, as a metric."""

import dataclasses
from collections import OrderedDict
from typing import Any, NamedTuple

import jax
import keras

from adapters._core import added
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, Shapes, cast_like, strong, with_zeros
from adapters._scoring.measure import Measurable
from adapters._scoring.outputs import LOSSES, OUTPUTS
from adapters._scoring.readings import Reading
from adapters._scoring.scorer import Offer, Scorer, rows_of
from adapters.backends.keras import _private
from adapters.backends.keras._calling import refresh_normalization
from adapters.backends.keras._copy import Copy
from adapters.metrics import Metric


class _Batch(NamedTuple):
    """The arguments of one call, and all that it may read of the model.

    Attributes:
        tracked: The batch's loss, and the other means that Keras has updated by then, by name.
    """

    arguments: tuple[PyTree, PyTree, PyTree, PyTree]
    masks: dict[str, jax.Array | None]
    weights: list[jax.Array]
    tracked: dict[str, jax.Array]
    rows: jax.Array


class _Total(NamedTuple):
    variables: list[jax.Array]
    logs: OrderedDict[str, jax.Array]


class ComputeMetrics(Metric):
    """Logs what the method returns. Its `super()` updates `metrics` and `weighted_metrics`."""

    def __init__(self, metrics: Any, weighted_metrics: Any) -> None:
        Measurable.__init__(self, lambda y_pred, y_true=None: None, "compute_metrics", None)
        self._compiled = {"metrics": metrics, "weighted_metrics": weighted_metrics}

    def _take(self, scorer: Scorer, offer: Offer) -> Reading:
        models, losses = [], offer[LOSSES]

        def weights_of(lent: dict[str, keras.Model]) -> list[jax.Array]:
            models.append(lent["module"])
            return [weight.value for weight in lent["module"].weights]

        with added.collect():  # The forward pass has added the regularizers already.
            weights = offer["module"].lend(weights_of)
        tracked = {name: term.mean() for name, term in losses.logged.items()} | losses.added.metrics
        tracked["loss"] = sum(term.mean() for term in losses.terms.values())
        arguments = offer["x"], offer["y_true"], offer["y_pred"], offer["sample_weight"]
        masks, rows = dict(offer[OUTPUTS].masks), rows_of(offer)
        batch = _Batch(arguments, masks, weights, *jax.tree.map(_float, (tracked, rows)))
        fold = _Compute(models[-1], {name: one for name, one in self._compiled.items() if one})
        return Reading(batch, fold, keys=fold.directions(batch))


@dataclasses.dataclass(frozen=True, eq=False)
class _Compute:
    """The `Fold` that carries the variables of all the model's metrics from batch to batch."""

    model: keras.Model
    compiled: dict[str, Any]

    def start(self, like: Shapes) -> _Total:
        def empty() -> _Total:
            model, logs = self._reset(with_zeros(like))
            return _total(model, logs)

        return jax.jit(empty)()

    def merge(self, total: _Total, measured: _Batch) -> _Total:
        model, _ = self._reset(measured)
        for variable, value in zip(model.metrics_variables, total.variables, strict=True):
            variable.assign(value)
        return cast_like(_total(model, _computed(model, measured)), total)

    def finish(self, total: _Total, like: Shapes) -> PyTree:
        return total.logs

    def directions(self, batch: _Batch) -> tuple[tuple[str, bool | None], ...]:
        metrics = self._reset(batch)[0].metrics
        metrics += [inner for metric in metrics for inner in getattr(metric, "metrics", ())]
        return tuple((metric.name, _private.higher_is_better(metric)) for metric in metrics)

    def _reset(self, batch: _Batch) -> tuple[keras.Model, dict[str, PyTree]]:
        """A copy with empty metrics. It sees a batch first, as some make their variables then."""
        model, compiled = Copy((self.model, self.compiled)).root
        for weight, value in zip(model.weights, batch.weights, strict=True):
            weight.assign(value)
        refresh_normalization(model)
        _private.forget_compiled(model)
        keras.Model.compile(model, None, **compiled)
        model.reset_metrics()
        logs = _computed(model, batch)
        model.reset_metrics()
        return model, logs


def _computed(model: keras.Model, batch: _Batch) -> dict[str, PyTree]:
    """Call the method, and leave out what it only passes on: the step logs those itself."""
    for metric in model.metrics:
        if isinstance(metric, keras.metrics.Mean) and metric.name in batch.tracked:
            metric.update_state(batch.tracked[metric.name], sample_weight=batch.rows)
    for path, output in by_path(batch.arguments[2]).items():
        _private.set_mask(output, batch.masks.get(path))
    logs = model.compute_metrics(*batch.arguments)
    return {key: value for key, value in logs.items() if key not in batch.tracked}


def _total(model: keras.Model, logs: dict[str, PyTree]) -> _Total:
    figures = OrderedDict((key, keras.ops.convert_to_tensor(one)) for key, one in logs.items())
    return jax.tree.map(strong, _Total([one.value for one in model.metrics_variables], figures))


def _float(value: Any) -> jax.Array:
    return keras.ops.cast(value, "float32")
