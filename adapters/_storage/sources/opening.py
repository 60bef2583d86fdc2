"""Choosing the reader for whatever was passed to `load_weights`."""

import os
from pathlib import Path
from typing import TypeAlias

from adapters._core.paths import PyTree
from adapters._storage import files, manifest, other_tools
from adapters._storage.reading import Saved, locate
from adapters._storage.safetensors_file import SafetensorsFile
from adapters._storage.sources.aliases import Aliased
from adapters._storage.sources.folders import require_committed, weights_in
from adapters._storage.sources.in_memory import InMemory
from adapters._storage.sources.msgpack_file import MsgpackFile
from adapters._storage.sources.npz_file import NpzFile
from adapters._storage.sources.orbax_folder import OrbaxFolder, is_orbax_tree
from adapters._storage.sources.reader import Reader
from adapters._storage.sources.shard_index import ShardIndex

Weights: TypeAlias = files.PathLike | PyTree
"""The path of a file or folder, or a pytree of arrays."""


def open_weights(source: Weights | Saved | Reader) -> Saved | Reader:
    """Open our own save or another tool's weights, reading only the shapes of the arrays."""
    if isinstance(source, str | os.PathLike):
        return _open_path(source)
    return source if isinstance(source, Saved | Reader) else InMemory(source)


def _open_path(given: files.PathLike) -> Saved | Reader:
    real, path = locate(given), Path(os.path.expanduser(given)).absolute()
    # Links are kept, since in Hugging Face's cache they alone have the files' names and folder.
    path = path if path.exists() else real
    if files.is_our_folder(real):
        return Saved(real)
    if is_orbax_tree(path):
        require_committed(real.parent, real)  # A step's trees are its subfolders.
        return OrbaxFolder(path)
    if path.is_dir():
        return _open_path(weights_in(path))
    if other_tools.identify(path) is other_tools.INDEX:
        index = ShardIndex(path, _open_file)
        return Aliased(index, index.metadata)
    if not isinstance(file := _open_file(path), SafetensorsFile):
        return file
    return Saved(real) if manifest.has_manifest(file) else Aliased(file, file.metadata)


def _open_file(path: Path) -> Reader:
    kind = other_tools.identify(path)
    if kind is other_tools.NPZ or (kind is None and other_tools.is_zip(path)):
        return NpzFile(path)
    is_so_named = path.suffix == ".msgpack" and not other_tools.opens_like_safetensors(path)
    if kind is other_tools.MSGPACK or (kind is None and is_so_named):
        return MsgpackFile(path)
    return SafetensorsFile(path)  # It names a file of any other kind.
