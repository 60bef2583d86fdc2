"""The states that may be a layer's running statistics, and the layers that hold them."""

import re
from collections.abc import Callable
from typing import Any

from adapters._core.paths import above, by_path
from adapters._core.trees import Params, States, is_float

_NAME = re.compile(r"(^|_)(mean|var|variance)(_ema)?$|^(ema|batch)_state_index$")
_OWN_PART = re.compile(r"(/~)?(^|/)(\w+_ema/(?=average|hidden|counter))?[^/]*[^/\d]\d*(/\d+)*$")


def layer_of(path: str) -> str:
    """The layer that holds a weight. Equinox's may be in a tuple, and Haiku's in an average."""
    return _OWN_PART.sub("", path)


def is_named_statistic(path: str) -> bool:
    return any(map(_NAME.search, path.removeprefix(layer_of(path)).split("/")))


def statistics_by_layer(
    states: States, layer_path: Callable[[str], str]
) -> dict[str, dict[str, Any]]:
    """Each layer's means and variances by path, or else all its states if they are vectors."""
    floats: dict[str, dict[str, Any]] = {}
    for path, leaf in by_path(states).items():
        if is_float(leaf):
            floats.setdefault(layer_of(layer_path(path)), {})[path] = leaf
    found = {}
    for layer, own in floats.items():
        if named := {p: leaf for p, leaf in own.items() if is_named_statistic(layer_path(p))}:
            found[layer] = named
        elif all(sum(size > 1 for size in leaf.shape) <= 1 for leaf in own.values()):
            found[layer] = own
    return found


def outer_layers(params: Params, states: States, layer_path: Callable[[str], str]) -> set[str]:
    """The layers that hold other layers with weights."""
    paths = [*by_path(params), *map(layer_path, by_path(states))]
    return {outer for path in paths for outer in above(layer_of(path))}
