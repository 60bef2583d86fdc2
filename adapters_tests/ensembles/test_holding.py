"""Members that diverge or stop, callbacks, logs and resuming."""

import csv
import functools
import signal

import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import (
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    ModelCheckpoint,
    ReduceLROnPlateau,
)
from adapters_tests.ensembles.sweeps import alone, assert_same_runs, line, regressor
from adapters_tests.tools import (
    Crash,
    CrashAt,
    assert_close,
    classifier,
    points,
    same_bits,
    weights,
)

X, Y = line()
FIT = {"batch_size": 8, "verbose": 0, "validation_data": line(8)}
VALUES = {"rate": [0.01, 0.1, 1.0], "seed": [0, 1, 2]}  # Slow, good, and getting worse.


def test_a_member_that_diverges_holds_its_weights():
    values = VALUES | {"rate": [0.01, 0.1, 1e4]}
    many, models = adapters.Ensemble(regressor, **values), alone(regressor, **values)
    with pytest.warns(UserWarning, match=r"member 2 \(rate=10000, seed=2\) has diverged") as told:
        losses = np.array(many.fit(X, Y, epochs=3, **FIT).history["loss"])
    for model in models[:2]:
        model.fit(X, Y, epochs=3, **FIT)
    with pytest.raises(adapters.NonFiniteError):
        models[2].fit(X, Y, epochs=3, **FIT)
    assert len(told) == 1
    assert [member.step for member in many] == [12, 12, 5] == [model.step for model in models]
    np.testing.assert_allclose(many[2].params["w"], models[2].params["w"], rtol=1e-4)
    assert_close(weights(many[0]), weights(models[0]))
    assert np.isnan(losses).tolist() == [[False] * 3, [False, False, True], [False, False, True]]
    assert many.best() is many[1]
    assert many.best("loss", "max") is many[0]


def test_bad_data_is_named_once_no_member_is_left(tmp_path):
    x = X.copy()
    x[5, 2] = np.nan
    many = adapters.Ensemble(regressor, **VALUES)
    with pytest.raises(adapters.NonFiniteError, match="x holds nan in row 5"):
        many.fit(x, Y, checkpoint_dir=tmp_path, **FIT)
    assert not list(tmp_path.glob("*.safetensors"))  # It would hold members that are lost for good.
    assert all(np.isfinite(member.params["w"]).all() for member in many)


def test_each_member_stops_early_by_itself(capsys):
    def stopping():
        return EarlyStopping(patience=2, min_delta=0.2, verbose=1, restore_best_weights=True)

    many, models = adapters.Ensemble(regressor, **VALUES), alone(regressor, **VALUES)
    for model in (many, *models):
        model.fit(X, Y, epochs=99, callbacks=[stopping()], **FIT)
    lengths = [len(model.history.epoch) for model in models]
    assert len(set(lengths)) == 3
    assert f"Member 1: Stopped after epoch {lengths[1]}:" in capsys.readouterr().out
    assert len(many.history.epoch) == max(lengths) < 99
    assert np.isnan(many.history.history["loss"][-1]).sum() == 2
    assert_same_runs(many, models, 1e-4)
    restored = [model.evaluate(*FIT["validation_data"], verbose=0)["loss"] for model in models]
    assert many.index(many.best()) == np.argmin(restored)
    assert many.index(many.best(mode="max")) == np.argmax(restored)


@pytest.mark.costly
def test_each_member_has_its_own_rate_and_files(tmp_path):
    def callbacks(name):
        saving = ModelCheckpoint(tmp_path / f"{name}.safetensors", save_best_only=True)
        slower = LearningRateScheduler(lambda epoch, rate: 0.9 * rate)
        return [slower, ReduceLROnPlateau(patience=1, min_delta=1.0), saving]

    build = functools.partial(regressor, optimizer=optax.inject_hyperparams(optax.sgd))
    many, models = adapters.Ensemble(build, **VALUES), alone(build, **VALUES)
    many.fit(X, Y, epochs=4, callbacks=callbacks("member-{member}"), **FIT)
    for number, model in enumerate(models):
        model.fit(X, Y, epochs=4, callbacks=callbacks(f"alone-{number}"), **FIT)
    assert_same_runs(many, models, 1e-4)
    for number in range(3):
        ours, own = build(0.1), build(0.1)
        ours.load(tmp_path / f"member-{number}.safetensors")
        own.load(tmp_path / f"alone-{number}.safetensors")
        assert_close(weights(ours), weights(own), 1e-4)


def test_your_own_callback_hears_of_all_and_can_stop_one():
    class Halving(adapters.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model[int(np.nanargmax(logs["loss"]))].stop_training = True

    many = adapters.Ensemble(regressor, **VALUES)
    many.fit(X, Y, epochs=9, callbacks=[Halving()], **FIT)
    assert [member.step for member in many] == [8, 12, 4]


def test_the_bar_the_csv_and_the_plot_show_every_member(tmp_path, capsys):
    many = adapters.Ensemble(regressor, **VALUES)
    logger = CSVLogger(tmp_path / "log.csv")
    history = many.fit(X, Y, epochs=2, callbacks=[logger], **FIT | {"verbose": 2})
    losses = np.array(history.history["loss"])
    assert f"loss: {losses[1].min():.4f} to {losses[1].max():.4f}" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    assert [[float(row[f"loss/{i}"]) for i in range(3)] for row in rows] == losses.tolist()
    figure = history.plot(tmp_path / "curves.png")
    curves = [list(curve.get_ydata()) for curve in figure.axes[0].lines]
    assert curves == [*losses.T.tolist(), *np.transpose(history.history["val_loss"]).tolist()]
    assert figure.legends[0].get_texts()[1].get_text() == "1: rate=0.1, seed=1"


def resumed_like_unbroken(make, fit, folder, cut, error):
    unbroken, killed, resumed = make(), make(), make()
    fit(unbroken, [])
    with pytest.raises(error):
        fit(killed, [cut], checkpoint_dir=folder)
    fit(resumed, [], checkpoint_dir=folder)
    for a, b in zip(unbroken, resumed, strict=True):
        assert same_bits((weights(a), a.opt_state), (weights(b), b.opt_state))
    assert same_bits(unbroken.history.history, resumed.history.history)
    return unbroken, resumed


@pytest.mark.bits
@pytest.mark.filterwarnings("ignore:.*has diverged")
def test_ctrl_c_resumes_to_the_same_bits_with_members_that_are_out(tmp_path):
    def make():
        return adapters.Ensemble(regressor, rate=[0.01, np.inf, 1.0], seed=range(3))

    def fit(many, callbacks, **options):
        stopping = EarlyStopping(patience=1, restore_best_weights=True)
        many.fit(X, Y, epochs=5, callbacks=[stopping, *callbacks], **FIT, **options)

    def interrupt(batch, logs):
        if batch == 1 and cut.model.step > 12:
            signal.raise_signal(signal.SIGINT)

    cut = LambdaCallback(on_train_batch_end=interrupt)
    _, resumed = resumed_like_unbroken(make, fit, tmp_path, cut, KeyboardInterrupt)
    assert [member.step for member in resumed] == [20, 1, 8]
    again = make()
    fit(again, [], checkpoint_dir=tmp_path)  # The run is over, and is only read.
    assert again.index(again.best()) == resumed.index(resumed.best())
    with pytest.raises(
        ValueError, match=r"rate was \[0.01, inf, 1\], and is now \[0.1, 0.2, 0.3\]"
    ):
        other = adapters.Ensemble(regressor, rate=[0.1, 0.2, 0.3], seed=range(3))
        fit(other, [], checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="checkpoint of a whole Ensemble"):
        regressor(0.1).load(max(tmp_path.glob("checkpoint-*")))
    with pytest.raises(ValueError, match="holds the checkpoints of another model"):
        fit(adapters.Ensemble(regressor, rate=[0.1, 0.2]), [], checkpoint_dir=tmp_path)


@pytest.mark.bits
@pytest.mark.costly
def test_a_crash_resumes_to_the_same_bits(family, tmp_path):
    def build(seed, rate):
        return classifier(family, 0.25, optax.adam(rate), seed=seed, accumulate_steps=2)

    def fit(many, callbacks, **options):
        many.fit(*points(24), epochs=2, batch_size=8, callbacks=callbacks, verbose=0, **options)

    make = functools.partial(adapters.Ensemble, build, seed=[0, 1], rate=[0.01, 0.1])
    resumed_like_unbroken(make, fit, tmp_path, CrashAt(1, 1), Crash)
