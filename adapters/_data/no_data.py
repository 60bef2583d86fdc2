"""The source of `fit(None)`, for losses that draw their own points."""

from collections.abc import Generator, Iterator

import numpy as np

from adapters._core.batch import Batch
from adapters._data.source import Block, Check, Options, Position, Source

_PICKS = np.zeros((4096, 1), np.int32)


class NoData(Source):
    """Empty batches that each count as one row. A pass has one, or is endless under `repeats`."""

    steps, prefetched, has_data = None, False, False

    def __init__(self, options: Options) -> None:
        self._most = 2**62 if options.repeats else 1

    def first(self) -> Batch:
        return Batch(None)

    def blocks(self, limit: int | None, step: int, most_ahead: int) -> Generator[Block, None, None]:
        count = self._most if limit is None else limit
        for start in range(0, count, len(_PICKS)):
            yield Block(Batch(None), _PICKS, min(count - start, len(_PICKS)), self.position())

    def check_with(self, check: Check) -> None:
        pass

    def position(self) -> Position:
        return {"offset": 0}

    def seek(self, position: Position) -> Iterator[None]:
        return iter(())

    def identity(self) -> dict[str, int]:
        return {}

    def rewind(self) -> None:
        pass
