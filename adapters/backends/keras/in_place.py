"""The compiled Keras model that a script goes on using beside the `Model` around it."""

import contextlib
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, NoneType
from typing import Any

import jax
import keras

from adapters._core.contract import Options
from adapters._core.foreign import Changed, ForeignOptimizer, LinkedModule
from adapters._core.paths import join
from adapters.backends.keras import private_api
from adapters.backends.keras.compile import is_keras_own
from adapters.backends.keras.copies import refresh_normalization, weight_paths
from adapters.backends.keras.optimizer import KerasOptimizer, without_loss_scale
from adapters.backends.keras.private_api import value_of

_SETTINGS = (bool, int, float, str, NoneType, FunctionType)
_KERAS_SETS = {
    *("stop_training", "stop_evaluating", "stop_predicting", "history"),
    *("train_function", "test_function", "predict_function"),
}


class LinkedModel(LinkedModule):
    """Notes the identity of each array and attribute, and so sees cheaply what was replaced."""

    def __init__(self, model: keras.Model) -> None:
        self.module = model
        self.watch(())
        self.note()

    @property
    def seed(self) -> int | None:
        return private_api.global_seed()

    @property
    def is_eager(self) -> bool:
        return bool(self.module.run_eagerly)

    def require_outside(self) -> None:
        if private_api.in_scope():
            raise TypeError(
                "An adapters.Model was used inside a Keras layer, where Keras would neither train "
                "nor save its weights. Give the layer the Keras model that you wrapped."
            )

    def watch(
        self, paths: Collection[str], optimizer: ForeignOptimizer | None = None, build: bool = False
    ) -> dict[str, str]:
        model, found = self.module, {}
        weights = {join(*path): weight for path, weight in weight_paths(model).items()}
        for path, weight in weights.items():
            found[join("params" if join("params", path) in paths else "states", path)] = weight
        if isinstance(optimizer, KerasOptimizer) and optimizer.is_from(model.optimizer):
            if build or without_loss_scale(model.optimizer).built:
                found |= self._optimizer_variables(weights, paths, optimizer)
        elif not paths and model.optimizer is not None:
            own = enumerate(without_loss_scale(model.optimizer).variables)
            found |= {f"opt_state/{place}": variable for place, variable in own}
        self._variables: dict[str, keras.Variable] = found
        self._values = {path: value_of(variable) for path, variable in found.items()}
        return {path: found[path].dtype for path in found if path in paths}

    def write(self, values: Mapping[str, jax.Array]) -> None:
        for path, value in values.items():
            self._values[path] = private_api.set_value(self._variables[path], value)
        for layer in self._normalizations:
            refresh_normalization(layer)

    def assigned(self) -> dict[str, jax.Array]:
        new = {
            path: array
            for path, variable in self._variables.items()
            # Keras empties the variables while its own loop runs.
            if (array := value_of(variable)) is not self._values[path] and array is not None
        }
        self._values.update(new)
        return new

    def note(self) -> None:
        self._layers = private_api.layers_of(self.module)
        self._normalizations = [
            layer for layer in self._layers if isinstance(layer, keras.layers.Normalization)
        ]
        self._parts = [*self._layers, *self.module.weights]
        self._held, self._trainable = self._attributes(), self._flags()
        self._outline, self._compiled = self._outline_now(), self._compiled_now()
        self._tuning = self._tuning_now()

    def changed(self, with_trainable: bool) -> Changed | None:
        refrozen = with_trainable and self._trainable != self._flags()
        now, held = self._attributes(), self._held
        if not refrozen and len(now) == len(held) and all(map(operator.is_, now, held)):
            return None
        compiled = [k for k, part in self._compiled_now().items() if part is not self._compiled[k]]
        is_tuned = self._tuning != self._tuning_now()
        if refrozen or compiled or is_tuned or self._outline != self._outline_now():
            return Changed(compiled, is_tuned)
        self._held = now
        return None

    def owns(self, optimizer: Any) -> bool:
        return isinstance(optimizer, KerasOptimizer) and optimizer.is_from(self.module.optimizer)

    @contextlib.contextmanager
    def compiled(self, given: Options, others: Options) -> Iterator[list[str]]:
        model = self.module
        now, before = private_api.compile_arguments(model), dict(vars(model))
        if given.get("loss") is not None and "loss_weights" not in given and now["loss_weights"]:
            raise ValueError(
                f"The model has loss_weights={now['loss_weights']}, which Keras would drop for a "
                "new loss. Pass them again to keep them, or pass loss_weights=None."
            )
        given = {k: v for k, v in given.items() if v is not None or k == "loss_weights"}
        taken = {name: one for name, one in given.items() if is_keras_own(name, one)}
        if "metrics" in taken or "weighted_metrics" in others:
            metrics = given.get("metrics")
            is_one = not isinstance(metrics, list | tuple | dict | None)
            taken |= {"metrics": [metrics] if is_one else metrics}
            now["weighted_metrics"] = None
        try:
            model.compile(**now | taken | others)
            yield list(taken)
        except BaseException:
            vars(model).update(before)
            raise

    def _optimizer_variables(
        self, weights: Mapping[str, keras.Variable], paths: Collection[str], ours: KerasOptimizer
    ) -> dict[str, keras.Variable]:
        """The variables of the user's optimizer, if they can hold our state. This builds it."""
        model, inner = self.module, without_loss_scale(self.module.optimizer)
        names = {id(weight): path for path, weight in weights.items()}
        trained = private_api.built_for(inner) if inner.built else model.trainable_weights
        own = {names.get(id(weight), ""): weight for weight in trained}
        if {join("params", path) for path in own} != {p for p in paths if p.startswith("params/")}:
            return {}
        places = [join("opt_state", place) for place in ours.places(own) or ()]
        if not places or not all(place in paths for place in places):  # As under `freeze=`.
            return {}
        if not inner.built:
            model.optimizer.build(trained)
            model.optimizer.built = inner.built = True
        return dict(zip(places, inner.variables, strict=True))

    def _flags(self) -> list[bool]:
        return [part.trainable for part in self._parts]

    def _attributes(self) -> list[Any]:
        inner = without_loss_scale(self.module.optimizer)
        own = (vars(one).values() for one in (*self._layers, inner) if one is not None)
        return list(itertools.chain(*own, *map(private_api.children_of, self._layers)))

    def _compiled_now(self) -> dict[str, Any]:
        loss, metrics = private_api.compiled_parts(self.module)
        optimizer = without_loss_scale(self.module.optimizer)
        return {"optimizer": optimizer, "loss": loss, "metrics": metrics}

    def _tuning_now(self) -> tuple[dict[str, Any], int]:
        optimizer = without_loss_scale(self.module.optimizer)
        return _settings(optimizer), id(private_api.rate_of(optimizer))

    def _outline_now(self) -> list[Any]:
        layers = private_api.layers_of(self.module)
        weights = list(map(id, self.module.weights))
        return [weights, *((one, one.dtype_policy.name, _settings(one)) for one in layers)]


def _settings(holder: Any) -> dict[str, Any]:
    """The public attributes of a layer or an optimizer that a trace takes for constants."""
    attributes = getattr(holder, "__dict__", {}).items()
    return {
        name: value
        for name, value in attributes
        if isinstance(value, _SETTINGS) and name[0] != "_" and name not in _KERAS_SETS
    }
