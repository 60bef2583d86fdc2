"""What `fit` trains and validates on."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from adapters._core.batch import Batch
from adapters._data import opening
from adapters._data.layout import NOT_INPUTS, Layout
from adapters._data.source import DEFAULT_BATCH_SIZE, Source
from adapters._data.streams import Stream
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation
from adapters._runtime.engine import Engine


class FitData(NamedTuple):
    """The arguments of `fit` that say what to train and validate on."""

    x: Any
    y: Any
    sample_weight: Any
    class_weight: Mapping[int, float] | None
    batch_size: int | None
    shuffle: bool
    drop_remainder: bool
    validation_data: Any
    validation_split: float
    validation_batch_size: int | None

    def open(
        self, engine: Engine, layout: Layout, schedule: Schedule, first_epoch: int
    ) -> tuple[Source, Validation | None]:
        """The sources for training and for validation."""
        data = opening.read(self.x, self.y, self.sample_weight, layout)
        held_out = None
        if self.validation_data is None and self.validation_split:
            data, held_out = opening.split(data, self.validation_split)
        train = engine.open(
            data,
            layout,
            batch_size=self.batch_size,
            drop_remainder=self.drop_remainder,
            class_weight=self.class_weight,
            # The seed as the state holds it, so that a loaded model shuffles like the saved one.
            shuffle_seed=(lambda: engine.state.number("rng")) if self.shuffle else None,
            repeats=schedule.steps_per_epoch is not None or self.x is None,
            tracks_state=schedule.checkpoint_dir is not None,
            first_epoch=first_epoch,
        )
        size = self.batch_size if self.validation_batch_size is None else self.validation_batch_size
        layout = dataclasses.replace(layout, batch_size=size)

        def opened(data: Batch | Stream) -> Source:
            # An iterator cannot start again, so with `repeats` it is an error for it to run out.
            repeats = isinstance(data, Stream) and isinstance(data.data, Iterator)
            return engine.open(data, layout, batch_size=size, repeats=repeats)

        sets = {"": held_out} if held_out else self._read_sets(train, layout)
        sources = {name: opened(data) for name, data in sets.items()}
        return train, Validation(engine, sources, schedule.validation_steps) if sets else None

    def _read_sets(self, train: Source, layout: Layout) -> dict[str, Batch | Stream]:
        given, keys = self.validation_data, opening.keys_in(self.y, self.sample_weight)
        if given is None:
            return {}
        if not _names_sets(given, train, layout):
            return {"": opening.read_validation(given, layout, keys)}
        sets = {}
        for name, data in given.items():
            try:
                sets[str(name)] = opening.read_validation(data, layout, keys)
            except (TypeError, ValueError) as error:
                error.add_note(f"In the validation set {name!r}.")
                raise
        return sets

    def reading(self) -> dict[str, object]:
        """The arguments that say how the training data is read."""
        size = DEFAULT_BATCH_SIZE if self.batch_size is None else self.batch_size
        by_class = self.class_weight and {int(k): float(v) for k, v in self.class_weight.items()}
        return {
            "batch_size": size,
            "shuffle": bool(self.shuffle),
            "drop_remainder": bool(self.drop_remainder),
            "class_weight": dict(sorted(by_class.items())) if by_class else None,
        }


def _names_sets(data: Any, train: Source, layout: Layout) -> bool:
    """Whether a dict holds validation sets by name, and is not itself data like `x`."""
    if not isinstance(data, Mapping) or not data:
        return False
    x = train.sample.x
    of_batch = {*layout.columns.get(NOT_INPUTS, ()), *(x if isinstance(x, Mapping) else ())}
    # A set may happen to be called like an input of the module, but an input is seldom a pair.
    fills_input = any(name in data and type(data[name]) is not tuple for name in layout.inputs)
    return of_batch.isdisjoint(data) and not fills_input
