"""How Flax's modules say that their weights are split: linen's boxes, and NNX's metadata."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn
from jax.sharding import PartitionSpec

from adapters._core.contract import ModuleInfo
from adapters._core.devices import names_in
from adapters._core.paths import by_path, join, names_of
from adapters._core.trees import PyTree

Rules = tuple[tuple[str, Any], ...]


class AxisRules:
    """Flax's logical axis rules. The first that are seen in force are kept for all later calls."""

    def __init__(self) -> None:
        self._rules: Rules = tuple(nn.get_logical_axis_rules())

    def get(self) -> Rules:
        self._rules = self._rules or tuple(nn.get_logical_axis_rules())
        return self._rules

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return nn.logical_axis_rules(self.get())

    def batch_axes(self) -> tuple[str, ...]:
        return next((names_in(axes) for name, axes in self.get() if name == "batch"), ())

    def resolved(self, names: Any, own: Rules | None, is_logical: bool) -> PartitionSpec:
        """The mesh axes for a weight's axis names, under its `own` rules or else the kept ones.

        A logical name without a rule is not split, unless there are no rules at all.
        """
        rules = tuple(own or self.get())
        known = {name for name, _ in rules}
        if rules and (is_logical or known.issuperset(filter(None, names))):
            return nn.logical_to_mesh_axes(tuple(names), rules)
        return PartitionSpec(*(dict(rules[::-1]).get(name, name) for name in names))


def of_linen(info: ModuleInfo, rules: AxisRules) -> ModuleInfo:
    """The sharding that a linen module declares, in the boxes of `nn.with_partitioning`."""

    def is_box(node: PyTree) -> bool:
        return isinstance(node, nn.meta.AxisMetadata)

    def annotations(weights: PyTree) -> dict[str, PartitionSpec]:
        specs: dict[str, PartitionSpec] = {}
        for keys, box in jax.tree.leaves_with_path(weights, is_box):
            if is_box(box) and hasattr(box, "get_partition_spec"):
                is_logical = isinstance(box, nn.LogicallyPartitioned)
                own = box.rules if is_logical else None
                spec = rules.resolved(box.get_partition_spec(), own, is_logical)
                specs |= dict.fromkeys(by_path(box, join(*names_of(keys))), spec)
        return specs

    return info.replace(annotations=annotations, batch_axes=rules.batch_axes)


def of_nnx(
    info: ModuleInfo, metadata: Mapping[str, Mapping[str, Any]], rules: AxisRules
) -> ModuleInfo:
    """The sharding that an NNX module declares, from what `nnx_metadata` found on it."""

    def annotations(weights: PyTree) -> dict[str, PartitionSpec]:
        def one(names: Any, own: Rules) -> PartitionSpec:
            return rules.resolved(getattr(names, "spec", names), (*own, *rules.get()), False)

        return {path: one(**annotation) for path, annotation in metadata.items()}

    return info.replace(annotations=annotations, batch_axes=rules.batch_axes)


def nnx_metadata(variables: Mapping[tuple[Any, ...], Any]) -> dict[str, dict[str, Any]]:
    """The `names` of each annotated variable's axes, and its `own` rules for them."""
    found = {}
    for path, variable in variables.items():
        data = variable.get_metadata() if hasattr(variable, "get_metadata") else {}
        # Flax has given the annotation each of these names.
        if names := data.get("out_sharding") or data.get("sharding_names") or data.get("sharding"):
            found[join(*path)] = {"names": names, "own": tuple(data.get("sharding_rules") or ())}
    return found
