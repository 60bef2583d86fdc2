"""No figure is silently wrong: weights arrive, and a NaN never looks good."""

import threading

import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks, metrics, nn
from adapters_tests.tools import assert_close, identity, leaves, linear, points

X, Y = points(24)
T = X[:, 0] * 2
W = np.linspace(0, 2, 24, dtype="f4")
QUIET = {"verbose": 0}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.costly
@pytest.mark.parametrize("seed", [0, 1])
def test_any_options_weights_and_batch_size_give_numpys_values(family, seed):
    draw = np.random.default_rng([seed, *family.__name__.encode()])

    def one_of(*choices):
        return choices[draw.integers(len(choices))]

    rows = int(draw.integers(9, 30))
    x, y = points(rows, seed)
    weights = one_of(None, draw.random(rows) * 10.0 ** draw.integers(-9, 9), y != 1)
    options = {"accumulate_steps": one_of(1, 3), "remat": one_of(False, True)}
    options |= {"ema": one_of(None, 0.5), "on_nonfinite": one_of("raise", "skip")}
    options |= {"steps_per_execution": one_of("auto", 1, 3)}
    names = ["accuracy", metrics.Recall(average="macro", name="recall"), "confusion_matrix"]
    model = adapters.Model(family.classifier(0.2), "crossentropy", names, optax.sgd(0.1), **options)
    size = one_of(*(n for n in range(2, rows + 1) if rows % n == 0), 8)
    labels, held_out = one_of(y, np.eye(3)[y]), (x, y, weights)
    fit = {"batch_size": size, "validation_data": held_out, "class_weight": one_of(None, {2: 3})}
    history = model.fit(x, labels, sample_weight=weights, **fit, **QUIET).history

    logits = model.predict(x, batch_size=rows).astype("f8")
    w = np.ones(rows) if weights is None else weights.astype("f8")
    each = np.log(np.exp(logits).sum(1)) - logits[np.arange(rows), y]
    cells = np.zeros((3, 3))
    np.add.at(cells, (y, logits.argmax(1)), w)
    seen = cells.sum(0) + cells.sum(1) > 0
    recall = np.diag(cells)[seen] / np.where(cells.sum(1) > 0, cells.sum(1), 1)[seen]
    expected = {"loss": np.average(each, weights=w), "accuracy": np.trace(cells) / w.sum()}
    for key, value in (expected | {"recall": recall.mean(), "confusion_matrix": cells}).items():
        np.testing.assert_allclose(history[f"val_{key}"][0], value, rtol=2e-5, err_msg=key)


def rebuilt(x, y_pred):
    return (y_pred - x[:, 0]) ** 2


def test_a_loss_of_the_inputs_is_weighted_or_refused():
    each = (X.sum(1) - X[:, 0]) ** 2
    logs = linear(rebuilt).evaluate(X, sample_weight=W, **QUIET)
    assert logs["loss"] == pytest.approx(np.average(each, weights=W))

    def mean(x, y_pred):
        return rebuilt(x, y_pred).mean()

    def shifted(x, y_pred):
        return (y_pred[:, :-1] - x[:, 1:]) ** 2

    for model, weights in ((linear(mean), W), (identity(shifted), np.ones((24, 4)))):
        with pytest.raises(ValueError, match="cannot be applied"):
            model.evaluate(X, sample_weight=weights, **QUIET)
    for model in (linear(["mse", mean]), linear("mse", [mean])):
        with pytest.raises(ValueError, match=r"'mean' returns a scalar.*allow='unweighted'"):
            model.evaluate(X, T, sample_weight=W, **QUIET)
    with pytest.raises(ValueError, match="would ignore sample_weight"):
        linear(lambda y_pred: y_pred.mean()).evaluate(X, sample_weight=W, **QUIET)


@pytest.mark.costly
@pytest.mark.parametrize("name", ["precision", "recall", "auc", "confusion_matrix", "accuracy"])
def test_equal_weights_change_no_count_of_a_large_batch(name):
    shape = (16, 256, 256)
    logits, labels = np.full((*shape, 1), 3, "f4"), np.ones(shape, "i1")
    labels[:4], logits[:2], logits[-1:] = 0, -3, -3
    model, weights = identity(metrics=[name]), np.full(shape, 0.1, "f4")
    plain = model.evaluate(logits, labels, **QUIET)[name]
    weighted = model.evaluate(logits, labels, sample_weight=weights, **QUIET)[name]
    np.testing.assert_allclose(
        weighted, plain * (0.1 if plain.__class__ is np.ndarray else 1), 3e-5
    )


@pytest.mark.parametrize("weight", [np.exp(-100), 1e30, 0])
def test_weights_that_float32_cannot_sum_are_named(weight):
    with pytest.raises(ValueError, match=r"in sample_weight reach|has a weight of 0"):
        linear().evaluate(X, T, sample_weight=np.full(24, weight), **QUIET)


@pytest.mark.parametrize(("outputs", "labels"), [(3, Y), (3, np.eye(3)[Y]), (1, Y > 0)])
def test_a_class_weight_for_no_class_is_named(outputs, labels):
    loss = "crossentropy" if outputs > 1 else "binary_crossentropy"
    model = adapters.Model(nn.Linear(outputs), loss, optimizer=optax.sgd(0.1))
    model.train_on_batch(X, labels, class_weight={1: 2, -100: 0})
    with pytest.raises(ValueError, match="class_weight names 3, but the classes are numbered"):
        model.train_on_batch(X, labels, class_weight={1: 2, 3: 5})


def test_class_weights_find_one_hot_rows_beside_padding():
    logits, ids = X[:6, :3].reshape(2, 3, 3), np.array([[0, 1, 2], [2, 2, 0]])
    rows, mask = np.eye(3)[ids], np.ones((2, 3))
    rows[1, 2] = mask[1, 2] = 0
    each = optax.softmax_cross_entropy(logits, rows)
    for loss in (
        "crossentropy",
        lambda y_true, y_pred: optax.softmax_cross_entropy(y_pred, y_true),
    ):
        model = adapters.Model(lambda params, x: x * params, loss, None, optax.sgd(0), params=1.0)
        got = model.train_on_batch(logits, rows, mask, class_weight={2: 10})["loss"]
        assert got == pytest.approx(np.average(each, weights=mask * np.where(ids == 2, 10, 1)))


def test_a_missing_label_of_weight_0_does_not_reach_a_users_loss():
    model, plain = linear(lambda y_true, y_pred: (y_true - y_pred) ** 2), linear()
    model.train_on_batch(X, np.where(Y > 0, T, np.nan), Y > 0)
    plain.train_on_batch(X[Y > 0], T[Y > 0])
    assert_close(model.params, plain.params)


def test_what_a_loss_or_metric_adds_counts():
    def loss(y_true, y_pred, params):
        adapters.add_loss("pull", (params["w"] ** 2).sum())
        return 0 * (y_true - y_pred)

    def metric(y_pred):
        adapters.add_metric("double", 2 * y_pred)
        return y_pred

    model = linear(loss, [metric])
    logs = model.train_on_batch(X, T[:, None])
    assert logs["loss"] == logs["pull"] == 4 and logs["double"] == pytest.approx(2 * logs["metric"])
    assert_close(model.params["w"], np.full(4, 0.8))


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_nan_prediction_voids_each_figure_unless_it_has_no_weight(outputs):
    names = ["accuracy", "precision", "recall", "f1", "auc", "confusion_matrix"]
    names += ["binary_accuracy"] * (outputs == 1)
    model, logits, labels = identity(metrics=names), X[:, :outputs].copy(), Y % (outputs + 1)
    logits[0, 0] = np.nan
    assert all(np.isnan(v).all() for v in model.evaluate(logits, labels, batch_size=8).values())
    weighted = model.evaluate(logits, labels, sample_weight=np.arange(24) > 0, batch_size=8)
    assert_close(weighted, model.evaluate(logits[1:], labels[1:]))


def test_a_monitor_never_gets_a_nan_from_the_validation_data():
    held_out = np.where(np.arange(24)[:, None] == 3, np.nan, X), T
    with pytest.raises(adapters.NonFiniteError, match="validation_data holds nan in row 3"):
        linear().fit(X, T, validation_data=held_out, callbacks=[callbacks.EarlyStopping()], **QUIET)


def test_statistics_that_overflow_are_skipped_or_refused():
    def fit(**options):
        net = nn.Sequential(nn.Linear(8), nn.BatchNorm(), nn.Linear(3))
        model = adapters.Model(net, "crossentropy", optimizer=optax.adam(0.05), **options)
        x = np.where(np.arange(24)[:, None] == 3, np.float32(1e20), X)
        return model, model.fit(x, Y, batch_size=8, **QUIET).history

    model, history = fit(on_nonfinite="skip")
    assert history["skipped_steps"] == [1]
    assert all(np.isfinite(leaf).all() for leaf in leaves(model.states))
    with pytest.raises(adapters.NonFiniteError, match="A state of the module"):
        fit()


def test_a_gradient_that_would_jam_adam_is_skipped():
    model = linear(lambda x, y_pred: 1e20 * y_pred * (x[:, 0] > 0), on_nonfinite="skip")
    assert model.train_on_batch(X)["skipped_steps"] == 1


@pytest.mark.parametrize(("name", "classes"), [("confusion_matrix", 50_000), ("auc", 200_000)])
def test_a_table_of_gigabytes_is_refused(name, classes):
    with pytest.raises(ValueError, match=f"With {classes:,} classes"):
        identity(metrics=[name]).evaluate(np.zeros((2, classes), "f4"), [0, 1])


@pytest.mark.bits
def test_all_bits_of_a_seed_count():
    low, high = (adapters.Model(nn.Linear(2), seed=s).predict(X) for s in (5, 5 + 2**32))
    assert (low != high).all()


def test_a_prediction_beside_training_uses_one_set_of_weights():
    model = linear()
    before = model.predict(X)

    class Train(callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            thread = threading.Thread(target=model.train_on_batch, args=(X, T))
            thread.start()
            thread.join()

    assert_close(model.predict(X, batch_size=8, callbacks=[Train()]), before)
    assert model.step == 3
