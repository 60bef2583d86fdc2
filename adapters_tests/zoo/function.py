import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import optax
from jax.example_libraries import stax

import adapters
from adapters import OutputStates, chain
from adapters.metrics import Mean
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["hidden", "norm"]
SERIALS = itertools.count()


def start(key):
    first, second = jax.random.split(key)
    params = {
        "hidden": {"kernel": jax.random.normal(first, (4, 8)) / 2},
        "norm": {"scale": jnp.ones(8), "bias": jnp.zeros(8)},
        "out": {"kernel": jax.random.normal(second, (8, 3)) / 3, "bias": jnp.zeros(3)},
    }
    return params, {"norm": {"mean": jnp.zeros(8), "var": jnp.ones(8)}}


def drop(x, rate, key):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def forward(params, states, x, training, key=None, dropout=0.0):
    h = x @ params["hidden"]["kernel"]
    wide, stats = h.astype(jnp.float32), states["norm"]
    if training:
        stats = {"mean": wide.mean(axis=0), "var": wide.var(axis=0)}
        states = {"norm": optax.incremental_update(stats, states["norm"], 0.01)}
    h = ((wide - stats["mean"]) * jax.lax.rsqrt(stats["var"] + 1e-5)).astype(h.dtype)
    h = jax.nn.relu(h * params["norm"]["scale"] + params["norm"]["bias"])
    if training and dropout:
        h = drop(h, dropout, key)
    return h @ params["out"]["kernel"] + params["out"]["bias"], states


def classifier(dropout=0.0):
    def classify(x, params, states, training, rng):
        if params is None or states is None:
            made = start(rng)
            params, states = params or made[0], states or made[1]
        logits, states = forward(params, states, x, training, rng, dropout)
        return OutputStates(logits, params, states)

    return classify


def dropper():
    return lambda x, training, rng: drop(x, 0.5, rng) if training else x


def tagger(classes):
    def init(rng, tokens):
        first, second = jax.random.split(rng)
        table, kernel = jax.random.normal(first, (50, 8)), jax.random.normal(second, (8, classes))
        return {"table": table, "kernel": kernel / 3, "bias": jnp.zeros(classes)}

    def apply(params, tokens):
        return running_mean(params["table"][tokens]) @ params["kernel"] + params["bias"]

    return init, apply


def reporter():
    def report(x, params, rng):
        if params is None:
            params = {"kernel": jax.random.normal(rng, (4, 3)) / 2, "bias": jnp.zeros(3)}
        y = x @ params["kernel"] + params["bias"]
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return OutputStates(y, params, None)

    return report


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Dense:
    kernel: jax.Array
    bias: jax.Array

    def __call__(self, x):
        return x @ self.kernel + self.bias


def custom(call, inner=None, **members):
    """A callable pytree."""
    methods, attributes = methods_and_attributes(members)
    # JAX 0.10's caches now and then mix up dataclasses whose static fields are equal.
    attributes["serial"] = next(SERIALS)
    names = ["dense", "inner", *attributes]
    cls = dataclasses.make_dataclass("Custom", names, namespace={"__call__": call, **methods})
    jax.tree_util.register_dataclass(cls, names[:2], names[2:])
    dense = Dense(jnp.eye(4) + 0.1 * jnp.tri(4), jnp.zeros(4))
    return cls(dense, inner and custom(**inner), **attributes)


def hand_written(params, states, batches, optimizer):
    opt_state = optimizer.init(params)

    @jax.jit
    def step(params, states, opt_state, x, y):
        def loss(params):
            logits, new = forward(params, states, x, True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, states = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), states, opt_state

    for x, y in batches:
        params, states, opt_state = step(params, states, opt_state, x, y)
    return lambda x: forward(params, states, x, False)[0]


def call_native(module, x):
    return module(x)


def linear(params, x):
    return x @ params["w"]


def errors(y_true, y_pred):
    return {"absolute": jnp.abs(y_true - y_pred), "squared": (y_true - y_pred) ** 2}


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (
        lambda a, b: {"sum": a[:, :2] + b, "parts": (a, b)},
        (X, X[:, :2]),
    ),
    "given params": lambda: (
        adapters.adapt(adapters.adapt(linear).to_module({"w": X[:4]}, None)),
        (X,),
    ),
    "init and apply": lambda: (
        (lambda key, x: {"w": jax.random.normal(key, (4, 8))}, linear),
        (X,),
    ),
    "stax": lambda: (stax.serial(stax.Dense(3), stax.Relu, stax.Dropout(0.5)), (X,)),
    "chain": lambda: (chain(body=classifier(), head=functools.partial(jnp.flip, axis=1)), (X,)),
    "running average": lambda: (Mean(errors), (X, X**2)),
}
