import itertools
import os
import signal
import threading

import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import (
    Crash,
    CrashAt,
    batches,
    classifier,
    linear,
    same_bits,
    start_child,
    weights,
)
from adapters_tests.training.child import FIT, X, Y
from adapters_tests.zoo import function

CHILD = "adapters_tests.training.child"
T = X[:, 0] * 2
WITH_GAPS = [part for batch in batches(X, T, size=25) for part in ((X[:0], T[:0]), batch)]


@pytest.mark.bits
@pytest.mark.costly
def test_kill_9_resumes_to_the_bits_of_an_unbroken_run(family, tmp_path):
    with start_child(CHILD, "killed", family.__name__.rpartition(".")[2], tmp_path) as child:
        assert child.wait(timeout=300) == -signal.SIGKILL, child.stdout.read()
    begun = []
    watch = LambdaCallback(on_epoch_begin=lambda epoch, logs: begun.append(epoch))
    resumed, unbroken = classifier(family, 0.3, steps_per_execution=5), classifier(family, 0.3)
    history = resumed.fit(X, Y, checkpoint_dir=tmp_path, callbacks=[watch], **FIT)
    assert history.history == unbroken.fit(X, Y, **FIT).history and begun == [1, 2]
    assert same_bits(weights(resumed), weights(unbroken))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_real_signal_saves_and_then_takes_its_usual_effect(number, tmp_path):
    with start_child(CHILD, "signalled", "function", tmp_path) as child:
        try:
            assert any(line == "training\n" for line in child.stdout)
            child.send_signal(number)
            output = child.communicate(timeout=120)[0]
        finally:
            child.kill()
    if number == signal.SIGINT:
        assert child.returncode == 0 and "interrupted 100 36 True" in output
    else:
        assert child.returncode == -signal.SIGTERM
    model = classifier(function, 0.3)
    model.load(tmp_path / "checkpoint-000001.safetensors")
    assert model.step >= 1000


@pytest.fixture
def handled():
    """Signals that reach a handler of the user's own."""
    received = []

    def handler(number, frame):
        received.append(number)

    earlier = signal.signal(signal.SIGTERM, handler)
    yield received
    assert signal.signal(signal.SIGTERM, earlier) is handler


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_test_begin", "on_epoch_end"])
def test_a_signal_at_any_point_resumes_exactly(hook, handled, tmp_path):
    stop = adapters.callbacks.Callback()
    setattr(stop, hook, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    options = FIT | {"validation_split": 0.2}
    first, resumed, unbroken = linear(), linear(), linear()
    first.fit(X, T, checkpoint_dir=tmp_path, callbacks=[stop], **options)
    assert handled == [signal.SIGTERM] and first.step == (1 if "batch" in hook else 10)
    history = resumed.fit(X, T, checkpoint_dir=tmp_path, **options).history
    assert history == unbroken.fit(X, T, **options).history
    assert same_bits(resumed.params, unbroken.params)


def test_a_signal_is_heard_while_a_stream_is_stuck(handled):
    released = threading.Event()

    def stuck():
        yield from batches(X, T, size=10)[:2]
        os.kill(os.getpid(), signal.SIGTERM)
        released.wait(60)
        raise AssertionError("fit waited for the stream")

    try:
        assert linear().fit(stuck, verbose=0).epoch == [] and handled == [signal.SIGTERM]
    finally:
        released.set()


def reshuffling():
    random = np.random.default_rng(0)

    def epoch():
        order = random.permutation(100)
        yield from batches(X[order], T[order], size=20)

    return {"x": epoch}


class Counter:
    """An endless iterator that can be put back where it was."""

    def __init__(self):
        self.at = self.made = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at, self.made = self.at + 1, self.made + 1
        return X[self.at : self.at + 20], T[self.at : self.at + 20]

    def get_state(self):
        return str(self.at).encode()

    def set_state(self, state):
        self.at = int(state)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (reshuffling, "skipped ahead by 7 batches"),
        (lambda: reshuffling() | {"steps_per_epoch": 3}, "skipped ahead by 5 batches"),
        (lambda: {"x": itertools.cycle(batches(X, T, size=20)), "steps_per_epoch": 4}, "by 6"),
        (lambda: {"x": WITH_GAPS, "steps_per_epoch": 3}, "skipped ahead"),
        (lambda: {"x": Counter(), "steps_per_epoch": 4}, "its iterator's own state"),
        (lambda: {"x": X, "y": T, "batch_size": 20, "steps_per_epoch": 4}, "epoch 2, batch 2"),
    ],
)
def test_any_data_resumes_where_it_stood_and_says_how(data, said, tmp_path, capsys):
    saving = {"epochs": 3, "checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(Crash):
        linear().fit(**data(), callbacks=[CrashAt(1, 2)], **saving)
    resumed, unbroken = linear(), linear()
    assert resumed.fit(**data(), **saving).history == unbroken.fit(**data(), epochs=3).history
    assert same_bits(resumed.params, unbroken.params) and said in capsys.readouterr().out


def test_a_finished_run_stays_finished_and_more_epochs_train_on(tmp_path):
    def run(epochs, **options):
        model = linear()
        history = model.fit(X, T, batch_size=20, epochs=epochs, verbose=0, **options).history
        return weights(model), history

    first = run(2, checkpoint_dir=tmp_path)
    assert same_bits(run(2, checkpoint_dir=tmp_path), first)
    assert same_bits(run(5, checkpoint_dir=tmp_path), run(5))
    assert len(list(tmp_path.glob("checkpoint-*"))) == 3

    newest = max(tmp_path.glob("checkpoint-*"))
    newest.write_bytes(newest.read_bytes()[:-3])
    with pytest.warns(UserWarning, match="Passing over"):
        assert same_bits(run(5, checkpoint_dir=tmp_path), run(5))


def test_a_folder_that_is_not_this_runs_is_refused_untouched(tmp_path):
    saving = {"checkpoint_dir": tmp_path, "verbose": 0}
    with pytest.raises(Crash):
        linear().fit(X, T, callbacks=[CrashAt(0, 2)], checkpoint_every=1, **saving)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for model in (linear(seed=1), linear("mae"), linear(optimizer=optax.adam(0.1))):
        with pytest.raises(ValueError, match="another model"):
            model.fit(X, T, **saving)
        assert model.step == 0
    with pytest.raises(ValueError, match="batch_size was 32, and is now 10"):
        linear().fit(X, T, batch_size=10, **saving)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}

    intruder = LambdaCallback(on_epoch_end=lambda *_: linear().fit(X, T, **saving))
    with pytest.raises(RuntimeError, match="live run"):
        linear().fit(X, T, callbacks=[intruder], **saving)


def test_a_resumed_run_reads_a_frame_as_the_first_one_did(tmp_path):
    import pandas as pd  # Only the core's environment has it.

    frame = pd.DataFrame(X, columns=list("abcd"))
    linear().fit(frame, T, checkpoint_dir=tmp_path, verbose=0)
    resumed, unbroken = linear(), linear()
    resumed.fit(frame[list("dcba")], T, epochs=2, checkpoint_dir=tmp_path, verbose=0)
    unbroken.fit(frame, T, epochs=2, verbose=0)
    assert same_bits(resumed.params, unbroken.params)


def test_what_a_hook_does_at_an_epochs_start_is_done_once(tmp_path):
    def run(*callbacks, **saving):
        model = linear(optimizer=optax.inject_hyperparams(optax.sgd)(0.1))

        def halve(epoch, logs):
            model.learning_rate /= 2

        model.fit(X, T, callbacks=[LambdaCallback(halve), *callbacks], **FIT, **saving)
        return model.params, model.learning_rate

    with pytest.raises(Crash):
        run(CrashAt(1, 3), checkpoint_dir=tmp_path, checkpoint_every=1)
    assert same_bits(run(checkpoint_dir=tmp_path), run())


def test_fewer_steps_per_epoch_end_the_resumed_epoch(tmp_path):
    saving, model = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "verbose": 0}, linear()
    with pytest.raises(Crash):
        linear().fit(Counter(), steps_per_epoch=8, callbacks=[CrashAt(0, 7)], **saving)
    with pytest.raises(ValueError, match="steps_per_epoch was 8, and is now 3"):
        model.fit(Counter(), steps_per_epoch=3, **saving)
    model.allow = "changed_run"
    assert model.fit(Counter(), steps_per_epoch=3, **saving).epoch == [0] and model.step == 7
