import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters import nn
from adapters_tests.tools import by_path

KEY = jax.random.key(0)
X = np.linspace(-1, 2, 12, dtype="float32").reshape(3, 4)


def init(module, x=X):
    with jax.checking_leaks():
        return jax.jit(lambda key, x: adapters.adapt(module).init(key)(x))(KEY, x)


def layers(module):
    params = jax.eval_shape(adapters.adapt(module).init(KEY), X).params
    return [path.removesuffix("/kernel") for path in by_path(params) if "kernel" in path]


class Counter(nn.Module):
    def call(self, x):
        count = self.add_parameter("count", lambda: 0, trainable=False)
        self.update_parameter("count", count + 1.0)
        return x * count


def test_names_follow_classes_and_nesting():
    class MLPBlock(nn.Module):
        def __init__(self):
            self.parts = {"z": nn.Linear(5), "a": [nn.Linear(6)]}

        def call(self, x):
            return nn.Linear(7, name="head")(nn.Linear(4)(self.parts["z"](self.parts["a"][0](x))))

    shapes = jax.eval_shape(adapters.adapt(nn.Sequential(MLPBlock(), MLPBlock())).init(KEY), X)
    assert list(shapes.params) == ["mlp_block", "mlp_block_1"]
    sizes = {name: layer["bias"].size for name, layer in shapes.params["mlp_block"].items()}
    assert sizes == {"linear": 5, "linear_1": 6, "linear_2": 4, "head": 7}


def test_a_module_called_twice_shares_its_weights():
    outside = nn.Linear(4)

    @nn.to_module
    def block(x):
        return nn.Linear(4)(outside(x))

    @nn.to_module
    def twice(x):
        shared = block()
        return shared(shared(x))

    out = init(twice())
    assert layers(twice()) == ["block/linear", "block/linear_1"]
    first, second = (layer["kernel"] for layer in out.params["block"].values())
    assert not np.allclose(first, second)
    np.testing.assert_allclose(out.preds, X @ first @ second @ first @ second, atol=1e-5)


def test_states_start_unmoved_and_keep_their_dtype():
    _, params, states = init(Counter())
    assert params is None and states == {"count": 0}
    new = adapters.adapt(Counter()).apply(None, states, True, KEY)(X).states
    assert new == {"count": 1} and new["count"].dtype == jnp.int32
    assert states == {"count": 0}


def test_submodules_get_the_mode_unless_their_caller_sets_it():
    @nn.to_module
    def flag(self, x, train=False, scale=1):
        return train, scale, self.is_training(), self.is_initializing()

    adapter = adapters.adapt(nn.to_module(lambda x: (flag()(x), flag()(x, False)))())
    free, fixed = adapter.apply(None, None, True, KEY)(X).preds
    assert (free, fixed) == ((True, 1, True, False), (False, 1, True, False))
    assert adapter.init(KEY)(X).preds[0][3]


def test_a_dataclass_is_a_module_too():
    @dataclasses.dataclass(frozen=True)
    class Wide(nn.Module):
        features: int

        def call(self, x):
            return nn.Linear(self.features)(x)

    assert layers(nn.Sequential(Wide(2), Wide(2))) == ["wide/linear", "wide_1/linear"]


def test_a_layer_for_one_mode_cannot_take_anothers_weights():
    def net(name):
        @nn.to_module
        def body(x, training):
            if training:
                x = x + nn.Linear(4, name=name)(x)
            return nn.Linear(4)(x)

        return body()

    assert layers(net("extra")) == ["extra", "linear"]
    with pytest.raises(ValueError, match=r"'linear/kernel' belongs to .*test_module.py.*name="):
        layers(net(None))


def test_submodules_work_inside_scan_and_remat_with_each_calls_weights():
    class Cell(nn.Module):
        def call(self, h, x):
            return jnp.tanh(nn.Linear(4, use_bias=False)(h) + x), None

    class Recurrent(nn.Module):
        def __init__(self):
            self.cell, self.head = Cell(), nn.Linear(2, use_bias=False)

        def call(self, x):
            return jax.checkpoint(self.head)(jax.lax.scan(self.cell, x, jnp.stack([x, x]))[0])

    adapter = adapters.adapt(Recurrent())
    start = jax.jit(adapter.init(KEY))(X).params
    for factor in (1, 3):
        params = jax.tree.map(lambda w, factor=factor: np.asarray(w) * factor, start)
        cell, head = jax.tree.leaves(params)
        expected = np.tanh(np.tanh(X @ cell + X) @ cell + X) @ head
        got = adapter.apply(params, None, False, KEY)(X).preds
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_outside_a_model():
    with pytest.raises(RuntimeError, match=r"'head' \(Linear\).*outside a model.*adapters.Model"):
        nn.Linear(2, name="head")(X)


def test_weights_that_do_not_fit():
    adapter = adapters.adapt(nn.Sequential(nn.Sequential(nn.Linear(2))))
    params = {"sequential": {"linear": {"kernel": np.ones((4, 2)), "bias": np.ones(1)}}}
    with pytest.raises(ValueError, match=r"'sequential/linear/bias' with shape \(2,\).*\(1,\)"):
        adapter.apply(params, None, False, KEY)(X)
    with pytest.raises(ValueError, match="'sequential/linear/kernel', which is not among"):
        adapter.apply(None, None, False, KEY)(X)
    with pytest.raises(RuntimeError, match="outside a model"):
        nn.Linear(2)(X)


def ones():
    return jnp.ones(2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda self, x: self.add_parameter("w", x), "takes a function: lambda: value"),
        (lambda self, x: self.update_parameter("w", x), "does not exist"),
        (lambda self, x: self.update_parameter("w", self.add_parameter("w", ones)), "is trainable"),
        (
            lambda self, x: self.update_parameter("w", self.add_parameter("w", ones, False)[0]),
            r"with shape \(\), but 'w' has shape \(2,\)",
        ),
        (lambda self, x: (nn.Linear(2)(x), self.add_parameter("linear", ones)), "two things"),
        (lambda self, x: jax.vmap(Counter())(x), "inside a JAX transform"),
        (lambda self, x: nn.Linear(2, name="a/b"), "without '/'"),
        (lambda self, x: nn.Module()(x), "no method called 'call'"),
    ],
)
def test_misuse(body, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        layers(nn.to_module(body)())
