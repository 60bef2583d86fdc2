"""Which adapter serves which kind of module."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from adapters._core.contract import Adapter, BoundModule, starting_from

Factory = TypeVar("Factory", bound=Callable[[Any], Adapter])

_registered: dict[type, Callable[[Any], Adapter]] = {
    BoundModule: lambda bound: starting_from(bound.adapter, bound.params, bound.states)
}
_deferred: dict[str, str] = {}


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


def register_deferred(module_type: str, factory: str) -> None:
    """Register by dotted names, so that neither side is imported before it is needed."""
    _deferred[module_type] = factory


def loaded_type(name: str) -> type | None:
    """The class with this dotted name, if its module is already imported."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), attribute, None)


def adapt(obj: Any) -> Adapter:
    """Return the adapter for a module of any supported kind.

    Args:
        obj: A module, a function, an `(init, apply)` pair, or an adapter, which is returned as is.
    """
    if isinstance(obj, Adapter):
        return obj
    if isinstance(obj, type):
        raise TypeError(
            f"Got the class {obj.__name__}, but a model needs an instance. "
            f"Write {obj.__name__}(...) instead."
        )
    return factory_for(obj)(obj)


def factory_for(obj: Any) -> Callable[[Any], Adapter]:
    """What is registered for the most specific type of `obj`."""
    deferred = {loaded_type(name): factory for name, factory in _deferred.items()}
    # An abstract base class may claim a type that does not inherit from it.
    virtual = [cls for cls in _registered if cls is not object and isinstance(obj, cls)]
    for cls in (*type(obj).__mro__[:-1], *virtual, object):
        if cls in _registered:
            return _registered[cls]
        if cls in deferred:
            module, _, attribute = deferred[cls].rpartition(".")
            return getattr(importlib.import_module(module), attribute)
    raise unknown_module(obj)


def unknown_module(obj: Any, detail: str = "") -> TypeError:
    kind = type(obj)
    return TypeError(
        f"No adapter knows objects of type {kind.__module__}.{kind.__qualname__}{detail}. "
        "Pass a Flax, Haiku, Equinox, Treex or Keras model, an adapters.Module, a function or an "
        f"(init, apply) pair, or write an adapter with @adapters.register_adapter({kind.__name__})."
    )
