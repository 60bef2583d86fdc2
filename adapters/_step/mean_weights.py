"""What a weighted loss is divided by for its gradient.

The logs give `sum(w * value) / sum(w)` over all the data. A gradient that divided by its own
batch's `sum(w)` would aim elsewhere: a batch without the rare class would cancel the class weights.
So it divides by the batch's count of weights that are not 0, times the mean of such weights in the
data. For a mask that mean is 1.

The mean of arrays, or of a list of batches, is known before training. Otherwise it is the mean over
the earlier updates.
"""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.trees import Array
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import Weighted

MeanWeights: TypeAlias = dict[str, Array]
"""By the `source` of some weights: the mean in use, the mean so far, and the count behind that."""

_ALL = 1e30  # A count that no batch can add to.
_SURPRISE = 10  # How much a batch may outweigh all before it, while those say little of the mean.


def start(mean: float | None = None) -> np.ndarray:
    """The entry for weights whose mean is known, or is yet to be seen."""
    return np.array([0, 0, 0] if mean is None else [mean, mean, _ALL], jnp.result_type(float))


def is_known(entry: np.ndarray) -> bool:
    return entry[2] > _ALL / 2


def for_gradient(term: Weighted, means: MeanWeights | None) -> Weighted:
    """The term with the divisor of its gradient in place of its weight."""
    if term.source is None:
        return term
    weight = jax.lax.stop_gradient(term.weight)
    in_use, _, seen = (means or {}).get(term.source, start(1))
    mean = jnp.maximum(in_use, ratio(weight, seen + term.count) / _SURPRISE)
    divisor = jnp.where(in_use > 0, term.count * mean, weight)
    # Weights that the model gives keep their part in the gradient, or it would learn to drop them.
    factor = 1 + ratio(term.weight - weight, weight)
    return dataclasses.replace(term, weight=divisor * factor)


def observed(means: MeanWeights | None, terms: Mapping[str, Weighted]) -> MeanWeights | None:
    """The means after one more batch. They come into use with `after_update`."""
    by_source = {term.source: term for term in terms.values()}

    def one(entry: Array, term: Weighted) -> jax.Array:
        in_use, mean, seen = entry
        mean += ratio(term.weight - mean * term.count, seen + term.count)
        return jnp.array([in_use, mean, seen + term.count], entry.dtype)

    return means and {
        source: one(entry, by_source[source]) if source in by_source else entry
        for source, entry in means.items()
    }


def after_update(means: MeanWeights | None) -> MeanWeights | None:
    """Batches that are accumulated share one mean, and so equal one large batch."""
    return jax.tree.map(lambda entry: jnp.concatenate([entry[1:2], entry[1:]]), means)
