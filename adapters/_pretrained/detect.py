"""Choosing the reader for whatever was passed to `load_weights`."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from adapters._core.errors import listing
from adapters._core.paths import PyTree
from adapters._pretrained.readers import (
    Aliased,
    InMemory,
    MsgpackFile,
    NpzFile,
    OrbaxFolder,
    Reader,
    ShardIndex,
    is_orbax_tree,
)
from adapters._saving import atomic, file_kinds, manifest, schema
from adapters._saving.archive import Saved, locate
from adapters._saving.file_kinds import INDEX_SUFFIX
from adapters._saving.safetensors_io import SafetensorsFile

_STEP = re.compile(r"(?:(?:checkpoint|ckpt|step)_)?(\d+)|checkpoint-(\d+)(?:\.safetensors)?")
_TEMPORARY, _COMMIT_FILE = ".orbax-checkpoint-tmp", "commit_success.txt"
_STEP_METADATA = "_CHECKPOINT_METADATA"
# The files to take, from the first of these groups that has any.
_PREFERENCES = [
    ("model.safetensors", f"model.safetensors{INDEX_SUFFIX}"),
    (f"*.safetensors{INDEX_SUFFIX}",),
    (f"*.msgpack{INDEX_SUFFIX}",),
    ("*.safetensors", "*.npz", "*.msgpack", "checkpoint_[0-9]*"),
]
_UNREADABLE = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".keras", ".eqx", ".gguf", ".onnx")


def weights_in(folder: Path) -> Path:
    """The one file or subfolder that holds the weights. Among steps, it is the latest."""
    entries = sorted(p for p in folder.iterdir() if not p.name.startswith("."))
    subfolders = [p for p in entries if p.is_dir() and _holds_a_checkpoint(p)]
    found = [*_weights_files(entries), *subfolders]
    steps = _steps(found)
    if steps and len(steps) == len(found):
        return max(steps, key=steps.__getitem__)
    # Opening a file of a kind that cannot be read says what it is.
    found = found or [p for p in entries if p.suffix in _UNREADABLE and p.is_file()]
    if len(found) != 1:
        require_committed(folder.resolve())
    if len(found) > 1:
        raise ValueError(
            f"'{folder}' holds several sets of weights: {listing(p.name for p in found)}. "
            "Pass the path of one."
        )
    if not found:
        require_committed(*filter(Path.is_dir, entries))
        raise ValueError(
            f"'{folder}' is a folder without safetensors, .npz, msgpack or Orbax weights. It "
            f"holds: {listing(p.name for p in entries)}. Pass the path of the weights themselves."
        )
    return found[0]


def require_committed(*folders: Path) -> None:
    for folder in filter(_is_uncommitted, folders):
        raise ValueError(
            f"'{folder}' is an Orbax checkpoint that was never committed, so its arrays may be "
            "incomplete. If it is still being saved or copied, wait until that has finished. "
            "Otherwise pass the path of a committed step."
        )


def _is_uncommitted(folder: Path) -> bool:
    """Whether Orbax began this step and did not finish it.

    It writes under a temporary name, or in place and then adds a commit file. Older versions leave
    no such file after a rename, so its absence counts only beside other evidence.
    """
    if _TEMPORARY in folder.name:
        return True
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / _COMMIT_FILE).exists():
        return False
    times = {}
    with contextlib.suppress(OSError, ValueError, TypeError):  # It may be absent, or half written.
        times = dict(schema.read(folder / _STEP_METADATA, "it"))
    within = [file.parent for file in folder.glob(f"*/{_COMMIT_FILE}")]
    if times.get("commit_timestamp_nsecs"):
        # A step's commit file follows its items'. A subfolder with metadata was saved by itself.
        return any(not (item / _STEP_METADATA).exists() for item in within)
    # The v1 API begins with the file named here, and writes its metadata at the end.
    if times.get("init_timestamp_nsecs") or (folder / "orbax.checkpoint").is_file():
        return True
    if within or not (own := _steps([folder])):
        return False
    # The oldest versions keep no times, which leaves the commit files of earlier steps.
    committed = _steps(file.parent for file in folder.parent.glob(f"*/{_COMMIT_FILE}"))
    return any(step < own[folder] for step in committed.values())


def _steps(paths: Iterable[Path]) -> dict[Path, int]:
    return {p: int(step[1] or step[2]) for p in paths if (step := _STEP.fullmatch(p.name))}


def _weights_files(entries: list[Path]) -> list[Path]:
    plain = [p for p in entries if not p.is_dir()]
    groups = ([p for p in plain if any(map(p.match, patterns))] for patterns in _PREFERENCES)
    return next(filter(None, groups), [])


def _holds_a_checkpoint(folder: Path) -> bool:
    """Whether this is a finished save of ours or of Orbax's, which may nest its trees once."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    trees = (p for p in (folder, *folder.iterdir()) if is_orbax_tree(p))
    return atomic.is_our_folder(folder) or (any(trees) and not _is_uncommitted(folder))


Weights: TypeAlias = atomic.PathLike | PyTree
"""The path of a file or folder, or a pytree of arrays."""


def open_weights(source: Weights | Saved | Reader) -> Saved | Reader:
    """Open our own save or another tool's weights, reading only the shapes of the arrays."""
    if isinstance(source, str | os.PathLike):
        return _open_path(source)
    return source if isinstance(source, Saved | Reader) else InMemory(source)


def _open_path(given: atomic.PathLike) -> Saved | Reader:
    real, path = locate(given), Path(os.path.expanduser(given)).absolute()
    # Links are kept, since in Hugging Face's cache they alone have the files' names and folder.
    path = path if path.exists() else real
    if atomic.is_our_folder(real):
        return Saved(real)
    if is_orbax_tree(path):
        require_committed(real.parent, real)  # A step's trees are its subfolders.
        return OrbaxFolder(path)
    if path.is_dir():
        return _open_path(weights_in(path))
    if file_kinds.identify(path) is file_kinds.INDEX:
        index = ShardIndex(path, _open_file)
        return Aliased(index, index.metadata)
    if not isinstance(file := _open_file(path), SafetensorsFile):
        return file
    return Saved(real) if manifest.has_manifest(file) else Aliased(file, file.metadata)


def _open_file(path: Path) -> Reader:
    kind = file_kinds.identify(path)
    if kind is file_kinds.NPZ or (kind is None and file_kinds.is_zip(path)):
        return NpzFile(path)
    is_so_named = path.suffix == ".msgpack" and not file_kinds.opens_like_safetensors(path)
    if kind is file_kinds.MSGPACK or (kind is None and is_so_named):
        return MsgpackFile(path)
    return SafetensorsFile(path)  # It names a file of any other kind.
