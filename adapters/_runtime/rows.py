"""Where the rows of a batch lie, on their way into a program and out of it."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from adapters._core.batch import Batch, count_rows
from adapters._core.trees import Array, Preds, PyTree, Shapes
from adapters._data.source import Block


class Unsplit:
    """All rows on the default device, with the methods of `Split`."""

    def sent(self, batch: Batch, axis: int = 0) -> Batch:
        return jax.device_put(batch)

    def travelling(self, shapes: Batch) -> Batch:
        return shapes

    def arrived(self, batch: Batch, like: Batch) -> Batch:
        return batch

    def leaving(self, preds: Preds, rows: int) -> Preds:
        return preds

    def returned(self, preds: Preds, like: Shapes, axis: int = 0) -> Preds:
        return preds

    def of_outputs(self, shapes: Shapes, rows: int, axis: int = 0) -> PyTree:
        return None


class Split:
    """Rows split over some axes of a mesh. Arrays that do not have the rows are copied to each.

    Between programs, JAX splits arrays only evenly. So rows that do not divide are padded for the
    journey, and the program cuts the padding off before anything reads them.
    """

    def __init__(self, mesh: Mesh, axes: tuple[str, ...]) -> None:
        self._mesh, self.axes = mesh, axes
        self.parts = math.prod(mesh.shape[axis] for axis in axes)
        self._copied = NamedSharding(mesh, PartitionSpec())

    def sharding(self, axis: int = 0) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, self.axes or None))

    def sent(self, batch: Batch, axis: int = 0) -> Batch:
        """Put a batch on the devices. If it is on the host, all processes must hold it alike."""
        rows = count_rows(batch, axis)

        def one(leaf: Array) -> jax.Array:
            if _has(leaf, rows, axis) and rows % self.parts:
                return put(np.pad(leaf, self._padding(leaf, axis)), self.sharding(axis))
            return put(leaf, self._of(leaf, rows, axis))

        return jax.tree.map(one, batch)

    def travelling(self, shapes: Batch) -> Batch:
        """The shapes and shardings of such a batch once it is `sent`."""
        rows = count_rows(shapes)

        def one(leaf: Shapes) -> Shapes:
            padded = (rows + -rows % self.parts, *leaf.shape[1:])
            shape = padded if _has(leaf, rows) else leaf.shape
            return leaf.update(shape=shape, sharding=self._of(leaf, rows))

        return jax.tree.map(one, shapes)

    def arrived(self, batch: Batch, like: Batch) -> Batch:
        """Inside a program, a batch that was `sent`, with the shapes that it had before."""
        rows = count_rows(like)
        shardings = jax.tree.map(lambda leaf: self._of(leaf, rows), like)
        return jax.lax.with_sharding_constraint(unpadded(batch, like), shardings)

    def leaving(self, preds: Preds, rows: int) -> Preds:
        """Inside a program, outputs that can stay split until they have `returned`."""

        def one(leaf: jax.Array) -> jax.Array:
            is_uneven = _has(leaf, rows) and rows % self.parts
            return jnp.pad(leaf, self._padding(leaf, 0)) if is_uneven else leaf

        return jax.tree.map(one, preds)

    def returned(self, preds: Preds, like: Shapes, axis: int = 0) -> Preds:
        """On the host, outputs without the padding that they got on `leaving`."""
        return unpadded(preds, like, axis)

    def of_outputs(self, shapes: Shapes, rows: int, axis: int = 0) -> PyTree:
        """The outputs' shardings, after `axis` leading axes. Each process gets all rows."""
        if not self._copied.is_fully_addressable:
            return self._copied
        return jax.tree.map(
            lambda s: self.sharding(axis) if _has(s, rows) else self._copied, shapes
        )

    def _of(self, leaf: Shapes, rows: int, axis: int = 0) -> NamedSharding:
        return self.sharding(axis) if _has(leaf, rows, axis) else self._copied

    def _padding(self, leaf: Array, axis: int) -> list[tuple[int, int]]:
        return [(0, -size % self.parts * (own == axis)) for own, size in enumerate(leaf.shape)]


Rows: TypeAlias = Unsplit | Split


def send(block: Block, rows: Rows) -> Block:
    """Start moving a block to the devices."""
    if block.picks is None:
        return block._replace(sent=(rows.sent(block.data, 1), None))
    return block._replace(sent=(block.data, rows.sent(Batch(block.picks)).x))


def unpadded(tree: PyTree, like: Shapes, axis: int = 0) -> PyTree:
    """Arrays with as many rows on this axis as those of `like` have on their first."""

    def one(leaf: Array, own: Shapes) -> Array:
        is_padded = leaf.shape[axis:] != own.shape
        return leaf[(*[slice(None)] * axis, slice(own.shape[0]))] if is_padded else leaf

    return jax.tree.map(one, tree, like)


def put(array: Array, sharding: Sharding | None) -> jax.Array:
    """Place an array of which every process holds the same copy."""
    if sharding is None:
        return jnp.asarray(array)
    if getattr(array, "sharding", None) == sharding:
        return array  # type: ignore[return-value]
    if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
        return jax.device_put(array, sharding)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(put(jax.random.key_data(array), sharding))
    array = np.asarray(array)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, array.dtype)


def _has(leaf: Shapes, rows: int, axis: int = 0) -> bool:
    return leaf.shape[axis : axis + 1] == (rows,)
