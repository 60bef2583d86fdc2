"""What a model knows about its data."""

import dataclasses
from collections.abc import Callable, Collection

import jax

from adapters._core.batch import Batch
from adapters._core.trees import PyTree
from adapters._data.cells import Origin

Columns = dict[str, list[str]]
"""The order in which each frame's columns were first seen, by the frame's path.

Under `NOT_INPUTS` stand the keys of dicts that have been labels or weights, and under
"(classes of <column>)" the names of a Hugging Face `ClassLabel`, in the order first trained on.
"""
NOT_INPUTS = "(not inputs)"


@dataclasses.dataclass
class Layout:
    """What is needed to read frames, dicts and lists, for one call of a model."""

    inputs: Collection[str] = ()  # The names of the module's inputs.
    required_inputs: Collection[str] = ()
    outputs: Collection[str] = ()  # The keys of the outputs that losses and metrics read.
    built_on: PyTree = None  # The shapes of the `x` that the model was built on, if any.
    # Whether the module's weights take the axis of a batch's 1-D inputs for features.
    reads_features: Callable[[Batch], bool] = lambda _: False
    columns: Columns = dataclasses.field(default_factory=dict)
    label_input: str | None = None  # An input that the labels fill, if `x` does not.
    wants_labels: bool = False  # Whether a loss, a metric or the module asks for them.
    preprocessed: bool = False  # Whether `preprocess=` reads the batch, and not the module.
    lent: bool = False  # Whether the losses read the batch, and call the module themselves.
    predicting: bool = False
    training: bool = False  # Whether this is the data that a `fit` trains on.
    batch_size: int | None = None  # The one that the user gave, if any.
    origin: Origin = dataclasses.field(default_factory=lambda: Origin({}))  # Filled in by reading.

    @property
    def input_rank(self) -> int | None:
        """The axes of `x`, if the model was built on one array."""
        return getattr(self.built_on, "ndim", None)

    @property
    def input_ranks(self) -> list[int]:
        return [leaf.ndim for leaf in jax.tree.leaves(self.built_on)]
