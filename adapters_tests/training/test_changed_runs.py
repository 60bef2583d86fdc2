"""A folder resumes its own run whatever varies by chance, and another only if that is allowed."""

import copy
import itertools
import json
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks, nn
from adapters_tests import zoo
from adapters_tests.tools import (
    ROOT,
    Crash,
    CrashAt,
    assert_close,
    batches,
    classifier,
    linear,
    points,
    same_bits,
)

X, Y = points(48)
T = X @ np.float32([1, -2, 3, 0])
PLAIN = {"batch_size": 8, "shuffle": False, "verbose": 0}
INJECTED = optax.inject_hyperparams(optax.sgd)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def descended(w, data, rate=0.1):
    for x, y in data:
        w = w - rate * 2 * x.T @ (x @ w - y) / len(x)
    return w


def halving():
    return callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=1e9)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def drawn(**options):
    """A model whose starting weights differ each time."""
    params = {name: np.random.default_rng().normal(size=4).astype("f4") for name in "wv"}
    module, sgd = lambda params, x: x @ (params["w"] + params["v"]), optax.sgd(0.1)
    return adapters.Model(module, "mse", None, sgd, params=params, **options)


@pytest.fixture
def saving(tmp_path):
    return PLAIN | {"checkpoint_dir": tmp_path / "run"}


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: [batches(x, y, size=8)]])
def test_another_fold_is_refused_with_nothing_changed(form, saving, tmp_path):
    linear().fit(*form(X[:24], T[:24]), **saving)
    model, before = linear(), files(tmp_path)
    with pytest.raises(ValueError, match=r"other data, which differs in .*x and .*'changed_run'"):
        model.fit(*form(X[24:], T[24:]), epochs=5, **saving)
    assert files(tmp_path) == before
    assert (model.step, model.history) == (0, None)


@pytest.mark.parametrize("sgd", [optax.sgd, INJECTED])
def test_an_allowed_rate_applies_and_needs_no_allow_afterwards(sgd, saving):
    linear(optimizer=sgd(0.1)).fit(X, T, **saving)
    with pytest.raises(ValueError, match=r"learning.rate.*0\.1.*0\.01"):
        linear(optimizer=sgd(0.01)).fit(X, T, epochs=2, **saving)
    linear(optimizer=sgd(0.01), allow="changed_run").fit(X, T, epochs=2, **saving)
    (model := linear(optimizer=sgd(0.01))).fit(X, T, epochs=3, **saving)
    data = batches(X, T, size=8)
    assert_close(model.params["w"], descended(descended(np.ones(4), data), data * 2, 0.01))


def test_a_callbacks_rate_stays_until_the_user_assigns_one(saving):
    linear(optimizer=INJECTED(0.1)).fit(X, T, epochs=2, callbacks=[halving()], **saving)
    model = linear(optimizer=INJECTED(0.1), allow="changed_run")
    model.fit(X, -T, epochs=3, **saving)
    model.allow = ()
    model.fit(X, -T, epochs=4, **saving)
    assert model.learning_rate == pytest.approx(0.05)
    model.learning_rate = 0.1
    with pytest.raises(ValueError, match=r"learning_rate was 0\.05, and is now 0\.1"):
        model.fit(X, -T, epochs=5, **saving)
    model.allow = "changed_run"
    assert model.fit(X, -T, epochs=5, **saving).history["learning_rate"][-1] == pytest.approx(0.1)


def test_an_allowed_kind_of_optimizer_starts_afresh_from_the_checkpoint(saving):
    linear("mae", optimizer=optax.adam(0.1)).fit(X, T, **saving)
    (first := linear("mae", optimizer=optax.adam(0.1))).fit(X, T, **PLAIN)
    (model := linear(allow="changed_run")).fit(X, T, epochs=2, **saving)
    assert_close(model.params["w"], descended(first.params["w"], batches(X, T, size=8)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"ema": 0.5}),
        ({}, {"accumulate_steps": 2}),
        ({"accumulate_steps": 4}, {"accumulate_steps": 2}),
    ],
)
def test_an_allowed_option_leaves_the_optimizer_its_state(before, after, saving):
    with pytest.raises(Crash):
        linear(optimizer=optax.adam(0.1), **before).fit(
            X, T, epochs=2, callbacks=[CrashAt(1, 3)], **saving
        )
    model = linear(optimizer=optax.adam(0.1), allow="changed_run", **after)
    model.fit(X, T, epochs=2, **saving)
    assert model.opt_state[0].count == model.step == (4 if before else 12 if "ema" in after else 11)


def test_a_setting_is_noticed_though_the_optimizer_has_that_number_elsewhere(saving):
    linear(optimizer=optax.adamw(0.01, weight_decay=0.1)).fit(X, T, **saving)
    with pytest.raises(ValueError, match="the optimizer"):
        linear(optimizer=optax.adamw(0.01, weight_decay=0.001)).fit(X, T, **saving)


def test_loaded_weights_are_compared_and_drawn_ones_are_not(saving):
    def run(value, epochs):
        model = drawn(freeze="v")
        if value is not None:
            model.load_weights({"w": np.full(4, value, "f4")}, strict=False)
        model.fit(X, T, epochs=epochs, **saving)
        return model

    first = run(1, epochs=1)
    for value in (2, None):
        with pytest.raises(ValueError, match="began with loaded weights"):
            run(value, epochs=2)
    assert same_bits(run(1, epochs=1).params, first.params)


def test_a_model_goes_on_in_its_own_folder(saving, tmp_path):
    model, stop = drawn(), callbacks.EarlyStopping("loss", min_delta=1e9, restore_best_weights=True)
    model.load_weights({"w": np.ones(4, "f4")}, strict=False)
    model.fit(X, T, epochs=4, callbacks=[stop], **saving)
    with pytest.raises(Crash):
        model.fit(X, T, epochs=5, callbacks=[CrashAt(3, 2)], **saving)
    model = copy.deepcopy(model)
    model.fit(X, T, epochs=5, **saving)
    model.save(tmp_path / "last")
    (loaded := drawn()).load(tmp_path / "last")
    assert loaded.fit(X, T, epochs=6, **saving).epoch == list(range(6))
    (again := drawn()).load_weights({"w": np.ones(4, "f4")}, strict=False)
    assert again.fit(X, T, epochs=7, **saving).epoch == list(range(7))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda model: model.fit(X, T, **PLAIN), "at step 18, and would go back to step 12"),
        (lambda model: model.train_on_batch(X, T), "at step 13, and would go back"),
        (lambda model: setattr(model, "params", {"w": X[0]}), "not as that run began or ended"),
        (lambda model: model.load_weights({"w": X[0]}), "not as that run began or ended"),
    ],
)
def test_what_a_model_got_since_its_checkpoint_is_not_replaced(change, said, saving):
    (model := linear()).fit(X, T, epochs=2, **saving)
    change(model)
    before, model.allow = model.params, "changed_run" if "go back" in said else ()
    with pytest.raises(ValueError, match=said):
        model.fit(X, T, epochs=9, **saving)
    assert same_bits(model.params, before)


def test_a_script_that_warms_up_first_resumes_and_another_trained_model_does_not(saving):
    def run(warm_up, epochs):
        (model := drawn()).fit(X, T, epochs=warm_up, **PLAIN)
        model.fit(X, T, epochs=epochs, **saving)
        return model.step

    assert (run(1, epochs=3), run(1, epochs=4)) == (24, 30)
    with pytest.raises(ValueError, match="at step 12, is not as that run began or ended"):
        run(2, epochs=5)


def test_every_family_resumes_with_other_metrics_and_options(family, saving):
    model = classifier(family, 0.3)
    for epochs in (1, 2):
        model.fit(X, Y, epochs=epochs, **saving)
    for epochs, options in enumerate([{}, {"on_nonfinite": "skip"}, {"remat": True}], 3):
        model = classifier(family, 0.3, steps_per_execution=2, **options)
        model.metrics = ["grad_norm"]
        assert len(model.fit(X, Y, epochs=epochs, **saving).epoch) == epochs


def test_chance_and_rounding_in_a_step_are_no_change(saving):
    def run(seed, scale, rows, epochs):
        def loss(y_true, y_pred):
            key = jax.random.fold_in(jax.random.key(seed), seed)
            return (y_true - y_pred + 0 * jax.random.normal(key)) ** 2 * jnp.sum(X[0] ** 2 * scale)

        def stream():
            order = np.random.default_rng().permutation(48)
            return iter(batches(X[order], T[order], size=rows))

        return linear(loss).fit(stream, epochs=epochs, **saving).epoch

    scale = np.float32([0.1, 0.2, 0.3, 0.4])
    run(1, scale, 8, epochs=1)
    assert run(2, np.nextafter(scale, 1), 8, epochs=2) == [0, 1]
    with pytest.raises(ValueError, match="the loss 'loss'"):
        run(2, scale[::-1], 8, epochs=3)
    assert run(3, scale, 6, epochs=3) == [0, 1, 2]


def test_other_batch_shapes_are_no_change_to_a_line_search(saving):
    for epochs, rows in enumerate((16, 12), 1):
        data = iter(batches(X, T, size=rows) * 4)
        model = linear(optimizer=optax.lbfgs())
        model.fit(data, epochs=epochs, steps_per_epoch=2, **saving)
    assert model.step == 4


SCRIPT = """
import sys, numpy as np, optax, adapters
from adapters import nn
x = np.float32(np.arange(32).reshape(8, 4)) / 32
losses = {name: name for name in {"mse", "mae", "huber"}}
model = adapters.Model(nn.Linear(4), losses, None, optax.adam(0.1), freeze={"bias"})
options = {"max_steps": int(sys.argv[1]), "checkpoint_dir": sys.argv[2]}
print(model.fit(x, x, batch_size=2, verbose=0, **options).epoch)
"""


@pytest.mark.costly
def test_the_order_of_a_set_is_no_change(tmp_path):
    for seed, steps in enumerate((3, 6, 9)):
        command = [sys.executable, "-c", SCRIPT, str(steps), tmp_path]
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        printed = subprocess.check_output(command, cwd=ROOT, env=env)
    assert json.loads(printed) == [0, 1, 2]


SMALL = batches(X[:16], T[:16], size=8)


@pytest.mark.parametrize("steps", [12, 10])
@pytest.mark.parametrize("before", [(X, T), [batches(X, T, size=8)]])
@pytest.mark.parametrize("after", [(X[:16], T[:16]), [SMALL], [SMALL * 4], None])
def test_an_allowed_run_begins_other_data_at_its_first_batch(steps, before, after, saving):
    (first := linear()).fit(*before, max_steps=steps, **saving)
    model = linear(allow="changed_run")
    if after is None and len(before) == 1:
        after = [itertools.cycle(SMALL)]
    history = model.fit(*after or [lambda: iter(SMALL)], max_steps=steps + 4, **saving)
    assert_close(model.params["w"], descended(first.params["w"], SMALL * 2))
    assert history.epoch == list(range(len(history.epoch)))


def test_a_stream_that_ends_before_the_checkpoint_is_another(saving):
    linear().fit(lambda: iter(SMALL * 3), max_steps=5, **saving)
    with pytest.raises(ValueError, match="past this data's end"):
        linear().fit(lambda: iter(SMALL), max_steps=7, **saving)
    (model := linear(allow="changed_run")).fit(lambda: iter(SMALL), max_steps=7, **saving)
    assert_close(model.params["w"], descended(np.ones(4), [*(SMALL * 3)[:5], *SMALL]))


@pytest.mark.parametrize("steps", [4, 6])
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 3}])
def test_other_metrics_within_an_epoch_change_no_weight(steps, options, saving):
    linear(metrics=["mae"]).fit(X, T, max_steps=steps, **saving, **options)
    model, unbroken = linear(metrics=["rmse"], on_nonfinite="skip"), linear(metrics=["rmse"])
    history = model.fit(X, T, max_steps=12, **saving, **options).history
    expected = unbroken.fit(X, T, max_steps=12, **PLAIN, **options).history
    assert_close(model.params, unbroken.params)
    assert history["rmse"][-1] == pytest.approx(expected["rmse"][-1], rel=1e-4)
    assert not any(history["skipped_steps"])


def test_only_its_own_folder_lets_max_steps_be_reached_already(saving, tmp_path):
    (model := linear()).fit(X, T, max_steps=9, **saving)
    for steps in (9, 5):
        (again := linear()).fit(X, T, max_steps=steps, **saving)
        assert same_bits(again.params, model.params)
    with pytest.raises(ValueError, match="train nothing"):
        model.fit(X, T, max_steps=9, **PLAIN, checkpoint_dir=tmp_path / "new")


def test_a_slow_replay_says_so_and_keeps_the_order(saving, monkeypatch, capsys):
    def run(epochs, **options):
        random = np.random.default_rng(0)
        model = linear()
        model.fit(lambda: (SMALL[i] for i in random.integers(2, size=5)), epochs=epochs, **options)
        return model.params

    monkeypatch.setattr(time, "monotonic", itertools.count(time.monotonic(), 20).__next__)
    run(3, **saving)
    assert same_bits(run(5, **saving | {"verbose": 2}), run(5, verbose=0))
    assert capsys.readouterr().out.count("Reading the data again") == 1


def test_an_ensemble_goes_on_in_its_folder_and_takes_allowed_rates(saving):
    def many(*rates, **options):
        return adapters.Ensemble(
            lambda rate: linear(optimizer=INJECTED(rate), **options), rate=rates
        )

    live = many(0.1, 0.2)
    for epochs in (2, 3):
        live.fit(X, T, epochs=epochs, callbacks=[halving()], **saving)
    with pytest.raises(ValueError, match="the ensemble's rate was"):
        many(0.3, 0.4).fit(X, T, epochs=4, **saving)
    history = many(0.3, 0.4, allow="changed_run").fit(X, T, epochs=4, **saving).history
    assert history["learning_rate"][-1] == pytest.approx([0.3, 0.4])


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(("rate", "expected"), [(0.1, 0.025), (0.01, 0.01)])
def test_load_keeps_a_new_rate_and_else_takes_the_saved_one(built, rate, expected, tmp_path):
    trained, model = linear(optimizer=INJECTED(0.1)), linear(optimizer=INJECTED(rate))
    trained.fit(X, T, epochs=3, callbacks=[halving()], **PLAIN)
    trained.save(tmp_path / "model")
    if built:
        model.init(X)
    model.load(tmp_path / "model")
    model.fit(X, T, **PLAIN)
    assert_close(model.params["w"], descended(trained.params["w"], batches(X, T, size=8), expected))


def test_load_tells_a_callbacks_rate_from_the_users(tmp_path):
    model, keep = linear(optimizer="sgd"), callbacks.ModelCheckpoint(tmp_path / "{epoch}")
    model.fit(X, T, epochs=4, callbacks=[halving(), keep], **PLAIN)
    model.load(tmp_path / "2")
    assert model.learning_rate == pytest.approx(0.005)
    for rate in (0.01, 0.3):
        model.learning_rate = rate
        model.load(tmp_path / "3")
        assert model.learning_rate == pytest.approx(rate)
    model.save(tmp_path / "assigned")
    (same := linear(optimizer="sgd")).load(tmp_path / "assigned")
    assert same.learning_rate == pytest.approx(0.3)


def compiled(rate, **options):
    import keras

    net = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    net.compile(keras.optimizers.Adam(rate), "mse", **options)
    return net


@pytest.mark.backend("keras")
def test_a_compiled_keras_model_follows_the_same_rules_for_its_rate(saving, tmp_path):
    model = adapters.Model(net := compiled(0.1))
    model.fit(X, T, epochs=2, callbacks=[halving()], **saving)
    model.save(tmp_path / "model")
    for rate, assigned, expected in [(0.1, None, 0.05), (0.2, None, 0.2), (0.1, 0.3, 0.3)]:
        loaded = adapters.Model(other := compiled(rate))
        if assigned:
            other.optimizer.learning_rate = assigned
        loaded.load(tmp_path / "model")
        assert loaded.fit(X, T, **PLAIN).history["learning_rate"] == pytest.approx([expected])
        assert float(other.optimizer.learning_rate) == pytest.approx(expected)

    model.fit(X, T, epochs=3, **saving)
    adapters.Model(net).fit(X, T, epochs=4, **saving)
    history = adapters.Model(compiled(0.1, metrics=["mae"])).fit(X, T, epochs=5, **saving).history
    assert history["learning_rate"][-1] == pytest.approx(0.05)
    with pytest.raises(ValueError, match=r"learning_rate was 0\.1, and is now 0\.2"):
        adapters.Model(compiled(0.2)).fit(X, T, epochs=6, **saving)
    adapters.Model(net := compiled(0.2), allow="changed_run").fit(X, T, epochs=6, **saving)
    assert float(net.optimizer.learning_rate) == pytest.approx(0.2)


@pytest.mark.backend("keras")
def test_a_keras_model_that_is_wrapped_again_is_not_set_back(saving):
    adapters.Model(net := compiled(0.1)).fit(X, T, **saving)
    adapters.Model(net).fit(X, T, epochs=2, **PLAIN)
    with pytest.raises(ValueError, match="would go back"):
        adapters.Model(net).fit(X, T, epochs=2, **saving)


def calls_module(apply, params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), y)


@pytest.mark.parametrize("how", ["load", "load_weights"])
@pytest.mark.parametrize("loss", ["crossentropy", calls_module])
@pytest.mark.parametrize("options", [{}, {"ema": 0.5}])
def test_an_identical_model_takes_a_trainable_only_save(family, how, loss, options, tmp_path):
    def build():
        module, sgd = family.classifier(0.0), optax.sgd(0.1)
        return adapters.Model(module, loss, None, sgd, **options, **zoo.frozen_body(family))

    (trained := build()).fit(X, Y, **PLAIN)
    trained.save(tmp_path / "head", trainable_only=True)
    getattr(loaded := build(), how)(tmp_path / "head")
    assert same_bits(loaded.predict(X), trained.predict(X))


@pytest.mark.parametrize("how", ["load", "load_weights"])
@pytest.mark.parametrize("kind", ["float64", "number", "no data", "lora", "deep"])
def test_so_does_one_that_is_built_in_another_way(how, kind, tmp_path):
    def draws(module, rng):
        return module(jax.random.normal(rng, (8, 4))).mean()

    def build():
        sgd, net = optax.sgd(0.1), nn.Sequential(nn.Linear(4), nn.Linear(3))
        if kind == "no data":
            return adapters.Model(net, draws, None, sgd, freeze="linear")
        if kind == "lora":
            return adapters.Model(adapters.lora(net, "*/kernel", rank=1), calls_module, None, sgd)
        if kind == "deep":
            net = nn.Sequential(*(nn.Linear(4) for _ in range(12)))
            return adapters.Model(net, "crossentropy", None, sgd, freeze="linear_[12]")
        params = {"w": np.eye(4), "scale": np.full(4, 0.1) if kind == "float64" else 0.1}
        module = lambda params, x: x @ params["w"] * params["scale"]  # noqa: E731
        return adapters.Model(module, "crossentropy", None, sgd, params=params, freeze="scale")

    (trained := build()).fit(*([None] if kind == "no data" else [X, Y]), max_steps=2, verbose=0)
    trained.save(tmp_path / "head", trainable_only=True)
    getattr(loaded := build(), how)(tmp_path / "head")
    assert same_bits(loaded.predict(X), trained.predict(X))
