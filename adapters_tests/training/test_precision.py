"""What `precision=` rounds, what it leaves alone, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import assert_close, linear, points

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, _ = points()
ONES = np.ones((1, 2), np.float32)
FINE = np.float32(1 + 2**-12)  # Both 16-bit types round it to 1.
W = FINE * np.eye(2, dtype=np.float32)
YEARS = np.stack([np.arange(2001, 2009), np.arange(8)], axis=1)


def half(f, params=W, precision="bfloat16", **options):
    return adapters.Model(f, params=params, precision=precision, **options)


def gradient(f, **options):
    """Of the mean of the two outputs for rows of ones, in `W`."""
    model = half(f, loss=lambda y_pred: y_pred.mean(), optimizer=optax.sgd(1), **options)
    model.train_on_batch(ONES.repeat(2, 0))
    return W - model.params


def test_ids_among_floats_reach_their_rows():
    def net(params, x):
        return params[x[:, 0].astype(int)] + x[:, 1:] @ jnp.ones((2, 1))

    table = np.arange(3000, dtype=np.float32)[:, None]
    assert half(net, table).predict(np.float32([[2909, 1, 255]])) == 2909 + 256


@pytest.mark.bits
@pytest.mark.parametrize(
    "angles",
    [
        lambda x, w: x * w,
        lambda x, w: x @ w,
        lambda x, w: jnp.einsum("i,j->ij", x[:, 0], w[0]),
        lambda x, w: jax.lax.conv(x[..., None], w[..., None], (1,), "VALID")[..., 0],
        lambda x, w: jnp.dot(x.repeat(2, 1), w.repeat(2, 0) / 2, precision="highest"),
    ],
)
def test_rotary_angles_keep_32_bits(angles):
    model = half(lambda params, x: jnp.cos(angles(x, params)), np.float32([[0.5623]]))
    assert_close(model.predict(np.float32([[4001]])), np.cos([[4001 * 0.5623]]), 1e-3)


def test_a_default_precision_is_not_the_modules_choice():
    with jax.default_matmul_precision("highest"):
        assert (half(lambda params, x: x @ params).predict(ONES) == 1).all()


@pytest.mark.parametrize(
    "after",
    [
        lambda h: (300 * h - (300 * h).mean()) / (300 * h).std(),
        lambda h: jax.nn.softmax(jnp.where(h > 5, h, jnp.finfo("float32").min)),
        lambda h: jax.nn.softmax(h - 1e9),
        lambda h: jnp.log1p(-jax.nn.sigmoid(10 * h)),
        lambda h: (h + 100_000) - 100_000,
    ],
    ids=["variance", "masked row", "mask as a bias", "saturated", "offset"],
)
def test_what_follows_a_matmul_has_the_range_and_digits_of_float32(after):
    x = np.float32([[-1, 1]])
    model = half(lambda params, x: after(x @ params), precision="float16")
    assert_close(model.predict(x), after(jnp.asarray(x)), 1e-2)


def test_a_carried_sum_keeps_growing():
    def net(params, x):
        return jax.lax.scan(lambda total, _: (total + x @ params, None), 0 * x, length=1001)[0]

    assert (half(net).predict(ONES) == 1001).all()


def test_running_statistics_are_not_rounded():
    model = adapters.Model(nn.BatchNorm(momentum=0), "mse", None, optax.sgd(0), precision="float16")
    model.train_on_batch(x := 1000 + X, X)
    assert_close(model.states, {"mean": x.mean(0), "var": x.var(0)}, 1e-3)


ENCLOSURES = {
    "jit": lambda f, x: jax.jit(f)(x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: jax.lax.scan(lambda c, row: (c, f(row)), 0, x, reverse=True)[1],
    "cond": lambda f, x: jax.lax.cond(x.sum() > 0, f, jnp.zeros_like, x),
    "while": lambda f, x: jax.lax.while_loop(lambda c: c.sum() < 3, lambda c: 2 * f(c), x) / 2,
}


@pytest.mark.parametrize("name", ENCLOSURES)
def test_matmuls_are_rounded_at_any_depth(name):
    def net(params, x):
        return ENCLOSURES[name](lambda h: h @ params, x)

    assert (half(net).predict(ONES) == 1).all()
    if name != "while":
        assert_close(gradient(net), np.full((2, 2), 0.5))


@jax.custom_vjp
def steep_backward(x, w):
    return x @ w


@jax.custom_jvp
def steep_forward(x, w):
    return x @ w


steep_backward.defvjp(lambda x, w: (x @ w, x), lambda x, g: (None, 3 * FINE * x.T @ g))
steep_forward.defjvp(lambda given, dots: (given[0] @ given[1], 3 * FINE * given[0] @ dots[1]))


def steep_by_closure(x, w):
    slope, f = 3 * x, jax.custom_vjp(lambda h: h)
    f.defvjp(lambda h: (h, None), lambda _, g: (slope * g,))
    return f(x @ w)


@pytest.mark.parametrize("f", [steep_backward, steep_forward, steep_by_closure])
def test_custom_derivatives_are_kept_and_their_matmuls_rounded(f):
    assert (half(lambda params, x: f(x, params)).predict(ONES) == 1).all()
    assert_close(gradient(lambda params, x: f(x, params)), np.full((2, 2), 1.5))


def test_an_eager_module_sees_values_and_rounds_alike():
    seen = []

    def net(params, x):
        h = jax.nn.relu(x @ params)
        seen.append(bool(h.sum() == 2))
        return h

    assert (half(net, run_eagerly=True).predict_on_batch(ONES) == 1).all() and seen[-1]


def test_an_eager_module_may_use_a_ref():
    got = gradient(lambda params, x: jax.new_ref(x @ params)[...], run_eagerly=True)
    assert_close(got, np.full((2, 2), 0.5))


def test_what_is_no_array_passes_through():
    adapter = adapters.Trainer(lambda x, kind: (x @ W, kind), precision="bfloat16").adapter
    preds = adapter.apply(None, None, False, jax.random.key(0))(jnp.ones(2), "name").preds
    assert preds[1] == "name" and preds[0].dtype == "float32" and (preds[0] == 1).all()


def test_the_backward_pass_keeps_under_half_of_the_bytes():
    def net(params, x):
        for _ in range(3):
            x = jax.nn.gelu(jax.nn.standardize(x @ params))
        return x

    def kept(precision):
        adapter = adapters.Trainer(net, precision=precision).adapter

        def pull_back(w, x):
            return jax.vjp(lambda w: adapter.apply(w, None, True, jax.random.key(0))(x).preds, w)[1]

        arrays = jax.eval_shape(pull_back, jnp.ones((32, 32)), jnp.ones((512, 32)))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))

    assert kept("bfloat16") < kept(None) / 2


def test_export_takes_any_number_of_rows(tmp_path):
    pytest.importorskip("flatbuffers")
    model = half(lambda params, x: jax.nn.relu(steep_backward(x, params)))
    model.init(ONES)
    model.export(tmp_path / "model")
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    assert (exported.call(ONES.repeat(3, 0)) == 1).all()


@pytest.mark.costly
def test_outputs_and_statistics_stay_near_float32(family):
    adapter, key = adapters.adapt(family.classifier()), jax.random.key(0)
    shapes = jax.eval_shape(adapter.init(key), X)[1:]
    noise = np.random.default_rng(0)
    weights = jax.tree.map(lambda a: noise.uniform(0.1, 1, a.shape).astype(a.dtype), shapes)

    def outputs(precision):
        inner = adapters.Trainer(adapter, precision=precision).adapter
        return jax.jit(lambda weights: inner.apply(*weights, True, key)(X))(weights)

    assert_close(outputs("float16"), outputs(None), 2e-2)


@pytest.mark.costly
def test_added_losses_and_metrics_arrive(family):
    def logs(**options):
        return adapters.Model(family.reporter(), **options).test_on_batch(X)

    assert logs(precision="bfloat16", remat=True) == pytest.approx(logs(), rel=2e-2)


@pytest.mark.parametrize(
    ("x", "precision", "words"),
    [
        (YEARS.astype(np.float32), "bfloat16", "x holds 2007.*bfloat16 makes it 2008.*x.std"),
        (YEARS, "bfloat16", "x holds 2007"),
        (np.float32([[70000.5, 1]]), "float16", "x holds 70000.5.*inf.*precision='bfloat16'"),
    ],
)
def test_inputs_that_a_matmul_would_spoil_are_refused(x, precision, words):
    model = half(lambda params, x: x @ params, precision=precision)
    model.init(x)
    for _ in range(2):
        with pytest.raises(ValueError, match=words):
            model.predict(x)


@pytest.mark.parametrize("eager", [False, True])
def test_training_refuses_such_inputs_too_even_beside_larger_ones(eager):
    model = linear(precision="bfloat16", run_eagerly=eager)
    x = np.hstack([YEARS, 9001 * YEARS[:, [1, 1]]])
    model.predict(x[:1])
    with pytest.raises(ValueError, match="x holds 2007"):
        model.train_on_batch(x, np.zeros(8))
    assert model.step == 0


@pytest.mark.parametrize(
    ("x", "first", "precision"),
    [
        (np.arange(256.0).reshape(-1, 2), lambda x: x, "bfloat16"),
        (1000 * X[:, :2], lambda x: x, "bfloat16"),
        (YEARS[:, [1, 1]] * 501, lambda x: x, "bfloat16"),
        (YEARS.astype(jnp.bfloat16).astype(float), lambda x: x, "bfloat16"),
        (YEARS, lambda x: x, "float16"),
        (YEARS, lambda x: x - x.min(0), "bfloat16"),
        (1e6 * X[:, :2], lambda x: x / 1e6, "float16"),
    ],
    ids=["pixels", "measurements", "counts", "rounded", "years that fit", "shifted", "scaled"],
)
def test_sound_inputs_pass(x, first, precision):
    model = half(lambda params, x: first(x) @ params, precision=precision)
    np.testing.assert_allclose(model.predict(x), first(x), rtol=1e-2)


def rotated(h):
    like = jax.ShapeDtypeStruct(h.shape, np.complex64)
    turn = jax.pure_callback(lambda h: np.exp(1j * h), like, jax.lax.stop_gradient(h))
    return (h * turn).real


WITHOUT_16_BITS = {
    "fft": lambda h: jnp.fft.irfft(jnp.fft.rfft(h) ** 2),
    "complex": lambda h: abs(jnp.exp(1j * h).sum(0) * (jnp.exp(1j * h) @ h) + 1),
    "callback": rotated,
    "solve": lambda h: jnp.linalg.solve(h + 3 * jnp.eye(2), h),
    "decompositions": lambda h: jnp.linalg.cholesky(h + 3 * jnp.eye(2)) * jnp.linalg.eigvalsh(h),
}


@pytest.mark.parametrize("name", WITHOUT_16_BITS)
def test_operations_that_have_no_16_bit_form_train(name):
    def net(params, x):
        return WITHOUT_16_BITS[name](x @ params) @ params

    expected = jax.jit(jax.grad(lambda w: net(w, ONES.repeat(2, 0)).mean()))(W)
    np.testing.assert_allclose(gradient(net), expected, rtol=0.03, atol=0.01)


def test_a_constant_output_is_still_a_jax_array():
    table = np.ones((4, 2), np.float32)
    model = adapters.Model(
        lambda x: jnp.asarray(table), lambda y_pred: y_pred.at[:, 0].set(3), precision="bfloat16"
    )
    assert model.test_on_batch(table) == {"loss": 2}
