"""Each training option against a hand-written version."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, batches, classifier, linear, points, same_bits
from adapters_tests.zoo import function

X, Y = points(40)
TRUE = np.array([1, -2, 0.5, 3], "f4")
T = X @ TRUE


def gradient(w, x, t):
    return 2 * (x @ w - t) @ x / len(x)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"freeze": "hiden/*"}, "matches nothing.*'hidden/kernel'"),
        ({"freeze": True}, "freeze takes a glob"),
        ({"ema": 1.5}, "from 0 up to"),
        ({"ema": -0.1}, "from 0 up to"),
        ({"ema": lambda step: 2.0}, "from 0 up to"),
        ({"precision": "half"}, "'bfloat16', 'float16'"),
        ({"accumulate_steps": 0}, "at least 1"),
        ({"on_nonfinite": "ignore"}, "'raise', 'skip'"),
        ({"remat": "yes"}, "checkpoint_policies"),
        ({"steps_per_execution": "fast"}, "'auto'"),
        ({"sharding": "model"}, "'data', 'fsdp'"),
        ({"optimizer": optax.adam}, "optax.adam\\(1e-3\\)"),
        ({"optimizer": {"out": optax.sgd(1)}}, "No optimizer pattern matches 'hidden/kernel'"),
        ({"optimizer": {"*": optax.sgd(1), "out": optax.sgd(1)}}, "first match wins"),
    ],
)
def test_a_bad_option_lists_the_choices(option, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classifier(function, **option).init(X)


def test_a_bad_freeze_between_fits_changes_nothing():
    model = linear()
    model.fit(X, T, verbose=0)
    with pytest.raises(ValueError, match="matches nothing"):
        model.freeze = "v"
    assert model.freeze is None and model.fit(X, T, verbose=0).epoch == [0]


def test_paths_get_their_own_optimizers_and_rates():
    sgd = optax.inject_hyperparams(optax.sgd)
    model = adapters.Model(
        lambda params, x: x @ params["w"] + params["b"] + params["c"] + params["count"],
        "mse",
        optimizer={"w": sgd(0.1), "*": sgd(0.5)},
        params={"w": np.ones(4, "f4"), "b": 0.0, "c": 0.0, "count": 0},
        freeze=lambda path: path == "c",
    )
    history = model.fit(X, T, batch_size=40, verbose=0).history
    expected = {"w": 1 - 0.1 * gradient(np.ones(4), X, T), "b": (T - X.sum(1)).mean()}
    assert_close(model.params, expected | {"c": 0, "count": 0})
    assert history["learning_rate/w"] == pytest.approx([0.1])
    model.learning_rate = {"*": 0.25}
    assert model.learning_rate == pytest.approx({"w": 0.1, "*": 0.25})


def test_a_rate_that_the_optimizer_cannot_hold_is_refused():
    model = classifier(function, optimizer=optax.inject_hyperparams(optax.sgd)(learning_rate=1))
    model.init(X)
    with pytest.raises(ValueError, match="given as an integer"):
        model.learning_rate = 0.5
    with pytest.raises(ValueError, match="learning_rate must be a finite number"):
        model.learning_rate = optax.constant_schedule(0.1)
    assert model.learning_rate == 1


def test_the_user_chooses_between_the_average_and_the_raw_weights(tmp_path):
    model = linear(ema=0.5)
    history = model.fit(X, T, epochs=2, validation_data=(X, T), verbose=0).history
    raw, average = (np.asarray(tree["w"]) for tree in (model.params, model.ema_params))
    assert history["val_loss"][-1] == pytest.approx(((X @ average - T) ** 2).mean(), rel=1e-5)
    for model.use_ema, w in ((True, average), (False, raw)):
        model.export(tmp_path / "f")
        served = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
        for out in (model.predict(X), model.to_module()(X), served.call(X)):
            assert_close(out, X @ w)
        assert model.evaluate(X, T, verbose=0)["loss"] == pytest.approx(
            ((X @ w - T) ** 2).mean(), rel=1e-5
        )
    model.params = {"w": TRUE}
    assert same_bits(model.ema_params, {"w": TRUE})


def test_leftover_batches_make_an_update_and_a_schedule_tick():
    model = linear(optimizer=optax.sgd(lambda count: 0.1 / (1 + count)), accumulate_steps=2)
    model.fit(X, T, batch_size=8, shuffle=False, verbose=0)
    w = np.ones(4)
    for tick, (x, t) in enumerate(batches(X, T, size=16)):
        w = w - 0.1 / (1 + tick) * gradient(w, x, t)
    assert model.step == 3
    assert_close(model.params["w"], w)


def test_accumulating_is_exact_for_terms_with_different_weights():
    mask = (np.random.default_rng(0).random((40, 4)) < np.linspace(0.1, 1, 40)[:, None]) * 1.0

    def module(params, x):
        adapters.add_loss("rows", (x @ params) ** 2)
        return x * params

    def by_hand(w):
        tokens = (mask * (X * w - X[::-1]) ** 2).sum() / mask.sum()
        return tokens + ((X @ w) ** 2).mean() + 0.3 * (w**2).sum()

    losses = ["mse", lambda params: 0.3 * (params**2).sum()]
    model = adapters.Model(module, losses, None, optax.sgd(1.0), params=TRUE, accumulate_steps=3)
    model.predict(X[:1])
    model.fit(X, X[::-1], sample_weight=mask, batch_size=16, verbose=0)
    assert_close(model.params, TRUE - jax.grad(by_hand)(TRUE))


def test_half_an_accumulation_survives_a_save(tmp_path):
    model, other = linear(accumulate_steps=2), linear(accumulate_steps=2)
    model.train_on_batch(X[:20], T[:20])
    model.save(tmp_path / "half")
    other.load(tmp_path / "half")
    assert other.step == 0
    other.train_on_batch(X[20:], T[20:], sample_weight=np.ones(20))
    assert_close(other.params["w"], 1 - 0.1 * gradient(np.ones(4), X, T))


def test_bfloat16_equals_casting_by_hand():
    def loss(w):
        out = X.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)
        return ((out.astype(jnp.float32) - T) ** 2).mean()

    model = linear(precision="bfloat16")
    model.train_on_batch(X, T)
    assert_close(model.params["w"], 1 - 0.1 * jax.jit(jax.grad(loss))(jnp.ones(4)), 1e-6)


def test_float16_scales_tiny_gradients_up_and_backs_off_from_overflow():
    tiny = linear(lambda y_pred: 1e-7 * y_pred, optimizer=optax.sgd(1e7), precision="float16")
    tiny.train_on_batch(X, T)
    assert_close(tiny.params["w"], 1 - X.mean(0), 2e-3)

    large = linear(precision="float16")
    history = large.fit(X, 10 * T, batch_size=40, epochs=60, verbose=0).history
    assert history["skipped_steps"][0] == 1 and not any(history["skipped_steps"][10:])
    assert_close(large.params["w"], 10 * TRUE, 0.1)


@pytest.mark.parametrize("remat", [True, jax.checkpoint_policies.dots_saveable])
def test_remat_leaves_the_gradients_equal(remat):
    plain, other = classifier(function, 0.3), classifier(function, 0.3, remat=remat)
    for model in (plain, other):
        model.train_on_batch(X, Y)
    assert_close((plain.params, plain.states), (other.params, other.states), 1e-6)


@pytest.mark.parametrize("accumulate_steps", [1, 2])
def test_skipped_steps_are_counted_and_leave_no_trace(accumulate_steps):
    x, options = X.copy(), {"batch_size": 10, "shuffle": False, "verbose": 0}
    x[35] = np.inf
    model = linear(
        optimizer=optax.adam(0.1), on_nonfinite="skip", accumulate_steps=accumulate_steps
    )
    clean = linear(optimizer=optax.adam(0.1), accumulate_steps=accumulate_steps)
    history, expected = model.fit(x, T, **options), clean.fit(X[:30], T[:30], **options)
    assert history.history == {
        "loss": pytest.approx(expected.history["loss"]),
        "skipped_steps": [1],
    }
    assert_close(model.params, clean.params, 1e-6)


def test_skip_checks_the_gradients_too():
    model = linear(lambda params: jnp.sqrt(((params["w"] - 1) ** 2).sum()), on_nonfinite="skip")
    with pytest.raises(adapters.NonFiniteError, match="2 steps in a row were skipped"):
        model.fit(X, batch_size=20, verbose=0)
    assert model.history.history["skipped_steps"] == [2]
    assert_close(model.params["w"], np.ones(4), 0)


def test_lbfgs_equals_its_own_loop():
    def loss(w):
        return ((X @ w - T) ** 2).mean()

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss)(w)
        update, state = optax.lbfgs().update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return w + update, state

    w, state = jnp.ones(4), optax.lbfgs().init(jnp.ones(4))
    for _ in range(3):
        w, state = step(w, state)
    model = linear(optimizer=optax.lbfgs())
    model.fit(X, T, batch_size=40, epochs=3, shuffle=False, verbose=0)
    assert_close(model.params["w"], w)
    with pytest.raises(ValueError, match="accumulate_steps=1"):
        linear(optimizer=optax.lbfgs(), accumulate_steps=2).fit(X, T)


def test_reduce_on_plateau_is_given_the_loss():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    # A constant loss with a gradient of 1.
    model = linear(
        lambda params: (params["w"] - jax.lax.stop_gradient(params["w"])).sum() + 1,
        optimizer=optax.chain(optax.sgd(1.0), plateau),
    )
    model.fit(X, batch_size=10, verbose=0)
    assert_close(model.params["w"], np.full(4, 1 - (1 + 0.5 + 0.25 + 0.125)))


def test_an_infinite_mask_among_the_params_is_no_fault(tmp_path):
    model = adapters.Model(
        lambda params, x: x @ params["w"] + params["mask"],
        "crossentropy",
        optimizer=optax.sgd(0.1),
        params={"w": np.eye(4, dtype="f4"), "mask": np.array([0, 0, 0, -np.inf], "f4")},
        freeze=(path for path in ["mask"]),
        ema=0.5,
    )
    model.use_ema = False  # Reconfigures, and so reads `freeze` again.
    model.fit(X, Y, checkpoint_dir=tmp_path, verbose=0)
    assert model.ema_params["mask"].tolist() == [0, 0, 0, -np.inf]
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_an_infinite_mask_that_is_loaded_later_is_no_fault(tmp_path):
    def masked(params, x):
        return x @ params["w"] + params["mask"]

    params = {"w": np.eye(4, dtype="f4"), "mask": np.zeros(4, "f4")}
    model = adapters.Model(masked, "crossentropy", optimizer=optax.sgd(0.1), params=params)
    model.init(X)
    model.load_weights(params | {"mask": np.array([0, 0, 0, -np.inf], "f4")})
    model.fit(X, Y, checkpoint_dir=tmp_path, verbose=0)
    assert model.params["mask"][3] == -np.inf and len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_new_params_drop_the_gradients_gathered_for_the_old():
    model = linear(accumulate_steps=2)
    model.train_on_batch(X, 1000 * T)
    model.params = {"w": np.zeros(4)}
    model.fit(X, 0 * T, verbose=0)
    assert_close(model.params["w"], np.zeros(4), 0)


def test_load_weights_brings_the_average_into_an_unbuilt_model(tmp_path):
    model, other = linear(ema=0.9), linear(ema=0.9)
    model.train_on_batch(X, T)
    model.save(tmp_path / "f")
    other.load_weights(tmp_path / "f")
    assert same_bits((other.params, other.ema_params), (model.params, model.ema_params))
