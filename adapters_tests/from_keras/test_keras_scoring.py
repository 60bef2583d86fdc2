"""Keras's losses and metrics, its masks, and what a name means."""

import inspect

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics

import adapters
from adapters_tests.from_keras.guides import AMOUNTS, CLASSES, TOKENS, YES, X
from adapters_tests.from_keras.nets import dense
from adapters_tests.tools import assert_close, identity

rng = np.random.default_rng(0)
ODDS = rng.dirichlet(np.ones(3), 9).astype("float32")
LABELS = np.arange(9) % 3
ROWS = np.eye(3, dtype="float32")[LABELS]
COUNTS = rng.integers(0, 4, 9)

NEEDS = {"num_classes": 3, "target_class_ids": [0, 1], "k": 2, "fn": losses.huber}
NEEDS |= dict.fromkeys(("precision", "recall", "sensitivity", "specificity"), 0.4)
ABSTRACT = {"Loss", "Metric", "Mean", "Sum", "Reduction"}
SPECIAL = {"CTC", "Circle", "CategoricalGeneralizedCrossEntropy", "Dice", "Tversky"}
QUICK = {"Huber", "SparseCategoricalCrossentropy", "Precision", "F1Score", "R2Score", "OneHotIoU"}


def built_in(package):
    names = [n for n, c in vars(package).items() if isinstance(c, type)]
    return [
        pytest.param(getattr(package, n), id=n, marks=[] if n in QUICK else [pytest.mark.costly])
        for n in names
        if n not in ABSTRACT | SPECIAL
    ]


def case(kind):
    name, arguments = kind.__name__, inspect.signature(kind).parameters
    made = kind(**{key: value for key, value in NEEDS.items() if key in arguments})
    if name in ("IoU", "MeanIoU", "Accuracy"):
        return made, LABELS, ODDS.argmax(-1)
    return made, LABELS if name.startswith("Sparse") else ROWS, ODDS


# Keras's IoU counts in int64, and says so in its own `evaluate` too.
@pytest.mark.filterwarnings("ignore:You are passing weight", "ignore:Explicitly requested dtype")
@pytest.mark.parametrize("kind", [*built_in(losses), *built_in(metrics)])
def test_a_weight_counts_as_so_many_rows_do_in_keras(kind):
    given, y, preds = case(kind)
    model = identity(given) if isinstance(given, keras.Loss) else identity(metrics=given)
    ours = model.evaluate(
        preds, y, sample_weight=COUNTS, batch_size=3, return_dict=False, verbose=0
    )
    repeated = (keras.ops.array(np.repeat(part, COUNTS, 0)) for part in (y, preds))
    np.testing.assert_allclose(ours, given(*repeated), rtol=1e-4)


def test_options_of_a_loss_hold():
    padded = np.where(LABELS == 2, -1, LABELS)
    for loss, y in [
        (losses.SparseCategoricalCrossentropy(ignore_class=-1), padded),
        (losses.MeanSquaredError(reduction="sum"), ROWS),
        (losses.Dice(), ROWS),
        (losses.mean_absolute_error, ROWS),
    ]:
        ours = identity(loss, loss).evaluate(ODDS, y, verbose=0)
        assert list(ours.values()) == pytest.approx([float(np.mean(loss(y, ODDS)))] * 2)


def test_what_keras_would_score_wrongly_is_reported():
    with pytest.raises(ValueError, match="label 3, but the predictions have 3 classes"):
        identity(losses.SparseCategoricalCrossentropy()).evaluate(ODDS, LABELS + 1)
    with pytest.raises(ValueError, match="not probabilities"):
        adapters.Model(dense(loss="binary_crossentropy")).evaluate(X, YES, verbose=0)
    net = dense(loss=losses.BinaryCrossentropy(from_logits=True), metrics=["accuracy"])
    with pytest.warns(UserWarning, match=r"above 0\.5.*threshold=0\.0"):
        adapters.Model(net).evaluate(X, YES, verbose=0)


def test_mistaken_objects_are_named():
    with pytest.raises(TypeError, match=r"Write MeanSquaredError\(\)"):
        identity(losses.MeanSquaredError)
    with pytest.raises(TypeError, match="Pass it in metrics="):
        identity(metrics.AUC())


def test_what_is_passed_replaces_only_its_own_part():
    net = dense(loss_weights=3.0, metrics=["mae"], weighted_metrics=["mae", "mse"])
    theirs = net.evaluate(X, AMOUNTS, verbose=0, return_dict=True)
    assert adapters.Model(net).evaluate(X, AMOUNTS, verbose=0) == pytest.approx(theirs)
    ours = adapters.Model(net, "mae").evaluate(X, AMOUNTS, verbose=0)
    assert ours == pytest.approx(theirs | {"loss": theirs["mae"]})


def test_a_subclass_takes_plain_and_weighted_metrics_for_each_output():
    class Two(keras.Model):
        def call(self, x):
            return [x, 2 * x]

    net, x = Two(), np.full((2, 1), 3, "float32")
    net.compile("sgd", ["mse", "mse"], metrics=[["mae"], []], weighted_metrics=[["mse"], ["mae"]])
    logs = adapters.Model(net).evaluate(x, (0 * x, 0 * x), verbose=0)
    assert (logs["output_0_mae"], logs["output_0_mse"], logs["output_1_mae"]) == (3, 9, 6)
    assert "output_1_mse" not in logs


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("outputs", "activation", "loss", "y"),
    [(3, "softmax", "sparse_categorical_crossentropy", CLASSES), (1, "sigmoid", "bce", YES)],
)
def test_a_name_follows_the_last_activation(outputs, activation, loss, y):
    net = dense("sgd", loss, outputs, activation, metrics=["accuracy"])
    expected = net.evaluate(X, y, verbose=0, return_dict=True)
    for last in (net, dense(outputs=outputs)):
        ours = adapters.Model(last, loss, ["accuracy"]).evaluate(X, y, verbose=0)
        assert ours == pytest.approx(expected, abs=1e-5)


def tagger():
    embed = layers.Embedding(9, 3, mask_zero=True)
    return keras.Sequential([keras.Input((5,), dtype="int32"), embed, layers.Dense(1)])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net, *scoring: adapters.Model(net, *scoring),
        lambda net, *scoring: adapters.Model(net, *scoring, remat=True, precision="bfloat16"),
        lambda net, *scoring: adapters.Model(adapters.lora(net, "dense/kernel"), *scoring),
        lambda net, *scoring: adapters.Model(adapters.chain(a=lambda x: x, b=net), *scoring),
    ],
)
def test_masked_positions_count_for_nothing(wrap):
    net, y = tagger(), np.where(TOKENS > 0, 1.0, np.nan)[..., None]
    weights = np.linspace(1, 2, 96)
    errors = (np.asarray(net(TOKENS)) - y)[TOKENS > 0, 0]
    expected = np.average(errors**2, weights=np.repeat(weights, (TOKENS > 0).sum(1)))
    own = lambda y_true, y_pred: (y_true - y_pred) ** 2  # noqa: E731
    model = wrap(net, "mse", [metrics.MeanSquaredError(), losses.MeanSquaredError(), own], "sgd")
    logs = model.evaluate(TOKENS, y, sample_weight=weights, verbose=0)
    assert list(logs.values()) == pytest.approx([expected] * 4, rel=1e-3)
    assert np.isfinite(model.train_on_batch(TOKENS, y)["loss"])


def test_outputs_go_by_their_layers_names_or_by_position():
    x = keras.Input((6,))
    net = keras.Model(x, [layers.Dense(1, name="price")(x), layers.Dense(3, name="kind")(x)])
    named = adapters.Model(net, {"kind": "crossentropy", "price": "mse"})
    logs = named.evaluate(X, {"price": AMOUNTS, "kind": CLASSES}, verbose=0)
    assert logs["price_loss"] == pytest.approx(((net(X)[0][:, 0] - AMOUNTS) ** 2).mean())
    placed = adapters.Model(net, ["mse", "crossentropy"]).evaluate(X, [AMOUNTS, CLASSES], verbose=0)
    assert placed["output_1_loss"] == pytest.approx(logs["kind_loss"])


def test_a_compiled_list_has_one_item_for_each_output_of_a_subclass():
    class Both(keras.Model):
        def call(self, x):
            return keras.ops.softmax(x[:, :3]), x[:, :1]

    net, y = Both(), (CLASSES, AMOUNTS)
    net.compile(loss=["sparse_categorical_crossentropy", "mse"], metrics=["accuracy", "mae"])
    ours = adapters.Model(net).evaluate(X, y, verbose=0)
    theirs = net.evaluate(X, y, verbose=0, return_dict=True)
    assert sorted(ours.values()) == pytest.approx(sorted(theirs.values()))


class Tenfold(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return 10 * super().compute_loss(x, y, y_pred, sample_weight)


def test_compute_loss_is_honoured_with_masks_or_else_refused():
    net, y = Tenfold([keras.Input((5,), dtype="int32"), *tagger().layers]), TOKENS[..., None] + 1.0
    net.compile(loss="mse")
    model = adapters.Model(net)
    assert model.evaluate(TOKENS, y, verbose=0)[0] == pytest.approx(net.evaluate(TOKENS, y))
    model.compile(loss="mae")
    assert model.evaluate(TOKENS, y, verbose=0)[0] == pytest.approx(net.evaluate(TOKENS, y))
    assert net.loss == "mae"
    with pytest.raises(ValueError, match=r"Tenfold\.compute_loss would not be called"):
        adapters.Model(net, "mse")


CALLS = {
    "train": lambda model: model.fit(X, AMOUNTS, verbose=0),
    "test": lambda model: model.evaluate(X, AMOUNTS, verbose=0),
    "predict": lambda model: model.predict(X[:4]),
}


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *[("train_step", "train"), ("test_step", "test"), ("predict_step", "predict")],
        *[("fit", "train"), ("evaluate", "test"), ("predict", "predict")],
    ],
)
def test_an_override_is_refused_where_keras_would_call_it(method, kind):
    own = type("Own", (keras.Sequential,), {method: lambda self, *args: 1 / 0})
    net = own([keras.Input((6,)), layers.Dense(1)])
    net.compile("sgd", "mse")
    model = adapters.Model(net)
    if kind == "test":
        with pytest.raises(ValueError, match=f"Own.{method}"):
            model.fit(X, AMOUNTS, validation_split=0.5)
    with pytest.raises(ValueError, match=f"Own.{method}.*skipped_override"):
        CALLS[kind](model)
    assert model.step == 0
    for other in CALLS.keys() - {kind}:
        CALLS[other](model)
    model.allow = "skipped_override"
    CALLS[kind](model)
    assert model.step == 3


@pytest.mark.parametrize("options", [{}, {"remat": True, "metrics": "rmse"}])
def test_compute_metrics_runs_with_masks_and_beside_other_metrics(options):
    class Doubling(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, 2 * y, y_pred, sample_weight) | {"one": 1.0}

    net, y = Doubling([keras.Input((5,), dtype="int32"), *tagger().layers]), TOKENS[..., None] + 1.0
    net.compile("sgd", "mse", metrics=["mae"])
    logs = adapters.Model(net, **options).evaluate(TOKENS, y, verbose=0, return_dict=True)
    preds, y = np.asarray(net(TOKENS))[TOKENS > 0], y[TOKENS > 0]
    loss, error = np.mean((preds - y) ** 2), np.mean(abs(preds - 2 * y))
    other = {"rmse": loss**0.5} if options else {"mae": error}
    assert logs == pytest.approx({"loss": loss, "one": 1} | other, rel=1e-5)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
def test_a_compiled_loss_is_weighted_as_in_keras(reduction):
    net, twin = (
        keras.Sequential([keras.Input((5,), dtype="int32"), *tagger().layers]) for _ in range(2)
    )
    twin.set_weights(net.get_weights())
    for one in (net, twin):
        one.compile("sgd", losses.MeanSquaredError(reduction=reduction), metrics=["mae"])
    data = {"x": TOKENS, "y": TOKENS[..., None] / 9, "sample_weight": TOKENS % 3 * 2.0}
    # In training, Keras's metrics can lose the mask.
    expected = list(map(float, twin.test_on_batch(**data)))
    twin.train_on_batch(**data)
    assert list(adapters.Model(net).train_on_batch(**data)) == pytest.approx(expected, rel=1e-5)
    assert_close(net.get_weights(), twin.get_weights())
