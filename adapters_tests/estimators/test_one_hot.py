"""A `y` with a single 1 in each row, which may be classes or several labels."""

import pickle

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from adapters import losses, nn
from adapters.sklearn import Classifier
from adapters_tests.estimators.nets import NAMES, TO_THE_END, Linear, logistic, overlapping

X, LABELS = overlapping(3)
Y = (LABELS[:, None] == NAMES).astype(np.int8)


def ending_in(activation):
    return nn.Sequential(Linear(3), activation)


def of_rows(y_true, y_pred):
    return optax.softmax_cross_entropy(y_pred, y_true.astype(float))


def of_numbers(y_true, y_pred):
    return optax.softmax_cross_entropy_with_integer_labels(y_pred, y_true)


def of_each_label(y_true, y_pred):
    return optax.sigmoid_binary_cross_entropy(y_pred, y_true).mean(-1)


@pytest.mark.parametrize(
    ("module", "loss"),
    [
        pytest.param(ending_in(jax.nn.softmax), None, id="softmax"),
        pytest.param(ending_in(jax.nn.log_softmax), None, id="log_softmax"),
        pytest.param(Linear, "crossentropy", id="name"),
        pytest.param(Linear, of_rows, id="own loss of rows"),
        pytest.param(Linear, of_numbers, id="own loss of numbers"),
    ],
)
def test_they_are_classes_if_the_module_or_the_loss_says_so(module, loss):
    ours, theirs = Classifier(module, loss=loss, **TO_THE_END).fit(X, Y), logistic().fit(X, LABELS)
    ours = pickle.loads(pickle.dumps(ours))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-3)
    expected = (theirs.predict(X)[:, None] == NAMES).astype(np.int8)
    assert_array_equal(ours.predict(X), expected, strict=True)
    assert ours.score(X, Y) == theirs.score(X, LABELS)


@pytest.mark.parametrize(
    ("module", "loss"),
    [
        pytest.param(ending_in(jax.nn.sigmoid), None, id="sigmoid"),
        pytest.param(Linear, "binary_crossentropy", id="name"),
        pytest.param(Linear, [losses.BinaryCrossentropy(), losses.L2(weight=0)], id="list"),
        pytest.param(Linear, of_each_label, id="own loss"),
    ],
)
def test_they_are_several_labels_if_the_module_or_the_loss_says_so(module, loss):
    ours = Classifier(module, loss=loss, **TO_THE_END).fit(X, Y)
    theirs = [logistic().fit(X, column).predict_proba(X)[:, 1] for column in Y.T]
    assert_allclose(ours.predict_proba(X), np.transpose(theirs), atol=1e-3)


def test_they_are_refused_if_neither_says():
    with pytest.raises(ValueError, match=r"one-hot.*loss='crossentropy'.*'binary_crossentropy'"):
        Classifier(Linear).fit(X, Y)


def test_a_row_without_a_class_is_refused():
    with pytest.raises(ValueError, match=r"Row \d+ of y has no 1"):
        Classifier(Linear, loss="crossentropy").fit(X, Y[:, 1:])


def test_a_single_output_makes_two_columns_two_classes():
    x, labels = overlapping(2)
    ours = Classifier(Linear(1), **TO_THE_END).fit(x, labels[:, None] == NAMES[:2])
    assert_allclose(ours.predict_proba(x), logistic().fit(x, labels).predict_proba(x), atol=1e-3)


def test_class_weights_and_the_held_out_rows_are_those_of_class_numbers():
    settings = {"class_weight": {2: 4}, "early_stopping": True, "epochs": 3, "random_state": 0}
    ours = Classifier(Linear, loss="crossentropy", **settings).fit(X, Y)
    expected = clone(ours).fit(X, Y.argmax(1)).predict_proba(X)
    assert_array_equal(ours.predict_proba(X), expected)


def test_another_fit_forgets_that_y_was_one_hot():
    ours = Classifier(Linear, loss="crossentropy", epochs=1).fit(X, Y)
    assert set(ours.fit(X, LABELS).predict(X)) <= set(NAMES)
