"""Orbax steps whose save was interrupted, and committed ones as each version leaves them."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest

import adapters

IN_PLACE = ocp.path.atomicity.CommitFileTemporaryPath
COMMIT_FILE, METADATA = "commit_success.txt", "_CHECKPOINT_METADATA"


def tree(step):
    return {"w": np.full(2, step, "float32")}


def loaded_step(path):
    model = adapters.Model(lambda params, x: params["w"] * x, params=tree(0))
    model.load_weights(path)
    return model.params["w"][0]


def remove(folder, *names):
    for name in names:
        for file in list(folder.rglob(name)):
            file.unlink()


@pytest.fixture(params=[IN_PLACE, ocp.path.atomicity.AtomicRenameTemporaryPath])
def interrupted(request, tmp_path, monkeypatch):
    """A copy of a manager's folder from just before it committed step 2, and its options."""
    kind, finalize = request.param, request.param.finalize

    async def copy_first(self, *args, **kwargs):
        if self.get_final().name == "2":
            shutil.copytree(tmp_path / "run", tmp_path / "copy")
        await finalize(self, *args, **kwargs)

    monkeypatch.setattr(kind, "finalize", copy_first)
    options = ocp.CheckpointManagerOptions(temporary_path_class=kind)
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(tree(step)))
    return tmp_path / "copy", options


@pytest.fixture
def committed(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave(tree(step)))
    return tmp_path


def test_an_uncommitted_step_is_passed_over_as_by_the_manager(interrupted):
    folder, options = interrupted
    assert loaded_step(folder) == 1
    with ocp.CheckpointManager(folder, options=options) as manager:
        assert manager.latest_step() == 1


def test_an_uncommitted_step_is_refused_by_name(interrupted):
    folder, _ = interrupted
    [step] = folder.glob("2*")
    shutil.rmtree(folder / "1")
    for path in (folder, step, step / "default"):
        with pytest.raises(ValueError, match=f"{step.name}' is an Orbax .* never committed"):
            loaded_step(path)


def test_a_step_that_lacks_only_its_own_commit_file_is_passed_over(committed):
    (committed / "2" / "default" / COMMIT_FILE).touch()
    (committed / "2" / COMMIT_FILE).unlink(missing_ok=True)
    assert loaded_step(committed) == 1


def test_a_step_without_metadata_is_passed_over_if_earlier_ones_have_commit_files(committed):
    remove(committed / "2", COMMIT_FILE, METADATA)
    (committed / "1" / COMMIT_FILE).touch()
    assert loaded_step(committed) == 1


def test_an_uncommitted_save_of_the_v1_api_is_refused(tmp_path):
    ocp.v1.save(tmp_path / "saved", tree(1))
    remove(tmp_path, COMMIT_FILE, METADATA)  # It writes these last.
    with pytest.raises(ValueError, match="never committed"):
        loaded_step(tmp_path / "saved")


@pytest.mark.parametrize("lacking", [[COMMIT_FILE], [COMMIT_FILE, METADATA]], ids=["0.6", "0.5"])
def test_the_steps_of_older_versions_load(committed, lacking):
    remove(committed, *lacking)
    assert loaded_step(committed) == loaded_step(committed / "2" / "default") == 2


def test_a_run_that_went_on_under_another_version_gives_its_latest_step(committed):
    remove(committed / "2", COMMIT_FILE)
    assert loaded_step(committed) == 2


def test_a_commit_file_is_enough(committed):
    (committed / "2" / METADATA).write_text(json.dumps({"init_timestamp_nsecs": 1}))
    (committed / "2" / COMMIT_FILE).touch()
    assert loaded_step(committed) == 2
