"""The losses of Equinox's introductions, which map the module over the rows themselves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, batches, points

X, _ = points(32)
DATA = batches(X, X[:, :2] * 2)


class Normed(eqx.Module):
    norm: eqx.nn.BatchNorm
    out: eqx.nn.Linear

    def __init__(self):
        self.norm = eqx.nn.BatchNorm(4, "rows", mode="batch")
        self.out = eqx.nn.Linear(4, 2, key=jax.random.key(0))

    def __call__(self, x, state):
        x, state = self.norm(x, state)
        return self.out(x), state


def plain_loss(model, x, y):
    return jnp.mean(jnp.square(jax.vmap(model)(x) - y))


def stateful_loss(model, state, xs, ys):
    guesses, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(xs, state)
    return jnp.mean(jnp.square(guesses - ys)), state


@pytest.mark.parametrize("stateful", [False, True])
def test_it_trains_unchanged_and_equals_its_own_loop(stateful):
    net, state = eqx.nn.make_with_state(Normed)()
    net = net if stateful else eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0))
    optimizer = optax.adam(0.01)
    given = ((net, state), stateful_loss) if stateful else (net, plain_loss)
    model = adapters.Model(*given, optimizer=optimizer)
    model.fit(DATA, epochs=2, verbose=0)

    @eqx.filter_jit
    def step(net, state, moments, x, y):
        if stateful:
            grads, state = eqx.filter_grad(stateful_loss, has_aux=True)(net, state, x, y)
        else:
            grads = eqx.filter_grad(plain_loss)(net, x, y)
        updates, moments = optimizer.update(grads, moments)
        return eqx.apply_updates(net, updates), state, moments

    moments = optimizer.init(eqx.filter(net, eqx.is_inexact_array))
    for x, y in DATA * 2:
        net, state, moments = step(net, state, moments, x, y)
    expected = (net, state) if stateful else net
    assert_close(*(eqx.filter(one, eqx.is_array) for one in (model.to_module(), expected)))
