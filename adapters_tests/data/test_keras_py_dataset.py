"""A `PyDataset` is read, and hears of epochs, as it would under Keras."""

import threading

import keras
import numpy as np
import pytest

from adapters.callbacks import LambdaCallback
from adapters_tests.tools import Crash, CrashAt, assert_close, linear, points, same_bits

X, _ = points(32)
T = X[:, 0] * 2
BY_STEPS = {"steps_per_epoch": 2, "validation_steps": 3}
needs_the_order_of_keras_3_16 = pytest.mark.skipif(
    tuple(map(int, keras.version().split(".")[:2])) < (3, 16),
    reason="Keras lacks this order before 3.16: it begins an epoch just to build the model.",
)


class Shuffled(keras.utils.PyDataset):
    """The usual subclass. Sets that share `random` show any change in the order of the hooks."""

    def __init__(self, name, events, random, count=4, **options):
        super().__init__(**options)
        self.name, self.events, self.random, self.count = name, events, random, count
        self.order, self.threads = np.arange(32), set()
        self.columns, self.shape = list("abcd"), X.shape  # It is no frame or array for that.

    @property
    def num_batches(self):
        return self.count

    def __getitem__(self, index):
        self.events.append((self.name, index))
        self.threads.add(threading.current_thread().name)
        rows = self.order[index % 4 * 8 :][:8]
        return X[rows], T[rows]

    def on_epoch_begin(self):
        self.hook("begin")

    def on_epoch_end(self):
        self.hook("end")

    def hook(self, name):
        assert threading.current_thread() is threading.main_thread()
        self.events.append((self.name, name))
        self.random.shuffle(self.order)


def run(model, *, count=4, workers=1, **options):
    events, random = [], np.random.default_rng(0)
    train, held_out = (Shuffled(name, events, random, count, workers=workers) for name in "tv")
    options = {"validation_data": held_out, "shuffle": False, "verbose": 0} | options
    return model.fit(train, **options).history, events


def in_keras():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((4,)), dense])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def hooks(events):
    return [event for event in events if isinstance(event[1], str)]


def costly(*cases):
    return [pytest.param(*case, marks=pytest.mark.costly) for case in cases]


def spelled(events):
    """A set's name with a batch's index, or with `b` and `e` for its hooks."""
    return " ".join(name + str(what)[0] for name, what in events)


def test_the_order_is_the_same_on_every_version_of_keras():
    epoch = "tb t0 t1 t2 t3 te ve vb v0 v1 v2 v3 ve"
    assert spelled(run(linear(), epochs=2)[1]) == f"t0 te v0 {epoch} {epoch}"
    model, data = linear(), Shuffled("d", [], np.random.default_rng(0))
    model.evaluate(data, steps=3, verbose=0)
    model.predict(data, verbose=0)
    assert spelled(data.events) == "d0 de db d0 d1 d2 de db d0 d1 d2 d3 de"


@needs_the_order_of_keras_3_16
@pytest.mark.parametrize(
    "options",
    [{}, *costly([BY_STEPS], [BY_STEPS | {"count": None}], [{"validation_freq": 2}])],
    ids=str,
)
def test_fit_reads_and_calls_hooks_in_the_order_of_keras(options):
    history, events = run(linear(), epochs=4, **options)
    expected, expected_events = run(in_keras(), epochs=4, **options)
    events.remove(("v", 0))  # The validation data is checked before the first step.
    assert events == expected_events
    assert_close(history, expected)


@needs_the_order_of_keras_3_16
def test_evaluate_and_predict_do_too():
    results = []
    for model in (linear(), in_keras()):
        data = Shuffled("d", [], np.random.default_rng(0))
        loss = model.evaluate(data, steps=3, verbose=0)
        results.append((data.events, loss, model.predict(data, verbose=0).ravel()))
    assert results[0][0] == results[1][0]
    assert_close(results[0][1:], results[1][1:])


@pytest.mark.parametrize("options", [BY_STEPS, *costly([{}])], ids=str)
def test_workers_change_no_batch_and_cross_no_hook(options):
    history, events = run(linear(), epochs=3, workers=3, **options)
    expected, expected_events = run(linear(), epochs=3, **options)
    assert history == expected and hooks(events) == hooks(expected_events)
    reading = None
    for name, what in events[events.index(("t", "begin")) :]:
        reading = {"begin": name, "end": None}.get(what, reading)
        assert isinstance(what, str) or name == reading


@pytest.mark.parametrize("processes", [False, True])
def test_workers_are_threads_that_end_with_the_fit(processes):
    data = Shuffled("d", [], np.random.default_rng(0), workers=2, use_multiprocessing=processes)
    linear().fit(data, max_steps=5, verbose=0)
    assert any("worker" in name for name in data.threads) != processes
    assert not [thread for thread in threading.enumerate() if "adapters-" in thread.name]


def test_a_hook_sees_the_model_after_the_epoch_and_may_change_the_length():
    class Growing(keras.utils.Sequence):
        length = 0

        def __len__(self):
            return max(self.length, 1)

        def __getitem__(self, index):
            return X, T

        def on_epoch_end(self):
            self.length += 1
            seen.append(model.step)

    model, seen, steps = linear(), [], []
    note = LambdaCallback(on_epoch_end=lambda epoch, logs: steps.append(model.step))
    model.fit(Growing(), epochs=3, callbacks=[note], verbose=0)
    assert steps == seen[1:] == [1, 3, 6]


@pytest.mark.costly
def test_max_steps_cuts_the_same_epochs_short():
    model, expected = linear(), linear()
    run(model, max_steps=12)
    run(expected, epochs=3)
    assert same_bits(model.params, expected.params)


@pytest.mark.parametrize(
    ("options", "crash"),
    [
        ({}, (2, 3)),
        ({"shuffle": True}, (2, 2)),
        *costly(
            ({}, (2, 0)),
            ({"workers": 2}, (1, 1)),
            ({"validate_every": 2}, (2, 3)),
            (BY_STEPS, (2, 1)),
            (BY_STEPS | {"count": None}, (3, 0)),
            ({"steps_per_epoch": 3}, (2, 2)),
            ({"steps_per_epoch": 3, "shuffle": True, "workers": 2}, (2, 2)),
        ),
    ],
    ids=str,
)
def test_a_resumed_run_replays_the_hooks(options, crash, tmp_path):
    expected, expected_events = run(linear(), epochs=4, **options)
    options = options | {"epochs": 4, "checkpoint_dir": tmp_path}
    with pytest.raises(Crash):
        run(linear(), callbacks=[CrashAt(*crash)], **options)
    history, events = run(linear(), **options)
    assert history == expected and hooks(events) == hooks(expected_events)


def test_each_epoch_reads_every_batch_once_in_an_order_of_its_own():
    def orders(model, *epochs):
        found = []
        for count in epochs:
            data = Shuffled("t", [], np.random.default_rng(0), count=12)
            model.fit(data, epochs=count, verbose=0)
            read = [what for _, what in data.events[1:] if isinstance(what, int)]
            found += np.reshape(read, (count, 12)).tolist()
        return found

    first, second = orders(linear(), 2)
    assert sorted(first) == sorted(second) == list(range(12))
    assert sorted(first) != first != second
    assert orders(linear(), 1, 1) == [first, second]
    assert orders(linear(seed=1), 1) != [first]
