"""The settings that a module brings along: Keras's for training, and Flax's for sharding."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import PartitionSpec

from adapters._core.foreign import ForeignFiles, LinkedModule
from adapters._core.trees import PyTree, Shapes

Options: TypeAlias = dict[str, Any]
"""The arguments of `Model` that its steps are made from, by name."""
Annotations: TypeAlias = Callable[[PyTree], dict[str, PartitionSpec]]
"""Takes the params or the states, and gives each annotated weight's partition spec by path."""


def _as_given(options: Options, inherited: Collection[str]) -> Options:
    return options


def _none(weights: PyTree) -> dict[str, PartitionSpec]:
    return {}


@dataclasses.dataclass(frozen=True)
class Declared:
    """What a module declares beyond its forward pass. Paths are those of its params or outputs.

    Attributes:
        compiled: The "loss", "loss_weights", "metrics" and "optimizer" that it brings along.
        read: Translates options into ours, reading the `inherited` ones as its framework would.
        inputs: The shapes of one row of its inputs, if it knows them without data.
        constraints: For some paths, a function that the weight goes through after each update.
        is_overwritten: Whether a param or a state, such as an fp8 scale, is replaced by its
            gradient.
        output_names: For outputs that have only a position, the name of the layer behind each.
        describes_outputs: Whether its outputs come with masks.
        skipped: For a step of "train", "test" or "predict", the module's own methods that its
            framework would call, and that we cannot.
        link: Takes what the user wrapped, and gives it as a `LinkedModule` if it is to train in
            place.
        build: Gives that module the weights that we have made for it.
        files: The framework's own files, if they can hold the module.
        annotations: Gives the axes of a mesh over which its weights are to be split.
        batch_axes: Gives the axes of a mesh over which a batch is to be split, if it knows.
    """

    compiled: Options = dataclasses.field(default_factory=dict)
    read: Callable[[Options, Collection[str]], Options] = _as_given
    inputs: Shapes = None
    constraints: Mapping[str, Callable[[jax.Array], jax.Array]] = dataclasses.field(
        default_factory=dict
    )
    is_overwritten: Callable[[str], bool] = frozenset[str]().__contains__
    output_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    describes_outputs: bool = False
    skipped: Callable[[str], list[str]] = lambda kind: []
    link: Callable[[Any], LinkedModule | None] = lambda module: None
    build: Callable[[Any], None] = lambda module: None
    files: ForeignFiles | None = None
    annotations: Annotations = _none
    batch_axes: Callable[[], tuple[str, ...]] = tuple

    def filled(self, given: Options) -> Options:
        """Replace each option that is None by the compiled one, and name those in "inherited"."""
        inherited = {name for name in self.compiled if given[name] is None}
        if "loss" not in inherited:
            inherited.discard("loss_weights")
        own = {name: self.compiled[name] for name in inherited}
        return given | own | {"inherited": frozenset(inherited)}
