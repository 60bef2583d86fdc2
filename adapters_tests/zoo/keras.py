import jax
import jax.numpy as jnp
import keras
import optax
from keras import layers

import adapters
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["dense", "batch_normalization"]


class Reporter(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3)

    def call(self, x):
        y = self.dense(x)
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return y


class TwoWay(keras.Model):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.drop = layers.Dense(3), layers.Dense(3), layers.Dropout(0.5)

    def call(self, a, b):
        h = self.drop(self.left(a))
        return {"sum": h + self.right(b), "parts": (h, b)}


def classifier(dropout=0.0):
    return keras.Sequential(
        [
            layers.Dense(8, use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(dropout),
            layers.Dense(3),
        ]
    )


def dropper():
    return layers.Dropout(0.5)


def tagger(classes):
    keras.utils.set_random_seed(0)
    mean = layers.Lambda(running_mean, output_shape=lambda shape: shape)
    return keras.Sequential([layers.Embedding(50, 8), mean, layers.Dense(classes)])


def reporter():
    return Reporter()


def functional():
    a, b = keras.Input((4,), name="a"), keras.Input((2,), name="b")
    dense = layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(seed=0))
    return keras.Model([a, b], layers.BatchNormalization()(dense(layers.concatenate([a, b]))))


def custom(call, inner=None, name="net", **members):
    methods, attributes = methods_and_attributes(members)
    module = type("Custom", (keras.Model,), {"call": call, **methods})(name=name)
    module.dense, module.inner = layers.Dense(4), inner and custom(**inner, name="inner")
    for attribute, value in attributes.items():
        setattr(module, attribute, value)
    return module


def hand_written(params, states, batches, optimizer):
    net = classifier()
    net.build((None, 4))
    norm, head = params["batch_normalization"], params["dense_1"]
    params = [params["dense"]["kernel"], norm["gamma"], norm["beta"], head["kernel"], head["bias"]]
    states = [states["batch_normalization"][name] for name in ("moving_mean", "moving_variance")]
    opt_state = optimizer.init(params)

    @jax.jit
    def step(params, states, opt_state, x, y):
        def loss(params):
            logits, new = net.stateless_call(params, states, x, training=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, states = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), states, opt_state

    for x, y in batches:
        params, states, opt_state = step(params, states, opt_state, x, y)
    return lambda x: net.stateless_call(params, states, x, training=False)[0]


def call_native(module, x):
    assert isinstance(module, keras.Sequential)
    return module(x)


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (TwoWay(), (X, X[:, :2])),
    "built functional model": lambda: (functional(), (X, X[:, :2])),
}
