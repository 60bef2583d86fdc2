"""Whole scripts, run by Keras and by us."""

import warnings

import keras
import numpy as np
import pytest

import adapters
from adapters_tests.from_keras.guides import SCRIPTS


def run(script, wrap, folder):
    folder.mkdir()
    keras.utils.set_random_seed(0)
    return script(wrap, folder)


@pytest.mark.costly
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_needs_only_to_wrap_its_model(script, tmp_path):
    theirs, expected = run(script, lambda model: model, tmp_path / "keras")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ours, figures = run(script, adapters.Model, tmp_path / "adapters")
    assert figures.keys() - {"learning_rate"} == expected.keys() - {"learning_rate"}
    for name, figure in expected.items():
        np.testing.assert_allclose(figures[name], figure, atol=1e-4, err_msg=name)
    for module in (ours, ours.to_module()):
        for weight, same in zip(theirs.weights, module.weights, strict=True):
            np.testing.assert_allclose(same, weight, atol=1e-4, err_msg=weight.path)
