"""How each weight is split over a mesh: by the user's rules, or else as the module says."""

import math
from collections.abc import Mapping
from typing import Any

from jax.sharding import Mesh, PartitionSpec

from adapters._core.declared import Annotations
from adapters._core.errors import listing, warn
from adapters._core.meshes import Axes, names_in
from adapters._core.paths import by_path, first_matches, join, matches
from adapters._core.trees import Params, Shapes, States
from adapters._wrappers.lora.factors import is_factor

Specs = dict[str, PartitionSpec]
"""By the path in the whole state, which starts with "params" or "states"."""


class Partitions:
    """The user's `rules` by pattern, then the module's annotations, then how its arrays lie.

    Attributes:
        found: How the module's arrays were split when they were given or made.
    """

    def __init__(self, mesh: Mesh, rules: Mapping[str, Any], annotations: Annotations) -> None:
        self._sizes, self._annotations = dict(mesh.shape), annotations
        self.rules = {pattern: self._rule(pattern, spec) for pattern, spec in rules.items()}
        self.found: Specs = {}
        self._warned: set[str] = set()

    def of(self, params: Params, states: States) -> Specs:
        """The spec of each weight that a rule names, or that its module splits on this mesh."""
        shapes, ruled = by_path(params, "params") | by_path(states, "states"), self._ruled(params)
        own = {path: spec for path, spec in self.found.items() if self._lacks(spec) == []}
        for field, tree in (("params", params), ("states", states)):
            own |= {join(field, path): spec for path, spec in self._annotations(tree).items()}
        own = {path: spec for path, spec in own.items() if path in shapes and path not in ruled}
        if lacking := {path: names for path, spec in own.items() if (names := self._lacks(spec))}:
            paths = listing((path.partition("/")[2] for path in lacking), 3)
            self.warn_of_missing([name for names in lacking.values() for name in names], paths)
        fitted = {path: self._fitted(path, shapes[path].shape, spec) for path, spec in own.items()}
        return {path: spec for path, spec in fitted.items() if any(spec)} | ruled

    def missing(self, names: list[str], what: str) -> str:
        """Why something cannot be split over these axes, and what to type."""
        example = {"data": math.prod(self._sizes.values()), names[0]: 1}
        return (
            f"The module splits {what} over {listing(dict.fromkeys(names))}, but the mesh "
            f"{self._sizes} has no such axis. Give it one, even of size 1, as in "
            f"Model(..., sharding={example}). If that is a logical name, make the Model inside "
            f"`with flax.linen.logical_axis_rules([({names[0]!r}, mesh_axis), ...]):`."
        )

    def warn_of_missing(self, names: list[str], what: str) -> None:
        outcome = "Until then, nothing is split that way."
        self.warn_once("missing", f"{self.missing(names, what)} {outcome}")

    def warn_once(self, kind: str, message: str) -> None:
        """Warn, once for each kind of trouble."""
        if kind not in self._warned:
            self._warned.add(kind)
            warn(message)

    def _lacks(self, spec: PartitionSpec) -> list[str]:
        return [name for axes in spec for name in names_in(axes) if name not in self._sizes]

    def _parts(self, spec: PartitionSpec) -> tuple[int, ...]:
        return tuple(math.prod(self._sizes[name] for name in names_in(axes)) for axes in spec)

    def _fitted(self, path: str, shape: tuple[int, ...], spec: PartitionSpec) -> PartitionSpec:
        """As much of an annotation as this mesh and this shape allow."""
        spec = restricted(spec, tuple(self._sizes))
        parts = self._parts(spec)
        if _divides(parts, shape):
            return spec
        self.warn_once(
            "uneven",
            f"The module asks to split {path.partition('/')[2]!r} of shape {shape} into {parts} "
            f"parts, as {spec} does on the mesh {self._sizes}. What does not divide evenly stays "
            "whole on each device. Change the sizes, or give it a rule: sharding=(mesh, rules).",
        )
        each = zip(spec, parts, shape, strict=False)
        return PartitionSpec(*(None if size % count else axes for axes, count, size in each))

    def _rule(self, pattern: str, spec: Any) -> PartitionSpec:
        if not isinstance(spec, PartitionSpec | tuple | list):
            raise TypeError(
                f"The sharding rule {pattern!r} needs a PartitionSpec, such as "
                f"jax.P(None, 'model'), got {spec!r}."
            )
        if names := self._lacks(spec := PartitionSpec(*spec)):
            raise ValueError(
                f"The sharding rule {pattern!r} names the axis {names[0]!r}, but the mesh has "
                f"{self._sizes}. Use one of {listing(self._sizes)}."
            )
        return spec

    def _ruled(self, params: Params) -> Specs:
        weights = by_path(params)
        owners = first_matches("sharding", list(self.rules), list(weights))
        # A rule for a matrix is none for LoRA's factors, which are small and lie below its path.
        owners = {p: rule for p, rule in owners.items() if not _is_for_parent(rule, p, weights)}
        for path, pattern in owners.items():
            spec, shape = self.rules[pattern], weights[path].shape
            if not _divides(self._parts(spec), shape):
                raise ValueError(
                    f"The sharding rule {pattern!r} cannot split {path!r} of shape {shape} into "
                    f"{self._parts(spec)} parts, as {spec} asks on the mesh {self._sizes}. "
                    "Narrow the pattern, split another axis, or change the sizes."
                )
        return {join("params", path): self.rules[pattern] for path, pattern in owners.items()}


def restricted(spec: PartitionSpec, names: tuple[str, ...]) -> PartitionSpec:
    """The spec with only these axes of the mesh."""

    def kept(axes: Axes) -> Axes:
        own = tuple(name for name in names_in(axes) if name in names)
        return own[0] if len(own) == 1 else own or None

    return PartitionSpec(*map(kept, spec))


def _divides(parts: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(parts) <= len(shape) and not any(n % k for n, k in zip(shape, parts, strict=False))


def _is_for_parent(pattern: str, path: str, params: Mapping[str, Shapes]) -> bool:
    return is_factor(path, params) and matches(pattern, path.rpartition("/")[0])
