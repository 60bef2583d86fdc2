"""Keras's callbacks, run in our loops or refused before the first step."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from adapters.backends.keras._rate import exposed_rate
from adapters.backends.keras._view import ModelView

_REPLACEMENTS = {
    "TensorBoard": "adapters.callbacks.TensorBoard",
    "BackupAndRestore": "fit(..., checkpoint_dir=...)",
    "OrbaxCheckpoint": "fit(..., checkpoint_dir=...) or adapters.callbacks.ModelCheckpoint",
    "SwapEMAWeights": "Model(..., ema=0.99), which also validates with the average,",
}
"""What to use in place of each callback that reaches into Keras's own loop."""

_SETS_RATE = keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler
_MONITORS = keras.callbacks.EarlyStopping, keras.callbacks.ModelCheckpoint, _SETS_RATE[0]
_PROGRESS = ("best", "best_epoch", "best_weights", "wait", "stopped_epoch", "cooldown_counter")


def translate(given: Any) -> Any:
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

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_") or self._is_idle(name):
            raise AttributeError(name)
        return functools.partial(self._run, getattr(self._callback, name))

    def set_model(self, model: Any) -> None:
        self._model, self._view = model, ModelView(model)
        self._callback.set_model(self._view)

    def set_params(self, params: dict[str, Any]) -> None:
        self._callback.set_params(params)

    def on_train_begin(self, logs: dict[str, Any]) -> None:
        callback, model = self._callback, self._model
        if isinstance(callback, _SETS_RATE):
            model.learning_rate = exposed_rate(model)  # A schedule is refused now.
        if isinstance(callback, keras.callbacks.ModelCheckpoint) and self._view.keras_model is None:
            raise TypeError(
                "Keras's ModelCheckpoint saves only a Keras model. Use "
                "adapters.callbacks.ModelCheckpoint instead."
            )
        if isinstance(callback, _MONITORS) and callback.mode == "auto":
            callback.mode = self._mode(callback.monitor)
        self._run(callback.on_train_begin, logs)

    def get_state(self) -> dict[str, Any]:
        callback = self._callback
        if hasattr(callback, "get_state"):
            return callback.get_state()
        names = _PROGRESS if isinstance(callback, _MONITORS) else ()
        return {name: getattr(callback, name) for name in names if hasattr(callback, name)}

    def set_state(self, state: dict[str, Any]) -> None:
        if hasattr(self._callback, "set_state"):
            self._callback.set_state(state)
        else:
            vars(self._callback).update(state)

    def _run(self, hook: Callable[..., None], *args: Any) -> None:
        hook(*args)
        self._view.settle()

    def _is_idle(self, name: str) -> bool:
        callback, kind = self._callback, type(self._callback)
        if kind is keras.callbacks.TerminateOnNaN:  # Such a step raises NonFiniteError anyway.
            return True
        if kind is keras.callbacks.ModelCheckpoint and name == "on_train_batch_end":
            return callback.save_freq == "epoch"
        hook = getattr(callback, name, None)
        return getattr(hook, "__func__", hook) is getattr(keras.callbacks.Callback, name, None)

    def _mode(self, monitor: str) -> str:
        """Resolve mode="auto", for which Keras would look only among its own compiled metrics."""
        is_loss = monitor.endswith("loss")
        higher = self._model._higher_is_better(monitor)  # noqa: SLF001
        if higher is None and not is_loss:
            raise ValueError(
                f"{type(self).__name__} cannot tell whether a higher {monitor!r} is better. Check "
                "that it is among the logs, and pass mode='max' or mode='min'."
            )
        return "max" if higher else "min"
