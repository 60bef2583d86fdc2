"""Arrays that are split across devices: their checksums, and their way through Orbax."""

import contextlib
import math
import os
import re
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from adapters._core.devices import Processes, SingleProcess, all_processes
from adapters._core.errors import import_extra
from adapters._saving import atomic, manifest

_SEEDS = (0x9E3779B9, 0x7F4A7C15)


def to_host(array: Any) -> np.ndarray:
    """The values of an array that is not split."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    return np.asarray(array.addressable_data(0) if isinstance(array, jax.Array) else array)


@jax.jit
def survey(array: jax.Array) -> tuple[jax.Array, ...]:
    """Two checksum halves, whether there is a NaN, and whether there is an infinity.

    Each word is hashed with its position and the hashes are added modulo 2**32, which gives one
    result in any order, and so for any sharding.
    """
    words = _words(array)
    position = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):
        along = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        position = position * np.uint32(size % 2**32) + along
    halves = [_mix(words ^ _mix(position + np.uint32(s))).sum(dtype=jnp.uint32) for s in _SEEDS]
    return *halves, jnp.isnan(array).any(), jnp.isinf(array).any()


def checksum(surveyed: tuple[jax.Array, ...]) -> str:
    """The manifest's form of what `survey` found."""
    return "mix64:" + "".join(f"{int(to_host(half)):08x}" for half in surveyed[:2])


def _words(array: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        info = jnp.iinfo if jnp.issubdtype(array.dtype, jnp.integer) else jnp.finfo
        bits = min(32, info(array.dtype).bits)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return array.astype(jnp.uint32)


def _mix(word: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer. It is one to one, so a change to one word always shows."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def spread(shape: tuple[int, ...]) -> NamedSharding:
    """A sharding that splits this shape over as many of the devices as it can."""
    left, parts = jax.device_count(), []
    for size in shape:
        parts.append(math.gcd(size, left))
        left //= parts[-1]
    names = [f"axis{axis}" for axis in range(len(shape))]
    mesh = Mesh(np.reshape(np.array(jax.devices()), (*parts, left)), (*names, "copies"))
    return NamedSharding(mesh, PartitionSpec(*names))


def orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax", "Saving or loading sharded arrays")


def write(folder: Path, arrays: Mapping[str, jax.Array]) -> None:
    """Write a new Orbax checkpoint, each process its own shards."""
    processes = all_processes()

    @_system_errors(folder)
    def start() -> Any:
        return orbax().v1.save_async(parent / folder.name, dict(arrays))

    @_system_errors(folder)
    def is_finished() -> bool:
        try:
            response.result(timeout=1 if processes.count > 1 else None)
        except TimeoutError as error:
            if error.args:  # Orbax's own limit has a message; the end of our wait has none.
                raise
            return False
        return True

    with _plain_path(folder.parent, processes) as parent:
        response = processes.on_all(start)
        # If one process fails, Orbax keeps the others waiting for 20 minutes.
        while not all(processes.gather(processes.on_all(is_finished))):
            pass


def read(folder: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Read arrays, unverified: onto their shardings, or as NumPy arrays if they have none."""
    context = orbax().v1.Context()
    context.pytree.loading.partial_load = True
    # No barriers: at one of Orbax's, the others would wait for a process that met damage.
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    on_host = {n: np.broadcast_to(np.zeros((), s.dtype), s.shape) for n, s in wanted.items()}
    like = {name: struct if struct.sharding else on_host[name] for name, struct in wanted.items()}
    with reading(folder.parent, "Orbax cannot read its arrays") as parent, context:
        return orbax().v1.load(parent / folder.name, like)


@contextlib.contextmanager
def reading(folder: Path, failure: str) -> Iterator[Path]:
    """Give the path by which Orbax can read in a folder, and blame the folder for its errors."""
    plain = _plain_path(folder, SingleProcess())
    with plain as path, manifest.as_damage(folder, failure), _system_errors(folder):
        yield path


@contextlib.contextmanager
def _system_errors(folder: Path) -> Iterator[None]:
    """TensorStore reports the system's errors as text."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) from error
        raise


@contextlib.contextmanager
def _plain_path(folder: Path, processes: Processes) -> Iterator[Path]:
    """Orbax reads some characters of a path as patterns, so it gets to such a path by a link.

    Processes that write together must spell the path alike. Each host makes the link for itself,
    under one name in /tmp: TMPDIR may differ among them, and the target may have no links.
    """
    if re.fullmatch(r"[\w/. =,+@~()-]+", str(folder), re.ASCII):
        yield folder
        return
    scratch = "/tmp" if processes.count > 1 else tempfile.gettempdir()
    link = Path(scratch, f"adapters-{processes.on_first(secrets.token_hex)}")

    def make_link() -> None:
        try:
            link.symlink_to(folder, target_is_directory=True)
        except FileExistsError:  # Another process of this host was first.
            if link.readlink() != folder:
                raise

    try:
        with atomic.doing(f"making a link in '{scratch}', which a path with such characters needs"):
            processes.on_all(make_link)
        yield link
    finally:
        with contextlib.suppress(OSError):
            link.unlink()
