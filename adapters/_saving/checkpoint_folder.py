"""A folder of numbered checkpoints that one run owns."""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from adapters._core.devices import all_processes
from adapters._core.errors import DamagedFileError, NonFiniteError, check_count, listing, warn
from adapters._saving import archive, atomic, manifest, orbax_io, schema
from adapters._saving.archive import Named, Saved, Snapshot
from adapters._saving.atomic import Lock
from adapters._saving.file_kinds import identify
from adapters._saving.safetensors_io import SafetensorsFile
from adapters._saving.shared_files import FrozenFile, remove_others

_LOCK = ".adapters.lock"
_ATTEMPTS = 3
_NEEDS = (
    "A checkpoint folder must be writable, have room, and allow writing out of order, fsync and "
    "renaming, which some mounts of object stores do not. Pass a checkpoint_dir that does, such "
    "as one on a local disk."
)


def probe(directory: Path, is_split: bool) -> None:
    """Raise if checkpoints cannot be written here, by writing a tiny one and deleting it."""
    ones = np.ones(jax.device_count(), np.float32)
    array = (
        jax.make_array_from_callback(ones.shape, orbax_io.spread(ones.shape), ones.__getitem__)
        if is_split
        else ones
    )
    snapshot, stage = Snapshot({"probe": array}, {}), atomic.staged(directory / ".adapters-probe")
    with atomic.explained(directory, _NEEDS), contextlib.ExitStack() as stack:
        snapshot.write(Path(all_processes().on_first(lambda: str(stack.enter_context(stage)))))


class HeldFolder:
    """Inside a `with` block, the first process holds the folder's lock. All make the same calls.

    Where there are no locks, each write signs the lock's file. A run that finds another's signature
    there stops, before it can delete that run's checkpoints.

    Attributes:
        was_lost: Whether the lock has had to be taken again.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self.was_lost = directory, False
        self._lock: Lock | None = None
        self._signature: bytes | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.push(self)
            all_processes().on_first(self._acquire)
            stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()

    def run(self, write: Callable[[], None]) -> None:
        """Call `write`. If the folder vanishes before or during that, make it and call again."""
        peers = all_processes()
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not peers.on_first(self._is_held):
                    self.was_lost = True
                    peers.on_first(self._acquire)
                peers.on_first(self._sign)
                write()
            except (OSError, ValueError) as error:
                # A deletion that is under way may reach the save before it reaches the lock.
                is_missing = any(peers.gather(isinstance(error, FileNotFoundError)))
                if not attempts_left or (not is_missing and peers.on_first(self._is_held)):
                    raise
            else:
                if peers.on_first(self._is_held):
                    return

    def _acquire(self) -> None:
        """Make the folder and lock it."""
        self._release()
        with atomic.explained(self._directory):
            atomic.make_folder(self._directory)
            try:
                self._lock = Lock(self._directory / _LOCK)
            except BlockingIOError:
                raise self._in_use() from None
            if not self._lock.enforced:
                self._signature = (self._directory / _LOCK).read_bytes()

    def _sign(self) -> None:
        if self._signature is None:
            return
        with (self._directory / _LOCK).open("r+b") as file:
            if file.read() != self._signature:
                raise self._in_use()
            file.seek(0)
            file.write(signature := secrets.token_bytes(16))
            file.truncate()
        self._signature = signature

    def _in_use(self) -> RuntimeError:
        return RuntimeError(
            f"The checkpoint folder '{self._directory}' is in use by a live run. "
            "Stop that run, or pass another checkpoint_dir."
        )

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _is_held(self) -> bool:
        return self._lock is not None and self._lock.is_in_place()


_NAME = re.compile(r"checkpoint-([0-9]{6,})(\.safetensors)?")


class CheckpointFolder:
    """Writes checkpoints in the background, inside a `with` block, and keeps the newest whole ones.

    With several processes, all of them must make the same calls.

    Args:
        meta: The form that a checkpoint's `meta` must have, or else it counts as damaged.
        is_split: Tells, on entering, whether some of the arrays to come are split across devices.
        only_finite: Whether to refuse weights that are not finite.
    """

    def __init__(
        self,
        directory: atomic.PathLike,
        keep: int = 3,
        *,
        meta: schema.Schema = dict,
        is_split: Callable[[], bool] = lambda: False,
        only_finite: bool = True,
    ) -> None:
        self.directory = atomic.resolve(directory)
        self._keep, self._meta_form, self._is_split = check_count("keep", keep), meta, is_split
        self._folder, self._entered = HeldFolder(self.directory), contextlib.ExitStack()
        self._writer: ThreadPoolExecutor | None = None
        self._pending: Future[str | None] | None = None
        self._whole: dict[str, bool] = {}  # For each checkpoint seen so far, whether it is whole.
        self._number, self._has_lost_some, self._only_finite = 0, False, only_finite
        self._frozen: FrozenFile | None = None

    def __enter__(self) -> Self:
        probe(self.directory, self._is_split())
        self._entered.enter_context(self._folder)
        writer = ThreadPoolExecutor(1, thread_name_prefix="adapters-checkpoint")
        self._writer, self._whole = self._entered.enter_context(writer), {}
        return self

    def __exit__(self, *exception: object) -> None:
        with self._entered:
            self._writer = None
            self.wait()

    def latest(self) -> Saved | None:
        """Return the newest whole checkpoint, or None if the folder has no checkpoints."""
        self.wait()
        names = all_processes().on_first(self._checkpoints)
        for name in names:
            try:
                saved = self._verified(name)
            except DamagedFileError as error:
                self._whole[name] = False
                warn(f"Passing over the checkpoint {name!r}. {error}")
            else:
                self._whole[name] = True
                return saved
        if names:
            raise DamagedFileError(
                f"Every checkpoint in '{self.directory}' is damaged: {listing(names)}. "
                "Restore one from a copy. To start afresh, delete them or pass another folder."
            )
        return None

    def peek(self) -> dict[str, Any]:
        """Return the newest readable `meta`, or nothing. Needs no lock, and reads no array."""
        for name in self._checkpoints():
            with contextlib.suppress(ValueError, OSError):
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
        if self._writer is None:
            raise RuntimeError("Write checkpoints inside `with CheckpointFolder(...) as folder:`.")
        self.wait()
        frozen_arrays = {name: arrays[name] for name in frozen}
        if not (self._frozen and self._frozen.holds(frozen_arrays)):
            self._frozen = FrozenFile(self.directory, frozen_arrays) if frozen_arrays else None
        if self._frozen:
            arrays, more = archive.left_out(arrays, self._frozen.entries, self._frozen.name)
            meta = meta | more
        snapshot = Snapshot(arrays, meta)
        weights = [name for name in arrays if _is_weight(name) and name not in infinite]
        if snapshot.is_folder:
            if warning := self._write(snapshot, weights, prunes):
                warn(warning)
            return
        if any((self.directory / n).is_dir() for n in self._checkpoints() if n not in self._whole):
            # Verifying a folder computes on the devices, which only this thread may do.
            self._surplus(self._keep - 1)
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

    def _write(self, snapshot: Snapshot, weights: list[str], prunes: bool) -> str | None:
        """Write and prune. Return a warning, if there is one to give."""

        def nonfinite() -> list[str]:
            return [name for name in weights if snapshot.holds_nonfinite(name)]

        if self._only_finite and (spoiled := all_processes().on_first(nonfinite)):
            raise NonFiniteError(
                f"No checkpoint was written, because {listing(spoiled, 5)} held values that are "
                f"not finite. The earlier checkpoints in '{self.directory}' are kept."
            )
        was_intact = not self._has_lost_some
        self._folder.run(lambda: self._add(snapshot, prunes))
        if was_intact and self._has_lost_some:
            return (
                f"The checkpoint folder '{self.directory}' was deleted or emptied during the run, "
                "so its earlier checkpoints are gone. The run goes on, and has written a new one."
            )
        return None

    def _add(self, snapshot: Snapshot, prunes: bool) -> None:
        # Numbers go on after a deletion, so that no name stands for two checkpoints.
        earlier = all_processes().on_first(self._numbered)
        number = 1 + max([self._number, *earlier.values()])
        name = f"checkpoint-{number:06d}" + ("" if snapshot.is_folder else ".safetensors")
        if self._frozen:
            self._frozen.write()
        latest = self.directory / max(earlier, key=earlier.__getitem__) if earlier else None
        with atomic.explained(self.directory / name):
            snapshot.write(self.directory / name, like=latest)
        if self._whole or self._folder.was_lost:
            self._has_lost_some |= all_processes().on_first(self._checkpoints) == [name]
        self._number, self._whole[name] = number, True
        surplus = self._surplus(self._keep) if prunes else []
        all_processes().on_first(lambda: self._remove(surplus))

    def _numbered(self) -> dict[str, int]:
        try:
            found = map(_NAME.fullmatch, os.listdir(self.directory))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {match[0]: int(match[1]) for match in found if match}

    def _checkpoints(self) -> list[str]:
        """The names of our checkpoints, whole or not, newest first."""
        numbers = self._numbered()
        paths = (self.directory / name for name in numbers)
        ours = [path.name for path in paths if path.is_file() or atomic.is_our_folder(path)]
        return sorted(ours, key=numbers.__getitem__, reverse=True)

    def _open(self, name: str) -> Saved:
        path = self.directory / name
        if path.is_file() and (identify(path) or not manifest.has_manifest(SafetensorsFile(path))):
            raise schema.damaged(path, "it has no manifest")
        saved = Saved(path)
        with schema.blamed_on(path):
            schema.check_schema(dict(saved.meta), self._meta_form, "its meta")
        return saved

    def _verified(self, name: str) -> Saved:
        saved = all_processes().on_all(lambda: self._open(name))
        saved.verify()
        return saved

    def _surplus(self, keep: int) -> list[str]:
        """The checkpoints that are older than the newest `keep` whole ones."""
        names = all_processes().on_first(self._checkpoints)
        while names and keep:
            name = names.pop(0)
            if name not in self._whole:
                try:
                    self._verified(name)
                except (ValueError, OSError, ImportError):
                    self._whole[name] = False
            keep -= self._whole.setdefault(name, True)
        return names

    def _remove(self, names: list[str]) -> None:
        for path in (self.directory / name for name in names):
            if not path.is_symlink() and (path.is_dir() or manifest.opens_like_ours(path)):
                atomic.remove(path)
        if names and (self.directory / archive.FOLDER).is_dir():
            # A checkpoint that does not open may need any frozen file, so then all of them stay.
            with contextlib.suppress(ValueError, OSError):
                kept = [self._open(name).meta.get("omitted", {}) for name in self._checkpoints()]
                remove_others(self.directory, [one.get("file") for one in kept])


def _is_weight(name: str) -> bool:
    return name.partition("/")[0] in ("params", "ema_params")
