"""From what the user passed in `metrics=` to a `Metric`."""

from typing import Any

from adapters._scoring.scorer import NAMED_LOSSES, Scorer, from_name
from adapters.metrics import _accuracy, _auc, _counts, _regression
from adapters.metrics._base import Metric
from adapters.metrics._functions import FunctionMetric, LossMetric

_NAMES = {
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
    _regression.MeanAbsoluteError: "mean_absolute_error mae",
    _regression.MeanSquaredError: "mean_squared_error mse",
    _regression.RootMeanSquaredError: "root_mean_squared_error rmse",
    _regression.R2Score: "r2_score r2",
    _regression.CosineSimilarity: "cosine_similarity",
}
_NAMED = {name: cls for cls, names in _NAMES.items() for name in names.split()}


def as_metric(obj: Any) -> Metric:
    """The metric that one string, function, loss or instance stands for."""
    if isinstance(obj, str):
        obj = from_name("metric", obj, NAMED_LOSSES | _NAMED)
    if not isinstance(obj, Scorer):
        return FunctionMetric(obj)
    obj._require_init()
    return obj if isinstance(obj, Metric) else LossMetric(obj)
