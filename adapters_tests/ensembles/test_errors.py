"""What an ensemble refuses, and that it then loses nothing."""

import numpy as np
import optax
import pytest

import adapters
from adapters_tests.ensembles.sweeps import line, regressor


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"rate": [0.1, 0.2], "seed": range(3)}, ValueError, "rate has 2, seed has 3"),
        ({"rate": []}, ValueError, "rate has 0"),
        ({"rate": [0.1], "seed": 3}, TypeError, r"seed must be a sequence.*partial\(build, seed="),
        ({"rate": [0.1], "loss": "mse"}, TypeError, "loss must be a sequence"),
        ({}, TypeError, "needs a sequence"),
        ({"rate": [0.1, 0.2], "seed": [0, -1]}, ValueError, r"member 1 \(rate=0.2, seed=-1\)"),
    ],
)
def test_wrong_values_are_named(values, error, message):
    with pytest.raises(error, match=message):
        adapters.Ensemble(regressor, **values)


def test_build_must_make_a_new_model_each_time():
    model = regressor(0.1)
    with pytest.raises(TypeError, match="a function that returns a Model"):
        adapters.Ensemble(model, seed=range(2))
    with pytest.raises(TypeError, match=r"gave int for member 0 \(seed=0\)"):
        adapters.Ensemble(lambda seed: seed, seed=range(2))
    with pytest.raises(ValueError, match=r"earlier member again for member 1 \(seed=1\)"):
        adapters.Ensemble(lambda seed: model, seed=range(2))


def wide(width):
    return regressor(0.1, f=lambda params, x: (x @ params).sum(1), params=np.ones((4, width)))


@pytest.mark.parametrize(
    ("build", "values", "message"),
    [
        (wide, {"width": [2, 2, 3]}, r"\[4, 2\] in member 0 \(width=2\).*\[4, 3\].*\(width=3\)"),
        (regressor, {"rate": [1, 1], "optimizer": [optax.sgd, optax.adam]}, "optimizer=adam"),
        (regressor, {"rate": [1, 1], "metrics": ["mae", "rmse"]}, "'logs/mae'.*metrics='rmse'"),
        (regressor, {"rate": [1, 1], "accumulate_steps": [2, 4]}, "accumulate_steps=4"),
        (regressor, {"rate": [1, 1], "run_eagerly": [False, True]}, r"ensemble\[1\].fit"),
    ],
)
def test_members_that_differ_in_shape_are_named(build, values, message):
    many = adapters.Ensemble(build, **values)
    with pytest.raises(ValueError, match=message):
        many.fit(*line(), verbose=0)
    assert many[1].step == 0


def test_members_may_not_write_over_each_other(tmp_path):
    saving = adapters.callbacks.ModelCheckpoint(tmp_path / "best.safetensors")
    with pytest.raises(ValueError, match=r"Put \{member\} in its filepath"):
        adapters.Ensemble(regressor, rate=[0.1, 0.2]).fit(*line(), callbacks=[saving])


def test_best_needs_a_figure():
    many = adapters.Ensemble(regressor, rate=[0.1, 0.2])
    with pytest.raises(ValueError, match="Call fit first"):
        many.best()
    many.fit(*line(), verbose=0)
    with pytest.raises(ValueError, match=r"'val_loss'.*validation_split.*The keys are: 'loss'"):
        many.best()


def test_labels_are_checked_for_each_kind_of_loss():
    many = adapters.Ensemble(regressor, rate=[0.1, 0.1], loss=["mse", "binary_crossentropy"])
    with pytest.raises(ValueError, match=r"(?s)labels.*member 1"):
        many.fit(*line(), verbose=0)
