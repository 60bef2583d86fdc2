"""What `fit` trains and validates on."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from adapters._core.batch import count_rows
from adapters._core.errors import listing, quoted
from adapters._data import inputs
from adapters._data.cell_errors import RowOrigin
from adapters._data.source import DEFAULT_BATCH_SIZE, NOT_INPUTS, DataSpec, Shuffle, Source
from adapters._data.streams import Stream
from adapters._data.weights import Balanced, is_balanced
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation
from adapters._loops.watching import Watch
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TestProgram, TrainProgram


class FitData(NamedTuple):
    """The arguments of `fit` that say what to train and validate on."""

    x: Any
    y: Any
    sample_weight: Any
    class_weight: Mapping[int, float] | Literal["balanced"] | None
    batch_size: int | None
    shuffle: bool
    drop_remainder: bool
    validation_data: Any
    validation_split: float
    validation_batch_size: int | None

    def open(
        self, engine: Engine, layout: DataSpec, schedule: Schedule, first_epoch: int
    ) -> tuple[Source, Validation | None]:
        """The sources for training and for validation."""
        for_training = dataclasses.replace(layout, training=True)
        data = inputs.read(self.x, self.y, self.sample_weight, for_training)
        held_out = None
        if self.validation_data is None and self.validation_split:
            data, held_out = inputs.split(data, self.validation_split)
        # A stream's classes cannot be counted, which `ClassWeights` explains.
        by_class: Any = self.class_weight
        if is_balanced(by_class) and not isinstance(data, Stream):
            by_class = Balanced(inputs.with_labels(data), engine.peers)
        train = engine.open(
            data,
            for_training,
            batch_size=self.batch_size,
            drop_remainder=self.drop_remainder,
            class_weight=by_class,
            # The seed as the state holds it, so that a loaded model shuffles like the saved one.
            shuffle=(lambda: [Shuffle(engine.state.number("rng"))]) if self.shuffle else None,
            repeats=schedule.steps_per_epoch is not None or self.x is None,
            tracks_state=schedule.checkpoint_dir is not None,
            first_epoch=first_epoch,
        )
        layout = self._for_validation(layout)
        if held_out is None:
            sources = self._open_sets(engine, train, layout)
        else:
            assert not isinstance(data, Stream)
            kept = inputs.with_labels(data)
            origin = layout.origin.part(slice(count_rows(kept), None))
            layout = dataclasses.replace(layout, origin=origin)
            sources = {"": engine.open(held_out, layout, batch_size=layout.batch_size, kept=kept)}
        return train, Validation(engine, sources, schedule.validation_steps) if sources else None

    def watch(
        self,
        engine: Engine,
        layout: DataSpec,
        schedule: Schedule,
        train: Source,
        validation: Validation | None,
    ) -> Watch:
        """Make the validation follow what callbacks do to its arrays. Return training's watch."""
        rows, is_split = (self.x, self.y, self.sample_weight), self.validation_data is None
        alone = self if is_split else self._replace(validation_data=None, validation_split=0)

        def training() -> dict[str, Source]:
            return {"": alone.open(engine, layout, schedule, 0)[0]}

        def sets() -> dict[str, Source]:
            if is_split and (held_out := self.open(engine, layout, schedule, 0)[1]):
                return held_out.sets
            return self._open_sets(engine, train, self._for_validation(layout))

        if validation is not None:
            given = rows if is_split else (self.validation_data,)
            validation.watch = Watch(engine, TestProgram, layout, given, validation.sets, sets)
        return Watch(engine, TrainProgram, layout, rows, {"": train}, training)

    def _for_validation(self, layout: DataSpec) -> DataSpec:
        size = self.batch_size if self.validation_batch_size is None else self.validation_batch_size
        return dataclasses.replace(layout, batch_size=size)

    def _open_sets(self, engine: Engine, train: Source, layout: DataSpec) -> dict[str, Source]:
        given, keys = self.validation_data, inputs.keys_in(self.y, self.sample_weight)

        def opened(given: Any, title: str) -> Source:
            own = dataclasses.replace(layout, origin=RowOrigin({}, title=title))
            data = inputs.read_validation(given, own, keys)
            # An iterator cannot start again, so with `repeats` it is an error for it to run out.
            repeats = isinstance(data, Stream) and isinstance(data.data, Iterator)
            return engine.open(data, own, batch_size=own.batch_size, repeats=repeats)

        if given is None:
            return {}
        if layout.built_on is None and not train.one_shot:  # The model will be built on this.
            layout = dataclasses.replace(layout, built_on=train.sample.x)
        if not _names_sets(given, train, layout):
            return {"": opened(given, "validation_data")}
        sets = {}
        if len(set(map(str, given))) < len(given):
            raise ValueError(
                f"Two of the validation sets {listing(given)} have one name in the logs."
            )
        for name, data in given.items():
            try:
                sets[str(name)] = opened(data, f"validation_data[{quoted(name)}]")
            except (TypeError, ValueError) as error:
                error.add_note(f"In the validation set {name!r}.")
                raise
        return sets

    def reading(self) -> dict[str, object]:
        """The arguments that say how the training data is read."""
        size = DEFAULT_BATCH_SIZE if self.batch_size is None else self.batch_size
        by_class = self.class_weight
        if isinstance(by_class, Mapping):
            by_class = dict(sorted((int(k), float(v)) for k, v in by_class.items()))
        return {
            "batch_size": size,
            "shuffle": bool(self.shuffle),
            "drop_remainder": bool(self.drop_remainder),
            "class_weight": by_class or None,
        }


def _names_sets(data: Any, train: Source, layout: DataSpec) -> bool:
    """Whether a dict holds validation sets by name, and is not itself data like `x`."""
    if not isinstance(data, Mapping) or not data:
        return False
    x = train.sample.x
    of_batch = {*layout.columns.get(NOT_INPUTS, ()), *(x if isinstance(x, Mapping) else ())}
    # A set may happen to be called like an input of the module, but an input is seldom a pair.
    fills_input = any(name in data and type(data[name]) is not tuple for name in layout.inputs)
    return of_batch.isdisjoint(data) and not fills_input
