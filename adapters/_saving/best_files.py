"""The files that a model goes on from, and the value that a best-only save must beat there."""

import contextlib
import dataclasses
import fnmatch
import os
import string
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapters._runtime.engine import Engine
from adapters._saving import atomic
from adapters._saving.archive import Saved


@dataclasses.dataclass
class BestFiles:
    """What one model knows of its files. The keys of a record are the saved format.

    Attributes:
        records: By path, the files that it loaded or was best in. Keras's hold no record, so
            what is known of those is kept here.
        validation: A checksum of each validation set of the latest fit, or None for a stream.
        meta: What to add to the save that is being written.
    """

    records: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    validation: list[int | None] = dataclasses.field(default_factory=list)
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)

    def loaded(self, source: Any, is_whole: bool) -> None:
        """Note a load. A whole one starts anew, as each fold of a cross-validation does."""
        kept = {} if is_whole else self.records
        if isinstance(source, str | os.PathLike):
            path = _real(source)
            # Of a folder, `load_weights` has already noted the file that it took.
            within = {
                p: record for p, record in self.records.items() if Path(p).is_relative_to(path)
            }
            kept |= within or {path: {}}
        self.records = kept

    @contextlib.contextmanager
    def saving(self, path: str, monitor: str, value: float) -> Iterator[None]:
        """In this block, `path` is written because `monitor` is at its best."""
        self.meta = {"best": self._measure(monitor) | {"value": value}}
        try:
            yield
        finally:
            self.meta = {}
        self.saved(path, monitor, value)

    def saved(self, path: str, monitor: str, value: float) -> None:
        self.records[_real(path)] = self._measure(monitor) | {"value": value}

    def to_beat(self, template: str, monitor: str, resumed: bool) -> float | None:
        """The value in the latest file that the model goes on from and the template may name."""
        parts = list(string.Formatter().parse(template))
        name = _real("".join(text + "*" * (field is not None) for text, field, _, _ in parts))
        found = fnmatch.filter(self.records, name.replace("[", "[[]"))
        if not (found := list(filter(os.path.exists, found))):
            return None
        record = self.records[path := found[-1]]
        with contextlib.suppress(ValueError):
            record = Saved(Path(path)).meta.get("best", {})
        if record.items() >= self._measure(monitor).items():
            return record["value"]
        if resumed or path != name:
            return None
        raise ValueError(
            f"This model goes on from '{path}', which does not record its {monitor!r} on this "
            "data, so ModelCheckpoint(save_best_only=True) could replace it with a worse model. "
            "Pass another filepath, or initial_value_threshold= with the value to beat, such as "
            "the one that model.evaluate gives."
        )

    def _measure(self, monitor: str) -> dict[str, Any]:
        return {"monitor": monitor, "validation": self.validation * monitor.startswith("val_")}


# Not on the engine, whose pickles would then hold the paths of this machine.
_known = weakref.WeakKeyDictionary[Engine, BestFiles]()


def of(engine: Engine) -> BestFiles:
    return _known.setdefault(engine, BestFiles())


def _real(path: atomic.PathLike) -> str:
    return os.path.realpath(os.path.expanduser(path))
