"""From what the user passed in `loss=` to a `Measure`."""

from typing import Any

from adapters._core.foreign import translated
from adapters._scoring import terms
from adapters._scoring.terms import NAMED_LOSSES, Measurable, Measure, Named, measure_of
from adapters.losses import _base, _classification, _regression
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
    _regression.Poisson: "poisson",
    _regression.Huber: "huber",
    _regression.LogCosh: "log_cosh logcosh",
    _regression.CosineSimilarity: "cosine_similarity",
    _base.L1: "l1",
    _base.L2: "l2",
}
NAMED_LOSSES.update({name: cls for cls, names in _NAMES.items() for name in names.split()})


def as_loss(given: Any) -> Measure[Named]:
    """The loss that one string, function or instance stands for."""
    if isinstance(given, str):
        return terms.from_name("loss", given, NAMED_LOSSES, as_loss)
    given = translated("loss", given)
    if not isinstance(given, Measurable):
        terms.check_function("loss", given)
        given = Loss(given)
    if not isinstance(given, Loss):
        raise TypeError(
            f"Got the metric {type(given).__name__} as a loss. Pass it in metrics=, "
            "and take the loss from adapters.losses."
        )
    return measure_of(given)
