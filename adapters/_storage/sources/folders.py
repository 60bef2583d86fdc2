"""Finding the weights in a folder that another tool wrote."""

import os
import re
from pathlib import Path

from adapters._core.errors import listing
from adapters._storage import files
from adapters._storage.other_tools import INDEX_SUFFIX
from adapters._storage.sources.orbax_folder import is_orbax_tree

_STEP = re.compile(r"(?:(?:checkpoint|ckpt|step)_)?(\d+)|checkpoint-(\d+)(?:\.safetensors)?")
_UNFINISHED = ".orbax-checkpoint-tmp"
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
    steps = {p: int(step[1] or step[2]) for p in found if (step := _STEP.fullmatch(p.name))}
    if steps and len(steps) == len(found):
        return max(steps, key=steps.__getitem__)
    # Opening a file of a kind that cannot be read says what it is.
    found = found or [p for p in entries if p.suffix in _UNREADABLE and p.is_file()]
    if len(found) > 1:
        raise ValueError(
            f"'{folder}' holds several sets of weights: {listing(p.name for p in found)}. "
            "Pass the path of one."
        )
    if not found:
        raise ValueError(
            f"'{folder}' is a folder without safetensors, .npz, msgpack or Orbax weights. It "
            f"holds: {listing(p.name for p in entries)}. Pass the path of the weights themselves."
        )
    return found[0]


def _weights_files(entries: list[Path]) -> list[Path]:
    plain = [p for p in entries if not p.is_dir()]
    groups = ([p for p in plain if any(map(p.match, patterns))] for patterns in _PREFERENCES)
    return next(filter(None, groups), [])


def _holds_a_checkpoint(folder: Path) -> bool:
    """Whether this is a finished save of ours or of Orbax's, which may nest its trees once."""
    if _UNFINISHED in folder.name or not os.access(folder, os.R_OK | os.X_OK):
        return False
    trees = (p for p in (folder, *folder.iterdir()) if is_orbax_tree(p))
    return files.is_our_folder(folder) or any(trees)
