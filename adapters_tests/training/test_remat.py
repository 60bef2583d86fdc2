"""`remat=True` against the plain gradient, and against `jax.checkpoint` written by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import adapters
from adapters_tests.tools import assert_close, points
from adapters_tests.zoo import function

KEY, DEPTH = jax.random.key(0), 4
random = np.random.default_rng(0)
X = random.normal(size=(64, 4)).astype("f4")
SHAPES = {"up": (4, 32), "down": (32, 4)}
PARAMS = [
    {name: random.normal(0, 0.2, shape).astype("f4") for name, shape in SHAPES.items()}
    for _ in range(DEPTH)
]
WIDE = 8 * X.nbytes


def block(w, x, act=jnp.tanh):
    return x + act(x @ w["up"]) @ w["down"]


def stack(params, x, block=block):
    for w in params:
        x = block(w, x)
    return x


def loss_of(f, **options):
    adapter = adapters.Trainer(lambda params, x: f(params, x), **options).adapter
    return lambda params, x: jnp.sum(adapter.apply(params, None, True, KEY)(x).preds)


def kept(loss, params=PARAMS, x=X):
    """The bytes of the arrays with a row for each of `x`'s that the backward pass is left."""
    pull_back = jax.eval_shape(
        lambda params, x: jax.vjp(lambda p: loss(p, x), params)[1], params, x
    )
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(pull_back) if len(x) in a.shape)


def matmuls(f, *arguments):
    return jax.jit(f).lower(*arguments).as_text().count("stablehlo.dot_general")


def assert_equal_gradients(f, remat=True, **options):
    plain, cut = (jax.value_and_grad(loss_of(f, remat=on, **options)) for on in (False, remat))
    exactly = {"xla_allow_excess_precision": False}
    both = jax.jit(lambda *given: (cut(*given), plain(*given)), compiler_options=exactly)
    assert_close(*both(PARAMS, X), 1e-4)


def scanned(params, x):
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *params)
    return jax.lax.scan(lambda x, w: (block(w, x), None), x, stacked)[0]


def with_skips(params, x):
    early = block(params[0], x)
    return block(params[3], stack(params[1:3], early) + early)


def with_views_first(params, x):
    turned = jax.tree.map(lambda w: w.T.astype("f2").astype("f4"), params)
    return stack(turned, x, lambda w, x: block({name: w[name].T for name in w}, x))


@jax.custom_vjp
def steeper(x):
    return jnp.tanh(x)


steeper.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (2 * g * jnp.cos(x),))


def activated(act):
    return functools.partial(stack, block=functools.partial(block, act=act))


NETWORKS = {
    "plain": stack,
    "jit": jax.jit(stack),
    "jit of each block": functools.partial(stack, block=jax.jit(block)),
    "own remat": jax.checkpoint(stack),
    "own remat of each block": functools.partial(stack, block=jax.checkpoint(block)),
    "scan": scanned,
    "cond": lambda params, x: jax.lax.cond(x[0, 0] > 0, stack, lambda _, x: x, params, x),
    "vmap": jax.vmap(stack, (None, 0)),
    "skips": with_skips,
    "views of weights": with_views_first,
    "custom_vjp": activated(steeper),
    "custom_jvp": activated(jax.nn.relu),
    "dropout": activated(lambda h: jnp.tanh(h) * jax.random.bernoulli(KEY, 0.5, h.shape)),
}


@pytest.mark.costly
@pytest.mark.parametrize("name", NETWORKS)
def test_only_the_blocks_inputs_are_kept_and_the_gradients_are_equal(name):
    assert 2 * X.nbytes < kept(loss_of(NETWORKS[name], remat=True)) <= (DEPTH + 1) * X.nbytes
    assert_equal_gradients(NETWORKS[name])


@pytest.mark.parametrize("name", ["plain", "scan", "own remat of each block"])
def test_nothing_is_recomputed_more_often_than_by_hand(name):
    by_hand = functools.partial(stack, block=jax.checkpoint(block))
    blocks = 1 if name == "scan" else DEPTH
    ours = matmuls(jax.value_and_grad(loss_of(NETWORKS[name], remat=True), (0, 1)), PARAMS, X)
    assert ours / blocks == matmuls(jax.value_and_grad(loss_of(by_hand), (0, 1)), PARAMS, X) / DEPTH


def test_a_long_chain_of_small_layers_is_cut_at_about_the_root_of_its_length():
    chain = functools.partial(stack, block=lambda w, x: jnp.tanh(x @ w))
    assert 8 <= kept(loss_of(chain, remat=True), [X[:4]] * 64) / X.nbytes <= 16


def test_a_policy_keeps_what_it_names():
    policy = jax.checkpoint_policies.dots_saveable
    assert kept(loss_of(stack, remat=policy)) == DEPTH * (X.nbytes + WIDE)
    assert_equal_gradients(stack, policy)


def test_a_large_frozen_prefix_leaves_the_rest_its_cuts():
    params = [{"up": np.ones((4, 1024), "f4"), "down": np.ones((1024, 4), "f4")}, *PARAMS]
    loss = loss_of(stack, remat=True, freeze="0")
    assert DEPTH * X.nbytes <= kept(lambda rest, x: loss([params[0], *rest], x)) < WIDE


def test_16_bit_matmuls_keep_their_gradients():
    assert kept(loss_of(stack, remat=True, precision="bfloat16")) < WIDE
    assert_equal_gradients(stack, precision="bfloat16")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_effects_run_once_and_in_order(wrap):
    printed, seen = [], []

    def noted(h):
        jax.debug.callback(lambda: printed.append(True))
        io_callback(seen.append, None, jax.lax.stop_gradient(h), ordered=True)
        return jnp.tanh(h)

    loss = loss_of(wrap(activated(noted)), remat=True)
    assert kept(loss) == DEPTH * X.nbytes
    jax.jit(jax.grad(loss))(PARAMS, X)
    jax.effects_barrier()
    assert len(printed) == DEPTH
    assert_close(seen, [stack(PARAMS[:i], X) @ PARAMS[i]["up"] for i in range(DEPTH)])


def test_refs_are_read_after_they_are_written():
    def network(params, x):
        total = jax.new_ref(x)
        for w in params[:2]:
            total[...] = block(w, total[...])
        return total[...]

    assert_equal_gradients(network)


def test_a_derivative_may_close_over_a_value():
    def scaled(h):
        scale = jax.lax.stop_gradient(h.mean())
        f = jax.custom_vjp(lambda h: jnp.tanh(h))
        f.defvjp(lambda h: (jnp.tanh(h), None), lambda _, g: (g * scale,))
        return f(h)

    assert_equal_gradients(activated(scaled))


def test_an_eager_run_sees_values():
    seen = []

    def network(params, x):
        seen.append(float(x.sum()) if jax.config.jax_disable_jit else None)
        return stack(params, x)

    model = adapters.Model(network, params=PARAMS, remat=True, run_eagerly=True)
    assert_close(model.predict_on_batch(X), stack(PARAMS, X))
    assert seen[-1] == pytest.approx(X.sum(), rel=1e-4)


def test_the_batch_size_may_be_symbolic():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), X.dtype)
    exported = jax.export.export(jax.jit(loss_of(scanned, remat=True)))(PARAMS, rows)
    assert_close(exported.call(PARAMS, X[:3]), stack(PARAMS, X[:3]).sum(), 1e-4)


def test_states_that_pass_through_are_not_copied():
    trainer = adapters.Trainer(function.classifier(), remat=True)
    state = jax.eval_shape(trainer.init, KEY, X)

    def predict(params, states):
        new = trainer.adapter.apply(params, states, False, KEY)(X).states
        assert jax.tree.all(jax.tree.map(lambda a, b: a is b, new, states))

    jax.eval_shape(predict, state.params, state.states)


def test_every_kind_of_module_is_cut(family):
    def call(self, x):
        own = getattr(family, "torch", jnp)
        for _ in range(DEPTH):
            x = own.tanh(self.dense(x)[..., None] * own.arange(8)).mean(-1)
        return x

    adapter = adapters.Trainer(family.custom(call), remat=True).adapter
    _, params, states = jax.eval_shape(adapter.init(KEY), X)

    def loss(params, x):
        return adapter.apply(params, states, True, KEY)(x).preds.sum()

    def plain(params, x):
        return adapter.inner.apply(params, states, True, KEY)(x).preds.sum()

    assert DEPTH * X.nbytes <= kept(loss, params) < WIDE
    again, once = (matmuls(jax.value_and_grad(f), params, X) for f in (loss, plain))
    assert again > once


@pytest.mark.costly
def test_a_step_with_dropout_and_statistics_equals_the_plain_one(family):
    def trainer(remat):
        module = family.classifier(0.3)
        return adapters.Trainer(module, "crossentropy", None, optax.sgd(1), remat=remat)

    plain, cut, batch = trainer(False), trainer(True), points(40)

    def steps(batch):
        state = plain.init(KEY, batch)
        news = cut.train_step(state, batch)[0], plain.train_step(state, batch)[0]
        return [(new.params, new.states) for new in news]

    assert_close(*jax.jit(steps)(batch), 1e-5)
