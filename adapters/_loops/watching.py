"""Arrays that a callback changes in place during a `fit`, as one that shuffles or relabels does.

A source keeps the rows that it was opened with. Before each pass, a checksum shows whether the
user's objects have changed. If so, they are read and checked anew, all together.
"""

import pickle
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from adapters._data.arrays import ArraySource, RaggedSource, checksum
from adapters._data.cell_errors import RowOrigin
from adapters._data.convert import as_array, holds_values, is_frame, is_series
from adapters._data.source import DataSpec, Source
from adapters._runtime.engine import Engine
from adapters._runtime.programs import Program

_LARGE_BYTES = 2**30
"""A larger array is neither copied nor summed. It is read where it lies, so its changes show."""
_SAMPLED_BYTES = 2**20
_WATCHED = ArraySource, RaggedSource


class Watch:
    """Keeps the arrays among `sources` in step with the user's objects, which are `given`."""

    def __init__(self, given: tuple[Any, ...], sources: Mapping[str, Source]) -> None:
        self._given = given
        self._names = [name for name, source in sources.items() if type(source) in _WATCHED]
        self._sums = list(map(_sum, self._leaves()))
        for name in self._names:
            self._guarded(sources[name])

    def current(
        self,
        sources: Mapping[str, Source],
        reopen: Callable[[], Mapping[str, Source]],
        engine: Engine,
        kind: type[Program],
        layout: DataSpec,
    ) -> dict[str, Source]:
        """The sources, with the rows that the user's objects hold now."""
        sums, current = list(map(_sum, self._leaves())), dict(sources)
        if self._names and any(engine.processes.gather(sums != self._sums)):
            self._sums, opened = sums, reopen()
            for name in self._names:
                position, new = sources[name].position(), self._guarded(opened[name])
                engine.prepare(kind, new, layout)
                if position["shape"] == new.position()["shape"]:
                    new.seek(position)
                engine.keep_on_device(new)
                current[name] = new
        return current

    def _guarded(self, source: Source) -> Source:
        assert isinstance(source, ArraySource)
        source.expect_changes(may_copy=not any(map(_is_large, self._leaves())))
        return source

    def _leaves(self) -> list[Any]:
        parts = [dict(part) if isinstance(part, Mapping) else part for part in self._given]
        return jax.tree.leaves(parts, holds_values) if self._names else []


def _is_large(leaf: Any) -> bool:
    return (isinstance(leaf, np.ndarray) or hasattr(leaf, "detach")) and leaf.nbytes > _LARGE_BYTES


def _sum(leaf: Any) -> Any:
    """A value that changes when this array, tensor, frame or list does."""
    if _is_large(leaf):
        leaf = leaf[:: leaf.nbytes // _SAMPLED_BYTES]
    if hasattr(leaf, "detach"):
        leaf = as_array("", leaf, RowOrigin({}))
    if is_frame(leaf) or is_series(leaf) or holds_values(leaf):
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(leaf, protocol=5, buffer_callback=buffers.append)
        return zlib.crc32(rest), [zlib.crc32(buffer.raw()) for buffer in buffers]
    if isinstance(leaf, jax.Array) or not hasattr(leaf, "__array__"):
        return id(leaf)  # It cannot change, but a dict may get another in its place.
    array = np.asarray(leaf)
    if array.dtype.hasobject:
        return zlib.crc32(pickle.dumps(array))
    return array.shape, checksum(array.ravel("K"))
