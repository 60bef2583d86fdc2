"""The Trainer in a loop of one's own, and subclassed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import Crash, CrashAt, assert_close, linear, points, same_bits, weights

X, _ = points(40)
T = X @ np.array([1, -2, 0.5, 3], "f4")
DOT = (lambda key: jnp.ones(4)), (lambda w, x: x @ w)


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_the_steps_run_under_scan_and_match_fit(accumulate_steps):
    trainer = adapters.Trainer(DOT, "mse", "mae", optax.sgd(0.1), accumulate_steps=accumulate_steps)
    state = trainer.init(jax.random.key(0), (X[:8], T[:8]))
    state, logs = jax.lax.scan(trainer.train_step, state, (X.reshape(5, 8, 4), T.reshape(5, 8)))
    state = trainer.flush(state)
    model = linear(accumulate_steps=accumulate_steps)
    history = model.fit(X, T, batch_size=8, shuffle=False, verbose=0).history
    assert logs["loss"][0] == pytest.approx(((X.sum(1) - T)[:8] ** 2).mean())
    assert history["loss"] == pytest.approx([float(logs["loss"].mean())])
    assert_close(state.params, model.params)
    assert_close(trainer.predict_step(state, X), X @ state.params)
    assert_close(trainer.test_step(state, (X, T))["mae"], np.abs(X @ state.params - T).mean())


def test_a_step_with_a_nan_loss_returns_the_state_unchanged():
    trainer = adapters.Trainer(DOT, "mse", None, optax.adam(0.1), ema=0.5)
    state = trainer.init(jax.random.key(0), (X, T))
    new, logs = jax.jit(trainer.train_step)(state, (X, T * np.nan))
    assert np.isnan(logs["loss"]) and same_bits(new, state)


def test_a_subclass_adds_logs_and_the_others_stay_exact():
    class WithSize(adapters.Trainer):
        def train_step(self, state, batch):
            state, logs = super().train_step(state, batch)
            return state, {**logs, "size": batch.x.mean()}

    model = linear(metrics="rmse", optimizer=optax.sgd(0.0), trainer=WithSize)
    history = model.fit(X, T, batch_size=16, verbose=0).history
    assert history["rmse"] == pytest.approx([np.sqrt(((X.sum(1) - T) ** 2).mean())])
    assert history["size"] == pytest.approx([X.mean()], abs=1e-6) and model.step == 3


class InTurn(adapters.Trainer):
    """Fits `scale(dot(x))` with noisy labels, one stage after the other."""

    def train_step(self, state, batch):
        logs, target = {}, batch.y + 0.1 * jax.random.normal(state.key(), batch.y.shape)
        for name in ("dot", "scale"):

            def loss(part, params=state.params):
                apply = self.adapter.apply(params | part, None, True, jax.random.key(0))
                return ((apply(batch.x).preds - target) ** 2).mean()

            logs[f"{name}_loss"], grads = jax.value_and_grad(loss)({name: state.params[name]})
            state = self.apply_gradients(state, grads)
        return state, logs


def in_turn(trainer=InTurn, **options):
    module = adapters.chain(dot=DOT, scale=((lambda key: jnp.ones(())), (lambda s, x: s * x)))
    optimizers = {"dot": optax.sgd(0.1, momentum=0.5), "scale": optax.sgd(0.01)}
    return adapters.Model(module, optimizer=optimizers, trainer=trainer, **options)


def test_a_custom_step_with_two_optimizers_equals_arithmetic():
    model = in_turn(ema=0.5)
    history = model.fit(X, T, batch_size=10, shuffle=False, verbose=0).history
    w, s, momentum, average, losses = np.ones(4), 1.0, 0, 1.0, []
    for step, (x, t) in enumerate(zip(X.reshape(4, 10, 4), T.reshape(4, 10), strict=True)):
        t = t + 0.1 * jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (10,))
        losses.append(((s * x @ w - t) ** 2).mean())
        momentum = 0.5 * momentum + 2 * s * (s * x @ w - t) @ x / 10
        w = w - 0.1 * momentum
        s = s - 0.01 * 2 * ((s * x @ w - t) * (x @ w)).mean()
        average = 0.5 * average + 0.5 * s
    assert_close((model.params, model.ema_params["scale"]), ({"dot": w, "scale": s}, average))
    assert history["dot_loss"] == pytest.approx([np.mean(losses)], rel=1e-5) and model.step == 4


def test_a_custom_step_resumes_freezes_and_is_guarded(tmp_path):
    options = {"batch_size": 10, "epochs": 2, "verbose": 0}
    saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(Crash):
        in_turn().fit(X, T, callbacks=[CrashAt(1, 2)], **options, **saving)
    resumed, unbroken = in_turn(), in_turn()
    assert resumed.fit(X, T, **options, **saving).history == unbroken.fit(X, T, **options).history
    assert same_bits(weights(resumed), weights(unbroken))

    with pytest.raises(adapters.NonFiniteError, match="y holds nan"):
        resumed.fit(X, T * np.nan, **options)
    assert same_bits(weights(resumed), weights(unbroken))

    frozen = in_turn(freeze="scale")
    frozen.fit(X, T, **options)
    assert frozen.params["scale"] == 1 and frozen.params["dot"][3] > 2


def test_a_custom_step_that_cannot_work_is_told_why():
    class NoLogs(adapters.Trainer):
        def train_step(self, state, batch):
            return state

    class Growing(adapters.Trainer):
        def train_step(self, state, batch):
            return state.replace(states={"new": batch.y}), {}

    for model, message in [
        (in_turn(NoLogs), r"must return \(state, logs\)"),
        (in_turn(Growing), "'states/new'"),
        (in_turn(accumulate_steps=2), "accumulate_steps needs the standard step"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            model.fit(X, T, verbose=0)


def test_a_custom_step_that_logs_with_test_step_is_guarded():
    class Plain(adapters.Trainer):
        def train_step(self, state, batch):
            grads = jax.grad(lambda p: self.test_step(state.replace(params=p), batch)["loss"])
            return self.apply_gradients(state, grads(state.params)), self.test_step(state, batch)

    model = linear(trainer=Plain)
    with pytest.raises(adapters.NonFiniteError, match="step 0"):
        model.train_on_batch(X * np.nan, T)
    assert_close(model.params["w"], np.ones(4), 0)


def test_an_eager_subclass_counts_accumulated_updates_once():
    class Same(adapters.Trainer):
        def train_step(self, state, batch):
            return super().train_step(state, batch)

    model = linear(trainer=Same, accumulate_steps=2, run_eagerly=True)
    model.fit(X, T, batch_size=10, verbose=0)
    assert model.step == 2
