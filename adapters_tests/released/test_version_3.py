"""What format version 3 added keeps opening."""

import optax
import pytest

import adapters
from adapters_tests.released import programs
from adapters_tests.released.programs import FIXTURES, PARAMS, PLAIN, X, Y
from adapters_tests.tools import assert_close


def test_a_weighted_stream_resumes_from_midway_through_an_update(tmp_path):
    programs.assert_resumes(3, "weighted-run", tmp_path)


def test_a_loader_resumes_from_its_state(tmp_path, capsys):
    programs.assert_resumes(3, "loader-run", tmp_path)
    assert "own state_dict" in capsys.readouterr().out


def test_best_weights_by_path_are_resumed(tmp_path):
    programs.assert_resumes(3, "stopping-run", tmp_path)


def test_a_run_knows_the_best_files_that_it_keeps(tmp_path):
    (unbroken := tmp_path / "unbroken").mkdir()
    programs.assert_resumes(3, "keeping-run", resumed := tmp_path / "resumed", within=unbroken)
    assert [adapters.describe(path)["step"] for path in sorted(resumed.glob("kept-*"))] == [3, 6]
    assert adapters.describe(resumed / "kept-1.safetensors")["options"]["clip_norm"] == 1


def test_what_a_callback_changed_is_resumed(tmp_path):
    programs.assert_resumes(3, "unfreezing-run", tmp_path)


def test_a_best_file_knows_its_value(tmp_path):
    best = (FIXTURES / "v3-best.safetensors").read_bytes()
    (path := tmp_path / "best.safetensors").write_bytes(best)
    model = adapters.Model(programs.two_layers, "mse", None, optax.sgd(0.02), params=PARAMS)
    model.load(path)
    programs.best_run(path, model, labels=-9 * Y)
    assert path.read_bytes() == best


def test_a_run_knows_the_weights_and_the_rate_that_it_began_with(tmp_path):
    programs.assert_resumes(3, "loaded-run", tmp_path)
    model = adapters.Model(programs.two_layers, "mse", None, "sgd", params=PARAMS)
    with pytest.raises(ValueError, match="began with loaded weights"):
        model.fit(X, Y, checkpoint_dir=tmp_path, **PLAIN)
    model.load(FIXTURES / "v3-loaded-run" / "checkpoint-000003.safetensors")
    assert model.learning_rate == pytest.approx(0.005)


def test_a_save_knows_its_preprocess():
    path = FIXTURES / "v3-preprocessed.safetensors"
    loaded, trained = programs.preprocessed(), programs.preprocessed()
    loaded.load(path)
    trained.fit(X, Y, **PLAIN)
    assert_close(loaded.predict(X), trained.predict(X))
    with pytest.raises(ValueError, match="trained with preprocess="):
        adapters.Model(programs.two_layers, params=PARAMS).load(path)


@pytest.mark.backend("keras")
def test_a_shuffled_py_dataset_resumes_from_midway(tmp_path):
    programs.assert_resumes(3, "py-dataset-run", tmp_path)
