"""The files that a model goes on from, and the value that a best-only save must beat there."""

import contextlib
import dataclasses
import fnmatch
import os
import string
import weakref
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

from adapters._core.devices import all_processes
from adapters._runtime.engine import Engine
from adapters._saving import stores
from adapters._saving.archive import Saved

Best = tuple[str, float] | tuple[None, None]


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
            within = {p: one for p, one in self.records.items() if PurePath(p).is_relative_to(path)}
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
        self.records.pop(_real(path), None)
        self.records[_real(path)] = self._measure(monitor) | {"value": value}

    def to_beat(self, template: str, monitor: str, resumed: bool) -> Best:
        """The latest file that the model goes on from and the template may name, and its value."""
        if not (found := _named_by(template, self.records)):
            return None, None
        record = self.records[path := found[-1]]
        with contextlib.suppress(ValueError):
            record = Saved(stores.resolve(path)).meta.get("best", {})
        if record.items() >= self._measure(monitor).items():
            return path, record["value"]
        if resumed or path != _as_glob(template):
            return None, None
        raise ValueError(
            f"This model goes on from '{path}', which does not record its {monitor!r} on this "
            "data, so ModelCheckpoint(save_best_only=True) could replace it with a worse model. "
            "Pass another filepath, or initial_value_threshold= with the value to beat, such as "
            "the one that model.evaluate gives."
        )

    def existing(self, template: str, paths: list[str]) -> list[str]:
        """Those paths from a checkpoint that the template may name, and that are still there."""
        return all_processes().on_first(lambda: _named_by(template, paths))

    def remove(self, path: str) -> None:
        # Only its folder is resolved: of a link, the link goes, and not what it points to.
        file = stores.resolve(os.path.dirname(path) or ".") / os.path.basename(path)
        all_processes().on_first(lambda: stores.store_of(file).remove(file))

    def _measure(self, monitor: str) -> dict[str, Any]:
        return {"monitor": monitor, "validation": self.validation * monitor.startswith("val_")}


# Not on the engine, whose pickles would then hold the paths of this machine.
_known = weakref.WeakKeyDictionary[Engine, BestFiles]()


def of(engine: Engine) -> BestFiles:
    return _known.setdefault(engine, BestFiles())


def _named_by(template: str, paths: Iterable[str]) -> list[str]:
    pattern = _as_glob(template).replace("[", "[[]")
    return [p for p in paths if fnmatch.fnmatch(_real(p), pattern) and stores.resolve(p).exists()]


def _as_glob(template: str) -> str:
    parts = string.Formatter().parse(template)
    return _real("".join(text + "*" * (field is not None) for text, field, _, _ in parts))


def _real(path: stores.PathLike) -> str:
    return str(stores.resolve(path))
