"""Giving an array from a file the dtype and the devices of the model's, if its values survive."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.keys import is_key
from adapters._core.text import shortened
from adapters._core.trees import Array, is_float
from adapters._storage import buffers, manifest
from adapters._storage.sources.reader import Described

_NAMELESS = np.dtype("V2")  # NumPy forgets the name of bfloat16 when it saves.


def check(label: str, held: Described, name: str, target: jax.ShapeDtypeStruct) -> None:
    """Raise unless the entry called `label` has numbers in the shape of the target `name`."""
    if not (is_key(held) or held.dtype == _NAMELESS or manifest.is_numeric(held.dtype)):
        raise _unfit_dtype(label, held.dtype, f"which cannot be read as the model's {target.dtype}")
    shape = tuple(target.shape)
    if is_key(target) and not is_key(held):
        shape = jax.eval_shape(jax.random.key_data, target).shape
    if held.shape != shape:
        fix = "(name, array.T)" if held.shape[::-1] == shape else "a reshaped array, or None"
        raise ValueError(
            f"{label} has shape {held.shape}, but the model's {name!r} needs {shape}. "
            f"Pass rename=f, where f(name, array) returns {fix} for it."
        )


def as_numbers(array: Array) -> Array:
    """The array, as bfloat16 if NumPy saved it without the name of its dtype."""
    return array.view(jnp.bfloat16) if array.dtype == _NAMELESS else array


def casts_on_devices(held: Described, target: jax.ShapeDtypeStruct) -> bool:
    """Whether an array may go to the devices first. Other casts need NumPy's exactness."""
    return held.dtype == target.dtype or (
        is_float(held) and is_float(target) and buffers.fits_jax(held.dtype)
    )


def fitted(label: str, array: Array, target: jax.ShapeDtypeStruct, *, lent: bool = False) -> Array:
    """The array, cast and placed. It may keep its buffer, unless that is only `lent` to us."""
    array = as_numbers(array)
    if array.dtype != target.dtype:
        array = _cast(label, array, target.dtype)
    elif lent and isinstance(array, np.ndarray):
        array = buffers.copied(array)
    if not (is_key(array) or buffers.fits_jax(array.dtype)):
        return array
    # Until a transfer ends it holds the host's copy, and those would pile up.
    return _placed(array, target.sharding).block_until_ready()


def _cast(label: str, array: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        if array.dtype == np.uint32:
            impl = jax.random.key_impl(jnp.zeros((), dtype))
            return jax.random.wrap_key_data(jnp.array(array), impl=impl)
    elif not is_key(array):
        with warnings.catch_warnings(action="ignore"):  # Losses are checked for here.
            on_host = isinstance(array, np.ndarray)
            cast = buffers.copied(np.asarray(array), dtype) if on_host else array.astype(dtype)
            if _is_faithful(array, cast):
                return cast
    raise _unfit_dtype(label, array.dtype, f"and the model's {dtype} cannot hold its values")


def _is_faithful(array: Array, cast: Array) -> bool:
    """Floats may be rounded, but must not overflow. Other values must not change at all."""
    kinds = (jnp.floating, jnp.complexfloating)
    if any(jnp.issubdtype(array.dtype, k) and jnp.issubdtype(cast.dtype, k) for k in kinds):
        xp = jnp if isinstance(array, jax.Array) else np
        return bool(xp.isfinite(cast).all() or (xp.isfinite(cast) == xp.isfinite(array)).all())
    before, after = np.asarray(array), np.asarray(cast)
    return bool(((after == before) & (after.astype(before.dtype) == before)).all())


def _placed(array: Array, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """The array on these devices or on the default one, with no copy if it is there already."""
    if isinstance(array, jax.Array):
        if sharding is None and array.devices() == jax.device_put(np.False_).devices():
            return array
        if sharding and (sharding.is_fully_addressable or not array.is_fully_addressable):
            return jax.device_put(array, sharding)
        if is_key(array):
            words = _placed(jax.random.key_data(array), sharding)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return buffers.handed_over(np.asarray(array), sharding)


def _unfit_dtype(label: str, held: Any, trouble: str) -> ValueError:
    return ValueError(
        f"{label} has dtype {shortened(buffers.dtype_name(held))}, {trouble}. "
        "Pass rename=f, where f(name, array) returns (name, the converted array) for it."
    )
