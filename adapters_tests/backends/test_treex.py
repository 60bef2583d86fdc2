import subprocess
import sys
import textwrap

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import by_path, cast_floats, equations, same_bits
from adapters_tests.zoo import treex as zoo
from adapters_tests.zoo.treex import tx

KEY = jax.random.key(0)
X = np.linspace(-1, 2, 24, dtype="float32").reshape(6, 4)


def init(module, x=X):
    with jax.checking_leaks():
        return jax.jit(lambda key, x: adapters.adapt(module).init(key)(x))(KEY, x)


def run(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.costly
def test_only_treex_sees_the_missing_names():
    output = run("""
        import sys, types, adapters, flax.linen, jax, numpy
        roots = ("jax", "flax", "numpy")
        watched = [m for name, m in sys.modules.items() if name.partition(".")[0] in roots]
        def names():
            return {
                (m.__name__, name, id(value)) for m in watched for name, value in vars(m).items()
                if not isinstance(value, types.ModuleType) and not name.startswith("_")
            }
        before = names()
        adapters.enable_treex()
        adapters.enable_treex()
        import treex
        print("changed", names() ^ before, "numpy.lib.arraysetops" in sys.modules)
        print("tree_map", hasattr(jax, "tree_map"))
        print(treex.Linear(2).init(0, numpy.ones((1, 3))).kernel.shape)
    """)
    assert "changed set() False\ntree_map False\n(3, 2)" in output


@pytest.mark.costly
def test_there_is_no_import_hook_until_asked_and_an_early_import_can_be_retried():
    output = run("""
        import sys, adapters
        print("hooks", [hook for hook in sys.meta_path if hook.__module__.startswith("adapters")])
        try:
            import treex
        except ImportError:
            print("too early")
        adapters.enable_treex()
        import treex
        print("leaves", treex.Dropout(0.5).copy().rate)
    """)
    assert "hooks []\ntoo early\nleaves 0.5" in output


@pytest.mark.costly
def test_a_missing_package_and_an_early_treeo_name_the_fix():
    output = run("""
        import sys, adapters
        path, sys.path = sys.path, []
        try:
            adapters.enable_treex()
        except ImportError as error:
            print(error)
        sys.path = path
        import treeo
        adapters.enable_treex()
    """)
    assert "pip install --no-deps --ignore-requires-python treex==0.6.12 treeo==0.0.10" in output
    assert "treeo is already imported. Restart Python." in output


@pytest.mark.bits
@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: tx.MLP([3, 2]), X),
        (lambda: tx.Sequential(tx.Conv(4, [2]), tx.GroupNorm(num_groups=2), tx.Flatten()), X[None]),
        (lambda: tx.Sequential(tx.ConvTranspose(2, [2]), jax.nn.relu, tx.LayerNorm()), X[None]),
        (lambda: tx.Embed(5, 2), np.arange(5)),
        (lambda: tx.FlaxModule(linen.Dense(2)), X),
    ],
)
def test_each_layer_gives_what_treex_gives_in_32_and_16_bits(make, x):
    adapter = adapters.adapt(make())
    preds, params, states = jax.jit(adapter.init(KEY))(x)
    np.testing.assert_allclose(preds, jax.jit(lambda: make().init(KEY, x).eval()(x))(), atol=1e-5)
    params, x = cast_floats((params, x), jnp.bfloat16)
    assert jax.eval_shape(adapter.apply(params, states, True, KEY), x).preds.dtype == jnp.bfloat16


def test_the_users_module_is_untouched_and_an_initialized_one_keeps_its_weights():
    fresh = zoo.classifier()
    init(fresh)
    assert not fresh.initialized and fresh.body.kernel is None
    ready = fresh.init(3, X)
    adapter = adapters.adapt(ready)
    _, params, states = init(ready)
    np.testing.assert_array_equal(params["body"]["kernel"], ready.body.kernel)
    moved = jax.jit(adapter.apply(params, states, True, KEY))(X).states
    trained = adapter.to_module(params, moved)
    assert trained.norm.mean.any() and not trained.training
    assert not ready.norm.mean.any() and ready.training


def test_a_frozen_module_is_all_state_and_never_moves():
    net = zoo.classifier()
    net.body, net.norm = net.body.freeze(), net.norm.freeze()
    _, params, states = init(net)
    assert list(params) == ["head"]
    new = jax.jit(adapters.adapt(net).apply(params, states, True, KEY))(X).states
    jax.tree.map(np.testing.assert_array_equal, new, states)


def test_masks_follow_the_key_and_no_key_is_state():
    adapter = adapters.adapt(tx.Sequential(tx.Dropout(0.5), tx.Dropout(0.5)))
    drop = jax.jit(lambda key: adapter.apply(None, None, True, key)(jnp.ones((100, 100))))
    out = drop(KEY)
    assert out.states is None and np.mean(out.preds == 4) == pytest.approx(0.25, abs=0.02)
    assert (out.preds == drop(KEY).preds).all()
    assert (out.preds != drop(jax.random.key(1)).preds).any()


class Logger(tx.Module):
    calls: int = tx.State.node(0)
    penalty: jax.Array = tx.LossLog.node(None)
    size: tx.Named = tx.MetricLog.node(None)

    def __call__(self, x):
        self.calls += 1
        self.penalty, self.size = (x**2).mean(), tx.Named("peak", x.max())
        return x


def test_states_start_unmoved_and_logs_are_reported():
    states = init(Logger()).states
    assert states == {"calls": 0}
    assert adapters.adapt(Logger()).apply(None, states, True, KEY)(X).states == {"calls": 1}
    penalty = pytest.approx((X**2).mean())
    logs = adapters.Model(Logger()).test_on_batch(X)
    assert dict(logs) == {"loss": penalty, "penalty": penalty, "peak": 2}


def test_a_state_that_appears_late_is_an_error():
    class Late(tx.Module):
        last: jax.Array = tx.Cache.node(None)

        def __call__(self, x):
            self.last = x if self.initialized else None
            return x

    with pytest.raises(ValueError, match="added or removed the state 'last'"):
        init(Late())


def test_the_states_of_a_flax_module_sit_under_its_layers():
    class Norm(linen.Module):
        @linen.compact
        def __call__(self, x, training):
            return linen.BatchNorm(not training)(x)

    adapter = adapters.adapt(tx.FlaxModule(Norm()))
    _, params, states = jax.eval_shape(adapter.init(KEY), X)
    assert "params_/BatchNorm_0/scale" in by_path(params)
    assert "params_/BatchNorm_0/mean" in map(adapter.layer_path, by_path(states))


def test_16_bit_params_give_16_bit_products():
    adapter = adapters.adapt(zoo.classifier(0.5))
    _, params, states = jax.eval_shape(adapter.init(KEY), X)

    def call(params, states, x):
        params, x = cast_floats((params, x), jnp.float16)
        return adapter.apply(params, states, True, KEY)(x)

    jaxpr, out = jax.make_jaxpr(call, return_shape=True)(params, states, X)
    products = [e for e, _ in equations(jaxpr) if e.primitive.name == "dot_general"]
    assert [v.aval.dtype for e in products for v in e.invars] == [jnp.float16] * 4
    assert out.states == states


def test_a_submodule_held_twice_stays_one_and_a_frozen_one_stays_in_eval_mode():
    layer = tx.Linear(4)
    teacher = tx.Sequential(tx.Linear(4), tx.Dropout(0.5)).init(0, X).eval()
    net = tx.Sequential(teacher, layer, layer)
    model = adapters.Model(net, "mse", optimizer=optax.sgd(0.1), freeze="layers/0")
    before = model.test_on_batch(X, X)["loss"]
    assert model.train_on_batch(X, X)["loss"] == pytest.approx(before)
    assert same_bits(model.params["layers"]["1"], model.params["layers"]["2"])
