"""What `Classifier` and `Regressor` share: scikit-learn's parameters, and the call of `fit`."""

import copy
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import train_test_split
from sklearn.utils import Tags, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted

from adapters import History, Model
from adapters._core.outputs import logits_or_all
from adapters._data.convert import require_one_order
from adapters._model.pickling import Picklable
from adapters.callbacks import EarlyStopping
from adapters.sklearn import _builders, _tables, _version2
from adapters.sklearn._tables import Table

DEFAULT_RATE = 0.003

# Nothing changes these, and `clone` could not copy them: it takes named tuples for plain ones.
_SHARED_BY_CLONES = ("module", "optimizer", "loss", "model_options", "_module_params")
# The arguments of `Model` that an estimator sets, each with the parameter that it comes from.
_OWN_OPTIONS = {
    "module": "module",
    "loss": "loss",
    "optimizer": "optimizer",
    "seed": "random_state",
}


class Estimator(Picklable, BaseEstimator):
    """The base of both estimators, which document the arguments."""

    model_: Model

    def __init__(
        self,
        module: Any,
        *,
        epochs: int = 100,
        batch_size: int = 32,
        learning_rate: float | None = None,
        optimizer: Any = None,
        loss: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
        tol: float = 1e-4,
        random_state: int | np.random.RandomState | None = None,
        verbose: str | int = 0,
        model_options: Mapping[str, Any] | None = None,
        **module_params: Any,
    ) -> None:
        self.module = module
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.optimizer = optimizer
        self.loss = loss
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.model_options = model_options
        self._module_params = module_params

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        # `clone` asks for the shallow parameters, and would keep a default for another builder.
        defaults = _builders.defaults(self.module) if deep else {}
        return super().get_params(deep) | defaults | self._module_params

    def set_params(self, **params: Any) -> Self:
        own = super().get_params(deep=True)
        tuned = {name: params.pop(name) for name in list(params) if name not in own}
        new = [name for name in tuned if name not in self._module_params]
        _builders.check_names(params.get("module", self.module), new, own)
        self._module_params = self._module_params | tuned
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        shared = {name: getattr(self, name) for name in _SHARED_BY_CLONES}
        rest = copy.copy(self)
        rest.__dict__.update(dict.fromkeys(shared), _module_params={})
        clone = super(Estimator, rest).__sklearn_clone__()
        clone.__dict__.update(shared)
        return clone

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # As version 2 wrote it.
            state = state[0] | _version2.upgraded(state[1])
        BaseEstimator.__setstate__(self, state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _begin(self, X: Any, y: Any, sample_weight: Any, *, numeric: bool) -> Table:
        """Forget the last fit, and check the parameters and the data of this one."""
        self.__dict__.pop("model_", None)
        self._check_params()
        require_one_order({"X": X, "y": y, "sample_weight": sample_weight})
        x = _tables.read_features(self, X, reset=True)
        y = _tables.read_targets(self, y, numeric=numeric)
        check_consistent_length(x, y)
        self._x_dtype, self._y_row_shape = x.dtype, y.shape[1:]
        return Table(x, y, _tables.read_weights(sample_weight, len(x)))

    def _check_params(self) -> None:
        _builders.check_names(self.module, self._module_params, super().get_params(deep=False))
        for name in ("epochs", "batch_size", "n_iter_no_change"):
            check_scalar(getattr(self, name), name, numbers.Integral, min_val=1)
        check_scalar(self.early_stopping, "early_stopping", (bool, np.bool_))
        check_scalar(self.tol, "tol", numbers.Real, min_val=0)
        between = {"min_val": 0, "max_val": 1, "include_boundaries": "neither"}
        check_scalar(self.validation_fraction, "validation_fraction", numbers.Real, **between)
        if self.learning_rate is not None:
            check_scalar(self.learning_rate, "learning_rate", numbers.Real, min_val=0)
        check_scalar(self.model_options, "model_options", (Mapping, type(None)))
        for option in _OWN_OPTIONS.keys() & (self.model_options or {}):
            raise ValueError(
                f"model_options holds {option!r}, which the estimator sets. "
                f"Pass {_OWN_OPTIONS[option]}=... to the estimator itself."
            )

    def _draw_seed(self) -> int:
        """The model's seed: `random_state` itself if that is a number, or else a draw from it."""
        generator = check_random_state(self.random_state)
        is_number = isinstance(self.random_state, numbers.Integral)
        return int(self.random_state if is_number else generator.randint(2**31))  # type: ignore[arg-type]

    def _make_model(self, x: np.ndarray, n_outputs: int, seed: int) -> Model:
        """A model with its starting weights and its rate. Its loss may still be None."""
        sizes = {"n_outputs": n_outputs, "n_features": x.shape[1]}
        module = _builders.build(self.module, self._module_params, seed, **sizes)
        optimizer, rate = self.optimizer, self.learning_rate
        is_compiled = getattr(module, "compiled", False) is True
        if optimizer is None and not is_compiled:
            optimizer = "adam"  # For a compiled Keras model, None stands for its own.
        if rate is None and (isinstance(optimizer, str) or callable(optimizer)):
            rate = DEFAULT_RATE
        if callable(optimizer):
            optimizer, rate = optimizer(rate), None
        model = Model(module, self.loss, optimizer=optimizer, seed=seed, **self.model_options or {})
        if is_compiled:  # It would train in place, and so leak from fold to fold. A copy does not.
            model = copy.deepcopy(model)
        with _tables.noting_integers(x):
            model.init(x[: self.batch_size])
        if rate is not None:
            if model.learning_rate is None:
                raise ValueError(
                    f"learning_rate={rate} cannot reach an optimizer that is already made. Pass "
                    "its name or its function, as in optimizer=optax.adam, or no learning_rate."
                )
            model.learning_rate = rate
        return model

    def _train(
        self, model: Model, rows: Table, seed: int, strata: np.ndarray | None = None
    ) -> History:
        """Fit the model and keep it. The held-out rows have each of the `strata` in proportion."""
        used = np.arange(len(rows.x))
        if rows.weights is not None:  # Rows without weight would still reach a BatchNorm.
            used = used[rows.weights.reshape(len(used), -1).any(axis=1)]
        run: dict[str, Any] = {"epochs": self.epochs, "batch_size": self.batch_size}
        if self.early_stopping:
            used, held_out = self._split(used, None if strata is None else strata[used], seed)
            stop = EarlyStopping(
                "val_loss", self.tol, self.n_iter_no_change, restore_best_weights=True
            )
            run |= {"validation_data": tuple(rows.take(held_out)), "callbacks": [stop]}
        x, y, weights = rows if len(used) == len(rows.x) else rows.take(used)
        history = model.fit(x, y, sample_weight=weights, verbose=self.verbose, **run)
        self.model_, self.n_iter_ = model, len(history.history["loss"])
        return history

    def _split(self, used: np.ndarray, strata: np.ndarray | None, seed: int) -> list[np.ndarray]:
        fraction = self.validation_fraction
        try:
            return train_test_split(used, test_size=fraction, stratify=strata, random_state=seed)
        except ValueError as error:
            classes, counts = np.unique([] if strata is None else strata, return_counts=True)
            reason = str(error).rstrip(".")
            if lone := classes[counts == 1].tolist():
                reason = f"each class needs two rows, and {reprlib.repr(lone)} have only one"
            raise ValueError(
                f"early_stopping cannot hold out {fraction:.0%} of these {len(used)} rows: "
                f"{reason}. Change validation_fraction, or turn early_stopping off."
            ) from error

    def _predict_outputs(self, X: Any) -> np.ndarray:
        """The module's outputs, with two axes."""
        check_is_fitted(self)
        x = _tables.as_fitted(_tables.read_features(self, X, reset=False), self._x_dtype)
        return np.asarray(outputs_of(self.model_, x, self.batch_size), float).reshape(len(x), -1)


def outputs_of(model: Model, x: np.ndarray, batch_size: int) -> Any:
    return logits_or_all(model.predict(x, batch_size=batch_size, verbose=0))


def row_shape(model: Model, x: np.ndarray) -> tuple[int, ...]:
    """The shape of the module's output for one row: `()` or `(outputs,)`."""
    outputs = outputs_of(model, x, len(x))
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
