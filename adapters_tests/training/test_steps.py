"""Runs by steps: where they end, what each log holds, and how they resume."""

import csv
import itertools
import signal

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks
from adapters_tests.tools import Crash, batches, classifier, linear, points, same_bits, start_child
from adapters_tests.training import child
from adapters_tests.zoo import function

X, Y = points(40)
T = X[:, 0] * 2
QUIET = {"batch_size": 8, "verbose": 0}


def echo(metrics=None, **options):
    """A model whose loss is each row's first input."""
    return linear(lambda x, y_pred: x[:, 0] + 0 * y_pred, metrics, **options)


def rows(*values):
    return np.repeat(np.float32(values)[:, None], 4, 1)


def listening():
    heard = []
    return heard, callbacks.LambdaCallback(on_log=lambda step, logs: heard.append((step, logs)))


@pytest.mark.bits
@pytest.mark.parametrize("data", [(X, T), (batches(X, T, size=8),)], ids=["arrays", "stream"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_max_steps_gives_the_bits_of_as_many_epochs(data, accumulate):
    by_steps, by_epochs = (linear(accumulate_steps=accumulate) for _ in range(2))
    expected = by_epochs.fit(*data, epochs=3, **QUIET).history
    history = by_steps.fit(*data, epochs=1, max_steps=by_epochs.step, log_every=4, **QUIET)
    assert same_bits(by_steps.params, by_epochs.params) and history.history == expected


def test_max_steps_counts_the_models_updates_and_reads_no_further():
    model, stream = linear(accumulate_steps=2), itertools.cycle(read := batches(X, T, size=8))
    model.fit(stream, max_steps=2, verbose=0)
    assert model.step == 2 and next(stream) is read[4]
    model.fit(X, T, max_steps=7, **QUIET)
    for steps in (7, 3):
        with pytest.raises(ValueError, match=rf"train nothing.*model\.step \+ {steps}"):
            model.fit(X, T, max_steps=steps, **QUIET)
    assert model.step == 7 and model.history.epoch


def test_a_custom_step_that_counts_twice_ends_at_max_steps():
    class Twice(adapters.Trainer):
        def train_step(self, state, batch):
            return super().train_step(super().train_step(state, batch)[0], batch)

    model = linear(trainer=Twice)
    model.fit(X, T, max_steps=6, **QUIET)
    assert model.step == 6


@pytest.mark.parametrize("seed", range(3))
def test_each_log_holds_the_exact_values_of_its_own_batches(seed):
    random = np.random.default_rng(seed)
    every, steps = random.integers(2, 6), random.integers(8, 14)
    x, y, w = X[:19], T[:19], random.random(19).astype("f4")
    model = linear("mae", ["rmse"], optax.sgd(0.0))
    fit = {"batch_size": 4, "shuffle": False, "max_steps": steps, "log_every": every, "verbose": 0}
    history = model.fit(x, y, sample_weight=w, **fit)
    seen = [np.arange(19)[i % 5 * 4 :][:4] for i in range(steps)]
    logs = [np.concatenate(seen[i : i + every]) for i in range(0, steps, every)]
    errors = np.abs(x.sum(1) - y)
    assert history.steps["step"] == [*range(every, steps, every), steps]
    for key, power in (("loss", 1), ("rmse", 2)):
        expected = [np.average(errors[i] ** power, weights=w[i]) ** (1 / power) for i in logs]
        assert history.steps[key] == pytest.approx(expected, rel=1e-5)
    assert history.history["loss"][0] == pytest.approx(np.average(errors, weights=w), rel=1e-5)


def test_a_validation_joins_the_log_of_its_step_or_comes_alone():
    heard, hook = listening()
    sets = {"near": rows(1, 1), "far": [(rows(5),), (rows(7),)]}
    fit = {"batch_size": 1, "shuffle": False, "validation_data": sets, "verbose": 0}
    history = echo().fit(
        rows(*range(7)), max_steps=7, log_every=2, validate_every=3, callbacks=[hook], **fit
    )
    val = {"val_near_loss": 1, "val_far_loss": 6}
    assert heard == [
        *[(2, {"loss": 0.5}), (3, val), (4, {"loss": 2.5})],
        *[(6, {"loss": 4.5} | val), (7, {"loss": 6} | val)],
    ]
    assert history.steps["step"] == [2, 4, 6, 7] and history.steps["val_far_loss"] == [6] * 3
    assert history.history == {"loss": [3], "val_near_loss": [1], "val_far_loss": [6]}


def test_an_epochs_validation_joins_a_log_though_the_stream_has_no_length():
    heard, hook = listening()
    stream = lambda: iter([rows(1), rows(3), rows(5)])  # noqa: E731
    echo().fit(stream, epochs=2, log_every=2, validation_data=rows(9), callbacks=[hook], verbose=0)
    val = {"val_loss": 9}
    assert heard == [(2, {"loss": 2}), (3, val), (4, {"loss": 3}), (6, {"loss": 4} | val)]


def test_grad_norm_is_the_length_of_the_unclipped_gradient():
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.0))
    model = linear("mse", ["grad_norm", lambda grads: grads["w"][0]], optimizer)
    steps = model.fit(batches(X, T, size=20), log_every=1, validation_data=(X, T), verbose=0).steps
    grads = [2 * x.T @ (x.sum(1) - t) / 20 for x, t in batches(X, T, size=20)]
    assert steps["grad_norm"] == pytest.approx(np.linalg.norm(grads, axis=1), rel=1e-5)
    assert steps["lambda"] == pytest.approx([g[0] for g in grads], rel=1e-5)
    assert [key for key in steps if "val_" in key] == ["val_loss"]


def test_a_skipped_gradient_stays_out_of_grad_norm():
    model = linear(
        lambda y_pred: jnp.sqrt(y_pred), ["grad_norm"], optax.sgd(0), on_nonfinite="skip"
    )
    logs = model.fit(iter([rows(1), rows(0)]), verbose=0).history
    assert logs["grad_norm"] == [0.5] and logs["skipped_steps"] == [1]


def test_monitors_act_at_each_validation(tmp_path):
    model = linear(optimizer=optax.inject_hyperparams(optax.sgd)(0.1))
    hooks = [
        callbacks.EarlyStopping("val_other_loss", patience=2, restore_best_weights=True),
        callbacks.ReduceLROnPlateau("val_other_loss", factor=0.5, patience=1),
        callbacks.ModelCheckpoint(tmp_path / "{step}", "val_same_loss", save_best_only=True),
    ]
    sets = {"same": (X, T), "other": (X, X.sum(1))}
    fit = {"max_steps": 100, "validate_every": 2, "validation_data": sets, "callbacks": hooks}
    steps = model.fit(X, T, **fit, **QUIET).steps
    assert steps["step"] == [2, 4, 6] and steps["learning_rate"] == pytest.approx([0.1, 0.1, 0.05])
    assert model.evaluate(*sets["other"], **QUIET)["loss"] == steps["val_other_loss"][0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "4", "6"]


def test_without_validation_monitors_act_at_each_log():
    model, stop = echo(), callbacks.EarlyStopping("loss", patience=2)
    model.fit(itertools.repeat(rows(1)), max_steps=99, log_every=3, callbacks=[stop], verbose=0)
    assert model.step == 9


def test_the_lines_and_the_plot_go_by_step(capsys):
    sets = {"a": rows(2), "b": rows(3)}
    fit = {"max_steps": 4, "log_every": 2, "validate_every": 4, "validation_data": sets}
    history = echo().fit(rows(8, 8, 0, 0), batch_size=1, shuffle=False, verbose=2, **fit)
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("Step 2/4") and first.endswith("loss: 8.0000")
    assert second.endswith("loss: 0.0000  val_a_loss: 2.0000  val_b_loss: 3.0000")
    [axes] = history.plot().axes
    curves = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert curves == {"training": [[2, 8], [4, 0]], "a": [[4, 2]], "b": [[4, 3]]}


def test_a_terminal_shows_bars_for_the_run_and_its_validation(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    echo().fit(rows(1), batch_size=1, max_steps=3, validate_every=3, validation_data=rows(1, 1))
    frames = [frame.split() for frame in capsys.readouterr().out.split("\r") if frame.strip()]
    assert (frames[0][0], frames[0][-1]) == ("Train", "0/3")
    assert ("Validate", "0/2") in [(frame[0], frame[-1]) for frame in frames]


class CrashAtLog(callbacks.Callback):
    def __init__(self, step):
        self.step = step

    def on_log(self, step, logs=None):
        if step == self.step:
            raise Crash


def read_csv(path):
    return list(csv.reader(path.read_text().splitlines()))


@pytest.mark.costly
@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_is_cut_again_and_again_equals_an_unbroken_one(stream, tmp_path):
    def run(name, max_steps=70, hooks=(), **more):
        model = linear(optimizer=optax.inject_hyperparams(optax.adam)(0.1), accumulate_steps=2)
        hooks = [callbacks.CSVLogger(tmp_path / f"{name}.csv"), *hooks]
        hooks.insert(0, callbacks.ReduceLROnPlateau("val_a_loss", 0.9, patience=2))
        sets = {"a": (X, -T), "b": itertools.cycle(batches(X, T, size=8))}
        more |= {"validation_data": sets, "validation_steps": 2, "validate_every": 4}
        more |= {"checkpoint_dir": tmp_path / name, "checkpoint_every": 25, "callbacks": hooks}
        data = [batches(X, T, size=8)] if stream else [X, T]
        history = model.fit(*data, max_steps=max_steps, log_every=3, **more, **QUIET)
        return model.params, history.steps, history.history, read_csv(tmp_path / f"{name}.csv")

    run("cut", max_time=0)
    run("cut", 7)
    run("cut", 9)
    for step in (12, 61):
        with pytest.raises(Crash):
            run("cut", hooks=[CrashAtLog(step)])
    expected = run("whole")
    for params, *records in (run("cut"), run("cut")):
        assert same_bits(params, expected[0]) and records == list(expected[1:])
    assert expected[3][0][:2] == ["step", "learning_rate"] and len(expected[1]["step"]) == 39


@pytest.mark.bits
@pytest.mark.costly
def test_a_run_killed_between_two_logs_resumes_to_the_same_bits_and_logs(tmp_path):
    with start_child(child.__name__, "killed_by_steps", "function", tmp_path) as job:
        assert job.wait(120) == -signal.SIGKILL
    resumed, unbroken = classifier(function, 0.3), classifier(function, 0.3)
    history = resumed.fit(child.X, child.Y, checkpoint_dir=tmp_path, **child.BY_STEPS)
    assert history.params["resumed"]
    assert history.steps == unbroken.fit(child.X, child.Y, **child.BY_STEPS).steps
    assert same_bits(resumed.params, unbroken.params)


@pytest.mark.parametrize("row", [13, 17])
def test_a_nan_just_before_or_after_a_log_loses_no_value(row, tmp_path):
    fit = {"batch_size": 4, "shuffle": False, "max_steps": 12, "log_every": 4, "verbose": 0}
    spoiled, model = (
        np.where(np.arange(40)[:, None] == row, np.nan, X),
        linear(steps_per_execution=9),
    )
    with pytest.raises(adapters.NonFiniteError):
        model.fit(spoiled, T, checkpoint_dir=tmp_path, **fit)
    assert model.history.steps.get("step", []) == [4] * (row > 15)
    resumed = linear(allow="changed_run").fit(X, T, checkpoint_dir=tmp_path, **fit)
    assert resumed.steps == linear().fit(X, T, **fit).steps


def test_on_log_sees_the_model_at_its_step():
    model, seen = linear(), []
    hook = callbacks.LambdaCallback(on_log=lambda step, _: seen.append((step, model.step)))
    model.fit(X, T, log_every=2, callbacks=[hook], **QUIET)
    assert seen == [(2, 2), (4, 4), (5, 5)]


def test_max_time_ends_an_endless_run_which_then_carries_on(tmp_path):
    fit = {"max_steps": 10**9, "max_time": 0.05, "checkpoint_dir": tmp_path, **QUIET}
    first, second = linear(), linear()
    assert first.fit(X, T, **fit).history["loss"]
    second.fit(X, T, **fit)
    unbroken = linear()
    unbroken.fit(X, T, max_steps=second.step, **QUIET)
    assert 0 < first.step < second.step and same_bits(second.params, unbroken.params)


def test_an_iterator_that_ends_early_is_named_and_nothing_is_lost(tmp_path):
    model, data = linear(), batches(X, T, size=8)
    fit = {"max_steps": 8, "log_every": 2, "checkpoint_dir": tmp_path, "verbose": 0}
    with pytest.raises(ValueError, match="ran out after 5 batches, at step 5 of max_steps=8"):
        model.fit(iter(data), **fit)
    assert model.step == 5 and model.history.steps["step"] == [2, 4, 5]
    resumed, unbroken = linear(), linear()
    resumed.fit(itertools.cycle(data), **fit)
    unbroken.fit(data, max_steps=8, verbose=0)
    assert same_bits(resumed.params, unbroken.params)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_steps": 1.5}, "max_steps must be an integer"),
        ({"log_every": 0}, "log_every must be an integer of at least 1"),
        ({"max_time": "1h"}, "max_time, in seconds"),
        ({"validate_every": 2}, "needs data"),
        ({"validate_every": 2, "validation_freq": 2}, "one of the two"),
        ({"validate_every": 2, "validation_data": iter([(X, T)])}, "only once"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        linear().fit(X, T, **arguments)
