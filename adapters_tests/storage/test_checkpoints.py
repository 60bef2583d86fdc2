import resource
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from adapters import DamagedFileError
from adapters._saving.checkpoint_folder import CheckpointFolder
from adapters_tests.storage.helpers import ODD_NAME, flip, join_file, split_file


def write(directory, *steps, keep=3):
    with CheckpointFolder(directory, keep) as folder:
        for step in steps:
            folder.write({"params/w": np.full(100, step, np.float32)}, {"step": step})


def file(directory, number):
    return directory / f"checkpoint-{number:06d}.safetensors"


def numbers(directory):
    return sorted(int(path.stem.split("-")[1]) for path in directory.glob("checkpoint-*"))


def latest_step(directory):
    with CheckpointFolder(directory) as folder:
        return folder.latest().meta["step"]


def test_keeps_the_newest_across_runs_and_leaves_no_thread(tmp_path):
    directory, threads = tmp_path / ODD_NAME / "run", set(threading.enumerate())
    with CheckpointFolder(directory) as folder:
        assert folder.latest() is None
    write(directory, 1, 2, 3, 4)
    assert numbers(directory) == [2, 3, 4]
    write(directory, 5)
    assert (numbers(directory), latest_step(directory)) == ([3, 4, 5], 5)
    assert set(threading.enumerate()) <= threads


def test_later_changes_by_the_caller_do_not_reach_the_checkpoint(tmp_path):
    array, meta = np.zeros(1000, np.float32), {"history": [1]}
    with CheckpointFolder(tmp_path) as folder:
        folder.write({"a": array}, meta)
        array += 1
        meta["history"].append(2)
        saved = folder.latest()
    assert saved.meta == {"history": [1]}
    assert not np.any(saved.read(saved.shapes)["a"])


def test_damaged_checkpoints_are_passed_over_and_do_not_count_as_kept(tmp_path):
    write(tmp_path, 1, 2, 3)
    flip(file(tmp_path, 3))
    file(tmp_path, 2).write_bytes(file(tmp_path, 2).read_bytes()[:100])
    with pytest.warns(UserWarning, match="Passing over") as caught:
        assert latest_step(tmp_path) == 1
    assert len(caught) == 2
    write(tmp_path, 4, keep=2)
    assert numbers(tmp_path) == [1, 2, 3, 4]
    write(tmp_path, 5, keep=2)
    assert numbers(tmp_path) == [4, 5]


def test_a_checkpoint_that_text_has_replaced_is_passed_over(tmp_path):
    write(tmp_path, 1, 2)
    file(tmp_path, 2).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.warns(UserWarning, match="Passing over"):
        assert latest_step(tmp_path) == 1


def test_no_whole_checkpoint_is_an_error(tmp_path):
    write(tmp_path, 1)
    flip(file(tmp_path, 1))
    with pytest.warns(UserWarning), pytest.raises(DamagedFileError, match="Every checkpoint"):
        latest_step(tmp_path)


def test_a_newer_version_is_not_passed_over(tmp_path):
    write(tmp_path, 1, 2)
    header, body = split_file(file(tmp_path, 2))
    header["__metadata__"]["adapters.manifest"] = '{"version": 4}'
    join_file(file(tmp_path, 2), header, body)
    with pytest.raises(ValueError, match="version 4"):
        latest_step(tmp_path)


def test_only_our_own_files_are_deleted(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, file(tmp_path, 1))
    file(tmp_path, 2).write_text("mine")
    (tmp_path / "checkpoint-000003").mkdir()
    write(tmp_path, 1, 2, 3, keep=1)
    assert numbers(tmp_path) == [1, 2, 3, 6]


@pytest.mark.parametrize(
    ("name", "value"),
    [("params/w", np.nan), ("params/w", np.inf), ("ema_params/w", -np.inf)],
)
def test_nonfinite_weights_never_replace_good_ones(tmp_path, name, value):
    write(tmp_path, 1)
    with (
        pytest.raises(FloatingPointError, match=name),
        CheckpointFolder(tmp_path, keep=1) as folder,
    ):
        folder.write({name: np.array([1, value], jnp.bfloat16)}, {})
    assert numbers(tmp_path) == [1]


def test_an_infinite_state_and_a_nan_metric_are_saved(tmp_path):
    with CheckpointFolder(tmp_path) as folder:
        folder.write({"states/both": np.float32([np.inf, np.nan]), "sums": np.float32(np.nan)}, {})
    assert numbers(tmp_path) == [1]


def test_a_held_folder_is_refused(tmp_path):
    with CheckpointFolder(tmp_path):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="in use by a live run"):
                write(tmp_path, 1)
    write(tmp_path, 1)
    assert numbers(tmp_path) == [1]


@pytest.mark.parametrize("then", [lambda f: f.wait(), lambda f: f.write({}, {}), lambda f: None])
def test_a_failed_write_is_raised_by_whatever_comes_next(tmp_path, then):
    write(tmp_path, 1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, before[1]))
    try:
        with pytest.raises(OSError, match="too large"), CheckpointFolder(tmp_path, 1) as folder:
            folder.write({"a": np.zeros(2**24, np.uint8)}, {})
            then(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert latest_step(tmp_path) == 1
