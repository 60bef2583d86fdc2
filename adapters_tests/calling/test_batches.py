"""Batches whose arrays differ in length, inputs of the user's own types, and carried state."""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.calling.probes import X, Y, model_of
from adapters_tests.tools import assert_close, classifier, points, same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Graphs(NamedTuple):
    nodes: np.ndarray
    senders: np.ndarray
    receivers: np.ndarray
    owner: np.ndarray
    sizes: np.ndarray


def padded(seed, real):
    """Four graphs in 12 nodes and 7 edges, of which only the first `real` count."""
    rng = np.random.default_rng(seed)
    owner = np.sort(np.append(np.arange(4), rng.integers(4, size=8)))
    nodes = rng.normal(size=(12, 4)).astype("f4")
    graphs = Graphs(nodes, *rng.integers(12, size=(2, 7)), owner, np.bincount(owner))
    return (
        graphs,
        rng.integers(3, size=4),
        (np.arange(4) < real) * rng.uniform(1, 2, 4).astype("f4"),
    )


def network(params, graphs):
    h = graphs.nodes @ params["in"]
    h = jnp.tanh(h + jax.ops.segment_sum(h[graphs.senders], graphs.receivers, len(h)))
    pooled = jax.ops.segment_sum(h, graphs.owner, len(graphs.sizes)) / graphs.sizes[:, None]
    return pooled @ params["out"]


PARAMS = {"in": X[:4], "out": Y[:4, :3]}
STREAM = [padded(seed, real) for seed, real in enumerate([3, 1, 2, 3, 2])]


def test_a_graph_network_equals_a_hand_written_loop_with_exact_figures():
    def scores(params, graphs, labels):
        logits = network(params, graphs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return jnp.stack([losses, logits.argmax(-1) == labels])

    optimizer, params, sums = optax.adam(0.05), PARAMS, 0
    state, total = optimizer.init(params), sum(weights.sum() for *_, weights in STREAM)
    mean = total / sum(np.count_nonzero(weights) for *_, weights in STREAM)

    @jax.jit
    def step(params, state, graphs, labels, w):
        grads = jax.grad(lambda p: scores(p, graphs, labels)[0] @ w / (w > 0).sum() / mean)(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, scores(params, graphs, labels) @ w

    for batch in STREAM:
        params, state, summed = step(params, state, *batch)
        sums += summed
    held_out = sum(step(params, state, *batch)[2] for batch in STREAM) / total

    model = adapters.Model(network, "crossentropy", ["accuracy"], optimizer, params=PARAMS)
    history = model.fit(STREAM, validation_data=STREAM, verbose=0).history
    assert_close(model.params, params)
    assert_close(np.ravel(list(history.values())), np.hstack([sums / total, held_out]))

    logits = np.concatenate([network(params, graphs) for graphs, *_ in STREAM])
    assert_close(model.predict(STREAM), logits)
    assert_close(model.predict_on_batch(STREAM[0][0]), logits[:4])


def test_scalars_and_shared_arrays_travel_with_class_weights():
    def f(params, scale, x, table):
        return scale * x @ table @ params["w"]

    table, labels = Y.T, np.arange(6) % 3
    stream = [((scale, X, table), labels) for scale in (0.5, 2.0)]
    model = model_of(f, "crossentropy", optax.sgd(0), params={"w": X[:, :3]})
    weights = np.where(labels == 1, 3, 1)
    logits = np.stack([f(model.params, *x) for x, _ in stream])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, np.stack([labels] * 2))
    logs = model.fit(stream, class_weight={1: 3}, verbose=0).history
    assert logs["loss"][0] == pytest.approx(np.average(losses.mean(0), weights=weights))
    assert model.test_on_batch(*stream[1])["loss"] == pytest.approx(losses[1].mean())


def test_lengths_that_cannot_be_meant_are_named():
    model = model_of(network, "crossentropy", params=PARAMS)
    graphs, labels, _ = STREAM[0]
    with pytest.raises(ValueError, match=r"x/nodes has 12.*list of batches: \[\(x, y\)\]"):
        model.fit(graphs, labels)
    with pytest.raises(ValueError, match=r"y has 1\. No input and no output .* has 1 rows"):
        model.fit([(graphs, labels[:1])])
    with pytest.raises(ValueError, match=r"y has 30 \(of 151 arrays\).*join and pad") as caught:
        model.fit([graphs] * 30, np.zeros(30, int))
    assert len(str(caught.value)) < 500


def test_predictions_for_graphs_are_joined_alike_with_labels_and_without():
    def outputs(params, graphs):
        return {
            "graphs": network(params, graphs),
            "nodes": graphs.nodes,
            "whole": params["in"][0, :2],
        }

    model, unlabelled = adapters.Model(outputs, params=PARAMS), [one[0] for one in STREAM]
    each = [outputs(PARAMS, graphs) for graphs in unlabelled]
    joins = {"graphs": np.concatenate, "nodes": np.concatenate, "whole": lambda each: each[0]}
    expected = {key: join([one[key] for one in each]) for key, join in joins.items()}
    for stream in (STREAM, unlabelled):
        found = model.predict(stream)
        assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, expected)
        assert_close(found, expected)


def test_a_graph_model_exports_at_its_own_shapes(tmp_path):
    model = model_of(network, "crossentropy", params=PARAMS)
    graphs, labels, _ = STREAM[0]
    model.init(graphs, labels)
    model.export(tmp_path / "f")
    exported = jax.export.deserialize(bytearray((tmp_path / "f").read_bytes()))
    assert_close(exported.call(graphs._asdict()), network(PARAMS, graphs))


class Unit(enum.Enum):
    METRE = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tagged:
    array: np.ndarray
    unit: object = dataclasses.field(metadata={"static": True})

    def scaled(self):
        return 2 * self.array


class WithMethod(NamedTuple):
    array: np.ndarray

    def scaled(self):
        return 2 * self.array


class Reader(adapters.Module):
    def __init__(self, width):
        self.width = width

    def call(self, x):
        return adapters.nn.Linear(self.width)(x.scaled())


@pytest.mark.parametrize("x", [Tagged(X, ("m", 2)), Tagged(X, Unit.METRE), WithMethod(X)])
def test_inputs_of_the_users_own_type_load_without_data(x, tmp_path):
    model, loaded, again, wrong = (
        model_of(Reader(n), "mse", optax.adam(0.1)) for n in (4, 4, 4, 5)
    )
    model.fit(x, Y, verbose=0)
    model.save(tmp_path / "first")
    loaded.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    again.load(tmp_path / "second")
    for one in (model, again):
        one.fit(x, Y, verbose=0)
    assert same_bits(again.params, model.params)
    with pytest.raises(ValueError, match=r"\(4,\).*\(5,\)"):
        wrong.load(tmp_path / "first")
        wrong.predict(x)


def running_total(params, states, x):
    total = states["total"] + x.sum()
    return adapters.OutputStates(params * total * jnp.ones_like(x), params, {"total": total})


class Overriding(adapters.Trainer):
    def predict_step(self, state, batch):
        return super().predict_step(state, batch)

    def test_step(self, state, batch):
        return super().test_step(state, batch)


@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 2}, {"run_eagerly": True}, {"trainer": Overriding}]
)
def test_state_is_carried_through_a_pass_and_no_further(options):
    model = model_of(running_total, params=1.0, states={"total": 10.0}, **options)
    ones, expected = np.ones(7, "f4"), [12, 12, 14, 14, 16, 16, 17]
    for _ in range(2):
        assert model.predict(ones, batch_size=2).tolist() == expected
        assert model.evaluate(ones, batch_size=2, verbose=0)["loss"] == pytest.approx(
            np.mean(expected)
        )
    assert model.states == {"total": 10}


def test_state_that_is_carried_and_changes_shape_is_refused():
    def f(states, x):
        return adapters.OutputStates(states + x, None, states + x)

    with pytest.raises(ValueError, match=r"changes the shape \(1, 4\) to \(6, 4\)"):
        adapters.Model(f, states=np.zeros((1, 4))).predict(X)


@pytest.mark.costly
@pytest.mark.filterwarnings("error:.*requires ndarray")
def test_one_array_beside_the_labels_is_the_input_whatever_its_key(family):
    model, (x, y) = classifier(family), points()
    logs = model.evaluate({"image": x, "label": y}, verbose=0)
    assert logs == model.evaluate(x, y, verbose=0)
