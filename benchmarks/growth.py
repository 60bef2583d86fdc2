"""Measurements that need a new process each: start-up, and growth with rows and layers."""

import json
import resource
import subprocess
import sys
import tempfile
import time
import tracemalloc
from typing import Any

import loops
import networks
import numpy as np
from timing import heading, judged, race, row
from workloads import WORKLOADS, digits, perceptron


def in_child(*arguments: Any) -> Any:
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def in_children(rounds: int, *jobs: tuple[Any, ...]) -> np.ndarray:
    """The median result of each job. A process is slow to start, so it gets fewer turns."""
    turns = [[in_child(*job) for job in jobs] for _ in range(max(1, rounds // 4))]
    return np.median(turns, axis=0)


def startup(rounds: int) -> None:
    heading(
        "Seconds from before importing the framework to the end of the first epoch",
        ["workload", "ours", "Keras", "ours / Keras"],
    )
    for name in WORKLOADS:
        jobs = [("first_epoch", who, name) for who in ("ours", "keras")]
        ours, keras = in_children(rounds, *jobs)
        row([name, f"{ours:.2f}", f"{keras:.2f}", judged(ours / keras, 1)])


def first_epoch(who: str, name: str) -> float:
    """JAX and the data are loaded already, the same for both."""
    work = WORKLOADS[name]()
    start = time.perf_counter()
    getattr(loops, who)(work)(1)
    return time.perf_counter() - start


def scaling(rounds: int) -> None:
    heading(
        "Growth at ten times the size: ours, and the hand-written `scan`",
        ["ten times the", "warm epoch", "first epoch", "peak memory", "large first epoch, seconds"],
    )
    for name, small, large in [("rows", (10, 1), (100, 1)), ("layers", (1, 8), (1, 80))]:
        jobs = [("size", who, *shape) for shape in (small, large) for who in ("ours", "scan")]
        before, after = np.split(in_children(rounds, *jobs), 2)
        growth = (after / before).round(2)
        cells = [f"{judged(ours, scan)} and {scan:.2f}" for ours, scan in growth.T]
        row([name, *cells, "{:.1f} and {:.1f}".format(*after[:, 1])])


def size(who: str, copies: str, layers: str) -> list[float]:
    data = [np.concatenate([array] * int(copies)) for array in digits()]
    work = perceptron([64, *[32] * int(layers), 10], data, 32, 1)
    networks.linen(work)  # The import is not part of it.
    start = time.perf_counter()
    train = getattr(loops, who)(work)
    train(1)
    first = time.perf_counter() - start
    warm = race({"": lambda: train(1)}, 15)[""]
    return [warm, first, peak_memory()]


def peak_memory() -> float:
    """Linux's getrusage would report the parent's peak, if that is higher."""
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            return float(status.read().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory(rounds: int) -> None:
    heading(
        "Peak heap of a first `fit` in MiB, by tracemalloc",
        ["data", "100,000 rows (24 MiB)", "1,000,000 rows (244 MiB)", "ratio"],
    )
    for kind in ("memory map", "stream"):
        small, large = (in_child("heap", kind, rows) for rows in (100_000, 1_000_000))
        row([kind, f"{small:.1f}", f"{large:.1f}", judged(large / small, 1.2)])


def heap(kind: str, count: str) -> float:
    rows, work = int(count), WORKLOADS["tiny"]()
    model = loops.model(work)
    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", np.float32, (rows, 64))
        y = np.lib.format.open_memmap(f"{folder}/y.npy", "w+", np.int32, (rows,))
        batches = ((work.x[:32].copy(), work.y[:32].copy()) for _ in range(rows // 32))
        tracemalloc.start()
        model.fit(*((x, y) if kind == "memory map" else (batches,)), verbose=0)
        return tracemalloc.get_traced_memory()[1] / 2**20


if __name__ == "__main__":
    job = {"first_epoch": first_epoch, "size": size, "heap": heap}[sys.argv[1]]
    print(json.dumps(job(*sys.argv[2:])))
