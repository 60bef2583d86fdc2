"""A compiled Keras model trains in place, and what a script does to it counts."""

import copy
import json
import pickle
import threading

import jax
import keras
import numpy as np
import optax
import pytest
from keras import layers, optimizers

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.from_keras.guides import AMOUNTS, PLAIN, X
from adapters_tests.from_keras.nets import dense
from adapters_tests.tools import Crash, CrashAt, assert_close, same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fit(model, **options):
    return model.fit(X, AMOUNTS, **PLAIN | options)


def halve(net):
    net.layers[0].set_weights([weight / 2 for weight in net.layers[0].get_weights()])


def freeze_and_compile(net):
    net.layers[0].trainable = False
    net.compile(optimizers.RMSprop(0.01), "mae", metrics=["mse"])


def set_rate(net):
    net.optimizer.learning_rate = 0.2


def clip(net):
    net.optimizer.clipvalue = 0.01
    net.compile(net.optimizer, "mse")


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("change", [halve, freeze_and_compile, set_rate, clip])
def test_what_a_script_does_to_its_keras_model_counts(change, trained):
    net, twin = (dense(optimizers.SGD(0.05, momentum=0.9)) for _ in range(2))
    losses = []
    for model, own in ((adapters.Model(net), net), (twin, twin)):
        if trained:
            fit(model)
        change(own)
        losses.append([model.evaluate(X, AMOUNTS, verbose=0), model.train_on_batch(X, AMOUNTS)])
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert_close(net.get_weights(), twin.get_weights())


def test_wrapping_again_goes_on_from_the_weights_and_the_optimizer():
    net, twin = dense("adam"), dense("adam")
    first = adapters.Model(net)
    for model in (first, None, first):
        fit(model or adapters.Model(net))
    fit(twin, epochs=3)
    assert_close(net.get_weights(), twin.get_weights())


def test_what_keras_does_with_its_arrays_harms_none_of_ours():
    net = dense("adam")
    model = adapters.Model(net, ema=0.5)
    fit(model)
    held = model.params, model.ema_params, model.opt_state
    before = jax.tree.map(np.array, held)
    assert_close(net.predict(X, verbose=0), model.predict(X))  # It has the average.
    assert same_bits((model.params, model.ema_params, model.opt_state), before)
    assert same_bits(held, before)


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("method", ["load", "load_weights"])
def test_loading_fills_its_layers(method, built, tmp_path):
    def make():
        net = keras.Sequential([keras.Input((6,))] * built + [layers.Dense(1)])
        net.compile("adam", "mse")
        return net

    trained, net = adapters.Model(make()), make()
    fit(trained)
    trained.save(tmp_path / "m.safetensors")
    getattr(adapters.Model(net), method)(tmp_path / "m.safetensors")
    assert_close(net(X), trained.predict(X))
    assert net.optimizer.iterations == (3 if method == "load" else 0)


def test_it_has_the_weights_of_a_fit_that_failed_and_of_one_that_resumed(tmp_path):
    net, again, twin = (dense("adam") for _ in range(3))
    with pytest.raises(Crash):
        fit(adapters.Model(net), epochs=2, callbacks=[CrashAt(1, 0)], checkpoint_dir=tmp_path)
    fit(twin)
    assert_close(net.get_weights(), twin.get_weights())
    fit(adapters.Model(again), epochs=2, checkpoint_dir=tmp_path)
    fit(twin)
    assert_close(again.get_weights(), twin.get_weights())


def test_a_batch_hook_may_assign_weights_through_the_model():
    class Halve(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            halve(self.model)

    net, twin = dense(), dense()
    for model in (adapters.Model(net), twin):
        fit(model, callbacks=[Halve()])
    assert_close(net.get_weights(), twin.get_weights())


def test_stale_layers_that_keras_reads_in_a_batch_hook_undo_no_training():
    net, twin = dense(), dense()
    model = adapters.Model(net)
    look = LambdaCallback(on_train_batch_end=lambda *_: net.predict(X[:1], verbose=0))
    fit(model, callbacks=[look])
    fit(twin)
    assert_close(net.get_weights(), twin.get_weights())


def test_predicting_from_another_thread_undoes_no_training():
    net, twin = dense(), dense()
    model, done = adapters.Model(net), threading.Event()
    model.predict(X[:1])

    def serve():
        while not done.wait(0.001):
            model.predict(X[:1])

    (thread := threading.Thread(target=serve)).start()
    try:
        for _ in range(10):
            fit(model, callbacks=[LambdaCallback(on_epoch_end=lambda *_: None)])
    finally:
        done.set()
        thread.join()
    fit(twin, epochs=10)
    assert_close(net.get_weights(), twin.get_weights())


def test_any_optimizer_trains_it_until_it_is_compiled_again():
    net, twin = dense("adam"), dense(optimizers.SGD(0.1))
    model = adapters.Model(net, optimizer=optax.sgd(0.1))
    fit(model)
    fit(twin)
    for one in (net, twin):
        one.compile("adam", "mae")
    fit(model)
    fit(twin)
    assert_close(net.get_weights(), twin.get_weights())


def test_copies_and_ensembles_leave_it_as_it_is():
    net = dense()
    model = adapters.Model(net)
    halve(net)
    before = net.get_weights()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same_bits(other.to_module().get_weights(), before)
        fit(other)
    many = adapters.Ensemble(lambda seed: adapters.Model(net, seed=seed), seed=[0, 1])
    fit(many)
    fit(many[0])
    assert same_bits(net.get_weights(), before)


def test_a_compile_that_fails_changes_nothing():
    net = dense(loss_weights=2.0)
    model, optimizer = adapters.Model(net), net.optimizer
    before = model.evaluate(X, AMOUNTS, verbose=0)
    with pytest.raises(ValueError, match="loss_weights=None"):
        model.compile("adam", "mae")
    with pytest.raises(ValueError, match="no_such"):
        model.compile("adam", metrics=["no_such"])
    assert net.optimizer is optimizer
    assert model.evaluate(X, AMOUNTS, verbose=0) == before


def test_a_new_loss_without_an_optimizer_trains_only_once_the_script_says_with_which():
    model, twin = adapters.Model(dense("adam")), dense("adam")
    for one in (model, twin):
        fit(one)
    model.compile(loss="mae")
    twin.compile(twin.optimizer, "mae")
    assert model.evaluate(X, AMOUNTS, verbose=0) == pytest.approx(twin.evaluate(X, AMOUNTS))
    with pytest.raises(ValueError, match=r"RMSprop.*optimizer=model\.optimizer"):
        fit(model)
    model.compile(optimizer=model.optimizer)
    for one in (model, twin):
        fit(one)
    assert_close(model.get_weights(), twin.get_weights())


def test_the_seed_of_keras_decides_the_shuffle_and_the_dropout():
    def trained(*seeds, **options):
        keras.utils.set_random_seed(seeds[0])
        ones = layers.Dense(1, kernel_initializer="ones")
        net = keras.Sequential([keras.Input((6,)), layers.Dropout(0.5), ones])
        net.compile("sgd", "mse")
        model = adapters.Model(net, **options)
        for seed in seeds:
            keras.utils.set_random_seed(seed)
            fit(model, shuffle=True)
        return ones.get_weights()

    first = trained(1, 1)
    assert same_bits(trained(1, 1), first)
    assert same_bits(trained(2, 3, seed=1), first)
    assert not same_bits(trained(2, 1), first)
    assert not same_bits(trained(1, 2), first)


def test_run_eagerly_in_compile_runs_python_at_each_step():
    class Peek(layers.Layer):
        def call(self, x):
            if not isinstance(x, jax.core.Tracer):
                seen.append(len(x))
            return x

    seen = []
    net = keras.Sequential([keras.Input((6,)), Peek(), layers.Dense(1)])
    net.compile("sgd", "mse", run_eagerly=True)
    fit(adapters.Model(net))
    assert seen.count(32) >= 3


def test_scores_read_as_numbers_and_by_name():
    net, data = dense(metrics=["mae"]), (X, AMOUNTS)
    expected = net.evaluate(*data, verbose=0, return_dict=True)
    scores = adapters.Model(net).evaluate(*data, verbose=0)
    loss, error = scores
    assert [loss, error] == pytest.approx(list(expected.values()))
    assert (scores[-1], scores[:1], scores["mae"]) == (error, [loss], error)
    for same in (dict(scores), {**scores}, json.loads(json.dumps(scores)), copy.deepcopy(scores)):
        assert same == pytest.approx(expected)
    assert type(adapters.Model(net).test_on_batch(*data, return_dict=True)) is dict

    alone = adapters.Model(dense()).evaluate(*data, verbose=0)
    assert [alone + 0, alone["loss"], alone[0]] == pytest.approx([loss] * 3)
    assert np.array([alone, alone]).shape == (2,)
    assert dict(pickle.loads(pickle.dumps(alone))) == {"loss": alone}


def test_it_can_be_called_under_a_transform_but_not_hidden_in_a_keras_layer():
    class Outer(keras.Model):
        def call(self, x):
            return model(x)

    net = dense()
    fit(model := adapters.Model(net))
    halve(net)
    gradients = [jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(X) for f in (model, net)]
    assert_close(*gradients)
    assert_close(model.predict(X), net(X))
    (outer := Outer()).compile("sgd", "mse")
    with pytest.raises((TypeError, RuntimeError), match="Give the layer the Keras model"):
        fit(adapters.Model(outer))
