"""`save`, `load` and `load_weights` under the suffixes of Keras's own files."""

import os
from typing import Any

from adapters._core.contract import declared_by
from adapters._core.peers import is_first_process
from adapters._runtime.engine import Engine
from adapters._runtime.weights import to_module
from adapters._saves import suffixes
from adapters._saves.load_weights import load_weights
from adapters._storage import files, other_tools
from adapters._storage.files import PathLike
from adapters._storage.importing import LoadReport, Rename


def suffix_of(path: object) -> str:
    name = os.fsdecode(path).lower() if isinstance(path, str | os.PathLike) else ""
    return next((suffix for suffix in suffixes.KERAS if name.endswith(suffix)), "")


def is_writable(engine: Engine, path: PathLike) -> bool:
    """Whether the name asks for a file of Keras's, and this model can give one."""
    return bool(suffix_of(path) and declared_by(engine.start.adapter).files)


def save(engine: Engine, path: PathLike) -> None:
    """Let Keras write the file. An older one survives a crash, as under `Model.save`."""
    own, target = declared_by(engine.start.adapter).files, files.resolve(path)
    module = engine.link.module(engine) if engine.link else to_module(engine)
    if own and is_first_process():
        suffixes.check_keras(path, suffix := suffix_of(path))
        with files.explained(target), files.staged(target) as new:
            own.write(module, written := new.with_name(f"new{suffix}"))
            files.commit(written, target)


def is_readable(engine: Engine, path: Any) -> bool:
    """Whether this is a file of Keras's for a Keras model. Ours may have such a name too."""
    if not is_writable(engine, path):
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
