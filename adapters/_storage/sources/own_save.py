"""The weights in what `Model.save` wrote."""

from adapters._core.trees import Array
from adapters._storage.reading import Saved
from adapters._storage.sources.reader import Shardings

_WEIGHTS = ("params", "states", "ema_params")


class OwnSave:
    """A save as a `SplitReader`. All processes must read the same arrays in the same order."""

    def __init__(self, saved: Saved, averaged: bool) -> None:
        self._saved, self.label = saved, f"'{saved.path}'"
        names = [name for name in saved.shapes if name.partition("/")[0] in _WEIGHTS]
        averages = [name for name in names if averaged and name.startswith("ema_")]
        self._stored = {name: name for name in names}
        self._stored |= {name.removeprefix("ema_"): name for name in averages}
        self.shapes = {name: saved.shapes[stored] for name, stored in self._stored.items()}

    def read(self, name: str) -> Array:
        return self.read_onto({name: None})[name]

    def read_onto(self, shardings: Shardings) -> dict[str, Array]:
        stored = self._stored
        wanted = {stored[n]: self.shapes[n].update(sharding=to) for n, to in shardings.items()}
        arrays = self._saved.read_to_host(wanted)
        return {name: arrays[stored[name]] for name in shardings}
