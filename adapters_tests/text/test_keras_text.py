"""A compiled Keras model scores no padded label."""

import keras
import numpy as np
import pytest

import adapters
from adapters_tests.text.sequences import CLASSES, model_of, texts


@pytest.mark.parametrize("mask_zero", [False, True])
def test_the_logs_are_those_of_keras_on_each_example(mask_zero):
    layers = [keras.layers.Embedding(50, 8, mask_zero=mask_zero), keras.layers.Dense(CLASSES)]
    (x, y), net = texts(6, lengths=(5, 20)), keras.Sequential(layers)
    net.compile(
        keras.optimizers.SGD(0.0),
        keras.losses.SparseCategoricalCrossentropy(True),
        metrics=["accuracy"],
    )
    each = [
        net.evaluate(np.array([a]), np.array([b]), verbose=0) for a, b in zip(x, y, strict=True)
    ]
    expected = np.average(each, 0, list(map(len, x)))
    model = adapters.Model(net, pad=0)
    logs = model.fit(x, y, batch_size=4, verbose=0).history
    assert [logs["loss"][0], logs["accuracy"][0]] == pytest.approx(expected, rel=1e-5)
    assert list(model.evaluate(x, y, batch_size=2, verbose=0)) == pytest.approx(expected, rel=1e-5)


def test_a_keras_metric_counts_each_token_alike():
    (x, y), scores = texts(), ["accuracy", keras.metrics.SparseCategoricalAccuracy(name="of_keras")]
    logs = model_of(metrics=scores).evaluate(x, y, batch_size=4, verbose=0)
    assert logs["of_keras"] == pytest.approx(logs["accuracy"])
