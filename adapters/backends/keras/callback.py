"""Keras's callbacks, run in our loops or refused before the first step."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from keras.callbacks import EarlyStopping, LearningRateScheduler, ModelCheckpoint, ReduceLROnPlateau

from adapters._core.compat import cached_property
from adapters._core.devices import is_first_process
from adapters._core.monitored import Monitored
from adapters._core.paths import by_path, join, replace_by_path
from adapters.backends.keras.copies import weights_of
from adapters.backends.keras.optimizer import ModelsOptimizer, Rate

_REPLACEMENTS = {
    "TensorBoard": "adapters.callbacks.TensorBoard",
    "BackupAndRestore": "fit(..., checkpoint_dir=...)",
    "OrbaxCheckpoint": "fit(..., checkpoint_dir=...) or adapters.callbacks.ModelCheckpoint",
    "SwapEMAWeights": "Model(..., ema=0.99), which also validates with the average,",
}
"""What to use in place of each callback that reaches into Keras's own loop."""

_MONITORS = EarlyStopping, ModelCheckpoint, ReduceLROnPlateau
_PROGRESS = ("best", "best_epoch", "best_weights", "wait", "stopped_epoch", "cooldown_counter")


class OptimizerView:
    """What a Keras callback sees of an optimizer that is not Keras's."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def learning_rate(self) -> Rate:
        return Rate(_exposed_rate(self._model), self)

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._model.learning_rate = float(value)

    @property
    def iterations(self) -> keras.Variable:
        return keras.Variable(self._model.step, dtype="int32", trainable=False, name="iteration")


def _exposed_rate(model: Any) -> float:
    if not isinstance(rate := model.learning_rate, float):
        raise TypeError(
            "Keras's callbacks need one learning rate to read and set, and this optimizer exposes "
            f"{'none' if rate is None else 'several'}. Give it by its name, such as 'adam', or "
            "as optax.inject_hyperparams(optax.adam)(1e-3). For several, use the "
            "ReduceLROnPlateau or LearningRateScheduler of adapters.callbacks."
        )
    return rate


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

    @cached_property
    def keras_model(self) -> keras.Layer | None:
        if not isinstance(module := self._module(), keras.Layer):
            return None
        vars(self)["_given"] = [(p, one, one.value) for p, one in weights_of(module).items()]
        return module

    def get_weights(self) -> list[np.ndarray]:
        self.settle()
        return list(map(np.array, self.in_order(self._weights())))

    def set_weights(self, weights: list[np.ndarray]) -> None:
        if len(weights) != len(self.order):
            raise ValueError(
                f"set_weights got {len(weights)} arrays, but the model has {len(self.order)}. "
                "Pass a list like that of get_weights()."
            )
        self.settle()
        self._assign(dict(zip(self.order, weights, strict=True)))

    def in_order(self, weights: dict[str, Any]) -> list[Any]:
        return [weights[_among(weights, path)] for path in self.order]

    def settle(self) -> None:
        vars(self).pop("keras_model", None)
        given = vars(self).pop("_given", ())
        if changed := {join("states", p): v.value for p, v, old in given if v.value is not old}:
            self._assign(changed)

    @cached_property
    def order(self) -> list[str]:
        """The paths of the weights. They are in Keras's order if the model has exactly those."""
        ours, module = self._weights(), self._module()
        paths = weights_of(module, module.weights) if isinstance(module, keras.Layer) else {}
        theirs = [_among(ours, join("states", path)) for path in paths]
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
        present = self._weights()
        values = {_among(present, path): value for path, value in values.items()}
        for name in sorted({path.partition("/")[0] for path in values}):
            setattr(self._model, name, replace_by_path(getattr(self._model, name), values, name))

    def _write(self, method: str, path: str | os.PathLike[str], *args: Any, **options: Any) -> None:
        if (module := self.keras_model) is None or not os.fspath(path).endswith((".keras", ".h5")):
            self._model.save(path, **{k: v for k, v in options.items() if k != "overwrite"})
        elif is_first_process():
            getattr(module, method)(path, *args, **options)

    save = functools.partialmethod(_write, "save")
    save_weights = functools.partialmethod(_write, "save_weights")


def _among(paths: dict[str, Any], path: str) -> str:
    """A weight's path among these. Freezing its layer moves it from params to states."""
    field, _, rest = path.partition("/")
    return path if path in paths else join("states" if field == "params" else "params", rest)


def translate_callback(given: Any) -> Any:
    if not isinstance(given, keras.callbacks.Callback):
        return given
    for name, ours in _REPLACEMENTS.items():
        if isinstance(given, getattr(keras.callbacks, name, ())):
            raise TypeError(f"Keras's {name} works only in Keras's own fit. Use {ours} instead.")
    # A checkpoint keeps a callback's state under the name of its class.
    return type(type(given).__name__, (KerasCallback,), {})(given)


class KerasCallback:
    """Runs a Keras callback. It has only the hooks that do something: batch hooks slow the loop."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self._monitored: Monitored | None = None
        self._saves_best = isinstance(callback, ModelCheckpoint) and callback.save_best_only
        self._saves_by_batch = self._saves_best and callback.save_freq != "epoch"

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_") or self._is_idle(name):
            raise AttributeError(name)
        is_turn = name == "on_train_batch_end" if self._saves_by_batch else name == "on_epoch_end"
        run = self._take_turn if is_turn and self._monitored else self._run
        return functools.partial(run, getattr(self._callback, name))

    def set_model(self, model: Any) -> None:
        self._model, self._view = model, ModelView(model)
        self._callback.set_model(self._view)

    def set_params(self, params: dict[str, Any]) -> None:
        (callback := self._callback).set_params(params)
        # A subclass's own hook may add the key to the logs first.
        is_stock = getattr(callback.on_epoch_end, "__module__", "").startswith("keras.")
        if isinstance(callback, _MONITORS) and is_stock and getattr(callback, "save_best_only", 1):
            validates = params.get("do_validation", False) and not self._saves_by_batch
            self._monitored = Monitored(type(self).__name__, callback.monitor, validates)

    def on_train_begin(self, logs: dict[str, Any]) -> None:
        callback, model = self._callback, self._model
        if isinstance(callback, ReduceLROnPlateau | LearningRateScheduler):
            model.learning_rate = _exposed_rate(model)  # A schedule is refused now.
        if isinstance(callback, ModelCheckpoint) and self._view.keras_model is None:
            raise TypeError(
                "Keras's ModelCheckpoint saves only a Keras model. Use "
                "adapters.callbacks.ModelCheckpoint instead."
            )
        if isinstance(callback, _MONITORS) and callback.mode == "auto":
            # Keras would look only among its own compiled metrics.
            higher = model._higher_is_better(callback.monitor)  # noqa: SLF001
            if higher is None and not callback.monitor.endswith("loss"):
                raise ValueError(
                    f"{type(self).__name__} cannot tell whether a higher {callback.monitor!r} is "
                    "better. Check that it is among the logs, and pass mode='max' or mode='min'."
                )
            callback.mode = "max" if higher else "min"
        if self._saves_best and callback.best is None:
            files, resumed = model._best_files, bool(callback.params.get("resumed"))  # noqa: SLF001
            _, callback.best = files.to_beat(
                os.fspath(callback.filepath), callback.monitor, resumed
            )
        self._run(callback.on_train_begin, logs)

    def on_train_end(self, logs: dict[str, Any]) -> None:
        self._run(self._callback.on_train_end, logs)
        if self._monitored:
            self._monitored.require_value()

    def get_state(self) -> dict[str, Any]:
        callback = self._callback
        if hasattr(callback, "get_state"):
            return callback.get_state()
        names = _PROGRESS if isinstance(callback, _MONITORS) else ()
        state = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
        if state.get("best_weights") is not None:
            state["best_weights"] = dict(zip(self._view.order, callback.best_weights, strict=True))
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        if hasattr(self._callback, "set_state"):
            self._callback.set_state(state)
            return
        vars(self._callback).update(state)
        if isinstance(state.get("best_weights"), dict):  # A list before format version 3.
            self._callback.best_weights = self._view.in_order(state["best_weights"])
        if self._monitored and state.get("best") is not None:
            self._monitored.seen = self._monitored.has_value = True

    def _after_nonfinite(self, error: Exception) -> None:
        callback = self._callback
        is_asked = isinstance(callback, EarlyStopping) and callback.restore_best_weights
        if is_asked and callback.best_weights is not None:
            self._run(self._view.set_weights, callback.best_weights)
            best = callback.best_epoch + 1
            error.add_note(f"EarlyStopping: Restored the weights of epoch {best}.")

    def _take_turn(self, hook: Callable[..., None], turn: int, logs: dict[str, Any]) -> None:
        """Keras would take a first NaN for the best, and save over the best without the key."""
        callback, monitored = self._callback, self._monitored
        assert monitored is not None
        value = monitored.read(logs)
        if value is None or turn < getattr(callback, "start_from_epoch", 0):
            return
        if monitored.counts(value, callback.mode == "max"):
            before = callback.best
            self._run(hook, turn, logs)
            if self._saves_best and callback.best is not before:
                files = self._model._best_files  # noqa: SLF001
                files.saved(os.fspath(callback.filepath), callback.monitor, value)

    def _run(self, hook: Callable[..., None], *args: Any) -> None:
        hook(*args)
        self._view.settle()

    def _is_idle(self, name: str) -> bool:
        callback, kind = self._callback, type(self._callback)
        if kind is keras.callbacks.TerminateOnNaN:  # Such a step raises NonFiniteError anyway.
            return True
        if kind is ModelCheckpoint and name == "on_train_batch_end":
            return callback.save_freq == "epoch"
        hook = getattr(callback, name, None)
        return getattr(hook, "__func__", hook) is getattr(keras.callbacks.Callback, name, None)
