"""Short forms of the contract's two calls."""

import functools

import jax
import numpy as np

import adapters

KEY, OTHER_KEY = jax.random.key(0), jax.random.key(1)
X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")

# Each program runs once, so optimizing it would cost more than it saves.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def start(module, *inputs):
    adapter = adapters.adapt(module)
    _, params, states = jit(lambda key: adapter.init(key)(*inputs))(KEY)
    return adapter, params, states


def run(module, *inputs, training=True, key=KEY):
    adapter, params, states = start(module, *inputs)
    return jit(adapter.apply(params, states, training, key))(*inputs)


def with_weights(f, params=None, states=None):
    """An adapter that starts from these weights."""
    return adapters.adapt(adapters.adapt(f).to_module(params, states))


def layer_shapes(module, *inputs):
    adapter, params, states = start(module, *inputs)
    outputs = jax.eval_shape(adapter.layer_outputs(params, states), *inputs)
    return jax.tree.map(lambda output: output.shape, outputs)


def assert_close(got, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol, rtol=1e-5), got, expected)
