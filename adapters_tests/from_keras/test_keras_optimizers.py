"""Optimizers by name and as Keras's objects, against Keras's own steps."""

import copy
import pickle
import shutil
import warnings

import jax
import keras
import numpy as np
import optax
import pytest
from keras import layers, optimizers

import adapters
from adapters_tests.from_keras.guides import AMOUNTS, PLAIN, X
from adapters_tests.from_keras.nets import assert_same_weights, dense
from adapters_tests.tools import ROOT, assert_close, same_bits

NAMES = "sgd rmsprop adam adamw adadelta adagrad adamax nadam lion lamb".split()  # noqa: SIM905
START = {"w": np.linspace(-1, 1, 12, dtype="float32").reshape(6, 2), "b": np.ones(2, "float32")}


def costly(*values):
    return [pytest.param(value, marks=pytest.mark.costly) for value in values]


def loss_of(params, x):
    return 1e-3 * ((x @ params["w"] + params["b"]) ** 2).mean()  # Small, so that epsilon counts.


def moved_by_us(optimizer):
    model = adapters.Model(lambda params, x: x, loss_of, optimizer=optimizer, params=START)
    model.fit(X, **PLAIN, epochs=2)
    return jax.tree.map(np.subtract, model.params, START)


def moved_by_keras(optimizer):
    weights = {name: keras.Variable(value, name=name) for name, value in START.items()}
    for x in np.split(X, 3) * 2:
        grads = jax.grad(loss_of)({name: weight.value for name, weight in weights.items()}, x)
        optimizer.apply([grads[name] for name in weights], list(weights.values()))
    return {name: weight.numpy() - START[name] for name, weight in weights.items()}


def assert_moves_alike(ours, theirs):
    for name, moved in moved_by_keras(theirs).items():
        assert moved.any()
        np.testing.assert_allclose(ours[name], moved, rtol=1e-3, atol=3e-7)


@pytest.mark.parametrize("name", [*NAMES[:3], *costly(*NAMES[3:])])
def test_a_name_is_the_optimizer_of_keras(name):
    theirs = optimizers.Lamb() if name == "lamb" else optimizers.get(name)  # 3.13 has no such name.
    assert_moves_alike(moved_by_us(name), theirs)


def by_part():
    if not hasattr(optimizers, "OptimizerMap"):
        pytest.skip("Keras has no OptimizerMap before 3.15.")
    parts = optimizers.OptimizerMap(optimizers.SGD(1.0), {"w": optimizers.Adam(0.1)})
    return optimizers.MultiOptimizer(parts)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adam(0.1, amsgrad=True, global_clipnorm=1e-4),
        *costly(optimizers.Adafactor, optimizers.Ftrl, optimizers.Muon, optimizers.Nadam, by_part),
        *costly(lambda: optimizers.RMSprop(centered=True, momentum=0.5, weight_decay=0.1)),
    ],
)
def test_an_object_trains_a_plain_function_and_stays_as_it_was(make):
    optimizer = make()
    ours = moved_by_us(optimizer)
    assert not optimizer.built and optimizer.iterations == 0
    assert_moves_alike(ours, optimizer)
    assert same_bits(moved_by_us(optimizer), ours)  # Used by now, it still starts afresh.


def test_names_and_objects_mix_by_path():
    mixed = moved_by_us({"w": optimizers.SGD(0.0), "*": "adam"})
    assert not mixed["w"].any() and mixed["b"].all()


@pytest.mark.parametrize("kind", [optimizers.Adam, *costly(optimizers.Adafactor, optimizers.Nadam)])
@pytest.mark.filterwarnings("error::UserWarning")
def test_training_carries_on_from_keras_and_back(kind):
    net, twin = dense(kind(0.05)), dense(kind(0.05))
    net.fit(X, AMOUNTS, **PLAIN)
    model = adapters.Model(net)
    for one in (model, net, model):
        one.fit(X, AMOUNTS, **PLAIN)
    twin.fit(X, AMOUNTS, epochs=4, **PLAIN)
    assert_same_weights(model, twin)
    assert model.optimizer.iterations == net.optimizer.iterations == 12
    back = model.to_module()
    for one in (back, model):
        one.fit(X, AMOUNTS, **PLAIN)
    assert_same_weights(model, back)


def test_variables_can_be_excluded_from_weight_decay():
    net, twin = (dense(optimizers.AdamW(0.05, weight_decay=2.0)) for _ in range(2))
    for one in (net, twin):
        one.optimizer.exclude_from_weight_decay([one.layers[0].kernel])
    model = adapters.Model(net)
    for one in (model, twin):
        one.fit(X, AMOUNTS, **PLAIN)
    assert_same_weights(model, twin)


def test_the_rate_is_one_wherever_it_is_assigned():
    net = dense(optimizer := optimizers.SGD(0.5))
    model = adapters.Model(net)
    model.optimizer.learning_rate = 0.125
    assert model.fit(X, AMOUNTS, **PLAIN).history["learning_rate"] == [0.125]
    model.optimizer.learning_rate.assign(0.0625)
    assert model.learning_rate == 0.0625 == optimizer.learning_rate
    model.learning_rate = 0.25
    assert model.optimizer.learning_rate == 0.25
    model.compile(optimizer="sgd")
    with pytest.raises(AttributeError, match=r"momentum.*compile"):
        model.optimizer.momentum = 0.9
    model.compile(optimizer=optimizer)
    optimizer.learning_rate, before = 0.0, model.params
    model.fit(X, AMOUNTS, **PLAIN)
    assert same_bits(model.params, before)


def test_a_schedule_is_logged_and_cannot_be_assigned():
    model = adapters.Model(dense(optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 4))))
    logged = model.fit(X, AMOUNTS, **PLAIN).history["learning_rate"]
    assert logged == pytest.approx([0.05])
    with pytest.raises(ValueError, match="follows a schedule"):
        model.optimizer.learning_rate = 0.1


@pytest.mark.costly
def test_a_model_in_float16_gets_a_loss_scale():
    net = keras.Sequential([keras.Input((6,)), layers.Dense(1, dtype="mixed_float16")])
    net.compile(optimizers.LossScaleOptimizer(optimizers.SGD(1e7)), "mse", loss_weights=1e-8)
    model = adapters.Model(net)
    before = model.evaluate(X, AMOUNTS, verbose=0)["loss"]
    model.fit(X, AMOUNTS, epochs=5, **PLAIN)
    assert model.evaluate(X, AMOUNTS, verbose=0)["loss"] < before / 10


@pytest.mark.parametrize("way", ["save", "deepcopy", *costly("pickle")])
def test_the_state_survives(way, tmp_path):
    model = adapters.Model(dense(optimizers.Adam(0.05)))
    model.fit(X, AMOUNTS, **PLAIN)
    if way == "save":
        model.save(tmp_path / "model.safetensors")
        other = adapters.Model(dense(optimizers.Adam(0.05)))
        other.load(tmp_path / "model.safetensors")
    else:
        other = copy.deepcopy(model) if way == "deepcopy" else pickle.loads(pickle.dumps(model))
    for one in (model, other):
        one.fit(X, AMOUNTS, **PLAIN)
    assert same_bits(other.params, model.params)


def test_a_compiled_model_loads_what_optax_has_trained(tmp_path):
    trained = adapters.Model(dense(), optimizer=optax.adam(0.1))
    trained.fit(X, AMOUNTS, **PLAIN)
    trained.save(tmp_path / "model.safetensors")
    model = adapters.Model(dense())
    model.load(tmp_path / "model.safetensors")
    assert_close(model.params, trained.params, atol=0)


def test_a_run_of_the_first_release_resumes_with_the_compiled_metrics(tmp_path):
    shutil.copytree(ROOT / "adapters_tests/fixtures/v1-keras-run", tmp_path / "run")
    resumed, whole = (
        adapters.Model(dense(metrics=["mae"]), "mse", optimizer=optax.adam(0.1)) for _ in range(2)
    )
    with pytest.warns(UserWarning, match="no totals for 'mae'"):
        history = resumed.fit(X, AMOUNTS, epochs=2, checkpoint_dir=tmp_path / "run", **PLAIN)
    assert_close(history.history["loss"], whole.fit(X, AMOUNTS, epochs=2, **PLAIN).history["loss"])
    assert_close(resumed.params, whole.params)


@pytest.mark.bits
def test_a_resumed_run_ends_on_the_same_bits(tmp_path):
    class Crash(adapters.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.step == 4:
                raise ZeroDivisionError

    def run(*callbacks, **options):
        optimizer = optimizers.Adam(0.05, use_ema=True)
        model = adapters.Model(dense(optimizer, metrics=[keras.metrics.R2Score(name="r2")]))
        history = model.fit(X, AMOUNTS, epochs=2, callbacks=callbacks, **PLAIN, **options)
        return model.params, history.history

    with pytest.raises(ZeroDivisionError):
        run(Crash(), checkpoint_dir=tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert same_bits(run(checkpoint_dir=tmp_path), run())
