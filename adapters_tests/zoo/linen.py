import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import adapters
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["Dense_0", "BatchNorm_0"]


class Classifier(nn.Module):
    dropout: float

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8, use_bias=False)(x))
        return nn.Dense(3)(nn.Dropout(self.dropout, deterministic=not train)(nn.relu(x)))


class Reporter(nn.Module):
    @nn.compact
    def __call__(self, x):
        y = nn.Dense(3)(x)
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return y


class TwoWay(nn.Module):
    @nn.compact
    def __call__(self, a, b, *, deterministic):
        h = nn.Dropout(0.5, rng_collection="noise")(nn.Dense(3)(a), deterministic=deterministic)
        self.sow("trace", "h", h)
        return {"sum": h + nn.Dense(3)(b), "parts": (h, b)}


def classifier(dropout=0.0):
    return Classifier(dropout)


def dropper():
    return nn.Dropout(0.5)


def tagger(classes):
    return nn.Sequential([nn.Embed(50, 8), running_mean, nn.Dense(classes)])


def reporter():
    return Reporter()


def custom(call, inner=None, **members):
    methods, attributes = methods_and_attributes(members)
    attributes["inner"] = inner and custom(**inner)

    def setup(self):
        self.dense = nn.Dense(4)

    body = {"__annotations__": dict.fromkeys(attributes, object), "setup": setup, "__call__": call}
    return type("Custom", (nn.Module,), body | methods)(**attributes)


def hand_written(params, states, batches, optimizer):
    net, opt_state = classifier(), optimizer.init(params)

    @jax.jit
    def step(params, states, opt_state, x, y):
        def loss(params):
            logits, new = net.apply({"params": params, **states}, x, True, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, states = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), states, opt_state

    for x, y in batches:
        params, states, opt_state = step(params, states, opt_state, x, y)
    return lambda x: net.apply({"params": params, **states}, x)


def call_native(module, x):
    assert isinstance(module, Classifier)
    return module(x)


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (TwoWay(), (X, X[:, :2])),
}
