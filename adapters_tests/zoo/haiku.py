import haiku as hk
import jax
import jax.numpy as jnp
import optax

import adapters
from adapters import HaikuAdapter
from adapters_tests.zoo import methods_and_attributes, running_mean

BODY = ["linear", "batch_norm"]


def classifier(dropout=0.0):
    def forward(x, is_training):
        x = hk.BatchNorm(True, True, 0.99)(hk.Linear(8, with_bias=False)(x), is_training)
        x = jax.nn.relu(x)
        if is_training and dropout:
            x = hk.dropout(hk.next_rng_key(), dropout, x)
        return hk.Linear(3)(x)

    return hk.transform_with_state(forward)


def dropper():
    return hk.transform(lambda x, train: hk.dropout(hk.next_rng_key(), 0.5, x) if train else x)


def tagger(classes):
    return hk.transform(lambda tokens: hk.Linear(classes)(running_mean(hk.Embed(50, 8)(tokens))))


def reporter():
    def forward(x):
        y = hk.Linear(3)(x)
        adapters.add_loss("activity", jnp.mean(y**2, axis=-1))
        adapters.add_metric("size", jnp.mean(jnp.abs(y), axis=-1))
        return y

    return hk.without_apply_rng(hk.transform(forward))


def two_way(a, b, *, deterministic):
    h = hk.Linear(3)(a)
    h = h if deterministic else hk.dropout(hk.next_rng_key(), 0.5, h)
    return {"sum": h + hk.Linear(3)(b), "parts": (h, b)}


def layer(name, call, inner=None, **members):
    methods, attributes = methods_and_attributes(members)

    def make(self):
        hk.Module.__init__(self, name)
        vars(self).update(attributes, dense=hk.Linear(4, name="dense"))
        self.inner = inner and layer("inner", **inner)

    return type("Custom", (hk.Module,), {"__init__": make, "__call__": call, **methods})()


def custom(call, inner=None, **members):
    def parts():
        net = layer("net", call, inner, **members)
        methods = {name: getattr(net, name) for name in methods_and_attributes(members)[0]}
        return net.__call__, {"forward": net.__call__, **methods}

    return hk.multi_transform_with_state(parts)


def hand_written(params, states, batches, optimizer):
    net, opt_state = classifier(), optimizer.init(params)

    @jax.jit
    def step(params, states, opt_state, x, y):
        def loss(params):
            logits, new = net.apply(params, states, None, x, True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, states = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), states, opt_state

    for x, y in batches:
        params, states, opt_state = step(params, states, opt_state, x, y)
    return lambda x: net.apply(params, states, None, x, False)[0]


def call_native(module, x):
    return module(x)


X = jnp.linspace(-1, 2, 24).reshape(6, 4)
CASES = {
    "classifier": lambda: (classifier(0.5), (X,)),
    "several inputs and outputs": lambda: (HaikuAdapter(two_way), (X, X[:, :2])),
    "without rng": lambda: (reporter(), (X,)),
}
