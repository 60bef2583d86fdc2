"""Changing the optimizer, the loss and the metrics of a model that has trained."""

import inspect

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import assert_close, identity, linear, points, same_bits

X, _ = points(32)
T = X[:, 0] * 2


@pytest.mark.costly
def test_adam_and_then_lbfgs_equal_a_hand_written_loop():
    model = linear(optimizer=optax.adam(0.1))
    model.fit([(X, T)], max_steps=3, verbose=0)
    moments = model.opt_state
    model.optimizer = optax.lbfgs()
    model.fit([(X, T)], max_steps=6, verbose=0)

    def loss(params):
        return ((X @ params["w"] - T) ** 2).mean()

    params = linear().params
    for optimizer in map(optax.with_extra_args_support, (optax.adam(0.1), optax.lbfgs())):

        @jax.jit
        def step(params, state, optimizer=optimizer):
            value, grad = jax.value_and_grad(loss)(params)
            change, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=loss
            )
            return optax.apply_updates(params, change), state

        state = optimizer.init(params)
        for _ in range(3):
            params, state = step(params, state)
    assert_close(model.params, params)
    assert moments[0].count == 3 == model.opt_state[0].count


def test_what_is_left_out_stays():
    optimizer = optax.sgd(0.1, momentum=0.9)
    model = adapters.Model(lambda params, x: x @ params, params=np.ones(4, "f4"))
    assert model.opt_state is None
    model.predict(X)
    model.compile(optimizer, "mse", ["mae"])
    model.fit(X, T, verbose=0)
    before = model.opt_state
    model.loss, errors = "mae", np.abs(model.predict(X) - T)
    model.compile(metrics=["rmse"])
    assert (model.optimizer, model.loss, model.metrics) == (optimizer, "mae", ["rmse"])
    assert same_bits(model.opt_state, before) and model.step == 1
    expected = {"loss": errors.mean(), "rmse": np.sqrt((errors**2).mean())}
    assert model.evaluate(X, T, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_a_callback_may_assign_midway_through_an_epoch():
    model, expected = linear(), linear()
    halt = LambdaCallback(on_log=lambda *_: setattr(model, "optimizer", optax.sgd(0.0)))
    model.fit(X, T, batch_size=8, log_every=2, callbacks=[halt], verbose=0)
    expected.fit(X, T, batch_size=8, max_steps=2, verbose=0)
    assert model.step == 4 and same_bits(model.params, expected.params)


def test_an_old_optimizers_own_weights_no_longer_predict():
    model = linear(optimizer=optax.contrib.schedule_free_sgd(0.1))
    model.fit(X, T, batch_size=8, verbose=0)
    model.optimizer = optax.sgd(0.1)
    model.fit(X, T, verbose=0)
    assert_close(model.predict(X), X @ model.params["w"])


@pytest.mark.parametrize("weights", [[2, 0.5], {"a": 2, "b": 0.5}, {"b_loss": 0.5, "a": 2}])
def test_loss_weights_scale_the_terms(weights):
    model = identity({"a": "mse", "b": "mae"})
    model.compile(loss_weights=weights)
    x, y = ({"a": np.full(2, n), "b": np.full(2, n)} for n in (0.0, 3.0))
    assert model.evaluate((x,), y, verbose=0)["loss"] == 2 * 9 + 0.5 * 3
    model.compile(loss_weights={"c": 1})
    with pytest.raises(ValueError, match=r"'c', which names no term.*'a_loss'"):
        model.evaluate((x,), y)


def test_a_bad_value_changes_nothing():
    model = linear()
    with pytest.raises(ValueError, match="no metric called 'acuracy'"):
        model.compile(optax.sgd(0.0), metrics=["acuracy"])
    model.fit(X, T, verbose=0)
    assert not same_bits(model.params, linear().params)


@pytest.mark.parametrize("name", list(inspect.signature(adapters.Model).parameters))
def test_every_constructor_argument_is_assignable_or_says_that_it_is_not(name):
    if not isinstance(getattr(adapters.Model, name, None), property):
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(linear(), name, object())
    else:
        assert getattr(adapters.Model, name).fset


def test_a_subclass_may_keep_its_arguments():
    class Mine(adapters.Model):
        def __init__(self, module, loss):
            self.loss = loss
            super().__init__(module, loss, seed=3)
            self.module, self.seed = module, 3

    model = Mine(lambda x: x, "mae")
    assert model.seed == 3 and model.evaluate(T, T + 1, verbose=0)["loss"] == pytest.approx(1)
