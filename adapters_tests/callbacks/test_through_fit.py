"""The callbacks, driven by a real `Model`."""

import io

import numpy as np
import optax
import pandas as pd
import pytest

import adapters
from adapters.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TensorBoard,
)
from adapters_tests.callbacks.test_tensorboard import read
from adapters_tests.tools import leaves, weights

X = np.float32([[1], [1], [1]])
Y = np.float32([[4], [2], [0]])
DATA = {"x": X, "y": Y, "batch_size": 1, "shuffle": False, "verbose": 0}


def line(optimizer=None, **arguments):
    return adapters.Model(
        lambda params, x: x * params["w"],
        params={"w": np.zeros(1, "float32")},
        loss=lambda y_true, y_pred: abs(y_true - y_pred),
        optimizer=optimizer or optax.sgd(0.125),
        **arguments,
    )


def scripted(*values):
    return LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_loss=values[epoch]))


class Crash(Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch_end(self, epoch, logs=None):
        if epoch == self.epoch:
            raise RuntimeError("crash")


def test_line_history_csv_and_events_agree(tmp_path, capsys):
    logs = [CSVLogger(tmp_path / "log.csv"), TensorBoard(tmp_path, update_freq="batch")]
    history = line(optax.sgd(0.0)).fit(**DATA | {"verbose": "auto"}, callbacks=logs)
    assert history.history["loss"] == [2.0] == list(pd.read_csv(tmp_path / "log.csv").loss)
    assert read(tmp_path / "train")["epoch_loss"] == [(0, 2.0)]
    assert read(tmp_path / "batches")["batch_loss"] == [(1, 4.0), (2, 2.0), (3, 0.0)]
    (printed,) = capsys.readouterr().out.splitlines()
    assert printed.startswith("Epoch 1/1  3 steps") and "loss: 2.0000" in printed


def test_f1_is_maximised():
    model = adapters.Model(
        lambda params, x: x * params["w"] + 1,
        params={"w": np.zeros(1, "float32")},
        loss="binary_crossentropy",
        metrics=[adapters.metrics.F1Score(name="f1")],
        optimizer=optax.sgd(0.1),
    )
    scores = LambdaCallback(on_epoch_end=lambda e, logs: logs.update(f1=(0.2, 0.6, 0.4, 0.9)[e]))
    stopper = EarlyStopping("f1")
    model.fit(X, np.sign(Y), epochs=4, verbose=0, callbacks=[scores, stopper])
    assert (stopper.best, stopper.stopped_epoch) == (0.6, 2)


def test_a_val_key_waits_for_validation_but_not_for_ever():
    model, stopper = line(), EarlyStopping(patience=9)
    with pytest.raises(ValueError, match="Pass validation_data"):
        model.fit(**DATA, epochs=4, callbacks=[stopper])
    assert model.step == 0
    history = model.fit(
        **DATA, epochs=4, validation_data=(X, Y), validation_freq=2, callbacks=[stopper]
    )
    assert stopper.best == min(history.history["val_loss"])


def test_a_lowered_rate_is_the_one_that_trains():
    model = line(optax.inject_hyperparams(optax.sgd)(0.125))
    reducer = ReduceLROnPlateau(factor=0.5, patience=1)
    model.fit(X, X * 9, epochs=4, verbose=0, callbacks=[scripted(1, 1, 1, 1), reducer])
    assert model.params["w"][0] == 0.125 + 0.125 + 0.0625 + 0.03125


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(0.1), optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 9))],
)
def test_a_rate_that_cannot_be_set_fails_before_training(optimizer):
    model = line(optimizer)
    with pytest.raises(ValueError, match="inject_hyperparams"):
        model.fit(**DATA, callbacks=[ReduceLROnPlateau("loss")])
    assert model.step == 0


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_file_holds_the_best_epoch(tmp_path, weights_only):
    path = tmp_path / "new" / "best.safetensors"
    saver = ModelCheckpoint(path, save_best_only=True, save_weights_only=weights_only)
    line().fit(X, X * 9, epochs=3, verbose=0, callbacks=[scripted(3, 1, 2), saver])
    loaded = line()
    loaded.init(X, Y)
    (loaded.load_weights if weights_only else loaded.load)(path)
    assert loaded.params["w"][0] == 0.25


def test_batches_between_saves_are_counted_across_epochs(tmp_path):
    saver = ModelCheckpoint(tmp_path / "{epoch}-{batch}.safetensors", save_freq=2)
    line().fit(**DATA, epochs=2, callbacks=[saver])
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["1-2", "2-1", "2-3"]


def test_a_crashed_run_resumes_to_the_same_logs_and_weights(tmp_path):
    def run(name, *more):
        model = line(optax.inject_hyperparams(optax.sgd)(0.125), ema=0.5)
        callbacks = [
            scripted(3, 1, 2, 2, 2, 2, 0, 0),
            ReduceLROnPlateau(factor=0.5, patience=2),
            EarlyStopping(patience=4, restore_best_weights=True),
            CSVLogger(tmp_path / f"{name}.csv"),
            *more,
        ]
        history = model.fit(**DATA, epochs=8, callbacks=callbacks, checkpoint_dir=tmp_path / name)
        logged = (tmp_path / f"{name}.csv").read_text()
        return history.epoch, history.history, logged, [w.tolist() for w in leaves(weights(model))]

    unbroken = run("unbroken")
    assert unbroken[0] == list(range(6))
    with pytest.raises(RuntimeError, match="crash"):
        run("broken", Crash(3))
    assert run("broken") == unbroken
    assert run("broken") == unbroken


def test_a_stopped_run_trains_on_only_with_more_epochs_and_patience(tmp_path):
    def epochs_run(epochs, patience):
        callbacks = [scripted(*range(9)), EarlyStopping(patience=patience)]
        history = line().fit(**DATA, epochs=epochs, callbacks=callbacks, checkpoint_dir=tmp_path)
        return len(history.epoch)

    assert [epochs_run(5, 1), epochs_run(6, 1), epochs_run(6, 3)] == [2, 2, 4]


def test_an_exception_leaves_files_closed_and_the_model_usable(tmp_path):
    model, logger = line(), CSVLogger(tmp_path / "log.csv")
    with pytest.raises(RuntimeError, match="crash"):
        model.fit(**DATA, epochs=3, callbacks=[logger, TensorBoard(tmp_path), Crash(1)])
    assert not any(isinstance(value, io.IOBase) for value in vars(logger).values())
    assert [step for step, _ in read(tmp_path / "train")["epoch_loss"]] == [0, 1]
    assert model.fit(**DATA).epoch == [0]
