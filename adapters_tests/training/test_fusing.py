import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters._runtime import steps_per_call as plan
from adapters_tests.tools import assert_close, linear, points, same_bits, weights

IMAGE, KERNEL = jnp.ones((8, 3, 16, 16)), jnp.ones((3, 3, 3, 3))


def convolve(kernel):
    return jax.lax.conv(IMAGE, kernel, (1, 1), "SAME").sum()


def choose(f, x, platform="cpu", requested="auto"):
    return plan.choose(jax.make_jaxpr(jax.grad(f))(x), platform, requested)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_convolution_at_any_depth_stays_out_of_loops_on_a_cpu(wrap):
    assert not choose(wrap(convolve), KERNEL).fused
    assert choose(wrap(convolve), KERNEL, "gpu").fused
    assert choose(wrap(convolve), KERNEL, requested=8)[:2] == (True, 8)


def test_longer_steps_get_shorter_calls():
    def recurrent(length):
        return lambda w: jax.lax.scan(lambda h, _: (h @ w, None), w, length=length)[0].sum()

    short, long = (choose(recurrent(length), jnp.ones((64, 64))) for length in (10, 100))
    assert short.fused and long.fused and short.steps == pytest.approx(10 * long.steps, rel=0.2)


def test_a_convolution_with_channels_last_may_loop_until_it_is_differentiated():
    def forward(kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        image = IMAGE.transpose(0, 2, 3, 1)
        return jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layout).sum()

    assert plan.choose(jax.make_jaxpr(forward)(KERNEL), "cpu", "auto").fused
    assert not plan.choose(jax.make_jaxpr(convolve)(KERNEL), "cpu", "auto").fused
    assert not choose(forward, KERNEL).fused


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (("NCH", "OIH", "NCH"), {"window_strides": (2,), "feature_group_count": 2}),
        (("HNC", "IHO", "CHN"), {"window_strides": (1,), "rhs_dilation": (2,)}),
    ],
)
def test_a_model_loops_its_convolutions_and_learns_the_same(layout, options):
    random = np.random.default_rng(0)
    sizes = {"N": 4, "C": 6, "H": 9, "O": 2, "I": 6 // options.get("feature_group_count", 1)}
    image = random.normal(size=[sizes[axis] for axis in layout[0]]).astype("f4")
    kernel = random.normal(size=[(sizes | {"H": 3})[axis] for axis in layout[1]]).astype("f4")

    @jax.checkpoint
    def net(params, x):
        settings = {"padding": "SAME", "dimension_numbers": layout} | options
        out = jax.lax.conv_general_dilated(image * params["gain"], params["kernel"], **settings)
        return x * jnp.sin(out * jnp.arange(out.size).reshape(out.shape) / 99).sum()

    params, x = {"gain": np.float32(0.5), "kernel": kernel}, np.ones(2, "f4")
    model = adapters.Model(net, "mae", None, optax.sgd(0.1), params=params)
    assert model.inspect(x, x).plan.startswith("up to")
    model.train_on_batch(x, x)
    grads = jax.jit(jax.grad(lambda params: abs(net(params, x) - 1).mean()))(params)
    assert_close(model.params, jax.tree.map(lambda w, g: w - 0.1 * g, params, grads))


@pytest.mark.parametrize("act", ["nothing", "halve", "stop"])
def test_an_epoch_that_begins_early_changes_no_bit(act):
    """With a batch hook, no epoch begins before the callbacks have ended the last."""

    class Acts(adapters.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            seen.append(np.array(self.model.params["w"]))
            if epoch == 2 and act == "halve":
                self.model.params = {"w": seen[-1] / 2}
            self.model.stop_training = epoch == 2 and act == "stop"

    x, runs = points(30)[0], []
    for hooks in ([], [adapters.callbacks.LambdaCallback(on_batch_end=lambda *_: None)]):
        model, seen = linear(), []
        history = model.fit(
            x, x[:, 0], batch_size=8, epochs=5, callbacks=[Acts(), *hooks], verbose=0
        )
        runs.append((seen, history.history, weights(model)))
    assert same_bits(*runs)
