"""The validation sets of a `fit`: one, or several by name."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from adapters._core.errors import NonFiniteValueError
from adapters._data.source import DataSpec, Position, Source
from adapters._loops.collectors import Totals
from adapters._loops.data_pass import Pass
from adapters._loops.watching import Watch
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TestProgram
from adapters._saving import best_files
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


class Validation:
    """The `sets` by name, of which at most `limit` batches are read. A lone one is called ""."""

    def __init__(self, engine: Engine, sets: Mapping[str, Source], limit: int | None) -> None:
        self._engine, self.sets, self._limit = engine, dict(sets), limit
        self.watch: Watch | None = None
        self.one_shot = any(source.one_shot for source in sets.values())
        self._pass: Pass | None = None
        self._judged: set[str] = set()

    @property
    def data_failed(self) -> bool:
        return self._pass is not None and self._pass.data_failed

    def prepare(self, layout: DataSpec, taken: Iterable[str]) -> None:
        """Check each set, and that its logs overwrite neither another's nor those `taken`."""
        owners = dict.fromkeys(taken, "a loss term or metric in training")
        for name, source in self.sets.items():
            for key in self._engine.prepare(TestProgram, source, layout).tally.keys:
                owner = (
                    f"{key!r} of the validation set {name!r}" if name else f"validation's {key!r}"
                )
                if (logged := _prefix(name) + key) in owners:
                    raise ValueError(
                        f"The logs would have {logged!r} twice: for {owners[logged]}, and for "
                        f"{owner}. Give one of them another name."
                    )
                owners[logged] = owner
            if self._nonfinite_cells(source):  # Only a pass shows whether they do any harm.
                totals, nobody = Totals(self._engine, "test"), CallbackList(None, None, {})
                quiet = Progress(0, "test")
                with Pass(
                    self._engine, source, totals, nobody, quiet, limit=self._limit
                ) as testing:
                    while testing.advance():
                        pass
                source.rewind()
                self._require_finite(name, totals.logs())
        for member in self._engine.members:
            best_files.of(member).validation = [s.fingerprint for s in self.sets.values()]

    def run(self, callbacks: CallbackList, bar: Progress, interrupted: Callable[[], bool]) -> Logs:
        """The figures of all sets, or none if it is interrupted."""
        engine = self._engine
        figures: Logs = {}
        for name, source in self.sets.items():
            source.rewind()
            callbacks.begin("test")
            if self.watch is not None:
                source = self.sets[name] = self.watch.current(name)
            bar.start(None, min(filter(None, (source.steps, self._limit)), default=None))
            totals = Totals(engine, "test")
            self._pass = Pass(engine, source, totals, callbacks, bar, limit=self._limit)
            with self._pass as testing:
                while testing.advance() and not testing.is_stopped():
                    if interrupted():
                        testing.close(hurry=True)
                        return {}
            self._require_finite(name, logs := totals.logs())
            if engine.link:
                engine.link.keep(engine, totals.changed)
            bar.finish(totals.done, logs)
            callbacks.call("on_test_end", logs)
            prefix = _prefix(name)
            figures |= {prefix + key: value for key, value in logs.items()}
            if name:
                engine.directions |= {prefix + key: engine.directions.get(key) for key in logs}
        return figures

    def _nonfinite_cells(self, source: Source) -> dict[str, str]:
        return dict(collections.ChainMap(*self._engine.peers.gather(source.nonfinite_cells())))

    def _require_finite(self, name: str, logs: Logs) -> None:
        """Raise if a NaN or an infinity in a set has reached its logs, for every member.

        After a sound pass over the same batches, the fault would be the model's.
        """
        source, rank = self.sets[name], int(bool(self._engine.roster))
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
