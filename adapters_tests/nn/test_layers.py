import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import cast_floats, equations

KEY = jax.random.key(0)
IMAGE = np.arange(32, dtype="float32").reshape(2, 4, 4, 1)


def predict(layer, x, training=False):
    adapter = adapters.adapt(layer)
    return jax.jit(lambda: adapter.apply(*adapter.init(KEY)(x)[1:], training, KEY)(x).preds)()


def network():
    features = [nn.Conv(2, 3), nn.BatchNorm(), nn.Dropout(0.1), nn.MaxPool(2), nn.AvgPool(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(4), nn.LayerNorm(), nn.Linear(2))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_pools_against_numpy(dtype):
    x = (IMAGE * 8).astype(dtype)
    blocks = x.reshape(2, 2, 2, 2, 2, 1)
    np.testing.assert_array_equal(predict(nn.MaxPool(2), x), blocks.max((2, 4)))
    np.testing.assert_allclose(predict(nn.AvgPool(2), x), blocks.mean((2, 4)))


def test_max_pool_of_a_boolean_mask():
    mask = np.array([False, False, True, False]).reshape(1, 4, 1)
    assert predict(nn.MaxPool(2), mask).ravel().tolist() == [False, True]


def test_batch_norm_is_exact_far_from_zero():
    x = np.array([[9999.0], [10001.0]], "float32")
    np.testing.assert_allclose(predict(nn.BatchNorm(), x, True), [[-1], [1]], atol=1e-4)


def test_dropouts_draw_different_masks():
    y = predict(nn.Sequential([nn.Dropout(0.5), nn.Dropout(0.5)]), np.ones((100, 100)), True)
    assert np.mean(y == 4) == pytest.approx(0.25, abs=0.02)
    assert not predict(nn.Dropout(1), np.ones(3), True).any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_inputs_stay_16_bit_under_strict_rank_promotion(dtype):
    adapter = adapters.adapt(network())
    _, params, states = jax.eval_shape(adapter.init(KEY), IMAGE)

    def call(params, states, x):
        return adapter.apply(cast_floats(params, dtype), states, True, KEY)(x.astype(dtype))

    with jax.numpy_rank_promotion("raise"):
        jaxpr, out = jax.make_jaxpr(call, return_shape=True)(params, states, IMAGE)
    products = ("dot_general", "conv_general_dilated")
    found = [e.outvars[0].aval.dtype for e, _ in equations(jaxpr) if e.primitive.name in products]
    assert found == [dtype] * 3
    assert out.states == states


def test_the_batch_size_may_be_symbolic():
    adapter = adapters.adapt(network())
    _, params, states = jax.eval_shape(adapter.init(KEY), IMAGE)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4, 1"), "float32")
    out = jax.eval_shape(lambda p, s, x: adapter.apply(p, s, False, KEY)(x), params, states, x)
    assert out.preds.shape == (x.shape[0], 2)


@pytest.mark.parametrize(
    ("make", "x", "message"),
    [
        (lambda: nn.Linear(0), IMAGE, "features must be an integer of at least 1"),
        (lambda: nn.Linear(2), np.ones(5), r"'linear' takes \(batch, ..., features\), got shape"),
        (lambda: nn.Conv(2, (3, 3)), IMAGE[..., 0], r"1 spatial axes.*x\[..., None\]"),
        (lambda: nn.Conv(2, 3, padding="SAMe "), IMAGE, "Did you mean 'SAME'"),
        (lambda: nn.Conv(2, 3, groups=2), IMAGE, "must divide both its 1 input channels"),
        (lambda: nn.MaxPool(5), IMAGE, "does not fit in its input"),
        (lambda: nn.Dropout(50), IMAGE, "from 0 to 1, got 50"),
        (lambda: nn.Embedding(4, 2), IMAGE, "takes integer indices, got float32"),
        (lambda: nn.Sequential(nn.Flatten), IMAGE, r"Write Flatten\(\)"),
        (lambda: nn.Sequential(jax.tree_util.Partial(jnp.add, IMAGE)), IMAGE, "adapters.chain"),
    ],
)
def test_bad_input(make, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        predict(make(), x)
