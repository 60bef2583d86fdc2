"""The curves of a history."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from adapters._core.devices import is_first_process
from adapters._core.errors import import_extra, printable, shortened
from adapters._core.monitored import scalar

Series = dict[str, list[Any]]

_LINES = ("-", "--", ":", "-.")
_MARKERS = ("o", "x", "^", "s")
_MOST_NAMED = 12
_MOST_MARKED = 50
_LOG_SCALE_RATIO = 20


def plot(
    figures: Series,
    places: Series,
    unit: str,
    path: str | os.PathLike[str] | None,
    members: Sequence[str] = (),
) -> Any:
    """Draw each of the `figures` against its `places`, which are epochs or steps.

    The `members` of an ensemble each get a colour, and a validation a kind of line.
    """
    panels = _panels(figures, len(members))
    if not panels:
        raise ValueError("This history has no figures to plot. Run fit for an epoch or more.")
    pyplot = import_extra("matplotlib.pyplot", "plot", "History.plot")
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    figure = pyplot.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    colors = pyplot.get_cmap("turbo")(np.linspace(0.05, 0.95, len(members)))
    for index, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for kind, key in enumerate(keys, start=int(title not in keys)):
            first, *others = _draw_curves(axes, places.get(key, []), figures[key], kind)
            name = key.removeprefix("val_").removesuffix(title).removesuffix("_") or "validation"
            first.set_label("training" if key == title else _literal(name))
            for line, color in zip([first, *others], colors, strict=False):
                line.set(color=color, linewidth=1, linestyle=_LINES[kind % len(_LINES)])
                if line.get_marker() == ".":  # A lone point has no line to tell its kind by.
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
    if path is not None:
        pyplot.close(figure)  # Open figures would pile up in a script that only saves.
        if is_first_process():
            figure.savefig(path)
    elif "inline" in pyplot.get_backend():
        _show_once(figure, pyplot)
    return figure


def _draw_curves(axes: Any, places: list[int], values: list[Any], kind: int) -> list[Any]:
    """Draw a line, or one for each member. The `kind` is 0 for training, then each validation."""
    is_edited = len(places) != len(values)  # A user may have changed `history.history`.
    at = range(1, len(values) + 1) if is_edited else places
    marker = "." if len(values) <= _MOST_MARKED else None
    return axes.plot(at, np.array(values, float), color=f"C{kind}", marker=marker)


def _needs_log_scale(values: np.ndarray) -> bool:
    """Whether a linear axis would press half of the values flat against zero."""
    finite = values[np.isfinite(values)]
    if not finite.size or finite.min() <= 0:
        return False
    return bool(finite.max() > _LOG_SCALE_RATIO * np.median(finite))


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


def _panels(figures: Series, members: int) -> dict[str, list[str]]:
    """By title, the training figure and then each of its validations."""
    keys = [key for key, values in figures.items() if _is_curve(values, members)]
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
