"""The record of a fit, and its curves."""

import copy
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from adapters._core.devices import is_first_process
from adapters._core.errors import import_extra, printable, shortened
from adapters._core.monitored import scalar
from adapters._core.paths import unused_name
from adapters.callbacks._base import Callback, Logs, is_validation_alone

Take = Callable[[list[Any]], list[Any]]
Series = dict[str, list[Any]]

_LINES = ("-", "--", ":", "-.")
_MARKERS = ("o", "x", "^", "s")
_MOST_NAMED = 12
_MOST_MARKED = 50


class History(Callback):
    """The metrics of each epoch, and of each log by step; `fit` returns one.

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
        # A pickled or copied history is wanted for its metrics, and a model does not pickle.
        return {name: value for name, value in vars(self).items() if name != "model"}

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
        """Draw a panel for each metric, with its validation curves, and return the `Figure`.

        It goes by step if there are `steps`, and else by epoch. Values that are arrays, such as a
        confusion matrix, are left out. An ensemble has a curve for each member. Needs the `plot`
        extra.

        Args:
            path: A file to save the picture to, in the format that its suffix names. Without
                it, the figure stays open for `matplotlib.pyplot.show()` or a notebook to show.
        """
        pyplot = import_extra("matplotlib.pyplot", "plot", "History.plot")
        members = getattr(self, "params", {}).get("members", ())
        if self.steps:
            series = {key: values for key, values in self.steps.items() if key != "step"}
            figure = _draw(pyplot, series, self._steps_of, "step", members)
        else:
            numbers = {key: [epoch + 1 for epoch in own] for key, own in self._epochs_of.items()}
            figure = _draw(pyplot, self.history, numbers, "epoch", members)
        if path is not None:
            pyplot.close(figure)  # Open figures would pile up in a script that only saves.
            if is_first_process():
                figure.savefig(path)
        elif "inline" in pyplot.get_backend():
            _show_once(figure, pyplot)
        return figure


class Finished:
    """What a model keeps of its history after `fit`.

    A history refers to its model, and such a cycle would keep a deleted model's arrays alive.
    """

    def __init__(self, history: History) -> None:
        self._copy, self._returned = copy.copy(history), weakref.ref(history)

    def __reduce__(self) -> tuple[type["Finished"], tuple[History]]:
        return Finished, (self._returned() or self._copy,)

    def of(self, model: Any) -> History:
        """The history that `fit` returned, or a copy of it if nobody kept that one."""
        if (history := self._returned()) is None:
            history = copy.copy(self._copy)
            history.set_model(model)
            self._returned = weakref.ref(history)
        return history


def _part(index: list[int], series: Series, places: Series, take: Take) -> dict[str, Any]:
    def saved(key: str) -> dict[str, Any]:
        return {"key": key, "epochs": take(places.get(key, [])), "values": take(series[key])}

    return {"epoch": take(index), "series": list(map(saved, series))}


def _from_part(part: dict[str, Any]) -> tuple[list[int], Series, Series]:
    series = {one["key"]: list(map(_on_host, one["values"])) for one in part["series"]}
    return list(part["epoch"]), series, {one["key"]: list(one["epochs"]) for one in part["series"]}


def _add(series: Series, places: Series, place: int, logs: Logs) -> None:
    for key, value in logs.items():
        series.setdefault(key, []).append(_on_host(value))
        places.setdefault(key, []).append(place)


def _on_host(value: Any) -> Any:
    if type(value) is float or not isinstance(value, np.generic | np.ndarray | jax.Array):
        return value
    return value.item() if value.ndim == 0 else np.array(value)


def _draw(pyplot: Any, series: Series, places: Series, unit: str, members: Sequence[str]) -> Any:
    """Draw each series against its `places`. Members get a colour, and validations a line style."""
    if not (panels := _panels(series, len(members))):
        raise ValueError("This history has no metrics to plot. Run fit for an epoch or more.")
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    figure = pyplot.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    colors = pyplot.get_cmap("turbo")(np.linspace(0.05, 0.95, len(members)))
    for index, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for kind, key in enumerate(keys, start=int(title not in keys)):  # 0 is for training.
            values, at = np.array(series[key], float), places.get(key, [])
            if len(at) != len(values):  # The user has edited `history.history`.
                at = list(range(1, len(values) + 1))
            marker = "." if len(values) <= _MOST_MARKED else None
            lines = axes.plot(at, values, color=f"C{kind}", marker=marker)
            name = key.removeprefix("val_").removesuffix(title).removesuffix("_") or "validation"
            lines[0].set_label("training" if key == title else _literal(name))
            for line, color in zip(lines, colors, strict=False):
                line.set(color=color, linewidth=1, linestyle=_LINES[kind % len(_LINES)])
                if marker:  # A lone point has no line to tell its kind by.
                    line.set(marker=_MARKERS[kind % len(_MARKERS)], markersize=4)
        axes.set_title(printable(title), parse_math=False)
        axes.set_xlabel(unit)
        ticks = pyplot.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        axes.xaxis.set_major_locator(ticks)
        axes.ticklabel_format(useOffset=False)  # With an offset, 0.9991 would read as 0.0001.
        if _needs_log_scale(np.concatenate([line.get_ydata() for line in axes.lines])):
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
        if keys != [title] and not members:
            axes.legend()
    if members:
        _name_members(figure, pyplot, members, colors)
    return figure


def _needs_log_scale(values: np.ndarray) -> bool:
    """Whether a linear axis would press half of the values flat against zero."""
    finite = values[np.isfinite(values)]
    return finite.size > 0 and finite.min() > 0 and finite.max() > 20 * np.median(finite)


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")


def _name_members(figure: Any, pyplot: Any, members: Sequence[str], colors: np.ndarray) -> None:
    """A legend beside the panels. Of many members it names some, evenly spaced."""
    shown = sorted({*np.linspace(0, len(members) - 1, _MOST_NAMED).round().astype(int)})
    lines = [pyplot.Line2D([], [], color=colors[number]) for number in shown]
    labels = [_literal(f"{number}: {shortened(members[number], 48)}") for number in shown]
    for line, label in zip(*figure.axes[0].get_legend_handles_labels(), strict=True):
        style = {"linestyle": line.get_linestyle(), "marker": line.get_marker(), "markersize": 4}
        lines.append(pyplot.Line2D([], [], color="black", linewidth=1, **style))
        labels.append(label)
    figure.set_figwidth(figure.get_figwidth() + 0.8 + 0.07 * max(map(len, labels)))
    figure.legend(lines, labels, loc="outside right center", fontsize="small")


def _is_curve(values: list[Any], members: int) -> bool:
    """Whether each value is a number, or one for each member."""
    is_by_member = members and all(np.shape(value) == (members,) for value in values)
    return bool(values and (is_by_member or None not in map(scalar, values)))


def _panels(series: Series, members: int) -> dict[str, list[str]]:
    """By title, the training metric and then each of its validations."""
    keys = [key for key, values in series.items() if _is_curve(values, members)]
    panels = {key: [key] for key in keys if not key.startswith("val_")}
    trained = list(panels)
    for key in (key for key in keys if key not in trained):
        titles = (title for title in trained if key.endswith(f"_{title}"))
        panels.setdefault(max(titles, key=len, default=key.removeprefix("val_")), []).append(key)
    return panels


def _show_once(figure: Any, pyplot: Any) -> None:
    """A notebook shows a cell's value and then its open figures, and this one may be both."""
    from IPython.display import display

    def show() -> None:
        del figure._ipython_display_
        pyplot.close(figure)
        display(figure)

    figure._ipython_display_ = show
