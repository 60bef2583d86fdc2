import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, compiled_programs

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)


def stack(depth):
    def init(key, shape):
        return shape, [jax.random.normal(k, (3, 3)) / 2 for k in jax.random.split(key, depth)]

    def apply(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return x

    return init, apply


@pytest.mark.parametrize(
    ("depth", "whole"), [(2, True), pytest.param(30, False, marks=pytest.mark.costly)]
)
def test_only_a_deep_stack_is_built_piecemeal_and_either_trains_like_an_eager_model(depth, whole):
    model, eager = (
        adapters.Model(stack(depth), "mse", optimizer=optax.adam(0.01), run_eagerly=eagerly)
        for eagerly in (False, True)
    )
    with compiled_programs() as names:
        model.init(X)
    assert ("jit(evaluate)" in names) == whole and "jit(tanh)" not in names
    with compiled_programs() as names:
        model.fit(X, X, epochs=3, verbose=0)
    assert names.count("jit(train)") == 1
    eager.fit(X, X, epochs=3, verbose=0)
    assert_close(model.params, eager.params, atol=1e-4)


def test_building_leaves_out_the_forward_pass_but_not_its_effects():
    def init(rng, x):
        jax.debug.callback(heard.append, jnp.cos(0.0))
        jnp.cumsum(jnp.ones((2**20, 2**20)) * x[0, 0])  # No machine has room for this.
        return jnp.ones(x.shape[1])

    heard, model = [], adapters.Model((init, lambda params, x: x @ params))
    model.init(X)
    assert heard == [1]
    assert model.params.shape == X.shape[1:]
