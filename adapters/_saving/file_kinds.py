"""Telling other tools' files from ours, so that none is called damaged, replaced or imitated."""

import contextlib
import os
import re
from collections.abc import Collection
from typing import NamedTuple

from adapters._core.errors import DamagedFileError, listing, quoted
from adapters._saving import manifest, stores
from adapters._saving.archive import Saved
from adapters._saving.safetensors_io import SafetensorsFile
from adapters._saving.stores import PathLike
from adapters._saving.stores.base import Location, is_our_folder


class Kind(NamedTuple):
    """What a file is, and the `code` that reads it, where `{path}` stands for the file."""

    name: str
    code: str = ""
    advice: str = ""


_READABLE = "To take weights from it, use model.load_weights(path)."
_BUILD = "Build `net` as it was when it was saved. "
_OF_KERAS_NET = "; m = adapters.Model(net); weights = {'params': m.params, 'states': m.states}"

NPZ = Kind("an archive that Model.save did not write", advice=_READABLE)
MSGPACK = Kind("a msgpack file, as Flax writes", advice=_READABLE)
INDEX = Kind("JSON, such as the index of weights that lie in several files", advice=_READABLE)
_POINTER = Kind("a git-lfs pointer", advice="To fetch the weights, run `git lfs pull` beside it.")
_PICKLE = Kind(
    "a pickle, which is never loaded here",
    "weights = pickle.load(open({path}, 'rb'))",
    "It can run any code, so you must trust it. ",
)
# Flax's checkpoints have no suffix, and a pickle or a pointer can have any.
_BY_FIRST_BYTES = {
    rb"version https://git-lfs": _POINTER,
    rb"\x80[\x02\x03][]}(c]|\x80[\x04\x05]\x95": _PICKLE,
    rb"PK\x03\x04.*\.npy": NPZ,
    rb"([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[\w./~]": MSGPACK,
}
_BY_SUFFIX = {
    (".npz",): NPZ,
    (".msgpack",): MSGPACK,
    (".json",): INDEX,
    (".pkl", ".pickle"): _PICKLE,
    (".pt", ".pth", ".bin", ".ckpt"): Kind(
        "named like a PyTorch file, whose pickle is never loaded here",
        "weights = torch.load({path}, map_location='cpu', weights_only=True)",
        "If it is TorchScript, take torch.jit.load(path).state_dict(). ",
    ),
    (".npy",): Kind("a single NumPy array", "weights = {'layer/kernel': np.load({path})}"),
    (".eqx",): Kind(
        "a row of arrays without names, as Equinox writes",
        "weights = eqx.tree_deserialise_leaves({path}, net)",
        _BUILD,
    ),
    (".h5", ".hdf5"): Kind("Keras's weights", "net.load_weights({path})" + _OF_KERAS_NET, _BUILD),
    (".keras",): Kind("a Keras model", "net = keras.saving.load_model({path})" + _OF_KERAS_NET),
    (".gguf",): Kind(
        "a GGUF file",
        "weights = {t.name: gguf.dequantize(t.data, t.tensor_type) "
        "for t in gguf.GGUFReader({path}).tensors}",
    ),
    (".onnx",): Kind(
        "an ONNX model",
        "weights = {t.name: onnx.numpy_helper.to_array(t) "
        "for t in onnx.load({path}).graph.initializer}",
    ),
}


def identify(path: Location) -> Kind | None:
    """The kind of a file, or None if it is safetensors, whole or not, or of no known kind."""
    if opens_like_safetensors(path):  # Its first bytes are a length, which can spell anything.
        return None
    by_suffix = (kind for suffixes, kind in _BY_SUFFIX.items() if path.suffix.lower() in suffixes)
    return _by_first_bytes(path) or next(by_suffix, None)


def refuse(path: Location) -> None:
    """Raise if the file is another tool's, saying what it is and how to get at its weights."""
    if path.is_file() and (kind := identify(path)):
        code = kind.code.replace("{path}", repr(str(path)))
        how = code and f"Read it with `{code}`, and call model.load_weights(weights)."
        raise ValueError(f"'{path}' is {kind.name}. {kind.advice}{how}")


def opens_like_safetensors(path: Location) -> bool:
    return _head(path)[4:9] == b"\0\0\0\0{" or opens_like_ours(path)


def opens_like_ours(path: Location) -> bool:
    """Whether this package wrote a file that may be too damaged to parse."""
    return _head(path)[8:].startswith(f'{{"__metadata__":{{"{manifest.TEXT_KEY}"'.encode())


def _by_first_bytes(path: Location) -> Kind | None:
    head = _head(path)
    return next((k for start, k in _BY_FIRST_BYTES.items() if re.match(start, head, re.S)), None)


def _head(path: Location, size: int = 512) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


KERAS_SUFFIXES = (".weights.h5", ".keras", ".h5", ".hdf5")
_RESERVED_SUFFIXES = (
    *(".safetensors", ".eqx", ".pkl", ".pickle", ".joblib", ".pt", ".pth", ".npz", ".npy"),
    *(".msgpack", ".gguf", ".onnx", ".tflite", ".pb", ".mlmodel", *KERAS_SUFFIXES),
)
_SAVE, _EXPORT = "a save of Model.save", "an export of Model.export"


def check_save(path: PathLike, left_out: Collection[str] = ()) -> None:
    """Raise unless a save that lacks the arrays `left_out` may go to `path`."""
    _check(path, ".safetensors", _SAVE)
    if not (left_out and (target := stores.resolve(path)).exists()):
        return
    try:
        old = Saved(target)
    except DamagedFileError:
        return
    # A whole save may be the base under other names, as after `rename`.
    lacking = {name.partition("/")[2] for name in left_out}
    held = [n.partition("/")[2] for n in old.shapes if n.partition("/")[0] in ("params", "states")]
    if lost := [path for path in held if path in lacking or not old.omitted]:
        raise ValueError(
            f"Nothing was written: '{target}' holds {listing(lost, 3)}, and a save with "
            "trainable_only=True, which loads only on top of its frozen weights, would replace "
            "them. Pass another path, or leave trainable_only out."
        )


def check_export(path: PathLike) -> None:
    _check(path, ".jax", _EXPORT)


def check_keras(path: PathLike, suffix: str) -> None:
    _check(path, suffix, "a file of Keras's")


def _check(path: PathLike, suffix: str, kind: str) -> None:
    """Raise if a file of this kind would get another format's suffix, or replace another kind."""
    name, target = os.fsdecode(path), stores.resolve(path)
    has_own_suffix = name.lower().endswith(suffix)
    if not has_own_suffix and name.lower().endswith(_RESERVED_SUFFIXES):
        keras = " Such a file holds a keras.Model with all its weights, and only save writes one."
        raise ValueError(
            f"Nothing was written: {quoted(name)} would be {kind}, which is not the format that "
            f"its suffix names.{keras if name.lower().endswith(KERAS_SUFFIXES) else ''} "
            f"To keep this format, end the name with {suffix}."
        )
    if not (is_our_folder(target) or (target.is_file() and target.stat().st_size)):
        return  # Writing itself refuses other folders and special files.
    # Bytes of no known kind, under the format's own suffix, are a damaged file of that format.
    unknown = kind if has_own_suffix else "a file of another kind"
    if (found := _kind_of(target) or unknown) != kind:
        raise ValueError(
            f"Nothing was written: '{target}' is {found}, and {kind} would replace it. Pass "
            "another path, or delete that one first."
        )


def _kind_of(path: Location) -> str | None:
    if path.is_dir() or opens_like_ours(path):
        return _SAVE
    # Only a few small tables come before the MLIR bytecode that `jax.export` writes.
    if re.search(rb"ML\xefR.{1,9}StableHLO", _head(path, 2**16), re.S):
        return _EXPORT
    with contextlib.suppress(DamagedFileError):
        is_ours = manifest.is_in(SafetensorsFile(path).metadata)
        return _SAVE if is_ours else "a safetensors file that another tool wrote"
    other = _by_first_bytes(path)
    return other.name if other else None
