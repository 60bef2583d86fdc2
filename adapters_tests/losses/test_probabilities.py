"""A module that ends in a softmax or a sigmoid scores as its logits would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import sigmoid, softmax

import adapters
from adapters import losses
from adapters_tests.tools import assert_close, points

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = points(24)
YES = np.float32(X > 0.3)
INTEGER = optax.softmax_cross_entropy_with_integer_labels


def loss_of(module, loss, labels):
    return adapters.Model(module, loss).evaluate(X, labels, verbose=0)["loss"]


@pytest.mark.parametrize("ending", [softmax, sigmoid])
@pytest.mark.jax_only
def test_each_family_trains_and_scores_as_on_its_logits(family, ending):
    def trained(last):
        loss, labels = ("crossentropy", Y) if ending is softmax else ("bce", YES)
        module = family.custom(lambda self, x: last(self.dense(x)))
        names = ["accuracy" if ending is softmax else "binary_accuracy"]
        model = adapters.Model(module, loss, names, optax.sgd(0.5))
        return model.fit(X, labels, epochs=2, validation_data=(X, labels), verbose=0).history

    assert_close(trained(ending), trained(lambda logits: logits), atol=1e-4)


@pytest.mark.parametrize(
    "module",
    [
        lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True),
        lambda x: jnp.exp(jax.nn.log_softmax(x)),
        lambda x: jnp.exp(x - jax.nn.logsumexp(x, -1, keepdims=True)),
        lambda x: jnp.clip(softmax(x), 1e-7, 1) + 1e-9,
        lambda x: (softmax(x) + softmax(2 * x)) / 2,
        lambda x: jnp.stack([softmax(x), softmax(-x)]).mean(0),
        lambda x: (softmax(x[:, :2])[..., None] * softmax(jnp.stack([x, -x], 1))).sum(1),
        lambda x: jax.lax.map(softmax, x),
        lambda x: jax.lax.cond(x.sum() > 0, softmax, jax.checkpoint(softmax), x),
        lambda x: jnp.concatenate([p := sigmoid(x[:, :2]), 1 - p], -1) / 2,
    ],
)
def test_a_softmax_is_known_however_it_is_spelled(module):
    expected = -np.log(module(jnp.asarray(X)))[np.arange(24), Y].mean()
    assert loss_of(module, "crossentropy", Y) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("module", [lambda x: 1 / (1 + jnp.exp(-x)), lambda x: 1 - sigmoid(-x)])
def test_a_sigmoid_is_known_however_it_is_spelled(module):
    expected = optax.sigmoid_binary_cross_entropy(X, YES).mean()
    assert loss_of(module, "bce", YES) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("loss", ["crossentropy", losses.Crossentropy(), INTEGER])
def test_a_confident_mistake_costs_all_that_it_should(loss):
    expected = INTEGER(12 * X, Y).mean()
    assert loss_of(lambda x: softmax(12 * x), loss, Y) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize(
    "module",
    [
        jax.nn.silu,
        jax.nn.log_softmax,
        jnp.tanh,
        lambda x: 10 * sigmoid(x),
        lambda x: softmax(x) @ X[:4],
        lambda x: 0.5 + 0.01 * x,
    ],
)
def test_logits_stay_logits_whatever_they_look_like(module):
    expected = INTEGER(module(X), Y).mean()
    assert loss_of(module, "crossentropy", Y) == pytest.approx(float(expected))


def test_each_output_and_each_mode_has_its_own_ending():
    def heads(params, x, training):
        return {"kind": x + params if training else softmax(x + params), "tags": sigmoid(x)}

    loss, labels = {"kind": "crossentropy", "tags": "bce"}, {"kind": Y, "tags": YES}
    model = adapters.Model(heads, loss, None, optax.sgd(0.0), params=np.zeros(4, np.float32))
    history = model.fit(X, labels, validation_data=(X, labels), verbose=0).history
    expected = INTEGER(X, Y).mean() + optax.sigmoid_binary_cross_entropy(X, YES).mean()
    assert history["loss"] + history["val_loss"] == pytest.approx([float(expected)] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("ending", "entropy", "labels"),
    [
        (softmax, INTEGER, Y),
        (softmax, optax.softmax_cross_entropy, np.eye(4)[Y]),
        (sigmoid, optax.sigmoid_binary_cross_entropy, YES),
    ],
)
def test_a_loss_of_ones_own_cannot_give_optax_probabilities_for_logits(ending, entropy, labels):
    def model(last):
        def loss_fn(model, x, y):
            return entropy(model(x), y).mean()

        return adapters.Model(
            lambda params, x: last(x @ params), loss_fn, None, "sgd", params=X[:4]
        )

    for call in (model(ending).fit, model(ending).evaluate):
        with pytest.raises(ValueError, match=r"test_probabilities.py:\d+\) takes logits"):
            call(X, labels, verbose=0)
    logs = model(lambda logits: logits).evaluate(X, labels, verbose=0)
    assert logs["loss"] == pytest.approx(float(entropy(X @ X[:4], labels).mean()))
