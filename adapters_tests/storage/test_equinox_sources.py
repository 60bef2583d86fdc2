import re

import equinox as eqx
import jax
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
