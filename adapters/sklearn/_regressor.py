"""The regressor."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.exceptions import ConvergenceWarning

from adapters.sklearn._estimator import Estimator, row_shape
from adapters.sklearn._tables import Table


class Regressor(RegressorMixin, Estimator):
    """A scikit-learn regressor that trains a module from any JAX framework.

    Args:
        module: Anything that `Model` takes, or a function or class that asks by name for
            `n_outputs`, and if it likes `n_features` and `rng`, and makes one. It has an output for
            each target.
        epochs: How many passes over the rows to make; with `early_stopping`, the most.
        batch_size: Rows per step.
        learning_rate: The optimizer's rate. None means 0.003, or a ready optimizer's own.
        optimizer: A name, a function of the rate such as `optax.adamw`, or a ready optimizer.
            By default a compiled Keras model's own, or else "adam".
        loss: As for `Model`. By default a compiled Keras model's own, or else the mean squared
            error.
        early_stopping: Whether to hold out a part of the rows, stop once their loss no longer
            falls, and keep the weights of the best epoch.
        validation_fraction: The size of that part.
        n_iter_no_change: How many epochs without improvement end the fit.
        tol: The fall in that loss that counts as an improvement.
        random_state: Decides `rng`, the starting weights, the shuffle and the split.
        verbose: As for `Model.fit`.
        model_options: Further arguments of `Model`, such as `{"ema": 0.99}`.
        **module_params: The other arguments of the function `module`, as in `module__width=64`.

    Attributes:
        model_: The fitted `Model`.
        n_iter_: How many epochs ran.
        n_features_in_: The number of features.
        feature_names_in_: Their names, if `X` was a data frame.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and return this estimator.

        Args:
            X: Numbers, as an array, a sparse matrix or a data frame.
            y: A number for each row, or a column for each of several targets.
            sample_weight: A weight for each row.
        """
        x, y, weights = self._begin(X, y, sample_weight, numeric=True)
        seed, wanted = self._draw_seed(), math.prod(y.shape[1:])
        model = self._make_model(x, wanted, seed)
        shape = row_shape(model, x[: self.batch_size])
        if (count := math.prod(shape)) != wanted:
            raise ValueError(
                f"The module has {count} output{'s' * (count != 1)}, but y has {wanted} "
                f"target{'s' * (wanted != 1)}. Give its last layer {wanted}, or pass a function "
                "that asks for n_outputs and makes the module."
            )
        if has_default_loss := model.loss is None:
            model.loss = "mse"
        history = self._train(model, Table(x, y.reshape(-1, *shape), weights), seed)
        if has_default_loss:
            _warn_if_out_of_reach(y, weights, history.history["loss"])
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted targets, shaped like the `y` that was fitted.

        Args:
            X: Rows with the features that were fitted.
        """
        return self._predict_outputs(X).reshape(-1, *self._y_row_shape)


def _warn_if_out_of_reach(y: np.ndarray, weights: np.ndarray | None, errors: list[float]) -> None:
    """Warn if the fit is worse than the mean of `y`, and the scale of `y` is the likely cause."""
    mean = np.average(y, axis=0, weights=weights)
    variance = np.average((y - mean) ** 2, axis=0, weights=weights).mean()
    is_far = not 0.01 < variance + np.mean(mean**2) < 100
    if is_far and 0 < variance < min(errors):
        warnings.warn(
            f"The fit is worse than predicting the mean. y runs from {y.min():.3g} to "
            f"{y.max():.3g}, and a network learns best from targets near 1 in size. Use "
            "sklearn.compose.TransformedTargetRegressor(regressor, transformer=StandardScaler()).",
            ConvergenceWarning,
            stacklevel=3,
        )
