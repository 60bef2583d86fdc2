"""The callback of docs/trackers.md, on MLflow's local store."""

import os
import runpy

from adapters_tests.tools import ROOT, code_of

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def test_the_pages_callback_logs_every_figure_to_one_run(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(ROOT / "docs" / "trackers.md"))
    steps = runpy.run_path("page.py")["history"].steps
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    for key, at in (("loss", [10, 20, 30, 40]), ("val_loss", [20, 40])):
        logged = {(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)}
        assert logged == set(zip(at, steps[key], strict=True))
