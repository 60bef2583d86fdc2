"""One model, used inside and outside `jax.enable_x64`."""

import copy

import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, enable_x64, linear, points, same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, _ = points(32)
T = X[:, 0] * 2
FINE = 1 + 1e-12


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "accumulate_steps": 2, "ema": 0.9}])
def test_32_bit_weights_go_on_either_way(first, options):
    model, plain = linear(**options), linear(**options)
    for is_on in (first, not first, first):
        for one, setting in ((model, is_on), (plain, False)):
            with enable_x64(setting):
                one.fit(X, T, sample_weight=abs(T), batch_size=8, verbose=0)
                one.train_on_batch(X[:8], T[:8])
        expected = plain.evaluate(X, T, verbose=0), plain.predict(X)
        with enable_x64(not is_on):
            assert_close((model.evaluate(X, T, verbose=0), model.predict(X)), expected)
    assert_close(model.params, plain.params)


def wide():
    optimizer = optax.inject_hyperparams(optax.sgd)(0.0)
    return adapters.Model(
        lambda params, x: x @ params, "mse", None, optimizer, params=np.full(4, FINE)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.fit(X, T, verbose=0),
        lambda model: model.evaluate(X, T, verbose=0),
        lambda model: model.predict(X),
        lambda model: copy.deepcopy(model).predict(X),
        lambda model: setattr(model, "learning_rate", 0.1),
        lambda model: setattr(model, "optimizer", "adam"),
    ],
)
def test_64_bit_weights_are_refused_outside_and_stay_whole(call):
    with enable_x64(True):
        model = wide()
        model.fit(X, T, verbose=0)
        before = model.predict(X)
    with pytest.raises(ValueError, match=r"64 bits.*with jax.enable_x64\(True\)"):
        call(model)
    with enable_x64(True):
        model.fit(X, T, verbose=0)
        assert same_bits(model.predict(X), before)


def test_a_save_takes_64_bit_weights_to_either_setting(tmp_path):
    with enable_x64(True):
        model = wide()
        model.fit(X, T, verbose=0)
    model.save(tmp_path / "f")
    narrow = wide()
    narrow.load_weights(tmp_path / "f")
    assert_close(narrow.predict(X), X.sum(1))
    with enable_x64(True):
        again = wide()
        again.load_weights(tmp_path / "f")
    assert np.asarray(again.params).tolist() == [FINE] * 4


@pytest.mark.bits
@pytest.mark.costly
def test_an_ensemble_keeps_its_64_bits_too():
    with enable_x64(True):
        many = adapters.Ensemble(lambda seed: wide(), seed=range(2))
        many.fit(X, T, verbose=0)
    with pytest.raises(ValueError, match="64 bits"):
        many.fit(X, T, verbose=0)
    assert np.asarray(many[1].params).tolist() == [FINE] * 4
