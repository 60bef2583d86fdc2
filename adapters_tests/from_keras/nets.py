"""A small compiled model, and how to compare it with ours."""

import keras
import numpy as np
from keras import layers


def dense(optimizer="sgd", loss="mse", outputs=1, activation=None, **compiled):
    keras.utils.set_random_seed(0)
    body, head = (
        layers.Dense(4, "tanh", name="body"),
        layers.Dense(outputs, activation, name="head"),
    )
    net = keras.Sequential([keras.Input((6,)), body, head])
    net.compile(optimizer, loss, **compiled)
    return net


def assert_same_weights(model, net):
    for ours, theirs in zip(model.to_module().weights, net.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, err_msg=theirs.path)
