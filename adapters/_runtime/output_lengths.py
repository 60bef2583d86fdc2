"""Which axes of each prediction follow the length of an example, and where its padding begins."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.trees import Shapes, shapes_of
from adapters._data.padding import Lengths, Padded

Shape = tuple[int, ...]


class LengthAxis(NamedTuple):
    """An axis that grows by `step` with every `stride` items of the sequence at `path`.

    It has just grown to `size` when that has `start` items.
    """

    axis: int
    path: str
    start: int = 0
    size: int = 0
    stride: int = 1
    step: int = 1

    def sizes(self, lengths: Lengths) -> np.ndarray:
        return np.maximum(
            self.size + (lengths[self.path] - self.start) // self.stride * self.step, 0
        )


def length_axes(predict: Callable[[Batch], Shapes], padded: Padded) -> list[list[LengthAxis]]:
    """Those of each output, from the shapes that `predict` gives for this batch and shorter."""
    sizes = {path: a.shape[1] for path, a in padded.arrays.items()}

    @functools.cache
    def shapes(paths: tuple[str, ...], length: int) -> list[Shape]:
        batch = padded.resized(dict.fromkeys(paths, length)).batch
        return [leaf.shape for leaf in jax.tree.leaves(predict(shapes_of(Batch(batch.x))))]

    whole = shapes((), 0)
    found: list[list[LengthAxis]] = [[] for _ in whole]
    for paths in (tuple(own) for own in padded.groups if own[0].startswith("x")):
        long, short = sizes[paths[0]], max(sizes[paths[0]] // 2, 1)
        for number, pair in enumerate(zip(shapes(paths, short), whole, strict=True)):
            for axis, (low, high) in enumerate(zip(*pair, strict=False)):
                if high - low == long - short > 0:
                    found[number].append(LengthAxis(axis, paths[0], long, high))
                elif high != low:
                    size = functools.partial(_size, shapes, paths, number, axis)
                    found[number].append(_strided(LengthAxis(axis, paths[0]), size, long))
    return found


def _size(shapes: Callable[..., list[Shape]], paths: object, number: int, axis: int, n: int) -> int:
    return shapes(paths, n)[number][axis]


def _strided(axis: LengthAxis, size: Callable[[int], int], long: int) -> LengthAxis:
    """For an output that is pooled or repeated: from the last two lengths at which it grows."""

    def grew_at(length: int) -> int:
        return max(bisect.bisect_left(range(length), size(length), lo=length // 4, key=size), 1)

    start = grew_at(long)
    stride, step = start - grew_at(start - 1), size(start) - size(start - 1)
    return axis._replace(start=start, size=size(start), stride=stride, step=step)
