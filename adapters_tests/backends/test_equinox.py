import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import EquinoxAdapter
from adapters_tests.backends.calls import KEY, X, assert_close, jit, layer_shapes, run, start
from adapters_tests.tools import by_path, cast_floats
from adapters_tests.zoo import equinox as zoo


def norm(axis_name="batch", mode="ema"):
    return eqx.nn.BatchNorm(4, axis_name, mode=mode)


def standardized(x, axis=0):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


class Stateful(eqx.Module):
    """A module whose call is `step(index, x, state)`."""

    step: object
    index: eqx.nn.StateIndex

    def __init__(self, step):
        self.step, self.index = step, eqx.nn.StateIndex(jnp.array(0.0))

    def __call__(self, x, state):
        return self.step(self.index, x, state)


def test_params_are_the_float_arrays_and_other_arrays_are_states():
    module = zoo.TwoWay(KEY)
    adapter, params, states = start(module, X, X[:, :2])
    assert eqx.tree_equal(params, eqx.filter(module, eqx.is_inexact_array))
    assert list(by_path(params))[:2] == ["layers/0/weight", "layers/0/bias"]
    assert list(states) == ["order"]
    back = adapter.to_module(params, {"order": jnp.arange(3)})
    assert back.layers[1] is jax.nn.relu and back.order.tolist() == [0, 1, 2]


@pytest.mark.parametrize("names", [("rows", "rows"), ("a", "b"), (("a", "b"), "batch")])
def test_batch_norm_sees_the_whole_batch_under_any_axis_name(names):
    module = eqx.nn.Sequential([norm(names[0]), eqx.nn.Lambda(jnp.exp), norm(names[1])])
    assert_close(run(module, X).preds, standardized(np.exp(standardized(X))))


def test_an_axis_that_the_module_names_itself_is_kept():
    class OverTime(eqx.Module):
        norm: eqx.nn.BatchNorm

        def __call__(self, x, state):
            return jax.vmap(self.norm, (0, None), (0, None), axis_name="time")(x, state)

    x = X.reshape(3, 2, 4)
    assert_close(run(OverTime(norm(("time", "rows"))), x).preds, standardized(x, (0, 1)))


def test_a_module_that_still_holds_its_starting_state_needs_no_pair():
    adapter, params, states = start(norm(), X)
    assert list(by_path(params)) == ["weight", "bias"]
    states = jit(adapter.apply(params, states, True, KEY))(X).states
    back = adapter.to_module(params, states)
    assert back.inference
    assert_close(eqx.nn.State(back).get(back.ema_state_index), (X.mean(0), X.var(0)))


def test_the_users_state_is_not_used_up():
    module, state = zoo.classifier()
    run((module, state), X)
    assert state.get(module.norm.batch_counter) == 0


def test_a_missing_used_or_foreign_state_is_told_the_fix():
    module, state = zoo.classifier()
    state.set(module.norm.batch_counter, jnp.array(1))
    for given in (module, (module, state), (module, eqx.nn.State(norm()))):
        with pytest.raises(ValueError, match=r"make_with_state\(Classifier\).*\(module, state\)"):
            adapters.adapt(given)


def test_a_state_must_be_asked_for_and_returned():
    class Deaf(eqx.Module):
        norm: eqx.nn.BatchNorm

        def __call__(self, x, s):
            return self.norm(x, s)

    def forgets(index, x, state):
        state.set(index, 1.0)
        return x

    with pytest.raises(TypeError, match="no argument called 'state'"):
        adapters.adapt(Deaf(norm()))
    with pytest.raises(ValueError, match="return output, state"):
        start(Stateful(forgets), X)


def test_several_outputs_beside_the_state():
    out = run(Stateful(lambda index, x, state: (x, -x, state.set(index, 2.0))), X)
    assert_close((out.preds, out.states), ((X, -X), {"index": 2}))


def test_a_state_that_differs_by_row_needs_the_whole_batch():
    module = Stateful(lambda index, x, state: (x, state.set(index, x.sum())))
    with pytest.raises(ValueError, match="batched=True"):
        start(module, X)
    assert_close(run(EquinoxAdapter(module, batched=True), X).states, {"index": X.sum()})


def test_state_is_an_ordinary_input_of_a_module_that_has_none():
    class Cell(eqx.Module):
        def __call__(self, x, state, scale):
            return scale * (x + state)

    adapter = adapters.adapt(Cell())
    assert list(adapter.input_signature().parameters) == ["x", "state", "scale"]
    assert_close(adapter.apply(None, None, True, KEY)(X, state=X, scale=2).preds, 4 * X)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_statistics_keep_float32_precision_under_16_bit_params(mode):
    adapter, params, states = start(norm(mode=mode), X)
    half = jnp.asarray(X, jnp.bfloat16)
    out = jit(adapter.apply(cast_floats(params, half.dtype), states, True, KEY))(half)
    full = jit(adapter.apply(params, states, True, KEY))(half.astype("float32"))
    assert out.preds.dtype == half.dtype
    assert_close(out.states, full.states, atol=1e-7)


def test_inference_is_set_where_it_is_a_flag_even_a_static_one():
    class Flagged(eqx.Module):
        inference: bool = eqx.field(static=True)

        def __call__(self, x):
            return x * self.inference

    class Outer(eqx.Module):
        inference: Flagged

        def __call__(self, x):
            return self.inference(x)

    module = Outer(Flagged(True))
    assert_close(run(module, X).preds, 0 * X)
    assert_close(run(module, X, training=False).preds, X)
    assert module.inference.inference


@pytest.mark.filterwarnings("error")
def test_attention_gets_a_random_key():
    x = X.reshape(2, 3, 4)
    adapter, params, _ = start(eqx.nn.MultiheadAttention(1, 4, dropout_p=0.5, key=KEY), x, x, x)
    assert jax.eval_shape(adapter.apply(params, None, True, KEY), x, x, x).preds.shape == x.shape


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"needs an eqx\.Module.*got function"):
        EquinoxAdapter(lambda x: x)
    with pytest.raises(ValueError, match="no input has rows"):
        start(zoo.dropper(), 1.0)


def test_layer_outputs_have_rows_and_no_state():
    wide = dict.fromkeys(["hidden", "norm", "dropout"], (6, 8))
    assert layer_shapes(zoo.classifier(), X) == wide | {"out": (6, 3), "": (6, 3)}
