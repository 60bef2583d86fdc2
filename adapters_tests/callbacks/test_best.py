"""The best model survives a second run, a divergence and a NaN, or `fit` raises."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks
from adapters_tests.tools import linear, points

X, _ = points()
Y = X[:, 0]
FIT = {"validation_data": (X, Y), "verbose": 0}


@pytest.fixture(params=["ours", pytest.param("keras", marks=pytest.mark.backend("keras"))])
def package(request):
    return callbacks if request.param == "ours" else pytest.importorskip("keras").callbacks


@pytest.fixture
def best(tmp_path):
    return tmp_path / "best.safetensors"


def keep(path, **options):
    return callbacks.ModelCheckpoint(path, save_best_only=True, **options)


def error_of(model):
    return np.square(X @ np.asarray(model.params["w"]) - Y).mean()


def error_in(path):
    (model := linear()).load_weights(path)
    return error_of(model)


def tunable(rate=0.1):
    return linear(optimizer=optax.inject_hyperparams(optax.sgd)(rate))


def scripted(*values):
    return callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(val_loss=values[e]))


@pytest.mark.parametrize("how", ["load", "load_weights", "same model"])
def test_going_on_from_the_best_file_replaces_it_only_with_a_better(best, how):
    (model := linear()).fit(X, Y, epochs=2, callbacks=[keep(best)], **FIT)
    before = error_in(best)
    if how != "same model":
        getattr(model := linear(), how)(best)
    model.fit(X, -3 * Y, callbacks=[keep(best)], **FIT)
    assert error_in(best) == before
    model.fit(X, Y, epochs=20, callbacks=[keep(best)], **FIT)
    assert error_in(best) == pytest.approx(min(model.history.history["val_loss"]), rel=1e-3)


def test_a_run_from_other_weights_writes_over_the_best_file(best):
    (model := linear()).fit(X, Y, epochs=9, callbacks=[keep(best)], **FIT)
    model.load_weights(linear().params)
    for labels, fresh in ((-Y, model), (-3 * Y, linear())):
        fresh.fit(X, labels, callbacks=[keep(best)], **FIT)
        assert error_in(best) == error_of(fresh)


@pytest.mark.parametrize("change", ["no record", "monitor", "data"])
def test_a_file_that_does_not_say_needs_a_threshold(best, change):
    (model := linear()).fit(X, Y, callbacks=[keep(best)], **FIT)
    if change == "no record":
        model.save(best)
    monitor = "loss" if change == "monitor" else "val_loss"
    options = FIT | ({"validation_data": (X, 2 * Y)} if change == "data" else {})
    with pytest.raises(ValueError, match="initial_value_threshold"):
        model.fit(X, Y, callbacks=[keep(best, monitor=monitor)], **options)
    assert model.step == 2
    model.fit(X, Y, callbacks=[keep(best, monitor=monitor, initial_value_threshold=99)], **options)
    assert error_in(best) == error_of(model)


def test_a_resumed_run_is_not_asked_for_a_threshold(best, tmp_path):
    linear().fit(X, Y, callbacks=[keep(best)], checkpoint_dir=tmp_path / "run", **FIT)
    (model := linear(allow="changed_run")).save(best)
    model.load(best)
    model.fit(X, Y, epochs=2, callbacks=[keep(best)], checkpoint_dir=tmp_path / "run", **FIT)
    assert error_in(best) == error_of(model)


def test_a_divergence_restores_the_best_weights(package):
    model, stop = tunable(), package.EarlyStopping(patience=99, restore_best_weights=True)
    faster = callbacks.LearningRateScheduler(lambda epoch: 0.1 if epoch < 3 else 1e6)
    with pytest.raises(adapters.NonFiniteError, match="Restored the weights of epoch 3"):
        model.fit(X, Y, epochs=40, callbacks=[stop, faster], **FIT)
    assert error_of(model) == pytest.approx(model.history.history["val_loss"][2], rel=1e-4)


def test_the_checkpoint_after_the_error_has_the_last_weights_and_not_the_best(tmp_path):
    def data():
        passes.append(None)
        return iter([(X, Y), (X * np.nan if len(passes) == 2 else X, Y)])

    model, passes, unbroken = linear(), [], linear()
    stop = callbacks.EarlyStopping(restore_best_weights=True)
    with pytest.raises(adapters.NonFiniteError, match="Restored"):
        model.fit(data, epochs=3, callbacks=[stop], checkpoint_dir=tmp_path, **FIT)
    unbroken.fit([(X, Y)] * 3, verbose=0)
    assert error_in(max(tmp_path.glob("checkpoint-*"))) == error_of(unbroken) < error_of(model)


@pytest.mark.filterwarnings("ignore:.*has diverged")
def test_members_that_all_diverge_get_their_best_weights(package):
    many = adapters.Ensemble(tunable, rate=[0.1, 0.05])
    faster = callbacks.LearningRateScheduler(lambda epoch, rate: rate if epoch < 3 else 1e6)
    stop = package.EarlyStopping(patience=99, restore_best_weights=True)
    with pytest.raises(adapters.NonFiniteError, match="Restored the best weights"):
        many.fit(X, Y, epochs=40, callbacks=[stop, faster], **FIT)
    assert list(map(error_of, many)) == pytest.approx(many.history.history["val_loss"][2], 1e-4)


@pytest.mark.parametrize("epochs", [1, 9])
def test_a_value_that_is_never_a_number_raises(package, epochs):
    model, hooks = linear(), [scripted(*[np.nan] * 9), package.EarlyStopping()]
    with pytest.raises(adapters.NonFiniteError, match="got only nan"):
        model.fit(X, Y, epochs=epochs, callbacks=hooks, **FIT)
    assert model.step == 2 * min(epochs, 3)


def test_a_first_nan_neither_stops_the_run_nor_is_the_best(package):
    stop = package.EarlyStopping(patience=1)
    linear().fit(X, Y, epochs=5, callbacks=[scripted(np.nan, np.inf, 2.0, 1.0, 3.0), stop], **FIT)
    assert (stop.best, stop.stopped_epoch) == (1, 4)


def test_a_member_without_a_value_does_not_stop_the_others():
    def spoil(epoch, logs):
        logs["val_loss"] = logs["val_loss"] * [1, np.nan]

    many = adapters.Ensemble(tunable, rate=[0.1, 0.05])
    hooks = [callbacks.LambdaCallback(on_epoch_end=spoil), callbacks.EarlyStopping()]
    with pytest.warns(UserWarning, match="member 1 .* has diverged"):
        many.fit(X, Y, epochs=5, callbacks=hooks, **FIT)
    assert [member.step for member in many] == [10, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_freq": 5}, "none of the epochs 1 to 3"),
        ({"validation_freq": [1], "initial_epoch": 1}, "none of the epochs 2 to 3"),
        ({"validation_data": None}, "Pass validation_data"),
    ],
)
def test_a_monitor_that_no_validation_reaches_is_refused(package, options, message):
    for model in (linear(), adapters.Ensemble(tunable, rate=[0.1, 0.05])):
        with pytest.raises(ValueError, match=message):
            model.fit(X, Y, epochs=3, callbacks=[package.EarlyStopping()], **FIT | options)
        assert model.step == 0


def test_a_run_by_steps_ends_with_a_validation(best):
    (model := linear()).fit(X, Y, max_steps=3, validation_freq=9, callbacks=[keep(best)], **FIT)
    assert error_in(best) == error_of(model)


def test_a_nan_among_the_validation_rows_is_refused_unless_it_is_filled_in():
    def filled(batch):
        return batch._replace(x=jnp.nan_to_num(batch.x))

    x, model = X.copy(), linear()
    x[37, 1] = np.nan
    with pytest.raises(ValueError, match="x in validation_data holds nan in row 37"):
        model.fit(X, Y, validation_data=(x, Y), verbose=0)
    assert model.step == 0
    with pytest.raises(ValueError, match="holds nan in row 37 of the batch"):
        model.fit(X, Y, epochs=9, validation_data=lambda: iter([(x, Y)]), verbose=0)
    assert model.step == 2
    history = (model := linear(preprocess=filled)).fit(X, Y, validation_data=(x, Y), verbose=0)
    expected = np.square(np.nan_to_num(x) @ np.asarray(model.params["w"]) - Y).mean()
    assert history.history["val_loss"] == [pytest.approx(expected, rel=1e-4)]


def test_members_follow_a_new_patience(package):
    many, stop = adapters.Ensemble(tunable, rate=[0.0, 0.0]), package.EarlyStopping(patience=1)
    assert len(many.fit(X, Y, epochs=9, callbacks=[stop], **FIT).epoch) == 2
    stop.patience = 3
    # Ours starts afresh. Keras 3.13 remembers the last fit's best, so it gets data that beats that.
    again = FIT if package is callbacks else FIT | {"validation_data": (X, X.sum(1))}
    assert len(many.fit(X, Y, epochs=9, callbacks=[stop], **again).epoch) == 4


def test_members_follow_a_new_filepath_and_keep_their_best(tmp_path):
    many, saver = adapters.Ensemble(tunable, rate=[0.1, 0.05]), keep(tmp_path / "a{member}")
    many.fit(X, Y, callbacks=[saver], **FIT)
    first, saver.filepath = error_in(tmp_path / "a1"), tmp_path / "b{member}"
    many.fit(X, -30 * Y, callbacks=[saver], **FIT)
    assert not list(tmp_path.glob("b*"))
    many.fit(X, Y, epochs=20, callbacks=[saver], **FIT)
    assert (error_in(tmp_path / "a1"), error_in(tmp_path / "b1")) == (first, error_of(many[1]))


def test_members_follow_a_change_within_an_attribute():
    class Rates(callbacks.LearningRateScheduler):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.learning_rate = self.rates[epoch]

    many, rates = adapters.Ensemble(tunable, rate=[0.1, 0.05]), Rates(float)
    rates.rates = [0.25]
    many.fit(X, Y, callbacks=[rates], **FIT)
    rates.rates[0] = 0.125
    many.fit(X, Y, callbacks=[rates], **FIT)
    assert [member.learning_rate for member in many] == [0.125, 0.125]
