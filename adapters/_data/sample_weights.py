"""The checks of `sample_weight`."""

import jax
import numpy as np

from adapters._core.paths import by_path
from adapters._core.trees import PyTree
from adapters._data.cells import Origin, first_of

_RANGE = 1e25


def check_weights(sample_weight: PyTree, origin: Origin, are_typical: bool = True) -> None:
    """Raise for weights that are negative or not finite, or that float32 cannot sum.

    Unless they `are_typical` of their data, they may rightly be next to nothing.
    """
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
        if (largest := float(weights.max(initial=0))) > 1 or are_typical:
            require_summable(path, largest)


def require_summable(name: str, largest: float) -> None:
    """Raise if the largest weight is too large or too small for sums in float32."""
    if largest and not 1 / _RANGE <= largest <= _RANGE and not jax.config.read("jax_enable_x64"):
        raise ValueError(
            f"The weights in {name} reach {largest:.3g}. In float32, sums with such weights come "
            "out as 0 or infinite. Divide them by the largest, which changes no mean."
        )
