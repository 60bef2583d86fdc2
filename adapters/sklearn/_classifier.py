"""The classifier."""

import functools
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_scalar
from sklearn.utils.multiclass import check_classification_targets

from adapters import Model
from adapters.losses import BinaryCrossentropy, Crossentropy
from adapters.sklearn._estimator import Estimator, outputs_of, row_shape
from adapters.sklearn._tables import Table

# A float32 output may round to 0 or 1, and the logarithm should stay finite.
_LEAST = float(np.finfo(np.float32).tiny)
# Mild shakes keep a deep network finite, and strong ones move even a lone bias out of 0..1.
_SHAKES = (0, 1, -1, 100, -100)
_ROUNDING = 0.01

Scale = Literal["logits", "probabilities", "softmax", "log-probabilities"]
"""What a module's outputs are. "softmax" means probabilities that sum to 1 in each row."""


class Classifier(ClassifierMixin, Estimator):
    """A scikit-learn classifier that trains a module from any JAX framework.

    Args:
        module: Anything that `Model` takes, or a function or class that asks by name for
            `n_outputs`, and if it likes `n_features` and `rng`, and makes one. It has an output for
            each class, or a single one for two classes, and gives logits or probabilities.
        epochs: How many passes over the rows to make; with `early_stopping`, the most.
        batch_size: Rows per step.
        learning_rate: The optimizer's rate. None means 0.003, or a ready optimizer's own.
        optimizer: A name, a function of the rate such as `optax.adamw`, or a ready optimizer.
            By default a compiled Keras model's own, or else "adam".
        loss: As for `Model`; it gets class numbers. By default a compiled Keras model's own, or
            else cross-entropy.
        class_weight: A dict of weights by label, or "balanced". They multiply `sample_weight`.
        early_stopping: Whether to hold out a stratified part of the rows, stop once their loss no
            longer falls, and keep the weights of the best epoch.
        validation_fraction: The size of that part.
        n_iter_no_change: How many epochs without improvement end the fit.
        tol: The fall in that loss that counts as an improvement.
        random_state: Decides `rng`, the starting weights, the shuffle and the split.
        verbose: As for `Model.fit`.
        model_options: Further arguments of `Model`, such as `{"ema": 0.99}`.
        **module_params: The other arguments of the function `module`, as in `module__width=64`.

    Attributes:
        model_: The fitted `Model`. Its outputs follow the order of `classes_`.
        classes_: The sorted labels; if `y` has several columns, their numbers.
        n_iter_: How many epochs ran.
        n_features_in_: The number of features.
        feature_names_in_: Their names, if `X` was a data frame.
    """

    _is_one_hot = False

    def __init__(
        self,
        module: Any,
        *,
        epochs: int = 100,
        batch_size: int = 32,
        learning_rate: float | None = None,
        optimizer: Any = None,
        loss: Any = None,
        class_weight: Mapping[Any, float] | str | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = None,
        verbose: str | int = 0,
        model_options: Mapping[str, Any] | None = None,
        **module_params: Any,
    ) -> None:
        super().__init__(
            module,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            optimizer=optimizer,
            loss=loss,
            early_stopping=early_stopping,
            validation_fraction=validation_fraction,
            n_iter_no_change=n_iter_no_change,
            tol=tol,
            random_state=random_state,
            verbose=verbose,
            model_options=model_options,
            **module_params,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and return this estimator.

        Args:
            X: Numbers, as an array, a sparse matrix or a data frame.
            y: A label for each row, or a column of 0 and 1 for each class or for each of several
                labels. One-hot rows are classes if the last activation or the loss says so.
            sample_weight: A weight for each row.
        """
        x, labels, weights = self._begin(X, y, sample_weight, numeric=False)
        self._is_one_hot = False
        y = self._encode(labels)

        seed, sample = self._draw_seed(), x[: self.batch_size]
        model = self._make_model(x, len(self.classes_), seed)
        shape = row_shape(model, sample)
        self._scale = _scale_of(model, sample)
        targets = y
        if self._is_multilabel and y.sum(axis=1).max() <= 1:
            self._is_one_hot, wants_rows = self._read_one_hot(model, x, y, math.prod(shape))
            if self._is_one_hot:
                y = labels = y.argmax(axis=1)
                targets = targets if wants_rows else y
        self._check_outputs(math.prod(shape))
        if self.class_weight is not None:
            weights = self._with_class_weight(y, np.ones(len(y)) if weights is None else weights)
        is_yes_or_no = self._is_multilabel or math.prod(shape) == 1
        if model.loss is None:
            loss = BinaryCrossentropy if is_yes_or_no else Crossentropy
            model.loss = loss(from_logits=not self._gives_probabilities)

        rows = Table(x, targets.reshape(-1, *shape) if is_yes_or_no else targets, weights)
        self._train(model, rows, seed, strata=None if self._is_multilabel else labels.ravel())
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest labels, shaped like the `y` that was fitted.

        Args:
            X: Rows with the features that were fitted.
        """
        logits = self._logits(X)
        if self._is_multilabel:
            return (logits > 0).astype(self._y_dtype)
        if self._is_one_hot:
            return (logits.argmax(axis=1)[:, None] == self.classes_).astype(self._y_dtype)
        return self.classes_[logits.argmax(axis=1)].reshape(-1, *self._y_row_shape)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, one column each.

        Args:
            X: Rows with the features that were fitted.
        """
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithm of `predict_proba`, which stays finite where that rounds to 0.

        Args:
            X: Rows with the features that were fitted.
        """
        logits = self._logits(X)
        return special.log_expit(logits) if self._is_multilabel else special.log_softmax(logits, 1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _is_multilabel(self) -> bool:
        return math.prod(self._y_row_shape) > 1 and not self._is_one_hot

    @property
    def _gives_probabilities(self) -> bool:
        return self._scale in ("probabilities", "softmax")

    def _encode(self, labels: np.ndarray) -> np.ndarray:
        """Set `classes_`, and return each row's place among them, or its row of 0 and 1."""
        check_classification_targets(labels)
        if self._is_multilabel:
            if len(others := labels[(labels != 0) & (labels != 1)]):
                raise ValueError(
                    f"y has several columns, so each must hold only 0 and 1, but one holds "
                    f"{others.tolist()[0]!r}. For several targets with classes of their own, use "
                    "sklearn.multioutput.MultiOutputClassifier."
                )
            self.classes_, self._y_dtype = np.arange(labels.shape[1]), labels.dtype
            return labels.astype(np.int32)
        self.classes_, places = np.unique(labels.ravel(), return_inverse=True)
        if len(self.classes_) == 1:
            only = self.classes_.tolist()[0]
            raise ValueError(f"y holds only one class, {only!r}, but learning takes two or more.")
        return places

    def _read_one_hot(
        self, model: Model, x: np.ndarray, y: np.ndarray, count: int
    ) -> tuple[bool, bool]:
        """Whether rows with no second label are classes, and if the loss needs them as rows."""
        if count != y.shape[1]:
            return bool(y.any(axis=1).all()), False
        takes_numbers = model.loss is not None and _takes_class_numbers(model, x, count)
        wants_rows = model.loss is not None and not takes_numbers
        is_one_hot: bool | None = takes_numbers or self._scale in ("softmax", "log-probabilities")
        if not is_one_hot and self._scale == "logits":
            is_one_hot = _ignores_shift(model, count) if wants_rows else None
        if len(empty := np.flatnonzero(~y.any(axis=1))):
            if is_one_hot:
                raise ValueError(
                    f"Row {empty[0]} of y has no 1, but the module or its loss picks one class a "
                    "row, so y must be one-hot. Add a column for the class of such rows. If each "
                    "column is a yes or no, use no softmax, and loss='binary_crossentropy'."
                )
            return False, True
        if is_one_hot is None:
            raise ValueError(
                "Each row of y has a single 1, so y may be one-hot classes or several labels, and "
                "neither the module's last activation nor a loss says which. For classes, pass "
                "loss='crossentropy', or end the module in a softmax. For labels that are each a "
                "yes or no, pass loss='binary_crossentropy', or end it in a sigmoid."
            )
        return is_one_hot, wants_rows

    def _with_class_weight(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """With several labels a row, each is weighted as a problem with the classes 0 and 1."""
        if not self._is_multilabel:
            return _weighted(self.class_weight, self.classes_.tolist(), y, weights)
        columns = [_weighted(self.class_weight, [0, 1], column, weights) for column in y.T]
        return np.stack(columns, axis=1)

    def _check_outputs(self, count: int) -> None:
        wanted = len(self.classes_)
        may_be_single = wanted == 2 and not self._is_multilabel
        if count != wanted and not (count == 1 and may_be_single):
            found = "columns of labels" if self._is_multilabel else "classes"
            raise ValueError(
                f"The module has {count} output{'s' * (count != 1)}, but y has {wanted} {found}. "
                f"Give its last layer {'1 or ' * may_be_single}{wanted}, or pass a function that "
                "asks for n_outputs and makes the module."
            )
        if self._scale == "softmax" and (count == 1 or self._is_multilabel):
            fault = "only output is always 1" if count == 1 else "outputs always sum to 1"
            raise ValueError(
                f"The module's {fault}, as after a softmax, but an output that says yes or no "
                "must be a logit or a probability of its own. End it in a sigmoid, or in nothing."
            )
        if self._scale == "log-probabilities" and (count == 1 or self._is_multilabel):
            raise ValueError(
                "The module's outputs are never above 0, like log-probabilities, but an output "
                "that says yes or no must be a logit or a probability. Remove its last activation."
            )

    def _logits(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. For a softmax, log-probabilities are logits too."""
        scores = self._predict_outputs(X)
        is_single = scores.shape[1] == 1
        if self._gives_probabilities:
            yes, no = np.log(np.maximum([scores, 1 - scores], _LEAST))
            scores = yes - no if is_single or self._is_multilabel else yes
        return np.hstack([np.zeros_like(scores), scores]) if is_single else scores


def _weighted(
    class_weight: Any, labels: list[Any], y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """`weights`, times the weight of each row's class. `y` holds places among the `labels`."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(y, weights)
        return weights * totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)[y]
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f"class_weight must be 'balanced' or a dict of weights by label, got {class_weight!r}."
        )
    # A fold may lack a class. But a stray key beside a class with no key is likely a misspelling.
    strays = [key for key in class_weight if key not in labels]
    if strays and any(label not in class_weight for label in labels):
        raise ValueError(
            f"class_weight names {strays[0]!r}, which is not a label in y. Key it by the labels: "
            f"{reprlib.repr(labels)}."
        )
    for key, weight in class_weight.items():
        check_scalar(weight, f"class_weight[{key!r}]", numbers.Real, min_val=0)
    return weights * np.array([class_weight.get(label, 1) for label in labels])[y]


def _scale_of(model: Model, x: np.ndarray) -> Scale:
    """The scale of the module's outputs, from their range as noise is added to the weights.

    Probabilities stay within 0..1 whatever the weights. Logits often begin there, but leave it.
    """
    start, low, high, sums_to_one = model.params, np.inf, -np.inf, True
    for strength in _SHAKES:
        model.params = jax.tree.map(functools.partial(_shaken, strength), start)
        outputs = outputs_of(model, x, len(x)).astype(float).reshape(len(x), -1)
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


def _takes_class_numbers(model: Model, x: np.ndarray, classes: int) -> bool:
    # With as many rows as classes, the numbers would broadcast like one row of labels.
    rows = np.arange(classes + 1)
    return _loss(model, x[rows % len(x)], rows % classes) is not None


def _ignores_shift(model: Model, classes: int) -> bool | None:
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


def _shaken(strength: int, weight: jax.Array) -> Any:
    if not (strength and jnp.issubdtype(weight.dtype, jnp.floating)):
        return weight
    noise = np.random.default_rng(0).standard_normal(weight.shape, np.float32)
    return (np.asarray(weight) + strength * noise).astype(weight.dtype)
