"""Figures of the gradient, which only a training step has."""

import jax
import optax

from adapters._core.trees import Params, widen
from adapters.metrics._base import BuiltInMean


class GradNorm(BuiltInMean):
    """The length of each batch's gradient, before any clipping, averaged over the batches."""

    def _values(self, grads: Params) -> jax.Array:
        return optax.tree.norm(widen(grads))
