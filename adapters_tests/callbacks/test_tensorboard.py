import sys
import threading

import numpy as np
import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray

from adapters.callbacks import LambdaCallback, TensorBoard
from adapters_tests.callbacks.scripted import play, val_losses
from adapters_tests.tools import linear


def read(folder):
    events = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: [(e.step, make_ndarray(e.tensor_proto).tolist()) for e in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def test_metrics_go_to_two_runs_with_no_thread(tmp_path):
    epochs = [logs | {"matrix": np.eye(2), "a b": 2.0} for logs in val_losses(None, 3)]
    before, during = threading.active_count(), []
    count = LambdaCallback(on_epoch_end=lambda *_: during.append(threading.active_count()))
    play([TensorBoard(tmp_path), count], epochs)
    assert read(tmp_path / "train") == {
        "epoch_loss": [(0, 0.5), (1, 0.5)],
        "epoch_a b": [(0, 2.0), (1, 2.0)],
    }
    assert read(tmp_path / "validation") == {"epoch_loss": [(1, 3.0)]}
    assert max(during) <= before


def test_a_resumed_run_shows_each_epoch_once(tmp_path):
    checkpoints = play(TensorBoard(tmp_path), val_losses(4, 3, 9), finish=False)
    last = play(TensorBoard(tmp_path), val_losses(4, 3, 2, 1), resume=checkpoints[0])[-1]
    play(TensorBoard(tmp_path), val_losses(4, 3, 2, 1), resume=last)
    assert read(tmp_path / "validation") == {"epoch_loss": [(0, 4), (1, 3), (2, 2), (3, 1)]}
    assert [step for step, _ in read(tmp_path / "train")["epoch_loss"]] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("own", "fit"),
    [({"update_freq": 2}, {}), ({}, {"log_every": 2}), ({"update_freq": 2}, {"log_every": 3})],
)
def test_metrics_by_step_are_those_of_their_own_batches(own, fit, tmp_path):
    x = np.float32([8, 8, 0, 0])[:, None] * np.ones(4)
    fit = fit | {"batch_size": 1, "shuffle": False, "callbacks": [TensorBoard(tmp_path, **own)]}
    linear(lambda x, y_pred: x[:, 0] + 0 * y_pred).fit(x, validation_data=x, **fit)
    validated = {"batch_val_loss": [(4, 4)]} if "log_every" in fit else {}
    assert read(tmp_path / "batches") == {"batch_loss": [(2, 8), (4, 0)]} | validated


def test_histograms_count_every_weight(tmp_path):
    play(TensorBoard(tmp_path, histogram_freq=2), val_losses(1, 1, 1))
    histograms = read(tmp_path / "train")["w"]
    assert [step for step, _ in histograms] == [0, 2]
    for step, buckets in histograms:
        assert [(low, high, n) for low, high, n in buckets if n] == [(step, step, 2)]


def test_only_the_first_process_writes(tmp_path, monkeypatch):
    monkeypatch.setattr("jax.process_index", lambda: 1)
    play(TensorBoard(tmp_path, histogram_freq=1), val_losses(1))
    assert list(tmp_path.iterdir()) == []


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"jax-adapters\[tensorboard\]"):
        TensorBoard()
