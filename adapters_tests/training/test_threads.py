"""One model, called from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optax
import pytest

import adapters
from adapters.callbacks import LambdaCallback
from adapters_tests.tools import Crash, assert_close, classifier, points

X, _ = points(40)


@pytest.mark.costly
def test_threads_that_all_begin_with_a_first_call_get_their_own_rows(family, tmp_path):
    trained, served = classifier(family, 0.3, seed=1), adapters.Model(family.classifier(0.3))
    expected = trained.predict(X)
    trained.save(tmp_path / "model")
    served.load(tmp_path / "model")
    requests = [slice(start, start + rows) for start in range(4) for rows in (1, 33)]
    together = threading.Barrier(len(requests))

    def serve(rows):
        together.wait()
        return [served.predict(X[rows], verbose=0) for _ in range(5)]

    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(serve, requests))
    assert_close(answers, [[expected[rows]] * 5 for rows in requests])


def test_a_bad_first_call_takes_no_weights_from_a_good_one_beside_it():
    failing, begun, failed = threading.Event(), threading.Event(), threading.Event()

    def module(params, x):
        if len(x) == 2:
            failing.set()
            begun.wait(0.2)  # Time for the other thread to begin, if it may.
            raise Crash
        return x @ params

    class WaitForTheFailure(adapters.callbacks.Callback):
        def on_predict_begin(self, logs=None):
            begun.set()
            failed.wait()

    def good():
        failing.wait()
        return model.predict(X[:3], callbacks=[WaitForTheFailure()])

    model = adapters.Model(module, params=X[0])
    with ThreadPoolExecutor() as pool:
        other = pool.submit(good)
        with pytest.raises(Crash):
            model.predict(X[:2])
        failed.set()
        assert_close(other.result(), X[:3] @ X[0])


def served_model(scale=1.0, **options):
    return adapters.Model(
        project, "mse", optimizer=optax.adam(0.1), params={"w": scale * X[0]}, **options
    )


def project(params, x):
    return x @ params["w"]


def load_an_average(model, path):
    other = served_model(3.0, ema=0.5, accumulate_steps=2)
    other.fit(X, X[:, 0], verbose=0)
    other.use_ema = False
    other.save(path)
    model.load(path)


CHANGES = {
    "load": load_an_average,
    "params": lambda model, path: setattr(model, "params", {"w": X[1]}),
    "compile": lambda model, path: model.compile(optimizer=optax.sgd(0.1)),
    "freeze": lambda model, path: setattr(model, "freeze", "w"),
    "use_ema": lambda model, path: setattr(model, "use_ema", False),
    "fit": lambda model, path: model.fit(X, X[:, 1], sample_weight=abs(X[:, 2]), verbose=0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_pass_keeps_its_weights_whatever_another_thread_does(change, tmp_path):
    def meanwhile(batch, logs):
        if batch == 0:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(CHANGES[change], model, tmp_path / "other").result()

    for call in ("predict", "evaluate"):
        model = served_model(ema=0.5, accumulate_steps=2)
        model.fit(X, X[:, 0], verbose=0)
        expected = X @ model.ema_params["w"]
        hook = LambdaCallback(on_predict_batch_end=meanwhile, on_test_batch_end=meanwhile)
        # The last batch is short, so its program is made after the change.
        options = {"batch_size": 16, "callbacks": [hook], "verbose": 0}
        if call == "predict":
            assert_close(model.predict(X, **options), expected)
        else:
            assert model.evaluate(X, 0 * X[:, 0], **options)["loss"] == pytest.approx(
                (expected**2).mean()
            )


def test_a_pass_follows_what_its_own_hook_assigns():
    def swap(batch, logs):
        if batch == 1:
            model.params = {"w": X[1]}

    model = served_model()
    preds = model.predict(X, batch_size=16, callbacks=[LambdaCallback(on_predict_batch_begin=swap)])
    assert_close(preds, np.concatenate([X[:16] @ X[0], X[16:] @ X[1]]))


@pytest.mark.parametrize("rows", [3, 40])
def test_predictions_beside_a_stream_of_loads_are_of_one_save_each(rows, tmp_path):
    plain, averaged = served_model(), served_model(2.0, ema=0.5)
    averaged.fit(X, X[:, 0], verbose=0)
    averaged.use_ema = False
    saves = {tmp_path / "plain": plain, tmp_path / "averaged": averaged}
    expected = [one.predict(X[:rows]) for one in saves.values()]
    for path, one in saves.items():
        one.save(path)
    model, done = adapters.Model(project, params={"w": X[0]}), threading.Event()

    def serve():
        answers = [model.predict(X[:rows], batch_size=8)]
        while not done.is_set():
            answers.append(model.predict(X[:rows], batch_size=8))
        return answers

    with ThreadPoolExecutor(2) as pool:
        serving = [pool.submit(serve) for _ in range(2)]
        try:
            for path in [*saves] * 8:
                model.load(path)
        finally:
            done.set()
    for answer in (answer for one in serving for answer in one.result()):
        assert any(np.allclose(answer, one, atol=1e-5) for one in expected)


def in_another_thread(f):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()


def test_a_slow_first_batch_holds_up_no_other_model():
    reading, served = threading.Event(), threading.Event()

    def slow():
        reading.set()
        assert served.wait(20)
        yield X

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(served_model().predict, slow, verbose=0)
        reading.wait()
        assert_close(served_model().predict(X, batch_size=8), X @ X[0])
        served.set()
        assert_close(waiting.result(), X @ X[0])


class Projection:
    def __call__(self, params, x):
        return project(params, x)

    def twice(self, params, x):
        return 2 * project(params, x)


def sweep():
    def build(seed):
        return adapters.Model(Projection(), "mse", optimizer="sgd", params={"w": X[seed]})

    many = adapters.Ensemble(build, seed=[0, 1])
    many.predict(X)
    return many


def test_a_pass_of_an_ensemble_keeps_its_weights_though_a_hook_reads_the_new_ones():
    def meanwhile(batch, logs):
        in_another_thread(lambda: setattr(many[0], "params", many[1].params))
        assert many.step == 0

    many = sweep()
    expected = many.predict(X)
    hook = LambdaCallback(on_predict_batch_end=meanwhile)
    assert_close(many.predict(X, batch_size=16, callbacks=[hook]), expected)


def test_an_ensemble_loses_no_step_to_predictions_by_another_method():
    def serve():
        while not done.is_set():
            many.predict(X[:4], method="twice")

    many, alone, done = sweep(), sweep(), threading.Event()
    fit = {"batch_size": 2, "epochs": 5, "verbose": 0}
    alone.fit(X, X[:, 0], **fit)
    many.predict(X[:4], method="twice")
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            pause = LambdaCallback(on_train_batch_end=lambda *_: done.wait(0.001))
            many.fit(X, X[:, 0], callbacks=[pause], **fit)
        finally:
            done.set()
    serving.result()
    assert_close([one.params for one in many], [one.params for one in alone])


def test_a_first_prediction_by_another_method_outlasts_a_compile():
    model = adapters.Model(Projection(), params={"w": X[0]})
    hook = LambdaCallback(
        on_predict_begin=lambda logs: in_another_thread(lambda: model.compile(loss="mse"))
    )
    assert_close(model.predict(X, method="twice", callbacks=[hook]), 2 * X @ X[0])


def compiled_keras_model():
    import keras

    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.Dense(1)])
    net.compile("sgd", "mse")
    return net, adapters.Model(net)


@pytest.mark.backend("keras")
def test_a_pass_keeps_its_weights_while_another_thread_sets_those_of_the_keras_model():
    net, model = compiled_keras_model()
    expected, doubled = model.predict(X), [2 * one for one in net.get_weights()]
    hook = LambdaCallback(
        on_predict_batch_end=lambda *_: in_another_thread(lambda: model.set_weights(doubled))
    )
    assert_close(model.predict(X, batch_size=16, callbacks=[hook]), expected)
    assert_close(model.predict(X), 4 * expected)


@pytest.mark.backend("keras")
def test_a_fit_follows_the_keras_model_while_another_thread_predicts():
    def freeze_and_fit():
        net.layers[0].trainable = False
        model.fit(X, X[:, 0], verbose=0)

    net, model = compiled_keras_model()
    frozen, _, trained, _ = net.get_weights()
    model.predict(
        X, callbacks=[LambdaCallback(on_predict_end=lambda _: in_another_thread(freeze_and_fit))]
    )
    assert np.array_equal(net.get_weights()[0], frozen)
    assert not np.array_equal(net.get_weights()[2], trained)
