"""The same metrics, played to our callbacks and to Keras's, lead to the same decisions."""

import types

import keras
import numpy as np
import pytest

from adapters import callbacks
from adapters_tests.callbacks.scripted import holder, play, val_losses


def cases():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shared = {
            "patience": int(rng.integers(4)),
            "min_delta": float(rng.choice([0, 1.5])),
            "mode": str(rng.choice(["min", "max"])),
        }
        yield rng, val_losses(*rng.integers(10, size=12)), shared


def play_keras(callback, epochs):
    model = types.SimpleNamespace(stop_training=False)
    model.optimizer = types.SimpleNamespace(learning_rate=1.0)
    callback.set_model(model)
    callback.on_train_begin()
    for epoch, logs in enumerate(epochs):
        callback.on_epoch_end(epoch, dict(logs))
        if model.stop_training:
            break
    return model


def test_early_stopping():
    for rng, epochs, arguments in cases():
        arguments |= {"baseline": rng.choice([None, 4.5]), "start_from_epoch": int(rng.integers(3))}
        ours = callbacks.EarlyStopping(**arguments)
        theirs = keras.callbacks.EarlyStopping(**arguments)
        play(ours, epochs)
        play_keras(theirs, epochs)
        assert (ours.stopped_epoch, ours.best_epoch) == (theirs.stopped_epoch, theirs.best_epoch)


def test_reduce_lr_on_plateau():
    for rng, epochs, arguments in cases():
        arguments |= {"factor": 0.5, "cooldown": int(rng.integers(3)), "min_lr": 0.02}
        ours = holder(learning_rate=1.0)
        play(callbacks.ReduceLROnPlateau(**arguments), epochs, ours)
        theirs = play_keras(keras.callbacks.ReduceLROnPlateau(**arguments), epochs)
        assert ours.learning_rate == pytest.approx(theirs.optimizer.learning_rate)
