"""Arrays that are split across devices: each process's shards, joining them, and a checksum."""

import functools
import gc
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

_LARGE = 2**20
_SEEDS = (0x9E3779B9, 0x7F4A7C15)


def is_split(array: Any) -> bool:
    return isinstance(array, jax.Array) and bool(array.size) and not array.is_fully_replicated


def alias(array: jax.Array) -> jax.Array:
    """Another array with the same buffer. An array keeps its copy on the host while it lives."""
    own = array.addressable_data(0)
    return jax.make_array_from_single_device_arrays(own.shape, own.sharding, [own])


def to_host(array: Any) -> np.ndarray:
    """The values of an array that is not split."""
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    values = np.asarray(alias(array))
    if values.nbytes >= _LARGE:
        gc.collect(0)  # The transfer's own reference to the copy is dropped only at a collection.
    return values


def shard_name(name: str, start: Iterable[int]) -> str:
    return f"{name}@{','.join(map(str, start))}"


def own_shards(name: str, array: jax.Array) -> dict[str, jax.Array]:
    """The shards that this process writes. Of several copies, only the first is written."""
    first = (shard for shard in array.addressable_shards if shard.replica_id == 0)
    return {shard_name(name, (span.start or 0 for span in s.index)): s.data for s in first}


def tiles(shard_shape: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether shards of one shape make up the other, and are no more than any cluster's devices."""
    pairs = list(zip(shape, shard_shape, strict=False))
    divides = len(shape) == len(shard_shape) and all(0 < k <= n and not n % k for n, k in pairs)
    return divides and 1 < math.prod(n // k for n, k in pairs) <= 2**20


def joined(
    shape: Sequence[int],
    shard_shape: Sequence[int],
    read: Callable[[tuple[int, ...]], np.ndarray],
    sharding: Sharding | None,
) -> jax.Array | np.ndarray:
    """An array with any sharding, or on the host. `read(start)` gives a shard that is needed."""
    shard = functools.cache(read)

    @functools.cache
    def region(*spans: range) -> np.ndarray:
        axes = list(zip(spans, shard_shape, strict=True))
        starts = itertools.product(*(range(s.start - s.start % n, s.stop, n) for s, n in axes))
        shards = {start: shard(start) for start in starts}  # First, since a file may lie.
        (corner, first), last = next(iter(shards.items())), max(shards)
        whole = first
        if len(shards) > 1:
            whole = np.empty((np.subtract(last, corner) + shard_shape).tolist(), first.dtype)
            for start, data in shards.items():
                low = np.subtract(start, corner)
                whole[tuple(map(slice, low, low + shard_shape))] = data
        return whole[
            tuple(slice(s.start - c, s.stop - c) for s, c in zip(spans, corner, strict=True))
        ]

    def of_device(index: Any) -> np.ndarray:
        return region(*(range(size)[span] for size, span in zip(shape, index, strict=True)))

    if sharding is None:
        return region(*map(range, shape))
    return jax.make_array_from_callback(tuple(shape), sharding, of_device)


def checksum(array: jax.Array | np.ndarray) -> str:
    """A checksum that the devices compute, and that is the same for any sharding."""
    return "mix64:" + "".join(f"{int(to_host(half)):08x}" for half in sums_of_hashes(array))


@jax.jit
def sums_of_hashes(array: jax.Array) -> list[jax.Array]:
    """Each word is hashed with its position, and a sum modulo 2**32 is the same in any order."""
    words = _words(array)
    position = jnp.zeros((), jnp.uint32)
    for axis, size in enumerate(words.shape):
        along = lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        position = position * np.uint32(size % 2**32) + along
    return [_mix(words ^ _mix(position + np.uint32(s))).sum(dtype=jnp.uint32) for s in _SEEDS]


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
