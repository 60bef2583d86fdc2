import jax.numpy as jnp
import optax
from flax import nnx

import adapters
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["hidden", "norm"]


class Classifier(nnx.Module):
    def __init__(self, dropout, rngs):
        self.hidden = nnx.Linear(4, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.out = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


class Reporter(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x):
        y = self.linear(x)
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return y


class TwoWay(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.data([nnx.Linear(4, 3, rngs=rngs), nnx.Linear(2, 3, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rng_collection="noise")
        self.calls = nnx.Variable(0)

    def __call__(self, a, b, *, train, rngs):
        self.calls[...] += 1
        h = self.dropout(self.layers[0](a), deterministic=not train, rngs=rngs)
        return {"sum": h + self.layers[1](b), "parts": (h, b)}


def classifier(dropout=0.0):
    return Classifier(dropout, nnx.Rngs(0))


def dropper():
    return nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def tagger(classes):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Embed(50, 8, rngs=rngs), running_mean, nnx.Linear(8, classes, rngs=rngs)
    )


def reporter():
    return Reporter(nnx.Rngs(0))


def custom(call, inner=None, **members):
    methods, attributes = methods_and_attributes(members)
    module = type("Custom", (nnx.Module,), {"__call__": call, **methods})()
    module.dense = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    for name, value in (attributes | ({"inner": custom(**inner)} if inner else {})).items():
        setattr(module, name, value)
    return module


def hand_written(params, states, batches, optimizer):
    net = classifier()
    nnx.update(net, params, states)
    net.train()
    trainer = nnx.Optimizer(net, optimizer, wrt=nnx.Param)

    @nnx.jit
    def step(net, trainer, x, y):
        def loss(net):
            return optax.softmax_cross_entropy_with_integer_labels(net(x), y).mean()

        trainer.update(net, nnx.grad(loss)(net))

    for x, y in batches:
        step(net, trainer, x, y)
    net.eval()
    return net


def call_native(module, x):
    assert isinstance(module, Classifier)
    return module(x)


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (TwoWay(nnx.Rngs(0)), (X, X[:, :2])),
}
