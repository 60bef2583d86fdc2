"""What a module says of itself: a Keras one of its training, and a Flax one of its sharding."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from adapters._core.trees import PyTree, Shapes

Options: TypeAlias = dict[str, Any]
"""The arguments of `Model` that its steps are made from, by name."""
Annotations: TypeAlias = Callable[[PyTree], dict[str, PartitionSpec]]
"""From the params or the states, how they are to be split, by path."""


def _as_given(options: Options, inherited: Collection[str]) -> Options:
    return options


def _none(weights: PyTree) -> dict[str, PartitionSpec]:
    return {}


@dataclasses.dataclass(frozen=True)
class Declared:
    """Paths are those of the params, or of the outputs.

    Attributes:
        compiled: The "loss", "loss_weights", "metrics" and "optimizer" that it brings along.
        read: Turns options into ours. Those that are `inherited` mean what its framework says.
        inputs: The shapes of one row of its inputs, if it knows them without data.
        constraints: For some paths, a function that the weight goes through after each update.
        output_names: For outputs that have only a position, the name of the layer behind each.
        describes_outputs: Whether its outputs come with masks, and may be probabilities.
        is_outdated: Whether the user has compiled their own object again since.
        annotations: Tells over which axes of a mesh it wants its weights split.
        batch_axes: Tells over which it wants the rows split, if it knows.
    """

    compiled: Options = dataclasses.field(default_factory=dict)
    read: Callable[[Options, Collection[str]], Options] = _as_given
    inputs: Shapes = None
    constraints: Mapping[str, Callable[[jax.Array], jax.Array]] = dataclasses.field(
        default_factory=dict
    )
    output_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    describes_outputs: bool = False
    is_outdated: bool = False
    annotations: Annotations = _none
    batch_axes: Callable[[], tuple[str, ...]] = tuple

    def filled(self, given: Options) -> Options:
        """The options with its own in place of None, and the names of those as "inherited"."""
        inherited = {name for name in self.compiled if given[name] is None}
        if "loss" not in inherited:
            inherited.discard("loss_weights")
        own = {name: self.compiled[name] for name in inherited}
        return given | own | {"inherited": frozenset(inherited)}
