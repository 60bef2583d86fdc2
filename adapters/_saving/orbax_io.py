"""Reading through Orbax: other tools' checkpoints, and our own shards from before version 3."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adapters._core.errors import import_extra
from adapters._saving import manifest
from adapters._saving.stores import on_disk
from adapters._saving.stores.base import ORBAX, Location


def orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax", "Reading a folder that Orbax wrote")


def read(folder: Location, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """A saved folder's split arrays, unverified: on their shardings, or else as NumPy arrays."""
    context = orbax().v1.Context()
    context.pytree.loading.partial_load = True
    # No barriers: at one of Orbax's, the others would wait for a process that met damage.
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    on_host = {n: np.broadcast_to(np.zeros((), s.dtype), s.shape) for n, s in wanted.items()}
    like = {name: struct if struct.sharding else on_host[name] for name, struct in wanted.items()}
    with reading(folder, "Orbax cannot read its arrays") as path, context:
        return orbax().v1.load(path / ORBAX, like)


@contextlib.contextmanager
def reading(folder: Location, failure: str) -> Iterator[Path]:
    """Give the path by which Orbax can read in a folder, and blame the folder for its errors."""
    with _plain_path(on_disk(folder)) as path, manifest.as_damage(folder, failure):
        try:
            yield path
        except Exception as error:  # TensorStore reports the system's errors as text.
            if found := re.search(r"os_error_code='(\d+)'", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) from error
            raise


@contextlib.contextmanager
def _plain_path(folder: Path) -> Iterator[Path]:
    """Orbax reads some characters of a path as patterns, so it gets to such a path by a link."""
    if re.fullmatch(r"[\w/. =,+@~()-]+", str(folder), re.ASCII):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "link")).symlink_to(folder, target_is_directory=True)
        yield link
