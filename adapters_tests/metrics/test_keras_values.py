"""Values that are defined as Keras's, against Keras."""

import keras
import numpy as np
import pytest

from adapters import metrics
from adapters_tests.losses import data as d

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(("weights", "batch_size"), [(None, 60), (d.WEIGHTS, 6)])
@pytest.mark.parametrize("outputs", [1, 4])
def test_pr_auc(outputs, weights, batch_size):
    # Ties make the interpolation matter, and both kinds of bin keep these scores apart.
    labels, scores = d.TAGS[:, :outputs], np.float32(d.sigmoid(d.TAG_LOGITS[:, :outputs].round()))
    scores = scores.clip(0.01, 0.99)
    options = {"curve": "PR", "multi_label": outputs > 1}
    theirs = keras.metrics.AUC(**options)(labels, scores, weights)
    ours = metrics.AUC(**options, from_logits=False)
    logs = d.evaluate(labels, scores, weights, batch_size, metrics=ours)
    assert logs["auc"] == pytest.approx(float(theirs), rel=1e-5)


def test_poisson_also_at_a_rate_of_zero():
    counts, rates = np.floor(d.AMOUNTS) - 1, d.GUESSES * d.TAGS.astype(np.float32)
    expected = float(keras.losses.Poisson()(counts, rates))
    logs = d.evaluate(counts, rates, loss="poisson", metrics="poisson")
    assert logs == pytest.approx({"loss": expected, "poisson": expected}, rel=1e-5)
