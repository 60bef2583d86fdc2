"""The curves of a history."""

import math
import os
from typing import Any

from adapters._core.errors import import_extra
from adapters._core.peers import is_first_process
from adapters._core.text import printable
from adapters.callbacks._base import scalar

Series = dict[str, list[Any]]


def plot(figures: Series, places: Series, unit: str, path: str | os.PathLike[str] | None) -> Any:
    """Draw each of the `figures` against its `places`, which are epochs or steps."""
    panels = _panels(figures)
    if not panels:
        raise ValueError("This history has no figures to plot. Run fit for an epoch or more.")
    pyplot = import_extra("matplotlib.pyplot", "plot", "History.plot")
    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    figure = pyplot.figure(figsize=(4.2 * columns, 3.2 * rows), layout="constrained")
    for index, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for color, key in enumerate(keys, title not in keys):
            values, at = figures[key], places.get(key, [])
            name = key.removeprefix("val_").removesuffix(title).removesuffix("_") or "validation"
            axes.plot(
                at if len(at) == len(values) else range(1, len(values) + 1),  # It may be edited.
                values,
                color=f"C{color}",
                label="training" if key == title else printable(name).replace("$", r"\$"),
                marker="." if len(values) <= 50 else None,
            )
        axes.set_title(printable(title), parse_math=False)
        axes.set_xlabel(unit)
        axes.xaxis.set_major_locator(pyplot.MaxNLocator("auto", integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if keys != [title]:
            axes.legend()
    if path is not None:
        pyplot.close(figure)  # Open figures would pile up in a script that only saves.
        if is_first_process():
            figure.savefig(path)
    elif "inline" in pyplot.get_backend():
        _show_once(figure, pyplot)
    return figure


def _panels(figures: Series) -> dict[str, list[str]]:
    """By title, the training figure and then each of its validations."""
    keys = [k for k, values in figures.items() if values and None not in map(scalar, values)]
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
