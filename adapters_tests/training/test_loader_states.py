"""Resuming a stream by its `state_dict`."""

import numpy as np
import pytest

from adapters_tests.tools import Crash, CrashAt, linear, points, same_bits

X, _ = points(100)
T = X[:, 0] * 2


class Loader:
    """Reshuffles for each pass, and goes on from a state that it has been given."""

    def __init__(self, extra=None):
        self.random, self.extra = np.random.default_rng(0), extra
        self.order, self.at, self.made = None, 0, 0

    def __iter__(self):
        while self.at < 100:
            self.order = self.order if self.at else self.random.permutation(100)
            rows, self.at, self.made = (
                self.order[self.at : self.at + 10],
                self.at + 10,
                self.made + 1,
            )
            yield self.noise() + X[rows], T[rows]
        self.at = 0

    def noise(self):
        return 0

    def state_dict(self):
        return {0: (self.random.bit_generator.state, self.order, self.at), "extra": self.extra}

    def load_state_dict(self, state):
        assert repr(state["extra"]) == repr(self.extra)
        self.random.bit_generator.state, self.order, self.at = state[0]


class Noisy(Loader):
    """Its state lacks the generator of its noise."""

    def __init__(self):
        super().__init__()
        np.random.seed(0)

    def noise(self):
        return np.random.rand()


class Forgetful(Loader):
    """Its state lacks the order, which depends on a generator and on a count of the passes."""

    def __init__(self):
        super().__init__()
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        order = np.roll(self.random.permutation(100), self.passes)
        while self.at < 100:
            rows, self.at = order[self.at : self.at + 10], self.at + 10
            yield X[rows], T[rows]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def as_function():
    loader = Loader()
    return lambda: loader


@pytest.mark.parametrize("fit", [{}, {"steps_per_epoch": 7}, {"validation_data": [(X, T)]}])
@pytest.mark.parametrize("crash", [(1, 3), (2, 0)])
@pytest.mark.parametrize(
    ("loader", "said"),
    [
        (lambda: Loader([b"\xff", np.float32(1), np.eye(2)]), "own state_dict"),
        (as_function, "own state_dict"),
        (lambda: Loader(range(3)), "skipped ahead"),
        (Noisy, "skipped ahead"),
        (Forgetful, "Resuming"),
    ],
)
def test_a_loader_resumes_exactly(loader, said, crash, fit, tmp_path, capsys):
    saving = {"epochs": 4, "checkpoint_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(Crash):
        linear().fit(loader(), callbacks=[CrashAt(*crash)], **saving, **fit)
    resumed, unbroken = linear(), linear()
    resumed.fit(loader(), **saving, **fit)
    unbroken.fit(loader(), epochs=4, **fit)
    assert same_bits(resumed.params, unbroken.params)
    assert said in capsys.readouterr().out


def test_a_state_is_that_of_the_batches_trained_on_and_not_of_those_read_ahead(tmp_path):
    linear().fit(Loader(), max_steps=28, checkpoint_every=4, checkpoint_dir=tmp_path, verbose=0)
    for newer in sorted(tmp_path.glob("checkpoint-*"))[-1:]:
        newer.unlink()
    resumed, unbroken, loader = linear(), linear(), Loader()
    resumed.fit(loader, max_steps=28, checkpoint_dir=tmp_path, verbose=0)
    unbroken.fit(Loader(), max_steps=28, verbose=0)
    assert same_bits(resumed.params, unbroken.params)
    assert loader.made <= 6
