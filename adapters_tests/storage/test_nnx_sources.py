"""NNX states, whose paths end in "/value" and which hold random streams."""

import orbax.checkpoint as ocp
import pytest
from flax import nnx

import adapters
from adapters_tests.tools import same_bits


def network(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))


@pytest.mark.parametrize("through_orbax", [False, True])
def test_a_state_loads_as_it_is(tmp_path, through_orbax):
    source, model = nnx.state(network(1)), adapters.Model(network(0))
    if through_orbax:
        ocp.PyTreeCheckpointer().save(tmp_path / "state", source)
        source = tmp_path / "state"
    report = model.load_weights(source, strict=False, rename={"layers/0/bias": None})
    assert report == (["layers/0/kernel"], ["layers/0/bias"], [])
    model.load_weights(source)
    assert same_bits(model.params, nnx.state(network(1), nnx.Param))
