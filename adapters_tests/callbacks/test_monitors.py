import math
import os

import numpy as np
import pytest

from adapters.callbacks import EarlyStopping, ModelCheckpoint, ReduceLROnPlateau
from adapters_tests.callbacks.scripted import holder, play, val_losses


def saver():
    saved = []
    model = holder(
        save=lambda path: saved.append(os.path.basename(path)), _params_are_finite=lambda: True
    )
    return model, saved


@pytest.mark.parametrize(
    ("losses", "arguments", "epochs", "best_epoch"),
    [
        ((3, 1, 2), {"patience": 5}, 3, 1),
        ((3, 1, 2, 1, 0), {"patience": 2}, 4, 1),
        ((3, 2.9, 2.8, 0), {"patience": 2, "min_delta": 0.5}, 3, 0),
        ((0, 5, 4, 6, 0), {"start_from_epoch": 1}, 4, 2),
        ((math.nan, 2, math.nan, math.nan, 0), {"patience": 2}, 4, 1),
        ((None, 1, None, 2, None, 3, None, 0), {"patience": 2}, 6, 1),
        ((1, 3, 2, 9), {"mode": "max"}, 3, 1),
    ],
)
def test_early_stopping_stops_and_restores(losses, arguments, epochs, best_epoch):
    model, stopper = holder(), EarlyStopping(restore_best_weights=True, **arguments)
    for _ in range(2):  # A second fit starts afresh.
        model.stop_training = False
        assert len(play(stopper, val_losses(*losses), model)) == epochs
        assert model.params["w"][0] == stopper.best_epoch == best_epoch


def test_early_stopping_resumes_from_any_epoch_and_stays_stopped():
    epochs = val_losses(3, 1, 2, 2, 0)
    for checkpoint in play(EarlyStopping(patience=2, restore_best_weights=True), epochs):
        model = holder(params={"w": np.full(2, -1.0)})
        stopper = EarlyStopping(patience=2, restore_best_weights=True)
        assert checkpoint[0] + len(play(stopper, epochs, model, resume=checkpoint)) == 4
        assert (model.params["w"][0], stopper.stopped_epoch) == (1, 3)
    assert len(play(EarlyStopping(patience=3), epochs, resume=checkpoint)) == 1


def test_the_best_of_another_metric_is_not_resumed():
    epochs = [{"loss": 0.1, "f1": f1} for f1 in (0.0, 0.05, 0.01)]
    stopper = EarlyStopping("f1", patience=9)
    play(stopper, epochs, resume=play(EarlyStopping("loss"), epochs)[0])
    assert stopper.best == 0.05


@pytest.mark.parametrize(
    ("monitor", "logs", "params", "message"),
    [
        ("los", {"loss": 1.0}, {}, "Did you mean 'loss'.*keys are: 'loss'"),
        ("val_f2", {"loss": 1.0, "val_loss": 1.0}, {}, "keys are: 'loss', 'val_loss'"),
        ("val_loss", {"loss": 1.0}, {"do_validation": False}, "Pass validation_data"),
        ("size", {"size": 1.0}, {}, 'Pass mode="max" or mode="min"'),
        ("f1", {"f1": np.ones(3)}, {}, r"shape \(3,\)"),
    ],
)
def test_an_unusable_monitor_fails_at_the_first_epoch(monitor, logs, params, message):
    for callback in (
        EarlyStopping(monitor),
        ReduceLROnPlateau(monitor),
        ModelCheckpoint("unused", monitor, save_best_only=True),
    ):
        with pytest.raises(ValueError, match=message):
            play(callback, [logs], holder(learning_rate=1.0), finish=False, **params)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EarlyStopping(mode="maximum"), "Choose from"),
        (lambda: EarlyStopping(patience=-1), "patience"),
        (lambda: EarlyStopping(min_delta="0.1"), "min_delta must be a number"),
        (lambda: EarlyStopping(3), "monitor must be a key"),
        (lambda: ReduceLROnPlateau(factor=1), "factor"),
        (lambda: ReduceLROnPlateau(min_lr=-1), "min_lr"),
        (lambda: ModelCheckpoint("a", save_freq="batch"), "save_freq"),
        (lambda: ModelCheckpoint("a", save_freq=2, save_best_only=True), "between batches"),
        (lambda: ModelCheckpoint("{epoch"), "double a brace"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_each_rate_is_lowered_to_the_floor_and_never_raised(capsys):
    model = holder(learning_rate={"body": 0.01, "head": 1.0})
    reducer = ReduceLROnPlateau(factor=0.25, patience=1, min_lr=0.1, verbose=1)
    play(reducer, val_losses(1, 1, 1, 1, 1), model)
    assert model.learning_rate == {"body": 0.01, "head": 0.1}
    assert capsys.readouterr().out.count("Lowered") == 2


def test_the_plateau_count_is_resumed():
    epochs = val_losses(1, 2, 2, 2)
    checkpoint = play(ReduceLROnPlateau(patience=3), epochs, holder(learning_rate=1.0))[1]
    model = holder(learning_rate=1.0)
    play(ReduceLROnPlateau(patience=3), epochs, model, resume=checkpoint)
    assert model.learning_rate == 0.1


def test_only_the_best_is_saved_across_a_resume(tmp_path):
    def make():
        path = tmp_path / "new" / "{epoch:02d}-{val_loss:.1f}"
        return ModelCheckpoint(path, save_best_only=True, initial_value_threshold=4)

    epochs = val_losses(5, 3, None, 3.5, math.nan, 1)
    model, saved = saver()
    checkpoints = play(make(), epochs, model)
    assert saved == ["02-3.0", "06-1.0"]
    model, saved = saver()
    play(make(), epochs, model, resume=checkpoints[2])
    assert saved == ["06-1.0"]


def test_a_field_that_the_logs_lack_is_named():
    with pytest.raises(ValueError, match=r"asks for 'los'.*Did you mean 'loss'"):
        play(ModelCheckpoint("{los:.2f}"), val_losses(1), saver()[0])
