"""The guide's page and the examples, which download MiniLM."""

import re
import runpy

import pytest

from adapters_tests.docs.test_examples import run
from adapters_tests.tools import ROOT, code_of

pytestmark = pytest.mark.costly


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_guides_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(ROOT / "docs" / "pytorch.md"))
    page = runpy.run_path("page.py")
    assert page["model"].predict(page["data"]).logits.shape == (4, 2)


def test_the_small_network_learns_the_digits():
    assert float(re.search(r"Held-out accuracy: (\S+)", run("backends/with_torch.py"))[1]) >= 0.95


def test_minilm_learns_and_pytorch_reloads_it(tmp_path, monkeypatch):
    for name in ("JAX_DISABLE_MOST_OPTIMIZATIONS", "XLA_FLAGS"):  # Here the steps take the time.
        monkeypatch.delenv(name, raising=False)
    printed = run("finetune_minilm.py", "--save", tmp_path / "tuned", "--epochs", "4")
    assert len(list((tmp_path / "tuned" / "checkpoints").glob("epoch-*"))) == 3
    assert float(re.search(r"differ by at most (\S+)\.\n", printed)[1]) < 1e-4
    assert float(re.search(r"Held-out accuracy: (\S+)", printed)[1]) > 0.7
