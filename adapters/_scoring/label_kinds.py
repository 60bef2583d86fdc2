"""What a loss or metric expects of labels and predictions: shapes, range and scale."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing
from adapters._core.trees import PyTree, as_float, is_array
from adapters._scoring.weighting import spread, weights_fit

_SLACK = 0.02
"""How far from 1 a row of probabilities may sum: enough for bfloat16."""
_LEAST = 1e-30
"""The least probability that counts. Its reciprocal, in the gradient, must not overflow."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelKind:
    """Real-valued labels in the shape of the predictions; the base of the other kinds.

    `from_logits` is the scale of the predictions, or None if any will do.
    """

    from_logits: bool | None = None
    ignore_label: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.from_logits, bool | np.bool_ | None):
            raise TypeError(f"from_logits must be True or False, got {self.from_logits!r}.")
        if not isinstance(self.ignore_label, numbers.Integral | None):
            raise TypeError(f"ignore_label must be an integer, got {self.ignore_label!r}.")

    def prepare(
        self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree
    ) -> tuple[Any, Any, Any]:
        """Labels and predictions that fit each other, and a mask of what counts, or None.

        A label that is ignored or has no weight may be anything, so it is made harmless.
        """
        for what, value in (("predictions", y_pred), ("labels", y_true)):
            if not is_array(value):
                keys = f" with keys {listing(value)}" if isinstance(value, Mapping) else ""
                raise TypeError(
                    f"{who} needs one array of {what}, got a {type(value).__name__}{keys}. For "
                    "several outputs, make outputs, labels, losses and metrics dicts with the "
                    "same keys, or write a function that picks one."
                )
        y_pred = as_float(y_pred)
        y_true, mask = self.conform(who, jnp.asarray(y_true), y_pred, weights)
        return y_true, y_pred, mask

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        """Raise for a label that cannot be right. Shapes are left to `prepare`."""

    def check_predictions(self, who: str, y_pred: Callable[[], np.ndarray]) -> None:
        """Raise for predictions that cannot be right. Calling `y_pred` compiles a forward pass."""
        if self.from_logits is None or self.from_logits:
            return
        if (values := y_pred()).size and self._needs_scale(values):
            low, high = values.min(), values.max()
            if low < -_SLACK or high > 1 + _SLACK:
                raise ValueError(
                    f"{who} has from_logits=False, but the predictions run from {low:.3g} to "
                    f"{high:.3g}, so they are not probabilities. Give it from_logits=True."
                )

    def of_probabilities(self, y_pred: jax.Array) -> jax.Array:
        """Predictions on the scale that this kind expects, from those of a softmax or a sigmoid."""
        if not (self.from_logits and self._needs_scale(y_pred)):
            return y_pred
        log_p = jnp.log(jnp.maximum(y_pred := as_float(y_pred), _LEAST))
        if self._reads_classes(y_pred):
            return log_p
        return log_p - jnp.log(jnp.maximum(1 - y_pred, jnp.finfo(y_pred.dtype).epsneg / 2))

    def _needs_scale(self, y_pred: PyTree) -> bool:
        return True

    def _reads_classes(self, y_pred: PyTree) -> bool:
        return False

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        if y_pred.shape not in (y_true.shape, (*y_true.shape, 1)) and (
            y_true.shape != (*y_pred.shape, 1)
        ):
            raise ValueError(
                f"{who} got labels of shape {y_true.shape} and predictions of shape "
                f"{y_pred.shape}, but needs one label for each prediction. Change the module's "
                "output size or the labels; for class numbers, use 'crossentropy' and 'accuracy'."
            )
        y_true = as_float(y_true).reshape(y_pred.shape)
        mask = None if self.ignore_label is None else y_true != self.ignore_label
        return _blanked(who, y_true, mask, weights, 1), mask

    def _stray(self, y_true: np.ndarray, low: float, high: float, whole: bool = False) -> Any:
        """A label outside `low..high`, or with a fraction if it must be `whole`; else None."""
        least, most = y_true.min(), y_true.max()
        if not low <= least <= most <= high and self.ignore_label is not None:
            y_true = y_true[y_true != self.ignore_label]
            least, most = (y_true.min(), y_true.max()) if y_true.size else (low, high)
        if not low <= least <= most <= high:
            return most if least >= low else least
        if whole and y_true.dtype.kind not in "biu":
            return next(iter(y_true[y_true != np.floor(y_true)]), None)
        return None


class Amounts(LabelKind):
    """Labels that are not negative."""

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        if (label := self._stray(y_true, 0, np.inf)) is not None:
            raise ValueError(
                f"{who} got the label {label!s}, but needs labels of at least 0. "
                "For labels of either sign, use 'mse'."
            )


class Rates(Amounts):
    """Counts, against predictions that are not negative either."""

    def check_predictions(self, who: str, y_pred: Callable[[], np.ndarray]) -> None:
        if (negative := (given := y_pred())[given < 0]).size:
            raise ValueError(
                f"{who} expects rates, but got the prediction {negative.min():.3g}, which makes it "
                "NaN. End the module with exp or softplus or, if it predicts the logarithms of "
                "rates, use adapters.losses.Poisson(log_input=True)."
            )


class Signs(LabelKind):
    """Labels of -1 and 1, or 0 and 1, which become -1 and 1."""

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        if (label := self._stray(y_true, -1, 1, whole=True)) is not None:
            raise ValueError(
                f"{who} got the label {label!s}, but needs labels of -1 and 1, or 0 and 1. "
                "For more than two classes, use 'categorical_hinge'."
            )

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        y_true, mask = super().conform(who, y_true, y_pred, weights)
        return jnp.where(y_true == 0, -1, y_true), mask


class Binary(LabelKind):
    """One label from 0 to 1 for each prediction."""

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        if (label := self._stray(y_true, 0, 1)) is not None:
            raise ValueError(
                f"{who} got the label {label!s}, but each prediction is a yes or no, so labels "
                "must lie between 0 and 1. For more classes, give the module one output for each "
                "and use 'crossentropy'; for regression, use 'mse' and 'mae'."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes(LabelKind):
    """One class for each row of scores, as a number or as a row of probabilities.

    The loss or metric gets its labels in this `form`. "numbers_only" refuses rows.
    """

    form: Literal["as_given", "numbers", "rows", "numbers_only"] = "as_given"

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        if not has_classes(y_pred):
            return
        count = y_pred.shape[-1]
        if y_true.ndim == y_pred.ndim and y_true.shape[-1] == count:
            self._check_rows(who, y_true)
        elif y_true.ndim == y_pred.ndim - 1 or y_true.shape[y_pred.ndim - 1 :] == (1,):
            label = self._stray(y_true, 0, count - 1, whole=True)
            if label is not None:
                raise ValueError(
                    f"{who} got the label {label!s}, but the predictions have {count} classes, so "
                    f"labels must be whole numbers from 0 to {count - 1}. Renumber the labels or "
                    "change the module's output size. To leave a label out, give it a "
                    "sample_weight of 0, or set ignore_label on a built-in loss or metric."
                )

    def _reads_classes(self, y_pred: PyTree) -> bool:
        return True

    def _check_rows(self, who: str, y_true: np.ndarray) -> None:
        if not (least := y_true.min()) >= 0:
            found = f"the label {least!s}"
        elif (most := np.einsum("...i->...", y_true.astype(np.float32)).max()) > 1 + _SLACK:
            found = f"a row of labels that sums to {most:g}"
        else:
            return
        raise ValueError(
            f"{who} got {found}, but labels in the shape of the predictions must be one-hot rows "
            "or probabilities. If several labels can be true at once, use 'binary_crossentropy', "
            "'binary_accuracy', and multi_label=True in Precision, Recall, F1Score and AUC."
        )

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        if not has_classes(y_pred):
            raise ValueError(
                f"{who} needs a score for each of two or more classes, but got predictions of "
                f"shape {y_pred.shape} for labels of shape {y_true.shape}. With a single output, "
                "use 'binary_crossentropy' and 'accuracy'."
            )
        shape = y_pred.shape[:-1]
        if y_true.shape == y_pred.shape and self.form != "numbers_only":
            rows = _blanked(who, as_float(y_true), None, weights, 0)
            # A row of zeros names no class, so no prediction can match it.
            ids = jnp.where(rows.max(-1) > 0, rows.argmax(-1), -1)
            mask = None if self.ignore_label is None else ids != self.ignore_label
            return ids if self.form == "numbers" else rows, mask
        if y_true.shape not in (shape, (*shape, 1)):
            one_hot = "" if self.form == "numbers_only" else f", or one-hot rows: {y_pred.shape}"
            raise ValueError(
                f"{who} got labels of shape {y_true.shape} and predictions of shape "
                f"{y_pred.shape}. With classes on the last axis, it needs class numbers of shape "
                f"{shape}{one_hot}."
            )
        ids = y_true.reshape(shape).astype(jnp.int32)
        mask = None if self.ignore_label is None else ids != self.ignore_label
        ids = _blanked(who, ids, mask, weights, 0)
        if self.form == "rows":
            return jax.nn.one_hot(ids, y_pred.shape[-1], dtype=y_pred.dtype), mask
        return ids, mask


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decisions(LabelKind):
    """`Binary` for a single output, and class numbers for several."""

    by_rank: bool = True  # Whether the scale matters only with one output, as for an argmax.

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        self._for(y_pred).check(who, y_true, y_pred)

    def _needs_scale(self, y_pred: PyTree) -> bool:
        return not (self.by_rank and has_classes(y_pred))

    def _reads_classes(self, y_pred: PyTree) -> bool:
        return has_classes(y_pred)

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        return self._for(y_pred).conform(who, y_true, y_pred, weights)

    def _for(self, y_pred: PyTree) -> LabelKind:
        if has_classes(y_pred):
            return Classes(ignore_label=self.ignore_label, form="numbers")
        return Binary(ignore_label=self.ignore_label)


def has_classes(y_pred: PyTree) -> bool:
    """Whether predictions have a last axis of two or more scores."""
    return y_pred.ndim > 1 and y_pred.shape[-1] > 1


def _blanked(who: str, y_true: PyTree, mask: PyTree, weights: PyTree, blank: int) -> Any:
    if weights is not None and weights_fit(weights, y_true.shape):
        y_true = jnp.where(spread(who, weights, y_true.shape) != 0, y_true, blank)
    return y_true if mask is None else jnp.where(mask, y_true, blank)
