"""A `NonFiniteError` names the examples and the line."""

import inspect
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.text.sequences import in_parts, model_of, running_mean, texts
from adapters_tests.tools import batches, points

X, Y = points(64)
BAD = np.where(np.isin(np.arange(64), (37, 39))[:, None], np.float32(-999), X)
PARAMS = {"w": np.ones((4, 3), np.float32)}


def logarithm(params, x):
    return jnp.log(x + 10) @ params["w"]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + [text in line for line in lines].index(True)}"


def error_of(f, *data, model=None, loss="crossentropy", **options):
    model = model or adapters.Model(f, loss, None, optax.sgd(0.01), params=PARAMS)
    with pytest.raises(adapters.NonFiniteError) as caught:
        model.fit(*data, **{"batch_size": 8, "shuffle": False, "verbose": 0} | options)
    return caught.value


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((BAD, Y), {}),
        ((BAD, Y), {"shuffle": True, "batch_size": 64}),
        ((batches(BAD[:5], Y[:5]) + batches(BAD[5:], Y[5:]),), {"steps_per_epoch": 2, "epochs": 2}),
    ],
    ids=["in order", "shuffled", "stream"],
)
def test_a_bad_value_under_a_logarithm(data, options):
    error = error_of(logarithm, *data, **options)
    assert error.rows == [37, 39]
    assert f"with log at {line_of(logarithm, 'jnp.log')}, `return jnp.log(" in str(error)
    assert "rows 37, 39 (from 0)" in str(error)
    assert "learning rate" not in str(error)


def test_a_loss_of_any_familys_module_names_its_line_and_row(family):
    def root(y_true, y_pred):
        return jnp.sqrt(y_true) * y_pred[:, 0]

    model = adapters.Model(family.classifier(), root, None, optax.sgd(0.01))
    error = error_of(None, X, np.where(np.arange(64) == 21, -1.0, 1), model=model, shuffle=True)
    assert error.rows == [21]
    assert line_of(root, "sqrt") in str(error)


def test_an_id_past_the_end_of_an_embedding_among_examples_of_different_lengths():
    def tag(params, tokens):
        return running_mean(jnp.take(params["table"], tokens, 0)) @ params["head"]

    x, y = texts()
    x[13][-1] = 50
    with in_parts():
        error = error_of(None, x, y, model=model_of(tag), shuffle=True)
    assert error.rows == [13]
    assert f"with take at {line_of(tag, 'take')}" in str(error)
    assert "An index is out of range" in str(error)


def test_a_nan_that_is_masked_away_and_one_that_statistics_spread_mislead_nobody():
    def f(params, x):
        masked = jnp.where(x > 0, jnp.sqrt(x), 0) + jax.nn.softmax(jnp.where(x > -1e9, x, -jnp.inf))
        logs = jnp.log(x + 10)
        return (masked + logs - logs.mean(0)) @ params["w"]

    error = error_of(f, BAD, Y)
    assert error.rows == [37, 39]
    assert line_of(f, "jnp.log") in str(error)


def test_the_line_is_found_inside_loops_and_calls():
    @jax.jit
    def layer(h, shift):
        return jnp.log1p(h + shift), None

    def f(params, x):
        return jax.lax.scan(jax.checkpoint(layer), x, jnp.float32([9, 3]))[0] @ params["w"]

    error = error_of(f, BAD, Y)
    assert error.rows == [37, 39]
    assert f"with log1p at {line_of(layer.__wrapped__, 'log1p')}" in str(error)


def test_a_gradient_names_its_line_and_no_rows():
    def length(y_pred):
        return jnp.sqrt(jnp.square(y_pred).sum(-1))

    error = error_of(lambda params, x: x @ params["w"], X * (BAD > -999), loss=length)
    assert error.rows == []
    assert line_of(length, "sqrt") in str(error)


def test_a_nan_in_the_data_gives_its_rows_too():
    error = error_of(logarithm, np.where(BAD > -999, X, np.nan), Y)
    assert error.rows == [37, 39]
    assert "x holds nan in row 37" in str(error)


def test_debug_nans_stops_in_the_users_function_and_lets_a_sound_run_be():
    model = adapters.Model(logarithm, "crossentropy", ["input_wait"], "sgd", params=PARAMS)
    with jax.debug_nans(True):
        model.fit(X, Y, validation_data=(X, Y), verbose=0)
        error = error_of(None, BAD, Y, model=model)
    assert "logarithm" in [
        frame.name for frame in traceback.extract_tb(error.__cause__.__traceback__)
    ]
