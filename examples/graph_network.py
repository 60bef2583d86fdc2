"""A jraph network that reads each handwritten digit as a graph of its inked pixels.

Run: pip install jraph && python examples/graph_network.py
"""

import haiku as hk
import jax
import jraph
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters

GRAPHS, NODES, EDGES = 32, 1024, 5120  # The room in a batch, padding included.


def as_graph(image: np.ndarray, label: int) -> jraph.GraphsTuple:
    """A node for each dark pixel, and an edge between neighbours. `globals` carries the label."""
    places = np.argwhere(image > 4)
    senders, receivers = np.nonzero(np.abs(places[:, None] - places).max(-1) == 1)
    return jraph.GraphsTuple(
        nodes=np.column_stack([places / 3.5 - 1, image[image > 4] / 16]),
        edges=(places[receivers] - places[senders]).astype(float),
        senders=senders,
        receivers=receivers,
        globals=np.array([label]),
        n_node=np.array([len(places)]),
        n_edge=np.array([len(senders)]),
    )


def batches(graphs: list[jraph.GraphsTuple]) -> list[tuple]:
    """`(x, y, sample_weight)`. The graphs that only pad a batch have weight 0."""
    return [
        (batch._replace(globals=None), batch.globals, jraph.get_graph_padding_mask(batch))
        for batch in jraph.dynamically_batch(iter(graphs), NODES, EDGES, GRAPHS)
    ]


def network(graph: jraph.GraphsTuple) -> jax.Array:
    def mlp(*widths: int) -> jraph.GNUpdateNodeFn:
        return jraph.concatenated_args(hk.nets.MLP(widths))

    return jraph.GraphNetwork(
        *(mlp(16, 16), mlp(64, 64), mlp(64, 10)),
        aggregate_nodes_for_globals_fn=jraph.segment_mean,
        aggregate_edges_for_globals_fn=jraph.segment_mean,
    )(graph).globals


def main() -> None:
    digits = load_digits()
    graphs = list(map(as_graph, digits.images, digits.target))
    train, test = map(batches, train_test_split(graphs, random_state=0))

    model = adapters.Model(hk.transform(network), "crossentropy", ["accuracy"], optax.adam(5e-3))
    model.fit(train, epochs=20, verbose=0)
    accuracy = model.evaluate(test, verbose=0)["accuracy"]

    print(f"Held-out accuracy: {accuracy:.3f} (guessing gives 0.1)")
    if accuracy < 0.8:
        raise SystemExit("Expected an accuracy of at least 0.8.")


if __name__ == "__main__":
    main()
