"""Losses for classes, and for yes-or-no outputs."""

import jax
import jax.numpy as jnp
import optax

from adapters._core.errors import check_number
from adapters._scoring.labels import (
    EPSILON,
    Binary,
    Classes,
    Signs,
    binary_logits,
    class_logits,
    crossentropy,
)
from adapters.losses._base import Loss, PlainLoss


class Crossentropy(Loss):
    """Softmax cross-entropy over the last axis, for class numbers or one-hot labels.

    Args:
        from_logits: False if the predictions are probabilities.
        label_smoothing: The share of each label that is spread evenly over all classes.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
        weight: A factor for this term in the total.

    >>> round(float(Crossentropy()([0, -1], [[0.0, 0.0], [9.0, 1.0]], [1, 0])), 3)
    0.693
    """

    def __init__(
        self,
        *,
        from_logits: bool = True,
        label_smoothing: float = 0.0,
        ignore_label: int | None = None,
        name: str | None = None,
        weight: float = 1.0,
    ) -> None:
        super().__init__(name=name, weight=weight)
        self._label_kind = Classes(from_logits=from_logits, ignore_label=ignore_label)
        self._from_logits = from_logits
        self._smoothing = check_number("label_smoothing", label_smoothing, 0, 1)

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        logits = class_logits(y_pred, self._from_logits)
        values = crossentropy(y_true, logits)
        if not self._smoothing:
            return values
        uniform = jax.nn.logsumexp(logits, axis=-1) - logits.mean(-1)
        return (1 - self._smoothing) * values + self._smoothing * uniform


class BinaryCrossentropy(Loss):
    """Sigmoid cross-entropy of each output, for labels from 0 to 1.

    Args:
        from_logits: False if the predictions are probabilities.
        label_smoothing: The share of each label that is replaced by 0.5.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    def __init__(
        self,
        *,
        from_logits: bool = True,
        label_smoothing: float = 0.0,
        ignore_label: int | None = None,
        name: str | None = None,
        weight: float = 1.0,
    ) -> None:
        super().__init__(name=name, weight=weight)
        self._label_kind = Binary(from_logits=from_logits, ignore_label=ignore_label)
        self._from_logits = from_logits
        self._smoothing = check_number("label_smoothing", label_smoothing, 0, 1)

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        if self._smoothing:
            y_true = y_true + self._smoothing * (0.5 - y_true)
        logits = binary_logits(y_pred, self._from_logits)
        return optax.losses.sigmoid_binary_cross_entropy(logits, y_true)


class BinaryFocalCrossentropy(Loss):
    """Sigmoid cross-entropy times `(1 - p) ** gamma`, where `p` is the label's probability.

    Args:
        gamma: How strongly easy examples are played down.
        alpha: A factor for positive labels; negative ones get `1 - alpha`. None for neither.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        alpha: float | None = None,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
        weight: float = 1.0,
    ) -> None:
        super().__init__(name=name, weight=weight)
        self._label_kind = Binary(from_logits=from_logits, ignore_label=ignore_label)
        self._from_logits = from_logits
        self._gamma = check_number("gamma", gamma)
        self._alpha = None if alpha is None else check_number("alpha", alpha, 0, 1)

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        logits = binary_logits(y_pred, self._from_logits)
        return optax.losses.sigmoid_focal_loss(logits, y_true, alpha=self._alpha, gamma=self._gamma)


class CategoricalFocalCrossentropy(Loss):
    """Softmax cross-entropy times `alpha * (1 - p) ** gamma`, where `p` is the label's probability.

    Args:
        gamma: How strongly easy examples are played down.
        alpha: A factor for all classes. For one per class, use `fit(class_weight=...)`.
        from_logits: False if the predictions are probabilities.
        ignore_label: A label, such as padding, whose positions do not count.
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        alpha: float = 0.25,
        from_logits: bool = True,
        ignore_label: int | None = None,
        name: str | None = None,
        weight: float = 1.0,
    ) -> None:
        super().__init__(name=name, weight=weight)
        self._label_kind = Classes(from_logits=from_logits, ignore_label=ignore_label, form="rows")
        self._from_logits = from_logits
        self._gamma, self._alpha = check_number("gamma", gamma), check_number("alpha", alpha)

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        log_p = _log_probabilities(y_true, y_pred, self._from_logits)
        # At p = 1, a power below 1 has an infinite slope.
        focus = jnp.maximum(-jnp.expm1(log_p), EPSILON) ** self._gamma
        return -self._alpha * (y_true * focus * log_p).sum(-1)


class KLDivergence(Loss):
    """The Kullback-Leibler divergence of the predicted distribution from the labels'.

    Args:
        from_logits: False if the predictions are probabilities.
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    def __init__(
        self, *, from_logits: bool = True, name: str | None = None, weight: float = 1.0
    ) -> None:
        super().__init__(name=name, weight=weight)
        self._label_kind = Classes(from_logits=from_logits, form="rows")
        self._from_logits = from_logits

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        log_p = _log_probabilities(y_true, y_pred, self._from_logits)
        return optax.losses.kl_divergence(log_p, y_true)


def _log_probabilities(y_true: jax.Array, y_pred: jax.Array, from_logits: bool) -> jax.Array:
    """Log-probabilities, with 0 where the label is 0, so that a logit of -inf gives no NaN."""
    return jnp.where(y_true == 0, 0, jax.nn.log_softmax(class_logits(y_pred, from_logits)))


class Hinge(PlainLoss):
    """`max(0, 1 - y_true * y_pred)`, for labels of -1 and 1; a label of 0 counts as -1.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = Signs()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.hinge_loss(y_pred, y_true)


class SquaredHinge(PlainLoss):
    """The square of `Hinge`.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = Signs()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.hinge_loss(y_pred, y_true) ** 2


class CategoricalHinge(PlainLoss):
    """By how much the label's score fails to lead all others by 1.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = Classes(form="numbers")

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.multiclass_hinge_loss(y_pred, y_true)
