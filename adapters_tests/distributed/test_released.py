import os
import shutil

import pytest

import adapters
from adapters_tests.released.programs import (
    FIXTURES,
    PARAMS,
    assert_resumes,
    sharded_run,
    two_layers,
)
from adapters_tests.storage.helpers import ODD_NAME, flip
from adapters_tests.tools import same_bits


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_sharded_checkpoint_from_midway_through_an_epoch_resumes(version, tmp_path):
    assert_resumes(version, "sharded-run", tmp_path)


@pytest.fixture
def by_orbax(tmp_path):
    """A folder of version 2, under a name that Orbax would read as a pattern."""
    [checkpoint] = (FIXTURES / "v2-sharded-run").glob("checkpoint-*")
    return shutil.copytree(checkpoint, tmp_path / ODD_NAME)


def params_at(path):
    (model := adapters.Model(two_layers, params=PARAMS)).load(path)
    return model.params


def test_an_older_folder_loads_on_one_device_and_a_new_save_replaces_all_of_it(by_orbax):
    [model], _ = sharded_run()
    model.load(by_orbax)
    assert same_bits(params_at(by_orbax), model.params)
    model.save(by_orbax)
    assert sorted(os.listdir(by_orbax)) == ["adapters.safetensors", "adapters.shards"]
    assert same_bits(params_at(by_orbax), model.params)


def test_damage_to_an_older_folder_is_noticed(by_orbax):
    for path in (by_orbax / "adapters.orbax").rglob("d/*"):
        flip(path, path.stat().st_size // 2)
    with pytest.raises(adapters.DamagedFileError):
        params_at(by_orbax)
