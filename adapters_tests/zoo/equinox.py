import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import adapters
from adapters import EquinoxAdapter
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["hidden", "norm"]


class Classifier(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self, dropout, key):
        first, second = jax.random.split(key)
        self.hidden = eqx.nn.Linear(4, 8, use_bias=False, key=first)
        self.norm = eqx.nn.BatchNorm(8, axis_name="batch", mode="batch")
        self.dropout = eqx.nn.Dropout(dropout)
        self.out = eqx.nn.Linear(8, 3, key=second)

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(self.hidden(x), state)
        return self.out(self.dropout(jax.nn.relu(x), key=key)), state


class Reporter(eqx.Module):
    linear: eqx.nn.Linear

    def __call__(self, x):
        y = self.linear(x)
        adapters.add_loss("activity", jnp.mean(y**2))
        adapters.add_metric("size", jnp.mean(jnp.abs(y)))
        return y


class TwoWay(eqx.Module):
    layers: list
    order: jax.Array

    def __init__(self, key):
        self.layers = [eqx.nn.Linear(4, 3, key=key), jax.nn.relu, eqx.nn.Linear(2, 3, key=key)]
        self.order = jnp.array([2, 0, 1])

    def __call__(self, a, b, *, inference, key):
        h = eqx.nn.Dropout(0.5)(self.layers[1](self.layers[0](a)), key=key, inference=inference)
        return {"sum": h[self.order] + self.layers[2](b), "parts": (h, b)}


class WholeBatch(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return (x - x.mean(axis=0)) @ self.weight


def classifier(dropout=0.0):
    return eqx.nn.make_with_state(Classifier)(dropout, jax.random.key(0))


def dropper():
    return eqx.nn.Dropout(0.5)


class Tagger(eqx.Module):
    table: eqx.nn.Embedding
    head: eqx.nn.Linear

    def __call__(self, tokens):
        return jax.vmap(self.head)(running_mean(jax.vmap(self.table)(tokens)))


def tagger(classes):
    first, second = jax.random.split(jax.random.key(0))
    return Tagger(eqx.nn.Embedding(50, 8, key=first), eqx.nn.Linear(8, classes, key=second))


def reporter():
    return Reporter(eqx.nn.Linear(4, 3, key=jax.random.key(0)))


def over_rows(net, state, x):
    return jax.vmap(net, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)


def custom(call, inner=None, **members):
    methods, attributes = methods_and_attributes(members)
    attributes |= {"dense": eqx.nn.Linear(4, 4, key=jax.random.key(0))}
    attributes |= {"inner": inner and custom(**inner)}
    body = {"__annotations__": dict.fromkeys(attributes, object), "__call__": call, **methods}
    return type("Custom", (eqx.Module,), body)(**attributes)


def hand_written(params, states, batches, optimizer):
    net, state = classifier()
    net, opt_state = eqx.combine(params, net), optimizer.init(params)
    state = state.set(net.norm.batch_state_index, states["norm/batch_state_index"])
    state = state.set(net.norm.batch_counter, jnp.array(int(states["norm/batch_counter"])))

    @eqx.filter_jit
    def step(net, state, opt_state, x, y):
        def loss(net):
            logits, new = over_rows(net, state, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, state = eqx.filter_grad(loss, has_aux=True)(net)
        updates, opt_state = optimizer.update(grads, opt_state, eqx.filter(net, eqx.is_array))
        return eqx.apply_updates(net, updates), state, opt_state

    for x, y in batches:
        net, state, opt_state = step(net, state, opt_state, x, y)
    return lambda x: over_rows(eqx.nn.inference_mode(net), state, x)[0]


def call_native(module, x):
    net, state = module
    assert isinstance(net, Classifier)
    return over_rows(net, state, x)[0]


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (TwoWay(jax.random.key(0)), (X, X[:, :2])),
    "whole batch": lambda: (EquinoxAdapter(WholeBatch(X[:4, :3]), batched=True), (X,)),
}
