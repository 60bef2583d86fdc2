"""What checking the gradients costs: `fit` beside the same `fit` that checks only the loss.

    python benchmarks/guard.py [name ...]

Linux only. Memory is the peak resident size of a new process, the median of three. The rise is the
part of it above what the process held before the model was made, much of it for compiling.
"""

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import loops
import numpy as np
from fit_memory import megabytes
from timing import heading, judged, race, row
from workloads import UNTUNED, WORKLOADS, Workload, mnist, perceptron

from adapters._runtime import programs
from adapters._step import guard

TIME_TARGET, MEMORY_TARGET, ROUNDS = 1.05, 1.1, 25


def wide(batch_size: int) -> Workload:
    """250 MB of state, so that each weight has a guard of its own."""
    data = [part[: 8 * batch_size] for part in mnist()]
    return perceptron([784, *[2000] * 6, 10], data, batch_size, 1)


CASES = WORKLOADS | UNTUNED | {"wide, 8 rows": lambda: wide(8), "wide, 128 rows": lambda: wide(128)}


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """Trace steps as if their state were checked later, and then do not check it."""
    with (
        mock.patch.object(programs, "_rolls_back", return_value=False),
        mock.patch.object(guard, "checked_later", **{"get.return_value": True}),
    ):
        yield


def warm(name: str, is_guarded: bool) -> Callable[[], Any]:
    """A `fit` that is compiled already."""
    train = loops.ours(work := CASES[name]())
    with contextlib.nullcontext() if is_guarded else unguarded():
        train(1)
    return lambda: train(work.epochs)


def peak_and_rise(name: str, is_guarded: bool) -> tuple[float, float]:
    CASES[name]()
    jnp.ones(1).block_until_ready()
    before = megabytes("VmRSS")
    warm(name, is_guarded)()
    return megabytes("VmHWM"), megabytes("VmHWM") - before


def main() -> None:
    heading(
        f"A warm `fit` with the guard on the gradients, over one without, on JAX {jax.__version__}",
        ["network", f"time (at most {TIME_TARGET})", f"memory (at most {MEMORY_TARGET})", "rise"],
    )
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for name in sys.argv[1:] or CASES:
            runs = pool.map(peak_and_rise, [name] * 6, [True, False] * 3)
            peak, rise = np.divide(*np.median(np.reshape(list(runs), (3, 2, 2)), axis=0))
            seconds = race({"ours": warm(name, True), "plain": warm(name, False)}, ROUNDS)
            time = judged(seconds["ours"] / seconds["plain"], TIME_TARGET)
            row([name, time, judged(peak, MEMORY_TARGET), judged(rise)])


if __name__ == "__main__":
    main()
