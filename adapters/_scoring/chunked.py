"""Losses and metrics over many classes, run with the module's head on a few positions at a time.

Scored positions go first, and the loop ends after the last of them. Each chunk makes its gradient
at once, so its logits are neither kept nor computed again.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from adapters._core.devices import on_cpu
from adapters._core.trees import PyTree, Shapes, is_array, widen
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import AnyJaxpr
from adapters._jaxpr.head import Head
from adapters._scoring.labels import ALLOW
from adapters._scoring.scorer import LossArguments
from adapters._scoring.sums import ratio
from adapters._scoring.terms import Measure

K = TypeVar("K")
Leaves = list[jax.Array]

_MANY_CLASSES, _MANY_LOGITS = 2048, 2**20
_PADDED_CLASSES = 1024  # A vocabulary may be rounded up by so many, which the module cuts off.
_FEWEST_POSITIONS = 32
_CHUNKS = "chunks"


class Heads(NamedTuple):
    """The head of each output that has one, by `id`. The loss is scaled by `loss_scale`."""

    by_id: Mapping[int, Head] = {}
    loss_scale: Any = 1


class Reader(NamedTuple):
    """A loss or metric, with its arguments."""

    measure: Measure[Any]
    share: LossArguments
    is_loss: bool


def class_counts(outputs: Shapes) -> set[int]:
    """The widths of the matmuls that could give those outputs which are worth chunks."""
    shapes = (leaf.shape for leaf in jax.tree.leaves(outputs))
    counts = {s[-1] for s in shapes if len(s) > 1 and s[-1] >= _MANY_CLASSES}
    return {count + more for count in counts for more in range(_PADDED_CLASSES)}


def sums(heads: Heads, readers: Mapping[K, Reader]) -> dict[K, PyTree]:
    """For each reader that is a loss its total, and for a metric its `(measured, void)`.

    Readers are left out if the logits of all positions are few, or are needed anyway.
    """
    groups: dict[int, dict[K, Reader]] = {}
    for name, (measure, share, _) in readers.items():
        read = jax.tree.leaves(share["y_pred"]) if measure.scorer.reads_predictions else ()
        if any(id(leaf) in heads.by_id for leaf in read):
            if not _is_by_position(measure, share):
                return {}
            groups.setdefault(id(share["y_pred"]), {})[name] = readers[name]
    found: dict[K, PyTree] = {}
    for key, group in groups.items():
        if sum(reader.is_loss for reader in group.values()) < 2:
            own = _of_head(heads.by_id[key], list(group.values()), heads.loss_scale)
            found |= zip(group, own, strict=True)
    return found


def described(step: AnyJaxpr) -> str:
    """How a traced step treats its logits of many classes, and why."""
    if names := [name for name in analysis.parts(step) if name.startswith(_CHUNKS)]:
        return f"in {names[0]}, as far as any is scored"
    return (
        "all at once. Chunks need over a million logits that come straight from a matmul, class "
        "numbers as labels, and no reader but cross-entropy, accuracy and perplexity"
    )


def _is_by_position(measure: Measure[Any], share: LossArguments) -> bool:
    logits, labels = share["y_pred"], share["y_true"]
    if not (measure.scorer.is_by_position and is_array(logits) and is_array(labels)):
        return False
    is_large = logits.size >= _MANY_LOGITS and logits.size > _FEWEST_POSITIONS * logits.shape[-1]
    return is_large and measure.scorer.counted(share)[0].shape == logits.shape[:-1]


def _of_head(head: Head, readers: list[Reader], loss_scale: Any) -> list[PyTree]:
    *positions, classes = readers[0].share["y_pred"].shape
    # On a mesh, each row is sorted on its own, so that no position leaves its device.
    groups = 1 if jax.sharding.get_abstract_mesh().empty else positions[0]
    length = math.prod(positions) // groups
    size = max(_chunk_size(groups * length, classes) // groups, 1)
    data = [measure.scorer.counted(share)[::2] for measure, share, _ in readers]
    is_scored = functools.reduce(jnp.logical_or, (weights != 0 for _, weights in data))
    order = jnp.argsort(~is_scored.reshape(groups, length), axis=1, stable=True)
    order = jnp.pad(order, [(0, 0), (0, -length % size)], constant_values=length)

    def in_order(array: jax.Array) -> jax.Array:
        rows = array.reshape(groups, length, *array.shape[len(positions) :])
        return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(rows, order)

    sliced, structure = jax.tree.flatten(jax.tree.map(in_order, (head.features, data)))
    are_losses = [reader.is_loss for reader in readers]
    logits_of, fixed = head.logits, {k: readers[0].share[k] for k in (ALLOW, "training")}

    def score(chunk: Leaves, weights: Leaves) -> tuple[jax.Array, PyTree]:
        features, own = jax.tree.unflatten(structure, chunk)
        logits, loss, others = widen(logits_of(features, weights)), jnp.zeros(()), []
        for (measure, _, is_loss), (y_true, given) in zip(readers, own, strict=True):
            taken = measure.take(
                fixed | {"y_true": y_true, "y_pred": logits, "sample_weight": given}
            )
            loss = taken[""].total if is_loss else loss
            others.append(None if is_loss else (taken.measured, taken.void))
        return loss, jax.tree.map(lambda leaf: leaf.astype(float), others)

    count = (is_scored.reshape(groups, length).sum(1).max() + size - 1) // size
    # The cotangent that the loss is about to get, which keeps 16-bit gradients in their range.
    weight = sum(w.sum() for (_, w), is_loss in zip(data, are_losses, strict=True) if is_loss)
    seed = loss_scale / jnp.where(weight > 0, weight, 1.0)
    with analysis.part(f"{_CHUNKS} of {size * groups} positions"):
        loss, others = _summed(score, size, sliced, list(head.weights), count, seed)
    return [loss if is_loss else other for is_loss, other in zip(are_losses, others, strict=True)]


def _chunk_size(positions: int, classes: int) -> int:
    """Each chunk reads the whole matrix, but the last is on average half empty."""
    most = (2**24 if on_cpu() else 2**27) // classes
    return 1 << max(min(positions // 4, most), _FEWEST_POSITIONS).bit_length() - 1


Score = Callable[[Leaves, Leaves], tuple[jax.Array, PyTree]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _summed(
    score: Score, size: int, sliced: Leaves, shared: Leaves, count: jax.Array, seed: jax.Array
) -> tuple[jax.Array, PyTree]:
    """The sums of `score(chunk, shared)` over `count` chunks of axis 1. The first has a slope."""
    return _loop(score, size, sliced, shared, count, seed, [])[0]


@functools.partial(_summed.defjvp, symbolic_zeros=True)
def _summed_jvp(score: Score, size: int, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    given = enumerate([*tangents[0], *tangents[1]])
    moving = {place: t for place, t in given if not isinstance(t, SymbolicZero)}
    sliced, shared, count, seed = primals
    (loss, others), grads = _loop(score, size, sliced, shared, count, seed, list(moving))
    slope = sum((grads[place] * widen(t)).sum() for place, t in moving.items())
    return (loss, others), (ratio(slope, seed), jax.tree.map(jnp.zeros_like, others))


def _loop(
    score: Score,
    size: int,
    sliced: Leaves,
    shared: Leaves,
    count: jax.Array,
    seed: jax.Array,
    moving: list[int],
) -> tuple[PyTree, dict[int, jax.Array]]:
    """The sums, and `seed` times the gradient of the first by the arrays at the places `moving`."""

    def add(number: jax.Array, carried: PyTree) -> PyTree:
        totals, grads = carried
        arrays = [
            *(jax.lax.dynamic_slice_in_dim(a, number * size, size, 1) for a in sliced),
            *shared,
        ]

        def of(own: dict[int, jax.Array]) -> tuple[jax.Array, PyTree]:
            given = [own.get(place, array) for place, array in enumerate(arrays)]
            return score(given[: len(sliced)], given[len(sliced) :])

        loss, pull_back, others = jax.vjp(of, {p: arrays[p] for p in moving}, has_aux=True)
        for place, new in widen(pull_back(seed.astype(loss.dtype))[0]).items():
            if place < len(sliced):
                new = jax.lax.dynamic_update_slice_in_dim(grads[place], new, number * size, 1)
            grads = grads | {place: new if place < len(sliced) else grads[place] + new}
        return jax.tree.map(jnp.add, totals, (loss, others)), grads

    like = jax.eval_shape(score, [array[:, :size] for array in sliced], shared)
    grads = widen({place: [*sliced, *shared][place] for place in moving})
    return jax.lax.fori_loop(0, count, add, jax.tree.map(jnp.zeros_like, (like, grads)))
