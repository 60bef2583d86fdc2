"""What a Keras callback has as `self.model`."""

import functools
import os
from typing import Any

import jax
import keras
import numpy as np

from adapters._core.paths import by_path, join, replace_by_path
from adapters._core.peers import is_first_process
from adapters.backends.keras._optimizer import ModelsOptimizer
from adapters.backends.keras._paths import weight_paths
from adapters.backends.keras._rate import OptimizerView


class ModelView:
    """Reads attributes from our `Model`, or else from a Keras model with the present weights.

    The Keras model lasts for one hook. `settle` then copies back the weights assigned to it.
    """

    def __init__(self, model: Any) -> None:
        vars(self).update(_model=model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(self._model, name) or self.keras_model is None:
            return getattr(self._model, name)
        return getattr(self.keras_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.keras_model or self._module())(*args, **kwargs)

    def state_sync(self) -> None:
        """Keras calls this whenever a callback reads `self.model`."""

    @property
    def optimizer(self) -> ModelsOptimizer | OptimizerView:
        own = self._model.optimizer
        return own if isinstance(own, ModelsOptimizer) else OptimizerView(self._model)

    @functools.cached_property
    def keras_model(self) -> keras.Layer | None:
        if not isinstance(module := self._module(), keras.Layer):
            return None
        vars(self)["_as_lent"] = _values(module)
        return module

    def get_weights(self) -> list[np.ndarray]:
        self.settle()
        return list(map(np.array, self.in_order(self._weights())))

    def set_weights(self, weights: list[np.ndarray]) -> None:
        if len(weights) != len(self._order):
            raise ValueError(
                f"set_weights got {len(weights)} arrays, but the model has {len(self._order)}. "
                "Pass a list like that of get_weights()."
            )
        self.settle()
        self._assign(self.named(weights))

    def named(self, weights: list[Any]) -> dict[str, Any]:
        """A list like that of `get_weights`, by the paths that its arrays now have."""
        present = self._weights()
        return {_among(present, path): one for path, one in zip(self._order, weights, strict=True)}

    def in_order(self, weights: dict[str, Any]) -> list[Any]:
        return [weights[_among(weights, path)] for path in self._order]

    def save(self, path: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        self._write("save", path, *args, **options)

    def save_weights(self, path: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        self._write("save_weights", path, *args, **options)

    def settle(self) -> None:
        module, before = vars(self).pop("keras_model", None), vars(self).pop("_as_lent", {})
        now = {} if module is None else _values(module)
        if changed := {path: value for path, value in now.items() if value is not before[path]}:
            ours = self._weights()
            self._assign({_among(ours, join("states", p)): value for p, value in changed.items()})

    @functools.cached_property
    def _order(self) -> list[str]:
        """Keras's order of the weights, where the model has exactly those."""
        ours, module = self._weights(), self._module()
        if not isinstance(module, keras.Layer):
            return list(ours)
        paths = {id(w): join("states", *path) for path, w in weight_paths(module).items()}
        theirs = [_among(ours, paths[id(weight)]) for weight in module.weights]
        return theirs if sorted(theirs) == sorted(ours) else list(ours)

    def _module(self) -> Any:
        try:
            return self._model.to_module()
        except ValueError as error:
            if "to_module(dtype=" not in str(error):
                raise
            return self._model.to_module(dtype="float32")  # A callback cannot ask for that itself.

    def _weights(self) -> dict[str, jax.Array]:
        return by_path(self._model.params, "params") | by_path(self._model.states, "states")

    def _assign(self, values: dict[str, Any]) -> None:
        for field in ("params", "states"):
            if any(path.partition("/")[0] == field for path in values):
                tree = replace_by_path(getattr(self._model, field), self._weights() | values, field)
                setattr(self._model, field, tree)

    def _write(self, method: str, path: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        if (module := self.keras_model) is None or not os.fspath(path).endswith((".keras", ".h5")):
            self._model.save(path, **{k: v for k, v in options.items() if k != "overwrite"})
        elif is_first_process():
            getattr(module, method)(path, *args, **options)


def _among(paths: dict[str, Any], path: str) -> str:
    """A weight's path among these. Freezing its layer moves it from params to states."""
    field, _, rest = path.partition("/")
    return path if path in paths else join("states" if field == "params" else "params", rest)


def _values(module: keras.Layer) -> dict[str, jax.Array]:
    return {join(*path): weight.value for path, weight in weight_paths(module).items()}
