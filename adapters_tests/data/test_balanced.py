"""`class_weight="balanced"` gives the weights of scikit-learn."""

import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.utils.class_weight import compute_class_weight

import adapters
from adapters_tests.tools import Crash, CrashAt, assert_close, batches, points, same_bits

X, _ = points(40)
Y = np.array([0] * 21 + [1] * 6 + [2] * 3 + [1, 2] * 5)
W = np.linspace(0, 2, 40, dtype=np.float32)


def model(loss="crossentropy", outputs=3, **options):
    params = np.linspace(-1, 1, 4 * outputs, dtype=np.float32).reshape(4, outputs)
    return adapters.Model(
        lambda params, x: x @ params, loss, optimizer=optax.sgd(0.5), params=params, **options
    )


def fitted(model, *data, **options):
    return model.fit(*data, batch_size=10, verbose=0, **options).history, model.params


def of_scikit_learn(y):
    classes = np.unique(y)
    weights = compute_class_weight("balanced", classes=classes, y=y)
    return dict(zip(classes, weights, strict=True))


@pytest.fixture(scope="module")
def expected():
    return fitted(model(), X, Y, class_weight=of_scikit_learn(Y[:30]), validation_split=0.25)


@pytest.mark.parametrize("form", ["numbers", "one-hot", "column", "memory map"])
def test_only_the_training_rows_are_counted(form, expected, tmp_path):
    np.save(tmp_path / "x.npy", X)
    data = {
        "numbers": (X, Y),
        "one-hot": (X, np.eye(3)[Y]),
        "column": (pd.DataFrame(X, columns=list("abcd")).assign(kind=Y), "kind"),
        "memory map": (np.load(tmp_path / "x.npy", mmap_mode="r"), Y),
    }[form]
    assert_close(fitted(model(), *data, class_weight="balanced", validation_split=0.25), expected)


def test_the_loss_is_the_mean_over_classes_whatever_their_rows_weigh():
    net, y = model(), np.where(W == 0, -100, Y)
    losses = optax.softmax_cross_entropy_with_integer_labels(X @ net.params, Y)
    by_class = [np.average(losses[c == Y], weights=W[c == Y]) for c in range(3)]
    history = net.fit(X, y, sample_weight=W, class_weight="balanced", batch_size=40, verbose=0)
    assert_close(history.history["loss"], np.mean(by_class))


@pytest.mark.costly
@pytest.mark.parametrize(
    ("loss", "outputs", "y"),
    [
        ("binary_crossentropy", 1, Y > 1),
        ("binary_crossentropy", 1, (Y[:, None] > 1).astype(float)),
        ("hinge", 1, np.where(Y > 1, 1, -1)),
        ("crossentropy", 5, Y * 2),
    ],
)
def test_other_kinds_of_label(loss, outputs, y):
    runs = (
        fitted(model(loss, outputs), X, y, class_weight=given)
        for given in ("balanced", of_scikit_learn(y.ravel()))
    )
    assert_close(*runs)


@pytest.mark.costly
def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    options = {"class_weight": "balanced", "epochs": 2}
    with pytest.raises(Crash):
        fitted(model(), X, Y, callbacks=[CrashAt(1, 2)], checkpoint_dir=tmp_path, **options)
    resumed = fitted(model(), X, Y, checkpoint_dir=tmp_path, **options)
    assert same_bits(resumed, fitted(model(), X, Y, **options))


def test_a_stream_is_refused_with_a_line_that_does_the_same():
    with pytest.raises(ValueError, match="For a stream or one batch") as refusal:
        model().fit(batches(X, Y), class_weight="balanced")
    with pytest.raises(ValueError, match="For a stream or one batch"):
        model().train_on_batch(X, Y, class_weight="balanced")
    line = str(refusal.value).partition("pass class_weight=")[2].removesuffix(".")
    by_class = eval(line, {"np": np, "labels": Y})
    assert_close(
        fitted(model(), batches(X, Y, size=10), class_weight=by_class),
        fitted(model(), X, Y, class_weight="balanced", shuffle=False),
    )


def test_other_words_and_fractions_are_refused():
    with pytest.raises(TypeError, match="or 'balanced', got 'balance'"):
        model().fit(X, Y, class_weight="balance")
    with pytest.raises(ValueError, match="y has fractions"):
        model("mse", 1).fit(X, W, class_weight="balanced")
