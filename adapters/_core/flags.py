"""Mode flags among a layer's attributes, and in the config objects that it holds."""

import copy
import enum
import functools
import numbers
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.calling import Calling
from adapters._core.paths import parts_of

_FRAMEWORKS = ("flax", "haiku", "equinox", "keras", "treex", "treeo", "adapters")
_DEPTH = 5  # Two config objects within each other, each of which may keep its settings in a dict.
_PLAIN = (type(None), str, numbers.Number, enum.Enum, jax.Array, np.ndarray, np.dtype, ModuleType)


class Flags(NamedTuple):
    """Sets the mode flags of a layer and its configs. `layers` holds the ids of objects to skip."""

    calling: Calling
    training: bool
    layers: Collection[int] = ()

    def changes(
        self, holder: Any, only: Mapping[Any, Any] | None = None, depth: int = _DEPTH
    ) -> dict[Any, Any]:
        """The new value of each part that is a flag or holds one, even if it is right already."""
        changed = {}
        for name, value in (parts(holder) if only is None else only).items():
            if isinstance(value, bool):
                if (flag := self.calling.flag(str(name), self.training)) is not None:
                    changed[name] = flag
                elif not from_framework(type(holder)) and str(name)[:1].isalpha():
                    self.calling.seen.flags.setdefault(str(name), value)
            elif depth and not (isinstance(value, _PLAIN) or callable(value)):
                inner = {} if id(value) in self.layers else self.changes(value, None, depth - 1)
                changed |= {name: _replaced(value, inner)} if inner else {}
        return changed

    def set(self, layer: Any, only: Mapping[str, Any] | None = None) -> None:
        """Change a layer that nobody else holds. Its config objects are shared, and are copied."""
        for name, value in self.changes(layer, only).items():
            object.__setattr__(layer, name, value)


def from_framework(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _FRAMEWORKS


def parts(value: Any) -> Mapping[Any, Any]:
    """The items of a container, or the attributes of another object and its class's flags."""
    if hasattr(type(value), "_fields") and isinstance(value, tuple):
        return dict(zip(type(value)._fields, value, strict=True))  # type: ignore[attr-defined]
    if isinstance(value, Mapping | list | tuple) or not hasattr(value, "__dict__"):
        return {} if isinstance(value, set) else dict(parts_of(value))
    return _class_flags(value.__class__) | vars(value)


@functools.lru_cache(maxsize=1024)
def _class_flags(cls: type) -> dict[str, bool]:
    inherited = {name: v for base in reversed(cls.__mro__) for name, v in vars(base).items()}
    return {name: value for name, value in inherited.items() if isinstance(value, bool)}


def _replaced(value: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_replace"):
        return value._replace(**changes)
    if isinstance(value, list | tuple):
        return type(value)(changes.get(place, item) for place, item in enumerate(value))
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return type(value)({**value, **changes})  # type: ignore[call-arg]
    new = copy.copy(value)
    for name, part in changes.items():
        if isinstance(new, dict):
            dict.__setitem__(new, name, part)
        # An EasyDict or the like keeps each item as an attribute too.
        if not isinstance(new, dict) or name in getattr(new, "__dict__", ()):
            object.__setattr__(new, name, part)
    return new
