"""Every check and example, each in an environment of its own. `nox --list` shows them."""

import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2"
nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"

ENV = {"KERAS_BACKEND": "jax"}
PYTEST = ["pytest", "pytest-xdist"]
CORE_TEST_NEEDS = [".[export,plot,tensorboard]", "scikit-learn", "pandas", "polars", "tensorboard"]
# Treex caps Python at 3.10 and asks for JAX 0.3; it runs on today's through enable_treex().
TREEX = ["--no-deps", "treex==0.6.12", "treeo==0.0.10"]
TREEX_NEEDS = ["einops", "pyyaml", "certifi"]
EXTRA_OF = {
    "linen": "flax",
    "nnx": "flax",
    "haiku": "haiku",
    "equinox": "equinox",
    "treex": "flax",
    "keras": "keras",
}


def install(session: nox.Session, project: str, *others: str, treex: bool = False) -> None:
    session.install("-e", project, *others, *(TREEX_NEEDS if treex else []))
    if treex:
        session.install(*TREEX)


def pytest(session: nox.Session, *arguments: str) -> None:
    session.run("pytest", "-q", "-n", "auto", "--maxprocesses=4", *arguments, *session.posargs, env=ENV)


def newest_python() -> str:
    """The newest Python from 3.13 on, on the PATH or in pyenv; failing that, uv fetches 3.13."""
    candidates = [shutil.which(f"python3.{minor}") for minor in range(20, 12, -1)]
    if shutil.which("pyenv"):
        root = subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout.strip()
        for minor in range(20, 12, -1):
            candidates += map(str, Path(root).glob(f"versions/3.{minor}.*[0-9]/bin/python"))
    for path in filter(None, candidates):
        # A pyenv shim is on the PATH even when its version is not selected, and then fails.
        if subprocess.run([path, "--version"], capture_output=True).returncode == 0:
            return path
    return "3.13"


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """The main example: one network in each framework, trained on the digits."""
    install(session, ".[examples]", treex=True)
    session.run("python", "examples/compare_backends.py", env=ENV)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code, and the import layers."""
    install(session, ".", "ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", "--exclude", "*.md", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy on the source."""
    install(session, ".", "mypy")
    session.run("mypy")


@nox.session
def core(session: nox.Session) -> None:
    """The tests that need no model framework, with none installed."""
    install(session, *CORE_TEST_NEEDS, *PYTEST)
    pytest(session, "--backend", "core")


def backend_session(name: str, extra: str) -> None:
    def run(session: nox.Session) -> None:
        install(session, f".[{extra},export]", *PYTEST, treex=name == "treex")
        pytest(session, "--backend", name)

    run.__doc__ = f"The tests of {name}, with that framework alone."
    nox.session(name=name)(run)


for backend, backend_extra in EXTRA_OF.items():
    backend_session(backend, backend_extra)
