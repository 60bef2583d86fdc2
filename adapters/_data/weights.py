"""Sample weights and class weights."""

import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.inputs import Batch
from adapters._core.paths import by_path


def check_weights(sample_weight: Any) -> None:
    """Raise for a weight that is negative or not finite."""
    if sample_weight is None:
        return
    for path, leaf in by_path(sample_weight, "sample_weight").items():
        weights = np.asarray(leaf)
        if weights.size and not 0 <= weights.min() <= weights.max() < np.inf:
            bad = weights.max() if weights.min() >= 0 else weights.min()
            raise ValueError(
                f"{path} holds {bad}, but weights must be finite and not negative. "
                "Use 0 to leave a row out."
            )


def check_class_weight(class_weight: Any) -> None:
    """Raise unless this is None or maps class numbers to weights."""
    if class_weight is None:
        return
    if not isinstance(class_weight, Mapping):
        raise TypeError(
            f"class_weight must be a dict like {{0: 1.0, 1: 5.0}}, got {class_weight!r}."
        )
    for label, weight in class_weight.items():
        if not isinstance(label, numbers.Real | np.bool_) or label != int(label):  # type: ignore
            raise ValueError(f"The keys of class_weight must be class numbers, got {label!r}.")
        if not 0 <= weight < np.inf:
            raise ValueError(
                f"class_weight[{label}] is {weight}, but must be finite, not negative."
            )


def with_class_weight(batch: Batch, class_weight: Mapping[int, float] | None) -> Batch:
    """Multiply each label's class weight into the sample weights. Other classes weigh 1."""
    if class_weight is None:
        return batch
    if not isinstance(batch.y, np.ndarray | jax.Array):
        raise ValueError(
            "class_weight needs y to be one array of labels. "
            "For several outputs, pass a dict as sample_weight."
        )
    labels = np.asarray(batch.y)
    if labels.ndim > 1 and labels.shape[-1] == 1:
        labels = labels[..., 0]
    elif labels.ndim > 1 and labels.min() >= 0 and np.allclose(labels.sum(-1), 1, atol=1e-3):
        labels = labels.argmax(-1)  # One-hot or smoothed.
    if labels.dtype.kind == "f" and (labels != np.round(labels)).any():
        raise ValueError("class_weight needs class labels, but y has fractions. Use sample_weight.")
    weights = np.ones(labels.shape, np.float32)
    for label, weight in class_weight.items():
        weights[labels == label] = weight
    if batch.sample_weight is not None:
        # Transposed, NumPy's broadcasting lines the row axes up.
        weights = (weights.T * np.asarray(batch.sample_weight).T).T
    return batch._replace(sample_weight=weights)
