"""The code in the README and the docs runs, and their links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
import runpy

import pytest

import adapters
from adapters_tests.tools import ROOT, code_of

DOCS = ROOT / "docs"
GUIDE = sorted(set(DOCS.glob("*.md")) - {DOCS / "architecture.md"})
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "page",  # loaders/test_trackers.py and pytorch/test_torch_examples.py run the other two.
    [page for page in PAGES if code_of(page) and page.name not in ("trackers.md", "pytorch.md")],
    ids=name_of,
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text(code_of(page))
    assert runpy.run_path("page.py", run_name="__main__")["adapters"] is adapters


def test_the_examples_in_docstrings_run():
    names = [info.name for info in pkgutil.walk_packages(adapters.__path__, "adapters.")]
    names = [name for name in names if ".backends.torch." not in name]  # They have no examples.
    adapters.enable_treex()
    modules = map(importlib.import_module, names)
    results = [doctest.testmod(module, extraglobs={"adapters": adapters}) for module in modules]
    assert sum(r.attempted for r in results) > 0 == sum(r.failed for r in results)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("C*.md")), ROOT / "examples" / "README.md"], ids=name_of
)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {target for target, _ in links(index)}
    assert listed == {page.resolve() for page in DOCS.rglob("*.md") if page != index}


def test_the_guide_has_at_most_15000_words():
    assert sum(len(page.read_text("utf-8").split()) for page in GUIDE) <= 15_000


def test_ci_runs_the_readmes_test_command():
    lines = (ROOT / ".ci" / "run").read_text().splitlines()
    command = next(line for line in lines if "nox" in line and not line.startswith("#"))
    assert f"\n{command}\n" in (ROOT / "README.md").read_text()


def test_the_table_of_refusals_lists_every_name():
    page = (DOCS / "reference" / "refusals.md").read_text()
    with pytest.raises(ValueError, match="Choose from") as refusal:
        adapters.Model(abs, allow="?")
    names = re.findall(r"'(\w+)'", str(refusal.value))
    assert names == re.findall(r'^\| `"(\w+)"`', page, re.MULTILINE)
