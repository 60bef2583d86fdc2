import jax
import jax.numpy as jnp
import optax

import adapters
from adapters import nn
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["linear", "batch_norm"]


class Classifier(nn.Module):
    def __init__(self, dropout):
        self.dropout = nn.Dropout(dropout)

    def call(self, x):
        x = nn.BatchNorm()(nn.Linear(8, use_bias=False)(x))
        return nn.Linear(3)(self.dropout(jax.nn.relu(x)))


class Reporter(nn.Module):
    def call(self, x):
        y = nn.Linear(3)(x)
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return y


class TwoWay(nn.Module):
    def call(self, a, b, *, deterministic):
        calls = self.add_parameter("calls", lambda: 0, trainable=False)
        if not deterministic:
            self.update_parameter("calls", calls + 1)
        h = nn.Dropout(0.5)(nn.Linear(3)(a))
        return {"sum": h + nn.Linear(3)(b), "parts": (h, b)}


def classifier(dropout=0.0):
    return Classifier(dropout)


def dropper():
    return nn.Dropout(0.5)


def tagger(classes):
    return nn.Sequential([nn.Embedding(50, 8), running_mean, nn.Linear(classes)])


def reporter():
    return Reporter()


def custom(call, inner=None, name="net", **members):
    methods, attributes = methods_and_attributes(members)
    module = type("Custom", (nn.Module,), {"call": call, **methods})(name=name)
    module.dense, module.inner = nn.Linear(4, name="dense"), inner and custom(**inner, name="inner")
    vars(module).update(attributes)
    return module


def hand_written(params, states, batches, optimizer):
    """These modules have no life outside this library, so the arithmetic is written out."""

    def forward(params, x, stats=None):
        h = x @ params["linear"]["kernel"]
        stats = stats or {"mean": h.mean(0), "var": h.var(0)}
        h = (h - stats["mean"]) / jnp.sqrt(stats["var"] + 1e-5)
        h = jax.nn.relu(h * params["batch_norm"]["scale"] + params["batch_norm"]["bias"])
        return h @ params["linear_1"]["kernel"] + params["linear_1"]["bias"], stats

    @jax.jit
    def step(params, running, opt_state, x, y):
        def loss(params):
            logits, stats = forward(params, x)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats

        grads, stats = jax.grad(loss, has_aux=True)(params)
        running = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, running, stats)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), running, opt_state

    running, opt_state = states["batch_norm"], optimizer.init(params)
    for x, y in batches:
        params, running, opt_state = step(params, running, opt_state, x, y)
    return lambda x: forward(params, x, running)[0]


def call_native(module, x):
    return module(x)


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (TwoWay(), (X, X[:, :2])),
    "sequential": lambda: (
        nn.Sequential(nn.Conv(2, 2), nn.LayerNorm(), nn.MaxPool(2), nn.Flatten()),
        (X[..., None],),
    ),
}
