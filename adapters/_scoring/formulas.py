"""The arithmetic that losses and metrics share."""

import jax
import jax.numpy as jnp
import optax

EPSILON = 1e-7
"""How close to 0 or 1 a probability may come before its logarithm is taken, as in Keras."""


def class_logits(y_pred: jax.Array, from_logits: bool | None) -> jax.Array:
    """Logits over the last axis, from logits or probabilities."""
    return y_pred if from_logits else jnp.log(jnp.maximum(y_pred, EPSILON))


def binary_logits(y_pred: jax.Array, from_logits: bool | None) -> jax.Array:
    """One logit for each element, from logits or probabilities."""
    if from_logits:
        return y_pred
    return jnp.log(jnp.maximum(y_pred, EPSILON)) - jnp.log(jnp.maximum(1 - y_pred, EPSILON))


def crossentropy(y_true: jax.Array, logits: jax.Array) -> jax.Array:
    """Cross-entropy against class numbers, or against rows of probabilities."""
    if y_true.ndim == logits.ndim:
        return optax.losses.safe_softmax_cross_entropy(logits, y_true)
    # Where no check has seen the labels, -1 gives NaN as 10 does, and not the last class.
    y_true = jnp.where(y_true < 0, logits.shape[-1], y_true)
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, y_true)


def cosine(who: str, y_true: jax.Array, y_pred: jax.Array) -> jax.Array:
    """The cosine of the angle along the last axis; 0 for a vector of zeros."""
    if y_pred.ndim < 2:
        raise ValueError(
            f"{who} needs a vector for each row, but got predictions of shape {y_pred.shape}. "
            "For one number a row, use 'mse'."
        )
    return optax.losses.cosine_similarity(y_pred, y_true, epsilon=1e-12)
