"""The scales of fp8 layers follow their inputs, as in each framework's own loop."""

import jax
import optax
import pytest

import adapters
from adapters_tests.calling.probes import X, Y
from adapters_tests.tools import assert_close, batches, leaves

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SCALES = "_overwrite_with_gradient"


@pytest.mark.backend("linen")
@pytest.mark.parametrize("bridged", [False, True])
def test_flax(bridged):
    from flax import linen, nnx
    from flax.training.train_state import TrainState

    net = linen.Dense(4, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    optimizer = optax.sgd(0.1)
    module = nnx.bridge.ToNNX(net, rngs=nnx.Rngs(0)).lazy_init(X) if bridged else net
    (model := adapters.Model(module, "mse", optimizer=optimizer)).init(X)
    start = net.init(jax.random.key(0), X) | {"params": model.params}
    state = TrainState.create(apply_fn=None, params=start, tx=optimizer)
    gradient = jax.jit(jax.grad(lambda weights, x, y: ((net.apply(weights, x) - y) ** 2).mean()))
    for x, y in batches(X, Y, size=2):
        state = state.apply_gradients(grads=gradient(state.params, x, y))
    model.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    assert_close(leaves(model.states), leaves(state.params[SCALES]))
    assert_close(model.params, state.params["params"])


@pytest.mark.backend("keras")
def test_keras():
    import keras

    def make():
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        net.layers[0].quantize("float8")
        net.compile(keras.optimizers.SGD(0.1, weight_decay=0.1, global_clipnorm=1.0), "mse")
        return net

    theirs, ours = make(), adapters.Model(make())
    for model in (theirs, ours):
        model.fit(X, Y, batch_size=2, shuffle=False, verbose=0)
    assert_close(ours.to_module().get_weights(), theirs.get_weights())
    with pytest.raises(ValueError, match=r"fp8 scales.*accumulate_steps"):
        adapters.Model(make(), accumulate_steps=2).train_on_batch(X, Y)
