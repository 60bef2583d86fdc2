"""Telling the files of other tools by their first bytes, so that none is called damaged."""

import os
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

_HEAD = 512
INDEX_SUFFIX = ".index.json"


class Kind(NamedTuple):
    """What a file is, and what to do about it. `{path}` in the fix stands for the file."""

    name: str
    fix: str


def _read_by(code: str, condition: str = "") -> str:
    return f"{condition}Read it with `{code}`, and call model.load_weights(weights)."


_READABLE = "To take weights from it, use model.load_weights(path)."
_BUILT = "Build `net` as it was when it was saved. "
_OF_KERAS_NET = "m = adapters.Model(net); weights = {'params': m.params, 'states': m.states}"

NPZ = Kind("an archive that Model.save did not write", _READABLE)
MSGPACK = Kind("a msgpack file, as Flax writes", _READABLE)
INDEX = Kind("the index of weights that lie in several files", _READABLE)
_NPY = Kind(
    "a single NumPy array, which has no name",
    _read_by("weights = {'layer/kernel': np.load({path})}"),
)
_EQUINOX = Kind(
    "a row of arrays without names, as Equinox writes",
    _read_by("weights = eqx.tree_deserialise_leaves({path}, net)", _BUILT),
)
HDF5 = Kind(
    "an HDF5 file, as Keras writes",
    _read_by("net.load_weights({path}); " + _OF_KERAS_NET, _BUILT),
)
KERAS = Kind("a Keras model", _read_by("net = keras.saving.load_model({path}); " + _OF_KERAS_NET))
_PYTORCH = Kind(
    "a PyTorch file, whose pickle is never loaded here",
    _read_by("weights = torch.load({path}, map_location='cpu', weights_only=True)"),
)
_TORCHSCRIPT = Kind(
    "a TorchScript program, which is never loaded here",
    _read_by("weights = torch.jit.load({path}, map_location='cpu').state_dict()"),
)
_PICKLE = Kind(
    "a pickle, which is never loaded here",
    _read_by(
        "weights = pickle.load(open({path}, 'rb'))", "It can run any code, so you must trust it. "
    ),
)
_GGUF = Kind(
    "a GGUF file",
    _read_by(
        "weights = {t.name: gguf.dequantize(t.data, t.tensor_type) "
        "for t in gguf.GGUFReader({path}).tensors}"
    ),
)
_ONNX = Kind(
    "an ONNX model",
    _read_by(
        "weights = {t.name: onnx.numpy_helper.to_array(t) "
        "for t in onnx.load({path}).graph.initializer}"
    ),
)
_POINTER = Kind(
    "a git-lfs pointer, which only stands for the weights",
    "To fetch them, run `git lfs pull` in its repository.",
)
_PAGE = Kind(
    "an HTML or XML page, not weights",
    "A download may have saved a login or error page. Fetch the file's raw address again.",
)
_JSON = Kind("JSON text, not weights", "Pass the weights' own file, such as 'model.safetensors'.")
_GZIP = Kind("a gzip archive", "Unpack it with `tar xf` or `gunzip`, and pass what it holds.")

# Each is long enough that random bytes, or a damaged save, all but never match it.
_OPENINGS = {
    rb"\x93NUMPY": _EQUINOX,
    rb"\x89HDF\r\n\x1a\n": HDF5,
    rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _PYTORCH,
    rb"\x80(\x02|\x03)[]}(c]|\x80(\x04|\x05)\x95": _PICKLE,
    rb"GGUF": _GGUF,
    rb"\x08[\x03-\x1f](\x12.[ -~]{3}|\x3a.{1,5}[\x0a\x12])": _ONNX,
    rb"version https://git-lfs": _POINTER,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": _PAGE,
    rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[-\d"\[{])[\t\n\r -~]{6}': _JSON,
    rb"\x1f\x8b\x08": _GZIP,
}
_MSGPACK_MAP = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf....)(?:([\xa1-\xbf])|\xd9(.))", re.DOTALL)


def identify(path: Path) -> Kind | None:
    """The kind of a file, or None if it is safetensors, whole or not, or of no known kind."""
    # A safetensors file opens with a length, whose bytes can spell any short signature.
    if opens_like_safetensors(path):
        return None
    if is_zip(path):
        return _archive(path)
    head = _head(path)
    if _opens_a_map(head):
        return MSGPACK
    kind = next((k for start, k in _OPENINGS.items() if re.match(start, head, re.DOTALL)), None)
    if kind is _EQUINOX and path.suffix == ".npy":
        return _NPY
    if kind is _JSON and (path.name.endswith(INDEX_SUFFIX) or b'"weight_map"' in head):
        return INDEX
    return kind


def opens_like_safetensors(path: Path) -> bool:
    """Whether the file starts with a header's length and JSON, or with what is left of ours."""
    head = _head(path)
    return head[4:9] == b"\0\0\0\0{" or b'{"adapters.manifest"' in head


def is_export(path: Path) -> bool:
    """Whether `jax.export` wrote this. Only a few small tables come before its MLIR bytecode."""
    with path.open("rb") as file:
        return bool(re.search(rb"ML\xefR.{1,9}StableHLO", file.read(2**16), re.DOTALL))


def is_zip(path: Path) -> bool:
    return _head(path).startswith((b"PK\x03\x04", b"PK\x05\x06"))


def refuse(path: Path) -> None:
    """Raise if the file is another tool's, saying what it is and how to get at its weights."""
    if kind := identify(path):
        fix = kind.fix.replace("{path}", repr(os.fspath(path)))
        raise ValueError(f"'{path}' is {kind.name}. {fix}")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _archive(path: Path) -> Kind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return None
    if "data.pkl" in names:
        return _TORCHSCRIPT if "constants.pkl" in names else _PYTORCH
    return KERAS if {"config.json", "metadata.json"} <= names else NPZ


def _opens_a_map(head: bytes) -> bool:
    """Whether this is a msgpack map whose first key is a name."""
    if not (found := _MSGPACK_MAP.match(head)):
        return False
    length = found[1][0] - 0xA0 if found[1] else found[2][0]
    key, rest = head[found.end() :][:length], head[found.end() + length :]
    is_name = re.fullmatch(r"[\w ./:~-]+", key.decode(errors="replace"))
    return bool(is_name and rest)
