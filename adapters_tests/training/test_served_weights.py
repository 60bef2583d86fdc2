"""Weights that are loaded, or used by another method, predict as they did in training."""

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import assert_close, linear, points

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, _ = points(24)
T = X[:, 0] - X[:, 1]


def scaled(factor):
    return lambda batch: batch._replace(x=batch.x / factor)


def augment(batch, rng, training):
    return batch._replace(x=batch.x + training * jax.random.normal(rng, batch.x.shape))


def saved(path, **options):
    model = linear(**options)
    model.fit(X, T, epochs=3, verbose=0)
    model.save(path / "model.safetensors")
    return model, path / "model.safetensors"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [(scaled(255), None), (None, scaled(255)), (scaled(255), scaled(127)), (scaled(2), augment)],
)
def test_a_load_under_another_preprocess_is_refused_unless_allowed(theirs, ours, tmp_path):
    (trained, path), model = saved(tmp_path, preprocess=theirs), linear(preprocess=ours)
    with pytest.raises(ValueError, match="allow='other_preprocess'"):
        model.load(path)
    assert model.step == 0
    model.allow = "other_preprocess"
    model.load(path)
    assert_close(model.params, trained.params)


@pytest.mark.parametrize(
    ("theirs", "ours"), [(scaled(255), scaled(255.0)), (augment, None), (None, augment)]
)
def test_a_preprocess_that_gives_the_same_inputs_in_inference_loads(theirs, ours, tmp_path):
    (trained, path), model = saved(tmp_path, preprocess=theirs), linear(preprocess=ours)
    model.load(path)
    assert_close(model.predict(X), trained.predict(X))


def test_load_weights_does_not_leave_the_preprocess_behind(tmp_path):
    _, path = saved(tmp_path, preprocess=scaled(255))
    with pytest.raises(ValueError, match="trained with preprocess="):
        linear().load_weights(path)


@pytest.mark.parametrize(
    "options", [{"ema": 0.9}, {"optimizer": optax.contrib.schedule_free_sgd(0.1)}]
)
def test_load_weights_takes_the_weights_that_predicted(options, tmp_path):
    (trained, path), model = saved(tmp_path, **options), linear()
    model.load_weights(path)
    assert_close(model.predict(X), trained.predict(X))
    assert np.abs(model.params["w"] - trained.params["w"]).max() > 1e-3


class Autoencoder(adapters.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(2), nn.Linear(4)

    def call(self, x):
        return self.decode(self.encode(x))

    def encode(self, x):
        return self.down(x)

    def decode(self, z):
        return self.up(z)


def test_another_method_skips_preprocess_only_for_inputs_of_another_kind():
    model = adapters.Model(Autoencoder(), preprocess=scaled(255))
    expected = model.predict(X)
    with pytest.raises(ValueError, match=r"skips preprocess.*allow='other_preprocess'"):
        model.predict(X, method="encode")
    model.allow = "other_preprocess"
    codes, model.allow = model.predict(X / 255, method="encode"), ()
    assert_close(model.predict(codes, method="decode"), expected)
