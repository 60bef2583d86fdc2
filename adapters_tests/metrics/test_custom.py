"""Metrics that users write: functions, functions with state, and subclasses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import OutputStates, metrics
from adapters_tests.losses import data as d

Y, PREDS = d.AMOUNTS[:, 0], d.GUESSES[:, :1]
ERRORS = np.abs(Y - PREDS[:, 0])


def worst(y_true, y_pred, states):
    error = abs(y_true - y_pred).max()
    error = error if states is None else jnp.maximum(states, error)
    return OutputStates(error, None, error)


def summed(y_true, y_pred, states, initializing):
    if initializing:
        return OutputStates(0, None, {"total": 100})
    total = states["total"] + abs(y_true - y_pred).sum()
    return OutputStates({"total": total}, None, {"total": total})


class Bias(metrics.Metric):
    def sums(self, y_true, y_pred, sample_weight):
        return {"error": sample_weight @ (y_pred[:, 0] - y_true), "weight": sample_weight.sum()}

    def result(self, sums):
        return sums["error"] / sums["weight"]


def test_a_pytree_of_values_and_a_subclass_are_weighted():
    def errors(y_true, y_pred):
        return {"size": abs(y_pred - y_true), "over": y_pred > y_true}

    logs = d.evaluate(Y, PREDS, d.WEIGHTS, metrics=[errors, Bias()])
    values = {"errors/size": ERRORS, "errors/over": PREDS[:, 0] > Y, "bias": PREDS[:, 0] - Y}
    for name, value in values.items():
        assert logs[name] == pytest.approx(np.average(value, weights=d.WEIGHTS), rel=1e-5)


def test_a_function_keeps_its_own_state_and_starts_afresh_each_epoch():
    model = adapters.Model(
        lambda params, x: x * params, "mse", [worst, summed], optax.sgd(0.0), params=np.float32(1)
    )
    history = model.fit(PREDS, Y, batch_size=25, epochs=2, verbose=0).history
    assert history["worst"] == pytest.approx([ERRORS.max()] * 2)
    assert history["summed/total"] == pytest.approx([100 + ERRORS.sum()] * 2)
    assert model.evaluate(PREDS, Y, batch_size=20, verbose=0)["worst"] == ERRORS.max()


def test_for_any_other_function_states_are_the_models():
    model = adapters.Model(
        lambda x, states: x,
        metrics=lambda y_pred, states: y_pred * states["scale"],
        states={"scale": 4.0},
    )
    assert model.evaluate(np.ones(3), verbose=0) == {"lambda": 4}


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.MeanAbsoluteError(), ERRORS.mean()),
        (metrics.R2Score(), 1 - (ERRORS**2).mean() / Y.var()),
    ],
)
def test_a_metric_is_an_adapter(metric, expected):
    key = jax.random.key(0)
    step = jax.jit(lambda states, *batch: metric.apply(None, states, False, key)(*batch))
    states = metric.init(key)(Y[:30], PREDS[:30]).states
    for rows in (slice(30), slice(30, None)):
        figure, _, states = step(states, Y[rows], PREDS[rows])
    assert figure == pytest.approx(expected, rel=1e-5)


def growing(y_pred, states):
    rows = y_pred if states is None else jnp.concatenate([states, y_pred])
    return OutputStates(rows.mean(), None, rows)


@pytest.mark.parametrize(
    ("metric", "weights", "message"),
    [
        (worst, d.WEIGHTS, "would ignore the given weights"),
        (growing, None, "hold sums, not the rows"),
        (lambda states: OutputStates(states + 1, None, states + 1), None, "accept states=None"),
        (metrics.Mean(worst), None, "Pass the function itself"),
        (lambda y_pred: None, None, "returned None"),
    ],
)
def test_a_faulty_function_is_told_its_fix(metric, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        d.evaluate(Y, PREDS, weights, metrics=[metric])
