"""Public names are promises."""

import inspect
import re
from pathlib import Path

import adapters
from adapters._jaxpr.memory import Inspection, Intermediate
from adapters._pretrained.matching import LoadReport
from adapters_tests.tools import linear
from docs import make_api

PINNED = Path(__file__).with_name("public_api.txt")


def everything():
    for name, value in make_api.public():
        yield name, value
        yield from ((f"{name}.{member}", code) for member, code in make_api.members(value))


def lines():
    for name, value in everything():
        assignable = isinstance(value, property) and value.fset is not None
        yield name + make_api.spelled(value) + " = ..." * assignable


def test_no_name_or_signature_has_changed():
    assert sorted(lines()) == PINNED.read_text().splitlines()


def test_what_calls_return_keeps_its_fields():
    assert LoadReport._fields == ("loaded", "missing", "unused")
    assert Intermediate._fields == ("shape", "dtype", "bytes", "operation", "source", "inside")
    assert {"arrays", "memory", "flops", "plan", "jaxpr"} <= Inspection.__annotations__.keys()
    assert adapters.HaikuAdapter is adapters.backends.haiku.HaikuAdapter
    assert adapters.EquinoxAdapter is adapters.backends.equinox.EquinoxAdapter


def test_attributes_and_inherited_methods_stay():
    many = adapters.Ensemble(lambda seed: linear(seed=seed), seed=[0])
    flags = {"stop_training", "stop_evaluating", "stop_predicting"}
    assert {name for name in dir(many) if name[0] != "_"} == flags | {
        *("fit", "evaluate", "predict", "predict_batches"),
        *("best", "history", "step", "index", "count"),
    }
    pinned = re.findall(r"^adapters\.Model\.([a-z]\w+)", PINNED.read_text(), re.MULTILINE)
    assert {name for name in dir(many[0]) if name[0] != "_"} == flags | set(pinned)
    assert {"epoch", "history", "steps"} <= set(dir(adapters.History()))


def test_every_name_documents_its_arguments():
    missing = []
    for name, value in everything():
        text = inspect.getdoc(value)
        assert text, name
        is_hook = ".Callback.on_" in name  # The class explains `epoch`, `batch` and `logs` once.
        if not isinstance(value, property) and not is_hook:
            missing += [
                (name, p) for p in make_api.signature(value).parameters if f"{p}:" not in text
            ]
    assert not missing


def test_the_reference_is_up_to_date():
    assert make_api.PAGE.read_text() == make_api.render(), "Run: nox -s docs"
