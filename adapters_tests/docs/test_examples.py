"""Each example runs, and itself exits with an error if its model did not learn."""

import importlib.util
import re
import subprocess
import sys

import pytest

from adapters_tests.tools import ROOT

SLOW = (
    *("vae", "gan", "consistency", "sinkhorn", "graph_network", "language_model", "diffusion"),
    *("physics_informed", "two_processes", "sweep"),
)


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not re.search(r"^\S*(adapters|examples)/\S*: \w*Warning", done.stderr, re.MULTILINE)
    return done.stdout


def test_the_list_of_examples_and_their_docstrings_install_the_same_packages():
    index = (ROOT / "examples" / "README.md").read_text("utf-8")
    rows = re.findall(r"^\| \[\w+\.py\]\((\w+\.py)\) \|.*\|(.*)\|$", index, re.MULTILINE)
    assert rows
    for script, packages in rows:
        lines = re.findall(r"pip install (.*) &&", (ROOT / "examples" / script).read_text("utf-8"))
        assert " ".join(lines).split() == re.findall(r"`(.*?)`", packages), script


@pytest.mark.costly
def test_the_main_example_trains_every_backend_to_95_percent():
    accuracies = [
        float(value) for value in re.findall(r"  [01]\.\d{3}\b", run("compare_backends.py"))
    ]
    scripts = list((ROOT / "examples" / "backends").glob("with_*.py"))
    assert len(accuracies) == len(scripts) - (importlib.util.find_spec("torch") is None)
    assert min(accuracies) >= 0.95


@pytest.mark.parametrize(
    "name",
    ["backends/with_linen", *(pytest.param(name, marks=pytest.mark.costly) for name in SLOW)],
)
def test_an_example_prints_its_result(name):
    assert re.search(r"\d\.\d", run(f"{name}.py"))
