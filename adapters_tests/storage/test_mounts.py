"""Folders that refuse a save, that vanish, or that other hosts write to as well."""

import errno
import fcntl
import io
import os
import shutil
import time
from pathlib import Path

import pytest

from adapters.callbacks import LambdaCallback
from adapters_tests.storage.helpers import X, train
from adapters_tests.tools import linear, same_bits

LOCK = ".adapters.lock"


def refusal(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def opens_with(**methods):
    kind = type("File", (io.FileIO,), methods)
    return lambda path, mode: kind(path, mode)


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "cause"),
    [
        (os, "replace", refusal(errno.ENOSYS), "not implemented, on renaming a file"),
        (os, "fsync", refusal(errno.EINVAL), "fsync"),
        (os, "mkdir", refusal(errno.EROFS), "Read-only"),
        (Path, "open", opens_with(write=refusal(errno.ENOSPC)), "No space"),
    ],
)
def test_an_unfit_folder_fails_before_training(tmp_path, monkeypatch, owner, name, stand_in, cause):
    model = linear()
    model.init(X)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, stand_in)
        with pytest.raises(OSError, match=f"{tmp_path.name}': .*{cause}.*Pass a checkpoint_dir"):
            train(tmp_path, 4, model=model)
    assert (model.step, os.listdir(tmp_path)) == (0, [LOCK])
    train(tmp_path, 1)
    assert sorted(os.listdir(tmp_path)) == [LOCK, "checkpoint-000001.safetensors"]


def test_a_mount_that_writes_only_in_order_will_do(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", opens_with(seek=refusal(errno.EINVAL)))
        train(tmp_path, 1)
    assert train(tmp_path, 2) == [1]


def test_a_deleted_folder_is_made_again_with_one_warning(tmp_path):
    folder, model, resumed = tmp_path / "run", linear(), linear()

    def delete(epoch, logs):
        if epoch in (2, 3):
            shutil.rmtree(folder, ignore_errors=True)

    with pytest.warns(UserWarning, match="earlier checkpoints are gone") as caught:
        train(folder, 5, LambdaCallback(on_epoch_end=delete), model=model)
    assert len(caught) == 1
    train(folder, 5, model=resumed)
    assert same_bits((resumed.params, resumed.step), (model.params, model.step))


@pytest.mark.parametrize("call", ["mkdir", "fsync", "replace", "unlink"])
def test_a_folder_that_vanishes_during_a_write_is_held_again(tmp_path, monkeypatch, call):
    directory, real = tmp_path / "run", getattr(os, call)

    def vanish(*arguments, **options):
        monkeypatch.undo()
        shutil.rmtree(directory)
        return real(*arguments, **options)

    def meddle(epoch, logs):
        if epoch == 1:
            monkeypatch.setattr(os, call, vanish)
        if epoch == 3:  # To start the third write, the run has waited for the second.
            with pytest.raises(RuntimeError, match="in use"):
                train(directory, 4)

    train(directory, 1)
    with pytest.warns(UserWarning, match="are gone"):
        train(directory, 4, LambdaCallback(on_epoch_end=meddle))
    assert not list(directory.glob("*.tmp"))
    assert train(directory, 5) == [4]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_deleted_lock_is_taken_again_in_silence(tmp_path):
    train(tmp_path, 1)
    train(tmp_path, 2, LambdaCallback(on_epoch_end=lambda *_: (tmp_path / LOCK).unlink()))
    assert (tmp_path / LOCK).exists()


def test_without_locks_the_second_run_to_write_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusal(errno.ENOLCK))
    with pytest.raises(RuntimeError, match="in use by a live run"):
        train(tmp_path, 1, LambdaCallback(on_epoch_begin=lambda *_: train(tmp_path, 2)))
    assert train(tmp_path, 3) == [2]


def test_a_stage_that_was_deleted_and_made_again_is_not_put_in_place(tmp_path, monkeypatch):
    def delete(descriptor):
        [stage] = tmp_path.glob("*.tmp")
        shutil.rmtree(stage)
        stage.mkdir()
        (stage / "new").touch()

    monkeypatch.setattr(os, "fsync", delete)
    with pytest.raises(FileNotFoundError, match="deleted"):
        linear().save(tmp_path / "model")
    assert os.listdir(tmp_path) == []


def leftover(folder, name="0" * 16):
    """The staging folder of a save that was killed, or is under way on another host."""
    (stage := folder / f".adapters-{name}.tmp").mkdir(parents=True)
    for file in ("lock", "new"):
        (stage / file).touch()
    return stage


@pytest.mark.parametrize("name", ["0" * 16, f"{'a' * 12}-123-{'0' * 16}"])
def test_a_killed_save_is_cleared_once_all_its_files_are_a_day_old(tmp_path, name):
    stage = leftover(tmp_path, name)
    for file, is_kept in [("lock", True), ("new", False)]:
        os.utime(stage / file, (time.time() - 25 * 3600,) * 2)
        linear().save(tmp_path / "model")
        assert stage.exists() == is_kept


def test_a_run_clears_killed_writes_at_once_and_before_it_needs_their_room(tmp_path, monkeypatch):
    stages = [leftover(tmp_path / name) for name in ("", "adapters.frozen", "adapters.history")]
    monkeypatch.setattr(os, "fsync", refusal(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        train(tmp_path, 1)
    assert [stage for stage in stages if stage.exists()] == []


def test_without_locks_a_run_leaves_the_writes_of_others_alone(tmp_path, monkeypatch):
    stage = leftover(tmp_path)
    monkeypatch.setattr(fcntl, "flock", refusal(errno.ENOLCK))
    train(tmp_path, 1)
    assert stage.exists()
