"""Keras models, which often end in their activation and take no key."""

import pickle
import random

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from adapters.sklearn import Classifier, Regressor
from adapters_tests.estimators.nets import NAMES, TO_THE_END, logistic, overlapping

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def softmax_net(n_features, n_outputs):
    return keras.Sequential([keras.Input((n_features,)), keras.layers.Dense(n_outputs, "softmax")])


def sigmoid_net(n_outputs):
    return keras.Sequential([keras.layers.Dense(1, "sigmoid")])


def compiled_net(n_outputs, loss, activation=None):
    start = {"kernel_initializer": "zeros"}
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(n_outputs, activation, **start)])
    net.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae" if loss == "mae" else "accuracy"])
    return net


@pytest.mark.parametrize(
    ("build", "classes", "loss"),
    [(softmax_net, 3, None), (softmax_net, 2, "crossentropy"), (sigmoid_net, 2, None)],
)
def test_a_last_activation_is_not_applied_twice(build, classes, loss):
    x, y = overlapping(classes)
    ours = Classifier(build, loss=loss, **TO_THE_END).fit(x, y)
    theirs = logistic().fit(x, y)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)


@pytest.mark.costly
def test_random_state_decides_the_weights_of_a_built_model_and_a_pickle_keeps_them():
    (x, y), before = overlapping(3), random.getstate()
    first = Classifier(softmax_net, epochs=1, random_state=3).fit(x, y)
    assert random.getstate() == before
    random.random()
    for other in (clone(first).fit(x, y), pickle.loads(pickle.dumps(first))):
        assert_array_equal(other.predict_proba(x), first.predict_proba(x))


@pytest.mark.parametrize(
    ("kind", "loss", "activation"),
    [
        (Regressor, "mae", None),
        pytest.param(Classifier, "categorical_crossentropy", "softmax", marks=pytest.mark.costly),
        pytest.param(
            Classifier, "sparse_categorical_crossentropy", "softmax", marks=pytest.mark.costly
        ),
    ],
)
def test_a_compiled_model_trains_as_in_keras(kind, loss, activation):
    x, labels = overlapping(3)
    one_hot = (labels[:, None] == NAMES).astype(float)
    run, tuned = {"epochs": 5, "batch_size": 96}, {"module__activation": activation}
    ours = kind(compiled_net, module__loss=loss, **tuned, **run)
    ours.fit(x, labels if kind is Classifier else x[:, :3])
    y = x[:, :3] if kind is Regressor else one_hot.argmax(1) if "sparse" in loss else one_hot
    theirs = compiled_net(3, loss, activation)
    theirs.fit(x, y.astype(np.float32), verbose=0, **run)
    ours = pickle.loads(pickle.dumps(ours))
    predict = ours.predict_proba if kind is Classifier else ours.predict
    assert_allclose(predict(x), theirs(x), atol=1e-5)


@pytest.mark.costly
@pytest.mark.parametrize("optimizer", [None, "sgd"])
def test_given_settings_replace_the_compiled_ones(optimizer):
    x, _ = overlapping(3)
    settings = {"loss": "mse", "optimizer": optimizer, "learning_rate": 0.2, "batch_size": 96}
    ours = Regressor(compiled_net(1, "mae"), epochs=1, **settings).fit(x, x[:, 0])
    ones = np.c_[x, np.ones(96)]
    assert_allclose(ours.predict(x), ones @ (0.2 * 2 * ones.T @ x[:, 0] / 96), atol=1e-5)


def test_a_compiled_model_that_was_passed_is_not_trained_so_no_fold_leaks():
    (x, _), net = overlapping(3), compiled_net(1, "mae")
    first, second = (Regressor(net, epochs=2, random_state=0).fit(x, x[:, 0]) for _ in range(2))
    assert_array_equal(first.predict(x), second.predict(x))
    assert first.predict(x).any()
    assert not np.any(net(x))
