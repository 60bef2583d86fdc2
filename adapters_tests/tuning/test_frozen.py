"""Frozen weights are held once, written once, and known by their checksums."""

import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import adapters
from adapters.callbacks import EarlyStopping
from adapters_tests.storage.helpers import flip
from adapters_tests.tools import ROOT, assert_close, classifier, points, same_bits, weights
from adapters_tests.zoo import frozen_body

X, Y = points(16)
FIXTURES = ROOT / "adapters_tests" / "fixtures"
BIG = jnp.asarray(np.random.default_rng(0).normal(size=(4, 20_000)) / 100, jnp.bfloat16)


def net(params, x):
    return (x @ params["big"])[:, :4] @ params["head"]


def make(big=BIG, **options):
    params = {"big": big, "head": jnp.ones(4)}
    options = {"freeze": "big", "optimizer": optax.adam(0.1), "ema": 0.5} | options
    return adapters.Model(net, "mse", params=params, **options)


def fit(model, epochs, **more):
    best = EarlyStopping("loss", patience=9, restore_best_weights=True)
    model.fit(X, X[:, 0], batch_size=6, epochs=epochs, callbacks=[best], verbose=0, **more)
    return model


def test_the_array_that_was_given_is_the_only_one(tmp_path):
    model = fit(make(accumulate_steps=2), 2, checkpoint_dir=tmp_path)
    assert model.params["big"] is BIG and model.ema_params["big"] is BIG
    resumed = fit(make(accumulate_steps=2), 3, checkpoint_dir=tmp_path)
    assert resumed.params["big"] is BIG and resumed.ema_params["big"] is BIG
    assert model.inspect(X, X[:, 0]).memory["arguments"] < 1.1 * BIG.nbytes
    assert 1 < sum(p.stat().st_size for p in tmp_path.rglob("*.safetensors")) / BIG.nbytes < 1.2


def test_the_average_of_a_weight_that_is_frozen_later_goes_on_moving():
    model = make(freeze=None)
    model.train_on_batch(X, X[:, 0])
    model.freeze = "head"
    weight, average = model.params["head"], model.ema_params["head"]
    model.train_on_batch(X, X[:, 0])
    assert not same_bits(weight, average)
    assert_close(model.ema_params["head"], (weight + average) / 2)


def test_the_average_of_a_weight_that_thaws_is_float32():
    model = make()
    model.train_on_batch(X, X[:, 0])
    model.freeze = None
    model.train_on_batch(X, X[:, 0])
    halfway = (model.params["big"].astype("f") + BIG.astype("f")) / 2
    assert_close(model.ema_params["big"], halfway, atol=1e-7)


def test_a_checkpoint_brings_its_frozen_weights_or_takes_the_models_own(tmp_path):
    run, expected = tmp_path / "run", weights(fit(make(), 2))
    first = fit(make(), 1, checkpoint_dir=run)
    [checkpoint], [frozen] = run.glob("checkpoint-*"), run.glob("adapters.frozen/*")
    for load in ("load", "load_weights"):
        other = make(0 * BIG)
        getattr(other, load)(checkpoint)
        assert same_bits(weights(other)[:3], weights(first)[:3])

    flip(frozen)
    with pytest.raises(adapters.DamagedFileError, match="checksum"):
        fit(make(0 * BIG), 2, checkpoint_dir=run)
    assert same_bits(weights(fit(make(), 2, checkpoint_dir=run)), expected)
    assert same_bits(weights(fit(make(0 * BIG), 2, checkpoint_dir=run)), expected)  # Mended.

    shutil.rmtree(frozen.parent)
    with pytest.raises(ValueError, match=r"adapters\.frozen.*which is missing.*'big'"):
        make(0 * BIG).load(checkpoint)


def test_frozen_weights_that_no_checkpoint_needs_are_deleted(tmp_path):
    model = make()

    def change(epoch, logs):
        model.params = model.params | {"big": BIG * min(epoch, 2)}

    hook = adapters.callbacks.LambdaCallback(on_epoch_begin=change)
    model.fit(X, X[:, 0], epochs=4, callbacks=[hook], checkpoint_dir=tmp_path, verbose=0)
    kept = [safetensors.numpy.load_file(p)["params/big"] for p in tmp_path.glob("*.frozen/*")]
    assert same_bits(sorted(kept, key=lambda a: abs(a.astype("f")).sum()), [BIG, 2 * BIG])


@pytest.mark.costly
def test_a_save_of_what_trains_restores_all(family, tmp_path):
    model = classifier(family, ema=0.9, **frozen_body(family))
    model.train_on_batch(X, Y)
    model.save(tmp_path / "small", trainable_only=True)
    sizes = {a.size for a in safetensors.numpy.load_file(tmp_path / "small").values()}
    assert sizes == {8 * 3, 3, 2, 1}  # The last layer, the key, and counts.
    for load in ("load", "load_weights"):
        other = classifier(family, ema=0.9, **frozen_body(family))
        getattr(other, load)(tmp_path / "small")
        assert same_bits(weights(other)[:3], weights(model)[:3])


@pytest.mark.parametrize("load", ["load", "load_weights"])
def test_it_does_not_load_onto_other_frozen_weights(load, tmp_path):
    fit(make(), 1).save(tmp_path / "small", trainable_only=True)
    other = make(BIG.at[3, -1].add(1))
    other.init(X)
    before = weights(other)
    with pytest.raises(ValueError, match=r"trainable_only=True.*checksums differ at 'big'"):
        getattr(other, load)(tmp_path / "small")
    assert same_bits(weights(other), before)


@pytest.mark.parametrize("load", ["load", "load_weights"])
def test_factors_load_with_their_own_alpha_alone(load, tmp_path):
    def tuned(alpha, **more):
        module = adapters.lora(net, "big", rank=1, alpha=alpha)
        return adapters.Model(module, params={"big": BIG, "head": jnp.ones(4)}, **more)

    model = fit(tuned(4, loss="mse", optimizer=optax.sgd(0.1)), 1)
    model.save(tmp_path / "small", trainable_only=True)
    getattr(served := tuned(4), load)(tmp_path / "small")
    assert same_bits(served.params, model.params)
    with pytest.raises(ValueError, match=r"alpha=4\.0, but this model has rank=1 and alpha=1\.0"):
        getattr(tuned(None), load)(tmp_path / "small")


def test_a_model_without_an_average_takes_the_one_that_was_saved(tmp_path):
    model = make()
    model.train_on_batch(X, X[:, 0])
    model.save(tmp_path / "f")
    (other := make(ema=None)).load_weights(tmp_path / "f")
    assert same_bits(other.params, model.ema_params)


def test_the_first_release_kept_a_float32_average_of_frozen_weights():
    path = FIXTURES / "v1-frozen-average.safetensors"
    model, arrays = make(0 * BIG[:, :4]), safetensors.numpy.load_file(path)
    model.load(path)
    assert same_bits(model.ema_params, [BIG[:, :4], arrays["ema_params/head"]])
    assert arrays["ema_params/big"].dtype == np.float32 and model.step == 1


def test_a_run_that_keeps_its_frozen_weights_apart_goes_on_resuming(tmp_path):
    shutil.copytree(FIXTURES / "v1-frozen-run", tmp_path / "run")
    resumed = fit(make(0 * BIG[:, :4]), 2, checkpoint_dir=tmp_path / "run")
    assert_close(weights(resumed), weights(fit(make(BIG[:, :4]), 2)))
