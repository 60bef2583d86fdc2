"""The best weights and the best file of a Keras model, under our callbacks and Keras's."""

import keras
import optax
import pytest

import adapters
from adapters_tests.tools import Crash, CrashAt, points

X, _ = points()
Y = X[:, :1]
packages = pytest.mark.parametrize(
    "package", [adapters.callbacks, keras.callbacks], ids=["ours", "keras"]
)


def three_layers(compiled=True):
    ones = keras.initializers.Constant
    layers = [keras.layers.Dense(n, kernel_initializer=ones(c)) for n, c in [(4, 0.1), (4, 0.2)]]
    head = keras.layers.Dense(1, kernel_initializer="zeros")
    net = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dropout(0.01, seed=0), head])
    layers[0].trainable = False
    if compiled:
        net.compile(keras.optimizers.SGD(0.05), "mse")
    return adapters.Model(net, *[] if compiled else ["mse", None, optax.sgd(0.05)]), layers


@packages
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
def test_weights_return_to_their_layers_after_others_were_frozen(
    package, compiled, resumed, tmp_path
):
    def run(*hooks):
        model, layers = three_layers(compiled)

        def swap(epoch, logs):
            if epoch == 1:
                layers[0].trainable, layers[1].trainable = True, False
                model.compile(optimizer=optax.sgd(0.05))

        stop = package.EarlyStopping(patience=9, restore_best_weights=True)
        hooks = [stop, adapters.callbacks.LambdaCallback(on_epoch_end=swap), *hooks]
        options = {"checkpoint_dir": tmp_path} if resumed else {}
        model.fit(X, Y, epochs=4, validation_data=(X, -5 * Y), callbacks=hooks, **options)
        return model

    if resumed:
        with pytest.raises(Crash):
            run(CrashAt(1, 1))
    model = run()
    first = model.history.history["val_loss"][0]
    assert model.evaluate(X, -5 * Y, return_dict=True)["loss"] == pytest.approx(first, rel=1e-5)


@packages
def test_a_keras_file_is_not_replaced_by_a_worse(package, tmp_path):
    def fit(model, labels, **options):
        keep = package.ModelCheckpoint(path, save_best_only=True)
        model.fit(X, labels, validation_data=(X, Y), callbacks=[keep], **options)

    path, model, loaded = tmp_path / "best.keras", three_layers()[0], three_layers()[0]
    fit(model, Y, epochs=3)
    path.chmod(0o600)
    fit(model, Y, epochs=3)
    before = path.read_bytes()
    fit(model, -3 * Y, epochs=3, validation_freq=2)
    loaded.load_weights(path)
    with pytest.raises(ValueError, match="initial_value_threshold"):
        fit(loaded, -3 * Y)
    assert path.read_bytes() == before
    assert path.stat().st_mode & 0o777 == 0o600
