import csv
import json

import numpy as np
import pandas as pd
import pytest

from adapters.callbacks import CSVLogger
from adapters_tests.callbacks.scripted import play, val_losses

EPOCHS = val_losses(None, 3, None, 1 / 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "log.csv"


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_late_keys_stand_at_their_epochs(path):
    play(CSVLogger(path, separator=";"), EPOCHS)
    frame = pd.read_csv(path, sep=";")
    assert list(frame) == ["epoch", "loss", "val_loss"]
    np.testing.assert_array_equal(frame.epoch, range(4))
    np.testing.assert_allclose(frame.val_loss, [np.nan, 3, np.nan, 1 / 3], rtol=1e-15)
    assert list(path.parent.iterdir()) == [path]


def test_a_new_fit_replaces_or_appends(path):
    play(CSVLogger(path), EPOCHS)
    play(CSVLogger(path), [{"loss": 1.0}])
    path.write_bytes(path.read_bytes().rstrip())
    play(CSVLogger(path, append=True), [{"loss": 2.0, "f1": -0.5}])
    assert rows(path) == [["epoch", "f1", "loss"], ["0", "NA", "1.0"], ["0", "-0.5", "2.0"]]


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("written", [1, 2, 3, 4])
def test_resuming_from_any_checkpoint_gives_the_unbroken_file(path, append, written):
    def start(epochs):
        play(CSVLogger(path), val_losses(7, 8, 9))
        return play(CSVLogger(path, append=append), epochs)

    start(EPOCHS)
    unbroken = path.read_bytes()
    for index in range(written):
        checkpoint = start(EPOCHS[:written])[index]
        play(CSVLogger(path, append=append), EPOCHS, resume=checkpoint)
        assert path.read_bytes() == unbroken


def test_a_row_cut_by_the_interruption_is_dropped(path):
    epochs = val_losses(*range(12))
    checkpoints = play(CSVLogger(path), epochs)
    unbroken = path.read_bytes()
    path.write_bytes(unbroken[: unbroken.index(b"\n11,") + 2])
    play(CSVLogger(path), epochs, resume=checkpoints[10])
    assert path.read_bytes() == unbroken


def test_resuming_keeps_the_rows_of_other_runs(path):
    checkpoints = play(CSVLogger(path, append=True), EPOCHS[:2])
    play(CSVLogger(path, append=True), val_losses(7, 8, 9))
    play(CSVLogger(path, append=True), EPOCHS, resume=checkpoints[0])
    assert [row[0] for row in rows(path)[1:]] == list("0012123")


def test_text_stays_text(path):
    names = ["=1+1", "'=1+1", 'a,"b"', "two\nlines", "\x1b[2J", "[bold]é", "epoch"]
    logs = {name: float(index) for index, name in enumerate(names)} | {"note": "@SUM(A1)"}
    play(CSVLogger(path), [logs, logs | {"later": 1.0}])
    assert dict(zip(*rows(path)[:2], strict=True)) == {
        "epoch": "0",
        "'=1+1_1": "0.0",
        "'=1+1": "1.0",
        'a,"b"': "2.0",
        "two\nlines": "3.0",
        "\\x1b[2J": "4.0",
        "[bold]é": "5.0",
        "epoch_1": "6.0",
        "note": "'@SUM(A1)",
        "later": "NA",
    }


def test_a_large_array_is_one_whole_cell(path):
    matrix = np.arange(200 * 200).reshape(200, 200)
    play(CSVLogger(path), [{"matrix": matrix}, {"matrix": matrix, "later": 1.0}])
    np.testing.assert_array_equal(json.loads(pd.read_csv(path).matrix[0]), matrix)


def test_another_kind_of_file_is_not_appended_to(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("epoch;loss\n0;1.0\n")
    with pytest.raises(ValueError, match="Pass the separator that it was written with"):
        play(CSVLogger(path, append=True), EPOCHS)
    assert path.read_text() == "epoch;loss\n0;1.0\n"
    with pytest.raises(ValueError, match="separator must be one character"):
        CSVLogger(path, separator=", ")


def test_a_wider_file_stays_behind_its_link(path, tmp_path):
    path.parent.mkdir()
    (link := tmp_path / "link.csv").symlink_to(path)
    play(CSVLogger(link), EPOCHS)
    assert link.is_symlink() and rows(path)[0] == ["epoch", "loss", "val_loss"]


def test_only_the_first_process_writes(path, monkeypatch):
    monkeypatch.setattr("jax.process_index", lambda: 1)
    assert len(play(CSVLogger(path), EPOCHS)) == 4
    assert not path.parent.exists()
