"""The record of a fit."""

import copy
import os
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adapters._core.paths import unused_name
from adapters.callbacks._base import Callback, Logs, is_validation_alone
from adapters.callbacks._plot import Series, plot

Take = Callable[[list[Any]], list[Any]]


class History(Callback):
    """The figures of each epoch, and of each log by step; `fit` returns one.

    Attributes:
        history: A list of values for each log key. A key that some epochs lack, as `val_loss`
            does under `validation_freq`, has a shorter list.
        epoch: The index of each epoch.
        steps: The same under `log_every` or `validate_every`, and else empty. Its key "step" has
            the `model.step` of each log. A `val_` key has one value for each validation.
    """

    def __init__(self) -> None:
        self.history: Series = {}
        self.epoch: list[int] = []
        self.steps: Series = {}
        self._epochs_of: Series = {}
        self._steps_of: Series = {}
        self._logged: list[int] = []

    def __repr__(self) -> str:
        count = len(self.epoch)
        return f"<History of {count} epoch{'s' * (count != 1)}: {list(self.history)}>"

    def __getstate__(self) -> dict[str, Any]:
        # A pickled or copied history is wanted for its figures, and a model does not pickle.
        return {name: value for name, value in vars(self).items() if name != "model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        History.__init__(self)  # One that an earlier release pickled has no steps.
        vars(self).update(state)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        History.__init__(self)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        _add(self.history, self._epochs_of, epoch, logs or {})

    def on_log(self, step: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        named = {unused_name(key, ["step"]): value for key, value in logs.items()}
        self._logged.append(step)
        self.steps.setdefault("step", [])
        index = {} if is_validation_alone(logs) else {"step": step}
        _add(self.steps, self._steps_of, step, index | named)

    _recording = (on_log,)

    def get_state(self) -> dict[str, Any]:
        return self._state(list)

    def _state(self, take: Take = lambda own: own) -> dict[str, Any]:
        """The state, with `take` applied to each list. Copies at every epoch would slow a run."""
        state = _part(self.epoch, self.history, self._epochs_of, take)
        by_step = _part(self._logged, self.steps, self._steps_of, take)
        return state | {"steps": by_step} if self.steps else state

    def set_state(self, state: dict[str, Any]) -> None:
        self.epoch, self.history, self._epochs_of = _from_part(state)
        if "steps" in state:
            self._logged, self.steps, self._steps_of = _from_part(state["steps"])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw a panel for each figure, with its validation curves, and return the `Figure`.

        It goes by step if there are `steps`, and else by epoch. Values that are arrays, such as a
        confusion matrix, are left out. An ensemble has a curve for each member. Needs the `plot`
        extra.

        Args:
            path: A file to save the picture to, in the format that its suffix names. Without
                it, the figure stays open for `matplotlib.pyplot.show()` or a notebook to show.
        """
        members = getattr(self, "params", {}).get("members", ())
        if self.steps:
            figures = {key: values for key, values in self.steps.items() if key != "step"}
            return plot(figures, self._steps_of, "step", path, members)
        numbers = {key: [epoch + 1 for epoch in own] for key, own in self._epochs_of.items()}
        return plot(self.history, numbers, "epoch", path, members)


class Finished:
    """What a model keeps of its history after `fit`.

    A history refers to its model, and such a cycle would keep a deleted model's arrays alive.
    """

    def __init__(self, history: History) -> None:
        self._figures, self._returned = copy.copy(history), weakref.ref(history)

    def __reduce__(self) -> tuple[type["Finished"], tuple[History]]:
        return Finished, (self._returned() or self._figures,)

    def of(self, model: Any) -> History:
        """The history that `fit` returned, or a copy of it if nobody kept that one."""
        if (history := self._returned()) is None:
            history = copy.copy(self._figures)
            history.set_model(model)
            self._returned = weakref.ref(history)
        return history


def _part(index: list[int], figures: Series, places: Series, take: Take) -> dict[str, Any]:
    series = [
        {"key": key, "epochs": take(places.get(key, [])), "values": take(values)}
        for key, values in figures.items()
    ]
    return {"epoch": take(index), "series": series}


def _from_part(part: dict[str, Any]) -> tuple[list[int], Series, Series]:
    figures = {one["key"]: list(map(_on_host, one["values"])) for one in part["series"]}
    return list(part["epoch"]), figures, {one["key"]: list(one["epochs"]) for one in part["series"]}


def _add(figures: Series, places: Series, place: int, logs: Logs) -> None:
    for key, value in logs.items():
        figures.setdefault(key, []).append(_on_host(value))
        places.setdefault(key, []).append(place)


def _on_host(value: Any) -> Any:
    if type(value) is float or not isinstance(value, np.generic | np.ndarray | jax.Array):
        return value
    return value.item() if value.ndim == 0 else np.array(value)
