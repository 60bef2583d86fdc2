import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import (
    assert_close,
    batches,
    classifier,
    enable_x64,
    identity,
    linear,
    points,
)
from adapters_tests.zoo import function

X, Y = points(40)
T = X[:, 0] * 2
BATCHES = batches(X, T)


def recorder():
    """A model whose loss is the mean of its inputs."""
    return linear(lambda x, y_pred: x.mean(1) + 0 * y_pred)


def numbered(count):
    return (np.full((1, 4), i, "f4") for i in range(count))


class Indexed:
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index % len(BATCHES)]


class LikeTfData:
    def as_numpy_iterator(self):
        return iter(BATCHES)

    def __iter__(self):
        raise AssertionError("This would give tensors.")


def reusing_its_arrays():
    x, t = np.empty((16, 4), "f4"), np.empty(16, "f4")
    for rows, labels in BATCHES:
        x[: len(rows)], t[: len(rows)] = rows, labels
        yield x[: len(rows)], t[: len(rows)]


def test_every_kind_of_stream_trains_like_the_arrays():
    expected = linear()
    history = expected.fit(X, T, batch_size=16, epochs=2, shuffle=False, verbose=0).history
    lists = [[jnp.asarray(x), t.tolist()] for x, t in BATCHES]
    for stream in (BATCHES, lambda: iter(lists), Indexed(), LikeTfData(), reusing_its_arrays):
        model = linear()
        assert_close(model.fit(stream, epochs=2, verbose=0).history, history)
        assert_close(model.params, expected.params, 1e-6)


def test_an_unbuilt_model_loses_no_batch():
    assert identity().predict(numbered(4))[:, 0].tolist() == [0, 1, 2, 3]


def test_a_one_shot_stream_is_refused_for_several_epochs_before_it_is_read():
    stream = numbered(6)
    with pytest.raises(ValueError, match=r"Pass a function.*steps_per_epoch"):
        recorder().fit(stream, epochs=3)
    with pytest.raises(ValueError, match="validation_steps"):
        recorder().fit(X, validation_data=stream, epochs=2)
    assert len(list(stream)) == 6


def test_epochs_and_fits_take_each_batch_once():
    stream, model = numbered(9), recorder()
    assert model.fit(stream, epochs=3, steps_per_epoch=2, verbose=0).history["loss"] == [
        0.5,
        2.5,
        4.5,
    ]
    assert model.fit(stream, steps_per_epoch=2, verbose=0).history["loss"] == [6.5]
    with pytest.raises(ValueError, match="ran out after 1 batches, 1 short"):
        model.fit(stream, steps_per_epoch=2, verbose=0)
    with pytest.raises(ValueError, match="used up"):
        model.fit(stream, verbose=0)


def test_batches_may_vary_in_size_and_shape():
    random = np.random.default_rng(0)
    shapes = [(3, 5), (3, 5), (0, 5), (2, 7), (3, 5), (2, 7)]
    stream = [(random.normal(size=s), np.zeros(s), random.random(s)) for s in shapes]
    expected = sum((w * x**2).sum() for x, _, w in stream) / sum(w.sum() for *_, w in stream)
    assert identity("mse").evaluate(stream, verbose=0)["loss"] == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"\(5,\) in one batch and \(7,\) in another"):
        identity().predict(stream)


def test_late_batches_are_checked_too():
    good = batches(X, Y, size=8) * 30
    with pytest.raises(ValueError, match="label 3"):
        classifier(function).evaluate([*good, (X[:8], Y[:8] * 0 + 3)], verbose=0)
    with pytest.raises(ValueError, match="not negative"):
        linear().evaluate([(X, T, T**2), (X, T, T)], verbose=0)
    with pytest.raises(ValueError, match="x has 16, y has 15"):
        linear().evaluate([BATCHES[0], (X[:16], T[:15])], verbose=0)


def test_class_weight_applies_to_a_stream():
    model = adapters.Model(adapters.nn.Linear(3), "crossentropy", None, optax.sgd(0.0))
    expected = model.evaluate(X, Y, sample_weight=np.where(Y == 1, 4, 1), batch_size=8, verbose=0)
    for y in (Y, np.eye(3)[Y]):
        history = model.fit(batches(X, y, size=8), class_weight={1: 4}, verbose=0).history
        assert history["loss"] == pytest.approx([expected["loss"]])


@pytest.mark.parametrize("culprit", ["generator", "callback"])
def test_an_exception_arrives_whole_and_leaves_no_thread(culprit):
    def generator():
        yield from BATCHES[:2]
        while culprit == "callback":
            yield BATCHES[0]
        raise KeyError("mine")

    def callback(batch, logs):
        if culprit == "callback" and batch == 1:
            raise KeyError("mine")

    model, threads = linear(), set(threading.enumerate())
    hooks = [adapters.callbacks.LambdaCallback(on_train_batch_end=callback)]
    with pytest.raises(KeyError, match="mine") as info:
        model.fit(generator, callbacks=hooks, verbose=0)
    assert traceback.extract_tb(info.tb)[-1].name == culprit
    assert set(threading.enumerate()) <= threads and model.step == 2
    assert model.fit(BATCHES, verbose=0).epoch == [0]


def test_a_generator_may_call_the_model_that_it_feeds():
    model = linear()

    def self_labelled():
        for _ in range(300):
            yield X[:8], model.predict(X[:8])

    assert model.fit(self_labelled, verbose=0).history["loss"] == pytest.approx([0], abs=1e-10)


def test_each_batch_is_checked_against_its_own_number_of_classes():
    few, many = (np.zeros((2, 3)), np.array([0, 2])), (np.zeros((2, 8)), np.array([6, 1]))
    logs = identity("crossentropy").evaluate([few, many], verbose=0)
    assert logs["loss"] == pytest.approx(np.log([3, 8]).mean())
    with pytest.raises(ValueError, match="label 6"):
        identity("crossentropy").evaluate([many, (few[0], many[1])], verbose=0)


def test_data_that_runs_out_or_has_no_rows_is_an_error():
    with pytest.raises(ValueError, match="ran out"):
        recorder().fit(X, epochs=2, validation_data=numbered(2), validation_steps=2, verbose=0)
    with pytest.raises(ValueError, match="empty"):
        linear().train_on_batch(X[:0], T[:0])
    with pytest.raises(ValueError, match="empty"):
        linear().predict(iter([X[:0]]))


@pytest.mark.bits
def test_a_stream_keeps_64_bits_inside_enable_x64():
    seconds = 1.7e9 + np.arange(64.0)[:, None] + 0.5
    with enable_x64(True):
        streamed = identity().predict(lambda: (jnp.asarray(part) for part in np.split(seconds, 4)))
    np.testing.assert_array_equal(streamed, seconds)


def test_a_stream_draws_random_numbers_by_the_callers_settings():
    def noise():
        return (jax.random.normal(jax.random.key(seed), (2, 4)) for seed in range(3))

    with jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(identity().predict(noise), np.concatenate(list(noise())))
