"""Positions that a module masks count nowhere, whatever lies in them."""

import keras
import numpy as np
import pytest

import adapters
from adapters import losses, metrics
from adapters_tests.losses import data as d

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KEPT = (d.WEIGHTS != 0).reshape(10, 6)


class MaskingNans(keras.Layer):
    def call(self, x):
        return x + 0

    def compute_mask(self, x, previous_mask=None):
        return keras.ops.logical_not(keras.ops.any(keras.ops.isnan(x), -1))


def evaluate_padded(y_true, y_pred, weights, scorers):
    y_true, y_pred = (a.reshape(10, 6, -1) for a in (y_true, y_pred))
    y_true, y_pred = (
        np.where(KEPT[..., None], y_true, 99),
        np.where(KEPT[..., None], y_pred, np.nan),
    )
    model = adapters.Model(MaskingNans(), metrics=scorers)
    return model.evaluate(y_pred, y_true, sample_weight=weights, batch_size=5, verbose=0)


def assert_as_without_the_masked(y_true, y_pred, weights, scorers):
    logs, kept = evaluate_padded(y_true, y_pred, weights, scorers), KEPT.ravel()
    flat = None if weights is None else weights.repeat(6)[kept]
    for name, expected in d.evaluate(y_true[kept], y_pred[kept], flat, 60, metrics=scorers).items():
        np.testing.assert_allclose(logs[name], expected, rtol=1e-4, equal_nan=False, err_msg=name)


def test_counts_by_class_number():
    assert_as_without_the_masked(d.IDS, d.LOGITS, None, ["accuracy", "confusion_matrix"])


@pytest.mark.costly
@pytest.mark.parametrize("weights", [None, d.AMOUNTS[:10, 0]], ids=["plain", "weighted"])
def test_every_built_in_loss_and_metric(weights):
    others = ("Metric", "Mean", "Loss", "L1", "L2", "Poisson")
    every = [getattr(p, n)() for p in (metrics, losses) for n in p.__all__ if n not in others]
    every += [losses.Poisson(log_input=True), "pr_auc", metrics.F1Score(multi_label=True)]
    assert_as_without_the_masked(d.ONE_HOT, d.LOGITS, weights, every)


def test_a_metric_that_sums_without_weights_is_refused_under_a_mask():
    class Total(metrics.Metric):
        def sums(self, y_pred):
            return y_pred.sum()

        def result(self, sums):
            return sums

    with pytest.raises(ValueError, match=r"positions that are masked.*sample_weight"):
        evaluate_padded(d.IDS, d.LOGITS, None, Total())
