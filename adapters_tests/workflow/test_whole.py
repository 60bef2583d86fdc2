"""`metrics.Whole` gives what its function gives on all the data at once."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adapters
from adapters import callbacks
from adapters.metrics import Whole
from adapters_tests import zoo
from adapters_tests.text.sequences import model_of, start, tag, texts
from adapters_tests.tools import batches, identity, linear, points

X, Y = points(45)
LOGITS = X[:, 1:] + X[:, :1] * np.float32([-1, 0, 1])
QUIET = {"verbose": 0}


def macro_f1(y_true, y_pred, sample_weight=None):
    weights = np.ones(len(y_true)) if sample_weight is None else sample_weight
    hits = np.bincount(y_true, weights * (y_true == y_pred), 5)
    sizes = np.bincount(y_true, weights, 5) + np.bincount(y_pred, weights, 5)
    return np.mean(2 * hits[sizes > 0] / sizes[sizes > 0])


def argmax(logits):
    return logits.argmax(-1)


F1 = Whole(macro_f1, argmax)


def spy(**options):
    calls = []
    return calls, Whole(lambda *arrays, **more: calls.append((*arrays, more)) or 0, **options)


def test_each_validation_scores_all_its_rows_and_training_none(family):
    model = adapters.Model(family.classifier(), "crossentropy", [F1], optax.sgd(0.1))
    logs = model.fit(X[:9], Y[:9], batch_size=9, validation_data=(X, Y), **QUIET).history
    assert list(logs) == ["loss", "val_loss", "val_macro_f1"]
    assert logs["val_macro_f1"] == [macro_f1(Y, model.predict(X, batch_size=9).argmax(-1))]


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3}, {"run_eagerly": True}])
@pytest.mark.parametrize("size", [4, 64])
def test_it_is_scikit_learns_value_at_any_batch_size_and_under_weights(size, options):
    f1_score = pytest.importorskip("sklearn.metrics").f1_score
    score, weights = functools.partial(f1_score, average="macro"), np.abs(X[:, 3]) * (X[:, 2] > -1)
    model = identity(metrics=[Whole(score, argmax)], **options)
    logs = model.evaluate(LOGITS, Y, batch_size=size, **QUIET)
    assert logs == {"f1_score": score(Y, argmax(LOGITS))}
    logs = model.evaluate(batches(LOGITS, Y, weights, size=size), **QUIET)
    assert logs["f1_score"] == pytest.approx(score(Y, argmax(LOGITS), sample_weight=weights))


def test_an_accelerators_loops_of_fixed_length_add_no_rows(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    calls, metric = spy()
    identity(metrics=[metric]).evaluate(jnp.array(LOGITS), Y, batch_size=4, **QUIET)
    np.testing.assert_array_equal(calls[0][1], LOGITS)


def test_it_is_called_once_with_numpy_arrays_though_hooks_watch_each_batch():
    calls, metric = spy()
    hook = callbacks.LambdaCallback(on_test_batch_end=lambda batch, logs: None)
    identity("crossentropy", [metric]).evaluate(LOGITS, Y, batch_size=8, callbacks=[hook], **QUIET)
    [(y_true, y_pred, more)] = calls
    assert type(y_true) is type(y_pred) is np.ndarray
    np.testing.assert_array_equal(y_pred, LOGITS)
    assert more == {}


@pytest.mark.parametrize("shapes", [((-1,), (-1, 1)), ((-1, 1), (-1,))])
def test_a_lone_axis_does_not_broadcast(shapes):
    error = Whole(lambda y, p: np.abs(y - p).mean(), name="error")
    logs = identity(metrics=[error]).evaluate(*map(np.reshape, X.T[:2], shapes), **QUIET)
    assert logs["error"] == pytest.approx(np.abs(X[:, 0] - X[:, 1]).mean())


def test_several_labels_for_each_row_keep_their_axis():
    calls, metric = spy(reduce=lambda logits: logits > 0)
    identity(metrics=[metric]).evaluate(X, np.int32(X > 1), **QUIET)
    assert calls[0][0].shape == calls[0][1].shape == X.shape


@pytest.mark.parametrize("ignored", [None, 2])
def test_it_gets_the_scored_tokens_of_examples_of_different_lengths(ignored):
    x, y = texts()
    model = model_of(tag, adapters.losses.Crossentropy(ignore_label=ignored), [F1])
    labels = np.concatenate(y)
    guesses = np.concatenate([argmax(tag(start(), np.array([text]))[0]) for text in x])
    expected = macro_f1(labels[labels != ignored], guesses[labels != ignored])
    assert model.evaluate(x, y, batch_size=8, **QUIET)["macro_f1"] == pytest.approx(expected)


def test_reduce_may_pick_among_the_outputs():
    model = adapters.Model(lambda x: (x, -x), metrics=[Whole(macro_f1, lambda out: argmax(out[0]))])
    assert model.evaluate(LOGITS, Y, **QUIET) == {"macro_f1": macro_f1(Y, argmax(LOGITS))}


def test_another_method_gives_whole_rows():
    def generate(self, x):
        return jnp.argsort(self.dense(x))[:, :3]

    calls, metric = spy(method="generate")
    net = zoo.load("function").custom(lambda self, x: x, generate=generate)
    model = adapters.Model(net, "mse", [metric])
    model.evaluate(X, -X, batch_size=8, **QUIET)
    np.testing.assert_array_equal(calls[0][0], -X)
    np.testing.assert_array_equal(calls[0][1], model.predict(X, method="generate"))


def test_a_dict_is_logged_by_key_and_a_monitor_knows_its_direction():
    values = iter([3, 2, 4, 5])
    metric = Whole(lambda *_: {"a": next(values), "b": [1, 2]}, name="m", higher_is_better=False)
    stop = callbacks.EarlyStopping("val_m/a", patience=1)
    history = linear(metrics=[metric]).fit(
        X, X[:, 0], epochs=4, validation_data=(X, X[:, 0]), callbacks=[stop], **QUIET
    )
    assert (history.history["val_m/a"], stop.best) == ([3, 2, 4], 2)


def test_each_member_of_an_ensemble_has_its_own_value():
    def build(rate):
        return adapters.Model(adapters.nn.Linear(3), "crossentropy", [F1], optax.sgd(rate))

    ensemble = adapters.Ensemble(build, rate=[1e-4, 1.0])
    history = ensemble.fit(X, Y, batch_size=9, validation_data=(X, Y), **QUIET).history
    expected = [macro_f1(Y, argmax(logits)) for logits in ensemble.predict(X)]
    np.testing.assert_array_equal(history["val_macro_f1"], [expected])
    assert ensemble.best("val_macro_f1") is ensemble[1]


def test_a_nan_is_not_taken_for_a_class():
    logits = np.where(np.arange(45)[:, None] == 7, np.nan, LOGITS)
    assert np.isnan(identity(metrics=[F1]).evaluate(logits, Y, **QUIET)["macro_f1"])


def test_a_function_that_would_ignore_the_weights_is_refused():
    model = identity(metrics=[Whole(lambda y, p: np.mean(y == p), argmax, name="hits")])
    logs = model.evaluate(LOGITS, Y, sample_weight=Y > 0, **QUIET)
    assert logs["hits"] == np.mean((argmax(LOGITS) == Y)[Y > 0])
    with pytest.raises(ValueError, match="would ignore the given weights"):
        model.evaluate(LOGITS, Y, sample_weight=1.0 + Y, **QUIET)


def test_it_pickles_and_serves_a_trainer_subclass():
    class Own(adapters.Trainer):
        def test_step(self, state, batch):
            return super().test_step(state, batch) | {"one": jnp.ones(())}

    expected = {"macro_f1": macro_f1(Y, argmax(LOGITS))}
    twin = pickle.loads(pickle.dumps(adapters.Model(argmax, metrics=[Whole(macro_f1, abs)])))
    assert twin.evaluate(LOGITS, Y, **QUIET) == expected
    assert identity(None, [F1], trainer=Own).evaluate(LOGITS, Y, **QUIET) == expected | {"one": 1}
    trainer = adapters.Trainer(lambda x: x, metrics=[F1])
    with pytest.raises(ValueError, match="One step has no value for 'macro_f1'"):
        trainer.test_step(trainer.init(jax.random.key(0), (LOGITS, Y)), (LOGITS, Y))


def on_the_host(y_true, y_pred):
    return macro_f1(np.asarray(y_true), np.asarray(y_pred).argmax(-1))


def by_callback(y_true, y_pred):
    value = jax.ShapeDtypeStruct((), np.float32)
    return jax.pure_callback(lambda *a: np.float32(on_the_host(*a)), value, y_true, y_pred)


def repeated(y_true, y_pred):
    return jnp.full(len(y_true), by_callback(y_true, y_pred))


@pytest.mark.parametrize(
    ("metric", "eager"), [*itertools.product([on_the_host, by_callback], [0, 1]), (repeated, 0)]
)
def test_a_metric_that_scores_each_batch_on_the_host_is_refused(metric, eager):
    with pytest.raises(TypeError, match=rf"adapters.metrics.Whole\({metric.__name__}\)"):
        identity(metrics=[metric], run_eagerly=eager).evaluate(LOGITS, Y, **QUIET)


def test_one_of_scikit_learns_points_to_whole_at_once():
    with pytest.raises(TypeError, match=r"Whole\(roc_auc_score\)"):
        identity(metrics=[pytest.importorskip("sklearn.metrics").roc_auc_score])


def test_a_callback_with_a_value_for_each_row_is_a_sound_mean():
    def hits(y_true, y_pred):
        return jax.pure_callback(lambda y, p: np.int32(y == argmax(p)), y_true, y_true, y_pred)

    def by_row(y_true, y_pred):
        def one(*row):
            hit = lambda y, p: np.int32(y == argmax(p))  # noqa: E731
            return jax.pure_callback(hit, row[0], *row, vmap_method="sequential")

        return jax.vmap(one)(y_true, y_pred).mean()

    logs = identity(metrics=[hits, by_row]).evaluate(LOGITS, Y, batch_size=8, **QUIET)
    assert list(logs.values()) == pytest.approx([np.mean(argmax(LOGITS) == Y)] * 2)
