import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import Crash, CrashAt, assert_close, by_path, points, same_bits, weights
from adapters_tests.tuning.merged_form import KEY, factors_of, merged, with_random_b
from adapters_tests.zoo import by_batch, frozen_body, function

X, Y = points(16)


def tuned(module, paths="*", train=(), **options):
    options = {"loss": "crossentropy", "optimizer": optax.adamw(0.02)} | options
    return adapters.Model(adapters.lora(module, paths, rank=2, train=train), **options)


@pytest.mark.costly
def test_a_step_follows_the_merged_form_and_moves_only_the_factors(family):
    plain = adapters.Model(family.classifier())
    expected = plain.predict(X)
    own, states = plain.params, plain.states
    adapter = adapters.lora(family.classifier(), "*", rank=2, alpha=6)
    inference = frozen_body(family)["inference"]
    model = adapters.Model(adapter, "crossentropy", optimizer=optax.sgd(1.0), inference=inference)
    assert_close(model.predict(X), expected)
    model.params = with_random_b(model.params)
    before = factors_of(model.params)
    assert len(before) >= 4

    def loss(factors):
        # Haiku's scales have two axes, so they get factors and their layer is not frozen.
        mode = any("scale" in path for path in factors)
        call = adapters.adapt(family.classifier()).apply(merged(own, factors, 3), states, mode, KEY)
        return optax.softmax_cross_entropy_with_integer_labels(call(X).preds, Y).mean()

    model.train_on_batch(X, Y)
    moves = jax.tree.map(jnp.subtract, before, factors_of(model.params))
    assert_close(moves, jax.jit(jax.grad(loss))(before))
    after = by_path(model.params)
    assert same_bits([after[path] for path in by_path(own)], own)
    assert_close(family.call_native(model.to_module(), X), model.predict(X))


def test_what_train_selects_trains_and_frozen_layers_keep_their_statistics():
    model = tuned(function.classifier(), "hidden", train="out/bias", inference="*")
    model.init(X)
    before, states = by_path(model.params), model.states
    model.fit(X, Y, epochs=2, verbose=0)
    moved = {p for p, a in by_path(model.params).items() if not same_bits(a, before[p])}
    assert moved == {"hidden/kernel/lora_a", "hidden/kernel/lora_b", "out/bias"}
    assert same_bits(model.states, states) and model.params["out"]["bias"].any()
    kinds = dict(re.findall(r"(?m)^(\S+) +(frozen|trainable) +\(", model.summary(X)))
    assert {path for path, kind in kinds.items() if kind == "trainable"} == moved
    model.freeze = "hidden"
    assert set(by_path(model.opt_state)) == {"0/count", "0/mu/out/bias", "0/nu/out/bias"}


def test_the_seed_decides_the_factors():
    def first(seed):
        model = tuned(function.linear, loss="mse", params={"w": np.ones((4, 3))}, seed=seed)
        model.init(X)
        return model.params["w/lora_a"]

    assert same_bits(first(1), first(1)) and not same_bits(first(1), first(2))


def test_a_base_in_bfloat16_has_factors_and_averages_of_them_in_float32():
    w = jnp.asarray(X[:4, :3], jnp.bfloat16)
    options = {"loss": "mse", "ema": 0.5, "optimizer": optax.sgd(0.1)}
    narrow, wide = (tuned(function.linear, params={"w": a}, **options) for a in (w, w.astype("f")))
    for model in (narrow, wide):
        model.fit(X, X[:, :3], epochs=3, verbose=0)
    assert_close(factors_of(narrow.ema_params), factors_of(wide.ema_params))
    assert same_bits(narrow.params["w"], w) and narrow.to_module().params["w"].dtype == w.dtype
    assert narrow.ema_params["w"] is narrow.params["w"]


@pytest.mark.bits
@pytest.mark.costly
def test_it_resumes_to_the_same_bits_with_every_option(family, tmp_path):
    def fit(**more):
        options = {"ema": 0.9, "accumulate_steps": 3, "precision": "bfloat16", "remat": True}
        model = tuned(family.classifier(0.2), **options, allow=by_batch(family))
        model.fit(X, Y, batch_size=4, epochs=2, verbose=0, **more)
        return model

    with pytest.raises(Crash):
        fit(checkpoint_dir=tmp_path, callbacks=[CrashAt(1, 1)])
    resumed = fit(checkpoint_dir=tmp_path)
    assert same_bits(weights(resumed), weights(fit()))
    assert all(factor.any() for factor in factors_of(resumed.ema_params).values())


@pytest.mark.costly
def test_a_loss_that_borrows_the_module_trains_the_factors(family):
    def loss(module, x, y):
        batched = jax.vmap(module) if family.__name__.endswith("equinox") else module
        return (batched(x) - y) ** 2

    def trained(loss):
        model = tuned(family.custom(lambda self, x: self.dense(x)), loss=loss)
        model.fit(X, -X, epochs=3, verbose=0)
        return model.params

    assert_close(trained(loss), trained("mse"))


def test_a_stage_of_a_chain_may_have_factors_or_the_whole_chain():
    def trained(module):
        model = adapters.Model(module, "crossentropy", optimizer=optax.sgd(0.1), inference="a")
        model.train_on_batch(X, Y)
        return sorted(by_path(model.params)), model.params["a"]["out"]["kernel"]

    whole = trained(adapters.lora(adapters.chain(a=function.classifier()), "a/out"))
    stage = trained(adapters.chain(a=adapters.lora(function.classifier(), "out")))
    assert whole[0] == stage[0] and "a/out/kernel/lora_b" in whole[0]
    assert same_bits(whole[1], stage[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": "hiden/kernel"}, "selects no matrix. Did you mean 'hidden/kernel'"),
        ({"paths": ["out", "norm"]}, "'norm' selects no matrix, only 'norm/bias'"),
        ({"paths": "kernel"}, r"selects no matrix. Did you mean '\*/kernel'"),
        ({"train": "bias"}, r"matches nothing. Did you mean '\*/bias'"),
        ({"paths": []}, "paths is empty"),
        ({"rank": 0}, "rank must be an integer of at least 1"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"train": "head"}, "train pattern 'head' matches nothing"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        adapters.Model(adapters.lora(function.classifier(), **{"paths": "*"} | arguments)).init(X)


def test_a_save_that_was_tuned_otherwise_is_refused_with_the_line_to_type(tmp_path):
    plain, model = adapters.Model(function.classifier()), tuned(function.classifier(), train="out")
    for one, name in ((plain, "base"), (model, "tuned")):
        one.init(X)
        one.save(tmp_path / name)
    with pytest.raises(ValueError, match=r"without LoRA.*model\.load_weights\(path\)"):
        model.load(tmp_path / "base")
    with pytest.raises(ValueError, match=r"adapters\.lora\(module, paths, rank=2, alpha=2"):
        plain.load(tmp_path / "tuned")
    with pytest.raises(ValueError, match=r"this model: 'out/bias', 'out/kernel'\..*same train="):
        tuned(function.classifier()).load(tmp_path / "tuned")
