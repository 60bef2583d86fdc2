"""What a module's outputs are, and what its loss takes, found by calling them before training."""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from adapters import Model

Scale = Literal["logits", "probabilities", "softmax", "log-probabilities"]
"""What a module's outputs are. "softmax" means probabilities that sum to 1 in each row."""

# Mild shakes keep a deep network finite, and strong ones move even a lone bias out of 0..1.
_SHAKES = (1, -1, 100, -100)
_ROUNDING = 0.01


def row_shape(model: Model, x: np.ndarray) -> tuple[int, ...]:
    """The shape of the module's output for one row: `()` or `(outputs,)`."""
    outputs = _predict(model, x)
    if not isinstance(outputs, np.ndarray):
        raise TypeError(
            f"The module returns a {type(outputs).__name__}, but an estimator needs one array. "
            "Return only the predictions, and report other terms with adapters.add_loss."
        )
    if outputs.ndim > 2 or outputs.shape[:1] != (len(x),):
        raise ValueError(
            f"The module returns shape {outputs.shape} for {len(x)} rows, but an estimator needs "
            f"({len(x)}, n_outputs). Flatten or pool the other axes before the last layer."
        )
    return outputs.shape[1:]


def scale_of(model: Model, x: np.ndarray) -> Scale:
    """The scale of the module's outputs, from their range as noise is added to the weights.

    Probabilities stay within 0..1 whatever the weights. Logits often begin there, but leave it.
    """
    start, low, high, sums_to_one = model.params, np.inf, -np.inf, True
    for shaken in _shaken(start):
        model.params = shaken
        outputs = _predict(model, x).astype(float).reshape(len(x), -1)
        known = outputs[~np.isnan(outputs)]
        low, high = known.min(initial=low), known.max(initial=high)
        if is_unbounded := high > 1 + _ROUNDING or low < 0 < high - _ROUNDING:
            break
        sums_to_one &= not (abs(outputs.sum(axis=1) - 1) > _ROUNDING).any()
    model.params = start
    if is_unbounded:
        return "logits"
    if low < 0:
        return "log-probabilities"
    return "softmax" if sums_to_one else "probabilities"


def takes_class_numbers(model: Model, x: np.ndarray, classes: int) -> bool:
    # With as many rows as classes, the numbers would broadcast like one row of labels.
    rows = np.arange(classes + 1)
    return _loss(model, x[rows % len(x)], rows % classes) is not None


def ignores_shift(model: Model, classes: int) -> bool | None:
    """Whether the loss sees only differences of logits, as a softmax does; None if unknown."""
    alone = Model(lambda params, x: x, model.loss, params=model.params)
    y = np.eye(2, classes, dtype=np.int32)
    logits = np.random.default_rng(0).random(y.shape, np.float32)
    first, shifted = _loss(alone, logits, y), _loss(alone, logits + 2, y)
    return None if first is None or shifted is None else math.isclose(first, shifted, rel_tol=1e-4)


def _loss(model: Model, x: np.ndarray, y: np.ndarray) -> float | None:
    try:
        return model.evaluate(x, y, batch_size=len(x), verbose=0, return_dict=True)["loss"]
    except Exception:  # The user's loss may reject these labels with any kind of error.
        return None


def _shaken(params: Any) -> Iterator[Any]:
    def shake(weight: jax.Array, strength: int) -> Any:
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            return weight
        noise = np.random.default_rng(0).standard_normal(weight.shape, np.float32)
        return (np.asarray(weight) + strength * noise).astype(weight.dtype)

    yield params
    for strength in _SHAKES:
        yield jax.tree.map(functools.partial(shake, strength=strength), params)


def _predict(model: Model, x: np.ndarray) -> Any:
    return model.predict(x, batch_size=len(x), verbose=0)
