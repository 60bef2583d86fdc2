"""Interleaved timing, and tables of ratios."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any


def race(contestants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median seconds of each contestant. They take turns, so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for round_ in range(-1, rounds):  # The first one compiles, and does not count.
        gc.collect()
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            if round_ >= 0:
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def judged(ratio: float, at_most: float = float("inf"), at_least: float = 0) -> str:
    """A ratio, marked if it misses its target."""
    return f"{ratio:.2f}" + ("" if at_least <= ratio <= at_most else " **miss**")


def heading(title: str, columns: Iterable[str]) -> None:
    """Start a Markdown table."""
    columns = list(columns)
    print(f"\n{title}\n")
    row(columns)
    row("---" for _ in columns)


def row(cells: Iterable[Any]) -> None:
    """Print a row of the table."""
    print(
        "| " + " | ".join(f"{c:,.0f}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )
