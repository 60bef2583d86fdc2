"""A module of each framework, as it is and from a builder."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone

from adapters.sklearn import Classifier, Regressor
from adapters_tests import zoo
from adapters_tests.estimators.nets import TO_THE_END, animals

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUICK = {"epochs": 30, "learning_rate": 0.05, "random_state": 0}


@pytest.mark.costly
def test_a_clone_fits_the_same_and_joblib_keeps_the_fit(family, tmp_path):
    x, y = animals()
    first = Classifier(family.classifier(), **QUICK).fit(x, y)
    assert first.score(x, y) > 0.7
    native = family.call_native(first.model_.to_module(), x.astype(np.float32))
    assert_allclose(first.predict_proba(x), softmax(native, axis=1), atol=1e-5)
    assert_array_equal(clone(first).fit(x, y).predict_proba(x), first.predict_proba(x))
    joblib.dump(first, tmp_path / "first.joblib")
    loaded = joblib.load(tmp_path / "first.joblib")
    assert_array_equal(loaded.predict_proba(x), first.predict_proba(x))


@pytest.mark.costly
def test_a_builders_module_learns_several_targets(family):
    x = np.random.default_rng(0).integers(-2, 3, (64, 4)).astype(float)
    regressor = Regressor(lambda n_outputs: family.reporter(), **TO_THE_END).fit(x, x[:, :3])
    # The module's own penalty on its outputs halves them.
    assert_allclose(regressor.predict(x.astype(int)), x[:, :3] / 2, atol=1e-3)


@pytest.mark.backend("haiku")
def test_a_module_that_refuses_integers_gets_advice():
    with pytest.raises(ValueError, match=r"X holds integers.*X.astype\(float\)"):
        Regressor(zoo.load("haiku").reporter()).fit(np.eye(4, dtype=int), np.eye(4, 3))


@pytest.mark.backend("nnx")
def test_an_nnx_class_is_a_builder():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, n_features, n_outputs, rng, use_bias=True):
            self.layer = nnx.Linear(n_features, n_outputs, use_bias=use_bias, rngs=nnx.Rngs(rng))

        def __call__(self, x):
            return self.layer(x)

    classifier = Classifier(Net, module__use_bias=False, **QUICK).fit(*animals())
    assert classifier.model_.to_module().layer.bias is None
