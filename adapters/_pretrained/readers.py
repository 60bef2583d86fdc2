"""The sources of `load_weights`: finding the weights in a folder, and a reader for each kind."""

import contextlib
import functools
import io
import itertools
import math
import numbers
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from adapters._core.errors import import_extra, listing, quoted
from adapters._core.paths import by_path, join, map_by_path, names_of, require_shallow
from adapters._core.registry import loaded_type
from adapters._core.trees import Array, PyTree, is_array, is_key
from adapters._saving import file_kinds, manifest, orbax_io, stores
from adapters._saving.archive import Saved, locate
from adapters._saving.safetensors_io import Claim, SafetensorsFile, copied, opaque
from adapters._saving.stores.base import Location, is_our_folder, is_unfinished

Weights: TypeAlias = stores.PathLike | PyTree
"""The path of a file or folder, or a pytree of arrays."""
Shardings: TypeAlias = Mapping[str, jax.sharding.Sharding | None]
"""Where each array is wanted, by name. None is the host."""

FIELDS = ("params", "states", "ema_params")


class Reader(NamedTuple):
    """Named arrays, which are read as they are needed.

    Attributes:
        label: What a message calls the source.
        shapes: The shape and dtype of each array, in the source's own order.
        read: Gives the wanted arrays one by one, on the host or where they are wanted. Nobody else
            can change them, so a device may keep their buffers.
        metadata: What a file says beside its arrays.
        aliases: The stored name for each other name that an array has.
    """

    label: str
    shapes: Mapping[str, Claim | jax.ShapeDtypeStruct]
    read: Callable[[Shardings], Iterator[Array]]
    metadata: Mapping[str, Any] = {}
    aliases: Mapping[str, str] = {}


def open_path(path: Location) -> Saved | Reader:
    """Open what `find_weights` found: our own save, or another tool's weights."""
    if is_our_folder(path):
        return Saved(stores.resolve(path))
    if path.is_dir():
        return _from_orbax(stores.resolve(path))
    if file_kinds.identify(path) is file_kinds.INDEX:
        return _from_index(path)
    file = _from_file(path)
    if manifest.is_in(file.metadata):
        return Saved(stores.resolve(path))
    return _with_aliases(file.label, dict.fromkeys(file.shapes, file), file.metadata)


def _from_file(path: Location) -> Reader:
    kind = file_kinds.identify(path)
    if kind is file_kinds.NPZ:
        return _from_npz(path)
    if kind is file_kinds.MSGPACK:
        return _from_msgpack(path)
    file_kinds.refuse(path)
    file = SafetensorsFile(path)
    # A newer version of our own format may have another layout.
    shapes = {} if manifest.is_in(file.metadata) else file.shapes
    return Reader(f"'{path}'", shapes, functools.partial(map, file.read), file.metadata)


def from_tree(tree: PyTree) -> Reader:
    """The arrays of a pytree by path. Its other leaves, such as functions, are passed over."""
    require_shallow(weights=tree)
    label, arrays = f"the given {type(tree).__name__}", dict[str, Any]()
    for path, array in _arrays_in(tree):
        if path in arrays:
            raise ValueError(
                f"Two arrays in {label} have the path {quoted(path)}. Give one of them another key."
            )
        arrays[path or "params"] = array
    if not arrays and not isinstance(tree, Mapping):
        hint = " Pass its state_dict()." if hasattr(tree, "state_dict") else ""
        if isinstance(tree, bytes):
            hint = " For Flax's bytes, pass flax.serialization.msgpack_restore(data)."
        raise TypeError(
            f"load_weights takes a path, or a dict or other pytree of arrays, and {label} holds no "
            f"arrays.{hint}"
        )
    shapes = {path: Claim(tuple(array.shape), _dtype_of(array)) for path, array in arrays.items()}

    def read(name: str) -> Array:
        """A JAX array as it is. Others are copied, since their owner may yet change them."""
        array = _from_torch(arrays[name]) if _is_tensor(arrays[name]) else arrays[name]
        stays = isinstance(array, jax.Array) or array.dtype.hasobject
        return array if stays else copied(array, array.dtype)

    return Reader(label, shapes, functools.partial(map, read))


def _arrays_in(tree: PyTree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Mappings are walked here, since JAX would sort some and take others for leaves."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            # Only here is a number a weight: as a module's attribute, it is a setting.
            value = np.asarray(value) if isinstance(value, numbers.Number) else value
            yield from _arrays_in(value, join(prefix, key))
        return
    for keys, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Mapping)):
        path = join(prefix, *names_of(keys))
        if isinstance(leaf, Mapping):
            yield from _arrays_in(leaf, path)
        elif is_array(leaf) or _is_tensor(leaf):
            yield path, leaf
        elif hasattr(leaf, "__array__"):
            yield path, np.asarray(leaf)


def _is_tensor(value: object) -> bool:
    return isinstance(value, loaded_type("torch.Tensor") or ())


def _dtype_of(array: Any) -> np.dtype:
    if not _is_tensor(array):
        return array.dtype
    name = str(array.dtype).removeprefix("torch.")
    return jnp.dtype(name) if hasattr(jnp, name) else opaque(str(array.dtype))


def _from_torch(tensor: Any) -> np.ndarray:
    """PyTorch gives NumPy no bfloat16 or 8-bit floats, so narrow dtypes cross as integers."""
    plain = tensor.int_repr() if tensor.is_quantized else tensor.detach()
    if plain.itemsize <= 2:
        plain = plain.view(getattr(sys.modules["torch"], f"int{8 * plain.itemsize}"))
    return plain.numpy(force=True).view(_dtype_of(tensor))


def _from_msgpack(path: Location) -> Reader:
    """What `flax.serialization.to_bytes` wrote.

    Flax's own reader sets no limits, so a tiny file can make it take gigabytes.
    """
    msgpack = import_extra("msgpack", "flax", "Reading Flax's msgpack files")
    # The library makes room for a list before it has seen the items.
    unpack = functools.partial(msgpack.unpackb, strict_map_key=False, max_array_len=2048)

    def array(code: int, data: bytes) -> np.ndarray | None:
        if code not in (1, 3):  # Flax's codes for an array and for a NumPy scalar.
            return None
        shape, dtype, buffer = unpack(data)
        if not manifest.DTYPE.holds(dtype):
            return np.frombuffer(buffer, opaque(quoted(dtype)))
        return np.frombuffer(buffer, jnp.dtype(dtype)).reshape(shape)

    def joined(node: dict[Any, Any]) -> Any:
        """Flax cuts an array of over 1 GiB into chunks, since msgpack limits a value's size."""
        if "__msgpack_chunked_array__" not in node:
            return node
        data = np.concatenate([chunk.view(np.uint8) for chunk in node["chunks"].values()])
        return data.view(node["chunks"]["0"].dtype).reshape(*node["shape"].values())

    hooks = {"ext_hook": array, "object_hook": joined, "list_hook": lambda x: dict(enumerate(x))}
    with manifest.as_damage(path, "it cannot be read as msgpack"):
        tree, room = unpack(path.read_bytes(), **hooks), 2**20 + 150 * path.stat().st_size
        # The file spells a key once, but each path under it repeats it. An entry takes 500 bytes.
        costs = itertools.accumulate(len(name) + 500 for name, _ in _arrays_in(tree))
        if any(cost > room for cost in costs):
            raise ValueError("its paths would take far more memory than the file")
        return from_tree(tree)._replace(label=f"'{path}'")


def _from_npz(path: Location) -> Reader:
    """The arrays' headers are checked against the archive's size before any array is made."""
    reading = functools.partial(manifest.as_damage, path, "it cannot be read as an .npz file")
    with reading():
        source = path if isinstance(path, Path) else path.open("rb")
        archive, size = zipfile.ZipFile(source), path.stat().st_size
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        if sum(entry.compress_size for entry in entries.values()) > size:
            raise ValueError(f"its entries claim more than its {size:,} bytes")
        shapes = {name: claim for name, e in entries.items() if (claim := _npy_claim(archive, e))}
    if len(shapes) < len(entries):
        raise ValueError(
            f"'{path}' holds pickled objects or other files, which are never loaded. "
            "Save one plain array per name: np.savez(path, **{'layer/kernel': array, ...})."
        )

    def read(name: str) -> np.ndarray:
        with reading(), archive.open(entries[name]) as file:
            return npy.read_array(file, allow_pickle=False)

    return Reader(f"'{path}'", shapes, functools.partial(map, read))


def _npy_claim(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Claim | None:
    """What an entry's header says, or None if it is not a plain array."""
    name, size = repr(entry.filename), entry.file_size
    # The most bytes that one byte of an archive can stand for. NumPy writes by no other method.
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}.get(entry.compress_type)
    if ratio is None or size > entry.compress_size * ratio:
        raise ValueError(f"{name} claims {size:,} bytes, and is not compressed as by NumPy")
    with archive.open(entry) as file:
        head = io.BytesIO(file.read(10_240))  # NumPy reads no longer header.
    if not head.getvalue().startswith(npy.MAGIC_PREFIX):
        return None
    is_short = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(head)
    except MemoryError:  # How Python's parser refuses deep nesting.
        raise ValueError(f"the header of {name} nests too deep") from None
    if dtype.hasobject:
        return None
    manifest.check(list(shape), manifest.SHAPE, f"the shape of {name}")
    if (claimed := head.tell() + math.prod(shape) * dtype.itemsize) != size:
        raise ValueError(f"{name} claims {claimed:,} bytes and holds {size:,}")
    return Claim(shape, dtype)


def _from_orbax(path: Location) -> Reader:
    """The folder of one pytree. It does not matter what devices wrote it."""
    ocp = import_extra("orbax.checkpoint", "orbax", "Reading Orbax checkpoints")
    # No barriers: the others would wait at one for a process that met damage.
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    with orbax_io.reading(path, "Orbax cannot read its metadata") as folder:
        manifest.read_json(folder / _TREE_METADATA, "it")  # Orbax would parse JSON of any size.
        tree = handler.metadata(folder).tree
    shapes = {n: Claim(a.shape, a.dtype) for n, a in by_path(tree).items() if hasattr(a, "shape")}

    def read(shardings: Shardings) -> dict[str, Array]:
        def how(name: str, _: Any) -> Any:
            to = shardings.get(name)
            return ocp.ArrayRestoreArgs(sharding=to) if to else ocp.RestoreArgs(np.ndarray)

        wanted = map_by_path(lambda name, _: 0 if name in shardings else ocp.PLACEHOLDER, tree)
        args = ocp.args.PyTreeRestore(wanted, restore_args=map_by_path(how, tree))
        with orbax_io.reading(path, f"{listing(shardings, 3)} cannot be read") as folder:
            arrays = by_path(handler.restore(folder, args=args))
        return {n: jax.random.key_data(a) if is_key(a := arrays[n]) else a for n in shardings}

    return Reader(f"'{path}'", shapes, functools.partial(_in_portions, read))


def from_save(saved: Saved, averaged: bool) -> Reader:
    """The weights of our own save. If `averaged`, its average takes the place of its params."""
    stored = {name: name for name in saved.shapes if name.partition("/")[0] in FIELDS}
    stored |= {n.removeprefix("ema_"): n for n in stored if averaged and n.startswith("ema_")}
    shapes = {name: saved.shapes[at] for name, at in stored.items()}

    def read(shardings: Shardings) -> dict[str, Array]:
        wanted = {stored[name]: shapes[name].update(sharding=to) for name, to in shardings.items()}
        arrays = saved.read_to_host(wanted)
        return {name: arrays[stored[name]] for name in shardings}

    return Reader(f"'{saved.path}'", shapes, functools.partial(_in_portions, read))


def _in_portions(
    read: Callable[[Shardings], dict[str, Array]], wanted: Shardings
) -> Iterator[Array]:
    """Each call to Orbax walks its whole tree, and one call for all would hold all uncast."""
    names, count = list(wanted), len(wanted) // 16 + 1
    for portion in (names[start : start + count] for start in range(0, len(names), count)):
        yield from map(read({name: wanted[name] for name in portion}).pop, portion)


def _from_index(path: Location) -> Reader:
    """Hugging Face's `*.index.json`, with all its shards open and checked against it."""
    fetch = "huggingface_hub.snapshot_download(repo_id)"
    with manifest.blamed_on(path):
        index = manifest.read_json(path, "it")
        if not isinstance(index, dict) or "weight_map" not in index:
            raise ValueError(
                f"'{path}' is JSON without a 'weight_map', so it is no index of weights. "
                "Pass the weights' own file, such as 'model.safetensors'."
            )
        manifest.check(index, {"weight_map": {"*": str}, "metadata?": manifest.OrNull(dict)}, "it")
    places, files = index["weight_map"], dict.fromkeys(index["weight_map"].values())
    if outside := [n for n in files if PurePath(n).anchor or ".." in PurePath(n).parts]:
        raise ValueError(
            f"'{path}' names shards outside its folder, which are never read: "
            f"{listing(outside)}. Put them beside it, and give their bare names in its weight_map."
        )
    if missing := [name for name in files if not _is_file(path.parent / name)]:
        raise FileNotFoundError(
            f"'{path}' needs shards that are not in its folder: {listing(missing)}. "
            f"Put them beside it, or fetch the whole model with {fetch}."
        )
    shards, metadata = {n: _from_file(path.parent / n) for n in files}, index.get("metadata") or {}
    for shard in shards.values():
        metadata.update(shard.metadata)
    holders = {name: shards[at] for name, at in places.items() if name in shards[at].shapes}
    reader = _with_aliases(f"'{path}'", holders, metadata)
    if lacking := [name for name in places if name not in reader.shapes]:
        raise ValueError(
            f"'{path}' says that {quoted(lacking[0])} is in {quoted(places[lacking[0]])}, which "
            f"lacks it. Fetch the index and its shards from one revision, as {fetch} does."
        )
    return reader


def _is_file(path: Location) -> bool:
    """A name from a file may be one that the system refuses."""
    return os.path.isfile(path) if isinstance(path, Path) else path.is_file()


def _with_aliases(label: str, files: Mapping[str, Reader], metadata: Mapping[str, Any]) -> Reader:
    """The arrays that `files` hold, by name, and one more for each alias in `metadata`."""
    # Other metadata does not have an array's name as its value.
    texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
    aliases = {k: v for k, v in texts.items() if v in files and k not in files and k != "format"}
    stored = {name: name for name in files} | aliases

    def read(name: str) -> Array:
        return next(files[stored[name]].read({stored[name]: None}))

    shapes = {name: files[at].shapes[at] for name, at in stored.items()}
    return Reader(label, shapes, functools.partial(map, read), aliases=aliases)


_STEP = re.compile(r"(?:(?:checkpoint|ckpt|step)_)?(\d+)|checkpoint-(\d+)(?:\.safetensors)?")
_TREE_METADATA, _STEP_METADATA = "_METADATA", "_CHECKPOINT_METADATA"
_TEMPORARY, _COMMIT_FILE = ".orbax-checkpoint-tmp", "commit_success.txt"
# The files to take, from the first of these groups that has any.
_PREFERENCES = [
    ("model.safetensors", "model.safetensors.index.json"),
    ("*.safetensors.index.json",),
    ("*.msgpack.index.json",),
    ("*.safetensors", "*.npz", "*.msgpack", "checkpoint_[0-9]*"),
]
_UNREADABLE = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".h5", ".keras", ".eqx", ".gguf", ".onnx")


def find_weights(given: "stores.PathLike | Location") -> Location:
    """The file, saved folder or Orbax pytree that holds the weights. Among steps, the latest."""
    path = real = locate(given)
    # Links are kept, since in Hugging Face's cache they alone have the files' names and folder.
    if isinstance(real, Path) and (linked := Path(os.path.expanduser(str(given)))).exists():
        path = linked.absolute()
    if not path.is_dir() or is_our_folder(path):
        return path
    if (path / _TREE_METADATA).is_file():
        _require_committed(real.parent, real)  # A step's trees are its subfolders.
        return path
    entries = sorted((p for p in path.iterdir() if not p.name.startswith(".")), key=str)
    files, folders = [p for p in entries if not p.is_dir()], [p for p in entries if p.is_dir()]
    groups = ([p for p in files if any(map(PurePath(p.name).match, one))] for one in _PREFERENCES)
    found = [*next(filter(None, groups), []), *filter(_holds_a_checkpoint, folders)]
    if found and len(steps := _steps(found)) == len(found):
        return find_weights(max(steps, key=steps.__getitem__))
    # Opening a file of a kind that cannot be read says what it is.
    found = found or [p for p in files if p.suffix in _UNREADABLE]
    if len(found) == 1:
        return find_weights(found[0])
    _require_committed(real, *([] if found else folders))
    if found:
        raise ValueError(
            f"'{path}' holds several sets of weights: {listing(p.name for p in found)}. "
            "Pass the path of one."
        )
    raise ValueError(
        f"'{path}' is a folder without safetensors, .npz, msgpack or Orbax weights. It "
        f"holds: {listing(p.name for p in entries)}. Pass the path of the weights themselves."
    )


def _holds_a_checkpoint(folder: Location) -> bool:
    """Whether this is a finished save of ours or of Orbax's, which may nest its trees once."""
    if not _can_enter(folder):
        return False
    if is_our_folder(folder):
        return not is_unfinished(folder)
    has_trees = (folder / _TREE_METADATA).is_file() or _having(folder, _TREE_METADATA)
    return bool(has_trees) and not _is_uncommitted(folder)


def _can_enter(folder: Location) -> bool:
    return not isinstance(folder, Path) or os.access(folder, os.R_OK | os.X_OK)


def _having(folder: Location, name: str) -> list[Location]:
    """The subfolders that hold a file of this name."""
    inner = folder.iterdir() if _can_enter(folder) else ()
    return [p for p in inner if p.is_dir() and _can_enter(p) and (p / name).is_file()]


def _require_committed(*folders: Location) -> None:
    for folder in filter(_is_uncommitted, folders):
        raise ValueError(
            f"'{folder}' is an Orbax checkpoint that was never committed, so its arrays may be "
            "incomplete. If it is still being saved or copied, wait until that has finished. "
            "Otherwise pass the path of a committed step."
        )


def _is_uncommitted(folder: Location) -> bool:
    """Whether Orbax began this step and did not finish it.

    It writes under a temporary name, or in place and then adds a commit file. Older versions leave
    no such file after a rename, so its absence counts only beside other evidence.
    """
    if _TEMPORARY in folder.name:
        return True
    if not _can_enter(folder) or (folder / _COMMIT_FILE).exists():
        return False
    times = {}
    with contextlib.suppress(OSError, ValueError, TypeError):  # It may be absent, or half written.
        times = dict(manifest.read_json(folder / _STEP_METADATA, "it"))
    within = _having(folder, _COMMIT_FILE)
    if times.get("commit_timestamp_nsecs"):
        # A step's commit file follows its items'. A subfolder with metadata was saved by itself.
        return any(not (item / _STEP_METADATA).exists() for item in within)
    # The v1 API begins with the file named here, and writes its metadata at the end.
    if times.get("init_timestamp_nsecs") or (folder / "orbax.checkpoint").is_file():
        return True
    if within or not (own := _steps([folder])):
        return False
    # The oldest versions keep no times, which leaves the commit files of earlier steps.
    committed = _steps(_having(folder.parent, _COMMIT_FILE))
    return any(step < own[folder] for step in committed.values())


def _steps(paths: Iterable[Location]) -> dict[Location, int]:
    return {p: int(step[1] or step[2]) for p in paths if (step := _STEP.fullmatch(p.name))}
