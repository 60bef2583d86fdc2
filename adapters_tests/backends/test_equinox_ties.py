"""Equinox has no identity of its own for a layer, and a bound method is a module too."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

import adapters
from adapters_tests.backends.calls import KEY, X, assert_close
from adapters_tests.calling.probes import model_of
from adapters_tests.tools import same_bits
from adapters_tests.zoo import equinox as zoo

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Scale(eqx.Module):
    weight: jax.Array

    def __call__(self, x, key=None):
        return x * self.weight


def trained(layers, **options):
    model = model_of(eqx.nn.Sequential(layers), lambda y_pred: (y_pred - 1) ** 2, **options)
    model.train_on_batch(X)
    return model.to_module().layers


@pytest.mark.parametrize("remade", [False, True])
def test_a_layer_held_twice_gets_the_gradient_of_both_uses(remade):
    layer = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=KEY), eqx.nn.LayerNorm(4)])
    grads = eqx.filter_grad(lambda f: ((jax.vmap(f)(jax.vmap(f)(X)) - 1) ** 2).mean())(layer)
    expected = jax.tree.map(lambda w, g: w - 0.1 * g, layer, grads)
    for copy in trained(jax.tree.map(lambda a: a, [layer, layer]) if remade else [layer, layer]):
        assert_close(copy, expected)


def test_layers_that_only_start_from_one_array_stay_apart():
    ones, shift = jnp.ones(4), eqx.nn.Lambda(lambda x: x + 1)
    first, _, second = trained([Scale(ones), shift, Scale(ones)])
    assert not same_bits(first, second)


def test_one_drawn_array_in_different_layers_is_refused():
    linear = eqx.nn.Linear(4, 4, key=KEY)
    with pytest.raises(ValueError, match=r"'layers/0/bias', 'layers/1/weight'.*eqx\.nn\.Shared"):
        trained([linear, Scale(linear.bias)])
    trained([linear, Scale(jnp.copy(linear.bias))])
    trained([linear, Scale(linear.bias)], freeze="layers/1")


def test_a_bound_method_keeps_its_paths_and_comes_back_bound():
    module = zoo.custom(lambda self, x: x, encode=lambda self, x: self.dense(x))
    model = model_of(module.encode, freeze="__self__/dense/bias")
    model.train_on_batch(X)
    assert_close(jax.vmap(model.to_module())(X), model.predict(X))
    assert_close(model.predict(X, method="__call__"), X)


def test_inputs_of_different_lengths_are_pointed_to_whole_batches():
    module = zoo.custom(lambda self, nodes, picks: jax.vmap(self.dense)(nodes)[picks])
    graph = X, jnp.array([2, 0])
    with pytest.raises(ValueError, match=r"lengths 6, 2.*batched=True"):
        adapters.Model(module).predict_on_batch(graph)
    whole = adapters.Model(adapters.EquinoxAdapter(module, batched=True))
    assert_close(whole.predict_on_batch(graph), module(*graph))
