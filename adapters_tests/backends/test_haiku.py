import functools

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import HaikuAdapter
from adapters_tests.backends.calls import KEY, X, assert_close, jit, layer_shapes, run, start
from adapters_tests.tools import cast_floats
from adapters_tests.zoo import haiku as zoo

every_form = pytest.mark.parametrize(
    "wrap",
    [
        hk.transform,
        hk.transform_with_state,
        lambda f: hk.without_apply_rng(hk.transform(f)),
        lambda f: hk.without_apply_rng(hk.transform_with_state(f)),
        HaikuAdapter,
    ],
)


def shift(x, is_training=False):
    return x + is_training * hk.get_parameter("by", (), init=jnp.ones)


@every_form
def test_every_form_gets_the_mode_and_inputs_by_name(wrap):
    adapter, params, states = start(wrap(shift), X)
    by_name = adapters.chain(named=lambda x: {"x": x}, shift=adapter)
    assert params == {"~": {"by": 1}} and states is None
    for training in (True, False):
        assert_close(by_name.apply({"shift": params}, None, training, KEY)(X).preds, X + training)


@every_form
def test_a_mode_bound_by_partial_stays(wrap):
    assert_close(run(wrap(functools.partial(shift, is_training=False)), X).preds, X)


@every_form
def test_arguments_may_share_haikus_own_names(wrap):
    def f(state, scale=2, rng=None):
        return scale * state + jax.random.uniform(rng, minval=1, maxval=1)

    adapter = adapters.adapt(wrap(f))
    assert_close(adapter.apply(None, None, True, KEY)(state=X).preds, 2 * X + 1)


def test_init_gives_haikus_own_params_and_statistics_of_0_and_1():
    net = zoo.classifier()
    _, params, states = start(net, X + 100)
    assert_close(params, jit(lambda: net.init(KEY, X, True)[0])())
    np.testing.assert_array_equal(states["batch_norm/~/mean_ema"]["average"], 0)
    np.testing.assert_array_equal(states["batch_norm/~/var_ema"]["average"], 1)


def test_statistics_keep_float32_precision_under_16_bit_params():
    # 0.999 rounds to 1 in bfloat16, which would make Haiku's debiasing divide by zero.
    net = HaikuAdapter(lambda x, train: hk.BatchNorm(True, True, 0.999)(x, train))
    adapter, params, states = start(net, X)
    half = jnp.asarray(X, jnp.bfloat16)
    out = jit(adapter.apply(cast_floats(params, half.dtype), states, True, KEY))(half)
    mean = np.asarray(half, "float32").mean(axis=0, keepdims=True)
    assert_close(out.states["batch_norm/~/mean_ema"]["average"], mean, atol=1e-4)


def test_a_state_set_only_in_evaluation_is_not_carried():
    def f(x, training):
        hk.set_state("calls", hk.get_state("calls", (), jnp.int32, jnp.zeros) + 1)
        if not training:
            hk.set_state("seen", x)
        return x

    assert run(HaikuAdapter(f), X, training=False).states == {"~": {"calls": 1}}


@pytest.mark.parametrize("f", [lambda x: hk.Linear(3)(x), shift, lambda x: hk.next_rng_key()])
def test_a_bare_function_is_told_the_fix(f):
    with pytest.raises(TypeError, match=r"not transformed.*hk\.transform_with_state\(f\)"):
        start(f, X)


@pytest.mark.parametrize("wrong", [hk.Linear, 3])
def test_only_functions_are_taken(wrong):
    with pytest.raises(TypeError, match="needs a function"):
        HaikuAdapter(wrong)


def test_layer_outputs_also_inside_a_transform():
    net = HaikuAdapter(lambda x: hk.Linear(3)(hk.remat(hk.Linear(8, name="inner"))(x)))
    assert layer_shapes(net, X) == {"inner": (6, 8), "linear": (6, 3)}


def test_one_function_of_a_multi_transform_is_chosen():
    def parts():
        first, second = hk.Linear(3), hk.Linear(2)
        return (lambda x: second(first(x))), (first, second)

    net = hk.without_apply_rng(hk.multi_transform(parts))
    model = adapters.Model(net, method="0")
    hidden = model.predict(X)
    assert_close(hidden, net.apply[0](model.params, X))
    assert_close(model.predict(hidden, method="1"), net.apply[1](model.params, hidden))
    with pytest.raises(TypeError, match=r"functions '0', '1'.*method='0'"):
        adapters.Model(net)
    with pytest.raises(TypeError, match=r"hk\.multi_transform"):
        adapters.Model(hk.transform(lambda x: x), method="0")


def test_cross_replica_batch_norm_sees_the_whole_batch():
    def net(axis):
        return hk.transform_with_state(
            lambda x, train: hk.BatchNorm(True, True, 0.9, cross_replica_axis=axis)(x, train)
        )

    assert_close(run(net("i"), X), run(net(None), X))


def test_a_mode_that_the_function_hard_codes_is_refused():
    net = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=True))
    with pytest.raises(ValueError, match=r"Prediction updates .*'batch_norm/~/mean_ema/average'"):
        adapters.Model(net).predict(X)
