"""Small operations on arrays and pytrees of them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing
from adapters._core.keys import is_key
from adapters._core.paths import PyTree, by_path, replace_by_path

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


def with_zeros(tree: PyTree) -> Any:
    """Replace each `ShapeDtypeStruct` with an array of zeros."""

    def one(leaf: Any) -> Any:
        return jnp.zeros(leaf.shape, leaf.dtype) if is_abstract(leaf) else leaf

    return jax.tree.map(one, tree)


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
    """`tree`, or None when it has no leaves."""
    return tree if jax.tree.leaves(tree) else None


def shapes_of(tree: PyTree) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def nbytes(tree: PyTree) -> int:
    """The size of all leaves, which may be shapes alone."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def as_float(values: PyTree) -> jax.Array:
    """An array of at least float32."""
    values = jnp.asarray(values)
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def cast_floats(tree: PyTree, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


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
