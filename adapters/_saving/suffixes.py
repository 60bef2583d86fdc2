"""What may be written where: no file gets another format's suffix, or replaces another kind."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from adapters._core.errors import DamagedFileError, listing, quoted
from adapters._saving import atomic, file_kinds, manifest
from adapters._saving.archive import Saved
from adapters._saving.atomic import PathLike
from adapters._saving.safetensors_io import SafetensorsFile

KERAS_SUFFIXES = (".weights.h5", ".keras", ".h5", ".hdf5")
_SAVE, _EXPORT = "a save of Model.save", "an export of Model.export"
_WEIGHTS = ("params", "states")

# Suffixes, and how to really write their format.
_FORMATS = {
    KERAS_SUFFIXES: "Such a file holds a keras.Model with all its weights, and only "
    "save writes one.",
    (".eqx",): "For Equinox's format, call eqx.tree_serialise_leaves(path, model.to_module()).",
    (".pkl", ".pickle", ".joblib"): "For a pickle, call cloudpickle.dump(model, file).",
    (".safetensors",): "For safetensors, call model.save(path).",
    (".pt", ".pth", ".npz", ".npy", ".msgpack", ".gguf", ".onnx", ".tflite", ".pb", ".mlmodel"): (
        "adapters does not write that format."
    ),
}


def check_save(path: PathLike, left_out: Collection[str] = ()) -> None:
    """Raise unless a save that lacks the arrays `left_out` may go to `path`."""
    _check(path, ".safetensors", _SAVE)
    if not (left_out and (target := atomic.resolve(path)).exists()):
        return
    try:
        old = Saved(target)
    except DamagedFileError:
        return
    # A whole save may be the base under other names, as after `rename`.
    lacking = {name.partition("/")[2] for name in left_out}
    held = [path for field, _, path in (n.partition("/") for n in old.shapes) if field in _WEIGHTS]
    if lost := [path for path in held if path in lacking or not old.omitted]:
        raise ValueError(
            f"Nothing was written: '{target}' holds {listing(lost, 3)}, and a save with "
            "trainable_only=True, which loads only on top of its frozen weights, would replace "
            "them. Pass another path, or leave trainable_only out."
        )


def check_export(path: PathLike) -> None:
    _check(path, ".jax", _EXPORT)


def check_keras(path: PathLike, suffix: str) -> None:
    kind = file_kinds.KERAS if suffix == ".keras" else file_kinds.HDF5
    _check_replaced(path, suffix, kind.name)


def _check(path: PathLike, own: str, kind: str) -> None:
    name = os.fsdecode(path)
    for group, fix in _FORMATS.items():
        if own not in group and name.lower().endswith(group):
            raise ValueError(
                f"Nothing was written: {quoted(name)} would be {kind}, which is not the format "
                f"that its suffix names. {fix} To keep this format, end the name with {own}."
            )
    _check_replaced(path, own, kind)


def _check_replaced(path: PathLike, own: str, kind: str) -> None:
    target = atomic.resolve(path)
    if not (atomic.is_our_folder(target) or (target.is_file() and target.stat().st_size)):
        return  # Writing itself refuses other folders and special files.
    # Bytes of no known kind, under the format's own suffix, are a damaged file of that format.
    unknown = kind if os.fsdecode(path).lower().endswith(own) else "a file of another kind"
    if (found := _kind_of(target) or unknown) != kind:
        raise ValueError(
            f"Nothing was written: '{target}' is {found}, and {kind} would replace it. Pass "
            "another path, or delete that one first."
        )


def _kind_of(path: Path) -> str | None:
    if path.is_dir() or manifest.opens_like_ours(path):
        return _SAVE
    if file_kinds.is_export(path):
        return _EXPORT
    if other := file_kinds.identify(path):
        return other.name
    with contextlib.suppress(DamagedFileError):
        is_ours = manifest.has_manifest(SafetensorsFile(path))
        return _SAVE if is_ours else "a safetensors file that another tool wrote"
    return None
