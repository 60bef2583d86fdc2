"""Which checkpoints a run keeps, and which it resumes from."""

import contextlib
import os
import resource
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import adapters
from adapters import DamagedFileError
from adapters.callbacks import LambdaCallback
from adapters_tests.storage.helpers import ODD_NAME, Keeper, flip, join_file, split_file, train
from adapters_tests.tools import linear


def file(directory, number):
    return directory / f"checkpoint-{number:06d}.safetensors"


def numbers(directory):
    return sorted(int(path.stem.split("-")[1]) for path in directory.glob("checkpoint-*"))


def test_keeps_the_newest_across_runs_and_leaves_no_thread(tmp_path):
    directory, threads = tmp_path / ODD_NAME / "run", set(threading.enumerate())
    assert train(directory, 4) == [0, 1, 2, 3]
    assert numbers(directory) == [2, 3, 4]
    assert train(directory, 5) == [4]
    assert numbers(directory) == [3, 4, 5]
    assert set(threading.enumerate()) <= threads


def test_later_changes_by_the_caller_do_not_reach_the_checkpoint(tmp_path):
    def change(epoch, logs):
        state["array"] += 1
        state["history"].append(epoch)

    state = {"array": np.zeros(1000, np.float32), "history": []}
    train(tmp_path, 2, Keeper(state), LambdaCallback(on_epoch_begin=change))
    file(tmp_path, 2).unlink()
    train(tmp_path, 2, keeper := Keeper(), LambdaCallback())
    assert keeper.state["history"] == [0]
    assert (keeper.state["array"] == 1).all()


def test_damaged_checkpoints_are_passed_over_and_do_not_count_as_kept(tmp_path):
    train(tmp_path, 3)
    flip(file(tmp_path, 3))
    file(tmp_path, 2).write_bytes(file(tmp_path, 2).read_bytes()[:100])
    with pytest.warns(UserWarning, match="Passing over") as caught:
        assert train(tmp_path, 3) == [1, 2]
    assert len(caught) == 2
    assert numbers(tmp_path) == [1, 2, 3, 4, 5]
    train(tmp_path, 4)
    assert numbers(tmp_path) == [4, 5, 6]


def test_a_checkpoint_that_text_has_replaced_is_passed_over(tmp_path):
    train(tmp_path, 2)
    file(tmp_path, 2).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.warns(UserWarning, match="Passing over"):
        assert train(tmp_path, 2) == [1]


def test_no_whole_checkpoint_is_an_error(tmp_path):
    train(tmp_path, 1)
    flip(file(tmp_path, 1))
    with pytest.warns(UserWarning), pytest.raises(DamagedFileError, match="Every checkpoint"):
        train(tmp_path, 2)


def test_a_newer_version_is_not_passed_over(tmp_path):
    train(tmp_path, 2)
    header, body = split_file(file(tmp_path, 2))
    header["__metadata__"]["adapters.manifest"] = '{"version": 4}'
    join_file(file(tmp_path, 2), header, body)
    with pytest.raises(ValueError, match="version 4"):
        train(tmp_path, 3)


@pytest.mark.filterwarnings("ignore:Passing over")
def test_only_our_own_files_are_deleted(tmp_path):
    train(tmp_path, 1)
    safetensors.numpy.save_file({"w": np.ones(2)}, file(tmp_path, 2))
    file(tmp_path, 3).write_text("mine")
    (tmp_path / "checkpoint-000004").mkdir()
    train(tmp_path, 5)
    assert numbers(tmp_path) == [2, 3, 4, 6, 7, 8]


@pytest.mark.parametrize(
    ("name", "value"), [("params/w", np.nan), ("ema_params/w", np.inf), ("ema_params/w", -np.inf)]
)
def test_nonfinite_weights_never_replace_good_ones(tmp_path, name, value):
    def spoil(epoch, logs):
        model.load_weights({name: np.float32([1, 1, 1, value])}, strict=False)

    train(tmp_path, 1, model=(model := linear(ema=0.5)))
    with pytest.raises(adapters.NonFiniteError, match=f"No checkpoint was written.*'{name}'"):
        train(tmp_path, 2, LambdaCallback(on_epoch_end=spoil), model=model)
    assert numbers(tmp_path) == [1]


def test_other_arrays_that_are_not_finite_are_saved(tmp_path):
    train(tmp_path, 1, Keeper({"both": jnp.float32([np.inf, np.nan])}))
    assert numbers(tmp_path) == [1]


def test_a_held_folder_is_refused(tmp_path):
    def intrude(epoch, logs):
        with pytest.raises(RuntimeError, match="in use by a live run"):
            train(tmp_path, 3)

    assert train(tmp_path, 2, LambdaCallback(on_epoch_begin=intrude)) == [0, 1]
    assert train(tmp_path, 3) == [2]


def test_a_forked_child_does_not_release_the_lock(tmp_path):
    def fork_and_intrude(epoch, logs):
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        with pytest.raises(RuntimeError, match="in use by a live run"):
            train(tmp_path, 3)

    with pytest.warns((RuntimeWarning, DeprecationWarning), match="fork"):
        train(tmp_path, 1, LambdaCallback(on_epoch_begin=fork_and_intrude))


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("epochs", [2, 4], ids=["at the end", "at the next write"])
def test_a_failed_write_is_raised_by_whatever_comes_next(tmp_path, epochs):
    train(tmp_path, 1)
    large = Keeper({"array": np.zeros(2**24, np.uint8)})
    with files_of_at_most(2**24), pytest.raises(OSError, match="too large"):
        train(tmp_path, epochs, large)
    assert train(tmp_path, 2) == [1]
