import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from keras import layers

import adapters
from adapters_tests.tools import by_path, cast_floats, equations
from adapters_tests.zoo import keras as zoo

KEY = jax.random.key(0)
X = np.linspace(-1, 2, 24, dtype="float32").reshape(6, 4)
Y = np.arange(6) % 3


def init(adapter, *inputs, key=KEY):
    with jax.checking_leaks():
        return jax.jit(lambda key, *inputs: adapter.init(key)(*inputs))(key, *inputs)


def shapes(model, *inputs):
    return jax.eval_shape(adapters.adapt(model).init(KEY), *inputs)


class Holder(keras.Model):
    """Has no config, so Keras itself cannot copy it."""

    def __init__(self, inner):
        super().__init__()
        self.parts = {"all": [inner, layers.Lambda(lambda x: x * 2)]}

    def build(self, shape):
        self.scale = self.add_weight(shape=(), initializer="ones")
        self.scale.assign(3.0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.parts["all"][1](self.parts["all"][0](x)) * self.scale


def test_an_unbuilt_model_stays_unbuilt_and_its_weights_depend_on_the_key_alone():
    def make():
        return keras.Sequential([layers.Bidirectional(layers.LSTM(2)), layers.Dense(2)])

    model, x = make(), X[..., None]
    start = jax.jit(lambda key: adapters.adapt(model).init(key)(x).params)
    first, other = by_path(start(KEY)), by_path(start(jax.random.key(1)))
    again = by_path(jax.jit(lambda key: adapters.adapt(make()).init(key)(x).params)(KEY))
    assert not model.built and not model.weights
    jax.tree.map(np.testing.assert_array_equal, first, again)
    kernels = [path for path in first if path.endswith("kernel")]
    assert "bidirectional/forward_lstm/lstm_cell/recurrent_kernel" in kernels
    assert len({np.asarray(w[path]).tobytes() for w in (first, other) for path in kernels}) == 10


def test_a_model_with_no_config_is_built_and_given_back():
    model = Holder(layers.Dense(4, use_bias=False))
    adapter = adapters.adapt(model)
    preds, params, _ = init(adapter, X)
    np.testing.assert_allclose(preds, X @ params["dense"]["kernel"] * 6, atol=1e-5)
    trained = adapter.to_module(params, None)
    assert isinstance(trained, Holder) and not model.weights
    np.testing.assert_allclose(trained(X), preds, atol=1e-5)
    with pytest.raises(ValueError, match=r"has seen none. Call model.init\(x\)"):
        adapters.adapt(model).to_module(params, None)


def test_a_built_part_keeps_its_weights():
    body = layers.Dense(2)
    body.build((None, 4))
    params = init(adapters.adapt(keras.Sequential([body, layers.Dense(1)])), X).params
    np.testing.assert_array_equal(params["dense"]["kernel"], body.kernel.value)


def test_automatic_names_are_numbered_per_model_and_chosen_ones_stay():
    def make():
        inner = keras.Sequential([layers.Dense(2), layers.Dense(2, name="dense_1")])
        return keras.Sequential([inner, layers.Dense(2), layers.Dense(2, name="head_7")])

    for _ in range(2):
        paths = [path for path in by_path(shapes(make(), X).params) if "bias" in path]
        assert paths == [
            "dense_2/bias",
            "head_7/bias",
            "sequential/dense/bias",
            "sequential/dense_1/bias",
        ]


def test_a_layer_used_twice_has_one_set_of_weights():
    x, dense = keras.Input((4,)), layers.Dense(4)
    model = keras.Model(x, keras.Sequential([dense])(dense(x)))
    assert len(jax.tree.leaves(adapters.adapt(model).initial_weights())) == 2


def test_layers_that_are_not_trainable_never_move():
    net = zoo.classifier()
    net.layers[0].trainable = net.layers[1].trainable = False
    model = adapters.Model(net, loss="crossentropy", optimizer=optax.adamw(0.1))
    model.init(X)
    before = jax.device_get(model.states)
    model.train_on_batch(X, Y)
    assert list(model.params) == ["dense_1"] and "kernel" in before["dense"]
    jax.tree.map(np.testing.assert_array_equal, model.states, before)


def test_regularizers_and_add_loss_are_summed_as_keras_sums_them():
    class Penalty(layers.Layer):
        def call(self, x):
            self.add_loss(keras.ops.abs(x).mean(-1))
            return x

    dense = layers.Dense(2, kernel_regularizer="l2", activity_regularizer="l1")
    net = keras.Sequential([keras.Input((4,)), dense, Penalty()])
    kernel = np.asarray(dense.kernel.value)
    y = X @ kernel
    activity = layers.ActivityRegularization(l1=0.01)  # From Keras 3.14, a mean over the rows.
    activity(y)
    expected = 0.01 * (kernel**2).sum() + float(activity.losses[0]) + abs(y).mean(-1).sum()
    logs = adapters.Model(net, "mse").test_on_batch(X, y)
    assert logs["regularization"] == pytest.approx(expected, rel=1e-5)
    assert len(net.losses) == 1  # Only the weight's: the call left nothing on the user's model.


def test_add_loss_works_on_an_adapter_that_has_to_build_first():
    params = {"dense": {"kernel": np.ones((4, 3), "float32"), "bias": np.zeros(3, "float32")}}
    apply = adapters.adapt(zoo.reporter()).apply(params, None, True, KEY)
    model, weights = adapters.Model(lambda x: apply(x).preds), np.arange(6.0)
    logs = model.test_on_batch(X, sample_weight=weights)
    assert logs["loss"] == pytest.approx(np.average(X.sum(-1) ** 2, weights=weights), rel=1e-5)


def test_masks_follow_the_key_and_differ_between_layers():
    adapter = adapters.adapt(keras.Sequential([layers.Dropout(0.5, seed=1) for _ in range(2)]))
    drop = jax.jit(lambda key: adapter.apply(None, None, True, key)(jnp.ones((100, 100))))
    out = drop(KEY)
    assert out.states is None and np.mean(out.preds == 4) == pytest.approx(0.25, abs=0.02)
    assert (out.preds == drop(KEY).preds).all()
    assert (out.preds != drop(jax.random.key(1)).preds).any()


@pytest.mark.parametrize("made_with", [list, dict])
def test_the_inputs_of_a_functional_model(made_with):
    inputs = {name: keras.Input((4,), name=name) for name in ("x", "mask")}
    output = inputs["x"] - 2 * inputs["mask"]
    model = adapters.Model(keras.Model(inputs if made_with is dict else [*inputs.values()], output))
    np.testing.assert_allclose(model.predict_on_batch({"mask": X, "x": 5 * X}), 3 * X, atol=1e-5)
    with pytest.raises(ValueError, match=r"'masc'.*Did you mean 'mask'"):
        model.predict_on_batch({"masc": X, "x": X})
    for x in [(5 * X, X), [5 * X, X]]:
        if made_with is list:
            np.testing.assert_allclose(model.predict_on_batch(x), 3 * X, atol=1e-5)
        else:
            with pytest.raises(ValueError, match="takes its inputs by name"):
                model.predict_on_batch(x)


@pytest.mark.parametrize("name", ["b", "not-a-python-name"])
def test_an_optional_input_may_be_left_out(name):
    class First(layers.Layer):
        def call(self, a, b=None):
            return a if b is None else a + b

    a, b = keras.Input((4,), name="a"), keras.Input((4,), name=name, optional=True)
    model = adapters.Model(keras.Model({"a": a, name: b}, First()(a, b)))
    np.testing.assert_allclose(model.predict_on_batch({"a": X, name: X}), 2 * X)
    np.testing.assert_allclose(model.predict_on_batch({"a": X}), X)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_params_give_16_bit_matmuls(dtype):
    net = zoo.classifier(0.5)
    adapter = adapters.adapt(net)
    _, params, states = jax.eval_shape(adapter.init(KEY), X)

    def call(params, states, x):
        return adapter.apply(cast_floats(params, dtype), states, True, KEY)(x.astype(dtype))

    jaxpr, out = jax.make_jaxpr(call, return_shape=True)(params, states, X)
    matmuls = [e for e, _ in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert [v.aval.dtype for e in matmuls for v in e.invars] == [dtype] * 4
    assert out.states == states and net.layers[0].compute_dtype == "float32"


def test_a_models_own_16_bit_layer_leaves_the_others_in_float32():
    net = keras.Sequential([layers.Dense(2, dtype="bfloat16"), layers.Dense(2)])
    assert shapes(net, X).preds.dtype == "float32"


def test_the_summary_of_a_model_whose_call_takes_the_mode():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3)

        def call(self, x, training=False):
            return self.dense(x)

    assert "dense    (6, 3) float32" in str(adapters.Model(Net()).summary(X))


def test_layer_outputs_reach_a_cell_inside_a_scan():
    adapter, x = adapters.adapt(keras.Sequential([layers.SimpleRNN(2, name="rnn")])), X[..., None]
    _, params, states = jax.eval_shape(adapter.init(KEY), x)
    outputs = jax.eval_shape(lambda p: adapter.layer_outputs(p, states)(x), params)
    assert outputs["rnn"].shape == outputs["rnn/simple_rnn_cell"][0].shape == (6, 2)


def test_16_bit_params_do_not_round_token_ids():
    x = keras.Input((1,))
    adapter = adapters.adapt(keras.Model(x, keras.Sequential([layers.Embedding(1002, 1)])(x)))
    table = (jnp.arange(1002) % 2).astype(jnp.bfloat16)[:, None]
    params = {"sequential": {"embedding": {"embeddings": table}}}
    assert adapter.apply(params, None, False, KEY)(np.array([[1001]])).preds == 1


def test_normalization_follows_the_given_states():
    adapter = adapters.adapt(layers.Normalization())
    states = init(adapter, X).states | {"mean": jnp.ones(4), "variance": jnp.full(4, 4.0)}
    np.testing.assert_allclose(adapter.apply(None, states, False, KEY)(X).preds, (X - 1) / 2)
    np.testing.assert_allclose(adapter.to_module(None, states)(X), (X - 1) / 2)


@pytest.mark.parametrize("make", [zoo.functional, zoo.classifier])
def test_what_to_module_gives_is_a_whole_keras_model(make, tmp_path):
    net = make()
    x = (X, X[:, :2]) if make is zoo.functional else (X,)
    adapter = adapters.adapt(net)
    preds, params, states = init(adapter, *x)
    before = net.get_weights()
    trained = adapter.to_module(params, states)
    trained.save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras")
    x = list(x) if len(x) > 1 else X
    np.testing.assert_allclose(loaded(x), preds, atol=1e-5)

    trained.compile("sgd", "mse")
    trained.train_on_batch(x, np.ones((6, 3)))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((params, states)))
    jax.tree.map(np.testing.assert_array_equal, net.get_weights(), before)


def test_a_deep_graph_does_not_overflow_the_stack():
    x = y = keras.Input((4,))
    for _ in range(200):
        y = layers.Identity()(y)
    assert shapes(keras.Model(x, y), X).preds.shape == X.shape


@pytest.mark.costly
def test_another_backend_is_refused():
    code = "import adapters, keras; adapters.adapt(keras.layers.Dense(1))"
    env = os.environ | {"KERAS_BACKEND": "numpy"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "its 'numpy' backend" in done.stderr
    assert 'os.environ["KERAS_BACKEND"] = "jax"' in done.stderr
