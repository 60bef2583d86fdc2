import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import assert_close, linear, points, same_bits, weights


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (("NCH", "OIH", "NCH"), {"window_strides": (2,), "feature_group_count": 2}),
        (("HNC", "IHO", "CHN"), {"window_strides": (1,), "rhs_dilation": (2,)}),
        (("NHC", "HIO", "NHC"), {"window_strides": (3,), "rhs_dilation": (2,)}),
        (
            ("NCH", "OIH", "NCH"),
            {"window_strides": (1,), "lhs_dilation": (2,), "padding": [(3, 1)]},
        ),
    ],
)
# Shorter than the kernel of 3, and long enough to be transposed in a branch of its own.
@pytest.mark.parametrize("length", [9, 2, 6000])
def test_a_model_loops_its_convolutions_and_learns_the_same(layout, options, length):
    random = np.random.default_rng(0)
    sizes = {"N": 4, "C": 6, "H": length, "O": 2, "I": 6 // options.get("feature_group_count", 1)}
    image = random.normal(size=[sizes[axis] for axis in layout[0]]).astype("f4")
    kernel = random.normal(size=[(sizes | {"H": 3})[axis] for axis in layout[1]]).astype("f4")

    @jax.checkpoint
    def net(params, x):
        settings = {"padding": "SAME", "dimension_numbers": layout} | options
        out = jax.lax.conv_general_dilated(image * params["gain"], params["kernel"], **settings)
        terms = jnp.sin(out * (jnp.arange(out.size) % 101).reshape(out.shape) / 99)
        return x * terms.sum() / max(out.size / 100, 1)

    params, x = {"gain": np.float32(0.5), "kernel": kernel}, np.ones(2, "f4")
    model = adapters.Model(net, "mae", None, optax.sgd(0.1), params=params)
    assert model.inspect(x, x).plan.startswith("up to")
    model.train_on_batch(x, x)
    grads = jax.jit(jax.grad(lambda params: abs(net(params, x) - 1).mean()))(params)
    assert_close(model.params, jax.tree.map(lambda w, g: w - 0.1 * g, params, grads))


@pytest.mark.parametrize("act", ["nothing", "halve", "stop"])
def test_a_batch_hook_changes_no_bit_of_what_epoch_hooks_see_and_do(act):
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
