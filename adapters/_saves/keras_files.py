"""`save`, `load` and `load_weights` under the suffixes of Keras's own files."""

import os
from typing import Any

from adapters._core.contract import declared_by
from adapters._core.peers import is_first_process
from adapters._core.text import quoted
from adapters._runtime.engine import Engine
from adapters._runtime.weights import to_module
from adapters._saves.load_weights import load_weights
from adapters._storage import files, other_tools
from adapters._storage.files import PathLike
from adapters._storage.importing import LoadReport, Rename

_SUFFIXES = (".weights.h5", ".keras", ".h5", ".hdf5")


def suffix_of(path: object) -> str | None:
    name = os.fsdecode(path).lower() if isinstance(path, str | os.PathLike) else ""
    return next((suffix for suffix in _SUFFIXES if name.endswith(suffix)), None)


def require_writable(engine: Engine, path: PathLike, trainable_only: bool = False) -> None:
    """Raise if the name promises a file that Keras can open, and this model cannot give one."""
    suffix = suffix_of(path)
    if suffix and (trainable_only or declared_by(engine.start.adapter).files is None):
        reason = "holds all the weights" if trainable_only else "holds a keras.Model"
        raise ValueError(
            f"Nothing was written to {quoted(os.fsdecode(path))}: a {suffix} file {reason}, so "
            "Keras could not open this save. End the name with .safetensors."
        )


def save(engine: Engine, path: PathLike, trainable_only: bool) -> None:
    """Let Keras write the file. An older one survives a crash, as under `Model.save`."""
    require_writable(engine, path, trainable_only)
    own, target = declared_by(engine.start.adapter).files, files.resolve(path)
    module = engine.link.module(engine) if engine.link else to_module(engine)
    if own and is_first_process():
        with files.explained(target), files.staged(target) as new:
            own.write(module, written := new.with_name(f"new{suffix_of(path)}"))
            files.commit(written, target)


def is_readable(engine: Engine, path: Any) -> bool:
    """Whether this is a file of Keras's for a Keras model. Ours may have such a name too."""
    if not (suffix_of(path) and declared_by(engine.start.adapter).files):
        return False
    return (file := files.resolve(path)).is_file() and not other_tools.opens_like_safetensors(file)


def load(engine: Engine, path: Any, strict: bool, rename: Rename) -> LoadReport:
    """Take the file's weights, by way of a copy, so that an error changes nothing."""
    own, file = declared_by(engine.start.adapter).files, files.resolve(path)
    assert own is not None
    params, states = own.read(to_module(engine), file)
    report = load_weights(engine, {"params": params, "states": states}, strict, rename)
    if engine.link and rename is None:  # Its optimizer takes the file's state, as in Keras.
        own.read(engine.link.module(engine), file)
        engine.link.read(engine)
    return report
