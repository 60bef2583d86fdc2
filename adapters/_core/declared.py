"""What a module says about its own training. Of the frameworks that we know, only Keras does."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax

from adapters._core.trees import Shapes

Options: TypeAlias = dict[str, Any]
"""The arguments of `Model` that its steps are made from, by name."""


def _as_given(options: Options, inherited: Collection[str]) -> Options:
    return options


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

    def filled(self, given: Options) -> Options:
        """The options with its own in place of None, and the names of those as "inherited"."""
        inherited = {name for name in self.compiled if given[name] is None}
        if "loss" not in inherited:
            inherited.discard("loss_weights")
        own = {name: self.compiled[name] for name in inherited}
        return given | own | {"inherited": frozenset(inherited)}
