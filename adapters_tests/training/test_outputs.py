"""How `predict` puts the outputs of its batches together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.tools import assert_close, compiled_programs, points

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, _ = points(9)  # In batches of 4, its 4 features look like rows, and the last batch has one.
SCALE = np.float32([1, 2, 3, 4])


def recurrent(x):
    def step(hidden, column):
        hidden = jnp.tanh(hidden + column[:, None] * SCALE)
        return hidden, hidden

    last, steps = jax.lax.scan(step, jnp.zeros((len(x), 4)), x.T)
    return {"steps": steps, "layers": jnp.stack([last, -last])}


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros(x.shape[::-1]))
    ref[...] += x.T
    return ref[...]


# Whatever the batch size, `predict` must give what these give for all rows at once.
WHOLE = {
    "transposed": lambda x: x.T,
    "recurrent": recurrent,
    "repeated": lambda x: (x.reshape(-1, 2), jnp.repeat(x, 3, axis=0)),
    "tiled": lambda x: (jnp.tile(x, (2, 1)), jnp.concatenate([x, -x]), x.T.reshape(-1)),
    "squeezed": lambda x: (x[:, :1].squeeze(), x[:, None, :3].squeeze(), x.T.squeeze()),
    "shared": lambda x: {"mean": x, "scale": jnp.exp(SCALE), "temperature": jnp.float32(2)},
    "broadcast": lambda x: jnp.broadcast_to(SCALE, x.shape),
    "looked up": lambda x: jnp.asarray(X).T[:, (x[:, 0] > 0).astype(int)],
    "mapped": lambda x: jax.lax.map(jnp.sin, x).T,
    "ref": through_a_ref,
}


def assert_same(got, expected):
    assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, expected)
    assert_close(got, expected)


@pytest.mark.parametrize("name", WHOLE)
def test_the_result_is_that_of_all_rows_at_once(name):
    f = WHOLE[name]
    model = adapters.Model(f)
    assert_same(model.predict(X, batch_size=4), jax.jit(f)(X))
    assert_same(model.predict(X[:4]), jax.jit(f)(X[:4]))


@pytest.mark.parametrize("name", ["transposed", "tiled", "squeezed", "shared"])
def test_so_it_is_when_eager_and_in_a_stream_that_starts_with_one_row(name):
    f, stream = WHOLE[name], [(X[:1],), (X[1:5],), (X[5:],)]
    assert_same(adapters.Model(f, run_eagerly=True).predict(X, batch_size=4), f(jnp.array(X)))
    assert_same(adapters.Model(f).predict(stream), f(jnp.array(X)))


def test_flattened_batches_of_different_widths_follow_each_other():
    got = adapters.Model(lambda x: x.T.ravel()).predict([(X[:4],), (X[4:8],), (X[8:, :2],)])
    assert_same(got, np.concatenate([X[:4].T.ravel(), X[4:8].T.ravel(), X[8, :2]]))


def test_a_lone_row_keeps_its_axis():
    model = adapters.Model(WHOLE["squeezed"])
    assert_same(model.predict(X[:1]), (X[:1, 0], X[:1, :3], X[:1].T))
    assert model.predict_on_batch(X[:1])[0].shape == ()


@pytest.mark.costly
def test_the_outputs_of_any_framework(family):
    def call(self, x):
        return self.dense(x).sum(-1, keepdims=True).squeeze(), self.dense(x)

    model = adapters.Model(family.custom(call))
    assert_same(model.predict(X, batch_size=4), model.predict_on_batch(X))


@pytest.mark.parametrize("eager", [False, True])
def test_what_has_no_rows_but_varies_has_an_entry_for_each_batch(eager):
    def f(x, rng):
        return x.mean(0), x.T @ x, SCALE * x.sum(), jax.random.normal(rng, (4,))

    model = adapters.Model(f, run_eagerly=eager)
    *got, noise = model.predict(X[:8], batch_size=4)
    each = [f(x, jax.random.key(0))[:3] for x in (X[:4], X[4:8])]
    assert_same(got, list(map(np.stack, zip(*each, strict=True))))
    assert len(set(noise.flat)) == 8
    assert model.predict(X[:4])[0].shape == (1, 4)


def test_a_number_that_is_read_from_the_shape_is_not_shared():
    assert adapters.Model(lambda x: jnp.float32(len(x))).predict(X, batch_size=5).tolist() == [5, 4]


def test_an_eager_module_that_reads_its_values():
    def f(x):
        return (x if x.sum() < 100 else -x), jnp.asarray(SCALE), x.mean(0), x[x[:, 0] > -9]

    means = np.stack([X[:4].mean(0), X[4:8].mean(0)])
    got = adapters.Model(f, run_eagerly=True).predict(X[:8], batch_size=4)
    assert_same(got, (X[:8], SCALE, means, X[:8]))


def test_a_module_that_takes_only_one_batch_size():
    def f(x):
        x = x + np.zeros((4, 4), np.float32)
        return x, x.T, jax.lax.map(jnp.sum, x), jnp.asarray(SCALE), x.mean(0)

    x, means = X[:8], np.stack([X[:4].mean(0), X[4:8].mean(0)])
    assert_same(adapters.Model(f).predict(x, batch_size=4), (x, x.T, x.sum(1), SCALE, means))


@pytest.mark.parametrize("f", [lambda x: x @ x.T, lambda x: x[:, :1] * jnp.eye(len(x))])
def test_rows_by_rows_need_a_single_batch(f):
    model = adapters.Model(lambda x: {"pairs": f(x)})
    with pytest.raises(ValueError, match=r"output/pairs has shape \(4, 4\).*batch_size=len"):
        model.predict(X[:8], batch_size=4)
    assert_same(model.predict(X, batch_size=len(X), seed=0), {"pairs": f(X)})


def test_nodes_and_graphs_are_each_joined():
    def f(nodes, adjacency, sizes):
        nodes = adjacency @ nodes
        return nodes, jnp.zeros((len(sizes), 4)) + nodes.sum(0), nodes.mean(0)

    graphs = [(x, np.eye(len(x), dtype="f4"), np.array([len(x)])) for x in (X[:4], X[4:])]
    sums, means = (np.stack([g(X[:4], 0), g(X[4:], 0)]) for g in (np.sum, np.mean))
    assert_same(adapters.Model(f).predict([(graph,) for graph in graphs]), (X, sums, means))


def test_members_come_first_whichever_axis_has_the_rows():
    def build(factor):
        return adapters.Model(
            lambda x: (factor * x.T, factor * jnp.array(SCALE), x[:, :1].squeeze())
        )

    got = adapters.Ensemble(build, factor=[1.0, 2.0]).predict(X, batch_size=4)
    expected = [X.T, 2 * X.T], [SCALE, 2 * SCALE], [X[:, 0]] * 2
    assert_same(got, tuple(map(np.stack, expected)))


def test_a_plain_module_is_traced_at_no_other_size(family):
    net, sizes = family.classifier(), set()
    watched = adapters.Model(adapters.chain(seen=lambda x: sizes.add(len(x)) or x, net=net))
    watched.predict(X, batch_size=8)
    assert sizes == {8, 1}


def test_an_output_without_rows_needs_no_further_program():
    model = adapters.Model(lambda x: x.mean(0))
    model.predict_on_batch(X)
    with compiled_programs() as names:
        model.predict(X)
    assert names == []
