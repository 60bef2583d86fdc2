"""Chooses which backends a run covers.

`--backend=linen --backend=nnx` runs the tests of those backends, and `--backend=core` the ones
that need no framework. A chosen backend that does not import fails the run. With no option, the
run covers whatever is installed. A test marked `costly` runs on NNX alone, or with `--full` on
all of them. If it takes no family, it runs only with `--full`.

`--quick` runs the tests marked `essential` on every family. Of the others, it leaves out those that
are costly or belong to one backend, and runs the rest on NNX alone.
"""

import gc
import importlib.util
import os
import re
import signal
import tempfile

import pytest

from adapters_tests import zoo

os.environ.setdefault("KERAS_BACKEND", "jax")
gc.set_threshold(100_000)  # Tracing makes so many objects that collecting took 5% of the time.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".

# These need a process or packages of their own, so they run only when named.
collect_ignore = ["distributed", "docs", "loaders", "onnx", "pretrained", "wild"]

# Objects that change themselves ask the most of the contract.
COSTLY_FAMILY = "nnx"


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=list(zoo.PACKAGES))
    parser.addoption("--full", action="store_true", help="run the costly tests on every family")
    parser.addoption("--quick", action="store_true", help="run a part, for use while working")


def chosen(config):
    installed = [
        name for name, package in zoo.PACKAGES.items() if importlib.util.find_spec(package)
    ]
    return config.getoption("--backend") or installed


def pytest_configure(config):
    """Many tests compile the same small programs. Workers and child processes share the results."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="jax-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


def pytest_sessionstart(session):
    for name in zoo.families(chosen(session.config)):
        zoo.load(name)


def pytest_sessionfinish():
    gc.freeze()  # Each of the collections at exit would scan all that JAX has cached.


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", zoo.families(chosen(metafunc.config)), indirect=True)


@pytest.fixture
def family(request):
    """The module of `adapters_tests.zoo` for each chosen kind of model."""
    return zoo.load(request.param)


def owner(path):
    """A file called `test_linen.py` or `test_linen_*.py` belongs to linen, and so on."""
    word = path.stem.partition("_")[2].partition("_")[0]
    return word if word in zoo.PACKAGES else "core"


def pytest_ignore_collect(collection_path, config):
    """Leave out files with no chosen test, since what they import may not be installed."""
    if not collection_path.match("test_*.py") or owner(collection_path) in chosen(config):
        return None
    shared = re.search(r"\(family\b|mark\.backend", collection_path.read_text(encoding="utf-8"))
    return None if shared and owner(collection_path) == "core" else True


def pytest_collection_modifyitems(config, items):
    backends = set(chosen(config))

    def is_quick(item):
        if item.get_closest_marker("essential"):
            return True
        is_own = item.get_closest_marker("backend") or owner(item.path) != "core"
        if is_own or item.get_closest_marker("costly"):
            return False
        return "family" not in item.fixturenames or item.callspec.params["family"] == COSTLY_FAMILY

    def wanted(item):
        if config.getoption("--quick") and not is_quick(item):
            return False
        if item.get_closest_marker("jax_only") and item.callspec.params["family"] == "torch":
            return False
        if "family" in item.fixturenames:
            few = item.get_closest_marker("costly") and not config.getoption("--full")
            return not few or item.callspec.params["family"] == COSTLY_FAMILY
        if item.get_closest_marker("costly") and not config.getoption("--full"):
            return False
        if marker := item.get_closest_marker("backend"):
            return set(marker.args) <= backends
        return owner(item.path) in backends

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    gc.freeze()  # No collection need scan the imported modules again.
