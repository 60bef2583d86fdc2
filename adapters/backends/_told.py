"""The training mode as an argument of inner layers, whose callers do not pass it on."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from adapters._core.calling import Modes
from adapters._core.injection import Args, Kwargs
from adapters._core.trees import PyTree
from adapters.backends._layers import intercept


@dataclasses.dataclass(frozen=True)
class Told:
    """Mode arguments for one method: those `forced` on any call, or else given where left out."""

    values: tuple[tuple[str, bool], ...]
    forced: bool

    def arguments(
        self, method: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> tuple[Args, Kwargs]:
        bound = inspect.signature(method).bind_partial(*args, **kwargs)
        for name, value in self.values:
            given = bound.arguments.get(name)
            is_left_out = given is None and bound.signature.parameters[name].default is not None
            if is_left_out or (self.forced and isinstance(given, bool)):
                bound.arguments[name] = value
        return bound.args, bound.kwargs

    def __call__(
        self, layer: Any, call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree
    ) -> Any:
        """What `intercept` takes."""
        args, kwargs = self.arguments(layer.__call__, args, kwargs)
        return call(layer, *args, **kwargs)


def told(modes: Modes, path: str, function: Any) -> Told | None:
    """What a method of a layer must be told, if anything.

    An argument whose default is None leaves the mode to the layer's own flags, and is not filled.
    """
    forced, mode, values = modes.forced(path), modes.of(path), []
    for name, default in arguments_of(function).items():
        if (value := modes.calling.flag(name, mode is not False)) is None:
            continue
        modes.trusted.add(path)
        # A frozen layer keeps its default, but a flag that has none must get something.
        is_open = default is inspect.Parameter.empty or None not in (default, mode)
        if forced or (is_open and modes.guides(path, name)):
            values.append((name, value))
    return Told(tuple(values), forced) if values else None


@functools.lru_cache(maxsize=1024)
def arguments_of(function: Any) -> Mapping[str, Any]:
    """The default of each argument of a class's method that could be a flag."""
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    could_be = bool | None | type
    return {p.name: p.default for p in parameters if isinstance(p.default, could_be)}


def tell_layers(layers: list[tuple[str, Any]], modes: Modes) -> None:
    """Give the mode to the calls of inner layers, which nobody else holds, as an argument."""
    for path, layer in layers:
        is_inner = path or modes.calling.borrower  # A loss is a caller like any other.
        if is_inner and callable(layer) and (around := told(modes, path, type(layer).__call__)):
            intercept(layer, around)
