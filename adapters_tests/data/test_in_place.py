"""Data that a callback changes in place."""

import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import assert_close, linear, points

X, _ = points(32)
T = X.sum(1)  # What `linear` predicts at first.
QUIET = {"batch_size": 8, "verbose": 0}


def placed(array, offset):
    """A copy that begins `offset` bytes after a multiple of 64. JAX shares only aligned memory."""
    room = np.zeros(array.nbytes + 128, "uint8")
    first = -room.ctypes.data % 64 + offset
    copy = room[first : first + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


def mapped(array, folder):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r+")


def assign(target, values):
    if isinstance(target, pd.DataFrame | pd.Series):
        target.iloc[:] = values
    elif isinstance(target, pl.DataFrame):
        target[target.columns] = values
    elif isinstance(target, dict):
        target["x"] = values
    else:
        target[:] = values.tolist()


def still(seed=0):
    return linear("mae", optimizer=optax.sgd(0.0), seed=seed)


KINDS = {
    "aligned x": lambda _: (placed(X, 0), T.astype(float)),
    "aligned y": lambda _: (placed(X, 16), placed(T, 0)),
    "pandas": lambda _: (pd.DataFrame(X.copy()), placed(T, 0)),
    "polars": lambda _: (pl.DataFrame(X.copy()), placed(T, 0)),
    "series": lambda _: (placed(X, 0), pd.Series(T.copy())),
    "lists": lambda _: (X.tolist(), placed(T, 0)),
    "dict": lambda _: ({"x": X}, T.tolist()),
    "memory map": lambda folder: (mapped(X, folder), T.astype(float)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_seen_from_the_next_epoch(kind, tmp_path):
    x, y = KINDS[kind](tmp_path)

    def change(epoch, logs):
        if epoch == 1:
            assign(x, X + 1)
        if epoch == 2:
            assign(y, T + 3)

    hooks = [LambdaCallback(on_epoch_end=change)]
    history = still().fit(x, y, epochs=5, validation_data=(x, y), callbacks=hooks, **QUIET).history
    assert history["loss"] == pytest.approx([0, 0, 4, 1, 1], abs=1e-5)
    assert history["val_loss"] == pytest.approx([0, 0, 4, 1, 1], abs=1e-5)


def shuffler(x, y, hook):
    generator = np.random.default_rng(0)

    def shuffle(*_):
        order = generator.permutation(len(X))
        assign(x, X[order])
        assign(y, T[order])

    return LambdaCallback(**{hook: shuffle})


@pytest.mark.parametrize("kind", KINDS)
def test_a_shuffle_midway_keeps_each_row_with_its_label(kind, tmp_path):
    x, y = KINDS[kind](tmp_path)
    hooks = [shuffler(x, y, "on_train_batch_end"), shuffler(x, y, "on_test_batch_end")]
    history = still().fit(x, y, epochs=2, validation_split=0.5, callbacks=hooks, **QUIET).history
    assert history["loss"] + history["val_loss"] == pytest.approx([0] * 4, abs=1e-5)


class Large(np.ndarray):
    """Claims to have over 1 GiB."""

    nbytes = 2**30 + 1


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_end"])
def test_arrays_too_large_to_copy_stay_together_too(hook):
    x, y = placed(X, 0).view(Large), T.astype(float)
    options = {"epochs": 3, "shuffle": False, "callbacks": [shuffler(x, y, hook)]}
    assert still().fit(x, y, **options, **QUIET).history["loss"] == pytest.approx([0] * 3, abs=1e-5)


def test_new_weights_train_as_in_a_new_fit():
    weights, y = np.ones(32), 2 * X[:, 0]
    hook = LambdaCallback(on_epoch_begin=lambda epoch, _: assign(weights, abs(T) * epoch + 1))
    model, expected = linear(), linear()
    model.fit(X, y, sample_weight=weights, epochs=3, callbacks=[hook], **QUIET)
    for epoch in range(3):
        expected.fit(X, y, sample_weight=abs(T) * epoch + 1, **QUIET)
    assert_close(model.params, expected.params)


def test_steps_per_epoch_reads_on_in_the_changed_rows():
    y = T + np.arange(32) // 8
    hook = LambdaCallback(on_epoch_end=lambda *_: assign(y, y + 10))
    options = {"epochs": 3, "steps_per_epoch": 1, "shuffle": False, "callbacks": [hook]}
    assert still().fit(X, y, **options, **QUIET).history["loss"] == pytest.approx(
        [0, 11, 22], abs=1e-4
    )


@pytest.mark.parametrize(("part", "message"), [(0, "got the label -1"), (1, "not negative")])
def test_changed_labels_and_weights_are_checked_again(part, message):
    parts = np.zeros(32), np.ones(32)
    hook = LambdaCallback(on_epoch_end=lambda *_: parts[part].fill(-1))
    model = linear("binary_crossentropy")
    with pytest.raises(ValueError, match=message):
        model.fit(X, parts[0], sample_weight=parts[1], epochs=2, callbacks=[hook], **QUIET)
    assert model.step == 4


def test_validation_arrays_are_followed_beside_a_stream():
    y, batches = T.copy(), iter([(X, T)] * 3)
    hook = LambdaCallback(on_test_begin=lambda _: assign(y, y + 1))
    options = {"validation_data": {"a": (X, y), "b": [(X, T)]}, "callbacks": [hook], "verbose": 0}
    history = still().fit(batches, epochs=3, steps_per_epoch=1, **options).history
    assert history["val_a_loss"] == pytest.approx([1, 3, 5], abs=1e-5)


@pytest.mark.costly
def test_an_ensemble_sees_the_change():
    y = T.copy()
    hook = LambdaCallback(on_epoch_end=lambda *_: assign(y, y + 1))
    many = adapters.Ensemble(still, seed=range(2))
    history = many.fit(X, y, epochs=3, callbacks=[hook], **QUIET).history
    assert_close(np.array(history["loss"]), np.array([[0, 0], [1, 1], [2, 2]]))
