"""What a loss or metric expects of labels and predictions: shapes, range and scale."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adapters._core.errors import listing
from adapters._core.trees import PyTree, as_float, is_array
from adapters._jaxpr.analysis import equations, shape_of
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


# Labels with or without a last axis of 1, whichever a user's function was written for.
#
# Given (n,) and (n, 1), `y_true - y_pred` needs the axis added, and `y_true - y_pred[:, 0]` needs
# it left out. The wrong choice fails or makes an n by n array, and a trace shows either.


_TRIAL_ROWS = 1013
"""A row count that no other axis is likely to have, so that n by n cannot be rows by classes."""


def aligned_labels(call: Callable[..., PyTree], offer: Mapping[str, Any], rows: int) -> PyTree:
    """The form of `offer["y_true"]` that suits `call`; the given one, if it does as well as any."""
    labels, structure = jax.tree.flatten(offer.get("y_true"))
    preds, other_structure = jax.tree.flatten(offer.get("y_pred"))
    if structure != other_structure:  # type: ignore[operator]
        return offer.get("y_true")
    forms = [_forms(label, pred) for label, pred in zip(labels, preds, strict=True)]
    closest = [options[-1] for options in forms]
    count = math.prod(map(len, forms))
    if count == 1:
        return offer.get("y_true")
    choices = itertools.product(*forms) if count <= 16 else (labels, closest)
    candidates = [jax.tree.unflatten(structure, choice) for choice in choices]
    for size in (_TRIAL_ROWS, rows):  # Some functions work at one batch size only.
        scores = [_square_arrays(call, {**offer, "y_true": y}, rows, size) for y in candidates]
        if min(scores) < math.inf:
            return candidates[scores.index(min(scores))]
    # The function cannot be traced: equal shapes are the safest, and the real call reports a fault.
    equal = [
        new if len(options) > 1 and new.shape == pred.shape else options[0]
        for new, pred, options in zip(closest, preds, forms, strict=True)
    ]
    return jax.tree.unflatten(structure, equal)


def unbroadcast(call: Callable[..., PyTree], offer: Mapping[str, Any], rows: int) -> PyTree:
    """`aligned_labels` for a function that makes its own predictions, whose shape is not known."""
    y_true = offer.get("y_true")
    if y_true is None or not is_array(y_true) or y_true.shape not in ((rows,), (rows, 1)):
        return y_true
    if not 0 < _square_arrays(call, dict(offer), rows, _TRIAL_ROWS) < math.inf:
        return y_true
    other = y_true[:, None] if y_true.ndim == 1 else y_true[:, 0]
    return y_true if _square_arrays(call, {**offer, "y_true": other}, rows, _TRIAL_ROWS) else other


def _forms(y_true: PyTree, y_pred: PyTree) -> list[Any]:
    if is_array(y_true) and is_array(y_pred) and y_true.shape != y_pred.shape:
        if y_pred.shape == (*y_true.shape, 1):
            return [y_true, y_true[..., None]]
        if y_true.ndim > 1 and y_true.shape[-1] == 1:
            return [y_true, y_true[..., 0]]
    return [y_true]


def _square_arrays(call: Callable[..., Any], offer: dict[str, Any], rows: int, size: int) -> float:
    """How many arrays with two row axes `call` makes for `size` rows; infinity if it fails."""

    def resized(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = (size, *leaf.shape[1:]) if leaf.shape[:1] == (rows,) else leaf.shape
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    try:
        data = {name: offer.get(name) for name in ("x", "y_true", "y_pred", "sample_weight")}
        data = {name: jax.tree.map(resized, data[name]) for name in data.keys() & offer.keys()}
        jaxpr = jax.make_jaxpr(lambda data: call(offer | data))(data)
    except Exception:  # The wrong form can fail in any way. A real fault shows in the real call.
        return math.inf
    shapes = (shape_of(v) for e, _ in equations(jaxpr) for v in e.outvars)
    return sum(shape.count(size) > 1 for shape in shapes)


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


# Entries of an offer that no function can ask for.
OUTPUTS, MASK, IGNORED, ADDED, ALLOW = "<outputs>", "<mask>", "<ignored>", "<added>", "<allow>"
LOSSES = "<losses>"


@dataclasses.dataclass(frozen=True)
class OutputInfo:
    """What is known of a module's outputs, by the path of each.

    Attributes:
        names: For an output that has only a position, the name of the layer that gives it.
        masks: Which positions of an output count.
        probabilities: The outputs that lie between 0 and 1, as after a softmax or a sigmoid.
    """

    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    masks: Mapping[str, jax.Array | None] = dataclasses.field(default_factory=dict)
    probabilities: Collection[str] = ()


class NamedOutput(str):
    """The path of an output whose labels and weights may be keyed by its `name`."""

    name: str

    def __new__(cls, path: str, name: str) -> Self:
        output = super().__new__(cls, path)
        output.name = name
        return output


def masked_weights(offer: Mapping[str, Any], shape: tuple[int, ...]) -> PyTree:
    """The sample weights for values of this shape, with 0 wherever the output is masked.

    Values that no longer have the mask's axes are taken to have dealt with it.
    """
    weights, mask = offer.get("sample_weight"), offer.get(MASK)
    if mask is None or shape[: mask.ndim] != mask.shape:
        return weights
    if weights is None:
        return mask.astype(float)
    if not (is_array(weights) and weights_fit(weights, shape)):
        return weights
    shape = shape[: max(mask.ndim, weights.ndim)]
    return jnp.where(spread("", mask, shape) != 0, spread("", weights, shape), 0)
