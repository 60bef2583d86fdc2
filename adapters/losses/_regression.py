"""Losses for real-valued labels."""

import jax
import jax.numpy as jnp
import optax

from adapters._core.errors import check_choice, check_number
from adapters._scoring.labels import EPSILON, Amounts, LabelKind, Rates, cosine
from adapters.losses._base import Loss, PlainLoss


class MeanSquaredError(PlainLoss):
    """`(y_true - y_pred) ** 2`.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = LabelKind()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.squared_error(y_pred, y_true)


class MeanAbsoluteError(PlainLoss):
    """`abs(y_true - y_pred)`.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = LabelKind()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return jnp.abs(y_pred - y_true)


class MeanAbsolutePercentageError(PlainLoss):
    """`100 * abs(y_true - y_pred) / abs(y_true)`, dividing by no less than 1e-7.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = LabelKind()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return 100 * jnp.abs(y_pred - y_true) / jnp.maximum(jnp.abs(y_true), EPSILON)


class MeanSquaredLogarithmicError(PlainLoss):
    """`(log(1 + y_true) - log(1 + y_pred)) ** 2`; a negative prediction counts as 0.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = Amounts()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        y_pred = jnp.where(y_pred < 0, 0, y_pred)
        return optax.losses.squared_error(jnp.log1p(y_pred), jnp.log1p(y_true))


class Poisson(Loss):
    """`y_pred - y_true * log(y_pred + 1e-7)`, for counts; a negative prediction gives NaN.

    Args:
        log_input: True if the predictions are the logarithms of rates, as from a linear layer.
        name: Its key in the logs.
        weight: A factor for this term in the total.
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


class LogCosh(PlainLoss):
    """`log(cosh(y_true - y_pred))`.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = LabelKind()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.log_cosh(y_pred, y_true)


class CosineSimilarity(PlainLoss):
    """Minus the cosine between labels and predictions along the last axis: -1 is best.

    Args:
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = LabelKind()

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return -cosine(self._label, y_true, y_pred)


class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond it.

    Args:
        delta: The size of error at which the loss turns linear.
        name: Its key in the logs.
        weight: A factor for this term in the total.
    """

    _label_kind = LabelKind()

    def __init__(self, *, delta: float = 1.0, name: str | None = None, weight: float = 1.0) -> None:
        super().__init__(name=name, weight=weight)
        self._delta = check_number("delta", delta)
        if not self._delta:
            raise ValueError("delta=0 makes the loss 0 everywhere. Pass a positive delta.")

    def call(self, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
        return optax.losses.huber_loss(y_pred, y_true, delta=self._delta)
