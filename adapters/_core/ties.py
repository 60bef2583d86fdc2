"""Weights that stand in a model's params more than once."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.trees import is_array


class Origin(NamedTuple):
    """What the user's module holds for one weight, which is compared by identity.

    A variable identifies its weight. A bare array does not, since one array of zeros may start
    many weights. So it comes with its `layer`, its `name` there, and `all` of that layer's arrays.
    """

    weight: object
    layer: object = None
    name: str = ""
    all: tuple[Any, ...] = ()


def copies(origins: Mapping[str, Origin]) -> tuple[list[list[str]], list[list[str]]]:
    """The groups of paths that are one weight, and the groups that may be meant as one."""
    by_weight = collections.defaultdict(list)
    for path, origin in origins.items():
        by_weight[id(origin.weight)].append(path)
    tied, doubtful = [], []
    for paths in (paths for paths in by_weight.values() if len(paths) > 1):
        by_layer = collections.defaultdict(list)
        for path in paths:
            by_layer[_identity(origins[path])].append(path)
        tied += [group for group in by_layer.values() if len(group) > 1]
        if len(by_layer) > 1 and _varies(origins[paths[0]].weight):
            doubtful.append(paths)
    return tied, doubtful


def _identity(origin: Origin) -> Hashable:
    """A key for a weight's layer and name. A tree map rebuilds layers, but keeps their arrays."""
    makes_its_own = type(origin.layer).__module__.startswith(("equinox.", "treex."))
    if makes_its_own or any(map(_varies, origin.all)):
        return type(origin.layer), origin.name, *map(id, origin.all)
    return id(origin.layer), origin.name


def _varies(weight: Any) -> bool:
    """Whether an array holds more than one value, as a drawn or a trained one does."""
    if not is_array(weight) or isinstance(weight, jax.core.Tracer) or not weight.size:
        return False
    values = np.asarray(weight)
    return bool((values != values.flat[0]).any())
