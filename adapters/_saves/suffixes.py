"""The warning for a file whose suffix promises a format that it does not have."""

import os
import weakref

from adapters._core.errors import warn
from adapters._core.text import quoted
from adapters._runtime.engine import Engine
from adapters._storage.files import PathLike

# Suffixes, and how to really write their format. The first that matches counts.
_FOREIGN = {
    (".keras", ".h5", ".hdf5"): "If the module is Keras's, call model.save(path).",
    (
        ".eqx",
    ): "If the module is Equinox's, call eqx.tree_serialise_leaves(path, model.to_module()).",
    (".pkl", ".pickle", ".joblib"): "For a pickle, call cloudpickle.dump(model, file).",
    (".safetensors",): "For safetensors, call model.save(path).",
    (".pt", ".pth", ".npz", ".npy", ".msgpack", ".gguf", ".onnx", ".tflite", ".pb", ".mlmodel"): (
        "adapters does not write that format."
    ),
}

# A callback saves again and again, under names that differ, so Python's own filter would not do.
_told: weakref.WeakKeyDictionary[Engine, set[str]] = weakref.WeakKeyDictionary()


def check_save(engine: Engine, path: PathLike) -> None:
    _check(engine, path, ".safetensors", "a save in safetensors format, for model.load(path)")


def check_export(engine: Engine, path: PathLike) -> None:
    _check(engine, path, ".jax", "a serialized JAX function, for jax.export.deserialize")


def _check(engine: Engine, path: PathLike, own: str, content: str) -> None:
    """Warn once for each model and suffix."""
    name = os.fsdecode(path)
    matches = (
        (s, fix) for group, fix in _FOREIGN.items() for s in group if name.lower().endswith(s)
    )
    suffix, fix = next(matches, (own, ""))
    if suffix != own and suffix not in (told := _told.setdefault(engine, set())):
        told.add(suffix)
        warn(
            f"{quoted(name)} is not a {suffix} file, but {content}. {fix} "
            f"To keep this format, end the name with {own}."
        )
