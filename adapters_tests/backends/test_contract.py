"""What holds for every kind of model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters.testing import check_adapter
from adapters_tests.backends.calls import KEY, OTHER_KEY, X, assert_close, jit, start
from adapters_tests.tools import by_path, cast_floats, equations, matches

pytestmark = pytest.mark.essential


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def test_every_case_keeps_the_contract(family):
    for name, case in family.CASES.items():
        module, inputs = case()
        try:
            check_adapter(module, *inputs)
        except AssertionError as error:
            error.add_note(f"In the case {name!r}.")
            raise


def test_statistics_move_only_in_training_and_to_module_has_them(family):
    adapter, params, states = start(family.classifier(0.5), X)
    trained = jit(adapter.apply(params, states, True, KEY))(X + 3).states
    preds, _, after = jit(adapter.apply(params, trained, False, KEY))(X)

    def statistics(states):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(states) if is_float(x)])

    assert not np.allclose(statistics(trained), statistics(states))
    np.testing.assert_array_equal(statistics(after), statistics(trained))
    module = adapter.to_module(params, trained)
    assert_close(family.call_native(module, X), preds)

    again, params, states = start(module, X)
    assert_close(jit(again.apply(params, states, False, KEY))(X).preds, preds)


def test_dropout_follows_the_mode_the_key_and_the_row(family):
    ones = jnp.ones((6, 64))
    adapter, params, states = start(family.dropper(), ones)
    train = jit(lambda key: adapter.apply(params, states, True, key)(ones).preds)

    assert params is None
    assert set(np.unique(train(KEY))) == {0, 2}
    assert len(np.unique(np.concatenate([train(KEY), train(OTHER_KEY)]), axis=0)) == 12
    np.testing.assert_array_equal(adapter.apply(params, states, False, KEY)(ones).preds, ones)


def test_added_losses_and_metrics_come_out_per_row(family):
    model, weights = adapters.Model(family.reporter(), optimizer=optax.sgd(0.1)), np.arange(6.0)
    preds = model.predict(X)
    logs = model.train_on_batch(X, sample_weight=weights)
    assert_close(logs["activity"], np.average(np.square(preds).mean(axis=1), weights=weights))
    assert_close(logs["size"], np.average(np.abs(preds).mean(axis=1), weights=weights))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_16_bit_params_give_16_bit_matmuls_and_float32_states(family, half, training):
    adapter = adapters.adapt(family.classifier(0.5))
    _, params, states = jax.eval_shape(adapter.init(KEY), X)

    def call(params, states, x):
        return adapter.apply(cast_floats(params, half), states, training, KEY)(x.astype(half))

    program, out = jax.make_jaxpr(call, return_shape=True)(params, states, X)
    matmuls = [e for e, _ in equations(program) if e.primitive.name == "dot_general"]
    assert [[v.aval.dtype for v in e.invars] for e in matmuls] == [[half, half]] * 2
    assert jax.tree.map(jax.typeof, out.states) == jax.tree.map(jax.typeof, states)


def test_statistics_stand_under_their_layer(family):
    adapter = adapters.adapt(family.classifier())
    _, params, states = jax.eval_shape(adapter.init(KEY), X)
    statistics = [path for path, leaf in by_path(states).items() if is_float(leaf)]

    def in_body(path):
        return any(matches(pattern, path) for pattern in family.BODY)

    assert sum(map(in_body, by_path(params))) == 3
    assert statistics and all(in_body(adapter.layer_path(path)) for path in statistics)
