import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import nn

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
ROWS, LINE, IMAGE, VOLUME = (
    RANDOM.normal(1, 2, shape).astype("float32")
    for shape in [(5, 4), (2, 7, 4), (2, 7, 6, 4), (2, 4, 3, 3, 2)]
)


def pool(f, *args, **kwargs):
    return linen.Sequential([lambda x: f(x, *args, **kwargs)])


PAIRS = {
    "linear": (nn.Linear(3), linen.Dense(3), LINE),
    "linear without bias": (nn.Linear(3, use_bias=False), linen.Dense(3, use_bias=False), ROWS),
    "conv 1d": (nn.Conv(3, 3, padding=2), linen.Conv(3, (3,), padding=2), LINE),
    "conv strided": (nn.Conv(3, (3, 2), strides=2), linen.Conv(3, (3, 2), strides=2), IMAGE),
    "conv dilated and grouped": (
        nn.Conv(6, 2, dilation=3, groups=2),
        linen.Conv(6, (2, 2), kernel_dilation=3, feature_group_count=2),
        IMAGE,
    ),
    "conv padded by hand": (
        nn.Conv(2, 3, padding=[(0, 2), (1, 0)]),
        linen.Conv(2, (3, 3), padding=[(0, 2), (1, 0)]),
        IMAGE,
    ),
    "conv 3d": (nn.Conv(3, 2, padding="VALID"), linen.Conv(3, (2, 2, 2), padding="VALID"), VOLUME),
    "batch norm": (nn.BatchNorm(), linen.BatchNorm(False), IMAGE),
    "batch norm in inference": (nn.BatchNorm(), linen.BatchNorm(True), ROWS),
    "layer norm": (nn.LayerNorm(), linen.LayerNorm(), LINE),
    "layer norm without scale": (
        nn.LayerNorm(use_scale=False),
        linen.LayerNorm(use_scale=False),
        ROWS,
    ),
    "embedding": (nn.Embedding(5, 3), linen.Embed(5, 3), np.array([[0, 4], [4, 2]])),
    "max pool": (nn.MaxPool(2), pool(linen.max_pool, (2, 2), (2, 2)), IMAGE),
    "max pool padded": (
        nn.MaxPool(3, strides=2, padding="SAME"),
        pool(linen.max_pool, (3, 3), (2, 2), "SAME"),
        IMAGE,
    ),
    "average pool padded": (
        nn.AvgPool((3, 2), strides=1, padding="SAME"),
        pool(linen.avg_pool, (3, 2), (1, 1), "SAME"),
        IMAGE,
    ),
    "flatten": (nn.Flatten(), pool(jnp.reshape, (2, -1)), IMAGE),
}


@pytest.mark.parametrize("name", PAIRS)
def test_outputs_gradients_and_statistics_match(name):
    ours, theirs, x = PAIRS[name]
    random = np.random.default_rng(1)
    variables = jax.tree.map(
        lambda leaf: random.uniform(0.5, 1.5, leaf.shape).astype("float32"),
        jax.eval_shape(theirs.init, KEY, x),
    )
    params, stats = variables.get("params"), variables.get("batch_stats")
    adapter = adapters.adapt(ours)
    made = jax.eval_shape(adapter.init(KEY), x)
    assert jax.tree.map(np.shape, made[1:]) == jax.tree.map(np.shape, (params, stats))

    def call_ours(params, x):
        out = adapter.apply(params, stats, "inference" not in name, KEY)(x)
        return out.preds, out.states

    def call_theirs(params, x):
        given = variables | {"params": params or {}}
        y, changed = theirs.apply(given, x, mutable=["batch_stats"])
        return y, changed.get("batch_stats")

    def results(call):
        y, pull, new = jax.vjp(call, params, x, has_aux=True)
        of_params, of_x = pull(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))
        return y, new, of_params, of_x if x.dtype == "float32" else None

    got, expected = jax.jit(lambda: (results(call_ours), results(call_theirs)))()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5, strict=True),
        got,
        expected,
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (nn.Linear(64), linen.Dense(64), np.ones((1, 256), "float32")),
        (nn.Embedding(256, 64), linen.Embed(256, 64), np.zeros(1, "int32")),
    ],
)
def test_starting_weights_have_the_same_spread(ours, theirs, x):
    got = jax.jit(adapters.adapt(ours).init(KEY))(x).params
    for name, expected in jax.jit(theirs.init)(KEY, x)["params"].items():
        assert float(np.std(got[name])) == pytest.approx(float(np.std(expected)), rel=0.03)


def test_dropout_matches_in_its_values_and_rate():
    x = np.ones((100, 100), "float32")
    got = np.asarray(adapters.adapt(nn.Dropout(0.2)).apply(None, None, True, KEY)(x).preds)
    expected = np.asarray(linen.Dropout(0.2, deterministic=False).apply({}, x, rng=KEY))
    np.testing.assert_allclose(np.unique(got), np.unique(expected))
    assert got.mean() == pytest.approx(expected.mean(), abs=0.03)
