"""Lets Treex 0.6.12 run on current JAX, by changing what it imports and nothing else."""

import ast
import builtins
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

_PACKAGES = ("treex", "treeo")
_FIX = "Call adapters.enable_treex() before the first import of treex or treeo."
_INSTALL = (
    'pip install "jax-adapters[flax]" einops pyyaml && '
    "pip install --no-deps --ignore-requires-python treex==0.6.12 treeo==0.0.10"
)

# Modules that are gone or private. They are never imported: each name is served from its
# public home.
_REPLACED = {
    "numpy.lib.arraysetops": {"isin": "numpy:isin"},
    "jax._src.numpy.lax_numpy": {"ndarray": "jax:Array", "split": "jax.numpy:split"},
    "jax._src.lax.lax": {"top_k": "jax.lax:top_k"},
}
# Modules that have lost a few names.
_EXTENDED = {
    "jax": {
        f"tree_{name}": f"jax.tree:{name}" for name in ("map", "leaves", "flatten", "unflatten")
    },
    "jax.core": {"Value": "typing:Any"},
    "flax.linen": {},
    "flax.linen.linear": {"zeros": "jax.nn.initializers:zeros"}
    | dict.fromkeys(("PRNGKey", "Shape", "Dtype", "Array"), "typing:Any"),
    "flax.linen.normalization": dict.fromkeys(("PRNGKey", "Shape", "Dtype", "Array"), "typing:Any"),
}


def enable_treex() -> None:
    """Make `import treex` work on current JAX. Call it first; calling it again does nothing.

    Only Treex and treeo see the names that they miss: jax, flax and numpy stay as they are.
    """
    if _finder.enabled:
        return
    for package in (*_PACKAGES, "flax", "einops", "yaml"):
        if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
            raise ImportError(f"Treex needs {package}, which is not installed. Run: {_INSTALL}")
    loaded = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]
    failed_import = "treex" not in loaded and any(name.startswith("treex.") for name in loaded)
    if loaded and not failed_import:
        raise RuntimeError(f"{min(loaded)} is already imported. Restart Python. {_FIX}")
    for name in loaded:
        del sys.modules[name]
    _finder.enabled = True


class _View(ModuleType):
    """A module as Treex remembers it."""

    def __getattr__(self, name: str) -> Any:
        own = _REPLACED.get(self.__name__) or _EXTENDED[self.__name__]
        if name in own:
            module, _, attribute = own[name].partition(":")
            return getattr(importlib.import_module(module), attribute)
        if self.__name__ in _REPLACED:
            raise AttributeError(name)
        return _view(getattr(sys.modules[self.__name__], name))


def _view(value: Any) -> Any:
    extended = isinstance(value, ModuleType) and value.__name__ in _EXTENDED
    return _View(value.__name__) if extended else value


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if level == 0 and name in _REPLACED:
        return _View(name)
    return _view(builtins.__import__(name, globals, locals, fromlist, level))


def _unfreeze(variables: Any) -> Any:
    return variables.unfreeze() if hasattr(variables, "unfreeze") else variables


class _Unfreeze(ast.NodeTransformer):
    """Turns `x.unfreeze()` into `__unfreeze__(x)`: linen now returns plain dicts."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "unfreeze" and not node.args:
            return ast.Call(ast.Name("__unfreeze__", ast.Load()), [node.func.value], [])
        return node


class _PatchingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if not fullname.startswith("treex.nn.") or b".unfreeze()" not in source:
            return super().get_code(fullname)
        tree = ast.fix_missing_locations(_Unfreeze().visit(ast.parse(source)))
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        own = {"__import__": _import, "__unfreeze__": _unfreeze}
        vars(module)["__builtins__"] = vars(builtins) | own
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*invalid escape sequence")  # In its docstrings.
            super().exec_module(module)


class _AdvisingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except (ImportError, AttributeError) as error:
            raise ImportError(f"Treex does not import on its own ({error}). {_FIX}") from error


class _Finder:
    """Until it is enabled, this only adds the fix to the error that `import treex` raises."""

    enabled = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "treex" and not (self.enabled and name.partition(".")[0] in _PACKAGES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            loader = _PatchingLoader if self.enabled else _AdvisingLoader
            spec.loader = loader(name, spec.loader.path)
        return spec


_finder = _Finder()
sys.meta_path.insert(0, _finder)
