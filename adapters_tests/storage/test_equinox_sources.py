import re

import equinox as eqx
import jax
import numpy as np
import pytest

import adapters
from adapters_tests.tools import same_bits


def network(seed):
    return eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=jax.random.key(seed)), eqx.nn.Dropout(0.1)])


def test_a_file_is_named_with_a_line_that_reads_it(tmp_path):
    eqx.tree_serialise_leaves(tmp_path / "net.eqx", network(1))
    model = adapters.Model(network(0))
    for load in (model.load, model.load_weights):
        with pytest.raises(ValueError, match="as Equinox writes") as caught:
            load(tmp_path / "net.eqx")
    line = re.search("Read it with `(.*)`", str(caught.value))[1]
    exec(line, scope := {"eqx": eqx, "net": network(0)})
    model.load_weights(scope["weights"])
    assert same_bits(model.params, eqx.filter(network(1), eqx.is_array))


ROW = np.ones((1, 3), np.float32)
PATHS = {name: f"shared/pytree/{name}/weight" for name in ("a", "b", "alias")}


class Tied(eqx.Module):
    """Holds copies of one layer, and "alias" as one more name for the weight of the first."""

    shared: eqx.nn.Shared

    def __init__(self, copies):
        layer = eqx.nn.Linear(3, 1, use_bias=False, key=jax.random.key(0))
        layers = jax.tree.map(lambda array: array, dict.fromkeys([*copies, "alias"], layer))
        self.shared = eqx.nn.Shared(layers, lambda t: t["alias"].weight, lambda t: t["a"].weight)

    def __call__(self, x):
        return self.shared()["alias"](x)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"a": 1}, {"a": 1, "b": 1}),
        ({"alias": 1}, {"a": 1, "b": 1}),
        ({"b": np.nan, "alias": np.nan}, {"a": np.nan, "b": np.nan}),
        ({"a": 1, "b": -1}, {"a": 1, "b": -1}),
        ({"a": 1, "b": -1, "alias": -1}, {"a": 1, "b": -1}),
    ],
)
def test_any_name_of_a_tied_weight_fills_its_copies(given, expected):
    model = adapters.Model(Tied("ab"))
    report = model.load_weights({PATHS[name]: ROW * value for name, value in given.items()})
    assert report == ([PATHS["a"], PATHS["b"]], [], [])
    assert same_bits(model.params, [ROW * value for value in expected.values()])


@pytest.mark.parametrize("copies", ["a", "ab"])
def test_different_values_cannot_share_a_tied_weight(copies):
    with pytest.raises(
        ValueError, match=r"'a' and 'alias'.*different values.*rename=\{'alias': None"
    ):
        adapters.Model(Tied(copies)).load_weights({"a": ROW, "alias": -ROW}, rename=PATHS.get)


def test_the_average_of_a_tied_weight_fills_the_averages():
    (model := adapters.Model(Tied("ab"), ema=0.5)).init(ROW)
    model.load_weights({"params": {PATHS["alias"]: ROW}, "ema_params": {PATHS["alias"]: -ROW}})
    assert same_bits((model.params, model.ema_params), [ROW, ROW, -ROW, -ROW])
