"""The order and the portions in which to read arrays, so that memory peaks low."""

import math
from collections.abc import Iterator

from adapters._core.trees import Array
from adapters._storage.sources.reader import Reader, Shardings, SplitReader

_LEAST_PORTION = 2**22


class Stream:
    """The arrays that `shardings` names, to be taken in the order of `names`.

    An array that is being converted takes its room twice. So those that are larger than a portion,
    which is a tenth of the whole, go first, while little else is held. The rest keep their order,
    on which a `rename` may count.
    """

    def __init__(self, reader: Reader, shardings: Shardings) -> None:
        self._reader, self._shardings = reader, shardings
        shapes = {name: reader.shapes[name] for name in shardings}
        self._sizes = {name: math.prod(s.shape) * s.dtype.itemsize for name, s in shapes.items()}
        self._portion = max(_LEAST_PORTION, sum(self._sizes.values()) // 10)
        self.names = sorted(shapes, key=lambda name: -max(self._sizes[name], self._portion))
        self._arrays = self._read()

    def take(self) -> Array:
        """The next array, of which the stream keeps no hold."""
        return next(self._arrays)

    def _read(self) -> Iterator[Array]:
        if not isinstance(self._reader, SplitReader):
            yield from map(self._reader.read, self.names)
            return
        for names in self._portions():
            arrays = self._reader.read_onto({name: self._shardings[name] for name in names})
            yield from map(arrays.pop, names)

    def _portions(self) -> list[list[str]]:
        portions: list[list[str]] = []
        room = -1
        for name in self.names:
            if self._sizes[name] > room:
                portions.append([])
                room = self._portion
            portions[-1].append(name)
            room -= self._sizes[name]
        return portions
