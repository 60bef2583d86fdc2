"""Bringing the training mode to inner layers: to their attributes, and to their arguments."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from adapters._core.call_config import Flags, Modes, from_framework
from adapters._core.injection import Args, Kwargs
from adapters._core.trees import PyTree
from adapters.backends._layers import Layers, in_float32, intercept


@dataclasses.dataclass(frozen=True)
class ModeArguments:
    """The mode flags among the arguments of one method, and the value that each is to have.

    They fill in what a caller leaves out. If `forced`, they also replace what a caller passes.
    """

    values: tuple[tuple[str, bool], ...]
    forced: bool

    def fill(self, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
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
        """Call a layer with these arguments, as the `around` of `intercept`."""
        args, kwargs = self.fill(layer.__call__, args, kwargs)
        return call(layer, *args, **kwargs)


def mode_arguments(modes: Modes, path: str, layer: Any, function: Any) -> ModeArguments | None:
    """The mode arguments that a method of the layer at `path` needs, or None.

    An argument whose default is None leaves the mode to the layer's own flags, and is not filled.
    """
    forced, mode, values = modes.forced(path), modes.of(path), []
    modes.calling.seen.note(layer, function)
    for name, default in flag_defaults(function).items():
        if (value := modes.calling.flag(name, mode is not False)) is None:
            if isinstance(default, bool) and not from_framework(type(layer)):
                modes.calling.seen.flags.setdefault(name, default)
            continue
        modes.trusted.add(path)
        # A frozen layer keeps its default, but a flag that has none must get something.
        is_open = default is inspect.Parameter.empty or None not in (default, mode)
        if modes.may_set(path, name, is_open):
            values.append((name, value))
    return ModeArguments(tuple(values), forced) if values else None


@functools.lru_cache(maxsize=1024)
def flag_defaults(function: Any) -> Mapping[str, Any]:
    """The default of each argument of a class's method that could be a flag."""
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    could_be = bool | None | type
    return {p.name: p.default for p in parameters if isinstance(p.default, could_be)}


def set_flags(layers: Layers, modes: Modes) -> None:
    """Give the mode to the attributes of layers that nobody else holds."""
    identities = {id(layer) for _, layer in layers}
    for path, layer in layers:
        if (mode := modes.of(path)) is not None:
            Flags(modes.calling, mode, identities).set(layer)


def pass_modes(layers: Layers, modes: Modes, keep_float32: type | tuple[()] = ()) -> None:
    """Give the mode to the calls of inner layers, which nobody else holds, as an argument.

    Layers of the class `keep_float32` are also routed through `in_float32`.
    """
    for path, layer in layers:
        is_inner = callable(layer) and (path or modes.calling.borrower)  # A loss is a caller too.
        if is_inner and (around := mode_arguments(modes, path, layer, type(layer).__call__)):
            intercept(layer, around)
        if isinstance(layer, keep_float32):
            intercept(layer, _in_float32)


def _in_float32(layer: Any, call: Callable[..., Any], *args: PyTree, **kwargs: PyTree) -> Any:
    return in_float32(functools.partial(call, layer), *args, **kwargs)
