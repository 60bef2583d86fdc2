"""The checks of `sample_weight`."""

import jax
import numpy as np

from adapters._core.errors import warn
from adapters._core.paths import by_path
from adapters._core.trees import PyTree
from adapters._data.cells import Origin, first_of

_RANGE = 1e25


def check_weights(sample_weight: PyTree, origin: Origin) -> None:
    """Raise for a weight that is negative or not finite. Warn if float32 cannot sum them."""
    if sample_weight is None:
        return
    for path, leaf in by_path(sample_weight, "sample_weight").items():
        weights = np.atleast_1d(leaf)
        if weights.size and not 0 <= weights.min() <= weights.max() < np.inf:
            bad = first_of(~((weights >= 0) & (weights < np.inf)))
            raise ValueError(
                f"{origin.cell(path, weights, bad)}, but weights must be finite and not negative. "
                "Use 0 to leave a row out."
            )
        warn_if_extreme(path, float(weights.max(initial=0)))


def warn_if_weightless(sample_weight: PyTree) -> None:
    """Warn if every weight is 0. Pass all of the data: one batch may rightly have no weight."""
    if sample_weight is not None and not any(map(np.any, jax.tree.leaves(sample_weight))):
        warn("Every sample_weight is 0, so each figure is 0 and nothing is learned from the rows.")


def warn_if_extreme(name: str, largest: float) -> None:
    """Warn if the largest weight is too large or too small for sums in float32."""
    if largest and not 1 / _RANGE <= largest <= _RANGE and not jax.config.read("jax_enable_x64"):
        warn(
            f"The largest of {name} is {largest:.3g}. In float32, sums with such weights come out "
            "as 0 or infinite, and so do the figures. Divide the weights by the largest."
        )
