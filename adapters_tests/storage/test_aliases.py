"""A shared weight that a safetensors file stores once, with its other names in the metadata."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import adapters

TABLE = np.arange(6, dtype="float32").reshape(2, 3)
METADATA = {"format": "pt", "notes": "tied", "head": "embed"}


def blank(*names, shape=TABLE.shape):
    params = {name: np.zeros(shape, "float32") for name in names}
    return adapters.Model(lambda params, x: x, params=params)


@pytest.fixture(params=["file", "in a shard", "in the index", "in the weight map"])
def source(request, tmp_path):
    in_index = request.param == "in the index"
    save_file({"embed": TABLE}, tmp_path / "1.safetensors", None if in_index else METADATA)
    names = ["embed", "head"] if request.param == "in the weight map" else ["embed"]
    index = {
        "metadata": {"total_size": 24, "tags": []} | (METADATA if in_index else {}),
        "weight_map": dict.fromkeys(names, "1.safetensors"),
    }
    if request.param != "file":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    return tmp_path


@pytest.mark.parametrize("names", [["embed"], ["head"], ["embed", "head"]], ids=" and ".join)
def test_a_model_takes_the_names_that_it_has(source, names):
    model = blank(*names)
    assert model.load_weights(source) == (names, [], [])
    assert_array_equal(list(model.params.values()), [TABLE] * len(names))


@pytest.mark.parametrize(
    "rename",
    [
        pytest.param({"head": "table"}, id="the alias"),
        pytest.param({"embed": None, "head": "table"}, id="with the stored name dropped"),
        pytest.param({"embed": "table", "head": "table"}, id="both"),
        pytest.param(lambda name, array: "table", id="both, with arrays"),
    ],
)
def test_an_alias_can_be_renamed(source, rename):
    model = blank("table")
    model.load_weights(source, rename=rename)
    assert_array_equal(model.params["table"], TABLE)


def test_each_name_is_converted_by_itself(source):
    def convert(name, array):
        array *= {"embed": 2, "head": 3}[name]
        return name, array

    model = blank("embed", "head")
    model.load_weights(source, rename=convert)
    assert_array_equal([model.params["embed"], model.params["head"]], [2 * TABLE, 3 * TABLE])


def test_two_conversions_cannot_land_on_one_weight(source):
    with pytest.raises(ValueError, match="different values"):
        blank("w").load_weights(source, rename=lambda name, array: ("w", array * len(name)))


def test_a_weight_that_no_name_places_is_unused_once(source):
    with pytest.raises(ValueError, match=r"wants 'other', and the file offers 'embed'\."):
        blank("other").load_weights(source, strict=False)


def test_other_metadata_is_no_alias(tmp_path):
    save_file({"pt": TABLE, "w": -TABLE}, tmp_path / "w.safetensors", METADATA | {"w": "pt"})
    model = blank("format", "notes", "head", "w")
    assert model.load_weights(tmp_path, strict=False).loaded == ["w"]
    assert_array_equal(model.params["w"], -TABLE)
