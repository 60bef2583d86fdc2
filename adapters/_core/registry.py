"""Which adapter serves which kind of module."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from adapters._core.contract import Adapter, BoundModule
from adapters._core.injection import Injector
from adapters._core.trees import is_array
from adapters._core.wrapper import starting_from, with_calling

Factory = TypeVar("Factory", bound=Callable[[Any], Adapter])

_registered: dict[type, Callable[[Any], Adapter]] = {
    BoundModule: lambda bound: starting_from(bound.adapter, bound.params, bound.states)
}
DEFERRED: dict[str, str] = {}
"""The backends' factories by type, both as dotted names, so that nothing is imported early."""


def register_adapter(module_type: type) -> Callable[[Factory], Factory]:
    """Return a class decorator that makes an adapter serve `module_type` and its subclasses.

    The decorated class is called with the module. The most specific registered type wins.

    Args:
        module_type: The class of the modules.
    """
    if not isinstance(module_type, type):
        raise TypeError(
            f"register_adapter takes the class of the modules, got {module_type!r}. "
            "Write @adapters.register_adapter(MyModule) above your Adapter subclass."
        )

    def decorate(factory: Factory) -> Factory:
        _registered[module_type] = factory
        return factory

    return decorate


def loaded_type(name: str) -> type | None:
    """The class with this dotted name, if its module is already imported."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), attribute, None)


def adapt(obj: Any) -> Adapter:
    """Return the adapter for a module of any supported kind.

    Args:
        obj: A module, one of its bound methods, or a `functools.partial` of either; a function,
            an `(init, apply)` pair, or an adapter, which is returned as is.
    """
    return obj if isinstance(obj, Adapter) else adapt_with(obj)


def adapt_with(obj: Any, **changes: Any) -> Adapter:
    """Like `adapt`, with these fields of its `CallConfig`."""
    if isinstance(obj, type):
        raise TypeError(
            f"Got the class {obj.__name__}, but a model needs an instance. "
            f"Write {obj.__name__}(...) instead."
        )
    module, found = _taken_apart(obj)
    if found.keys() & changes.keys():
        raise TypeError(
            f"Got the bound method {found['method']!r} and also method={changes['method']!r}. "
            "Pass the module itself, or leave method out."
        )
    adapter = module if isinstance(module, Adapter) else factory_for(module)(module)
    return with_calling(adapter, **found, **changes)


def _taken_apart(obj: Any) -> tuple[Any, dict[str, Any]]:
    """The module in a partial or a bound method, with fields for its `CallConfig`."""
    module = obj
    found: dict[str, Any] = {}
    while type(module) is functools.partial:
        found["args"] = module.args + found.get("args", ())
        found["keywords"] = module.keywords | found.get("keywords", {})
        module = module.func
    # A method that is handed its weights is a plain function, whatever it is bound to.
    if inspect.ismethod(module) and not {"params", "variables"} & set(Injector(module, "").named):
        owner = module.__self__
        names = (n for n in dir(type(owner)) if getattr(type(owner), n, None) is module.__func__)
        if name := min(names, key=lambda name: name != module.__name__, default=None):
            module = owner
            found |= {} if name == "__call__" else {"method": name}
    return (module, found) if module is not obj and _is_module(module) else (obj, {})


def _is_module(obj: Any) -> bool:
    """Whether an object holds arrays or has its own adapter, unlike a plain function."""
    holds_arrays = not jax.tree_util.all_leaves([obj]) and any(map(is_array, jax.tree.leaves(obj)))
    return holds_arrays or isinstance(obj, Adapter) or factory_for(obj) is not factory_for(object())


def factory_for(obj: Any) -> Callable[[Any], Adapter]:
    """What is registered for the most specific type of `obj`."""
    deferred = {loaded_type(name): factory for name, factory in DEFERRED.items()}
    # An abstract base class may claim a type that does not inherit from it.
    virtual = [cls for cls in _registered if cls is not object and isinstance(obj, cls)]
    for cls in (*type(obj).__mro__[:-1], *virtual, object):
        if cls in _registered:
            return _registered[cls]
        if cls in deferred:
            return pkgutil.resolve_name(deferred[cls])
    raise unknown_module(obj)


def unknown_module(obj: Any, detail: str = "") -> TypeError:
    kind = type(obj)
    return TypeError(
        f"No adapter knows objects of type {kind.__module__}.{kind.__qualname__}{detail}. "
        "Pass a Flax, Haiku, Equinox, Treex, Keras or PyTorch model, an adapters.Module, a "
        "function or an (init, apply) pair, or write an adapter with "
        f"@adapters.register_adapter({kind.__name__})."
    )
