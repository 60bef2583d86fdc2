"""`module__` parameters, and the estimators inside scikit-learn's own tools."""

import copy
import functools
import os
import pickle
import subprocess
import sys

import joblib
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr

from adapters import nn
from adapters.sklearn import Classifier, Regressor
from adapters_tests.estimators.nets import TO_THE_END, Linear, animals, logistic, mlp, overlapping
from adapters_tests.tools import ROOT

QUICK = {"epochs": 20, "learning_rate": 0.05, "random_state": 0}


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(os.fspath, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_builders_arguments_are_parameters():
    estimator = Classifier(mlp)
    assert estimator.get_params()["module__width"] == 16
    assert "module__n_outputs" not in estimator.get_params()
    assert "width" not in repr(estimator)
    other = clone(estimator).set_params(module__width=8)
    assert "module__width=8" in repr(clone(other))
    assert "module__width" in estimator_html_repr(other)
    assert estimator.get_params()["module__width"] == 16
    assert Classifier(functools.partial(mlp, width=4)).get_params()["module__width"] == 4


def test_a_builder_that_takes_its_key_for_nnxs_rngs_is_told_what_to_write():
    with pytest.raises(AttributeError, match=r"rngs=nnx\.Rngs\(rng\)"):
        Classifier(lambda n_outputs, rng: rng.params()).fit(*animals())


def test_verbose_takes_what_fit_takes(capsys):
    Classifier(Linear, epochs=1, verbose="auto").fit(*animals())
    assert "Epoch 1/1" in capsys.readouterr().out


def test_a_builder_and_its_parameters_are_set_together():
    def deep(n_outputs, depth): ...

    estimator = Regressor(mlp).set_params(module__depth=2, module=deep)
    assert [name for name in estimator.get_params() if "__" in name] == ["module__depth"]


def test_a_builder_is_given_the_sizes_and_a_key_from_the_random_state():
    def build(rng, n_features, n_outputs, **others):
        seen.append((n_features, n_outputs, others))
        keys.append(rng)
        return Linear(n_outputs)

    seen, keys, (x, y) = [], [], animals()
    Classifier(build, epochs=1, random_state=1, module__depth=2).fit(x, y == "ant")
    Regressor(build, epochs=1, random_state=2).fit(x, x[:, :3])
    assert seen == [(4, 2, {"depth": 2}), (4, 3, {})]
    assert keys[0] != keys[1]


def test_a_clone_takes_named_tuples_and_keeps_its_metadata_requests():
    with config_context(enable_metadata_routing=True):
        estimator = Regressor(mlp, optimizer=optax.sgd(0.1)).set_fit_request(sample_weight="w")
        assert clone(estimator).get_metadata_routing().fit.requests == {"sample_weight": "w"}
    assert clone(estimator).get_params() == estimator.get_params()


@pytest.mark.parametrize(
    ("module", "given", "message"),
    [
        (mlp, {"module__widht": 8}, "'module__widht'. Did you mean 'module__width'"),
        (mlp, {"width": 8}, "'width'. Did you mean 'module__width'"),
        (mlp, {"epoch": 8}, "'epoch'. Did you mean 'epochs'"),
        (mlp, {"module__n_outputs": 8}, "fit fills n_outputs in"),
        (nn.Linear(3), {"module__features": 8}, "already made"),
    ],
)
def test_a_wrong_name_is_refused_by_set_params_and_by_fit(module, given, message):
    with pytest.raises(ValueError, match=message):
        Classifier(module).set_params(**given)
    with pytest.raises(ValueError, match=message):
        Classifier(module, **given).fit(*animals())


@pytest.mark.costly
def test_searches_run_in_two_processes_and_their_results_load_in_a_third(tmp_path):
    x, labels = animals()
    results = []
    for kind, y in ((Classifier, labels), (Regressor, x[:, 0] + x[:, 1])):
        pipeline = make_pipeline(StandardScaler(), kind(mlp, **QUICK))
        name = f"{kind.__name__.lower()}__module__width"
        search = GridSearchCV(pipeline, {name: [1, 12]}, cv=2, n_jobs=2, error_score="raise")
        assert search.fit(x, y).best_params_ == {name: 12}
        assert search.best_score_ > 0.75
        assert search.best_estimator_[-1].model_.params["linear"]["kernel"].shape == (4, 12)
        results.append((search, x, search.predict(x)))
    joblib.dump(results, tmp_path / "results.joblib")
    done = python(
        "import joblib, sys\n"
        "for search, x, expected in joblib.load(sys.argv[1]):\n"
        "    print((search.predict(x) == expected).all())",
        tmp_path / "results.joblib",
    )
    assert done.stdout.split() == ["True", "True"], done.stderr


def test_copies_and_pickles_keep_closures_and_metadata_requests():
    x, y = animals()
    with config_context(enable_metadata_routing=True):
        first = Classifier(lambda n_outputs: Linear(n_outputs), optimizer=optax.sgd(0.1), epochs=1)
        first.set_fit_request(sample_weight="w").fit(x, y)
        copied, loaded = copy.deepcopy(first), pickle.loads(pickle.dumps(first))
        assert loaded.get_metadata_routing().fit.requests == {"sample_weight": "w"}
    assert copied.module is first.module
    assert copied.model_ is not first.model_
    for other in (copied, loaded):
        assert_array_equal(other.predict_proba(x), first.predict_proba(x))


@pytest.mark.costly
def test_cross_validation_and_calibration():
    x, y = animals()
    assert cross_val_score(Regressor(Linear, **QUICK), x, x[:, 0], cv=2).min() > 0.9
    x, y = overlapping(3)
    ours, theirs = (
        CalibratedClassifierCV(one, cv=2, method="isotonic").fit(x, y == "ant").predict_proba(x)
        for one in (Classifier(Linear, **TO_THE_END), logistic())
    )
    assert np.abs(ours - theirs).mean() < 0.01


@pytest.mark.costly
def test_scikit_learn_is_imported_on_demand_and_its_absence_names_the_extra():
    done = python(
        "import sys, adapters\n"
        "assert 'sklearn' not in sys.modules\n"
        "sys.modules['sklearn'] = None\n"
        "adapters.sklearn"
    )
    assert 'pip install "jax-adapters[sklearn]"' in done.stderr
