"""What a loss or metric expects of labels and predictions: shapes, range and scale."""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adapters._core.errors import listing
from adapters._core.outputs import OwnLoss
from adapters._core.trees import PyTree, as_float, is_array
from adapters._scoring.weighting import spread, weights_fit

EPSILON = 1e-7  # How close to 0 or 1 a probability may come before its logarithm, as in Keras.
_SLACK = 0.02  # How far from 1 a row of probabilities may sum: enough for bfloat16.
_LEAST = 1e-30  # The least probability whose reciprocal, in the gradient, is sure not to overflow.

# What a step hands to losses and metrics, under names that no function can ask for.
OUTPUTS, MASK, IGNORED, ADDED = "<outputs>", "<mask>", "<ignored>", "<added>"
ALLOW, LOSSES, AS_COMPILED = "<allow>", "<losses>", "<as compiled>"


class OutputInfo(NamedTuple):
    """What is known of a module's outputs, by the path of each.

    Attributes:
        names: For an output that has only a position, the name of the layer that gives it.
        masks: Which positions of an output count.
        probabilities: The outputs that lie between 0 and 1, as after a softmax or a sigmoid.
        own_loss: The loss that the module has worked out for itself, if any.
    """

    names: Mapping[str, str] = {}
    masks: Mapping[str, jax.Array | None] = {}
    probabilities: Collection[str] = ()
    own_loss: OwnLoss | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelKind:
    """Real-valued labels in the shape of the predictions; the base of the other kinds.

    `from_logits` is the scale of the predictions, or None if any will do.
    """

    from_logits: bool | None = None
    ignore_label: int | None = None
    _range: ClassVar[tuple[float, float, bool] | None] = None  # Least, most, and whether whole.
    _advice: ClassVar[str]

    def __post_init__(self) -> None:
        if not isinstance(self.from_logits, bool | np.bool_ | None):
            raise TypeError(f"from_logits must be True or False, got {self.from_logits!r}.")
        if not isinstance(self.ignore_label, numbers.Integral | None):
            raise TypeError(f"ignore_label must be an integer, got {self.ignore_label!r}.")

    def given(self, y_pred: PyTree) -> "LabelKind":
        """The kind that applies to predictions of this shape."""
        return self

    def prepare(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, ...]:
        """Labels and predictions that fit each other, and a mask of what counts, or None."""
        for what, value in (("predictions", y_pred), ("labels", y_true)):
            if not is_array(value):
                keys = f" with keys {listing(value)}" if isinstance(value, Mapping) else ""
                raise TypeError(
                    f"{who} needs one array of {what}, got a {type(value).__name__}{keys}. For "
                    "several outputs, make outputs, labels, losses and metrics dicts with the "
                    "same keys, or write a function that picks one."
                )
        y_pred = as_float(y_pred)
        y_true, mask = self.given(y_pred).conform(who, jnp.asarray(y_true), y_pred, weights)
        return y_true, y_pred, mask

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        """The labels in the form that the function takes, and their mask."""
        if y_true.shape not in (y_pred.shape, (*y_pred.shape, 1)) and (
            y_pred.shape != (*y_true.shape, 1)
        ):
            raise ValueError(
                f"{who} got labels of shape {y_true.shape} and predictions of shape "
                f"{y_pred.shape}, but needs one label for each prediction. Change the module's "
                "output size or the labels; for class numbers, use 'crossentropy' and 'accuracy'."
            )
        y_true = as_float(y_true).reshape(y_pred.shape)
        mask = self._mask(y_true)
        return _blanked(y_true, mask, weights, 1), mask

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        """Raise for a label that cannot be right. Shapes are left to `prepare`."""
        if self._range and (label := self._stray(y_true, *self._range)) is not None:
            raise ValueError(f"{who} got the label {label!s}, but {self._advice}")

    def check_predictions(self, who: str, y_pred: Callable[[], np.ndarray]) -> None:
        """Raise for predictions that cannot be right. Calling `y_pred` compiles a forward pass."""
        if self.from_logits is None or self.from_logits or not (values := y_pred()).size:
            return
        low, high = values.min(), values.max()
        if self.given(values).from_logits is not None and (low < -_SLACK or high > 1 + _SLACK):
            raise ValueError(
                f"{who} has from_logits=False, but the predictions run from {low:.3g} to "
                f"{high:.3g}, so they are not probabilities. Give it from_logits=True."
            )

    def of_probabilities(self, y_pred: jax.Array) -> jax.Array:
        """Predictions on the scale that this kind expects, from those of a softmax or a sigmoid."""
        if not (kind := self.given(y_pred)).from_logits:
            return y_pred
        y_pred = as_float(y_pred)
        return kind._logits(y_pred, _LEAST, jnp.finfo(y_pred.dtype).epsneg / 2)  # noqa: SLF001

    def logits(self, y_pred: jax.Array) -> jax.Array:
        """Logits, from predictions on this kind's scale."""
        return y_pred if self.from_logits else self._logits(y_pred, EPSILON, EPSILON)

    def _logits(self, p: jax.Array, from_0: Any, from_1: Any) -> jax.Array:
        log_p = jnp.log(jnp.maximum(p, from_0))
        return log_p if isinstance(self, Classes) else log_p - jnp.log(jnp.maximum(1 - p, from_1))

    def _mask(self, y_true: jax.Array) -> jax.Array | None:
        return None if self.ignore_label is None else y_true != self.ignore_label

    def _stray(self, y_true: np.ndarray, low: float, high: float, whole: bool) -> Any:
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

    _range = 0, np.inf, False
    _advice = "needs labels of at least 0. For labels of either sign, use 'mse'."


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

    _range = -1, 1, True
    _advice = (
        "needs labels of -1 and 1, or 0 and 1. For more than two classes, use 'categorical_hinge'."
    )

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        y_true, mask = super().conform(who, y_true, y_pred, weights)
        return jnp.where(y_true == 0, -1, y_true), mask


class Binary(LabelKind):
    """One label from 0 to 1 for each prediction."""

    _range = 0, 1, False
    _advice = (
        "each prediction is a yes or no, so labels must lie between 0 and 1. For more classes, "
        "give the module one output for each and use 'crossentropy'; for regression, use 'mse' "
        "and 'mae'."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classes(LabelKind):
    """One class for each row of scores, as a number or as a row of probabilities.

    The loss or metric gets its labels in this `form`. "numbers_only" refuses rows.
    """

    form: Literal["as_given", "numbers", "rows", "numbers_only"] = "as_given"

    def conform(self, who: str, y_true: PyTree, y_pred: PyTree, weights: PyTree) -> tuple[Any, Any]:
        if not has_classes(y_pred):
            raise ValueError(
                f"{who} needs a score for each of two or more classes, but got predictions of "
                f"shape {y_pred.shape} for labels of shape {y_true.shape}. With a single output, "
                "use 'binary_crossentropy' and 'accuracy'."
            )
        if y_true.shape == y_pred.shape and self.form != "numbers_only":
            rows = _blanked(as_float(y_true), None, weights, 0)
            # A row of zeros names no class, so no prediction can match it.
            ids = jnp.where(rows.max(-1) > 0, rows.argmax(-1), -1)
            return ids if self.form == "numbers" else rows, self._mask(ids)
        if y_true.shape not in (shape := y_pred.shape[:-1], (*shape, 1)):
            one_hot = "" if self.form == "numbers_only" else f", or one-hot rows: {y_pred.shape}"
            raise ValueError(
                f"{who} got labels of shape {y_true.shape} and predictions of shape "
                f"{y_pred.shape}. With classes on the last axis, it needs class numbers of shape "
                f"{shape}{one_hot}."
            )
        ids = y_true.reshape(shape).astype(jnp.int32)
        ids = _blanked(ids, mask := self._mask(ids), weights, 0)
        if self.form == "rows":
            return jax.nn.one_hot(ids, y_pred.shape[-1], dtype=y_pred.dtype), mask
        return ids, mask

    def check(self, who: str, y_true: np.ndarray, y_pred: PyTree) -> None:
        if not has_classes(y_pred):
            return
        count, axis = y_pred.shape[-1], y_pred.ndim - 1
        if y_true.shape[axis:] == (count,):
            _check_rows(who, y_true)
        elif y_true.ndim == axis or y_true.shape[axis:] == (1,):
            label = self._stray(y_true, 0, count - 1, whole=True)
            if label is not None:
                raise ValueError(
                    f"{who} got the label {label!s}, but the predictions have {count} classes, so "
                    f"labels must be whole numbers from 0 to {count - 1}. Renumber the labels or "
                    "change the module's output size. To leave a label out, give it a "
                    "sample_weight of 0, or set ignore_label on a built-in loss or metric."
                )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decisions(LabelKind):
    """`Binary` for a single output, and class numbers for several."""

    by_rank: bool = True  # Whether the scale matters only with one output, as for an argmax.

    def given(self, y_pred: PyTree) -> LabelKind:
        if not has_classes(y_pred):
            return Binary(from_logits=self.from_logits, ignore_label=self.ignore_label)
        from_logits = None if self.by_rank else self.from_logits
        return Classes(from_logits=from_logits, ignore_label=self.ignore_label, form="numbers")


def has_classes(y_pred: PyTree) -> bool:
    """Whether predictions have a last axis of two or more scores."""
    return y_pred.ndim > 1 and y_pred.shape[-1] > 1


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


def _blanked(y_true: PyTree, mask: PyTree, weights: PyTree, blank: int) -> Any:
    """A label that is ignored or has no weight may be anything, so it is made harmless."""
    if weights is not None and weights_fit(weights, y_true.shape):
        y_true = jnp.where(spread("", weights, y_true.shape) != 0, y_true, blank)
    return y_true if mask is None else jnp.where(mask, y_true, blank)


def _check_rows(who: str, y_true: np.ndarray) -> None:
    least, most = y_true.min(), np.einsum("...i->...", y_true.astype(np.float32)).max()
    if not least >= 0 or most > 1 + _SLACK:
        found = f"a row of labels that sums to {most:g}" if least >= 0 else f"the label {least!s}"
        raise ValueError(
            f"{who} got {found}, but labels in the shape of the predictions must be one-hot rows "
            "or probabilities. If several labels can be true at once, use 'binary_crossentropy', "
            "'binary_accuracy', and multi_label=True in Precision, Recall, F1Score and AUC."
        )
