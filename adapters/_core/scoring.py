"""What losses and metrics share: a named function of a batch, called by injection."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core import weighting
from adapters._core.injection import Injector, name_of
from adapters._core.jaxprs import equations
from adapters._core.paths import snake_case
from adapters._core.trees import is_array

Offer = Mapping[str, Any]


def rows_of(offer: Offer) -> int:
    """The number of rows in the batch on offer."""
    parts = [offer.get(name) for name in ("x", "y_true", "y_pred")]
    return next((len(leaf) for leaf in jax.tree.leaves(parts) if jnp.ndim(leaf)), 1)


class Scorer:
    """The base of `Loss` and `Metric`."""

    _kind: str
    _aligns_labels = False
    """Whether the function takes care of label shapes itself, as the built-in ones do."""

    def __init__(self, f: Callable[..., Any], name: str | None, named_after: Any) -> None:
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"The name of a {self._kind} must be a non-empty string, got {name!r}.")
        default = snake_case(name_of(named_after)).replace("<lambda>", "lambda")
        self.name = name or default
        self._f = f
        self._injector = Injector(f, f"{self._kind} {self.name!r}", fill_kwargs=True)

    @property
    def _label(self) -> str:
        return f"{self._kind} {self.name!r}"

    def _check_labels(self, y_true: np.ndarray, y_pred: jax.ShapeDtypeStruct) -> None:
        """Raise if these labels cannot be right. Runs on the host, outside the compiled step.

        `y_true` holds any number of rows, so only the rank and the last axis of `y_pred` apply.
        """

    def _doubt_predictions(self, y_pred: Callable[[], np.ndarray], affine: bool) -> str | None:
        """A warning if the first batch's predictions are not on the expected scale.

        Calling `y_pred` compiles a forward pass. `affine` says that they come straight from a
        linear layer, and so are not probabilities.
        """
        return None

    def _call(self, offer: Offer) -> Any:
        """Call the function with what it asks for."""
        offer = dict(offer)
        if offer.get("y_true") is None and self._injector.requires("y_true"):
            raise ValueError(
                f"{self._label} needs labels, but the data has none. "
                "Pass y, or batches of the form (x, y)."
            )
        if offer.get("sample_weight") is None and self._injector.requires("sample_weight"):
            offer["sample_weight"] = jnp.ones(rows_of(offer))
        if not self._aligns_labels and self._injector.receives("y_true"):
            offer["y_true"] = self._aligned_labels(offer)
        return self._invoke(offer)

    def _invoke(self, offer: Offer) -> Any:
        args, kwargs = self._injector.bind((), {}, offer)
        return self._f(*args, **kwargs)

    def _aligned_labels(self, offer: Offer) -> Any:
        """The labels with or without a last axis of 1, whichever the function was written for.

        Given (n,) and (n, 1), `y_true - y_pred` needs the axis added, and `y_true - y_pred[:, 0]`
        needs it left out. The wrong choice makes an n by n array, which shows in the trace.
        """
        y_true, y_pred = offer.get("y_true"), offer.get("y_pred")
        if not (is_array(y_true) and is_array(y_pred)):
            return y_true
        assert y_true is not None and y_pred is not None
        if y_pred.shape == (*y_true.shape, 1):
            other = y_true[..., None]
        elif y_true.shape != y_pred.shape and y_true.ndim > 1 and y_true.shape[-1] == 1:
            other = y_true[..., 0]
        else:
            return y_true
        rows, inner = y_true.shape[0], min(y_true.shape, other.shape, key=len)[-1]

        def accidents(labels: Any) -> float:
            try:
                jaxpr = jax.make_jaxpr(lambda: self._invoke({**offer, "y_true": labels}))()
            except Exception:  # If both forms fail, the real call reports it.
                return np.inf
            shapes = (getattr(v.aval, "shape", ()) for e, _ in equations(jaxpr) for v in e.outvars)
            return sum(s[:2] == (rows, rows) or s[-2:] == (inner, inner) for s in shapes)

        return min(y_true, other, key=accidents)

    def _weigh(self, values: Any, offer: Offer, *, differentiated: bool) -> weighting.Weighted:
        """Apply the weighting rule to what the function returned."""
        weights, rows = offer.get("sample_weight"), rows_of(offer)
        shape = jnp.shape(values.values if isinstance(values, weighting.Masked) else values)
        if not shape and self._injector.asks("sample_weight"):
            return weighting.weigh_mean(values, rows, weights)
        if offer.get("y_true") is None or not self._injector.receives("y_true"):
            return weighting.weigh_unlabelled(
                self._label, values, rows, weights, differentiated=differentiated
            )
        if shape[:1] == (rows,):
            return weighting.weigh(self._label, values, weights, differentiated=differentiated)
        if shape not in ((), (1,)):
            raise ValueError(
                f"{self._label} returned shape {shape} for a batch of {rows} rows. "
                "Return one value per row, one per element with rows first, or a scalar."
            )
        if weights is not None:
            raise ValueError(
                f"{self._label} returns a scalar, so the given weights cannot be applied to it. "
                "Return one value per row (leave out the mean), or take a sample_weight argument."
            )
        return weighting.weigh_mean(values, rows)
