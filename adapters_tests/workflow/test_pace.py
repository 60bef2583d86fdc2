"""Where the time goes. The bounds follow from the sleeps, however slow the machine is."""

import gzip
import time
import warnings

import jax
import pytest

import adapters
from adapters_tests.tools import batches, linear, points

X, _ = points(40)
T, PACE = X[:, 0], ["examples_per_second", "input_wait"]


def slow(count=30):
    for _ in range(count):
        time.sleep(0.03)
        yield X[:8], T[:8]


def test_a_slow_loader_shows_in_the_metrics_and_is_named_once():
    with pytest.warns(UserWarning, match=r"waits for its data \d+% of the time") as caught:
        history = linear(metrics=PACE).fit(slow, epochs=2, log_every=30, verbose=0)
    assert len(caught) == 1
    for logs in (history.history, history.steps):
        assert 0 < logs["examples_per_second"][1] < 1.2 * 8 / 0.03
        assert 0.5 < logs["input_wait"][1] <= 1


def test_a_slow_step_is_not_blamed_on_the_loader():
    def f(params, x):
        return jax.pure_callback(lambda x: time.sleep(0.03) or x, x, x) @ params

    model = adapters.Model(f, "mse", PACE, "sgd", params=X[0])
    with warnings.catch_warnings(action="error"):
        logs = model.fit(batches(X, T, size=4), epochs=2, verbose=0).history
    assert 0 < logs["examples_per_second"][1] < 4 / 0.03
    assert logs["input_wait"][1] < 0.5


def test_validation_and_each_member_have_them():
    ensemble = adapters.Ensemble(lambda seed: linear(metrics=PACE, seed=seed), seed=range(2))
    logs = ensemble.fit(X, T, validation_data=(X, T), verbose=0).history
    assert logs["val_examples_per_second"][0].shape == (2,)
    assert (logs["examples_per_second"][0] > 0).all()


def test_steps_are_marked_in_a_profile(tmp_path):
    with jax.profiler.trace(tmp_path):
        linear(steps_per_execution=1).fit(X, T, batch_size=20, verbose=0)
    [file] = tmp_path.rglob("*.trace.json.gz")
    assert gzip.decompress(file.read_bytes()).count(b'"step_num"') == 2
