"""A run's frozen arrays, written once for all its checkpoints."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from adapters._core.devices import all_processes
from adapters._core.errors import warn
from adapters._saving import archive, atomic, schema
from adapters._saving.archive import Saved, Snapshot
from adapters._saving.manifest import Entry, pack, unpack


class FrozenFile:
    """The save of some arrays in a checkpoint folder, under a `name` that their values decide.

    Make it on the thread that may compute on the devices. With several processes, all must.
    """

    def __init__(self, directory: Path, arrays: Mapping[str, jax.Array]) -> None:
        self._arrays, self._snapshot = dict(arrays), Snapshot(arrays, {})
        self.entries: dict[str, Entry] = {n: archive.describe(n, a) for n, a in arrays.items()}
        self.name = archive.digest(self.entries) + ".safetensors" * (not self._snapshot.is_folder)
        self._path = directory / archive.FOLDER / self.name
        self._is_sound = False
        with contextlib.suppress(ValueError, OSError):  # One that is damaged is written again.
            all_processes().on_all(lambda: Saved(self._path)).verify()
            self._is_sound = True

    def holds(self, arrays: Mapping[str, jax.Array]) -> bool:
        """Whether these are the very same arrays."""
        own = self._arrays
        return arrays.keys() == own.keys() and all(a is own[name] for name, a in arrays.items())

    def write(self) -> None:
        """Write the file, unless a sound one is there."""
        if not (self._is_sound and all_processes().on_first(self._path.exists)):
            with atomic.explained(self._path):
                self._snapshot.write(self._path)
            self._is_sound = True


def remove_others(directory: Path, needed: Collection[str | None]) -> None:
    """Delete the frozen files that are not needed, and nothing that someone else put there."""
    for path in (directory / archive.FOLDER).glob("*"):
        if archive.NAME.fullmatch(path.name) and path.name not in needed and not path.is_symlink():
            atomic.remove(path)


Part = dict[str, Any]
"""Consecutive epochs, in the form of `History.get_state`."""

_PART: schema.Schema = {"epoch": list, "series": [{"epochs": list, "values": list}]}
_LISTS = ("epochs", "values")
_PAGE_EPOCHS = 32
_PAGE_BYTES = 2**18


class Pages:
    """The pages of the run's history number `which`. Those from `first` up to `stop` are in use.

    The `kind` "history" holds its epochs, and "step" its logs, with steps in the place of epochs.
    """

    def __init__(
        self, directory: Path, kind: str, which: int, first: int = 0, stop: int = 0
    ) -> None:
        self._folder = directory / "adapters.history"
        self._name = f"{which}-steps" if kind == "step" else str(which)
        self.first, self.stop = first, stop
        self._epochs = 0  # How many the pages hold, and how many values of each key.
        self._values: dict[str, int] = {}

    def rest_of(self, history: Part) -> Part:
        """The part of the history that no page holds. If that is large, write it as a new page."""
        if self.first < self.stop and not all_processes().on_first(
            self._path(self.stop - 1).exists
        ):
            self._start_again()
        rest = self._unwritten(history)
        arrays = jax.tree.leaves([one["values"] for one in rest["series"]])
        size = sum(getattr(value, "nbytes", 0) for value in arrays)
        if len(rest["epoch"]) < _PAGE_EPOCHS and size < _PAGE_BYTES:
            return rest
        packed, named = pack(rest, "history")
        try:
            archive.save(self._path(self.stop), named, {"history": packed})
        except OSError:  # The checkpoint takes it all, and says if the folder is at fault.
            return rest
        self.stop += 1
        self._count(rest)
        return self._unwritten(history)

    def completed(self, rest: Part) -> Part:
        """The whole history: the pages, then a checkpoint's `rest`. A lost page only warns."""
        parts: list[Part] = []
        for number in reversed(range(self.first, self.stop)):
            try:
                saved = Saved(self._path(number))
                page = unpack(saved.meta["history"], saved.read(saved.shapes))
                schema.check_schema(page, _PART, "its history")
            except (OSError, ValueError) as error:
                warn(
                    f"The history lacks some earlier epochs, but training is not affected. {error}"
                )
                self._start_again()
                break
            self._count(page)
            parts.insert(0, page)
        return _joined([*parts, rest])

    def _start_again(self) -> None:
        """Forget the pages. New ones get new numbers, as an older checkpoint may name these."""
        self.first, self._epochs, self._values = self.stop, 0, {}

    def _count(self, page: Part) -> None:
        self._epochs += len(page["epoch"])
        for one in page["series"]:
            self._values[one["key"]] = self._values.get(one["key"], 0) + len(one["values"])

    def _unwritten(self, history: Part) -> Part:
        series = [
            one | {name: one[name][self._values.get(one["key"], 0) :] for name in _LISTS}
            for one in history["series"]
        ]
        return history | {"epoch": history["epoch"][self._epochs :], "series": series}

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}-{number:06d}.safetensors"


def is_history(state: dict[str, Any]) -> bool:
    """Whether this is the state of our `History`, and not of another class of that name."""
    return state.keys() - {"steps"} == {"epoch", "series"}


def _joined(parts: list[Part]) -> Part:
    series: dict[str, dict[str, Any]] = {}
    for one in (one for part in parts for one in part["series"]):
        whole = series.setdefault(one["key"], {"key": one["key"], "epochs": [], "values": []})
        for name in _LISTS:
            whole[name] += one[name]
    epochs = [epoch for part in parts for epoch in part["epoch"]]
    return {"epoch": epochs, "series": list(series.values())}
