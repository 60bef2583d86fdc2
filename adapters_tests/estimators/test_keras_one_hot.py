"""One-hot labels for a compiled Keras model, whose loss says what they mean."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from adapters.sklearn import Classifier
from adapters_tests.estimators.nets import NAMES, overlapping
from adapters_tests.estimators.test_keras_estimators import compiled_net


@pytest.mark.parametrize(
    ("loss", "activation"),
    [
        ("categorical_crossentropy", "softmax"),
        ("sparse_categorical_crossentropy", "softmax"),
        ("mean_squared_error", "softmax"),
        ("binary_crossentropy", "sigmoid"),
        pytest.param(keras.losses.CategoricalCrossentropy(from_logits=True), None, id="logits"),
    ],
)
def test_the_probabilities_are_those_of_keras(loss, activation):
    x, labels = overlapping(3)
    y, run = (labels[:, None] == NAMES).astype(np.float32), {"epochs": 5, "batch_size": 96}
    ours = Classifier(compiled_net, module__loss=loss, module__activation=activation, **run)
    theirs = compiled_net(3, loss, activation)
    theirs.fit(x, y.argmax(1) if "sparse" in str(loss) else y, verbose=0, **run)
    expected = theirs(x) if activation else special.softmax(theirs(x), axis=1)
    assert_allclose(ours.fit(x, y).predict_proba(x), expected, atol=1e-5)
