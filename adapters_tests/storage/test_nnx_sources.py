"""NNX states, whose paths end in "/value" and which hold random streams."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.numpy import save_file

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


def test_a_tied_weight_stays_tied_when_the_file_has_an_alias_for_it(tmp_path):
    layer = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    model, kernel = adapters.Model(nnx.Sequential(layer, layer)), np.float32([[1, 2], [3, 4]])
    alias = {"layers/0/kernel": "layers/1/kernel"}
    save_file({"layers/1/kernel": kernel}, tmp_path / "model.safetensors", alias)
    assert model.load_weights(tmp_path) == (["layers/0/kernel"], [], [])
    assert (model.predict(np.eye(2, dtype="float32")) == kernel @ kernel).all()
