"""Sample weights and class weights."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import check_number
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, is_array


def check_weights(sample_weight: PyTree) -> None:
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


class ClassWeights:
    """Multiplies each label's class weight into the sample weights. Other classes weigh 1.

    `output_rank` gives the number of axes of the module's output, since values alone cannot tell
    one-hot rows from sequences of 0 and 1.
    """

    def __init__(self, by_class: Any, output_rank: Callable[[Batch], int | None]) -> None:
        if not isinstance(by_class, Mapping):
            raise TypeError(f"class_weight must be a dict like {{0: 1, 1: 5}}, got {by_class!r}.")
        for label, weight in by_class.items():
            if not isinstance(label, numbers.Real | np.bool_) or float(label) % 1:
                raise ValueError(f"The keys of class_weight must be class numbers, got {label!r}.")
            check_number(f"class_weight[{label}]", weight)
        self._by_class, self._output_rank = by_class, output_rank
        self._one_hot: bool | None = None

    def __call__(self, batch: Batch) -> Batch:
        if not is_array(batch.y):
            raise ValueError(
                "class_weight needs y to be one array of labels. "
                "For several outputs, pass a dict as sample_weight."
            )
        labels = np.asarray(batch.y)
        if labels.ndim > 1 and labels.shape[-1] == 1:
            labels = labels[..., 0]
        elif labels.ndim > 1 and self._is_one_hot(batch, labels):
            labels = labels.argmax(-1)
        if labels.dtype.kind == "f" and (labels != np.round(labels)).any():
            raise ValueError(
                "class_weight needs class labels, but y has fractions. Use sample_weight."
            )
        weights = np.ones(labels.shape, np.float32)
        for label, weight in self._by_class.items():
            weights[labels == label] = weight
        if batch.sample_weight is not None:
            # Transposed, NumPy's broadcasting lines the row axes up.
            weights = (weights.T * np.asarray(batch.sample_weight).T).T
        return batch._replace(sample_weight=weights)

    def _is_one_hot(self, batch: Batch, labels: np.ndarray) -> bool:
        """Decided once, so that all batches are read alike."""
        if self._one_hot is None:
            looks_it = labels.min() >= 0 and np.allclose(labels.sum(-1), 1, atol=1e-3)
            self._one_hot = bool(looks_it) and self._output_rank(batch) in (labels.ndim, None)
        return self._one_hot


def with_class_weight(batch: Batch, class_weight: ClassWeights | None) -> Batch:
    return batch if class_weight is None else class_weight(batch)
