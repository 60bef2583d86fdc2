"""How losses and metrics pair with outputs, and what the logs call them."""

import collections

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, identity, linear, points

X, Y = points(40)
A, B = X[:, 0], X[:, 1]
ZERO = np.zeros(40, "f4")
MSE_A, MAE_A, MSE_B, MAE_B = (f(v).mean() for v in (A, B) for f in (np.square, np.abs))
Pair = collections.namedtuple("Pair", "a b")


def two_outputs(wrap, *arguments):
    return adapters.Model(lambda x: wrap(x[:, 0], x[:, 1]), *arguments)


def as_dict(a, b):
    return {"a": a, "b": b}


@pytest.mark.parametrize("wrap", [as_dict, Pair])
def test_a_dict_pairs_by_key(wrap):
    model = two_outputs(wrap, {"b": "mae", "a": "mse"}, {"a": ["mae"], "b": "mse"})
    logs = model.evaluate(X, {"a": ZERO, "b": ZERO}, sample_weight={"b": B > 0}, verbose=0)
    kept = B[B > 0]
    expected = {"loss": MSE_A + kept.mean(), "b_loss": kept.mean(), "a_loss": MSE_A}
    expected |= {"a_mae": MAE_A, "b_mse": (kept**2).mean()}
    assert logs == pytest.approx(expected, rel=1e-5) and list(logs) == list(expected)


def test_other_keys_only_name_the_logs():
    logs = identity({"near": "mae", "far": "mse"}, {"gap": "mae"}).evaluate(A, ZERO, verbose=0)
    expected = {"loss": MAE_A + MSE_A, "near": MAE_A, "far": MSE_A, "gap": MAE_A}
    assert logs == pytest.approx(expected, rel=1e-5)


def test_a_list_pairs_with_a_tuple_and_one_loss_serves_all():
    def as_tuple(a, b):
        return a, b

    logs = two_outputs(as_tuple, ["mse", "mae"]).evaluate(X, (ZERO, ZERO), verbose=0)
    expected = {"loss": MSE_A + MAE_B, "output_0_loss": MSE_A, "output_1_loss": MAE_B}
    assert logs == pytest.approx(expected, rel=1e-5)
    logs = two_outputs(as_dict, "mse").evaluate(X, as_dict(ZERO, ZERO), verbose=0)
    assert logs["loss"] == pytest.approx(MSE_A + MSE_B, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "metrics", "expected"),
    [
        ({1: "mae", "output_0": "mse"}, None, {"loss": MSE_A + MAE_B}),
        ({"0": "mse"}, None, {"loss": MSE_A}),
        ([None, "mse"], [["mae"], None], {"loss": MSE_B, "output_0_mae": MAE_A}),
        (["mae", None], [[], ["mae", "mse"]], {"loss": MAE_A, "output_1_mse": MSE_B}),
    ],
)
def test_keys_gaps_and_nested_lists_choose_among_a_tuple(loss, metrics, expected):
    logs = two_outputs(lambda *parts: parts, loss, metrics).evaluate(X, (ZERO, ZERO), verbose=0)
    assert {key: logs[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert "output_0_mse" not in logs


def test_an_optimizer_in_the_place_of_the_metrics_is_named():
    with pytest.raises(TypeError, match="optimizer="):
        identity("mse", optax.adam(0.1))


def test_a_mode_flag_under_another_name_is_not_silently_left_alone():
    assert adapters.Model(lambda x, is_train=True: x + is_train).predict(ZERO).max() == 0
    assert adapters.Model(lambda x, train_mode=True: x + train_mode).predict(ZERO).max() == 0
    with pytest.raises(TypeError, match=r"'in_training'.*Did you mean 'training'"):
        adapters.Model(lambda x, in_training=True: x).predict(ZERO)


def test_a_function_gets_all_the_outputs():
    model = two_outputs(as_dict, lambda y_pred: y_pred["a"] * y_pred["b"])
    assert model.evaluate(X, verbose=0) == pytest.approx({"loss": (A * B).mean()}, abs=1e-6)


@pytest.mark.parametrize(
    ("loss", "y", "weights", "message"),
    [
        ({"a": "mse", "bb": "mse"}, as_dict(ZERO, ZERO), None, "'bb'.*Did you mean 'b'"),
        ({"a": "mse", "b": "mse"}, {"a": ZERO}, None, "needs labels for the output 'b'"),
        (["mse", "mae"], as_dict(ZERO, ZERO), None, "Pass a dict with those keys"),
        ("mse", ZERO, None, "has the outputs 'a', 'b'"),
        ("mse", as_dict(ZERO, ZERO), {"c": ZERO + 1}, "sample_weight has the key 'c'"),
        ("mse", as_dict(ZERO, ZERO), (ZERO + 1, ZERO + 1), "sample_weight has the key '0'"),
    ],
)
def test_outputs_that_do_not_pair_are_named(loss, y, weights, message):
    with pytest.raises(ValueError, match=message):
        two_outputs(as_dict, loss).evaluate(X, y, sample_weight=weights, verbose=0)


def test_weights_by_key_need_outputs_by_key():
    with pytest.raises(ValueError, match="sample_weight"):
        identity("mse").evaluate(A, ZERO, sample_weight={"a": ZERO + 1}, verbose=0)


def test_two_losses_with_one_name_both_count():
    half = adapters.losses.Loss(lambda y_pred: y_pred**2, name="mse", weight=0.5)
    logs = identity(["mse", half], ["mse"]).evaluate(A, ZERO, verbose=0)
    expected = {"loss": 1.5 * MSE_A, "mse": MSE_A, "mse_1": MSE_A / 2, "mse_2": MSE_A}
    assert logs == pytest.approx(expected, rel=1e-5)


def test_every_name_is_injected():
    def loss(apply, params, ema_params, states, step, rng, training, inputs, targets, preds):
        assert states is None and training and rng.shape == ()
        return apply(params, 2 * inputs) - preds + apply(ema_params, inputs) + targets + step

    model = linear(loss, optimizer=optax.sgd(0.0), ema=0.5)
    history = model.fit(X, A, batch_size=40, epochs=2, verbose=0).history
    first = (2 * X.sum(1) + A).mean()
    assert history["loss"] == pytest.approx([first, first + 1], abs=1e-5)


def test_class_weight_is_a_weight_for_each_row():
    def trained(y, **weights):
        model = adapters.Model(adapters.nn.Linear(3), "crossentropy", None, optax.sgd(0.5))
        model.fit(X, y, batch_size=40, verbose=0, **weights)
        return model.params

    by_class, w = {0: 3.0, 2: 0.5}, np.linspace(1, 2, 40)
    expected = trained(Y, sample_weight=np.array([3, 1, 0.5])[Y] * w)
    assert_close(trained(Y, class_weight=by_class, sample_weight=w), expected)
    assert_close(trained(jnp.eye(3)[Y], class_weight=by_class, sample_weight=w), expected)


def test_class_weight_does_not_take_sequences_for_one_hot_rows():
    logits, y = X[:3].reshape(2, 3, 2), np.array([[0, 1, 0], [1, 0, 0]])
    model = adapters.Model(
        lambda params, x: x * params, "crossentropy", None, optax.sgd(0.0), params=1.0
    )
    expected = model.test_on_batch(logits, y, sample_weight=1 + 8 * y)
    assert model.train_on_batch(logits, y, class_weight={1: 9}) == pytest.approx(expected)
