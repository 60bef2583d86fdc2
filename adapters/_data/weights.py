"""`sample_weight` and `class_weight`: checking them, and multiplying one into the other."""

import collections
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from adapters._core.batch import Batch
from adapters._core.compat import has_x64
from adapters._core.devices import Processes
from adapters._core.errors import check_number
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, is_array
from adapters._data.cell_errors import RowOrigin, first_of

Shape = tuple[int, ...]

_RANGE = 1e25


def check_weights(sample_weight: PyTree, origin: RowOrigin, are_typical: bool = True) -> None:
    """Raise for weights that are negative or not finite, or that float32 cannot sum.

    Unless they `are_typical` of their data, they may rightly be next to nothing.
    """
    if sample_weight is None:
        return
    for path, leaf in by_path(sample_weight, "sample_weight").items():
        weights = np.atleast_1d(leaf)
        if weights.size and not 0 <= weights.min() <= weights.max() < np.inf:
            bad = first_of(~((weights >= 0) & (weights < np.inf)))
            raise ValueError(
                f"{origin.cell(path, weights, bad)}, but weights must be finite and not negative. "
                "Use 0 to leave a row out."
            )
        if (largest := float(weights.max(initial=0))) > 1 or are_typical:
            require_summable(path, largest)


def require_summable(name: str, largest: float) -> None:
    """Raise if the largest weight is too large or too small for sums in float32."""
    if largest and not 1 / _RANGE <= largest <= _RANGE and not has_x64():
        raise ValueError(
            f"The weights in {name} reach {largest:.3g}. In float32, sums with such weights come "
            "out as 0 or infinite. Divide them by the largest, which changes no mean."
        )


class Balanced(NamedTuple):
    """`class_weight="balanced"`, with the rows to count: this process's share of them."""

    data: Batch
    processes: Processes


def is_balanced(class_weight: Any) -> bool:
    return isinstance(class_weight, str) and class_weight == "balanced"


class ClassWeights:
    """Multiplies each label's class weight into the sample weights. Other classes weigh 1.

    Values alone cannot tell one-hot rows from sequences of 0 and 1. So `output_shape` gives the
    shape of the module's output, and `wants_classes` says that a loss reads classes from it.
    `check` is given that shape, the first batch, and the classes that have a weight.
    """

    def __init__(
        self,
        by_class: Any,
        output_shape: Callable[[Batch], Shape | None],
        wants_classes: bool,
        check: Callable[[Shape | None, Batch, list[int]], None],
    ) -> None:
        self._output_shape, self._wants_classes, self._check = output_shape, wants_classes, check
        self._one_hot: bool | None = None
        self._by_class: Mapping[Any, float] = {}  # Counting the classes already reads this.
        is_counted = isinstance(by_class, Balanced)
        self._by_class = self._balanced(*by_class) if is_counted else _checked(by_class)
        # The last entry is for labels beyond all keys.
        keys, weights = zip(*sorted(self._by_class.items()), (np.inf, 1), strict=True)
        self._keys, self._weights = np.array(keys), np.array(weights, np.float32)

    def __call__(self, batch: Batch) -> Batch:
        labels = self._classes(batch)
        places = np.searchsorted(self._keys[:-1], labels)
        weights = np.where(self._keys[places] == labels, self._weights[places], np.float32(1))
        return batch._replace(sample_weight=_times(weights, batch.sample_weight))

    def _balanced(self, data: Batch, processes: Processes) -> dict[Any, float]:
        """scikit-learn's `rows / (classes * rows of the class)`. A row counts as its weight."""

        def count() -> list[tuple[float, float]]:
            labels = self._classes(data)
            weights = _times(np.ones(labels.shape), data.sample_weight)
            labels = np.broadcast_to(labels.T, weights.T.shape).T
            counted = (weights > 0) & (labels >= 0 if self._one_hot else np.isfinite(labels))
            classes, places = np.unique(labels[counted], return_inverse=True)
            sums = np.bincount(places, weights[counted])
            return list(zip(classes.tolist(), sums.tolist(), strict=True))

        totals: dict[Any, float] = collections.defaultdict(float)
        for share in processes.gather(processes.on_all(count)):
            for label, total in share:
                totals[label] += total
        rows = sum(totals.values())
        return {label: rows / (len(totals) * total) for label, total in totals.items()}

    def _classes(self, batch: Batch) -> np.ndarray:
        """The class of each label. A row of zeros among one-hot rows has the class -1."""
        if not is_array(batch.y):
            raise ValueError(
                "class_weight needs y to be one array of labels. "
                "For several outputs, pass a dict as sample_weight."
            )
        labels = np.asarray(batch.y)
        if self._one_hot is None:  # Decided once, so that all batches are read alike.
            shape = self._output_shape(batch)
            self._one_hot = self._is_one_hot(labels, batch.sample_weight, shape)
            self._check(shape, batch, [key for key, weight in self._by_class.items() if weight])
        if self._one_hot:
            labels = np.where(labels.any(-1), labels.argmax(-1), -1)
        elif labels.ndim > 1 and labels.shape[-1] == 1:
            labels = labels[..., 0]
        if labels.dtype.kind == "f" and (labels % 1 > 0).any():
            raise ValueError("class_weight needs classes, but y has fractions. Use sample_weight.")
        return labels

    def _is_one_hot(self, labels: np.ndarray, weights: PyTree, shape: Shape | None) -> bool:
        if labels.ndim < 2 or labels.shape[-1] == 1 or len(shape or labels.shape) != labels.ndim:
            return False
        if is_array(weights) and weights.shape == labels.shape[:-1][: weights.ndim]:
            labels = labels[np.asarray(weights) != 0]
        looks_it = labels.min(initial=0) >= 0 and np.allclose(labels.sum(-1), 1, atol=1e-3)
        return bool(self._wants_classes or looks_it)


def _checked(by_class: Any) -> dict[int, float]:
    if is_balanced(by_class):
        raise ValueError(
            "class_weight='balanced' counts the classes of all the training rows, which only fit "
            "on arrays or a frame can do. For a stream or one batch, count your labels and pass "
            "class_weight={c: 1 / n for c, n in zip(*np.unique(labels, return_counts=True))}."
        )
    if not isinstance(by_class, Mapping):
        raise TypeError(
            f"class_weight must be a dict like {{0: 1, 1: 5}}, or 'balanced', got {by_class!r}."
        )
    for label, weight in by_class.items():
        if not isinstance(label, numbers.Real | np.bool_) or float(label) % 1:
            raise ValueError(f"The keys of class_weight must be class numbers, got {label!r}.")
        check_number(f"class_weight[{label}]", weight)
    require_summable("class_weight", max(by_class.values(), default=0))
    return {int(label): float(weight) for label, weight in by_class.items()}


def _times(weights: np.ndarray, sample_weight: PyTree) -> np.ndarray:
    # Transposed, NumPy's broadcasting lines the row axes up.
    return weights if sample_weight is None else (weights.T * np.asarray(sample_weight).T).T


def with_class_weight(batch: Batch, class_weight: ClassWeights | None) -> Batch:
    return batch if class_weight is None else class_weight(batch)
