"""What `to_module()` gives converts to ONNX."""

import runpy

import onnxruntime
from jax2onnx import to_onnx

from adapters_tests.tools import ROOT, assert_close, classifier, code_of, points

X, Y = points(16)


def test_onnx_runtime_predicts_as_the_model_does(family):
    model = classifier(family, 0.3)
    model.fit(X, Y, verbose=0)
    module, expected = model.to_module(), model.predict(X[:5])
    if family.__name__.endswith("treex"):  # As the page says.
        module = module.map(float, lambda field: field.name == "momentum")
    if torch := getattr(family, "torch", None):
        converted = torch.onnx.export(module, (torch.tensor(X[:5]),)).model_proto
    else:
        converted = to_onnx(lambda x: family.call_native(module, x), [("rows", 4)])
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    assert_close(session.run(None, {session.get_inputs()[0].name: X[:5]}), [expected])


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(ROOT / "docs" / "serving.md", "python|py"))
    assert runpy.run_path("page.py")["logits"].shape == (64, 2)
