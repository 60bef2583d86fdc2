"""The training mode reaches a module's flags, wherever they are, or the call is refused."""

import dataclasses
import enum
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.calling.probes import X, in_both_modes, model_of, signal
from adapters_tests.tools import classifier, points, same_bits
from adapters_tests.zoo import function

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = False
    noisy: bool = False
    inner: object = None


class Pair(NamedTuple):
    enable_dropout: bool = False


class Defaults:
    train = False


def by_argument(self, x, train=False):
    return signal(self, x, 1.0 * train)


@pytest.mark.costly
def test_flags_in_config_objects_and_inner_layers_are_set(family):
    def inner(self, x, loud=False):
        return signal(self, x, 1000.0 * loud + 10000.0 * self.learns)

    def call(self, x):
        flags = not self.config.deterministic, self.config.noisy, self.config.inner.enable_dropout
        return signal(self, x, flags[0] + 10.0 * flags[1] + 100.0 * flags[2]) + self.inner(x)

    config = Config(inner=Pair())
    module = family.custom(call, {"call": inner, "learns": False}, config=config)
    inject = dict.fromkeys(["noisy", "loud", "learns"], "training")
    assert in_both_modes(module, inject=inject) == (11111, 0)
    assert config == Config(inner=Pair())


@pytest.mark.costly
def test_an_inner_layer_gets_the_mode_unless_its_caller_takes_it_and_holds_it_back(family):
    def inner(self, x, update_stats=False):
        return signal(self, x, 1.0 * update_stats)

    unaware = family.custom(lambda self, x: self.inner(self.dense(x)), {"call": inner})
    aware = family.custom(lambda self, x, training: self.inner(self.dense(x)), {"call": inner})
    assert in_both_modes(unaware) == (1, 0)
    # An adapters.Module is always given what it asks for.
    assert in_both_modes(aware) == (isinstance(aware, adapters.Module), 0)


@pytest.mark.costly
def test_a_part_named_in_inference_does_not_train_though_it_is_told_to(family):
    def call(self, x, training):
        return signal(self, x, 10.0 * training) + self.inner(x, train=training)

    module = family.custom(call, {"call": by_argument})
    assert in_both_modes(module) == (11, 0)
    assert in_both_modes(module, inference="*inner") == (10, 0)


@pytest.mark.costly
def test_a_frozen_part_keeps_the_mode_that_it_has(family):
    def inner(self, x):
        return signal(self, x, 1.0 - self.config.deterministic)

    def call(self, x):
        return signal(self, x, 0.0) + self.inner(x)

    def frozen(deterministic):
        module = family.custom(call, {"call": inner, "config": Config(deterministic)})
        return in_both_modes(module, freeze="*inner*")

    assert (frozen(True), frozen(False)) == ((0, 0), (1, 0))
    stages = {"teacher": family.custom(inner, config=Config(True)), "head": adapters.nn.Linear(4)}
    assert in_both_modes(adapters.chain(**stages), freeze="teacher")[0] == 0


@pytest.mark.costly
def test_a_resting_stage_neither_drops_nor_moves_its_statistics(family):
    x, y = points(8)
    net = adapters.chain(teacher=family.classifier(0.5), head=adapters.nn.Linear(3))
    model = model_of(net, "crossentropy", inference="teacher/*")
    before, states = model.test_on_batch(x, y)["loss"], model.states
    assert model.train_on_batch(x, y)["loss"] == pytest.approx(before)
    assert same_bits(model.states, states)


@pytest.mark.costly
@pytest.mark.jax_only
def test_an_axis_name_for_pmap_means_the_whole_batch(family):
    def call(self, x, initializing):
        mean = jnp.atleast_2d(x).mean(0)
        mean = mean if initializing else jax.lax.pmean(mean, "devices")
        adapters.add_metric("top", mean.max())
        return signal(self, x, x - mean)

    model = model_of(family.custom(call), lambda y_pred: y_pred**2)
    logs = model.train_on_batch(X)
    assert (logs["loss"], logs["top"]) == pytest.approx((X.var(0).mean(), X.mean(0).max()))


def test_an_axis_that_the_caller_binds_stays_the_callers():
    adapter = adapters.adapt(lambda x: jax.lax.psum(x, "batch"))
    call = adapter.apply(None, None, True, jax.random.key(0))
    np.testing.assert_allclose(call(X).preds, X)
    np.testing.assert_allclose(jax.vmap(call, axis_name="batch")(X).preds[0], X.sum(0), atol=1e-6)


@pytest.mark.parametrize(
    "config", [{"train": False}, types.SimpleNamespace(train=False), [{"train": False}], Defaults()]
)
def test_a_config_of_any_shape_is_copied_and_set(config):
    def call(self, x):
        own = self.config[0] if isinstance(self.config, list) else self.config
        return signal(self, x, 1.0 * getattr(own, "__dict__", own)["train"])

    before = repr(config)
    assert in_both_modes(function.custom(call, config=config)) == (1, 0)
    assert repr(config) == before and not getattr(config, "train", False)


def test_a_dict_whose_items_are_attributes_too_is_set_in_both():
    class AttrDict(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    def call(self, x):
        return signal(self, x, 10.0 * self.config.train + self.config["train"])

    config = AttrDict(train=False)
    assert in_both_modes(function.custom(call, config=config)) == (11, 0)
    assert config == {"train": False}


def test_to_inference_a_users_own_adapter_is_one_layer():
    class Own(adapters.Adapter):
        def init(self, rng):
            return self.apply(jnp.ones(4), None, False, rng)

        def apply(self, params, states, training, rng):
            return lambda x: adapters.OutputStates(0 * x * params + training, params, states)

    assert (in_both_modes(Own()), in_both_modes(Own(), inference="*")) == ((1, 0), (0, 0))
    assert in_both_modes(adapters.chain(a=Own(), b=Own()), inference="a") == (1, 0)
    with pytest.raises(ValueError, match="'teacher' matches no layer"):
        in_both_modes(Own(), inference="teacher")


def test_a_config_may_have_keys_that_cannot_be_sorted():
    def call(self, x, rng):
        return x * jax.random.bernoulli(rng, 0.5, x.shape)

    config = dict.fromkeys(enum.Enum("Use", "BIAS NOISE"), True)
    with pytest.raises(ValueError, match=r"\(of 'Use.BIAS', 'Use.NOISE'\)"):
        adapters.Model(function.custom(call, config=config)).predict(X)


@pytest.mark.parametrize(
    "mask",
    [
        lambda key, x: jax.random.bernoulli(key, 0.5, x.shape),
        lambda key, x: jax.random.uniform(key, x.shape) > 0.5,
        lambda key, x: jnp.floor(0.9 + jax.random.uniform(key, x.shape)),
        lambda key, x: jax.lax.map(
            lambda k: jax.random.bernoulli(k, 0.5, (4,)), jax.random.split(key, len(x))
        ),
    ],
)
@pytest.mark.parametrize("use", ["predict", "test_on_batch"])
def test_dropout_that_stays_on_is_refused_with_its_line(mask, use):
    model = adapters.Model(lambda x, rng: x * mask(rng, x), lambda y_pred: y_pred)
    assert not same_bits(model.predict(X, seed=1), model.predict(X, seed=2))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"runs dropout \(at .*test_modes.py:\d+.*inject="):
            getattr(model, use)(X)
    model.allow = "dropout"
    getattr(model, use)(X)
    model.allow = ()
    with pytest.raises(ValueError, match="runs dropout"):
        getattr(model, use)(X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rng: x + jax.random.normal(rng, x.shape),
        lambda x, rng: jax.random.bernoulli(rng, jax.nn.sigmoid(x)),
        lambda x, rng: jax.random.uniform(rng, x.shape) < x,
        lambda x, rng: x * (jax.random.bernoulli(rng, 0.5, x.shape) @ jnp.ones((4, 4))),
        lambda x, rng: x * jax.random.rademacher(rng, x.shape) * jax.random.gamma(rng, 2.0),
        lambda x, rng: x * jax.random.bernoulli(rng, 1.0, x.shape),
        lambda x, rng: (jax.random.bernoulli(rng, 0.5, x.shape), x)[1],
        lambda x, rng, train: jax.lax.cond(train, lambda: x * jax.random.bernoulli(rng), lambda: x),
        lambda x, rng, train: jnp.where(train, x * jax.random.bernoulli(rng), x),
    ],
)
def test_sampling_is_not_taken_for_dropout(f):
    assert adapters.Model(f).predict(X).shape == X.shape


@pytest.mark.jax_only
def test_the_error_names_the_flags_that_could_be_the_mode(family):
    def call(self, x, rng, loud=False):
        keep = jax.random.bernoulli(rng, 0.5, x.shape) if self.noisy else 1
        return self.dense(x) * keep

    module = family.custom(call, noisy=True)
    with pytest.raises(ValueError, match=r"\(of 'loud', .*'noisy'"):
        adapters.Model(module).predict(X)
    assert adapters.Model(module, inject={"noisy": "training"}).predict(X).all()


def normalizer(updates):
    def f(params, states, x, training):
        mean = x.mean(0) if updates(training) else states["norm"]["mean"]
        return adapters.OutputStates(
            (x - mean) * params["norm"]["scale"], params, {"norm": {"mean": mean}}
        )

    return f, {"params": {"norm": {"scale": np.ones(4)}}, "states": {"norm": {"mean": np.ones(4)}}}


@pytest.mark.parametrize(
    "options", [{}, {"remat": True, "precision": "bfloat16"}, {"run_eagerly": True}]
)
def test_statistics_that_ignore_the_mode_are_refused(options):
    f, weights = normalizer(lambda training: False)
    with pytest.raises(ValueError, match="leaves the batch statistics 'norm/mean' untouched"):
        model_of(f, **weights, **options).train_on_batch(X)
    f, weights = normalizer(lambda training: True)
    with pytest.raises(ValueError, match="Prediction updates the batch statistics 'norm/mean'"):
        model_of(f, **weights, **options).predict(X)


@pytest.mark.costly
def test_the_checks_know_each_frameworks_statistics_and_dropout(family):
    class Stuck(adapters.Adapter):
        def __init__(self, training):
            self.inner, self.training = adapters.adapt(family.classifier(0.5)), training
            self.layer_path = self.inner.layer_path

        def init(self, rng):
            return self.inner.init(rng)

        def apply(self, params, states, training, rng):
            return self.inner.apply(params, states, self.training, rng)

    x, y = points(8)
    with pytest.raises(ValueError, match="untouched"):
        model_of(Stuck(False), "crossentropy").train_on_batch(x, y)
    with pytest.raises(ValueError, match="Prediction updates"):
        adapters.Model(Stuck(True)).predict(x, seed=0)
    with pytest.raises(ValueError, match="runs dropout"):
        model_of(Stuck(True), allow="batch_statistics").predict(x)
    classifier(family, 0.5).fit(x, y, validation_data=(x, y), verbose=0)
