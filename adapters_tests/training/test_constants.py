"""A weight moves if `jax.grad` gives it a gradient, however that comes about."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, points

X, _ = points(8)
PARAMS = {"a": np.full(4, 0.5, "f4"), "b": np.ones(4, "f4")}


def written_in_a_loop(h):
    ref = jax.new_ref(jnp.zeros_like(h))

    def step(before, _):
        before, ref[...] = ref[...], h
        return before, None

    return jax.lax.scan(step, jnp.zeros_like(h), length=2)[0]


def written_in_a_call(h):
    ref = jax.new_ref(jnp.zeros_like(h))
    jax.jit(lambda ref, h: jax.ref.addupdate(ref, ..., h))(ref, h)
    return ref[...]


def with_gradient(rule):
    f = jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h, h), lambda h, cotangent: (rule(h),))
    return f


def trained(through, loss):
    optimizer = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0))

    def net(params, x):
        return through(jnp.tanh(x * params["a"])) * params["b"]

    model = adapters.Model(net, loss, optimizer=optimizer, params=PARAMS)
    model.train_on_batch(X, X)
    return model.params, jax.grad(lambda params: ((net(params, X) - X) ** 2).mean())(PARAMS)


@pytest.mark.parametrize(
    "through",
    [
        lambda h: jax.new_ref(h)[:, :1],
        written_in_a_loop,
        written_in_a_call,
        with_gradient(jnp.square),
        with_gradient(jnp.ones_like),
        with_gradient(lambda h: jnp.exp(jnp.zeros_like(h))),
    ],
    ids=["part of a ref", "loop", "call", "from the input", "ones", "from zeros"],
)
def test_the_step_follows_jax_grad(through):
    got, grads = trained(through, "mse")
    assert_close(got, jax.tree.map(lambda p, g: 0.5 * p - g, PARAMS, grads))


@pytest.mark.parametrize("loss", ["mse", ["mse", adapters.losses.L2(weight=0.1)]])
def test_a_rule_that_gives_zeros_makes_a_constant(loss):
    assert_close(trained(with_gradient(jnp.zeros_like), loss)[0]["a"], PARAMS["a"], 0)


def test_a_constant_whose_zero_gradient_comes_from_an_opaque_rule_is_not_decayed():
    @jax.custom_vjp
    def damped(x, damping):
        return x * damping

    def backward(damping, cotangent):
        return cotangent * damping, jnp.expm1(0 * damping)

    damped.defvjp(lambda x, damping: (x * damping, damping), backward)
    params = {"w": np.ones(4, np.float32), "damping": np.float32(0.5)}
    optimizer, x = optax.adamw(0.1, weight_decay=0.5), np.eye(4, dtype=np.float32)

    def net(params, x):
        return damped(x @ params["w"], params["damping"])

    model = adapters.Model(net, "mse", None, optimizer, params=params)
    model.train_on_batch(x, x[0])
    assert model.params["damping"] == 0.5
    assert (model.params["w"] != 1).all()
