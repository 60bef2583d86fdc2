import jax
import jax.numpy as jnp
import pytest

from adapters._runtime import fusing as plan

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
