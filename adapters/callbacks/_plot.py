"""The curves of a history."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from adapters._core.errors import import_extra
from adapters._core.peers import is_first_process
from adapters._core.text import printable, shortened
from adapters.callbacks._base import scalar

Series = dict[str, list[Any]]

_LINES = ("-", "--", ":", "-.")
_MOST_NAMED = 12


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
        for color, key in enumerate(keys, title not in keys):
            values, at = figures[key], places.get(key, [])
            name = key.removeprefix("val_").removesuffix(title).removesuffix("_") or "validation"
            lines = axes.plot(
                at if len(at) == len(values) else range(1, len(values) + 1),  # It may be edited.
                values,
                color=f"C{color}",
                linestyle=_LINES[color % len(_LINES)] if members else "-",
                marker="." if len(values) <= 50 else None,
            )
            lines[0].set_label("training" if key == title else _literal(name))
            for line, own in zip(lines, colors, strict=False):
                line.set(color=own, linewidth=1, markersize=3)
        axes.set_title(printable(title), parse_math=False)
        axes.set_xlabel(unit)
        axes.xaxis.set_major_locator(pyplot.MaxNLocator("auto", integer=True, min_n_ticks=1))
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


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")


def _name_members(figure: Any, pyplot: Any, members: Sequence[str], colors: np.ndarray) -> None:
    """A legend beside the panels. Of many members it names some, evenly spaced."""
    shown = sorted({*np.linspace(0, len(members) - 1, _MOST_NAMED).round().astype(int)})
    lines = [pyplot.Line2D([], [], color=colors[number]) for number in shown]
    labels = [_literal(f"{number}: {shortened(members[number], 48)}") for number in shown]
    for line, label in zip(*figure.axes[0].get_legend_handles_labels(), strict=True):
        lines.append(pyplot.Line2D([], [], color="black", linestyle=line.get_linestyle()))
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
