"""Small operations on arrays and pytrees of them."""

import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.compat import enable_x64, has_x64
from adapters._core.errors import listing
from adapters._core.paths import PyTree, by_path, replace_by_path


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
    """`fold_in` for one key, or for each of a vector of keys."""
    key = as_key(rng)
    fold_in = jax.vmap(jax.random.fold_in, (0, None)) if key.ndim else jax.random.fold_in
    return fold_in(key, number)


def stream_number(name: str) -> np.uint32:
    """What `named_key` folds into a key."""
    return np.uint32(zlib.crc32(name.encode()))


def named_key(rng: Any, name: str) -> jax.Array:
    """The key of one named stream, which does not depend on what other streams exist."""
    return fold(rng, stream_number(name))


def seed_key(seed: int) -> np.ndarray:
    """The raw key of a seed. In its 32-bit mode, JAX would drop the seed's upper half."""
    with enable_x64(seed >= 2**32 or has_x64()):
        return np.asarray(jax.random.PRNGKey(seed))


Array: TypeAlias = jax.Array | np.ndarray
Params: TypeAlias = PyTree
States: TypeAlias = PyTree
Preds: TypeAlias = PyTree
Shapes: TypeAlias = PyTree
"""A pytree with a `jax.ShapeDtypeStruct` in the place of each array."""


def static(**options: Any) -> Any:
    """A field of a registered dataclass that is part of the structure, and not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_abstract(value: Any) -> bool:
    """Whether this is only the shape of an array, as `eval_shape` gives it."""
    return isinstance(value, jax.ShapeDtypeStruct)


def is_weight(value: Any) -> bool:
    return is_array(value) or is_abstract(value)


def with_zeros(tree: PyTree) -> Any:
    """Replace each `ShapeDtypeStruct` with an array of zeros."""
    return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype) if is_abstract(a) else a, tree)


def shallow_copy(tree: PyTree) -> Any:
    """New containers around the same leaves, for a receiver who may write into them."""
    return jax.tree.map(lambda leaf: leaf, tree)


def is_float(array: Any) -> bool:
    """Whether an array holds real floating-point numbers, bfloat16 included."""
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def is_inexact(array: Any) -> bool:
    """Whether an array holds real or complex floating-point numbers."""
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.inexact)


def strong(value: Any) -> Any:
    """A JAX array that is not weakly typed: a weak one would retrace when it turns strong."""
    if is_abstract(value):
        return jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(value.dtype, True))
    array = jnp.asarray(value)
    is_weak = jax.typeof(array).weak_type
    return jax.lax.convert_element_type(array, array.dtype) if is_weak else array


def or_none(tree: PyTree) -> Any:
    return tree if jax.tree.leaves(tree) else None


def as_weights(params: Params, states: States) -> tuple[Params, States]:
    """Weights as an adapter gives them: strongly typed, and None for a part that is empty."""
    return jax.tree.map(strong, (or_none(params), or_none(states)))


def shapes_of(tree: PyTree) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def nbytes(tree: PyTree) -> int:
    """The size of all leaves, which may be shapes alone."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def as_float(values: PyTree) -> jax.Array:
    """An array of at least float32."""
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def is_narrow(array: Any) -> bool:
    """Whether an array holds floating-point numbers of under 32 bits."""
    return is_float(array) and array.dtype.itemsize < 4


def wide_dtype(array: Any) -> np.dtype:
    """The dtype that `widen` gives an array."""
    return np.dtype(np.float32) if is_narrow(array) else array.dtype


def widen(tree: PyTree) -> Any:
    """Raise floating-point leaves of under 32 bits to float32."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if is_narrow(leaf) else leaf, tree)


def conjugate(tree: PyTree) -> Any:
    """Conjugate complex leaves. Only then does JAX's gradient for such a weight point uphill."""
    return jax.tree.map(lambda leaf: leaf.conj() if jnp.iscomplexobj(leaf) else leaf, tree)


def cast_like(new: PyTree, old: PyTree) -> Any:
    """Give each leaf of `new` the dtype that it has in `old`."""

    def one(leaf: Any, before: Any) -> Any:
        return leaf if is_key(leaf) else strong(leaf).astype(jnp.result_type(before))

    return jax.tree.map(one, new, old)


def select(condition: Any, new: PyTree, old: PyTree) -> Any:
    """`new` where a scalar condition holds, else `old`. Untouched leaves cost nothing."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def all_finite(tree: PyTree) -> jax.Array:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], dtype=bool).all()


def conform(what: str, given: Any, template: PyTree) -> PyTree:
    """Put the leaves of `given` in the structure of `template`, checking each path and shape."""
    require_fit(what, by_path(given), by_path(template))
    return replace_by_path(template, {path: strong(leaf) for path, leaf in by_path(given).items()})


def require_fit(what: str, given: Mapping[str, Any], needed: Mapping[str, Shapes]) -> None:
    """Raise unless the given "params" or "states" have the needed paths and shapes."""
    if given.keys() != needed.keys():
        raise ValueError(
            f"The given {what} do not fit the module. "
            f"Missing: {listing(path for path in needed if path not in given)}. "
            f"Unexpected: {listing(path for path in given if path not in needed)}. "
            f"Pass a pytree with the paths of model.{what}."
        )
    for path, leaf in given.items():
        if np.shape(leaf) != tuple(needed[path].shape):
            raise ValueError(
                f"The given {what} have shape {np.shape(leaf)} at {path!r}, but the module needs "
                f"{tuple(needed[path].shape)}. Pass {what} that fit it, and inputs of the size "
                "that it was built with."
            )


_NAME = re.compile(r"(^|_)(mean|var|variance)(_ema)?$|^(ema|batch)_state_index$")
_OWN_PART = re.compile(r"(/~)?(^|/)(\w+_ema/(?=average|hidden|counter))?[^/]*[^/\d]\d*(/\d+)*$")


def layer_of(path: str) -> str:
    """The layer that holds a weight. Equinox's may be in a tuple, and Haiku's in an average."""
    return _OWN_PART.sub("", path)


def is_named_statistic(path: str) -> bool:
    return any(map(_NAME.search, path.removeprefix(layer_of(path)).split("/")))


def statistics_by_layer(
    states: States, layer_path: Callable[[str], str]
) -> dict[str, dict[str, Any]]:
    """Each layer's means and variances by path, or else all its states if they are vectors."""
    floats: dict[str, dict[str, Any]] = {}
    for path, leaf in by_path(states).items():
        if is_float(leaf):
            floats.setdefault(layer_of(layer_path(path)), {})[path] = leaf
    found = {}
    for layer, own in floats.items():
        if named := {p: leaf for p, leaf in own.items() if is_named_statistic(layer_path(p))}:
            found[layer] = named
        elif all(sum(size > 1 for size in leaf.shape) <= 1 for leaf in own.values()):
            found[layer] = own
    return found
