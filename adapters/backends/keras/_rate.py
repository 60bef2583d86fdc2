"""A model's learning rate, in the form in which Keras scripts read and assign it."""

from collections.abc import Callable
from typing import Any

import jax
import keras


class Rate(keras.Variable):
    """A variable with the present learning rate, which calls `on_change` when it is assigned."""

    def __init__(self, value: float, on_change: Callable[[float], None]) -> None:
        super().__init__(value, dtype="float32", trainable=False, name="learning_rate")
        self._on_change = on_change

    def assign(self, value: Any) -> jax.Array:
        assigned = super().assign(value)
        self._on_change(float(assigned))
        return assigned


class OptimizerView:
    """What a Keras callback sees of any optimizer."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def learning_rate(self) -> Rate:
        return Rate(exposed_rate(self._model), lambda new: setattr(self, "learning_rate", new))

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._model.learning_rate = float(value)

    @property
    def iterations(self) -> keras.Variable:
        return keras.Variable(self._model.step, dtype="int32", trainable=False, name="iteration")


def exposed_rate(model: Any) -> float:
    if not isinstance(rate := model.learning_rate, float):
        raise TypeError(
            "Keras's callbacks need one learning rate to read and set, and this optimizer exposes "
            f"{'none' if rate is None else 'several'}. Give it by its name, such as 'adam', or "
            "as optax.inject_hyperparams(optax.adam)(1e-3). For several, use the "
            "ReduceLROnPlateau or LearningRateScheduler of adapters.callbacks."
        )
    return rate
