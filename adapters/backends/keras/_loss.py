"""Keras's losses: its formulas, under our weighting rule, or its own if they were compiled."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jax.typing import DTypeLike

from adapters._core.injection import name_of, without_partial
from adapters._core.paths import snake_case
from adapters._scoring.label_kinds import Binary, Classes, LabelKind
from adapters._scoring.scorer import Offer, Scorer
from adapters._scoring.sums import ratio
from adapters._scoring.terms import Named
from adapters._scoring.weighting import ROWS, Masked, Weighted
from adapters.backends.keras._copy import require_jax
from adapters.backends.keras._private import mask_of
from adapters.losses import Loss

_ONE_LABEL_EACH = (
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error"),
    *("mean_squared_logarithmic_error", "huber", "log_cosh", "poisson", "cosine_similarity"),
)


def translate(given: Any) -> Any:
    if isinstance(given, keras.Metric):
        raise TypeError(
            f"Got the Keras metric {given.name!r} as a loss. Pass it in metrics=, and take the "
            "loss from keras.losses."
        )
    return KerasLoss(given) if callable(given) and not isinstance(given, type) else given


class KerasLoss(Loss):
    """A `keras.Loss`, or a function that takes the labels and the predictions by position.

    One that is `compiled` divides as in Keras: by the count of its values, not by their weights.
    """

    _per_output, _by_count = True, False

    def __init__(self, given: Any, name: str | None = None, compiled: bool = False) -> None:
        require_jax()
        self._by_count = compiled and getattr(given, "reduction", "") != "mean_with_sample_weight"
        self._given, is_object = given, isinstance(given, keras.Loss)
        self._call = given.call if is_object else given
        self._dtype: DTypeLike = given.dtype if is_object else float
        self._is_built_in, reduces = is_built_in(given), is_object and _reduces_itself(given)
        name = name or getattr(given, "name", None) or name_of(given).strip("<>")
        super().__init__(self._reduced if reduces else self._values, name=name)
        if self._is_built_in and not reduces:
            self._label_kind = _label_kind(given)

    def _take(self, scorer: Scorer, offer: Offer, *, differentiated: bool = True) -> Named:
        take = functools.partial(super()._take, scorer, differentiated=differentiated)
        terms = take(offer)
        if not self._by_count or offer.get("sample_weight") is None or self._f == self._reduced:
            return terms
        return {
            name: Weighted(terms[name].total, plain.weight, ROWS if plain.basis == ROWS else None)
            for name, plain in take({**offer, "sample_weight": None}).items()
        }

    def _values(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array | Masked:
        if self._is_built_in and y_pred.ndim == 1:  # It would average the rows, as its last axis.
            y_pred = y_pred[:, None]
        if y_true.ndim == 1 and y_pred.shape[1:] == (1,) and self._call is self._given:
            y_true = y_true[:, None]  # Keras does that for a function.
        values = self._call(*(jnp.asarray(part, self._dtype) for part in (y_true, y_pred)))
        is_masked_by_kind = self._label_kind and self._label_kind.ignore_label is not None
        mask = None if is_masked_by_kind else mask_of(values)
        return values if mask is None else Masked(values, mask)

    def _reduced(
        self, y_true: jax.Array, y_pred: jax.Array, sample_weight: jax.Array | None = None
    ) -> jax.Array:
        is_mean = self._given.reduction in ("sum_over_batch_size", "mean")
        if sample_weight is not None and is_mean and not self._by_count:
            sample_weight = ratio(sample_weight, sample_weight.mean())  # It divides by the count.
        return self._given(y_true, y_pred, sample_weight)


def is_built_in(given: object) -> bool:
    inner = without_partial(given)
    return (inner if inspect.isfunction(inner) else type(inner)).__module__.startswith("keras.")


def _reduces_itself(loss: keras.Loss) -> bool:
    return loss.reduction == "sum" or type(loss).__call__ is not keras.Loss.__call__


def _label_kind(loss: Any) -> LabelKind | None:
    """What one of Keras's own losses expects. Keras itself checks neither labels nor scale."""
    if isinstance(loss, keras.Loss):
        name, settings = snake_case(type(loss).__name__), loss.get_config()
    else:
        arguments = inspect.signature(loss).parameters.values()
        name, settings = name_of(loss), {one.name: one.default for one in arguments}
    if settings.get("axis", -1) != -1:
        return None
    from_logits = bool(settings.get("from_logits"))
    if name == "sparse_categorical_crossentropy":
        ignored = settings["ignore_class"]
        return Classes(from_logits=from_logits, ignore_label=ignored, form="numbers_only")
    if name in ("categorical_crossentropy", "categorical_focal_crossentropy"):
        return Classes(from_logits=from_logits, form="rows")
    if name in ("binary_crossentropy", "binary_focal_crossentropy"):
        return Binary(from_logits=from_logits)
    return LabelKind() if name in _ONE_LABEL_EACH else None
