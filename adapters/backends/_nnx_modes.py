"""The training mode inside a Flax NNX module, and across the bridges to and from linen."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from adapters._core.calling import Modes
from adapters._core.compat import bridge_attributes, bridge_streams
from adapters._core.flags import Flags, parts
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.trees import PyTree
from adapters.backends import _linen_modes
from adapters.backends._layers import intercept

Layers = list[tuple[str, nnx.Module]]

_VIEW_FLAGS = ("deterministic", "use_running_average")


def layers_of(module: nnx.Module, place: str = "") -> Layers:
    """A module and all within it by path, each before its own layers."""
    found = sorted(nnx.iter_graph(module), key=lambda item: len(item[0]))
    return [(join(place, *path), node) for path, node in found if isinstance(node, nnx.Module)]


def set_modes(layers: Layers, modes: Modes) -> None:
    """Put the layers of a module that nobody else holds in their modes, in each of NNX's ways."""
    wanted = [(layer, modes.of(path)) for path, layer in layers]
    # `train()` also reaches the frozen layers within, whose attributes are put back at the end.
    kept = [(layer, parts(layer)) for layer, mode in wanted if mode is None]
    identities = {id(layer) for _, layer in layers}
    for place, (layer, mode) in enumerate(wanted):
        training = mode is not False
        own = {n: v for n, v in parts(layer).items() if not str(n).startswith("_pytree__")}
        Flags(modes.calling, training, identities).set(layer, own)
        if hasattr(type(layer), "set_view"):
            _set_view(layer, modes, training)
        if own.get("decode", False) is None:  # Attention refuses to run until it is told.
            layer.decode = False
        if place == 0 or (modes.training and not training):
            # Through the class, in case a flag called `train` hides the method.
            (type(layer).train if training else type(layer).eval)(layer)
    for layer, before in kept:
        vars(layer).update({name: value for name, value in before.items() if value is not None})


def _set_view(layer: nnx.Module, modes: Modes, training: bool) -> None:
    parameters = inspect.signature(layer.set_view).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    flags = {n: modes.calling.flag(n, training) for n in (*parameters, *_VIEW_FLAGS * takes_any)}
    layer.set_view(**{name: value for name, value in flags.items() if value is not None})


def open_bridges(layers: Layers, modes: Modes, rng: jax.Array) -> None:
    """Give each linen module inside an NNX one the mode, a key and mutable collections."""
    for path, layer in layers:
        if isinstance(layer, nnx.bridge.ToNNX):
            inner, rngs = bridge_attributes(layer)
            setattr(layer, inner, _linen_modes.in_mode(getattr(layer, inner), modes, path))
            intercept(layer, functools.partial(_through_bridge, modes, path))
            if getattr(layer, rngs) is None:
                setattr(layer, rngs, nnx.data(nnx.Rngs(named_key(rng, path))))


def _through_bridge(
    modes: Modes,
    path: str,
    layer: Any,
    call: Callable[..., Any],
    /,
    *args: PyTree,
    **kwargs: PyTree,
) -> Any:
    if kwargs.get("mutable") is None:
        kwargs["mutable"] = _linen_modes.mutable(modes.of(path) is not False)
    kwargs["rngs"] = bridge_streams(layer, kwargs.get("rngs"))
    with _linen_modes.intercepted(modes, path):
        return call(layer, *args, **kwargs)


@contextlib.contextmanager
def made_in_mode(bridge: Any, modes: Modes, path: str) -> Iterator[None]:
    """Set the modes of the NNX module that a `ToLinen` makes anew in each call."""
    make = bridge.nnx_class

    def make_in_mode(*args: Any, **kwargs: Any) -> nnx.Module:
        module = make(*args, **kwargs)
        set_modes(layers_of(module, path), modes)
        return module

    object.__setattr__(bridge, "nnx_class", make_in_mode)
    try:
        yield
    finally:
        object.__setattr__(bridge, "nnx_class", make)
