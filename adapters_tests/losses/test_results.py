"""What a loss returns is read as its author meant it, or the author is asked."""

import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.tools import assert_close, linear, points

X, _ = points(24)
T = X[:, 0] - X[:, 1]
SQUARES = (X.sum(1) - T) ** 2


def squares(y_true, y_pred):
    return (y_true - y_pred) ** 2


def evaluate(loss):
    return linear(loss).evaluate(X, T, batch_size=10, verbose=0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y_true, y_pred: (squares(y_true, y_pred).mean(), jnp.mean(y_true > 100)),
        lambda y_true, y_pred: (squares(y_true, y_pred).mean(), 0.0),
        lambda y_true, y_pred: (squares(y_true, y_pred).mean(), y_true),
        lambda y_true, y_pred: (squares(y_true, y_pred).mean(), len(y_true)),
        lambda y_true, y_pred: (squares(y_true, y_pred), jnp.mean(y_true > 100)),
        lambda y_true, y_pred, step: (squares(y_true, y_pred).mean(), step),
    ],
)
def test_an_auxiliary_value_is_no_weight(loss):
    model, plain = linear(loss), linear()
    histories = [one.fit(X, T, batch_size=10, verbose=0).history for one in (model, plain)]
    assert_close((model.params, histories[0]), (plain.params, histories[1]))


@pytest.mark.parametrize(
    "mean",
    [
        lambda values, mask: (values * mask).sum() / jnp.maximum(mask.sum(), 1),
        lambda values, mask: jnp.mean(values, where=mask),
        lambda values, mask: jnp.average(values, weights=mask),
    ],
)
def test_the_count_that_a_mean_was_divided_by_is_its_weight(mean):
    def loss(y_true, y_pred):
        return mean(squares(y_true, y_pred), y_true > 0), (y_true > 0).sum()

    assert evaluate(loss)["loss"] == pytest.approx(SQUARES[T > 0].mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda y_true, y_pred: (squares(y_true, y_pred), y_pred > 0),
        lambda y_true, y_pred: (squares(y_true, y_pred).mean(where=y_true > 0), y_true.max()),
    ],
)
def test_a_pair_that_fits_both_readings_is_refused(loss):
    with pytest.raises(ValueError, match=r"could be \(loss, weights\) or \(loss, aux\)"):
        evaluate(loss)


def with_total(key):
    def terms(y_true, y_pred):
        squared, absolute = squares(y_true, y_pred).mean(), abs(y_true - y_pred).mean()
        return {key: squared + 0.01 * absolute, "squared": squared, "absolute": absolute}

    return terms


@pytest.mark.parametrize("key", ["loss", "total_loss", "total"])
def test_a_total_is_not_added_to_its_parts(key):
    logs = evaluate(with_total(key))
    assert logs["loss"] == pytest.approx(np.mean(SQUARES + 0.01 * SQUARES**0.5))
    assert logs["squared"] == pytest.approx(SQUARES.mean())


def test_a_total_under_another_name_is_refused():
    with pytest.raises(ValueError, match="'elbo' already includes 'squared', 'absolute'"):
        evaluate(with_total("elbo"))


def test_terms_that_only_share_their_inputs_are_added():
    def terms(y_true, y_pred):
        above, below = jnp.maximum(y_pred - y_true, 0), jnp.maximum(-y_pred, 0)
        return {"above": above, "below": below, "total_variation": abs(jnp.diff(y_pred)).mean()}

    logs = evaluate(terms)
    assert logs.pop("loss") == pytest.approx(sum(logs.values()))


def test_a_loss_that_a_metric_adds_is_not_dropped():
    def metric(y_pred):
        adapters.add_loss("size", y_pred**2)
        return y_pred

    with pytest.raises(ValueError, match="A metric called add_loss"):
        linear("mse", [metric]).evaluate(X, T, verbose=0)


@pytest.mark.parametrize(
    ("names", "sets", "key"),
    [
        (["val_loss"], (X, T), "val_loss"),
        (["far_loss"], {"near": (X, T), "near_far": (X, T)}, "val_near_far_loss"),
    ],
)
def test_no_log_overwrites_another(names, sets, key):
    model = linear("mse", dict.fromkeys(names, "mae"))
    with pytest.raises(ValueError, match=f"would have {key!r} twice"):
        model.fit(X, T, validation_data=sets, verbose=0)
    assert model.step == 0
