"""What format version 2 added keeps opening."""

import json
import shutil
import warnings

import jax
import joblib
import pytest
import safetensors.numpy

from adapters_tests.released import programs
from adapters_tests.released.programs import FIXTURES, PLAIN, SAVES, X, Y
from adapters_tests.tools import assert_close, same_bits


@pytest.mark.parametrize("name", ["steps-run", "ensemble-run"])
def test_a_checkpoint_from_midway_through_an_epoch_resumes(name, tmp_path):
    programs.assert_resumes(2, name, tmp_path)


def test_batches_that_were_accumulated_in_one_group_are_learned_from(tmp_path):
    shutil.copytree(FIXTURES / "v2-two-outputs-run", tmp_path, dirs_exist_ok=True)
    first = programs.FirstBatch(0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        [model], _ = programs.two_outputs_run(first, checkpoint_dir=tmp_path)
    assert first.at == (0, 2)
    assert model.step == 3  # The saved batches, the rest of their epoch, and the second epoch.


@pytest.mark.backend("keras")
def test_a_run_with_a_keras_optimizer_and_metric_resumes(tmp_path):
    programs.assert_resumes(2, "keras-run", tmp_path)


@pytest.mark.backend("keras")
def test_a_py_dataset_ends_its_epoch_in_the_order_that_it_began_in(tmp_path):
    programs.assert_resumes(2, "py-dataset-run", tmp_path, shuffle=False)


@pytest.mark.parametrize("name", ["lora", "narrow"])
def test_a_save_opens_whole(name, tmp_path):
    (make, options), path = SAVES[name], FIXTURES / f"v2-{name}.safetensors"
    loaded, trained = make(), make()
    loaded.load(path)
    trained.fit(X, Y, **PLAIN)
    assert_close(loaded.predict(X), trained.predict(X))
    loaded.save(tmp_path / "again", **options)
    old, new = (safetensors.numpy.load_file(one) for one in (path, tmp_path / "again"))
    assert old.keys() == new.keys() and same_bits(old, new)


def version_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["adapters.manifest"])["version"]


def test_each_fixture_has_the_version_in_its_name(tmp_path):
    versions = {path: version_of(path) for path in FIXTURES.rglob("*.safetensors")}
    for path, version in versions.items():
        assert path.relative_to(FIXTURES).parts[0].startswith(f"v{version}-")
    assert set(versions.values()) == set(range(1, programs.VERSION + 1))
    programs.narrow().save(tmp_path / "present")
    assert version_of(tmp_path / "present") == programs.VERSION


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="It holds objects of JAX 0.10.")
def test_an_estimator_that_joblib_wrote_predicts_and_trains_on():
    estimator = joblib.load(FIXTURES / "v2-estimator.joblib")
    [bias, kernel] = jax.tree.leaves(estimator.model_.params)
    assert_close(estimator.predict(X), (X @ kernel + bias)[:, 0])
    estimator.model_.fit(X, Y, sample_weight=Y**2, **PLAIN)
    assert estimator.model_.step == 5
