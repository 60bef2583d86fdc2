import json
import os
import tempfile

import pytest

from adapters_tests.storage.helpers import run_python


@pytest.fixture(scope="module")
def results():
    # Unlike pytest's own, this folder can be opened to a child that has dropped its privileges.
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        script = "import runpy; runpy.run_module('adapters_tests.storage.faults', None, '__main__')"
        return json.loads(run_python(script, folder))


@pytest.mark.costly
def test_twenty_kills_always_leave_a_file_that_loads(results):
    assert len(results["kills"]["steps"]) == 20


def test_leftovers_of_killed_saves_are_cleared_a_day_later(results):
    assert results["kills"]["a day later"] == ["model"]


@pytest.mark.parametrize(
    ("trial", "cause"), [("no_room", "File too large"), ("read_only", "Permission denied")]
)
def test_a_refused_write_names_its_cause_and_changes_nothing(results, trial, cause):
    assert f"{trial}/model': {cause}" in results[trial]["error"]
    assert (results[trial]["step"], results[trial]["files"]) == (1, ["model"])


def test_the_lock_dies_with_its_run_though_a_forked_child_lives(results):
    assert "in use by a live run" in results["lock"]["held"]
    assert results["lock"]["after"] == "entered"
