"""A folder that one run owns: its lock, its checkpoints, and the files that these share."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from adapters._core.devices import all_processes
from adapters._core.errors import DamagedFileError, NonFiniteError, listing, warn
from adapters._saving import archive, file_kinds, manifest, shards, stores
from adapters._saving.archive import FROZEN_FOLDER, Named, Saved, Snapshot
from adapters._saving.manifest import Schema, pack, unpack
from adapters._saving.safetensors_io import SafetensorsFile, to_devices
from adapters._saving.stores.base import Location, explained, is_our_folder, is_unfinished

_KEEP, _ATTEMPTS = 3, 3
_NAME = re.compile(r"checkpoint-([0-9]{6,})(\.safetensors)?")
_HISTORY_FOLDER = "adapters.history"
_NEEDS = (
    "A checkpoint folder must be writable, have room, and allow fsync and renaming, which some "
    "mounts of buckets do not. Pass a checkpoint_dir that does, or the bucket's own address."
)


class CheckpointFolder:
    """Writes checkpoints in the background, while it is `held`, and keeps the newest whole ones.

    With several processes, all of them must make the same calls, and the first holds the lock.

    Args:
        meta: The schema that a checkpoint's `meta` must fit, or else it counts as damaged.
        is_split: Tells, on entering, whether some of the arrays to come are split across devices.
        only_finite: Whether to refuse weights that are not finite.
    """

    def __init__(
        self,
        directory: stores.PathLike,
        *,
        meta: Schema,
        is_split: Callable[[], bool],
        only_finite: bool,
    ) -> None:
        self.directory = stores.resolve(directory)
        self._meta, self._is_split, self._only_finite = meta, is_split, only_finite
        self._store, self._processes = stores.store_of(self.directory), all_processes()
        self._lock = self._store.lock(self.directory, ["", FROZEN_FOLDER, _HISTORY_FOLDER])
        self._pending: Future[str | None] | None = None
        self._whole: dict[str, bool] = {}  # For each checkpoint seen so far, whether it is whole.
        self._number, self._has_lost_lock, self._has_lost_some = 0, False, False
        self._frozen: FrozenFile | None = None

    @contextlib.contextmanager
    def held(self, note: Callable[[str], None]) -> Iterator[Self]:
        """Lock the folder and try it out. A wait for the lock is announced through `note`."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._lock.release)
            self._processes.on_first(lambda: self._acquire(note))
            self._probe()
            self._writer = stack.enter_context(ThreadPoolExecutor(1, "adapters-checkpoint"))
            stack.callback(self.wait)
            yield self

    def latest(self) -> Saved | None:
        """Return the newest whole checkpoint, or None if the folder has no checkpoints."""
        self.wait()
        names = self._processes.on_first(self._checkpoints)
        for name in names:
            try:
                return self._verified(name)
            except DamagedFileError as error:
                warn(f"Passing over the checkpoint {name!r}. {error}")
        if names:
            raise DamagedFileError(
                f"Every checkpoint in '{self.directory}' is damaged: {listing(names)}. "
                "Restore one from a copy. To start afresh, delete them or pass another folder."
            )
        return None

    def peek(self) -> dict[str, Any]:
        """Return the newest readable `meta`, or nothing. Needs no lock, and reads no array."""
        for name in self._checkpoints():
            with contextlib.suppress(ValueError, FileNotFoundError, PermissionError):
                return self._open(name).meta
        return {}

    def write(
        self,
        arrays: Named,
        meta: dict[str, Any],
        infinite: Collection[str] = (),
        frozen: Collection[str] = (),
        prunes: bool = True,
    ) -> None:
        """Start writing the next checkpoint, once the one before is done.

        A file is written in the background, from a copy on the host. A folder is written now,
        since its arrays would have to stay on the devices. Weights named in `infinite` may rightly
        be so, as an attention mask is. Those in `frozen` are written once a run. Unless it
        `prunes`, this checkpoint pushes out no other.
        """
        self.wait()
        frozen_arrays = {name: arrays[name] for name in frozen}
        if not (self._frozen and self._frozen.holds(frozen_arrays)):
            self._frozen = FrozenFile(self.directory, frozen_arrays) if frozen_arrays else None
        if self._frozen:
            arrays, omitted = archive.omit(arrays, self._frozen.entries, self._frozen.name)
            meta = {**meta, **omitted}
        snapshot = Snapshot(arrays, meta)
        weights = [name for name in arrays if name.partition("/")[0] in ("params", "ema_params")]
        weights = [name for name in weights if self._only_finite and name not in infinite]
        if snapshot.is_folder:
            if warning := self._write(snapshot, weights, prunes):
                warn(warning)
            return
        if any((self.directory / n).is_dir() for n in self._checkpoints() if n not in self._whole):
            # Verifying an older version's folder computes on the devices, as only this thread may.
            self._surplus(_KEEP - 1)
        snapshot.leave_devices()
        self._pending = self._writer.submit(self._write, snapshot, weights, prunes)

    def wait(self) -> None:
        """Wait for the write in flight, and raise its error if it failed."""
        if (pending := self._pending) is None:
            return
        pending.exception()  # An interrupt here leaves the write pending, to be awaited again.
        self._pending = None
        if warning := pending.result():
            warn(warning)

    def put(self, snapshot: Snapshot, path: Location, like: "Location | None" = None) -> None:
        """Write a file in this folder, unless another run takes the folder before that is done."""
        with explained(path):
            snapshot.write(path, like, self._lock.confirm)

    def _acquire(self, note: Callable[[str], None]) -> None:
        with self._explained():
            self._lock.acquire(note)

    def _probe(self) -> None:
        """Raise if checkpoints cannot be written here, by writing a tiny one and deleting it."""
        path, ones = self.directory / ".adapters-probe", np.ones(jax.device_count(), np.float32)
        array = to_devices(ones, shards.spread(ones.shape)) if self._is_split() else ones
        with self._explained():
            Snapshot({"probe": array}, {}).write(path)
            self._processes.on_first(lambda: self._store.remove(path))

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(self.directory, _NEEDS if isinstance(self.directory, Path) else "")

    def _write(self, snapshot: Snapshot, weights: list[str], prunes: bool) -> str | None:
        """Write and prune. Return a warning, if there is one to give."""
        own = self._processes.on_all(lambda: list(filter(snapshot.holds_nonfinite, weights)))
        if spoiled := dict.fromkeys(name for each in self._processes.gather(own) for name in each):
            raise NonFiniteError(
                f"No checkpoint was written, because {listing(spoiled, 5)} held values that are "
                f"not finite. The earlier checkpoints in '{self.directory}' are kept."
            )
        was_intact = not self._has_lost_some
        self._while_locked(lambda: self._add(snapshot, prunes))
        if was_intact and self._has_lost_some:
            return (
                f"The checkpoint folder '{self.directory}' was deleted or emptied during the run, "
                "so its earlier checkpoints are gone. The run goes on, and has written a new one."
            )
        return None

    def _while_locked(self, write: Callable[[], None]) -> None:
        """Call `write`. If the folder vanishes before or during that, make it and call again."""
        on_first, lock = self._processes.on_first, self._lock
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not on_first(lock.is_in_place):
                    self._has_lost_lock = True
                    on_first(lambda: self._acquire(lambda note: None))
                on_first(lock.confirm)
                write()
            except (OSError, ValueError) as error:
                # A deletion that is under way may reach the save before it reaches the lock.
                is_missing = any(self._processes.gather(isinstance(error, FileNotFoundError)))
                if not attempts_left or (not is_missing and on_first(lock.is_in_place)):
                    raise
            else:
                if on_first(lock.is_in_place):
                    return

    def _add(self, snapshot: Snapshot, prunes: bool) -> None:
        # Numbers go on after a deletion, so that no name stands for two checkpoints.
        earlier = self._processes.on_first(lambda: {p.name: n for p, n in self._numbered().items()})
        number = 1 + max([self._number, *earlier.values()])
        name = f"checkpoint-{number:06d}" + ("" if snapshot.is_folder else ".safetensors")
        if self._frozen:
            self._frozen.write(self.put)
        latest = self.directory / max(earlier, key=earlier.__getitem__) if earlier else None
        self.put(snapshot, self.directory / name, like=latest)
        if self._whole or self._has_lost_lock:
            self._has_lost_some |= self._processes.on_first(self._checkpoints) == [name]
        self._number, self._whole[name] = number, True
        surplus = self._surplus(_KEEP) if prunes else []
        self._processes.on_first(lambda: self._remove(surplus))

    def _numbered(self) -> dict[Location, int]:
        found = {path: _NAME.fullmatch(path.name) for path in _entries(self.directory)}
        return {path: int(match[1]) for path, match in found.items() if match}

    def _checkpoints(self) -> list[str]:
        """The names of our checkpoints, whole or damaged, newest first."""
        numbers = self._numbered()
        ours = {path for path in numbers if path.name in self._whole or path.is_file()}
        ours |= {p for p in numbers.keys() - ours if is_our_folder(p) and not is_unfinished(p)}
        return [path.name for path in sorted(ours, key=numbers.__getitem__, reverse=True)]

    def _open(self, name: str) -> Saved:
        path = self.directory / name
        if path.is_file() and not manifest.is_in(SafetensorsFile(path).metadata):
            raise manifest.damaged(path, "it has no manifest")
        return Saved(path, self._meta)

    def _verified(self, name: str) -> Saved:
        self._whole[name] = False
        saved = self._processes.on_all(lambda: self._open(name))
        saved.verify()
        self._whole[name] = True
        return saved

    def _surplus(self, keep: int) -> list[str]:
        """The checkpoints that are older than the newest `keep` whole ones."""
        names = self._processes.on_first(self._checkpoints)
        while names and keep:
            if (name := names.pop(0)) not in self._whole:
                with contextlib.suppress(ValueError, OSError, ImportError):
                    self._verified(name)
            keep -= self._whole[name]
        return names

    def _remove(self, names: list[str]) -> None:
        """Delete these checkpoints and the frozen files that only they needed, and nothing else."""
        for path in (self.directory / name for name in names):
            if not path.is_symlink() and (path.is_dir() or file_kinds.opens_like_ours(path)):
                self._store.remove(path)
        if not (names and (frozen := _entries(self.directory / FROZEN_FOLDER))):
            return
        # A checkpoint that does not open may need any frozen file, so then all of them stay.
        with contextlib.suppress(ValueError, OSError):
            kept = [self._open(name).meta for name in self._checkpoints()]
            needed = {meta["omitted"]["file"] for meta in kept if "omitted" in meta}
            for path in (path for path in frozen if path.name not in needed):
                if manifest.FROZEN_FILE.holds(path.name) and not path.is_symlink():
                    self._store.remove(path)


def _entries(folder: Location) -> list[Location]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


class FrozenFile:
    """Frozen arrays, written once for all checkpoints, under a `name` that their values decide.

    Make it on the thread that may compute on the devices. With several processes, all must.
    """

    def __init__(self, directory: Location, arrays: Mapping[str, jax.Array]) -> None:
        self._arrays, self._snapshot = dict(arrays), Snapshot(arrays, {})
        self.entries = {n: archive.describe(n, a) for n, a in arrays.items()}
        self.name = archive.digest(self.entries) + ".safetensors" * (not self._snapshot.is_folder)
        self._path = directory / FROZEN_FOLDER / self.name
        self._is_sound = False
        with contextlib.suppress(ValueError, OSError):  # One that is damaged is written again.
            all_processes().on_all(lambda: Saved(self._path)).verify()
            self._is_sound = True

    def holds(self, arrays: Mapping[str, jax.Array]) -> bool:
        """Whether these are the very same arrays."""
        own = self._arrays
        return arrays.keys() == own.keys() and all(a is own[name] for name, a in arrays.items())

    def write(self, put: Callable[[Snapshot, Location], None]) -> None:
        """Write the file, unless a sound one is there."""
        if not (self._is_sound and all_processes().on_first(self._path.exists)):
            put(self._snapshot, self._path)
            self._is_sound = True


Part = dict[str, Any]
"""Consecutive epochs, in the form of `History.get_state`."""

_PART: Schema = {"epoch": list, "series": [{"epochs": list, "values": list}]}
_LISTS = ("epochs", "values")
_PAGE_EPOCHS = 32
_PAGE_BYTES = 2**18


class Pages:
    """The pages of the run's history number `which`. Those from `first` up to `stop` are in use.

    The `kind` "history" holds its epochs, and "step" its logs, with steps in the place of epochs.
    """

    def __init__(
        self, folder: CheckpointFolder, kind: str, which: int, first: int = 0, stop: int = 0
    ) -> None:
        self._put, self._folder = folder.put, folder.directory / _HISTORY_FOLDER
        self._name = f"{which}-steps" if kind == "step" else str(which)
        self.first, self.stop = first, stop
        self._epochs = 0  # How many the pages hold, and how many values of each key.
        self._values: dict[str, int] = {}

    def rest_of(self, history: Part) -> Part:
        """The part of the history that no page holds. If that is large, write it as a new page."""
        last_page = self._path(self.stop - 1)
        if self.first < self.stop and not all_processes().on_first(last_page.exists):
            self._start_again()
        rest = self._unwritten(history)
        arrays = jax.tree.leaves([one["values"] for one in rest["series"]])
        size = sum(getattr(value, "nbytes", 0) for value in arrays)
        if len(rest["epoch"]) < _PAGE_EPOCHS and size < _PAGE_BYTES:
            return rest
        packed, named = pack(rest, "history")
        try:
            self._put(Snapshot(named, {"history": packed}), self._path(self.stop))
        except OSError:  # The checkpoint takes it all, and says if the folder is at fault.
            return rest
        self.stop += 1
        self._count(rest)
        return self._unwritten(history)

    def completed(self, rest: Part) -> Part:
        """The whole history: the pages, then a checkpoint's `rest`. A lost page only warns."""
        parts: list[Part] = []
        for number in reversed(range(self.first, self.stop)):
            try:
                saved = Saved(self._path(number), {"history": dict})
                page = unpack(saved.meta["history"], saved.read(saved.shapes))
                manifest.check(page, _PART, "its history")
            except ConnectionError:  # The page is not lost.
                raise
            except (OSError, ValueError) as error:
                warn(f"The history lacks some earlier epochs; training is not affected. {error}")
                self._start_again()
                break
            self._count(page)
            parts.insert(0, page)
        return _joined([*parts, rest])

    def _start_again(self) -> None:
        """Forget the pages. New ones get new numbers, as an older checkpoint may name these."""
        self.first, self._epochs, self._values = self.stop, 0, {}

    def _count(self, page: Part) -> None:
        self._epochs += len(page["epoch"])
        for one in page["series"]:
            self._values[one["key"]] = self._values.get(one["key"], 0) + len(one["values"])

    def _unwritten(self, history: Part) -> Part:
        series = [
            one | {name: one[name][self._values.get(one["key"], 0) :] for name in _LISTS}
            for one in history["series"]
        ]
        return history | {"epoch": history["epoch"][self._epochs :], "series": series}

    def _path(self, number: int) -> Location:
        return self._folder / f"{self._name}-{number:06d}.safetensors"


def is_history(state: dict[str, Any]) -> bool:
    """Whether this is the state of our `History`, and not of another class of that name."""
    return state.keys() - {"steps"} == {"epoch", "series"}


def _joined(parts: list[Part]) -> Part:
    series: dict[str, dict[str, Any]] = {}
    for one in (one for part in parts for one in part["series"]):
        whole = series.setdefault(one["key"], {"key": one["key"], "epochs": [], "values": []})
        for name in _LISTS:
            whole[name] += one[name]
    epochs = [epoch for part in parts for epoch in part["epoch"]]
    return {"epoch": epochs, "series": list(series.values())}
