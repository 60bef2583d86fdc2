"""Keras's callbacks in our loops."""

import keras
import numpy as np
import optax
import pytest
from keras import callbacks

import adapters
from adapters_tests.from_keras.guides import AMOUNTS, PLAIN, X
from adapters_tests.from_keras.nets import dense
from adapters_tests.tools import assert_close, linear, same_bits

DATA = X[:, :4], AMOUNTS
UNRELATED = X[:32, :4], AMOUNTS[32:64]


def fit(model, *given, epochs=12, **options):
    return model.fit(
        *DATA, epochs=epochs, validation_data=UNRELATED, callbacks=given, **PLAIN, **options
    )


def watchers(package):
    stop = package.EarlyStopping("val_r2", min_delta=0.01, patience=3, restore_best_weights=True)
    return package.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.05), stop


def plain_function():
    return linear(metrics=["r2"], optimizer=optax.inject_hyperparams(optax.sgd)(0.2))


def test_they_do_to_any_model_what_ours_do():
    ours, theirs = plain_function(), plain_function()
    expected = fit(ours, *watchers(adapters.callbacks)).history
    history = fit(theirs, *watchers(callbacks)).history
    assert len(expected["loss"]) < 12 and len(set(expected["learning_rate"])) > 1
    assert history["loss"] == expected["loss"]
    assert_close(theirs.params, ours.params, atol=0)


def test_a_resumed_run_remembers_what_they_have_seen(tmp_path):
    whole, resumed = plain_function(), plain_function()
    epochs = fit(whole, *watchers(callbacks)).epoch
    fit(plain_function(), *watchers(callbacks), epochs=len(epochs) - 2, checkpoint_dir=tmp_path)
    assert fit(resumed, *watchers(callbacks), checkpoint_dir=tmp_path).epoch == epochs
    assert same_bits(resumed.params, whole.params)


@pytest.mark.parametrize(
    ("make", "error", "advice"),
    [
        (lambda path: callbacks.TensorBoard(str(path)), TypeError, "adapters.callbacks.TensorB"),
        (lambda path: callbacks.BackupAndRestore(path), TypeError, "checkpoint_dir"),
        (lambda path: callbacks.SwapEMAWeights(), TypeError, "ema="),
        (lambda path: callbacks.ModelCheckpoint(path / "m.keras"), TypeError, "adapters.callbacks"),
        (lambda path: callbacks.ReduceLROnPlateau(), TypeError, "inject_hyperparams"),
        (lambda path: callbacks.EarlyStopping("val_acc"), ValueError, "mode='max'"),
    ],
)
def test_one_that_cannot_work_is_refused_before_the_first_step(make, error, advice, tmp_path):
    model = linear()
    with pytest.raises(error, match=advice):
        fit(model, make(tmp_path))
    assert model.step == 0


def test_weights_come_in_the_order_of_keras(tmp_path):
    net, seen = dense(), []

    class Look(callbacks.Callback):
        def on_train_begin(self, logs=None):
            seen.extend([self.model.get_weights(), self.model(X), self.model.params])

    saving = callbacks.ModelCheckpoint(tmp_path / "m.weights.h5", save_weights_only=True)
    model = adapters.Model(net)
    before, twin = model.params, dense()
    model.fit(X, AMOUNTS, callbacks=[Look(), saving], **PLAIN)
    assert_close(seen, [twin.get_weights(), twin(X), before])
    twin.optimizer.build(twin.trainable_weights)
    twin.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_allclose(twin(X), model.predict(X), atol=1e-6)
    assert isinstance(model.to_module(), keras.Model) and twin.optimizer.iterations == 3
