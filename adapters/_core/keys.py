"""Random keys, typed or raw."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.compat import enable_x64


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_key(rng: Any) -> jax.Array:
    """A typed key from a typed or raw one."""
    if is_key(rng):
        return rng
    if not isinstance(rng, jax.Array | np.ndarray):
        raise TypeError(f"rng must be a JAX key, such as jax.random.key(0), got {rng!r}.")
    return jax.random.wrap_key_data(jnp.asarray(rng))


def fold(rng: Any, number: Any) -> jax.Array:
    """`fold_in` for one key, or for each of an ensemble's."""
    key = as_key(rng)
    return (jax.vmap(jax.random.fold_in, (0, None)) if key.ndim else jax.random.fold_in)(
        key, number
    )


def named_key(rng: Any, name: str) -> jax.Array:
    """The key of one named stream, which does not depend on what other streams exist."""
    return fold(rng, np.uint32(zlib.crc32(name.encode())))


def seed_key(seed: int) -> np.ndarray:
    """The raw key of a seed. In its 32-bit mode, JAX would drop the seed's upper half."""
    with enable_x64(seed >= 2**32 or jax.config.read("jax_enable_x64")):
        return np.asarray(jax.random.PRNGKey(seed))
