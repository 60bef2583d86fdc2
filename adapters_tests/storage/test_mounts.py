"""Folders that refuse a save, that vanish, or that other hosts write to as well."""

import errno
import fcntl
import io
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import adapters
from adapters._saving import atomic
from adapters._saving.archive import save
from adapters._saving.checkpoint_folder import CheckpointFolder
from adapters_tests.tools import linear, points, same_bits

X, _ = points(8)
W = {"params/w": np.ones(4, np.float32)}


def fit(model, folder, epochs=4, **options):
    return model.fit(X, X[:, 0], epochs=epochs, checkpoint_dir=folder, verbose=0, **options)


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
        (Path, "open", opens_with(seek=refusal(errno.EINVAL)), "its header last"),
        (Path, "open", opens_with(write=refusal(errno.ENOSPC)), "No space"),
    ],
)
def test_an_unfit_folder_fails_before_training(tmp_path, monkeypatch, owner, name, stand_in, cause):
    model = linear()
    model.init(X)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, stand_in)
        with pytest.raises(OSError, match=f"{tmp_path.name}': .*{cause}.*Pass a checkpoint_dir"):
            fit(model, tmp_path)
    assert (model.step, os.listdir(tmp_path)) == (0, [])
    with CheckpointFolder(tmp_path):
        assert os.listdir(tmp_path) == [".adapters.lock"]


def test_a_deleted_folder_is_made_again_with_one_warning(tmp_path):
    folder, model, resumed = tmp_path / "run", linear(), linear()

    def delete(epoch, logs):
        if epoch in (2, 3):
            shutil.rmtree(folder, ignore_errors=True)

    with pytest.warns(UserWarning, match="earlier checkpoints are gone") as caught:
        fit(model, folder, 5, callbacks=[adapters.callbacks.LambdaCallback(on_epoch_end=delete)])
    assert len(caught) == 1
    fit(resumed, folder, 5)
    assert same_bits((resumed.params, resumed.step), (model.params, model.step))


@pytest.mark.parametrize("call", ["mkdir", "fsync", "replace", "unlink"])
def test_a_folder_that_vanishes_during_a_write_is_held_again(tmp_path, monkeypatch, call):
    directory, real = tmp_path / "run", getattr(os, call)

    def vanish(*arguments, **options):
        monkeypatch.setattr(os, call, real)
        shutil.rmtree(directory)
        return real(*arguments, **options)

    with CheckpointFolder(directory) as folder:
        folder.write(W, {"step": 1})
        folder.wait()
        monkeypatch.setattr(os, call, vanish)
        folder.write(W, {"step": 2})
        with pytest.warns(UserWarning, match="are gone"):
            assert folder.latest().meta == {"step": 2}
        with pytest.raises(RuntimeError, match="in use"), CheckpointFolder(directory):
            pass
    assert not list(directory.glob("*.tmp"))


@pytest.mark.filterwarnings("error")
def test_a_deleted_lock_is_taken_again_in_silence(tmp_path):
    with CheckpointFolder(tmp_path, keep=1) as folder:
        for _ in range(2):
            folder.write(W, {})
            folder.wait()
            (tmp_path / ".adapters.lock").unlink()


def test_without_locks_the_second_run_to_write_stops(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with CheckpointFolder(tmp_path, keep=1) as first, CheckpointFolder(tmp_path, keep=1) as second:
        for _ in range(2):
            first.write(W, {})
            first.wait()
        second.write(W, {})
        with pytest.raises(RuntimeError, match="in use by a live run"):
            second.wait()
    assert [path.name for path in tmp_path.glob("check*")] == ["checkpoint-000002.safetensors"]


def test_a_stage_that_was_deleted_and_made_again_is_not_put_in_place(tmp_path):
    with atomic.staged(tmp_path / "model", folder=True) as new:
        shutil.rmtree(new.parent)
        new.mkdir(parents=True)
        with pytest.raises(FileNotFoundError, match="deleted"):
            atomic.commit(new, tmp_path / "model")


def leftover(tmp_path, monkeypatch, host=None, pid=None):
    """The stage of a save by that process of that host, with no lock that this host could see."""
    with monkeypatch.context() as patch:
        if host:
            patch.setattr(socket, "gethostname", lambda: host)
        if pid:
            patch.setattr(os, "getpid", lambda: pid)
        with atomic.staged(tmp_path / "elsewhere" / "model") as new:
            new.write_text("half")
            return shutil.copytree(new.parent, tmp_path / new.parent.name)


def test_a_live_save_is_left_alone_where_locks_do_not_show(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    of_another_process = leftover(tmp_path, monkeypatch, pid=os.getppid())
    with atomic.staged(tmp_path / "first") as new:
        save(tmp_path / "second", W, {})
        assert new.parent.exists() and of_another_process.exists()


def test_a_killed_save_is_cleared_at_once_by_its_host_and_later_by_others(tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    ours = [leftover(tmp_path, monkeypatch, pid=pid) for pid in (ended.pid, os.getpid())]
    theirs = leftover(tmp_path, monkeypatch, "other", ended.pid)
    unnamed = shutil.copytree(theirs, tmp_path / f".adapters-{'0' * 16}.tmp")
    long_ago = (time.time() - 25 * 3600,) * 2
    for name, is_kept in [("lock", True), ("new", False)]:
        for stage in (theirs, unnamed):
            os.utime(stage / name, long_ago)
        save(tmp_path / "model", W, {})
        assert [stage.exists() for stage in (*ours, theirs, unnamed)] == [0, 0, is_kept, is_kept]
