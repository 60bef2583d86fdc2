"""Losses that call the module themselves, name their terms, or bring their own weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests import zoo
from adapters_tests.tools import assert_close, batches, classifier, identity, linear, points
from adapters_tests.zoo import frozen_body

X, Y = points(32)
T = X[:, 0] * 2
xent = optax.softmax_cross_entropy_with_integer_labels


def with_module(model, x, y):
    return xent(model(x), y).mean()


def with_equinox(model, state, x, y):
    logits, state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)
    return xent(logits, y).mean(), state


def own_loss(family):
    return with_equinox if family.__name__.endswith("equinox") else with_module


@pytest.mark.costly
def test_a_loss_that_calls_the_module_equals_the_hand_written_loop(family):
    optimizer = optax.sgd(0.1)
    model = adapters.Model(family.classifier(), own_loss(family), ["accuracy"], optimizer)
    model.init(X)
    expected = family.hand_written(model.params, model.states, batches(X, Y), optimizer)
    model.fit(batches(X, Y), verbose=0)
    assert_close(model.predict(X), expected(X))
    loss = model.evaluate(X, Y, verbose=0)["loss"]
    assert loss == pytest.approx(float(xent(expected(X), Y).mean()), rel=1e-5)


@pytest.mark.costly
def test_the_module_is_lent_under_every_option(family):
    options = {"accumulate_steps": 2, "remat": True, "ema": 0.5, **frozen_body(family)}
    options |= {"optimizer": optax.sgd(0.1), "precision": "bfloat16"}
    lent = adapters.Model(family.classifier(), own_loss(family), **options)
    usual = classifier(family, **options)
    for model in (lent, usual):
        model.fit(batches(X, Y), verbose=0)
    assert_close((lent.ema_params, lent.states), (usual.ema_params, usual.states), 1e-3)


def test_the_lent_module_is_in_the_steps_mode(family):
    def call(self, x, training=False):
        return 0 * self.dense(x) + training

    def mode(module, x):
        return (jax.vmap(module) if family.__name__.endswith("equinox") else module)(x)

    model = adapters.Model(family.custom(call), mode, optimizer=optax.sgd(0.1))
    logs = model.fit(X, validation_data=X, verbose=0).history
    assert logs == {"loss": [1], "val_loss": [0]}


def test_only_the_losses_calls_run_and_what_they_add_counts_once():
    calls = []

    def net(params, x):
        calls.append(x.shape)
        adapters.add_loss("extra", 100.0)
        return x @ params

    first = lambda module, x: module(x[:, :2]) * 0 + 1  # noqa: E731
    model = adapters.Model(net, {"a": first, "b": first}, params=np.ones(2, "f4"))
    assert model.evaluate(X, verbose=0) == {"loss": 102, "a": 1, "b": 1, "extra": 100}
    assert set(calls) == {(32, 2)}


def test_a_module_with_weights_needs_no_call():
    @jax.tree_util.register_pytree_node_class
    class Gaussian:
        def __init__(self, mean):
            self.mean = mean

        def log_prob(self, x):
            return -((x - self.mean) ** 2).sum(-1) / 2

        def tree_flatten(self):
            return [self.mean], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    loss = lambda model, x: -model.log_prob(x)  # noqa: E731
    model = adapters.Model(Gaussian(jnp.zeros(4)), loss, optimizer=optax.sgd(1.0))
    model.fit(X, verbose=0)
    assert_close(model.to_module().mean, X.mean(0))
    assert "Trainable" in model.summary(X)
    with pytest.raises(TypeError, match=r"cannot be called.*log_prob"):
        model.predict(X)


def test_a_loss_that_draws_its_own_points_builds_trains_and_saves_the_module(tmp_path):
    def slope_is_three(module, rng):
        slopes = jax.vmap(jax.grad(lambda t: module(t[None, None])[0, 0]))
        return (slopes(jax.random.normal(rng, (8,))) - 3) ** 2

    model = adapters.Model(nn.Linear(1), slope_is_three, optimizer=optax.sgd(0.25))
    steps = model.fit(None, max_steps=20, log_every=1, verbose=0).steps
    assert steps["loss"][1] == pytest.approx(steps["loss"][0] / 4)
    model.save(tmp_path / "model")
    for load in (adapters.Model.load, adapters.Model.load_weights):
        load(loaded := adapters.Model(nn.Linear(1)), tmp_path / "model")
        assert_close(loaded.predict(np.float32([[0], [2]])), np.float32([[0], [6]]), 1e-4)
    assert model.evaluate(None, steps=2, verbose=0)["loss"] < 1e-8


def test_each_step_without_data_has_its_own_key():
    model = linear(lambda params, rng: 0 * params["w"].sum() + jax.random.uniform(rng))
    assert len(set(model.fit(None, max_steps=5, log_every=1, verbose=0).steps["loss"])) == 5


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [(linear, {}, "Pass max_steps"), (linear, {"max_steps": 1}, "x is None")],
)
def test_what_cannot_do_without_data_says_so(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make().fit(None, **arguments)


def test_new_names_leave_arguments_with_defaults_alone():
    def loss(y_pred, model=lambda: 2, y=3, batch=4, **others):
        assert others.keys().isdisjoint({"module", "batch", "grads"})
        return 0 * y_pred + model() + y + batch

    assert identity(loss).evaluate(T, T, verbose=0)["loss"] == 9


@pytest.mark.parametrize(("shape", "labels"), [((4, 1), T), ((4,), T[:, None])])
def test_labels_do_not_broadcast_against_the_lent_modules_output(shape, labels):
    loss = lambda model, x, y: ((model(x) - y) ** 2).mean()  # noqa: E731
    model = adapters.Model(lambda params, x: x @ params, loss, params=np.ones(shape))
    assert model.evaluate(X, labels, verbose=0)["loss"] == pytest.approx(ERRORS.mean(), rel=1e-5)


def test_apply_takes_a_method():
    net = zoo.load("module").custom(lambda self, x: self.dense(x), twice=lambda self, x: 2 * x)
    loss = lambda apply, params, x: apply(params, x, method="twice")  # noqa: E731
    assert adapters.Model(net, loss).evaluate(np.ones((2, 4)), verbose=0)["loss"] == 2


MASK = (X > 0) * np.float32(1)
ERRORS = (X.sum(1) - T) ** 2


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (lambda x, e: {"fit": e, "size": 2.0}, {"loss": ERRORS.mean() + 2, "fit": ERRORS.mean()}),
        (lambda x, e: {"only": e}, {"loss": ERRORS.mean(), "only": ERRORS.mean()}),
        (lambda x, e: {"loss": e + 1, "fit": e}, {"loss": ERRORS.mean() + 1, "fit": ERRORS.mean()}),
        (lambda x, e: (x, x > 0), {"loss": np.average(X, weights=MASK)}),
        (lambda x, e: {"a": (e, x[:, 0] > 0)}, {"a": np.average(ERRORS, weights=MASK[:, 0])}),
        (lambda x, e: (x.mean(where=x > 0), (x > 0).sum()), {"loss": np.average(X, weights=MASK)}),
        (lambda x, e: (e.mean(), (e < 1).mean()), {"loss": ERRORS.mean()}),
        (lambda x, e: (e.mean(), e), {"loss": ERRORS.mean()}),
        (lambda x, e: (e.mean(), {"low": e < 1, "all": x}), {"low": (ERRORS < 1).mean()}),
    ],
)
def test_what_a_loss_may_return_gives_exact_values(returned, expected):
    model = linear(lambda x, y, y_pred: returned(x, (y_pred - y) ** 2))
    logs = model.evaluate([(X[:5], T[:5]), (X[5:], T[5:])], verbose=0)
    assert {key: logs[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_own_weights_accumulate_exactly_and_multiply_with_sample_weights():
    loss = lambda x, y, y_pred: ((y_pred - y) ** 2, x[:, 1] > 0)  # noqa: E731
    weights = np.abs(X[:, 2])
    model, expected = linear(loss, accumulate_steps=2), linear()
    model.fit(batches(X, T, weights), verbose=0)
    expected.fit(X, T, sample_weight=weights * MASK[:, 1], verbose=0)
    assert_close(model.params, expected.params)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: (x, x[0]), r"values of shape \(32, 4\) with weights of shape \(4,\)"),
        (lambda x: {}, "empty dict"),
        (lambda x: {"a": "b"}, "returned str"),
        (lambda net, x: x, "'net', which is not on offer.*'module'"),
    ],
)
def test_a_loss_that_cannot_be_read_is_named(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        identity(loss).evaluate(X)
