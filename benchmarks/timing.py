"""Interleaved timing, and tables of ratios."""

import gc
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


def race(contestants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Typical seconds of each contestant.

    They take turns, in a random order. Each time is divided by its round's geometric mean
    before the median is taken, so that a machine whose speed drifts favours nobody.
    """
    times = np.empty((rounds + 1, len(contestants)))
    runs, random = list(contestants.values()), np.random.default_rng(0)
    for round_ in times:
        gc.collect()
        for place in random.permutation(len(runs)):  # Whoever goes first finds the caches cold.
            start = time.perf_counter()
            runs[place]()
            round_[place] = time.perf_counter() - start
    times = times[1:]  # The first round compiles.
    pace = np.exp(np.log(times).mean(axis=1, keepdims=True))
    typical = np.median(times / pace, axis=0) * np.median(pace)
    return dict(zip(contestants, typical.tolist(), strict=True))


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
