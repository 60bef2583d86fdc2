"""Metrics. Each is kept as sums on the device, and covers all the data whatever the batch size."""

from adapters.metrics._base import Mean, Metric
from adapters.metrics._builtin import (
    AUC,
    Accuracy,
    BinaryAccuracy,
    ConfusionMatrix,
    CosineSimilarity,
    F1Score,
    MeanAbsoluteError,
    MeanSquaredError,
    Perplexity,
    Precision,
    R2Score,
    Recall,
    RootMeanSquaredError,
    TopKAccuracy,
)

__all__ = [
    "AUC",
    "Accuracy",
    "BinaryAccuracy",
    "ConfusionMatrix",
    "CosineSimilarity",
    "F1Score",
    "Mean",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "Perplexity",
    "Precision",
    "R2Score",
    "Recall",
    "RootMeanSquaredError",
    "TopKAccuracy",
]
