"""From what the user passed in `loss=` to a `Loss`."""

from typing import Any

from adapters._scoring.scorer import NAMED_LOSSES, Scorer, check_function, from_name
from adapters.losses import _classification, _penalties, _regression
from adapters.losses._base import Loss

_NAMES = {
    _classification.Crossentropy: (
        "crossentropy cross_entropy categorical_crossentropy sparse_categorical_crossentropy"
    ),
    _classification.BinaryCrossentropy: "binary_crossentropy bce",
    _classification.BinaryFocalCrossentropy: "binary_focal_crossentropy",
    _classification.CategoricalFocalCrossentropy: "categorical_focal_crossentropy",
    _classification.KLDivergence: "kl_divergence kld kullback_leibler_divergence",
    _classification.Hinge: "hinge",
    _classification.SquaredHinge: "squared_hinge",
    _classification.CategoricalHinge: "categorical_hinge",
    _regression.MeanSquaredError: "mean_squared_error mse",
    _regression.MeanAbsoluteError: "mean_absolute_error mae",
    _regression.MeanAbsolutePercentageError: "mean_absolute_percentage_error mape",
    _regression.MeanSquaredLogarithmicError: "mean_squared_logarithmic_error msle",
    _regression.Huber: "huber",
    _regression.LogCosh: "log_cosh logcosh",
    _regression.CosineSimilarity: "cosine_similarity",
    _penalties.L1: "l1",
    _penalties.L2: "l2",
}
NAMED_LOSSES.update({name: cls for cls, names in _NAMES.items() for name in names.split()})


def as_loss(obj: Any) -> Loss:
    """The loss that one string, function or instance stands for."""
    if isinstance(obj, str):
        return from_name("loss", obj, NAMED_LOSSES)
    if isinstance(obj, Loss):
        obj._require_init()
        return obj
    if isinstance(obj, Scorer):
        raise TypeError(
            f"Got the metric {type(obj).__name__} as a loss. Pass it in metrics=, "
            "and take the loss from adapters.losses."
        )
    check_function("loss", obj)
    return Loss(obj)
