"""What is known of a module's outputs, beyond their values."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from adapters._core.trees import PyTree, is_array
from adapters._scoring.weighting import spread, weights_fit

# Entries of an offer that no function can ask for.
OUTPUTS, MASK, IGNORED, ADDED, ALLOW = "<outputs>", "<mask>", "<ignored>", "<added>", "<allow>"
LOSSES = "<losses>"


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What is known of a module's outputs, by the path of each.

    Attributes:
        names: For an output that has only a position, the name of the layer that gives it.
        masks: Which positions of an output count.
        probabilities: The outputs that lie between 0 and 1, as after a softmax or a sigmoid.
    """

    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    masks: Mapping[str, jax.Array | None] = dataclasses.field(default_factory=dict)
    probabilities: Collection[str] = ()


class NamedOutput(str):
    """The path of an output whose labels and weights may be keyed by its `name`."""

    name: str

    def __new__(cls, path: str, name: str) -> Self:
        output = super().__new__(cls, path)
        output.name = name
        return output


def masked_weights(offer: Mapping[str, Any], shape: tuple[int, ...]) -> PyTree:
    """The sample weights for values of this shape, with 0 wherever the output is masked.

    Values that no longer have the mask's axes are taken to have dealt with it.
    """
    weights, mask = offer.get("sample_weight"), offer.get(MASK)
    if mask is None or shape[: mask.ndim] != mask.shape:
        return weights
    if weights is None:
        return mask.astype(float)
    if not (is_array(weights) and weights_fit(weights, shape)):
        return weights
    shape = shape[: max(mask.ndim, weights.ndim)]
    return jnp.where(spread("", mask, shape) != 0, spread("", weights, shape), 0)
