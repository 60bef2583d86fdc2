"""A label that the loss ignores counts in no metric."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as scores

from adapters import losses, metrics
from adapters_tests.tools import identity

RANDOM = np.random.default_rng(0)
LOGITS, LABELS = RANDOM.normal(size=(12, 5, 4)), RANDOM.integers(0, 4, (12, 5))
REAL = LABELS != 0
TRUE, PREDICTED = LABELS[REAL], LOGITS.argmax(-1)[REAL]


def evaluate(metric, ignored=0, **options):
    model = identity(losses.Crossentropy(ignore_label=ignored), {"score": metric}, **options)
    return model.evaluate(LOGITS, np.where(REAL, LABELS, ignored), verbose=0)["score"]


def hits(y_true, y_pred):
    return y_pred.argmax(-1) == y_true


def masked_by_itself(y_true, y_pred):
    return jnp.mean(hits(y_true, y_pred), where=y_true != -100)


@pytest.mark.parametrize("metric", ["accuracy", hits, masked_by_itself])
def test_accuracy(metric):
    assert evaluate(metric, -100) == pytest.approx(scores.accuracy_score(TRUE, PREDICTED))


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_the_ignored_class_joins_no_average(average):
    expected = scores.f1_score(TRUE, PREDICTED, labels=[1, 2, 3], average=average)
    assert evaluate(metrics.F1Score(average=average)) == pytest.approx(expected)
    alone = identity(metrics=metrics.F1Score(average=average, ignore_label=0))
    assert alone.evaluate(LOGITS, LABELS, verbose=0)["f1_score"] == pytest.approx(expected)


def test_a_mean_that_counts_the_ignored_positions_is_refused():
    def mean(y_true, y_pred):
        return hits(y_true, y_pred).mean()

    with pytest.raises(ValueError, match=r"whose label the loss ignores.*allow='unweighted'"):
        evaluate(mean)
    assert evaluate(mean, allow="unweighted") == pytest.approx(mean(LABELS, LOGITS))
