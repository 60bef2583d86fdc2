import pytest

from adapters_tests.released.programs import assert_resumes


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_sharded_checkpoint_from_midway_through_an_epoch_resumes(version, tmp_path):
    assert_resumes(version, "sharded-run", tmp_path)
