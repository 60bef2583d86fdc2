"""One model, called from several threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import adapters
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
