import jax
import jax.numpy as jnp
import optax

import adapters
from adapters_tests.zoo import methods_and_attributes, running_mean

adapters.enable_treex()

import treex as tx  # noqa: E402

BODY = ["body", "norm"]


class Classifier(tx.Module):
    def __init__(self, dropout):
        self.body, self.norm = tx.Linear(8, use_bias=False), tx.BatchNorm()
        self.dropout, self.head = tx.Dropout(dropout), tx.Linear(3)

    def __call__(self, x):
        return self.head(self.dropout(jax.nn.relu(self.norm(self.body(x)))))


class Reporter(tx.Module):
    def __init__(self):
        self.linear = tx.Linear(3)

    def __call__(self, x):
        y = self.linear(x)
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return y


class TwoWay(tx.Module):
    @tx.compact
    def __call__(self, a, b):
        h = tx.Dropout(0.5)(tx.Linear(3)(a))
        return {"sum": h + tx.Linear(3)(b), "parts": (h, b)}


def classifier(dropout=0.0):
    return Classifier(dropout)


def dropper():
    return tx.Dropout(0.5)


def tagger(classes):
    return tx.Sequential(tx.Embed(50, 8), running_mean, tx.Linear(classes))


def reporter():
    return Reporter()


def custom(call, inner=None, **members):
    methods, attributes = methods_and_attributes(members)

    def make(self):
        self.dense, self.inner = tx.Linear(4), inner and custom(**inner)
        vars(self).update(attributes)

    return type("Custom", (tx.Module,), {"__init__": make, "__call__": call, **methods})()


def hand_written(params, states, batches, optimizer):
    net = classifier().init(0, jnp.zeros((1, 4)))
    for layer, fields in (*params.items(), *states.items()):
        vars(getattr(net, layer)).update(fields)
    opt_state = optimizer.init(net.parameters())

    @jax.jit
    def step(net, opt_state, x, y):
        def loss(params):
            merged = net.merge(params)
            return optax.softmax_cross_entropy_with_integer_labels(merged(x), y).mean(), merged

        params = net.parameters()
        grads, net = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return net.merge(optax.apply_updates(params, updates)), opt_state

    for x, y in batches:
        net, opt_state = step(net, opt_state, x, y)
    return net.eval()


def call_native(module, x):
    assert isinstance(module, Classifier)
    return module(x)


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (TwoWay(), (X, X[:, :2])),
    "initialized": lambda: (classifier(0.5).init(0, X), (X,)),
}
