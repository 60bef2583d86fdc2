"""Modules whose state has a batch axis, and modules that are written for a single example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import OutputStates, nn
from adapters_tests.calling.probes import X, Y, model_of
from adapters_tests.tools import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.* unbuilt state")


def of_function(step):
    def f(params, states, x):
        y, cache = step(x, jnp.zeros_like(x) if states is None else states)
        return OutputStates(y * params, params, cache)

    return f, {"params": 1.0}


def of_module(step):
    class Net(adapters.Module):
        def call(self, x):
            y, cache = step(x, self.add_parameter("cache", lambda: jnp.zeros_like(x), False))
            self.update_parameter("cache", cache)
            return y * self.add_parameter("w", lambda: 1.0)

    return Net(), {}


def of_linen(step):
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            cache = self.variable("cache", "last", jnp.zeros, x.shape)
            y, cache.value = step(x, cache.value)
            return y * self.param("w", lambda key: 1.0)

    return Net(), {}


def of_haiku(step):
    import haiku as hk

    def f(x):
        y, cache = step(x, hk.get_state("cache", x.shape, init=jnp.zeros))
        hk.set_state("cache", cache)
        return y * hk.get_parameter("w", (), init=jnp.ones)

    return hk.transform_with_state(f), {}


MAKERS = pytest.mark.parametrize(
    "make",
    [
        of_function,
        of_module,
        pytest.param(of_linen, marks=pytest.mark.backend("linen")),
        pytest.param(of_haiku, marks=pytest.mark.backend("haiku")),
    ],
)


@MAKERS
@pytest.mark.parametrize("step", [lambda x, old: (x + old, old), lambda x, old: (x, x)])
def test_a_cache_does_not_fix_the_batch_size(make, step):
    module, options = make(step)
    model = model_of(module, "mse", **options)
    assert model.fit(X, X, batch_size=4, verbose=0).history["loss"] == [0]
    for rows in (1, 6):
        np.testing.assert_array_equal(model.predict(X[:rows]), X[:rows], strict=True)


@MAKERS
def test_a_state_that_is_carried_from_batch_to_batch_does(make):
    module, options = make(lambda x, old: (x + old, x))
    with pytest.raises(ValueError, match=r"carries .* \(4, 4\) to \(2, 4\)"):
        model_of(module, **options).predict(X, batch_size=4)


@pytest.mark.parametrize(
    ("f", "rows"),
    [
        (lambda params, x: params @ x, 6),
        (lambda params, x: params @ x, 4),
        (lambda params, x: (params[0] * x).sum(), 6),
        (lambda params, x: params[0] * x[0] + params[1] * x[1], 4),
    ],
)
def test_a_function_of_a_single_example_is_pointed_to_vmap(f, rows):
    mapped = jax.vmap(f, (None, 0))
    x, y = X[:rows], mapped(jnp.eye(4), X[:rows])
    with pytest.raises(ValueError, match=r"single example.*jax\.vmap"):
        model_of(f, "mse", params=np.eye(4)).train_on_batch(x, y)


@pytest.mark.costly
@pytest.mark.jax_only
def test_a_module_of_a_single_example_is_pointed_to_vmap(family):
    module = family.custom(lambda self, x: self.dense(x.reshape(1, 4))[0])
    if not family.__name__.endswith("equinox"):
        with pytest.raises(ValueError, match=r"single example.*jax\.vmap"):
            model_of(module, "mse").train_on_batch(X, Y)


def test_a_square_batch_and_a_squeezed_row_are_not_taken_for_that():
    model_of(nn.Linear(4), "mse").train_on_batch(X[:4], Y[:4])
    model = model_of(lambda params, x: (x @ params).squeeze(), "mse", params=np.ones((4, 1)))
    model.init(X[:1], Y[:1, 0])


@pytest.mark.parametrize("f", [lambda weights, x: x @ weights, lambda x, theta: x @ theta])
def test_a_function_may_have_another_name_for_its_params(f):
    assert_close(adapters.Model(f, params=Y.T).predict(X), X @ Y.T)


def test_a_function_with_no_such_name_is_pointed_to_inject():
    def f(a, b):
        return b @ a

    with pytest.raises(TypeError, match=r"inject=\{'a': 'params'\}"):
        adapters.Model(f, params=Y.T)
    assert_close(adapters.Model(f, params=Y.T, inject={"a": "params"}).predict(X), X @ Y.T)
