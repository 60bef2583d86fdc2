"""A subclass's step is judged by the values that it returns, however it made them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, linear, points, same_bits, weights

X, _ = points(40)
T = X @ np.array([1, -2, 0.5, 3], "f4")
IN_ORDER = {"batch_size": 10, "shuffle": False, "verbose": 0}

PASSAGES = {
    "plain": lambda step: step,
    "jit": jax.jit,
    "tree.map": lambda step: lambda *given: jax.tree.map(jnp.copy, step(*given)),
    "cond": lambda step: lambda *given: jax.lax.cond(given[0].step >= 0, step, step, *given),
}


def gradient(w, x, t):
    return 2 * (x @ w - t) @ x / len(x)


def descend(change=lambda grad: grad, rows=10, noise=0.0):
    """The weights and their average at decay 0.5 after an epoch of SGD, in NumPy."""
    w = average = np.ones(4)
    for step, (x, t) in enumerate(zip(X.reshape(-1, rows, 4), T.reshape(-1, rows), strict=True)):
        t = t + noise * jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (rows,))
        w = w - 0.1 * change(gradient(w, x, t))
        average = 0.5 * average + 0.5 * w
    return w, average


def trained(model):
    return model.params["w"], model.ema_params["w"]


@pytest.mark.parametrize("through", PASSAGES.values(), ids=PASSAGES)
@pytest.mark.parametrize("counts", [False, True], ids=["uncounted", "counted"])
def test_a_step_of_its_own_is_counted_and_averaged_once(through, counts):
    class Noisy(adapters.Trainer):
        def train_step(self, state, batch):
            def step(state, batch):
                t = batch.y + jax.random.normal(state.key(), batch.y.shape)
                loss, grads = jax.value_and_grad(lambda p: ((batch.x @ p["w"] - t) ** 2).mean())(
                    state.params
                )
                state = self.apply_gradients(state, grads)
                return state.replace(step=state.step + counts), {"loss": loss}

            return through(step)(state, batch)

    model = linear(trainer=Noisy, ema=0.5)
    model.fit(X, T, **IN_ORDER)
    assert model.step == 4
    assert_close(trained(model), descend(noise=1.0))


@pytest.mark.parametrize("through", PASSAGES.values(), ids=PASSAGES)
@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_the_standard_step_is_not_counted_or_averaged_again(through, accumulate_steps):
    class Wrapped(adapters.Trainer):
        def train_step(self, state, batch):
            return through(super().train_step)(state, batch)

    model = linear(trainer=Wrapped, ema=0.5, accumulate_steps=accumulate_steps)
    model.fit(X, T, **IN_ORDER)
    assert model.step == 4 // accumulate_steps
    assert_close(trained(model), descend(rows=10 * accumulate_steps))


class Signs(adapters.Trainer):
    def apply_gradients(self, state, grads):
        return super().apply_gradients(state, jax.tree.map(jnp.sign, grads))


@pytest.mark.parametrize("accumulate_steps", [1, 2, 8])
def test_an_overridden_apply_gradients_makes_every_update(accumulate_steps):
    model = linear(trainer=Signs, ema=0.5, accumulate_steps=accumulate_steps)
    model.fit(X, T, **IN_ORDER)
    assert_close(trained(model), descend(np.sign, rows=min(10 * accumulate_steps, 40)))


def test_an_overridden_apply_gradients_is_called_in_a_loop_of_ones_own():
    dot = (lambda key: jnp.ones(4)), (lambda w, x: x @ w)
    trainer = Signs(dot, "mse", None, optax.sgd(0.1))
    state = trainer.init(jax.random.key(0), (X, T))
    state, _ = jax.lax.scan(trainer.train_step, state, (X.reshape(4, 10, 4), T.reshape(4, 10)))
    assert_close(state.params, descend(np.sign)[0])


def test_an_overridden_apply_gradients_sees_every_weight_and_moves_no_frozen_one():
    class ByHand(adapters.Trainer):
        def apply_gradients(self, state, grads):
            decayed = jax.tree.map(lambda p, g: 0.5 * p - 0.1 * g, state.params, grads)
            return state.replace(params=decayed)

    params = {"w": np.ones(4, "f4"), "b": np.ones((), "f4")}
    model = adapters.Model(
        lambda params, x: x @ params["w"] + params["b"],
        "mse",
        optimizer=optax.sgd(1.0),
        params=params,
        freeze="b",
        trainer=ByHand,
    )
    model.train_on_batch(X, T)
    assert_close(model.params, {"w": 0.5 - 0.1 * gradient(np.ones(4), X, T - 1), "b": 1.0})


def test_a_line_search_works_through_an_overridden_apply_gradients():
    class Same(adapters.Trainer):
        def apply_gradients(self, state, grads):
            return super().apply_gradients(state, grads)

    model = linear(optimizer=optax.lbfgs(), trainer=Same)
    model.fit(X, T, batch_size=40, epochs=12, verbose=0)
    assert_close(model.params["w"], np.array([1, -2, 0.5, 3]), 1e-3)


def logging_nan(key):
    class Logging(adapters.Trainer):
        def train_step(self, state, batch):
            state, logs = super().train_step(state, batch)
            return state, {**logs, key: batch.y.mean() * jnp.nan}

    return linear(trainer=Logging)


@pytest.mark.parametrize("key", ["gloss_accuracy", "lossless_ratio", "blossom"])
def test_a_log_that_only_spells_loss_does_not_stop_training(key):
    model, plain = logging_nan(key), linear()
    assert np.isnan(model.fit(X, T, **IN_ORDER).history[key][0])
    plain.fit(X, T, **IN_ORDER)
    assert same_bits(weights(model), weights(plain))


@pytest.mark.parametrize("key", ["d_loss", "loss/critic", "logloss", "losses"])
def test_a_log_that_names_a_loss_guards_the_step(key):
    model = logging_nan(key)
    with pytest.raises(adapters.NonFiniteError, match="step 0"):
        model.fit(X, T, **IN_ORDER)
    assert model.step == 0 and (model.params["w"] == 1).all()
