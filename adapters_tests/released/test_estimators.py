"""Estimators that `joblib.dump` wrote keep opening."""

import pickle
import sys

import jax
import joblib
import numpy as np
import pytest

import adapters
from adapters_tests.released import estimators
from adapters_tests.tools import assert_close
from adapters_tests.training.test_copying import ENTRY, private_names

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="They hold objects of JAX 0.10."),
]

OWN = ["pipeline", "options", "wrappers", "unfitted", "pair", "adapter", "frame"]
FRAMEWORKS = ["linen", "nnx", "haiku", "equinox", "treex", "keras"]


@pytest.mark.parametrize(
    ("version", "name"),
    [
        *((2, name) for name in OWN),
        *(pytest.param(2, name, marks=pytest.mark.backend(name)) for name in FRAMEWORKS),
        (3, "estimator"),
        pytest.param(3, "torch", marks=pytest.mark.backend("torch")),
    ],
)
def test_it_predicts_and_trains_on_as_it_did(version, name):
    if (version, name) == (2, "keras") and sys.version_info[:2] != (3, 11):
        pytest.skip("That release pickled a method of Keras as bytecode.")
    if name == "treex":
        adapters.enable_treex()
    if name == "frame":
        pytest.importorskip("pandas")
    path = estimators.path_of(version, name)
    estimator = joblib.load(path)
    assert private_names(pickle.dumps(estimator, 5)) == ENTRY
    assert_close(estimators.outcome(name, estimator), dict(np.load(path.with_suffix(".npz"))))


def test_it_fits_anew_with_the_same_parameters():
    path = estimators.path_of(2, "wrappers")
    estimator = estimators.fit("wrappers", joblib.load(path))
    assert_close(estimator.predict(estimators.X), np.load(path.with_suffix(".npz"))["before"])
