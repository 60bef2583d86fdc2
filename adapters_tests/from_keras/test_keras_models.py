"""Constraints, `trainable`, and a built model that has seen no data."""

import ast
import copy
from pathlib import Path

import jax
import keras
import numpy as np
import optax
import pytest
from keras import layers

import adapters
from adapters_tests.from_keras.guides import AMOUNTS, PLAIN, X
from adapters_tests.from_keras.nets import dense
from adapters_tests.tools import assert_close, same_bits


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: adapters.chain(net=net)])
def test_a_constraint_follows_each_update_of_any_optimizer(wrap):
    ones = keras.initializers.Ones()
    net = layers.Dense(1, use_bias=False, kernel_initializer=ones, kernel_constraint="non_neg")
    model = adapters.Model(wrap(net), "mse", optimizer=optax.sgd(0.3))
    model.fit(X, -AMOUNTS, **PLAIN)
    w = np.ones(6)
    for x, y in zip(np.split(X, 3), np.split(-AMOUNTS, 3), strict=True):
        w = np.maximum(w - 0.3 * 2 * x.T @ (x @ w - y) / 32, 0)
    assert not w.all()
    assert_close(model.params, w[:, None])


def frozen_base(built=True, chained=False, **options):
    base = keras.Sequential([layers.Dense(4, name="a"), layers.Dense(4, name="b")], name="base")
    base.trainable = False
    net = keras.Sequential([keras.Input((6,))] * built + [base, layers.Dense(1, name="head")])
    model = adapters.Model(
        adapters.chain(net=net) if chained else net, "mse", None, "sgd", **options
    )
    model.fit(X, AMOUNTS, **PLAIN)
    return base, model


def kernels(model):
    module = model.to_module()
    return getattr(module, "stages", {"net": module})["net"].get_weights()[::2]


def moved(model):
    before = kernels(model)
    model.fit(X, AMOUNTS, **PLAIN)
    return [bool((old != new).any()) for old, new in zip(before, kernels(model), strict=True)]


@pytest.mark.costly
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("options", [{"built": False, "ema": 0.5}, {"chained": True}])
def test_a_second_phase_trains_what_was_unfrozen(options):
    base, model = frozen_base(**options)
    base.trainable = True
    base.layers[0].trainable = False
    model.learning_rate, before = 0.03125, model.predict(X)
    model.compile()
    assert_close(model.predict(X), before)
    assert moved(model) == [False, True, True]
    base.layers[0].trainable = True
    assert moved(model) == [True, True, True]
    assert model.learning_rate == 0.03125


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("chained", [False, True])
def test_what_is_frozen_after_wrapping_does_not_train(chained):
    base, model = frozen_base(chained=chained)
    base.trainable = True
    assert moved(model) == [True, True, True]
    base.layers[1].trainable = False
    before = kernels(model)
    model.train_on_batch(X, AMOUNTS)
    assert [same_bits(*pair) for pair in zip(before, kernels(model), strict=True)] == [0, 1, 0]


def test_a_model_that_was_not_compiled_stays_as_it_is_and_says_where_its_layers_are():
    net = keras.Sequential([keras.Input((6,)), layers.Dense(1)])
    model, before = adapters.Model(net, "mse", optimizer="sgd"), net.get_weights()
    model.fit(X, AMOUNTS, **PLAIN)
    assert same_bits(net.get_weights(), before)
    with pytest.raises(AttributeError, match=r"model\.to_module\(\)\.layers"):
        model.layers  # noqa: B018
    with pytest.raises(AttributeError, match="would change nothing"):
        model.trainable = False
    with pytest.raises(TypeError, match="only for a compiled Keras model"):
        model.compile(jit_compile=True)


def test_repr_shows_what_was_compiled():
    model = adapters.Model(dense(metrics=["mae"]))
    assert "loss='mse', metrics=['mae'], optimizer=SGD, 33 params" in repr(model)


def test_a_built_model_saves_exports_and_summarises_without_data(tmp_path):
    net = dense()
    model, other = adapters.Model(net), adapters.Model(dense(), seed=1)
    other.params = jax.tree.map(np.zeros_like, other.params)
    assert "(1, 4) float32" in model.summary()
    model.save(tmp_path / "model.safetensors")
    other.load(tmp_path / "model.safetensors")
    assert same_bits(other.params, model.params)
    model.export(tmp_path / "model.jax")
    assert_close(jax.export.deserialize((tmp_path / "model.jax").read_bytes()).call(X), net(X))


def test_a_deep_copy_needs_no_registered_classes():
    class Twice(keras.Loss):
        def call(self, y_true, y_pred):
            return 2 * abs(y_true - y_pred)

    model = adapters.Model(dense(loss=Twice()))
    assert copy.deepcopy(model).test_on_batch(X, AMOUNTS) == model.test_on_batch(X, AMOUNTS)


def test_only_one_file_reads_private_names_of_keras():
    folder = Path(adapters.__file__).parent / "backends" / "keras"
    sources = {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.py")}
    private = sources.pop("private_api.py")
    assert not [name for name, source in sources.items() if "keras.src" in source]
    nodes = list(ast.walk(ast.parse(private)))
    names = {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    names |= {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    own = "".join(p.read_text(encoding="utf-8") for p in Path(keras.__file__).parent.rglob("*.py"))
    used = [name for name in names if name.startswith("_") and len(name) > 1]
    assert used and not [name for name in used if f".{name}" not in own]
