import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import adapters
from adapters_tests.backends.calls import (
    KEY,
    OTHER_KEY,
    X,
    assert_close,
    jit,
    layer_shapes,
    run,
    start,
)
from adapters_tests.tools import by_path
from adapters_tests.zoo import nnx as zoo

ONES = jnp.ones((6, 64))


def linear():
    return nnx.Linear(4, 8, rngs=nnx.Rngs(0))


def test_weights_are_the_modules_own_in_plain_dicts_without_random_state():
    module = zoo.TwoWay(nnx.Rngs(0))
    _, params, states = start(module, X, X[:, :2])
    assert list(by_path(params))[:2] == ["layers/0/bias", "layers/0/kernel"]
    np.testing.assert_array_equal(params["layers"][0]["kernel"], module.layers[0].kernel[...])
    assert states == {"calls": 0}
    assert adapters.adapt(zoo.dropper()).initial_weights() == (None, None)


def test_later_changes_to_either_module_reach_nothing_else():
    module = linear()
    adapter = adapters.adapt(module)
    module.bias[...] = jnp.ones(8)
    adapter.to_module(*adapter.initial_weights()).bias[...] = jnp.full(8, 2.0)
    np.testing.assert_array_equal(adapter.initial_weights()[0]["bias"], 0)
    np.testing.assert_array_equal(module.bias[...], 1)


def test_a_module_in_eval_mode_trains_and_comes_back_with_working_streams():
    module = zoo.dropper()
    module.eval()
    assert run(module, ONES).preds.min() == 0
    assert module.deterministic

    back = adapters.adapt(module).to_module(None, None)
    np.testing.assert_array_equal(back(ONES), ONES)
    back.train()
    assert not np.array_equal(back(ONES), back(ONES))


def test_a_mode_flag_of_the_users_own_is_set():
    class Flagged(nnx.Module):
        def __init__(self):
            self.train = False

        def __call__(self, x):
            return x * self.train

    assert run(Flagged(), ONES).preds.min() == 1
    assert run(Flagged(), ONES, training=False).preds.max() == 0


def test_tied_weights_stay_tied():
    class Tied(nnx.Module):
        def __init__(self):
            self.a, self.b = linear(), linear()
            self.b.kernel = self.a.kernel

        def __call__(self, x):
            return self.a(x) + self.b(x)

    adapter, params, _ = start(Tied(), X)
    assert list(by_path(params)) == ["a/bias", "a/kernel", "b/bias"]
    grads = jit(jax.grad(lambda p: adapter.apply(p, None, True, KEY)(X).preds.sum()))(params)
    assert_close(grads["a"]["kernel"][:, 0], 2 * X.sum(axis=0))
    back = adapter.to_module(params, None)
    assert back.a.kernel is back.b.kernel


def test_split_streams_keep_their_shape_and_differ():
    class Ensemble(nnx.Module):
        def __init__(self):
            make = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))
            self.members = make(jax.random.split(KEY, 3))

        def __call__(self, x):
            return nnx.vmap(lambda member: member(x))(self.members)

    masks = [run(Ensemble(), ONES, key=key).preds for key in (KEY, OTHER_KEY)]
    assert len(np.unique(np.concatenate(masks), axis=0)) == 6
    assert layer_shapes(Ensemble(), ONES) == {"": (3, 6, 64), "members": (6, 64)}


def test_layers_of_a_sequential_get_the_mode_and_their_own_keys():
    def scale(x, training=False):
        return 3 * x if training else x

    module = nnx.Sequential(nnx.Dropout(0.5), nnx.Sequential(nnx.Dropout(0.5), scale))
    preds = run(module, ONES).preds
    assert set(np.unique(preds)) == {0, 12}
    assert 0.15 < np.mean(preds > 0) < 0.35
    np.testing.assert_array_equal(run(module, ONES, training=False).preds, ONES)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.*made 'seen' during a call")
@pytest.mark.parametrize("kind", [nnx.Intermediate, nnx.Cache])
@pytest.mark.parametrize("called_before", [False, True])
def test_sown_values_do_not_grow_states(kind, called_before):
    class Sower(nnx.Module):
        def __call__(self, x):
            self.sow(kind, "seen", x)
            return x

    module = Sower()
    if called_before:
        module(jnp.asarray(X))
    adapter, params, states = start(module, X)
    assert_close(adapter.apply(params, states, True, KEY)(X + 1).states, states)
    assert states is None or kind is nnx.Cache


def test_keys_integers_and_bare_arrays_are_states():
    class Odd(nnx.Module):
        def __init__(self):
            self.key = nnx.Variable(jax.random.key(3))
            self.order = nnx.Param(jnp.array([1, 0]))
            self.total = jnp.zeros(())
            self.absent = nnx.Param(None)

        def __call__(self, x):
            self.key[...] = jax.random.fold_in(self.key[...], 1)
            self.total = self.total + x.sum()
            return x[:, self.order[...]]

    preds, params, states = run(Odd(), X)
    assert params is None and set(states) == {"key", "order", "total"}
    assert states["key"] == jax.random.fold_in(jax.random.key(3), 1)
    assert_close((preds, states["total"]), (X[:, [1, 0]], X.sum()))


def test_a_param_made_during_the_call_is_refused():
    class Lazy(nnx.Module):
        def __call__(self, x):
            self.w = nnx.Param(jnp.ones(x.shape[1]))
            return x * self.w[...]

    with pytest.raises(ValueError, match=r"made 'w' during a call.*__init__"):
        start(Lazy(), X)


def test_a_module_without_call_is_refused():
    with pytest.raises(TypeError, match="Give it a __call__"):
        adapters.adapt(nnx.Module())


def test_layer_outputs():
    module = nnx.Sequential(linear(), nnx.relu, nnx.Linear(8, 3, rngs=nnx.Rngs(0)))
    assert layer_shapes(module, X) == {"": (6, 3), "layers/0": (6, 8), "layers/2": (6, 3)}
    assert type(module.layers[0]) is nnx.Linear
