"""Models from other people's packages train, predict and load as they are."""

import numpy as np
import optax
import pytest

import adapters
from adapters_tests.tools import by_path, leaves, matches, same_bits
from adapters_tests.wild import on_equinox, on_flax, on_haiku, on_keras

CASES = [*on_haiku.CASES, *on_equinox.CASES, *on_flax.CASES, *on_keras.CASES]
RATE, DECAY, STEPS = 1e-3, 0.1, 4


def model_of(case):
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    return adapters.Model(case.module, case.loss, optimizer=optimizer, **case.options)


def selected(patterns, paths):
    assert all(any(matches(pattern, path) for path in paths) for pattern in patterns)
    return {path for path in paths if any(matches(pattern, path) for pattern in patterns)}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_it_trains_predicts_and_loads(make, tmp_path):
    case = make()
    model = model_of(case)
    model.init(case.x, case.y)
    before, states = by_path(model.params), by_path(model.states)
    data = ([(case.x, case.y)],) if case.whole else (case.x, case.y)
    model.fit(*data, epochs=STEPS, verbose=0)

    after, shrunk = by_path(model.params), (1 - RATE * DECAY) ** STEPS
    still = {path for path in before if same_bits(before[path], after[path])}
    learned = {
        p for p in before.keys() - still if np.abs(after[p] - shrunk * before[p]).max() > 1e-6
    }
    constant, unused = selected(case.constant, before), selected(case.unused, before)
    assert still - unused == constant
    assert learned - unused == before.keys() - constant - unused
    moving = [path for path in states if "mean" in path and not path.startswith("normalization")]
    assert not any(same_bits(states[path], by_path(model.states)[path]) for path in moving)

    predict = "predict_on_batch" if case.whole else "predict"
    got, expected = getattr(model, predict)(case.x), case.native(model, case.x)
    for ours, theirs in zip(leaves(got), leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)

    model.save(tmp_path / "model")
    loaded = model_of(make())
    loaded.load(tmp_path / "model")
    assert same_bits((loaded.params, loaded.states), (model.params, model.states))
    assert same_bits(getattr(loaded, predict)(case.x), got)
