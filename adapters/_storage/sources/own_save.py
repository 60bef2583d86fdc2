"""The weights in what `Model.save` wrote."""

from adapters._core.trees import Array
from adapters._storage.reading import Saved
from adapters._storage.sources.reader import Shardings

_WEIGHTS = ("params", "states", "ema_params")


class OwnSave:
    """A save as a `SplitReader`. All processes must read the same arrays in the same order."""

    def __init__(self, saved: Saved) -> None:
        self._saved, self.label = saved, f"'{saved.path}'"
        self.shapes = {n: s for n, s in saved.shapes.items() if n.partition("/")[0] in _WEIGHTS}

    def read(self, name: str) -> Array:
        return self.read_onto({name: None})[name]

    def read_onto(self, shardings: Shardings) -> dict[str, Array]:
        wanted = {name: self.shapes[name].update(sharding=to) for name, to in shardings.items()}
        return self._saved.read_to_host(wanted)
