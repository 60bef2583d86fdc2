"""Metrics. Each is kept as sums on the device, and covers all the data whatever the batch size."""

from adapters.metrics import _builtin
from adapters.metrics._base import Mean, Metric
from adapters.metrics._builtin import *  # noqa: F403
from adapters.metrics._whole import Whole

__all__ = ["Mean", "Metric", "Whole"]
__all__ += _builtin.__all__
