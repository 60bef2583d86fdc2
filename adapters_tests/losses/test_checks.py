"""Mistakes in labels, shapes, scales and arguments."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import losses, metrics
from adapters_tests.losses import data as d
from adapters_tests.tools import compiled_programs, identity

INTEGER = optax.softmax_cross_entropy_with_integer_labels
TEN, ONE = 10, 1
BY_CLASS = ["crossentropy", INTEGER, functools.partial(INTEGER, axis=-1), "accuracy", "f1", "auc"]


def checker(scorer):
    """Evaluates labels against predictions with so many outputs."""
    model = adapters.Model(lambda x: x, metrics=[scorer])
    return lambda labels, outputs: model.test_on_batch(np.zeros((len(labels), outputs)), labels)


@pytest.mark.parametrize("scorer", [*BY_CLASS, "top_k_accuracy", "perplexity", "confusion_matrix"])
def test_a_label_that_is_no_class_is_named(scorer):
    check = checker(scorer)
    check(np.array([0.0, 9.0]), TEN)
    for label in (10, -1, 2.5, np.nan):
        for labels in (np.array([0, label, 9]), np.array([[0], [label]])):
            with pytest.raises(ValueError, match=f"label {label}, .* 10 classes"):
                check(labels, TEN)


def test_an_ignored_label_hides_no_other():
    check = checker(losses.Crossentropy(ignore_label=-100))
    check(np.array([-100, -100]), TEN)
    with pytest.raises(ValueError, match="label -1,"):
        check(np.array([-100, -1, 3]), TEN)


@pytest.mark.parametrize(
    ("scorer", "labels", "y_pred", "message"),
    [
        ("bce", [0, 2], ONE, "label 2,"),
        ("accuracy", [-1, 1], ONE, "label -1,"),
        (optax.sigmoid_binary_cross_entropy, [0, 255], ONE, "label 255,"),
        ("hinge", [1, 2], ONE, "label 2,"),
        ("msle", [1, -3], ONE, "label -3,"),
        ("accuracy", np.ones((2, 10)), TEN, "sums to 10.*binary_accuracy"),
        ("crossentropy", -np.eye(10), TEN, "label -1"),
    ],
)
def test_other_labels_out_of_range(scorer, labels, y_pred, message):
    with pytest.raises(ValueError, match=message):
        checker(scorer)(np.array(labels), y_pred)


@pytest.mark.parametrize("loss", ["crossentropy", INTEGER])
@pytest.mark.parametrize("label", [10, -1])
def test_a_model_refuses_a_bad_label_unless_it_has_no_weight(loss, label):
    labels, logits = np.array([0, label]), np.zeros((2, 10), np.float32)
    with pytest.raises(ValueError, match=f"label {label},"):
        d.evaluate(labels, logits, loss=loss)
    logs = d.evaluate(labels, logits, np.float32([1, 0]), loss=loss)
    assert logs["loss"] == pytest.approx(np.log(10))


@pytest.mark.parametrize("label", [10, -1])
def test_an_unchecked_bad_label_gives_nan_and_not_a_wrong_number(label):
    assert np.isnan(jax.jit(losses.Crossentropy())(np.array([0, label]), np.zeros((2, 10))))


@pytest.mark.parametrize(
    ("loss", "labels", "preds"),
    [
        ("mse", (10, 1), (10, 10)),
        ("mae", (10,), (10, 10)),
        (optax.huber_loss, (4, 1), (4, 10)),
        ("bce", (4,), (4, 2)),
        ("crossentropy", (4,), (4, 1)),
        ("crossentropy", (4, 3), (4, 10)),
        (INTEGER, (4, 10), (4, 10)),
    ],
)
def test_shapes_that_would_broadcast_are_both_named(loss, labels, preds):
    with pytest.raises(ValueError) as error:
        d.evaluate(np.zeros(labels), np.zeros(preds), loss=loss)
    assert str(labels) in str(error.value) and str(preds) in str(error.value)


def plain(y_true, y_pred):
    return ((y_true - y_pred) ** 2).mean()


def squeezing(y_true, y_pred):
    return (y_true - y_pred[..., 0]) ** 2


@pytest.mark.parametrize("shape", [(1,), (5,), (5, 5)])
@pytest.mark.parametrize("scorer", ["mse", optax.huber_loss, plain, squeezing])
def test_a_last_axis_of_one_does_not_matter(scorer, shape):
    y = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    pairs = [(y, y[..., None]), (y[..., None], y)][: 1 if scorer is squeezing else 2]
    for pair in pairs:
        assert list(d.evaluate(*pair, loss=scorer, metrics=[scorer]).values()) == [0, 0]


@pytest.mark.parametrize(
    "f",
    [
        lambda y_true, y_pred: (jax.nn.one_hot(y_true, 4) * y_pred).sum(-1).mean(),
        lambda y_true, y_pred: (jax.nn.one_hot(y_true[..., 0], 4) * y_pred).sum(-1).mean(),
        lambda y_true, y_pred: jnp.take_along_axis(y_pred, y_true, -1),
    ],
)
def test_a_column_of_labels_fits_when_rows_and_classes_are_as_many(f):
    scores = np.arange(16, dtype=np.float32).reshape(4, 4) ** 2
    value = jax.jit(losses.Loss(f))(np.array([[3], [0], [0], [1]]), scores)
    assert value == scores[range(4), [3, 0, 0, 1]].mean()


def test_labels_are_aligned_leaf_by_leaf():
    def both(y_true, y_pred):
        return plain(y_true["a"], y_pred["a"]) + squeezing(y_true["b"], y_pred["b"]).mean()

    y = np.arange(5, dtype=np.float32)
    assert jax.jit(losses.Loss(both))({"a": y, "b": y}, {"a": y[:, None], "b": y[:, None]}) == 0


def test_weights_are_neither_dropped_nor_applied_twice_in_silence():
    with pytest.raises(ValueError, match="returns a scalar"):
        losses.Loss(plain)([0.0, 0.0], [1.0, 3.0], [1, 3])
    twice = losses.Loss(lambda y_true, y_pred, sample_weight: sample_weight * (y_pred - y_true))
    assert twice([0.0, 0.0], [1.0, 3.0], [1, 3]) == 2.5
    with warnings.catch_warnings(action="error"):
        unused = losses.Loss(lambda y_true, y_pred, sample_weight: y_pred - y_true)
        assert unused([0.0, 0.0], [1.0, 3.0], [1, 3]) == 2.5


def test_logits_where_probabilities_are_expected_are_refused_each_time():
    model = identity(losses.Crossentropy(from_logits=False))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"not probabilities.*from_logits=True"):
            model.evaluate(d.LOGITS, d.IDS, verbose=0)
    expected = INTEGER(np.log(d.PROBABILITIES), d.IDS).mean()
    assert model.evaluate(d.PROBABILITIES, d.IDS, verbose=0)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_linear_last_layer_gives_logits_whatever_they_look_like(wrap):
    model = adapters.Model(wrap(lambda x: (x @ np.eye(4)).reshape(-1, 4)), "crossentropy")
    with warnings.catch_warnings(action="error"), compiled_programs() as names:
        model.test_on_batch(d.PROBABILITIES, d.IDS)
    assert "jit(test)" in names and "jit(forward)" not in names


@pytest.mark.costly
def test_a_string_is_logged_as_typed():
    for name in ("sparse_categorical_crossentropy", "mse", "MSE", "MeanAbsoluteError"):
        assert list(d.evaluate(d.ONE_HOT, d.LOGITS, metrics=name)) == [name]
        assert name in d.evaluate(d.ONE_HOT, d.LOGITS, loss=[name, "huber"])
    right = np.mean(d.LOGITS.argmax(-1) == d.IDS)
    assert d.evaluate(d.IDS, d.LOGITS, metrics="acc") == pytest.approx({"acc": right})
    assert [losses.KLDivergence().name, losses.L2().name] == ["kl_divergence", "l2"]


class Forgetful(losses.Loss):
    def __init__(self):
        pass


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: identity(loss="crosentropy"), "Did you mean 'crossentropy'.*'squared_hinge'"),
        (lambda: identity(metrics="acuracy"), "Did you mean 'accuracy'"),
        (lambda: identity(loss=losses.Huber), r"Write Huber\(\)"),
        (lambda: identity(metrics=metrics.AUC), r"Write AUC\(\)"),
        (lambda: identity(loss=metrics.AUC()), "Pass it in metrics="),
        (lambda: identity(loss=3), "Got 3 as a loss"),
        (lambda: identity(loss=Forgetful()), r"super\(\).__init__"),
        (lambda: losses.Loss(losses.Huber()), "already a loss"),
        (lambda: losses.Huber(weight=np.nan), "finite number, got nan"),
        (lambda: losses.Crossentropy(label_smoothing=2), "from 0 to 1, got 2"),
        (lambda: losses.Crossentropy(ignore_label="pad"), "integer, got 'pad'"),
        (lambda: metrics.BinaryAccuracy(threshold=0.0), "probability even for logits"),
        (lambda: metrics.F1Score(average="marco"), "Did you mean 'macro'"),
        (lambda: losses.Loss(optax.l2_loss)(None, d.LOGITS), "needs labels"),
        (lambda: losses.MeanSquaredError()(d.SOFT, {"a": d.SOFT}), "dict with keys 'a'"),
        (lambda: losses.Loss(lambda y_ture: 0)(d.IDS, d.LOGITS), "Did you mean 'y_true'"),
    ],
)
def test_a_mistake_is_told_its_fix(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
