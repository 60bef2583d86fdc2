import collections
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import (
    assert_close,
    batches,
    classifier,
    identity,
    linear,
    points,
    same_bits,
    weights,
)
from adapters_tests.zoo import function

X, Y = points(40)
T = X @ np.array([1, -2, 0.5, 3], "f4")


@pytest.mark.essential
def test_import_loads_no_framework_and_uses_nothing_deprecated():
    names = "flax haiku equinox keras treex orbax matplotlib tensorboardX narwhals"
    code = f"import sys, adapters; print([n for n in {names.split()} if n in sys.modules])"
    command = sys.executable, "-W", "error", "-c", code
    assert subprocess.check_output(command, text=True).strip() == "[]"


@pytest.mark.bits
def test_any_chunking_gives_the_same_bits():
    def run(**options):
        model = classifier(function, 0.3, **options)
        history = model.fit(X, Y, batch_size=6, epochs=2, verbose=0).history
        return weights(model), history

    fused = run()
    for count in (1, 4):
        assert same_bits(run(steps_per_execution=count), fused)
    assert not same_bits(run(seed=1), fused)


def test_eager_steps_agree_with_fused_ones():
    def run(**options):
        model = linear(metrics="mae", optimizer=optax.adam(0.1), ema=0.5, **options)
        history = model.fit(X, T, batch_size=16, validation_data=(X[:8], T[:8]), verbose=0).history
        return weights(model), history

    assert_close(run(run_eagerly=True), run())


def test_eager_steps_see_real_values():
    seen = []
    model = adapters.Model(lambda x: seen.append(float(x[0, 0])) or x, run_eagerly=True)
    model.predict(X, batch_size=20)
    assert seen[-2:] == [X[0, 0], X[20, 0]]


def test_each_kind_of_step_is_traced_once_per_batch_shape():
    traces = collections.Counter()

    def module(params, x, training, initializing):
        traces["init" if initializing else training, len(x)] += 1
        return x @ params

    model = adapters.Model(module, "mse", "mae", optax.adam(0.1), params=np.ones(4, "f4"))
    for _ in range(2):
        model.fit(X, T, batch_size=16, epochs=2, validation_data=(X[:16], T[:16]), verbose=0)
        model.fit(batches(X, T), verbose=0)
        model.train_on_batch(X[:16], T[:16])
        model.evaluate(X[:32], T[:32], batch_size=16, verbose=0)
        model.params = model.params * 1
    assert traces == {("init", 16): 1, (True, 16): 1, (True, 8): 1, (False, 16): 1}


def test_two_fits_are_one_longer_fit():
    once, twice = linear(), linear()
    once.fit(X, T, batch_size=8, epochs=2, verbose=0)
    twice.fit(X, T, batch_size=8, verbose=0)
    assert twice.fit(X, T, batch_size=8, initial_epoch=1, epochs=2, verbose=0).epoch == [1]
    assert same_bits(once.params, twice.params)


def test_nothing_that_the_user_holds_is_deleted():
    given, x = {"w": jnp.ones(4)}, jnp.asarray(X)
    model = adapters.Model(
        lambda params, x: x @ params["w"], "mse", None, optax.sgd(0.1), params=given, ema=0.5
    )
    held = []
    keep = LambdaCallback(on_epoch_end=lambda *_: held.append((model.params, model.ema_params)))
    model.fit(x, T, batch_size=8, epochs=3, callbacks=[keep], verbose=0)
    model.params = given
    module = model.to_module()
    model.fit(x, T, batch_size=8, verbose=0)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((given, x, held)))
    assert len({bytes(np.asarray(params["w"])) for params, _ in held}) == 3
    assert_close(module(X), X.sum(1))


def test_validation_split_takes_the_last_rows():
    model = linear(optimizer=optax.sgd(0.0))
    errors = (X.sum(1) - T) ** 2
    history = model.fit(X, T, epochs=4, validation_split=0.25, validation_freq=[1, 4], verbose=0)
    assert history.history["loss"] == pytest.approx([errors[:30].mean()] * 4)
    assert history.history["val_loss"] == pytest.approx([errors[30:].mean()] * 2)


def test_batch_hooks_see_every_batch_and_can_stop():
    model, seen = linear(), []

    def note(batch, logs):
        seen.append((batch, model.step))
        model.stop_training = batch == 2

    history = model.fit(
        X, T, batch_size=4, epochs=5, verbose=0, callbacks=[LambdaCallback(on_train_batch_end=note)]
    )
    assert seen == [(0, 1), (1, 2), (2, 3)] and history.epoch == [0]


def test_on_batch_calls_match_arithmetic():
    model, error = linear(metrics="mae"), X.sum(1) - T
    expected = {"loss": (error**2).mean(), "mae": np.abs(error).mean()}
    assert model.test_on_batch(X, T) == pytest.approx(expected)
    assert_close(model.predict_on_batch(X), X.sum(1))
    assert model.train_on_batch(X, T) == pytest.approx(expected)
    assert_close(model.params["w"], 1 - 0.1 * 2 * error @ X / 40)


def test_predict_keeps_the_structure_and_the_order():
    model = adapters.Model(lambda a, b: {"sum": a + b, "pair": (a, b * 2)})
    a = np.arange(1000, dtype="f4")
    for rows in (1, 32, 33, 1000):
        out = model.predict({"b": a[:rows], "a": a[:rows] + 1})
        assert type(out["sum"]) is np.ndarray and out["sum"].flags.writeable
        assert same_bits(out, {"sum": 2 * a[:rows] + 1, "pair": (a[:rows] + 1, 2 * a[:rows])})


def test_each_batch_of_a_prediction_has_its_own_randomness():
    model = adapters.Model(lambda x, rng: jax.random.normal(rng, x.shape))
    out = model.predict(np.zeros(64, "f4"), batch_size=8)
    assert len(set(out)) == 64 and same_bits(out, model.predict(np.zeros(64, "f4"), batch_size=8))


def test_predict_over_many_lengths_compiles_a_bounded_number_of_steps():
    shapes = set()
    model = adapters.Model(lambda x: shapes.add(x.shape) or x + 1)
    for rows in range(1, 70):
        assert_close(model.predict(np.zeros(rows, "f4"), batch_size=4), np.ones(rows))
    assert len(shapes) == 4
    with pytest.warns(UserWarning, match="compiles anew for each batch shape") as caught:
        for width in range(1, 16):
            model.predict(np.zeros((1, width), "f4"))
    assert len(caught) == 1


def test_outputs_without_rows_have_one_entry_for_each_batch():
    model = adapters.Model(lambda x: (x, x.sum(), x.mean(0)))
    for size in (4, 16, len(X)):  # With 4 rows, the mean of 4 features looks as if it had rows.
        parts = [part for (part,) in batches(X[:-1], size=size)]
        expected = X[:-1], np.array([p.sum() for p in parts]), np.stack([p.mean(0) for p in parts])
        got = model.predict(X[:-1], batch_size=size)
        assert [a.shape for a in got] == [a.shape for a in expected]
        assert_close(got, expected)
    assert model.predict_on_batch(X)[1] == pytest.approx(X.sum())


@pytest.mark.parametrize("fused", [True, False])
def test_a_nan_names_its_step_and_input_and_changes_nothing(fused):
    def module(params, x):  # On a CPU, a convolution keeps the steps out of a compiled loop.
        return (
            x @ params if fused else jax.vmap(lambda row: jnp.convolve(row, params, "valid")[0])(x)
        )

    def make():
        return adapters.Model(module, "mse", None, optax.adam(0.1), params=np.ones(4, "f4"))

    model, clean, x = make(), make(), X.copy()
    x[21, 2] = np.nan
    model.fit(X, T, batch_size=4, verbose=0)  # Warm, so that calls run ahead of the check.
    with pytest.raises(adapters.NonFiniteError, match=r"step 15 .*x holds nan in row 21") as info:
        model.fit(x, T, batch_size=4, shuffle=False, verbose=0)
    clean.fit(X, T, batch_size=4, verbose=0)
    clean.fit(X[:20], T[:20], batch_size=4, shuffle=False, verbose=0)
    assert info.value.step == 15 and same_bits(weights(model), weights(clean))


def test_a_gradient_that_would_spoil_the_last_step_is_reported():
    model = linear(lambda params: jnp.sqrt(((params["w"] - 1) ** 2).sum()))
    with pytest.raises(adapters.NonFiniteError, match=r"A gradient.* at step 0"):
        model.fit(X, batch_size=40, verbose=0)
    assert_close(model.params["w"], np.ones(4), 0)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: linear(None), (X, T), "needs a loss"),
        (lambda: identity("mse"), (X, X), "needs an optimizer"),
        (lambda: identity("mse", optimizer=optax.sgd(1)), (X, X), "nothing to train"),
        (lambda: linear(lambda y_ture, y_pred: y_pred), (X, T), "'y_ture'.*Did you mean 'y_true'"),
        (linear, (X,), "needs labels"),
        (linear, (X, T[:39]), "x has 40, y has 39"),
        (linear, (X[:0], T[:0]), "empty"),
        (linear, ([], []), "empty"),
        (linear, ({"z": X}, T), "key 'z', which matches no input"),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_usable(make, arguments, message):
    model = make()
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*arguments, verbose=0)
    assert len(model.predict(X)) == 40 and model.step == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"validation_split": 1.0}, "between 0 and 1"),
        ({"validation_split": 0.99}, "leaves 0 to train"),
        ({"batch_size": 64, "drop_remainder": True}, "leaves no data"),
        ({"checkpoint_every": 5}, "pass checkpoint_dir"),
        ({"sample_weight": -np.ones(40)}, "holds -1.0"),
    ],
)
def test_bad_arguments_of_fit(option, message):
    with pytest.raises(ValueError, match=message):
        linear().fit(X, T, verbose=0, **option)


def test_bad_data_does_not_decide_the_shapes_of_the_weights():
    model = adapters.Model(adapters.nn.Linear(3), "crossentropy", None, optax.sgd(0.1))
    with pytest.raises(ValueError, match="label 12"):
        model.fit(X[:, :2], Y + 10, verbose=0)
    assert model.fit(X, Y, verbose=0).epoch == [0]


def test_bad_validation_labels_are_found_before_training():
    model = classifier(function)
    with pytest.raises(ValueError, match="-1"):
        model.fit(X, Y, validation_data=(X, Y - 1), verbose=0)
    assert model.step == 0


def test_fit_works_off_the_main_thread():
    model = linear()
    thread = threading.Thread(target=lambda: model.fit(X, T, batch_size=8, verbose=0))
    thread.start()
    thread.join()
    assert model.step == 5


def test_an_error_inside_a_compiled_step_keeps_the_weights():
    def check(x):
        if x.max() > 50:
            raise ValueError("too large")
        return x

    def module(params, x):
        return jax.pure_callback(check, x, x) @ params

    model = adapters.Model(module, "mse", None, optax.sgd(0.1), params=np.ones(4, "f4"))
    model.fit(X, T, batch_size=8, verbose=0)
    before = model.predict(X[:8])
    with pytest.raises(Exception, match="too large"):
        model.fit(X + 100, T, batch_size=8, verbose=0)
    assert same_bits(model.predict(X[:8]), before)
