import collections
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adapters
from adapters_tests.storage.helpers import run_python
from adapters_tests.tools import assert_close, classifier, points

W = np.arange(6, dtype=np.float32).reshape(3, 2)
X = np.arange(15, dtype=np.float32).reshape(5, 3)
Pair = collections.namedtuple("Pair", "second first")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Output:
    logits: jax.Array
    extras: tuple


def export(path, predict, x):
    model = adapters.Model(predict)
    model.init(x)
    model.export(path)


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_every_family_is_served_at_any_batch_size(family, tmp_path):
    model, (x, y) = classifier(family, 0.3), points(9)
    model.train_on_batch(x, y)
    model.export(tmp_path / "f")
    for rows in (x[:1], x):
        assert_close(load(tmp_path / "f").call(rows), model.predict(rows))


@pytest.mark.costly
def test_a_process_with_only_jax_runs_it_at_any_batch_size(tmp_path):
    def predict(x):
        return Output(x @ W, (Pair(x[:, 0], None), {1: [x.sum(1)]}))

    export(tmp_path / "f", predict, X[:2])
    script = """
        import json, sys, jax.export, numpy as np
        f = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
        out = f.call(np.arange(15, dtype=np.float32).reshape(5, 3))
        print(json.dumps([f.platforms, jax.tree.map(lambda a: a.tolist(), out)]))
    """
    platforms, out = json.loads(run_python(script, tmp_path / "f"))
    assert platforms == ["cpu", "cuda", "tpu"]
    extras = [{"second": X[:, 0].tolist(), "first": None}, {"1": [X.sum(1).tolist()]}]
    assert out == {"logits": (X @ W).tolist(), "extras": extras}


def test_a_tuple_is_positional_and_other_inputs_are_whole(tmp_path):
    export(tmp_path / "f", lambda a, more: a - more["b"], (X, {"b": X}))
    np.testing.assert_array_equal(load(tmp_path / "f").call(3 * X[:1], {"b": X[:1]}), 2 * X[:1])
    export(tmp_path / "f", lambda x: x.first - x.second, Pair(X, X))
    np.testing.assert_array_equal(load(tmp_path / "f").call({"first": 3 * X, "second": X}), 2 * X)


@pytest.mark.parametrize("nodes", [3, 5])  # With 3, the features are as many as the nodes.
def test_other_axes_follow_the_rows_where_the_module_needs_that(tmp_path, nodes):
    def convolution(features, adjacency):
        return adjacency @ features @ W

    export(tmp_path / "f", convolution, (X[:nodes], np.eye(nodes, dtype="f4")))
    graph = X[:4], np.ones((4, 4), "f4")
    np.testing.assert_allclose(load(tmp_path / "f").call(*graph), convolution(*graph))


def test_an_operation_that_some_platform_lacks_narrows_the_platforms(tmp_path):
    def predict(x):
        return x * jax.scipy.linalg.schur(jnp.diag(W[1]))[0].trace()

    export(tmp_path / "f", predict, X)
    assert "cuda" not in load(tmp_path / "f").platforms
    np.testing.assert_allclose(load(tmp_path / "f").call(X), 5 * X)


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda x: jnp.stack([x[i] for i in range(x.shape[0])]), "symbolic batch size"),
        (lambda x: x.reshape(15), "symbolic batch size"),
        (lambda x: jax.pure_callback(np.sin, x, x), "cannot serialize"),
    ],
)
def test_what_cannot_be_exported_leaves_the_old_file(tmp_path, predict, message):
    (tmp_path / "f").write_text("old")
    with pytest.raises(ValueError, match=message):
        export(tmp_path / "f", predict, X)
    assert (tmp_path / "f").read_text() == "old"
