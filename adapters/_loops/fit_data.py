"""What `fit` trains and validates on."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from adapters._core.batch import count_rows
from adapters._core.errors import NonFiniteValueError, listing, quoted
from adapters._data import inputs
from adapters._data.cell_errors import RowOrigin
from adapters._data.source import (
    DEFAULT_BATCH_SIZE,
    NOT_INPUTS,
    Columns,
    DataSpec,
    Position,
    Shuffle,
    Source,
)
from adapters._data.streams import Stream
from adapters._data.weights import Balanced, is_balanced
from adapters._loops.collectors import Totals
from adapters._loops.data_pass import Pass
from adapters._loops.schedule import Schedule
from adapters._loops.watching import Watch
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TestProgram, TrainProgram
from adapters._saving import best_files
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


class FitArguments(NamedTuple):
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


class FitData:
    """The opened data of a `fit`. `columns` are those that a saved run read data frames by."""

    def __init__(
        self, engine: Engine, given: FitArguments, schedule: Schedule, columns: Columns
    ) -> None:
        self._engine, self._given, self.schedule = engine, given, schedule
        self._spec = engine.data_spec(given.batch_size)
        self._spec.columns |= columns
        # A run that may be resumed must not depend on what this model did before it.
        earlier = engine.passes if schedule.checkpoint_dir is None else 0
        self._first_pass = schedule.initial_epoch or earlier
        self.train, held_out = self._open_training(self._first_pass)
        sets = held_out or self._open_sets()
        self.validation = Validation(engine, sets, schedule.validation_steps) if sets else None
        self._watches: dict[type, Watch] = {}
        schedule.check(self.train, sets.values())

    def prepare(self, callbacks: CallbackList) -> None:
        """Build the model, check all data and monitors, and keep what fits on the device."""
        engine, schedule, validation = self._engine, self.schedule, self.validation
        keys, sets = self.prepare_training().accumulator.keys, validation.sets if validation else {}
        if validation is not None:
            validation.prepare(self._spec, keys)
            if schedule.validate_every or schedule.steps_per_epoch:
                self.train.require_own_workers(sets.values())
        schedule.check_monitors(callbacks, bool(validation), keys)
        if any(engine.processes.gather(callbacks.may_change_data())):
            rows, own = self._given[:3], self._given.validation_data
            self._watches[TrainProgram] = Watch(rows, {"": self.train})
            self._watches[TestProgram] = Watch(rows if own is None else (own,), sets)
        engine.keep_on_device(*self.sources)

    @property
    def sources(self) -> list[Source]:
        return [self.train, *(self.validation.sets.values() if self.validation else ())]

    def prepare_training(self) -> TrainProgram:
        return self._engine.prepare(TrainProgram, self.train, self._spec)

    def follow_changes(self) -> None:
        """Before an epoch, take up what callbacks have done to the training arrays."""
        if watch := self._watches.get(TrainProgram):
            how = self._engine, TrainProgram, self._spec
            own = watch.current({"": self.train}, lambda: {"": self._open_training()[0]}, *how)
            self.train = own[""]

    def validate(self, callbacks: CallbackList, bar: Progress, poll: Callable[[], object]) -> Logs:
        """The logs of all validation sets. `poll` is called between batches, and may raise."""
        engine, limit = self._engine, self.schedule.validation_steps
        found: Logs = {}
        assert self.validation is not None
        for name in list(self.validation.sets):
            self.validation.sets[name].rewind()
            callbacks.begin("test")
            source, totals = self._current_set(name), Totals(engine, "test")
            bar.start(None, min(filter(None, (source.steps, limit)), default=None))
            data_pass = Pass(
                engine, source, totals, callbacks, bar, limit=limit, resident=self.sources
            )
            data_pass.run_through(poll)
            self.validation.require_finite(name, logs := totals.last_logs())
            if engine.link:
                engine.link.keep(engine, engine, totals.changed)
            with bar.finish(totals.done, logs):
                callbacks.call("on_test_end", logs)
            found |= {_prefix(name) + key: value for key, value in logs.items()}
            if name:
                engine.directions |= {
                    _prefix(name) + key: engine.higher_is_better(key) for key in logs
                }
        return found

    def note_passes(self) -> None:
        """Let the next fit go on counting a stream's passes from here."""
        if "passes" in (position := self.train.position()):
            self._engine.passes = self._first_pass + position["passes"] + bool(position["offset"])

    def reading(self) -> dict[str, object]:
        """The arguments that say how the training data is read."""
        given, by_class = self._given, self._given.class_weight
        if isinstance(by_class, Mapping):
            by_class = dict(sorted((int(k), float(v)) for k, v in by_class.items()))
        return {
            "batch_size": DEFAULT_BATCH_SIZE if given.batch_size is None else given.batch_size,
            "shuffle": bool(given.shuffle),
            "drop_remainder": bool(given.drop_remainder),
            "class_weight": by_class or None,
            "steps_per_epoch": self.schedule.steps_per_epoch,
        }

    def ran_dry(self) -> ValueError:
        return ValueError(
            f"The iterator ran out after {self.train.position()['offset']} batches, at step "
            f"{self._engine.state.number('step')} of max_steps={self.schedule.max_steps}. The "
            "model and model.history keep what was learned. Lower max_steps, or pass a function "
            "that returns a new iterator, so that the data can repeat."
        )

    def _open_training(self, first_pass: int = 0) -> tuple[Source, dict[str, Source]]:
        """The source for training, and any that `validation_split` holds out."""
        engine, given = self._engine, self._given
        spec = dataclasses.replace(self._spec, training=True)
        data, held_out = inputs.read(given.x, given.y, given.sample_weight, spec), None
        if given.validation_data is None and given.validation_split:
            data, held_out = inputs.split(data, given.validation_split)
        # A stream's classes cannot be counted, which `ClassWeights` explains.
        by_class: Any = given.class_weight
        if is_balanced(by_class) and not isinstance(data, Stream):
            by_class = Balanced(inputs.with_padded_labels(data), engine.processes)
        train = engine.open(
            data,
            spec,
            batch_size=given.batch_size,
            drop_remainder=given.drop_remainder,
            class_weight=by_class,
            # The seed as the state holds it, so that a loaded model shuffles like the saved one.
            shuffle=(lambda: [Shuffle(engine.state.number("rng"))]) if given.shuffle else None,
            repeats=self.schedule.steps_per_epoch is not None or given.x is None,
            tracks_state=self.schedule.checkpoint_dir is not None,
            first_epoch=first_pass,
        )
        if held_out is None:
            return train, {}
        assert not isinstance(data, Stream)
        kept = inputs.with_labels(data)
        spec = self._validation_spec(self._spec.origin.part(slice(count_rows(kept), None)))
        return train, {"": engine.open(held_out, spec, batch_size=spec.batch_size, kept=kept)}

    def _open_sets(self) -> dict[str, Source]:
        given, train = self._given.validation_data, self.train
        keys = inputs.keys_in(self._given.y, self._given.sample_weight)

        def opened(given: Any, title: str) -> Source:
            spec = self._validation_spec(RowOrigin({}, title=title))
            if spec.built_on is None and not train.one_shot:  # The model will be built on this.
                spec.built_on = train.sample.x
            data = inputs.read_validation(given, spec, keys)
            # An iterator cannot start again, so with `repeats` it is an error for it to run out.
            repeats = isinstance(data, Stream) and isinstance(data.data, Iterator)
            return self._engine.open(data, spec, batch_size=spec.batch_size, repeats=repeats)

        if given is None:
            return {}
        if not _names_sets(given, train, self._spec):
            return {"": opened(given, "validation_data")}
        if len(set(map(str, given))) < len(given):
            raise ValueError(
                f"Two of the validation sets {listing(given)} have one name in the logs."
            )
        sets = {}
        for name, data in given.items():
            try:
                sets[str(name)] = opened(data, f"validation_data[{quoted(name)}]")
            except (TypeError, ValueError) as error:
                error.add_note(f"In the validation set {name!r}.")
                raise
        return sets

    def _validation_spec(self, origin: RowOrigin) -> DataSpec:
        own = self._given.validation_batch_size
        size = self._given.batch_size if own is None else own
        return dataclasses.replace(self._spec, batch_size=size, origin=origin)

    def _current_set(self, name: str) -> Source:
        """A validation set, after what callbacks have done to its arrays."""
        assert self.validation is not None

        def reopen() -> dict[str, Source]:
            return self._open_sets() or self._open_training()[1]

        if watch := self._watches.get(TestProgram):
            how = self._engine, TestProgram, self._spec
            self.validation.sets = watch.current(self.validation.sets, reopen, *how)
        return self.validation.sets[name]


def _names_sets(data: Any, train: Source, spec: DataSpec) -> bool:
    """Whether a dict holds validation sets by name, and is not itself data like `x`."""
    if not isinstance(data, Mapping) or not data:
        return False
    x = train.sample.x
    of_batch = {*spec.columns.get(NOT_INPUTS, ()), *(x if isinstance(x, Mapping) else ())}
    # A set may happen to be called like an input of the module, but an input is seldom a pair.
    fills_input = any(name in data and type(data[name]) is not tuple for name in spec.inputs)
    return of_batch.isdisjoint(data) and not fills_input


class Validation:
    """The `sets` by name, of which at most `limit` batches are read. A lone one is called ""."""

    def __init__(self, engine: Engine, sets: Mapping[str, Source], limit: int | None) -> None:
        self._engine, self.sets, self._limit = engine, dict(sets), limit
        self._judged: set[str] = set()

    def prepare(self, spec: DataSpec, taken: Iterable[str]) -> None:
        """Check each set, and that its logs overwrite neither another's nor those `taken`."""
        owners = dict.fromkeys(taken, "a loss term or metric in training")
        for name, source in self.sets.items():
            for key in self._engine.prepare(TestProgram, source, spec).accumulator.keys:
                owner = (
                    f"{key!r} of the validation set {name!r}" if name else f"validation's {key!r}"
                )
                if (logged := _prefix(name) + key) in owners:
                    raise ValueError(
                        f"The logs would have {logged!r} twice: for {owners[logged]}, and for "
                        f"{owner}. Give one of them another name."
                    )
                owners[logged] = owner
            if source.padder and self._limit is None:
                source.padder.sort()
            if self._nonfinite_cells(source):  # Only a pass shows whether they do any harm.
                totals = Totals(self._engine, "test")
                Pass(self._engine, source, totals, limit=self._limit).run_through()
                source.rewind()
                self.require_finite(name, totals.logs())
        for member in self._engine.members:
            best_files.of(member).validation = [s.fingerprint for s in self.sets.values()]

    def _nonfinite_cells(self, source: Source) -> dict[str, str]:
        return dict(collections.ChainMap(*self._engine.processes.gather(source.nonfinite_cells())))

    def require_finite(self, name: str, logs: Logs) -> None:
        """Raise if a NaN or an infinity in a set has reached its logs, for every member.

        After a sound pass over the same batches, the fault would be the model's.
        """
        source, rank = self.sets[name], int(bool(self._engine.member_labels))
        lost = [k for k, v in logs.items() if np.ndim(v) == rank and not np.isfinite(v).any()]
        if lost and (name not in self._judged or source.one_shot):
            cells = self._nonfinite_cells(source)
            # An input that reached the predictions would have reached the loss too.
            if found := [cell for path, cell in cells.items() if "loss" in lost or path[0] == "y"]:
                raise NonFiniteValueError(
                    f"The validation {lost[0]} is {logs[lost[0]]}: {'; '.join(found)}. Fill such "
                    "cells, or leave their rows out."
                )
        self._judged.add(name)

    def position(self) -> Position | None:
        """Where the sets stand that can be read only once. The keys are the saved format."""
        each = {name: source.position() for name, source in self.sets.items() if source.one_shot}
        return each.get("") or ({"offset": 0, "sets": each} if each else None)

    def discard(self, until: Position | None) -> Iterator[None]:
        """Read and drop the batches of one validation, as a resumed run must."""
        for name, source in self.sets.items():
            source.rewind()
            yield from source.discard(self._limit, _position_of(name, until))

    def seek(self, position: Position | None) -> Iterator[None]:
        for name, source in self.sets.items():
            if own := _position_of(name, position):
                yield from source.seek(own)

    def identity(self) -> dict[str, int]:
        return {
            f"{part} of {name!r}" if name else part: number
            for name, source in self.sets.items()
            for part, number in source.identity().items()
        }


def _prefix(name: str) -> str:
    return f"val_{name}_" if name else "val_"


def _position_of(name: str, position: Position | None) -> Position | None:
    return position if position is None or not name else position.get("sets", {}).get(name)
