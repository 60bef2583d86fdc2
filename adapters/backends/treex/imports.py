"""Lets Treex 0.6.12 run on current JAX, by patching its source as it is imported."""

import importlib.util
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType

_PACKAGES = ("treex", "treeo")
_INSTALL = (
    'pip install "jax-adapters[flax]" einops pyyaml && '
    "pip install --no-deps --ignore-requires-python treex==0.6.12 treeo==0.0.10"
)
# What Treex and treeo use that is now gone or private, and what takes its place.
_PATCHES = {
    r"from numpy\.lib\.arraysetops import": "from numpy import",
    r"from jax\._src\.(numpy|lax)\.\w+ import": r"from jax.\1 import",
    r"from jax\.core import Value": "Value = object",
    r"jax\.tree_(map|leaves|flatten|unflatten)\b": r"jax.tree.\1",
    r"flax_module\.(PRNGKey|Shape|Dtype|Array)\b": "object",
    r"flax_module\.zeros\b": "jax.nn.initializers.zeros",
    # Linen now returns plain dicts, though a user may still pass a frozen one.
    r"\)\.unfreeze\(\)": ")",
    r'([\w\[\]"]+)\.unfreeze\(\)': r'__import__("flax").core.unfreeze(\1)',
}


def enable_treex() -> None:
    """Make `import treex` work on current JAX. Call it first; calling it again does nothing.

    Only Treex and treeo see the names that they miss: jax, flax and numpy stay as they are.
    """
    if _finder in sys.meta_path:
        return
    for package in (*_PACKAGES, "flax", "einops", "yaml"):
        if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
            raise ImportError(f"Treex needs {package}, which is not installed. Run: {_INSTALL}")
    loaded = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
    failed_import = "treex" not in loaded and any(name.startswith("treex.") for name in loaded)
    if loaded and not failed_import:
        raise RuntimeError(
            f"{min(loaded)} is already imported. Restart Python. Call adapters.enable_treex() "
            "before the first import of treex or treeo."
        )
    for name in loaded:
        del sys.modules[name]
    sys.meta_path.insert(0, _finder)


class _PatchingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        source = patched = self.get_data(self.path).decode()
        for pattern, replacement in _PATCHES.items():
            patched = re.sub(pattern, replacement, patched)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*invalid escape sequence")  # In its docstrings.
            if patched == source:
                return super().get_code(fullname)
            return compile(patched, self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in _PACKAGES else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PatchingLoader(name, spec.loader.path)
        return spec


_finder = _Finder()
