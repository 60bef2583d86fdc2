"""What the estimators learn, against scikit-learn's linear models and a `Model` fitted by hand."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler, scale

import adapters
from adapters import nn
from adapters.sklearn import Classifier, Regressor
from adapters_tests.estimators.nets import TO_THE_END, Linear, animals, logistic, mlp, overlapping
from adapters_tests.tools import assert_close

pytestmark = pytest.mark.filterwarnings(
    "error",
    # From scikit-learn 1.6's own LogisticRegression.
    "ignore:.*options of the L-BFGS-B solver:DeprecationWarning",
)

WEIGHTS = np.random.default_rng(1).integers(0, 4, 96)


def one_logit_from_a_half(n_outputs):
    starts = jax.nn.initializers
    layer = nn.Linear(1, kernel_init=starts.zeros, bias_init=starts.constant(0.5))
    return nn.Sequential(layer, lambda y: y[:, 0])


def ending_in(activation, outputs):
    return nn.Sequential(Linear(outputs), activation)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("classes", "module"),
    [
        pytest.param(3, Linear, id="logits"),
        pytest.param(3, ending_in(jax.nn.softmax, 3), id="softmax"),
        pytest.param(3, ending_in(jax.nn.log_softmax, 3), id="log_softmax"),
        pytest.param(2, Linear, id="two logits"),
        pytest.param(2, one_logit_from_a_half, id="one logit that starts at 0.5"),
        pytest.param(2, ending_in(lambda y: 1 / (1 + jax.numpy.exp(-y)), 1), id="own sigmoid"),
    ],
)
def test_probabilities_are_those_of_logistic_regression(classes, module):
    x, y = overlapping(classes)
    ours, theirs = Classifier(module, **TO_THE_END).fit(x, y), logistic().fit(x, y)
    assert_array_equal(ours.classes_, theirs.classes_)
    assert_array_equal(ours.predict(x), theirs.predict(x))
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)
    assert_allclose(ours.predict_log_proba(x), theirs.predict_log_proba(x), atol=1e-2)
    assert np.isfinite(ours.predict_log_proba(1e4 * x)).all()


@pytest.mark.costly
def test_finding_the_last_activation_leaves_the_weights_and_their_average_alone():
    x, y = overlapping(3)
    settings = {"epochs": 3, "learning_rate": 0.1, "random_state": 0, "model_options": {"ema": 0.9}}
    logits, probabilities = (
        Classifier(module, **settings).fit(x, y).predict_proba(x)
        for module in (Linear, ending_in(jax.nn.softmax, 3))
    )
    assert_allclose(logits, probabilities, atol=1e-5)


@pytest.mark.parametrize("class_weight", ["balanced", {"bee": 4}], ids=str)
def test_class_weights_multiply_sample_weights(class_weight):
    x, y = overlapping(3)
    ours = Classifier(Linear, class_weight=class_weight, **TO_THE_END).fit(x, y, WEIGHTS)
    theirs = logistic(class_weight=class_weight).fit(x.repeat(WEIGHTS, 0), y.repeat(WEIGHTS))
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-3)


def test_each_of_several_labels_is_a_problem_of_its_own():
    x, _ = overlapping(2)
    y = x[:, :3] + np.random.default_rng(2).logistic(size=(96, 3)) > [0, 1, -1]
    ours = Classifier(Linear, class_weight="balanced", **TO_THE_END).fit(x, y)
    theirs = [logistic(class_weight="balanced").fit(x, one).predict_proba(x)[:, 1] for one in y.T]
    assert_allclose(ours.predict_proba(x), np.transpose(theirs), atol=1e-3)
    assert_array_equal(ours.predict(x), np.transpose(theirs) > 0.5, strict=True)


@pytest.mark.parametrize("columns", [0, slice(1), slice(2)], ids=["vector", "column", "two"])
def test_the_regressor_is_weighted_least_squares_in_the_shape_of_y(columns):
    x, _ = overlapping(2)
    y = np.sin(x)[:, columns]
    ours = Regressor(Linear, **TO_THE_END).fit(x, y, WEIGHTS).predict(x)
    assert_allclose(ours, LinearRegression().fit(x, y, WEIGHTS).predict(x), atol=1e-3, strict=True)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        pytest.param({"optimizer": "sgd", "learning_rate": 0.2}, optax.sgd(0.2), id="name"),
        pytest.param({"optimizer": optax.adamw}, optax.adamw(0.003), id="function"),
        pytest.param({"optimizer": optax.lion(0.02)}, optax.lion(0.02), id="ready"),
    ],
)
@pytest.mark.costly
def test_the_model_is_the_one_that_would_be_fitted_by_hand(given, meant):
    x, y = animals()
    options, loss = {"ema": 0.5}, "categorical_hinge"
    ours = Classifier(mlp, epochs=2, loss=loss, random_state=5, model_options=options, **given)
    model = adapters.Model(mlp(3), loss, optimizer=meant, seed=5, **options)
    model.fit(x, np.unique(y, return_inverse=True)[1], epochs=2, verbose=0)
    ours = ours.fit(x, y).model_
    assert_close((ours.params, ours.ema_params), (model.params, model.ema_params))


def test_early_stopping_keeps_the_best_epoch_on_a_stratified_weighted_split():
    x, y = overlapping(3)
    weights, options = WEIGHTS + 1, {"validation_fraction": 0.25, "n_iter_no_change": 3, "tol": 0}
    ours = Classifier(mlp, early_stopping=True, learning_rate=0.1, random_state=4, **options)
    losses = ours.fit(x, y, weights).model_.history.history["val_loss"]
    assert ours.n_iter_ == len(losses) == np.argmin(losses) + 1 + 3
    _, held = train_test_split(np.arange(96), test_size=0.25, stratify=y, random_state=4)
    best = log_loss(y[held], ours.predict_proba(x[held]), sample_weight=weights[held])
    assert best == pytest.approx(min(losses), rel=1e-5)


@pytest.mark.costly
def test_random_state_is_a_number_a_generator_or_none():
    def result(random_state):
        regressor = Regressor(nn.Linear(1), epochs=1, random_state=random_state)
        return regressor.fit(np.eye(4), np.zeros(4)).predict(np.eye(4)).tolist()

    generator = np.random.RandomState(0)
    first = result(generator)
    assert result(np.random.RandomState(0)) == first != result(generator)
    assert result(None) != result(None)


@pytest.mark.parametrize(
    ("kind", "load", "least"), [(Classifier, load_wine, 0.95), (Regressor, load_diabetes, 0.3)]
)
@pytest.mark.costly
def test_the_defaults_learn_a_scaled_table(kind, load, least):
    x, y = load(return_X_y=True)
    x, x_test, y, y_test = train_test_split(scale(x), y, random_state=0)
    assert kind(mlp, module__width=64, random_state=0).fit(x, y).score(x_test, y_test) > least


@pytest.mark.costly
def test_targets_out_of_reach_get_a_warning_whose_advice_works():
    x, _ = animals()
    prices = 300_000 + 50_000 * x[:, 0]
    regressor = Regressor(Linear, learning_rate=0.05)
    with pytest.warns(ConvergenceWarning, match="TransformedTargetRegressor"):
        regressor.fit(x, prices)
    scaled = TransformedTargetRegressor(regressor, transformer=StandardScaler())
    assert scaled.fit(x, prices).score(x, prices) > 0.99
