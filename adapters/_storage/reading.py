"""Opening a save, and reading verified arrays from it."""

import errno
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adapters._core.compat import enable_x64
from adapters._core.errors import listing, suggestion, warn
from adapters._core.peers import everyone
from adapters._core.text import quoted
from adapters._storage import files, forms, manifest, model_meta, omitted, shards
from adapters._storage.buffers import fits_jax, handed_over
from adapters._storage.forms import damaged
from adapters._storage.safetensors_file import SafetensorsFile, raw_bytes

_FIX = (
    "Build the model as it was when it was saved, "
    "or take what fits with model.load_weights(path, strict=False, rename=...)."
)


def open_saved(path: files.PathLike) -> "Saved":
    """Open what `save` wrote, reading only its manifest."""
    return Saved(locate(path))


def locate(path: files.PathLike) -> Path:
    """Where the save at `path` lies."""
    target = files.resolve(path)
    if target.is_file() or target.is_dir():
        return target
    if target.exists():  # Opening a pipe would wait for ever.
        raise ValueError(f"'{target}' is a special file. Pass the path of a saved file or folder.")
    if (old := files.set_aside(target)).exists():
        warn(f"A save to '{target}' did not finish. Reading the one before it, from '{old}'.")
        return old
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(target))


class Saved:
    """An open save at `path`.

    Attributes:
        version: The version of its format.
        shapes: The shape and dtype of each array that can be read, by name.
        omitted: The frozen arrays that it leaves out. A checkpoint's can be read from its folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir() and not files.is_our_folder(path):
            raise ValueError(
                f"'{path}' is a folder that Model.save did not write. Pass the path of one save, "
                "or take another tool's weights with model.load_weights(path). "
                f"The folder holds: {listing(sorted(p.name for p in path.iterdir()))}."
            )
        if path.is_dir() and not (path / files.INDEX).is_file():
            raise damaged(path, f"{files.INDEX} is missing")
        self._file = SafetensorsFile(path / files.INDEX if path.is_dir() else path)
        self.version, self._entries, meta = manifest.decode(self._file)
        with forms.blamed_on(path):
            model_meta.check(meta, self._entries)
            left_out = meta.get("omitted", {"file": None, "arrays": {}})
            self.omitted = {name: manifest.entry_of(e) for name, e in left_out["arrays"].items()}
        self.meta: dict[str, Any] = model_meta.Meta(meta, path)
        self._frozen_file = left_out["file"] and path.parent / omitted.FOLDER / left_out["file"]
        beside = self.omitted if self._frozen_file and self._frozen_file.exists() else {}
        self.shapes = {name: entry.struct() for name, entry in (beside | self._entries).items()}
        if not path.is_dir() and any(entry.orbax for entry in self._entries.values()):
            raise ValueError(f"'{path}' is one part of a saved folder. Pass the folder's path.")

    def read(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Return verified JAX arrays, or NumPy ones for 64-bit dtypes that JAX would round.

        All processes must call this if a wanted sharding spans them or an array was saved split.
        """
        return self._read(wanted, _place)

    def read_to_host(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Like `read`, but with NumPy arrays wherever no sharding is asked for."""
        return self._read(wanted, lambda data, to: data if to is None else _place(data, to))

    def omitted_among(self, own: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The omitted arrays that are among a model's `own`. Raises if another cannot be read."""
        entries = {entry.path: entry for entry in self.omitted.values()}
        same = {
            n for n, entry in entries.items() if n in own and omitted.is_described(own[n], entry)
        }
        lost = [n for n, e in self.omitted.items() if e.path not in same and n not in self.shapes]
        if lost:
            cause = "was saved with trainable_only=True"
            if self._frozen_file:
                cause = f"keeps its frozen weights in '{self._frozen_file}', which is missing"
            paths = dict.fromkeys(self.omitted[name].path.partition("/")[2] for name in lost)
            raise ValueError(
                f"'{self.path}' {cause}, and this model's frozen weights are not those that it was "
                f"trained on: their checksums differ at {listing(paths, 5)}. Give the model those "
                "first, with model.load_weights."
            )
        return {name: own[entry.path] for name, entry in self.omitted.items() if entry.path in same}

    def verify(self) -> None:
        """Check every checksum without gathering split arrays. All processes must call this."""
        split = {e.path: shards.spread(tuple(e.shape)) for e in self._entries.values() if e.orbax}

        def check_file() -> None:
            for name in self._file.slots:
                self._from_file(name)

        everyone().on_first(check_file)
        self._from_shards(split)

    def _read(
        self, wanted: Mapping[str, jax.ShapeDtypeStruct], place: Callable[[np.ndarray, Any], Any]
    ) -> dict[str, Any]:
        self._check(wanted)
        elsewhere = {name: self.omitted[name].path for name in wanted if name not in self._entries}
        arrays = self._read_own({n: s for n, s in wanted.items() if n not in elsewhere}, place)
        if elsewhere:
            file = Saved(self._frozen_file)
            frozen = file._read({path: wanted[n] for n, path in elsewhere.items()}, place)
            arrays |= {name: frozen[path] for name, path in elsewhere.items()}
        return {name: arrays[name] for name in wanted}

    def _read_own(
        self, wanted: Mapping[str, jax.ShapeDtypeStruct], place: Callable[[np.ndarray, Any], Any]
    ) -> dict[str, Any]:
        to = {name: getattr(struct, "sharding", None) for name, struct in wanted.items()}
        collective = any(s is not None and not s.is_fully_addressable for s in to.values())
        run = everyone().on_all if collective else lambda step: step()
        split = {name: to[name] for name in wanted if self._entries[name].orbax}
        whole = [name for name in wanted if name not in split]
        arrays = run(lambda: {name: place(self._from_file(name), to[name]) for name in whole})
        for name, data in self._from_shards(split).items():
            arrays[name] = place(data, to[name]) if isinstance(data, np.ndarray) else data
        for name in wanted:
            if impl := self._entries[name].key_impl:
                arrays[name] = jax.random.wrap_key_data(arrays[name], impl=impl)
        return arrays

    def _check(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        if missing := [name for name in wanted if name not in self.shapes]:
            others = [name for name in self.shapes if name not in wanted]
            raise ValueError(
                f"'{self.path}' lacks {listing(missing)}.{suggestion(missing[0], others)} "
                f"Its other arrays are: {listing(others)}. {_FIX}"
            )
        for name, struct in wanted.items():
            held = self.shapes[name]
            if held.shape != tuple(struct.shape) or held.dtype != struct.dtype:
                raise ValueError(
                    f"'{self.path}' holds {quoted(name)} with shape {held.shape} and dtype "
                    f"{held.dtype}, but the model needs shape {tuple(struct.shape)} and dtype "
                    f"{struct.dtype}. {_FIX}"
                )

    def _from_file(self, name: str) -> np.ndarray:
        data, struct = raw_bytes(self._file.read(name)), self._entries[name].data_struct()
        self._compare(name, manifest.crc(data))
        return data.view(struct.dtype).reshape(struct.shape)

    def _from_shards(self, to: Mapping[str, Any]) -> dict[str, Any]:
        if not to:
            return {}
        aliases, wanted = {name: str(self._entries[name].orbax) for name in to}, {}
        for name, alias in aliases.items():
            struct = self._entries[name].data_struct()
            sharding = to[name] if fits_jax(struct.dtype) else None
            wanted[alias] = jax.ShapeDtypeStruct(struct.shape, struct.dtype, sharding=sharding)
        # Orbax numbers its operations, so a process that read alone would fall out of step.
        loaded = everyone().on_all(lambda: shards.read(self.path / files.SHARDS, wanted))
        for name, alias in aliases.items():
            if loaded[alias].shape != wanted[alias].shape:
                raise damaged(self.path, f"the array {quoted(name)} is not of the shape it claims")
            with enable_x64(jax.config.read("jax_enable_x64") or not fits_jax(wanted[alias].dtype)):
                self._compare(name, shards.checksum(shards.survey(loaded[alias])))
        return {name: loaded[alias] for name, alias in aliases.items()}

    def _compare(self, name: str, checksum: str) -> None:
        if checksum != self._entries[name].checksum:
            raise damaged(self.path, f"the array {quoted(name)} does not match its checksum")


def _place(data: np.ndarray, sharding: Any) -> Any:
    return handed_over(data, sharding) if fits_jax(data.dtype) else data
