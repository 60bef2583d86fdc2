import keras
import optax
import pytest
import safetensors.numpy

import adapters
from adapters_tests.tools import points, same_bits

X, Y = points(16)


def network(trainable):
    start = keras.initializers.GlorotUniform(0)
    body = keras.layers.Dense(8, kernel_initializer=start, trainable=trainable, name="body")
    return keras.Sequential([keras.Input((4,)), body, keras.layers.Dense(3, name="head")])


def test_a_layer_that_keras_has_frozen_is_left_out_and_may_load_thawed(tmp_path):
    model = adapters.Model(network(False), "crossentropy", optimizer=optax.sgd(0.1))
    body = model.states["body"]["kernel"]
    model.train_on_batch(X, Y)
    assert model.states["body"]["kernel"] is body
    model.save(tmp_path / "whole")
    model.save(tmp_path / "small", trainable_only=True)
    assert not any("body" in name for name in safetensors.numpy.load_file(tmp_path / "small"))
    for name in ("whole", "small"):
        thawed = adapters.Model(network(True))
        thawed.load_weights(tmp_path / name)
        assert same_bits(thawed.params, model.states | model.params)


def test_lora_says_why_a_frozen_layer_has_no_matrix():
    with pytest.raises(ValueError, match=r"frozen 'body/bias'.*Leave its layers trainable"):
        adapters.lora(network(False), "body")
