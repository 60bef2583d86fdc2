"""The earlier epochs of a long history, written once so that checkpoints need not repeat them."""

from pathlib import Path
from typing import Any

import jax

from adapters._core.errors import warn
from adapters._core.peers import everyone
from adapters._storage import forms, writing
from adapters._storage.packing import pack, unpack
from adapters._storage.reading import Saved

Part = dict[str, Any]
"""Consecutive epochs, in the form of `History.get_state`."""

_PART: forms.Form = {"epoch": list, "series": [{"epochs": list, "values": list}]}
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
        if self.first < self.stop and not everyone().on_first(self._path(self.stop - 1).exists):
            self._start_again()
        rest = self._unwritten(history)
        arrays = jax.tree.leaves([one["values"] for one in rest["series"]])
        size = sum(getattr(value, "nbytes", 0) for value in arrays)
        if len(rest["epoch"]) < _PAGE_EPOCHS and size < _PAGE_BYTES:
            return rest
        packed, named = pack(rest, "history")
        try:
            writing.save(self._path(self.stop), named, {"history": packed})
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
                forms.check(page, _PART, "its history")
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
