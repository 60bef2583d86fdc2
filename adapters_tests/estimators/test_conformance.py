"""scikit-learn's own checks, of which none is expected to fail."""

import pytest
from sklearn.utils import estimator_checks

from adapters.sklearn import Classifier, Regressor
from adapters_tests.estimators.nets import Linear
from adapters_tests.tools import enable_x64

ESTIMATORS = [kind(Linear, epochs=40, learning_rate=0.05) for kind in (Classifier, Regressor)]

# Every fit compiles, so the other checks wait for --full.
QUICK = ("check_estimators_pickle]", "check_dont_overwrite", "check_set_params", "cloneable")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_a_check_passes(estimator, check, request):
    name = request.node.name
    if not request.config.getoption("--full") and not any(word in name for word in QUICK):
        pytest.skip("runs with --full")
    # Weights must equal repeated rows to 1e-7 there, which is float32's own rounding.
    with enable_x64("sample_weight_equivalence" in name):
        check(estimator)


@pytest.mark.costly
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def test_feature_names_are_checked_as_in_scikit_learn(estimator):
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)
