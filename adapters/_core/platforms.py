"""The kind of device that steps run on, and its memory. Nothing else asks JAX about either."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.trees import PyTree, nbytes

_SMALL_STATE = 2**24
_MIB = 2**20


def platform() -> str:
    """The kind of the default device, such as "cpu", "gpu" or "tpu"."""
    chosen: Any = jax.default_device.value
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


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
    [device] = jax.device_put(np.empty(0, np.float32)).devices()
    stats = device.memory_stats() or {}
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
