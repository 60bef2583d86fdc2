"""A folder of numbered checkpoints that one run owns."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from adapters._core.errors import DamagedFileError, NonFiniteError, check_count, listing, warn
from adapters._core.peers import everyone
from adapters._storage import files, forms, manifest, omitted
from adapters._storage.frozen_files import FrozenFile, remove_others
from adapters._storage.held_folder import HeldFolder, probe
from adapters._storage.other_tools import identify
from adapters._storage.reading import Saved
from adapters._storage.safetensors_file import SafetensorsFile
from adapters._storage.writing import Named, Snapshot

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
        directory: files.PathLike,
        keep: int = 3,
        *,
        meta: forms.Form = dict,
        is_split: Callable[[], bool] = lambda: False,
        only_finite: bool = True,
    ) -> None:
        self.directory = files.resolve(directory)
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
        names = everyone().on_first(self._checkpoints)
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
            arrays, more = omitted.left_out(arrays, self._frozen.entries, self._frozen.name)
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

        if self._only_finite and (spoiled := everyone().on_first(nonfinite)):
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
        earlier = everyone().on_first(self._numbered)
        number = 1 + max([self._number, *earlier.values()])
        name = f"checkpoint-{number:06d}" + ("" if snapshot.is_folder else ".safetensors")
        if self._frozen:
            self._frozen.write()
        latest = self.directory / max(earlier, key=earlier.__getitem__) if earlier else None
        with files.explained(self.directory / name):
            snapshot.write(self.directory / name, like=latest)
        if self._whole or self._folder.was_lost:
            self._has_lost_some |= everyone().on_first(self._checkpoints) == [name]
        self._number, self._whole[name] = number, True
        surplus = self._surplus(self._keep) if prunes else []
        everyone().on_first(lambda: self._remove(surplus))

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
        ours = [path.name for path in paths if path.is_file() or files.is_our_folder(path)]
        return sorted(ours, key=numbers.__getitem__, reverse=True)

    def _open(self, name: str) -> Saved:
        path = self.directory / name
        if path.is_file() and (identify(path) or not manifest.has_manifest(SafetensorsFile(path))):
            raise forms.damaged(path, "it has no manifest")
        saved = Saved(path)
        with forms.blamed_on(path):
            forms.check(dict(saved.meta), self._meta_form, "its meta")
        return saved

    def _verified(self, name: str) -> Saved:
        saved = everyone().on_all(lambda: self._open(name))
        saved.verify()
        return saved

    def _surplus(self, keep: int) -> list[str]:
        """The checkpoints that are older than the newest `keep` whole ones."""
        names = everyone().on_first(self._checkpoints)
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
                files.remove(path)
        if names and (self.directory / omitted.FOLDER).is_dir():
            # A checkpoint that does not open may need any frozen file, so then all of them stay.
            with contextlib.suppress(ValueError, OSError):
                kept = [self._open(name).meta.get("omitted", {}) for name in self._checkpoints()]
                remove_others(self.directory, [one.get("file") for one in kept])


def _is_weight(name: str) -> bool:
    return name.partition("/")[0] in ("params", "ema_params")
