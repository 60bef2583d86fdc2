"""What a call of a Keras model gives beside its outputs: losses, tracked figures and masks."""

import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.calling import Seen
from adapters._core.paths import by_path
from adapters._core.trees import Preds
from adapters.backends.keras._private import mask_of, outside_scope

REGULARIZATION = "regularization"


def reset_trackers(model: keras.Layer) -> None:
    """Reset the model's own `Mean` metrics, so that after a call they hold that call's alone."""
    with outside_scope():
        for metric in filter(_is_mean, model.metrics):
            metric.reset_state()


def report(model: keras.Layer, preds: Preds, scope: keras.StatelessScope, seen: Seen) -> None:
    """Add the losses, masks and tracked means of a call. Run this after it, still in its scope."""
    regularized = [weight for weight in model.trainable_weights if weight.regularizer]
    losses = scope.losses + [w.regularizer(scope.get_current_value(w)) for w in regularized]
    if losses:
        added.add_loss(REGULARIZATION, sum(jnp.sum(loss, dtype=float) for loss in losses))
    added.set_masks({path: mask_of(output) for path, output in by_path(preds).items()})
    for metric in {id(metric): metric for metric in model.metrics}.values():
        if all(scope.get_current_value(variable) is None for variable in metric.variables):
            continue
        if _is_mean(metric):
            added.add_metric(metric.name, metric.result())
        else:
            seen.unlogged.add(metric.name)


def _is_mean(metric: keras.Metric) -> bool:
    return type(metric).result is keras.metrics.Mean.result
