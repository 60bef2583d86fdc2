"""One copy of the state: what is alive, and what a failure leaves of a state too large to copy."""

import gc
import os
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import EarlyStopping, LambdaCallback
from adapters_tests.tools import Crash, assert_close, linear, points, same_bits, weights

X, Y = points(24)
T = X @ np.array([1, -2, 0.5, 3], "f4")
SHAPE = (4, 400_003)  # With Adam, over 16 MiB.
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def forward(params, x):
    return (x @ params["wide"]).mean(-1) + params["bias"]


def start():
    return {"wide": np.linspace(0, 1, np.prod(SHAPE), dtype="f4").reshape(SHAPE), "bias": 0.0}


def large(module=forward, **options):
    return adapters.Model(module, "mse", None, optax.adam(0.1), params=start(), **options)


def copies():
    """How many arrays like the large weight the device holds."""
    return len({a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == SHAPE})


def guarded(params, x):
    def guard(largest):
        if largest > 50:
            raise Crash("too large")

    jax.debug.callback(guard, x.max())
    return forward(params, x)


@pytest.fixture(autouse=True)
def without_the_collector():
    gc.collect(0)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("module", [forward, guarded])
def test_a_large_state_ends_like_a_hand_written_loop(module):
    params, adam = jax.tree.map(jnp.asarray, start()), optax.adam(0.1)
    moments = adam.init(params)
    gradient = jax.jit(jax.grad(lambda p, x, t: jnp.mean((forward(p, x) - t) ** 2)))
    for x, t in zip(X.reshape(3, 8, 4), T.reshape(3, 8), strict=True):
        updates, moments = jax.jit(adam.update)(gradient(params, x, t), moments)
        params = optax.apply_updates(params, updates)
    model = large(module)
    model.fit(X, T, **FIT)
    assert_close(model.params, params)


def test_a_run_holds_its_state_once_while_it_saves_and_resumes(tmp_path, monkeypatch):
    def count(*_):
        seen.append(copies() - before)
        if len(seen) == 5:
            disk.set()

    seen, before, disk, fsync = [], copies(), threading.Event(), os.fsync
    hook = LambdaCallback(on_train_batch_end=count)
    saving = {"checkpoint_dir": tmp_path, "callbacks": [hook], **FIT}

    def slow_after_the_first_epoch(descriptor):
        assert len(seen) < 3 or disk.wait(20)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow_after_the_first_epoch)
    large().fit(X, T, epochs=2, **saving)
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *a, **k: (put(*a, **k), count())[0])
    large().fit(X, T, epochs=3, **saving)
    assert seen[:6] == [3] * 6 and seen[-1] == 3
    assert max(seen) == 4  # While it loads, the first weights still stand beside the saved state.


def test_a_load_that_fails_gives_a_new_state_its_zeros_back(tmp_path):
    saved, model = large(), large()
    saved.fit(X, T, **FIT)
    saved.save(path := tmp_path / "saved")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    model.init(X)
    with pytest.raises(adapters.DamagedFileError):
        model.load(path)
    model.fit(X, T, **FIT)
    assert same_bits(weights(model), weights(saved))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("module", "value", "message"), [(guarded, 99, "too large"), (forward, np.nan, "not finite")]
)
def test_a_step_that_fails_keeps_the_steps_before_it(monkeypatch, platform, module, value, message):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    model, clean, x = large(module, steps_per_execution=3), large(module), X.copy()
    x[9, 0] = value
    with pytest.raises(Exception, match=message):
        model.fit(x, T, **FIT)
    clean.fit(X[:8], T[:8], **FIT)
    assert_close((weights(model), model.opt_state), (weights(clean), clean.opt_state))


def test_a_first_step_that_runs_out_of_memory_keeps_the_weights():
    def greedy(params, x):
        if len(x) == 8:
            return forward(params, x)
        return forward(params, x) + jnp.cumsum(x.sum() * jnp.ones((2**23, 2**23)), 0)[-1].std()

    model = large(greedy)
    model.fit(X, T, **FIT)
    before = jax.tree.map(np.array, model.params)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Lower batch_size"):
        model.fit(X, T, batch_size=12, verbose=0)
    assert same_bits(model.params, before)


@pytest.mark.costly
def test_a_deleted_model_frees_its_arrays_at_once(family, tmp_path):
    def arrays():
        return [a for a in jax.live_arrays() if a.shape in ((4, 8), (8, 4)) and id(a) not in known]

    module = family.classifier()
    known = {id(array): array for array in jax.live_arrays()}
    model = adapters.Model(module, "crossentropy", optimizer=optax.adam(0.1), ema=0.9)
    best = EarlyStopping(restore_best_weights=True)
    options = {"validation_data": (X, Y), "checkpoint_dir": tmp_path, "log_every": 1, "verbose": 0}
    model.fit(X, Y, epochs=2, callbacks=[best], **options)
    model.predict(X)
    assert len(arrays()) >= 4
    del model, best
    assert not arrays()


def test_a_deleted_model_lets_go_of_its_losses_and_metrics():
    def error(y_true, y_pred):
        return y_pred - y_true

    linear(error, [error]).train_on_batch(X, T)
    alive = weakref.ref(error)
    del error
    gc.collect()
    assert alive() is None


def test_a_history_and_its_model_still_find_each_other():
    model = adapters.Model(adapters.nn.Linear(1), "mse", optimizer=optax.sgd(0.1))
    history = model.fit(X, T[:, None], verbose=0)
    assert model.history is history and history.model is model
    figures = history.history
    del history
    assert model.history.history == figures and model.history.model is model
