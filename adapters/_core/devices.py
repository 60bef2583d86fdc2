"""Where steps run: the kind of device and its memory, the ambient mesh, and the processes."""

import builtins
import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from adapters._core.compat import get_mesh
from adapters._core.errors import DamagedFileError
from adapters._core.trees import PyTree, nbytes

T = TypeVar("T")

_SMALL_STATE = 2**24
_MIB = 2**20


def platform() -> str:
    """The kind of the default device, such as "cpu", "gpu" or "tpu"."""
    chosen: Any = jax.default_device.value
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


def default_device() -> jax.Device:
    chosen: Any = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def committed_to(tree: PyTree) -> jax.Device | None:
    """The one device that `jax.device_put` has bound the first such array to, if there is any."""
    for leaf in jax.tree.leaves(tree):
        if _is_on_one_device(leaf) and leaf.committed:
            return leaf.device
    return None


def moved(tree: T, device: jax.Device | None = None) -> T:
    """Bind the arrays to this device, or else bring those of other devices to the default one.

    Left there, they would be copied by every compiled call, or draw that to their own device.
    """

    def one(leaf: Any) -> Any:
        if not _is_on_one_device(leaf):
            return leaf
        to = device or default_device()
        stays = leaf.device == to and (device is None or leaf.committed)
        return leaf if stays else jax.device_put(leaf, to)

    return jax.tree.map(one, tree)


def _is_on_one_device(leaf: Any) -> bool:
    """An array on a mesh is not, even if the mesh has only one."""
    if not _is_concrete(leaf) or leaf.is_deleted():
        return False
    mesh = mesh_of(leaf)
    return (mesh is None or not mesh.axis_names) and len(leaf.sharding.device_set) == 1


def _is_concrete(leaf: object) -> TypeGuard[jax.Array]:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def on_cpu() -> bool:
    """Whether steps should be arranged for a CPU, and not for an accelerator."""
    return platform() == "cpu"


def is_host(devices: Collection[Any]) -> bool:
    """Whether these devices are the host's own memory and threads, however steps are arranged."""
    return all(device.platform == "cpu" for device in devices)


def is_large(state: PyTree) -> bool:
    """Whether a second copy of these arrays would matter."""
    return nbytes(state) > _SMALL_STATE


def free_bytes() -> int | None:
    """The memory that the default accelerator has left, or None if it does not say."""
    if on_cpu():
        return None
    stats = default_device().memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def require_room(size: int, devices: Collection[Any]) -> None:
    """Raise JAX's out-of-memory error unless each device has room for `size` more bytes."""
    shape = size // _MIB, _MIB
    if not is_host(devices):
        for device in devices if size >= _MIB else ():
            with jax.default_device(device):
                jnp.zeros(shape, np.uint8).block_until_ready()
        return
    try:
        np.empty(shape, np.uint8)  # No page is touched, so this takes no time.
    except MemoryError as error:
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: Out of memory. {error}") from None


Axes: TypeAlias = str | tuple[str, ...] | None
"""The axes of a mesh that split one axis of an array."""

_aside: ContextVar[Mesh | None] = ContextVar("mesh", default=None)


def none() -> Mesh:
    """The mesh that stands for having none."""
    return Mesh(np.empty((), object), ())


def is_set() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def of_user() -> Mesh | None:
    """The user's mesh, whether it is set or has been set aside."""
    return get_mesh() if is_set() else _aside.get()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Unset the user's mesh: JAX would put each new array on it, and refuse arrays of another."""
    token = _aside.set(of_user())
    try:
        with jax.set_mesh(none()) if is_set() else contextlib.nullcontext():
            yield
    finally:
        _aside.reset(token)


def restored() -> contextlib.AbstractContextManager[Any]:
    """Within `set_aside`, set the user's mesh again, for a block of their own code."""
    mesh = _aside.get()
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def names_in(axes: Axes) -> tuple[str, ...]:
    if isinstance(axes, tuple | list):
        return tuple(axes)
    return (axes,) if isinstance(axes, str) else ()


def explicit_axes(mesh: Mesh) -> tuple[str, ...]:
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return tuple(name for name, kind in kinds if kind == AxisType.Explicit)


def automatic(mesh: Mesh) -> Mesh:
    """The mesh with automatic axes: explicit ones break gathers and per-row keys."""
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def mesh_of(array: object) -> Mesh | None:
    mesh = getattr(array.sharding, "mesh", None) if _is_concrete(array) else None
    return mesh if isinstance(mesh, Mesh) else None


def typed_for(mesh: Mesh, tree: PyTree) -> PyTree:
    """Move to `mesh`, without copying, the arrays whose own mesh differs only in axis types."""

    def one(leaf: Any) -> Any:
        own = mesh_of(leaf)
        if own is None or own == mesh or automatic(own) != automatic(mesh):
            return leaf
        return jax.device_put(leaf, NamedSharding(mesh, leaf.sharding.spec))

    return jax.tree.map(one, tree)


_SHORT_MESSAGE = 256


class Processes:
    """Processes that must all make the same calls."""

    def __init__(self) -> None:
        self.count, self.index = jax.process_count(), jax.process_index()

    def gather(self, value: T) -> list[T]:
        """Every process's value, which must be JSON."""
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        message = len(text).to_bytes(8, "little") + text
        rows = _exchange(message, _SHORT_MESSAGE)
        longest = 8 + max(int.from_bytes(row[:8], "little") for row in rows)
        if longest > _SHORT_MESSAGE:  # Few distinct sizes mean few compilations.
            rows = _exchange(message, 1 << longest.bit_length())
        return [json.loads(row[8:]) for row in rows]

    def on_all(self, f: Callable[[], T]) -> T:
        """Call `f` in every process. If it fails in one, it raises in all."""
        try:
            result = f()
        except Exception as error:
            self.gather(_describe(error))
            raise
        outcomes: list[tuple[str, list[Any]] | None] = self.gather(None)
        for index, outcome in enumerate(outcomes):
            if outcome is not None:
                # Of the classes that `_describe` names, only ours is not built in.
                failure = getattr(builtins, outcome[0], DamagedFileError)(*outcome[1])
                failure.add_note(f"This happened in process {index}.")
                raise failure
        return result

    def on_first(self, f: Callable[[], T]) -> T:
        """Call `f` in the first process. All get its result, which must be JSON, or its error."""
        results: list[Any] = self.gather(self.on_all(f if self.index == 0 else lambda: None))
        return results[0]


class SingleProcess(Processes):
    """This process alone, whatever others there are."""

    def __init__(self) -> None:
        self.count, self.index = 1, 0


def all_processes() -> Processes:
    """All the processes of this run."""
    return Processes()


def is_first_process() -> bool:
    """Whether this is the one process that prints, and writes logs and exports."""
    return jax.process_index() == 0


def _exchange(message: bytes, size: int) -> list[bytes]:
    own = np.frombuffer(message[:size].ljust(size), np.uint8)
    return [row.tobytes() for row in multihost_utils.process_allgather(own)]


def _describe(error: Exception) -> tuple[str, list[Any]]:
    if isinstance(error, OSError) and error.errno:
        return "OSError", [error.errno, error.strerror, error.filename and str(error.filename)]
    kinds = (DamagedFileError, ValueError, TypeError, ImportError, OSError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return kind.__name__, [str(error)]
