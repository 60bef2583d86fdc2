"""What a model knows about its data."""

import dataclasses
from collections.abc import Collection

from adapters._data.cells import Origin

Columns = dict[str, list[str]]
"""The order in which each frame's columns were first seen, by the frame's path.

Under `NOT_INPUTS` stand the keys of dicts that have been labels or weights.
"""
NOT_INPUTS = "(not inputs)"


@dataclasses.dataclass
class Layout:
    """What is needed to read frames, dicts and lists, for one call of a model."""

    inputs: Collection[str] = ()  # The names of the module's inputs.
    required_inputs: Collection[str] = ()
    outputs: Collection[str] = ()  # The keys of the outputs that losses and metrics read.
    input_rank: int | None = None  # The axes of `x`, if the model was built on one array.
    columns: Columns = dataclasses.field(default_factory=dict)
    label_input: str | None = None  # An input that the labels fill, if `x` does not.
    wants_labels: bool = False  # Whether a loss, a metric or the module asks for them.
    preprocessed: bool = False  # Whether `preprocess=` reads the batch, and not the module.
    lent: bool = False  # Whether the losses read the batch, and call the module themselves.
    predicting: bool = False
    batch_size: int | None = None  # The one that the user gave, if any.
    origin: Origin = dataclasses.field(default_factory=lambda: Origin({}))  # Filled in by reading.
