"""Tables of every kind, and the errors for what cannot be fitted."""

from decimal import Decimal

import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from adapters import nn
from adapters.sklearn import Classifier, Regressor
from adapters_tests.estimators.nets import NAMES, Linear, animals

QUICK = {"epochs": 20, "learning_rate": 0.1, "random_state": 0}
X, Y = animals()
IDS = np.arange(64).reshape(-1, 1) % 6
frames = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


@frames
def test_a_frame_gives_feature_names_which_predict_checks(frame):
    table = frame({"size": X[:, 0], "is big": X[:, 1] > 0.5, "kind": Y})
    classifier = Classifier(Linear, **QUICK).fit(table[["size", "is big"]], table["kind"])
    assert classifier.feature_names_in_.tolist() == ["size", "is big"]
    plain = np.stack([X[:, 0], X[:, 1] > 0.5], axis=1)
    expected = Classifier(Linear, **QUICK).fit(plain, Y).predict_proba(plain)
    assert_array_equal(classifier.predict_proba(table[["size", "is big"]]), expected)
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(table[["is big", "size"]])


def test_ids_that_would_merge_are_refused():
    table = pd.DataFrame({"size": X[:, 0], "user": 10**9 + np.arange(64)})
    with pytest.raises(ValueError, match="column 1 of x holds numbers that are too close"):
        Classifier(Linear, **QUICK).fit(table, Y)
    fitted = Classifier(Linear, **QUICK).fit(IDS.astype("float32"), Y)
    with pytest.raises(ValueError, match="too close"):
        fitted.predict(10**9 + IDS)


def test_one_index_in_two_orders_is_refused():
    with pytest.raises(ValueError, match=r"y\.loc\[X\.index\]"):
        Classifier(Linear, **QUICK).fit(pd.DataFrame(X).sort_values(0), pd.Series(Y))


@frames
def test_a_stored_index_is_no_feature_and_a_decimal_is(frame):
    table = frame({"price": [Decimal(n % 3) for n in range(64)], "__index_level_0__": range(64)})
    classifier = Classifier(Linear, **QUICK).fit(table, Y)
    assert classifier.feature_names_in_.tolist() == ["price"]
    assert classifier.predict(table).shape == (64,)


def test_one_hot_columns_may_be_sparse_and_labels_a_column():
    pipeline = make_pipeline(OneHotEncoder(), Classifier(Linear, **QUICK))
    assert_array_equal(pipeline.fit(IDS, NAMES[IDS % 3]).predict(IDS), NAMES[IDS % 3], strict=True)


@pytest.mark.costly
def test_integers_reach_an_embedding():
    classifier = Classifier(nn.Sequential(nn.Embedding(6, 3), nn.Flatten()), **QUICK)
    classifier.fit(pd.DataFrame(IDS, dtype="Int64"), IDS[:, 0] % 3)
    for ids in (IDS, IDS.astype(float)):
        assert_array_equal(classifier.predict(ids), IDS[:, 0] % 3)


@pytest.mark.costly
def test_fractions_are_not_rounded_after_a_fit_on_integers():
    regressor = Regressor(Linear, **QUICK).fit(IDS, IDS[:, 0])
    low, middle, high = regressor.predict([[2], [2.5], [3]])
    assert low < middle == pytest.approx((low + high) / 2)


@frames
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([1.0, 2.0, np.nan], r"missing value \(NaN\) in column 'mass', row 2 .*SimpleImputer"),
        ([1, None, 3], r"missing value \(NaN\) in column 'mass', row 1 "),
        ([1.0, -np.inf, 3.0], r"infinity \(-inf\) in column 'mass', row 1 "),
        (["1", "2", "#DIV/0!"], r"'#DIV/0!' in column 'mass', row 2 .*not a number"),
    ],
)
def test_a_bad_cell_is_shown_with_its_column(frame, cells, message):
    table = frame({"size": [1.0, 2.0, 3.0], "mass": cells})
    with pytest.raises(ValueError, match=f"X contains .*{message}"):
        Regressor(Linear).fit(table, [1, 2, 3])
    with pytest.raises(ValueError, match=r"y contains .* in column 'mass'"):
        Regressor(Linear).fit(table[["size"]], table["mass"])


@pytest.mark.parametrize("labels", [pd.Series, pl.Series, list])
def test_a_missing_label_is_shown(labels):
    with pytest.raises(ValueError, match=r"y contains a missing value .* row 1 "):
        Classifier(Linear).fit(np.eye(3), labels(["ant", None, "bee"]))


def lacks_a_key(n_outputs, rngs): ...
def returns_nothing(n_outputs): ...
def has_another_name(n_classes): ...


@pytest.mark.parametrize(
    ("estimator", "y", "message"),
    [
        (Classifier(Linear(2)), Y, "2 outputs, but y has 3 classes. Give its last layer 3,"),
        (Classifier(Linear(3)), Y == "ant", "Give its last layer 1 or 2,"),
        (Classifier(Linear(1)), X[:, :2] > 0, "1 output, but y has 2 columns of labels"),
        (Regressor(Linear(3)), X[:, 0], "3 outputs, but y has 1 target"),
        (Classifier(nn.Sequential(Linear(3), lambda y: {"y": y})), Y, "returns a dict"),
        (Classifier(nn.Sequential(Linear(1), jax.nn.log_sigmoid)), Y == "ant", "log-probabilities"),
        (Classifier(nn.Sequential(Linear(1), jax.nn.softmax)), Y == "ant", "always 1"),
        (Classifier(nn.Sequential(Linear(2), jax.nn.softmax)), X[:, :2] > 0, "sum to 1"),
        (Classifier(lacks_a_key), Y, r"'rngs', which has no value.*nnx.Rngs\(rng\)"),
        (Classifier(returns_nothing), Y, "returned None"),
        (Classifier(has_another_name), Y, r"Write has_another_name\(n_outputs"),
        (Classifier(Linear), np.full(64, "ant"), "only one class, 'ant'"),
        (Classifier(Linear), np.stack([Y, Y], 1), "MultiOutputClassifier"),
        (Classifier(Linear, class_weight={1: 2}), Y, r"names 1, .*\['ant', 'bee', 'cat'\]"),
        (Classifier(Linear, class_weight="balance"), Y, "'balanced' or a dict"),
        (Classifier(Linear, early_stopping=True), ["dog", *Y[1:]], "cannot hold out 10%.*'dog'"),
        (Classifier(Linear, optimizer=optax.sgd(1), learning_rate=1), Y, "already made"),
        (Classifier(Linear, optimizer="addam"), Y, "Did you mean 'adam'"),
        (Classifier(Linear, model_options={"seed": 1}), Y, "Pass random_state="),
        (Classifier(Linear, epochs=0), Y, "epochs == 0, must be >= 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_fitted_is_explained(estimator, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(X, y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
