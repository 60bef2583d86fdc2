"""The area under the ROC or precision-recall curve, from histograms of the scores."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.errors import check_choice, check_count
from adapters._core.trees import Array, PyTree
from adapters._scoring.labels import Binary, Decisions, has_classes
from adapters._scoring.sums import namespace, ratio, require_room
from adapters._scoring.weighting import by_cell
from adapters.metrics._counts import Counting

_REACH = math.asinh(1000)


class AUC(Counting):
    """The area under a curve; for several classes, the mean of each against the rest.

    Scores are counted in bins that are evenly spaced in `asinh(logit)`, for logits from -1000 to
    1000. By default a bin is 0.0074 logits wide near 0, and 0.74% of the logit far from it.
    Scores in one bin count as tied. A class needs positive labels to count, and for "ROC" negative
    ones too; if none has, the figure is NaN.

    Args:
        num_thresholds: The number of bins.
        multi_label: Whether each output is a yes or no of its own.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
        curve: "ROC"; "PR" for precision against recall, interpolated as in Keras; or "AP" for
            that curve in steps, which is scikit-learn's average precision.
    """

    higher_is_better = True

    def __init__(
        self,
        *,
        num_thresholds: int = 2048,
        multi_label: bool = False,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
        curve: str = "ROC",
    ) -> None:
        super().__init__(name=name)
        self._curve = str(curve).upper()
        check_choice("curve", self._curve, ("ROC", "PR", "AP"))
        self._bins = check_count("num_thresholds", num_thresholds, 2)
        self._multi_label, self._from_logits = multi_label, from_logits
        if multi_label:
            self._label_kind = Binary(from_logits=from_logits, ignore_label=ignore_label)
        else:
            self._label_kind = Decisions(
                from_logits=from_logits, ignore_label=ignore_label, by_rank=False
            )

    def sums(self, y_true: jax.Array, y_pred: jax.Array, sample_weight: PyTree = None) -> Any:
        count = y_pred.shape[-1] if has_classes(y_pred) else 1
        if count > 1 and not self._multi_label:
            logits = _against_the_rest(y_pred if self._from_logits else _log(y_pred))
            positive = jax.nn.one_hot(y_true, count, dtype=bool)
            sample_weight = jnp.broadcast_to(sample_weight[..., None], logits.shape)
        else:
            logits = y_pred if self._from_logits else _log(y_pred) - _log(1 - y_pred)
            positive = y_true > 0.5
        place = (jnp.arcsinh(logits) / _REACH + 1) * (self._bins / 2)
        bins = jnp.clip(place, 0, self._bins - 1).astype(int).reshape(-1, count)
        rows = positive.reshape(-1, count) * count + jnp.arange(count)[None]
        require_room(f"With {count:,} classes, {self._label}", size := 2 * count * self._bins)
        cells = by_cell(sample_weight.ravel(), (rows * self._bins + bins).ravel(), size)
        return cells.reshape(2, count, self._bins), (sample_weight * jnp.isnan(logits)).sum()

    def result(self, sums: PyTree) -> Any:
        cells, unranked = sums
        xp = namespace(cells)
        totals = cells.sum(-1, keepdims=True)
        negatives, positives = ratio(cells, totals)
        if self._curve == "ROC":
            heights, defined = negatives.cumsum(-1) - negatives / 2, (totals > 0).all(0).sum()
        else:
            heights, defined = _precisions(cells, self._curve == "PR"), (totals[1] > 0).sum()
        unknown = (unranked > 0) | ((defined == 0) & (totals > 0).any())
        return xp.where(unknown, xp.nan, ratio((positives * heights).sum(), defined))


def _precisions(cells: Array, interpolated: bool) -> Array:
    """The precision once each bin is called positive, or its mean as the bin is taken in evenly.

    That mean is the integral of the interpolation by Davis and Goadrich (2006).
    """
    hits, calls = cells[1], cells.sum(0)
    all_hits, all_calls = (part[..., ::-1].cumsum(-1)[..., ::-1] for part in (hits, calls))
    if not interpolated:
        return ratio(all_hits, all_calls)
    slope, growth = ratio(hits, calls), namespace(cells).log1p(ratio(calls, all_calls - calls))
    return slope + (all_hits - slope * all_calls) * ratio(growth, calls)


def _log(probabilities: jax.Array) -> jax.Array:
    """A finite logarithm that, unlike a loss's, keeps the smallest probabilities apart."""
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))


def _against_the_rest(logits: jax.Array) -> jax.Array:
    """`log(p / (1 - p))` for each class, also where the top class's `p` rounds to 1."""
    top = jax.nn.one_hot(logits.argmax(-1), logits.shape[-1], dtype=bool)
    rest = jax.nn.logsumexp(jnp.where(top, -jnp.inf, logits), axis=-1, keepdims=True)
    log_p = jax.nn.log_softmax(logits)
    return jnp.where(top, logits - rest, log_p - jnp.log1p(-jnp.exp(log_p)))
