"""Stateful RNNs, whose state Keras keeps apart from its weights."""

import keras
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import adapters
from adapters_tests.tools import ROOT, assert_close

X = np.random.default_rng(0).normal(size=(6, 2, 3)).astype("float32")
SAVED = ROOT / "adapters_tests" / "fixtures" / "v1-keras-stateful.safetensors"


def network(built=True):
    lstm = keras.layers.LSTM(2, stateful=True, kernel_initializer="ones")
    return keras.Sequential([keras.Input(batch_shape=(2, 2, 3))] * built + [lstm])


@pytest.mark.parametrize("built", [True, False])
def test_the_state_goes_from_batch_to_batch_as_in_keras(built):
    model = adapters.Model(network(built), "mse", optimizer=optax.sgd(0))
    got, native = model.predict(X, batch_size=2), model.to_module()
    assert_close(got, np.concatenate([native(X[i : i + 2]) for i in (0, 2, 4)]))
    assert not model.states["lstm"]["rnn_state"].any()
    model.fit(X, X[:, 0, :2], batch_size=2, shuffle=False, verbose=0)
    assert_close(model.states, [state.value for state in native.layers[0].states])


@pytest.mark.parametrize("load", ["load", "load_weights"])
def test_a_save_of_the_first_format_which_has_no_such_state_opens(load):
    model = adapters.Model(network(), "mse", optimizer=optax.adam(0.1))
    getattr(model, load)(SAVED)
    assert_close(
        model.params["lstm"]["lstm_cell"]["kernel"],
        load_file(SAVED)["params/lstm/lstm_cell/kernel"],
        atol=0,
    )
    assert not model.states["lstm"]["rnn_state"].any()


@pytest.mark.parametrize("built", [True, False])
def test_a_compiled_model_keeps_its_state_from_call_to_call_until_it_is_reset(built):
    (net := network(built)).compile("sgd", "mse")
    model = adapters.Model(net)
    model.init(X[:2])
    native = model.to_module()
    for call in (model.predict, model.predict_on_batch, lambda x: model.predict(x, steps=1)):
        assert_close(call(X[:2]), native(X[:2]))
    model.evaluate(X[:2], X[:2, 0, :2], verbose=0)
    native(X[:2])
    assert_close(model.predict(X[:2]), native(X[:2]))
    for one in (net, native):
        one.layers[0].reset_state()
    assert_close(model.predict(X[:2]), native(X[:2]))
