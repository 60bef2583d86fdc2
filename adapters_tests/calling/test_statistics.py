"""Frozen statistics are the ones that a layer runs on, and no step drops new ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import OutputStates, nn
from adapters_tests.calling.probes import model_of
from adapters_tests.tools import assert_close, by_path, points, same_bits
from adapters_tests.zoo import function

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = points(8)
X = X + 3


def frozen(family, how, dropout=0.0):
    net = family.classifier(dropout)
    if how == "stage":
        return adapters.chain(body=net, head=nn.Linear(3)), {"freeze": "body"}
    if how == "body":
        return net, {"freeze": family.BODY, "remat": True}
    built = adapters.Model(net)
    built.init(X)
    if how == "statistics":
        return net, {"freeze": list(by_path(built.states))}
    matrices = [path for path, w in by_path(built.params).items() if w.size in (32, 24)]
    return adapters.lora(net, matrices, rank=2), {}


@pytest.mark.parametrize(
    "how",
    [
        "lora",
        *(pytest.param(how, marks=pytest.mark.costly) for how in ("stage", "body", "statistics")),
    ],
)
def test_a_layer_runs_on_its_frozen_statistics(family, how):
    net, options = frozen(family, how)
    if family is function:
        with pytest.raises(ValueError, match=r"frozen, but .* by the batch.*inference='(\*|body)'"):
            model_of(net, "crossentropy", **options).train_on_batch(X, Y)
        options |= {"inference": "*"}
    model = model_of(net, "crossentropy", **options)
    expected = model.test_on_batch(X, Y)["loss"]
    assert model.train_on_batch(X, Y)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.costly
def test_dropout_beside_frozen_statistics_still_runs(family):
    if family is function:
        pytest.skip("A function is one layer.")
    net, options = frozen(family, "lora", 0.5)
    model = model_of(net, "crossentropy", **options)
    without = model.test_on_batch(X, Y)["loss"]
    assert model.train_on_batch(X, Y)["loss"] != pytest.approx(without)


def by_hand(mode=lambda training: training, stores=True):
    """A BatchNorm whose statistics have names of their own."""

    def f(params, states, x, training):
        own = {"mu": x.mean(0), "sigma": x.std(0)} if mode(training) else states
        y = (x - own["mu"]) / own["sigma"] * params["g"] + params["b"]
        return OutputStates(y, params, own if stores else states)

    ones = np.ones(4, "f")
    return f, {"params": {"g": ones, "b": ones}, "states": {"mu": ones, "sigma": ones}}


def test_statistics_are_known_by_what_they_do():
    f, weights = by_hand()
    model_of(f, **weights).fit(X, validation_data=(X,), verbose=0)
    f, weights = by_hand(lambda training: False)
    with pytest.raises(ValueError, match="'mu', 'sigma' untouched"):
        model_of(f, **weights).train_on_batch(X)
    f, weights = by_hand(stores=False)
    with pytest.raises(ValueError, match="never updates the statistics 'mu', 'sigma'"):
        model_of(f, **weights).train_on_batch(X)


def test_statistics_that_were_learnt_before_may_be_kept_by_the_modules_own_code():
    f, weights = by_hand(lambda training: False)
    model = model_of(f, params=weights["params"], states={"mu": X.mean(0), "sigma": X.std(0)})
    assert model.train_on_batch(X)["loss"] == pytest.approx(1, rel=1e-5)


def test_validation_is_refused_before_the_first_step():
    f, weights = by_hand(lambda training: True)
    (model := model_of(f, **weights)).init(X)
    with pytest.raises(ValueError, match="Prediction updates the batch statistics 'mu'"):
        model.fit(X, validation_data=(X,), verbose=0)
    assert model.step == 0


def test_export_refuses_what_predict_does(tmp_path):
    (model := adapters.Model(lambda x, rng: function.drop(x, 0.5, rng))).init(X)
    with pytest.raises(ValueError, match="runs dropout"):
        model.export(tmp_path / "model.jax")


def test_freezing_later_is_checked_too():
    f, weights = by_hand()
    (model := model_of(f, **weights)).train_on_batch(X)
    model.freeze = ["mu", "sigma"]
    with pytest.raises(ValueError, match="are frozen"):
        model.train_on_batch(X)


def test_constants_that_scale_the_inputs_are_no_statistics():
    def f(params, states, x):
        return (x - states["mean"]) / jnp.sqrt(states["var"]) @ params["w"]

    ones = np.ones(4, "f")
    model = model_of(f, params={"w": ones}, states={"mean": 3 * ones, "var": ones})
    assert model.train_on_batch(X)["loss"] == pytest.approx((X - 3).sum(1).mean(), rel=1e-5)


def test_a_module_that_is_fed_noise_updates_its_statistics():
    net = nn.Sequential(nn.BatchNorm(), nn.Linear(1))
    model = model_of(net, lambda module, x, rng: module(jax.random.normal(rng, x.shape) + 9))
    model.train_on_batch(X)
    assert model.states["batch_norm"]["mean"].min() > 0


@pytest.mark.parametrize(
    "transform", [jax.checkpoint, jax.jit, lambda f: lambda x: jax.lax.map(f, x[None])]
)
def test_state_that_a_loss_changes_only_inside_a_transform_is_refused(transform):
    def inside(module, x):
        return transform(lambda x: module(x))(x).mean()

    with pytest.raises(ValueError, match=r"only inside a JAX transform.*'batch_norm/mean'"):
        model_of(nn.Sequential(nn.BatchNorm(), nn.Linear(1)), inside).train_on_batch(X)


def test_a_gradient_penalty_keeps_the_statistics_of_the_plain_call():
    def penalty(module, x):
        return jax.grad(lambda x: module(x).sum())(x) ** 2

    net = nn.Sequential(nn.BatchNorm(), nn.Linear(1))
    (model := model_of(net, [penalty, lambda module, x: module(x)])).train_on_batch(X)
    assert_close(model.states["batch_norm"]["mean"], 0.01 * X.mean(0))
    (model := model_of(net, penalty, freeze="batch_norm")).train_on_batch(X)
    assert same_bits(model.states["batch_norm"]["mean"], np.zeros(4, "f"))


@pytest.mark.jax_only
def test_a_loss_may_draw_masks_but_its_module_may_not_in_evaluation(family):
    def call(self, x, noise):
        return function.drop(self.dense(x), self.rate, jax.random.wrap_key_data(noise))

    def hides(module, x, rng):
        def one(x):
            return module(x * jax.random.bernoulli(rng, 0.5, x.shape), jax.random.key_data(rng))

        return jax.vmap(one)(x) if family.__name__.endswith("equinox") else one(x)

    model_of(family.custom(call, rate=0.0), hides).test_on_batch(X)
    with pytest.raises(ValueError, match="runs dropout"):
        model_of(family.custom(call, rate=0.5), hides).test_on_batch(X)


@pytest.mark.jax_only
def test_an_argument_that_keeps_dropout_off_in_training_is_refused(family):
    def call(self, x, rng, noisy=False):
        return function.drop(self.dense(x), 0.5, rng) if noisy else self.dense(x)

    with pytest.raises(ValueError, match=r"dropout off.*inject=\{'noisy': 'training'\}"):
        model_of(family.custom(call)).train_on_batch(X)


def test_a_flag_that_is_bound_may_keep_dropout_off():
    def f(params, x, rng, noisy=False):
        return function.drop(x, 0.5, rng) if noisy else x * params

    model = model_of(functools.partial(f, noisy=False), params=2.0)
    assert model.train_on_batch(X)["loss"] == pytest.approx(2 * X.mean())
