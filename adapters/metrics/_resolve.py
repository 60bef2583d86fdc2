"""From what the user passed in `metrics=` to a `Measure`."""

import functools
from collections.abc import Callable
from typing import Any

from adapters._core.foreign import translated
from adapters._scoring import measure
from adapters._scoring.measure import NAMED_LOSSES, Measurable, Measure, measure_of
from adapters._scoring.readings import SUM_OF_MEANS, Reading
from adapters._scoring.scorer import Offer, Scorer
from adapters._scoring.terms import Named
from adapters.metrics import _accuracy, _auc, _counts, _gradients, _regression
from adapters.metrics._base import Metric
from adapters.metrics._functions import read_function

_NAMES: dict[Callable[..., Metric], str] = {
    _accuracy.Accuracy: "accuracy acc categorical_accuracy sparse_categorical_accuracy",
    _accuracy.BinaryAccuracy: "binary_accuracy",
    _accuracy.TopKAccuracy: (
        "top_k_accuracy top_k_categorical_accuracy sparse_top_k_categorical_accuracy"
    ),
    _accuracy.Perplexity: "perplexity",
    _counts.Precision: "precision",
    _counts.Recall: "recall",
    _counts.F1Score: "f1_score f1",
    _counts.ConfusionMatrix: "confusion_matrix",
    _auc.AUC: "auc roc_auc",
    functools.partial(_auc.AUC, curve="PR"): "pr_auc",
    functools.partial(_auc.AUC, curve="AP"): "average_precision",
    _regression.MeanAbsoluteError: "mean_absolute_error mae",
    _regression.MeanSquaredError: "mean_squared_error mse",
    _regression.RootMeanSquaredError: "root_mean_squared_error rmse",
    _regression.R2Score: "r2_score r2",
    _regression.CosineSimilarity: "cosine_similarity",
    _gradients.GradNorm: "grad_norm",
}
_NAMED = {name: cls for cls, names in _NAMES.items() for name in names.split()}


def as_metric(given: Any) -> Measure[Reading]:
    """The metric that one string, function, loss or instance stands for."""
    if isinstance(given, str):
        return measure.from_name("metric", given, NAMED_LOSSES | _NAMED, as_metric)
    given = translated("metric", given)
    if isinstance(given, Metric):
        return measure_of(given)
    if isinstance(given, Measurable):
        return _logged_only(measure_of(given), higher_is_better=given.weight < 0)  # type: ignore[attr-defined]
    measure.check_function("metric", given)
    scorer = Scorer("metric", given, measure.default_name(given))
    return Measure(scorer, functools.partial(read_function, scorer))


def _logged_only(loss: Measure[Named], higher_is_better: bool) -> Measure[Reading]:
    def read(offer: Offer) -> Reading:
        terms = loss.take(offer, differentiated=False).values()
        return Reading([term.for_logs() for term in terms], SUM_OF_MEANS, higher_is_better)

    return Measure(loss.scorer, read)
