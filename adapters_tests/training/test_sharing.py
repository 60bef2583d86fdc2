"""Equal models share compiled programs, and no others do."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters._jaxpr import compile_cache
from adapters_tests.tools import classifier, compiled_programs, linear, points, same_bits, weights

X = np.float32([[1, 2, 3, 4]])


@pytest.mark.costly
def test_an_equal_model_compiles_nothing(family):
    x, y = points(16)

    def run():
        model = classifier(family, 0.5)
        model.fit(x, y, batch_size=8, validation_data=(x, y), verbose=0)
        return weights(model), model.predict(x)

    first = run()
    with compiled_programs(afresh=False) as names:
        second = run()
    assert names == []
    assert same_bits(first, second)


def test_whatever_changes_the_step_finds_another_program():
    settings = {"factor": 2.0, "offsets": np.zeros(4, np.float32), "f": jnp.negative}

    def module(x):
        scaled = jax.jit(
            lambda x: jax.lax.cond(x.sum() > 0, lambda: settings["factor"] * x, x.copy)
        )
        return settings["f"](scaled(x) + settings["offsets"])

    def predicted():
        return adapters.Model(module).predict(X)[0].tolist()

    assert predicted() == [-2, -4, -6, -8]
    settings["factor"] = 3.0
    assert predicted() == [-3, -6, -9, -12]
    settings["offsets"][-1] = 1
    assert predicted() == [-3, -6, -9, -13]
    settings["f"] = jnp.abs
    assert predicted() == [3, 6, 9, 13]


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (lambda zero: lambda x: 1 / (x * zero), (0.0, -0.0)),
        (lambda axis: lambda x: jnp.flip(x.reshape(2, 2), axis).reshape(1, 4), (0, 1)),
        (lambda place: lambda x: [x - x * x, x * x - x][place], (0, 1)),
        (lambda key: lambda x: jax.random.normal(key, x.shape), map(jax.random.key, (0, 1))),
        (lambda n: lambda x: jax.pure_callback(lambda x: x * n, x, x), (1, 2)),
    ],
    ids=["signed zero", "setting", "wiring", "key", "callback"],
)
def test_programs_that_are_nearly_equal(make, values):
    for module in map(make, values):
        np.testing.assert_allclose(adapters.Model(module).predict(X), module(jnp.array(X)), 1e-6)


@pytest.mark.parametrize("shape", [(), (4,), (1024, 1)])
@pytest.mark.parametrize("enclosed", [lambda f: f, jax.jit], ids=["outermost", "in a call"])
def test_an_array_that_an_earlier_model_read_may_change(shape, enclosed):
    def make(offsets):
        return adapters.Model(enclosed(lambda x: x + (x[:1] * offsets).max()))

    make(reused := np.ones(shape, np.float32)).predict(X)
    reused[...] = 7
    second, placed = make(np.ones(shape, np.float32)), jax.device_put(X, jax.devices()[0])
    assert [second.predict(x).tolist() for x in (X, X, placed)] == [[[5, 6, 7, 8]]] * 3


def test_a_member_does_not_read_the_equal_array_of_another():
    arrays = [np.ones(4, np.float32), np.ones(4, np.float32)]
    ensemble = adapters.Ensemble(lambda i: adapters.Model(lambda x: x * arrays[i]), i=[0, 1])
    ensemble.predict(X)
    arrays[0][:] = 7
    assert ensemble.predict([(X,), (X,)])[1].tolist() == [[1, 2, 3, 4]] * 2


def test_another_derivative_of_an_equal_function():
    def trained(slope):
        f = jax.custom_jvp(lambda w: w)
        f.defjvp(lambda w, tangent: (w[0], slope * tangent[0]))
        model = adapters.Model(
            lambda params, x: f(params) * x[:, 0], "mae", None, optax.sgd(1.0), params=np.float32(1)
        )
        model.train_on_batch(X, np.zeros(1, np.float32))
        return float(model.params)

    assert [trained(1.0), trained(3.0)] == [0, -2]


def test_a_setting_of_jax_still_counts_after_the_first_call():
    model = adapters.Model(lambda x: x + np.ones(4, np.float32))
    model.predict(X)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        model.predict(X)


def test_the_cache_is_bounded_and_keeps_no_model_and_no_large_constant():
    table = jnp.ones((4, 2**19))
    module = (lambda table: lambda params, x: x @ params["w"] + (x @ table).mean(1))(table)
    model = adapters.Model(module, "mse", None, optax.sgd(0.1), params={"w": jnp.ones(4)})
    settings = dict(jax.config.values)
    model.fit(X, X[:, 0], verbose=0)
    gone = [weakref.ref(one) for one in (model, model.params["w"], table)]
    del model, module, table
    gc.collect()
    assert [one() for one in gone] == [None] * 3
    assert jax.config.values == settings

    def program(number):
        return weakref.ref(compile_cache.CachedJit(lambda x: x + number)._find((X,)))  # noqa: SLF001

    programs = [program(float(number)) for number in range(65)]
    gc.collect()
    assert [one() is None for one in programs] == [True] + [False] * 64


@pytest.mark.parametrize("number", [float, np.float64])
def test_a_rate_that_the_state_holds_needs_no_program_of_its_own(number):
    def step(rate):
        model = linear(optimizer=optax.inject_hyperparams(optax.sgd)(number(rate)))
        model.train_on_batch(X, np.float32([9.5]))
        return model.params["w"].tolist()

    step(0.5)
    with compiled_programs(afresh=False) as names:
        assert step(0.25) == [0.75, 0.5, 0.25, 0]
    assert names == []
