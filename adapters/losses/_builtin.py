"""The built-in losses: for classes, for real-valued labels, and penalties on the params."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from adapters._core.errors import check_choice, check_number
from adapters._core.paths import by_path, require_match
from adapters._core.trees import Params, is_inexact, widen
from adapters._scoring import labels
from adapters._scoring.labels import EPSILON, Amounts, Binary, Classes, LabelKind, Rates, Signs
from adapters.losses._base import Loss

__all__ = [
    "L1",
    "L2",
    "BinaryCrossentropy",
    "BinaryFocalCrossentropy",
    "CategoricalFocalCrossentropy",
    "CategoricalHinge",
    "CosineSimilarity",
    "Crossentropy",
    "Hinge",
    "Huber",
    "KLDivergence",
    "LogCosh",
    "MeanAbsoluteError",
    "MeanAbsolutePercentageError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "Poisson",
    "SquaredHinge",
]

Globs = str | Sequence[str] | None


class _Plain(Loss):
    """A loss with no options of its own."""

    _label_kind = LabelKind()

    def __init__(self, *, name: str | None = None, weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)


class _Smoothed(Loss):
    _labels: type[LabelKind]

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
        self._label_kind = self._labels(from_logits=from_logits, ignore_label=ignore_label)
        self._smoothing = check_number("label_smoothing", label_smoothing, 0, 1)


class Crossentropy(
    _Smoothed,
    names="crossentropy cross_entropy categorical_crossentropy sparse_categorical_crossentropy",
):
    """Softmax cross-entropy over the last axis, for class numbers or one-hot labels.

    >>> round(float(Crossentropy()([0, -1], [[0.0, 0.0], [9.0, 1.0]], [1, 0])), 3)
    0.693

    Args:
        label_smoothing: The share of each label that is spread evenly over all classes.
    """

    _labels = Classes

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        logits = self._label_kind.logits(y_pred)
        values = labels.crossentropy(y_true, logits)
        if not self._smoothing:
            return values
        uniform = jax.nn.logsumexp(logits, axis=-1) - logits.mean(-1)
        return (1 - self._smoothing) * values + self._smoothing * uniform


class BinaryCrossentropy(_Smoothed, names="binary_crossentropy bce"):
    """Sigmoid cross-entropy of each output, for labels from 0 to 1.

    Args:
        label_smoothing: The share of each label that is replaced by 0.5.
    """

    _labels = Binary

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        if self._smoothing:
            y_true = y_true + self._smoothing * (0.5 - y_true)
        return optax.losses.sigmoid_binary_cross_entropy(self._label_kind.logits(y_pred), y_true)


class BinaryFocalCrossentropy(Loss, names="binary_focal_crossentropy"):
    """Sigmoid cross-entropy times `(1 - p) ** gamma`, where `p` is the label's probability.

    Args:
        gamma: How strongly easy examples are played down.
        alpha: A factor for positive labels; negative ones get `1 - alpha`. None for neither.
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
        self._gamma = check_number("gamma", gamma)
        self._alpha = None if alpha is None else check_number("alpha", alpha, 0, 1)

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        logits = self._label_kind.logits(y_pred)
        return optax.losses.sigmoid_focal_loss(logits, y_true, alpha=self._alpha, gamma=self._gamma)


class CategoricalFocalCrossentropy(Loss, names="categorical_focal_crossentropy"):
    """Softmax cross-entropy times `alpha * (1 - p) ** gamma`, where `p` is the label's probability.

    Args:
        gamma: How strongly easy examples are played down.
        alpha: A factor for all classes. For one per class, use `fit(class_weight=...)`.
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
        self._gamma, self._alpha = check_number("gamma", gamma), check_number("alpha", alpha)

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        log_p = _log_probabilities(y_true, self._label_kind.logits(y_pred))
        # At p = 1, a power below 1 has an infinite slope.
        focus = jnp.maximum(-jnp.expm1(log_p), EPSILON) ** self._gamma
        return -self._alpha * (y_true * focus * log_p).sum(-1)


class KLDivergence(Loss, names="kl_divergence kld kullback_leibler_divergence"):
    """The Kullback-Leibler divergence of the predicted distribution from the labels'."""

    def __init__(
        self, *, from_logits: bool = True, name: str | None = None, weight: float = 1.0
    ) -> None:
        super().__init__(name=name, weight=weight)
        self._label_kind = Classes(from_logits=from_logits, form="rows")

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        log_p = _log_probabilities(y_true, self._label_kind.logits(y_pred))
        return optax.losses.kl_divergence(log_p, y_true)


def _log_probabilities(y_true: jax.Array, logits: jax.Array) -> jax.Array:
    """Log-probabilities, with 0 where the label is 0, so that a logit of -inf gives no NaN."""
    return jnp.where(y_true == 0, 0, jax.nn.log_softmax(logits))


class Hinge(_Plain, names="hinge"):
    """`max(0, 1 - y_true * y_pred)`, for labels of -1 and 1; a label of 0 counts as -1."""

    _label_kind = Signs()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.hinge_loss(y_pred, y_true)


class SquaredHinge(_Plain, names="squared_hinge"):
    """The square of `Hinge`."""

    _label_kind = Signs()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.hinge_loss(y_pred, y_true) ** 2


class CategoricalHinge(_Plain, names="categorical_hinge"):
    """By how much the label's score fails to lead all others by 1."""

    _label_kind = Classes(form="numbers")

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.multiclass_hinge_loss(y_pred, y_true)


class MeanSquaredError(_Plain, names="mean_squared_error mse"):
    """`(y_true - y_pred) ** 2`."""

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.squared_error(y_pred, y_true)


class MeanAbsoluteError(_Plain, names="mean_absolute_error mae"):
    """`abs(y_true - y_pred)`."""

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return jnp.abs(y_pred - y_true)


class MeanAbsolutePercentageError(_Plain, names="mean_absolute_percentage_error mape"):
    """`100 * abs(y_true - y_pred) / abs(y_true)`, dividing by no less than 1e-7."""

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return 100 * jnp.abs(y_pred - y_true) / jnp.maximum(jnp.abs(y_true), EPSILON)


class MeanSquaredLogarithmicError(_Plain, names="mean_squared_logarithmic_error msle"):
    """`(log(1 + y_true) - log(1 + y_pred)) ** 2`; a negative prediction counts as 0."""

    _label_kind = Amounts()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        y_pred = jnp.where(y_pred < 0, 0, y_pred)
        return optax.losses.squared_error(jnp.log1p(y_pred), jnp.log1p(y_true))


class Poisson(Loss, names="poisson"):
    """`y_pred - y_true * log(y_pred + 1e-7)`, for counts; a negative prediction gives NaN.

    Args:
        log_input: True if the predictions are the logarithms of rates, as from a linear layer.
    """

    def __init__(
        self, *, log_input: bool = False, name: str | None = None, weight: float = 1.0
    ) -> None:
        super().__init__(name=name, weight=weight)
        check_choice("log_input", log_input, (False, True))
        self._label_kind = Amounts() if log_input else Rates()
        self._log_input = log_input

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        if self._log_input:
            return jnp.exp(y_pred) - y_true * y_pred
        return y_pred - y_true * jnp.log(y_pred + EPSILON)


class LogCosh(_Plain, names="log_cosh logcosh"):
    """`log(cosh(y_true - y_pred))`."""

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.log_cosh(y_pred, y_true)


class CosineSimilarity(_Plain, names="cosine_similarity"):
    """Minus the cosine between labels and predictions along the last axis: -1 is best."""

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return -labels.cosine(self._label, y_true, y_pred)


class Huber(Loss, names="huber"):
    """Half the squared error up to `delta`, and linear beyond it.

    Args:
        delta: The size of error at which the loss turns linear.
    """

    _label_kind = LabelKind()

    def __init__(self, *, delta: float = 1.0, name: str | None = None, weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self._delta = check_number("delta", delta)
        if not self._delta:
            raise ValueError("delta=0 makes the loss 0 everywhere. Pass a positive delta.")

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.huber_loss(y_pred, y_true, delta=self._delta)


class _Penalty(Loss):
    _is_weight_decay = True

    def __init__(
        self, *, weight: float = 0.01, paths: Globs = None, name: str | None = None
    ) -> None:
        super().__init__(name=name, weight=weight)
        patterns = [paths] if isinstance(paths, str) else paths
        is_list = isinstance(patterns, Sequence) and all(isinstance(p, str) for p in patterns)
        if patterns is not None and not (is_list and patterns):
            raise TypeError(f"paths must be a glob or a list, such as '*/kernel', got {paths!r}.")
        self._patterns = patterns

    def _chosen(self, params: Params) -> list[jax.Array]:
        leaves = by_path(params)
        if self._patterns is not None:
            found = [require_match(self._label, glob, list(leaves)) for glob in self._patterns]
            leaves = {path: leaves[path] for paths in found for path in paths}
        return widen([leaf for leaf in leaves.values() if is_inexact(leaf)])


class L1(_Penalty, names="l1"):
    """`weight` times the sum of the absolute values of the params."""

    def call(self, params: Params) -> Any:
        # The slope of jnp.abs at 0 is 1, which would push a weight of 0 away.
        sizes = (jnp.where(leaf == 0, 0, jnp.abs(leaf)) for leaf in self._chosen(params))
        return sum(size.sum() for size in sizes)


class L2(_Penalty, names="l2"):
    """`weight` times the sum of the squares of the params."""

    def call(self, params: Params) -> Any:
        return sum((leaf * leaf.conj()).real.sum() for leaf in self._chosen(params))
