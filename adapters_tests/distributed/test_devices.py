"""Four simulated devices against one."""

import jax
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests.calling.test_batches import PARAMS, STREAM, network
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    batches,
    by_path,
    classifier,
    identity,
    points,
    same_bits,
    weights,
)
from adapters_tests.zoo import function

X, Y = points(43)
MESH = {"data": 2, "model": 2}
RULES = {"hidden/kernel": jax.P(None, "model"), "out/kernel": jax.P("model")}


def whole_state(model):
    """No public name shows where the optimizer's arrays lie."""
    return model._engine.state.share()  # noqa: SLF001


def outcome(model):
    history = model.fit(X, Y, batch_size=16, epochs=2, verbose=0).history
    return history, weights(model), model.predict(X[:16])


@pytest.mark.costly
def test_every_family_ends_like_one_device(family):
    expected = outcome(classifier(family, 0.3))
    for sharding in ("data", "fsdp"):
        assert_close(outcome(classifier(family, 0.3, sharding=sharding)), expected, 1e-4)


@pytest.mark.costly
def test_rules_by_path_with_every_option_end_like_one_device():
    options = {"ema": 0.9, "accumulate_steps": 2, "remat": True, "freeze": "out/bias"}
    explicit = jax.make_mesh((2, 2), tuple(MESH))
    model, plain = (
        classifier(function, 0.3, sharding=(explicit, RULES), **options),
        classifier(function, 0.3, **options),
    )
    assert_close(outcome(model), outcome(plain), 1e-4)
    assert_close(*(one.evaluate(batches(X, Y), verbose=0) for one in (model, plain)), 1e-4)
    state = by_path(whole_state(model))
    like_kernel = [leaf for path, leaf in state.items() if path.endswith("hidden/kernel")]
    assert [leaf.addressable_data(0).shape for leaf in like_kernel] == [(4, 4)] * 5


def test_fsdp_leaves_each_device_a_quarter_from_the_start():
    module = nn.Sequential(nn.Embedding(50, 64), nn.Flatten(), nn.Linear(64), nn.Linear(3))
    model = adapters.Model(module, "crossentropy", None, optax.adam(0.01), sharding="fsdp")
    tokens = np.arange(64).reshape(16, 4) % 50
    for act in (model.init, model.train_on_batch):
        act(tokens, Y[:16])
        state = whole_state(model)
        for tree in (state.params, state.opt_state):
            on_one = jax.tree.map(lambda leaf: leaf.addressable_data(3), tree)
            held, whole = (sum(a.nbytes for a in jax.tree.leaves(t)) for t in (on_one, tree))
            assert held / whole == pytest.approx(0.25, abs=0.01)


def test_many_steps_share_a_call_and_the_batch_is_split():
    seen = []

    def module(params, x):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return x @ params

    model = adapters.Model(
        module, "mse", None, optax.sgd(0.1), params=np.ones(4, "f4"), sharding="data"
    )
    assert "steps per compiled call" in model.inspect(X[:8], X[:8, 0]).plan
    model.init(X)
    seen.clear()
    model.fit(X[:40], X[:40, 0], batch_size=8, verbose=0)
    assert {sharding.shard_shape((8, 4)) for sharding in seen} == {(2, 4)}


def test_rows_that_do_not_divide_are_split_too_in_every_program():
    def module(params, x):
        jax.debug.inspect_array_sharding(x, callback=lambda s: seen.append(s.is_fully_replicated))
        return jax.nn.log_softmax(x @ params)  # This ending has its predictions checked.

    def outcome(**options):
        model = adapters.Model(module, "crossentropy", None, optax.sgd(0.1), **start, **options)
        model.init(X)
        seen.clear()
        history = model.fit(X, Y, batch_size=23, verbose=0).history
        return history, model.params, model.predict(X, batch_size=23), model.predict_on_batch(X[:7])

    seen, start = [], {"params": np.eye(4, 3, dtype="f4")}
    expected = outcome()
    assert_close(outcome(sharding="data"), expected)
    assert len(seen) >= 5 and not any(seen)


def test_a_short_batch_needs_no_more_memory_than_a_full_one():
    module = nn.Sequential(nn.Embedding(500, 8), nn.Linear(500))
    model = adapters.Model(module, "crossentropy", None, optax.sgd(0.1), sharding="data")
    tokens = (jax.ShapeDtypeStruct((rows, 16), "int32") for rows in (63, 64))
    short, full = (model.inspect(x, x).memory for x in tokens)
    assert short["arguments"] == full["arguments"]
    assert short["temporaries"] < 1.5 * full["temporaries"]


def test_five_rows_on_four_devices_are_not_padded():
    logits, model = np.eye(5, dtype="f4"), identity(metrics="accuracy", sharding="data")
    assert model.evaluate(logits, np.zeros(5, int), batch_size=4, verbose=0) == {"accuracy": 0.2}
    assert same_bits(model.predict(logits, batch_size=4), logits)


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ({"data": 3, "model": 2}, "needs 6 devices, but there are 4"),
        ((MESH, {"out/*": jax.P("model")}), r"'out/bias' of shape \(3,\) into \(2,\)"),
        ((MESH, {"norm/bias": jax.P(None, "model")}), r"'norm/bias' of shape \(8,\)"),
        ((MESH, {"out/*": jax.P("tensor")}), "axis 'tensor'"),
        ((MESH, {"dense/*": jax.P()}), "matches nothing"),
    ],
)
def test_a_sharding_that_cannot_work_is_named(sharding, message):
    with pytest.raises(ValueError, match=message):
        classifier(function, sharding=sharding).init(X)


def test_a_sharded_run_resumes_and_its_save_opens_anywhere(tmp_path):
    def make(sharding):
        return classifier(function, 0.3, sharding=sharding)

    def fit(model, *callbacks, **options):
        best = adapters.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
        return model.fit(
            X[:40],
            Y[:40],
            batch_size=8,
            epochs=3,
            verbose=0,
            callbacks=[best, *callbacks],
            **options,
        ).history

    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 4}
    with pytest.raises(Crash):
        fit(make("fsdp"), CrashAt(1, 4), **saving)
    resumed, unbroken = make("fsdp"), make("fsdp")
    assert fit(resumed, **saving) == fit(unbroken)
    assert same_bits(weights(resumed), weights(unbroken))

    resumed.save(tmp_path / "final")
    for sharding in (None, (MESH, RULES)):
        loaded = make(sharding)
        loaded.load(tmp_path / "final")
        assert same_bits(weights(loaded), weights(resumed))
    resumed.export(tmp_path / "f")
    served = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    assert_close(served.call(X[:3]), resumed.to_module()(X[:3]))


@pytest.mark.costly
def test_many_split_arrays_save_without_a_deadlock(tmp_path):
    """A deadlock makes XLA abort the process after 40 seconds."""

    def make():
        module = nn.Sequential(*(nn.Linear(64) for _ in range(12)))
        return adapters.Model(module, "mse", None, optax.adam(0.01), sharding="fsdp")

    model, loaded, x = make(), make(), np.ones((32, 64), "f4")
    model.fit(x, x, epochs=2, checkpoint_dir=tmp_path / "run", verbose=0)
    for _ in range(3):
        model.save(tmp_path / "model")
    loaded.load(tmp_path / "model")
    assert same_bits(weights(loaded), weights(model))


def test_many_single_steps_run_without_a_deadlock():
    """On a CPU, a convolution's steps get a call each."""
    x = np.random.default_rng(0).normal(size=(4000, 4, 4, 1)).astype("f4")

    def trained(sharding):
        module = nn.Sequential(nn.Conv(4, (3, 3)), nn.Flatten(), nn.Linear(4))
        model = adapters.Model(module, "mse", None, optax.adam(0.001), sharding=sharding)
        model.fit(x, x[:, 0, :, 0], batch_size=8, epochs=2, verbose=0)
        return model.params

    assert_close(trained("fsdp"), trained(None), 1e-4)


def test_graphs_train_and_predict_as_on_one_device():
    one, many = (
        adapters.Model(network, "crossentropy", None, optax.sgd(0.1), params=PARAMS, sharding=how)
        for how in (None, "data")
    )
    logs = [model.fit(STREAM, verbose=0).history for model in (one, many)]
    assert_close(*logs)
    assert_close(one.predict(STREAM), many.predict(STREAM, seed=1))


@pytest.mark.costly
def test_lora_follows_the_rules_for_its_matrices_and_its_save_fits_any_devices(tmp_path):
    def tuned(**options):
        module = adapters.lora(function.classifier(), "*/kernel", rank=3)
        options |= {"ema": 0.9, "inference": "*"}
        return adapters.Model(module, "crossentropy", None, optax.adam(0.01), **options)

    model, loaded = tuned(sharding=(MESH, RULES)), tuned()
    assert_close(outcome(model), outcome(tuned()), 1e-4)
    kernel = model.params["hidden"]["kernel"]
    assert kernel.addressable_data(0).shape == (4, 4)
    assert model.ema_params["hidden"]["kernel"] is kernel
    model.save(tmp_path / "small", trainable_only=True)
    loaded.load(tmp_path / "small")
    assert same_bits(weights(loaded), weights(model))
