"""A Keras model's own `compute_loss`, as a loss."""

import inspect
from typing import Any

import jax
import keras

from adapters._core.paths import by_path
from adapters._core.trees import PyTree
from adapters._scoring.measure import Measure
from adapters._scoring.outputs import ADDED, OUTPUTS
from adapters._scoring.scorer import Offer, Scorer, rows_of
from adapters._scoring.terms import Named
from adapters._scoring.weighting import weigh_mean
from adapters.backends.keras import _private
from adapters.backends.keras._added import REGULARIZATION
from adapters.losses import Loss


class ComputeLoss(Loss):
    """The whole loss: `compute_loss` decides what becomes of regularizers and sample weights.

    `loss` and `loss_weights` are those that `super().compute_loss` is to use.
    """

    def __init__(self, loss: Any, loss_weights: Any) -> None:
        super().__init__(self._compute, name="compute_loss")
        self._loss, self._loss_weights = loss, loss_weights

    def _measure(self) -> Measure[Named]:
        return super()._measure()._replace(absorbs=REGULARIZATION)

    def _take(self, scorer: Scorer, offer: Offer, *, differentiated: bool = True) -> Named:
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
        for path, output in by_path(y_pred).items():
            _private.set_mask(output, (masks or {}).get(path))
        _private.set_losses(module, [] if added is None else [added])
        asks = "training" in inspect.signature(module.compute_loss).parameters
        with _private.leaving_variables_empty():
            keras.Model.compile(module, None, self._loss, self._loss_weights)
            mode = {"training": training} if asks else {}
            return module.compute_loss(x, y_true, y_pred, sample_weight, **mode)
