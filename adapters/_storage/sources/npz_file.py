"""NumPy's .npz archives, read one entry at a time."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from adapters._storage import buffers, forms
from adapters._storage.buffers import Claim

_MAX_HEADER = 10_240  # NumPy reads no more.
_PIECE = 2**18  # zipfile makes a copy of whatever it is asked for at once.
# The most bytes that one byte of an archive can stand for. NumPy writes by no other method.
_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An entry's shape, whether it is in Fortran's order, and its dtype."""
    is_short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)


class NpzFile:
    """An archive with the `shapes` of its arrays, checked against its size from their headers."""

    def __init__(self, path: Path) -> None:
        self.path, self.label, size = path, f"'{path}'", path.stat().st_size
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            self._entries = {e.filename.removesuffix(".npy"): e for e in self._archive.infolist()}
            if sum(entry.compress_size for entry in self._entries.values()) > size:
                raise ValueError(f"its entries claim more than its {size:,} bytes")
            claims = {name: self._claim(entry) for name, entry in self._entries.items()}
        self.shapes = {name: claim for name, claim in claims.items() if claim}
        if len(self.shapes) < len(claims):
            raise ValueError(
                f"'{path}' holds pickled objects or other files, which are never loaded. "
                "Save one plain array per name: np.savez(path, **{'layer/kernel': array, ...})."
            )

    def read(self, name: str) -> np.ndarray:
        """A new array, verified by the archive's own checksum."""
        with self._reading(not_damage=MemoryError), self._archive.open(self._entries[name]) as file:
            shape, is_fortran, dtype = _header(file)
            data = buffers.empty_bytes(math.prod(shape) * dtype.itemsize)
            for start in range(0, data.size, _PIECE):
                data[start : start + _PIECE].data[:] = file.read(_PIECE)
            return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")

    def _claim(self, entry: zipfile.ZipInfo) -> Claim | None:
        """What an entry's header says, or None if it is not a plain array."""
        name, size = repr(entry.filename), entry.file_size
        if entry.compress_type not in _RATIOS:
            raise ValueError(f"{name} is compressed by another method than deflate")
        if size > entry.compress_size * _RATIOS[entry.compress_type]:
            raise ValueError(f"{name} claims {size:,} bytes and takes {entry.compress_size:,}")
        with self._archive.open(entry) as file:
            start = io.BytesIO(file.read(_MAX_HEADER))
        if not start.getvalue().startswith(npy.MAGIC_PREFIX):
            return None
        shape, _, dtype = _header(start)
        if dtype.hasobject:
            return None
        forms.check(list(shape), forms.SHAPE, f"the shape of {name}")
        if (claimed := start.tell() + math.prod(shape) * dtype.itemsize) != size:
            raise ValueError(f"{name} claims {claimed:,} bytes and holds {size:,}")
        return Claim(shape, dtype)

    @contextlib.contextmanager
    def _reading(self, not_damage: type[Exception] = PermissionError) -> Iterator[None]:
        try:
            yield
        except (PermissionError, not_damage):
            raise
        except Exception as error:  # zipfile, zlib and Python's parser have many types for damage.
            raise forms.damaged(self.path, f"it cannot be read as an .npz file ({error})") from None
