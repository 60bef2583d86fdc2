"""Real text that ships with Python: the functions of its standard library, and their docstrings."""

import ast
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

PACKAGES = "asyncio", "email", "importlib", "logging", "unittest"


def _documented(packages: Iterable[str]) -> Iterator[tuple[int, ast.FunctionDef, str]]:
    for number, package in enumerate(packages):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    yield number, node, " ".join(text.partition("\n\n")[0].split())


def by_package() -> tuple[list[str], np.ndarray]:
    """The first paragraph of each docstring, shuffled, and the number of its package."""
    found = {text: number for number, _, text in _documented(PACKAGES)}
    texts = np.random.default_rng(0).permutation(list(found)).tolist()
    return texts, np.array([found[text] for text in texts])


def prompts_and_answers() -> list[tuple[str, str]]:
    """Each function's code and the first paragraph of its docstring, shuffled."""
    pairs = {}
    for _, node, text in _documented(PACKAGES):
        node.body = node.body[1:]
        pairs[text] = f"{' '.join(ast.unparse(node).split())}\nWhat it does:", f" {text}"
    return [pairs[text] for text in np.random.default_rng(0).permutation(list(pairs))]
