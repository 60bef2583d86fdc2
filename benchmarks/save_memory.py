"""How much memory does `Model.save` need beyond the model's own? Linux only.

Saves 1 GB of weights, as many arrays and as a single one, and prints the rise in resident memory
as a share of the weights. Fails if that is more than one copy.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

import adapters

WEIGHT_BYTES = 10**9


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_until(done):
    """Sampled, because the system's own high-water mark includes building the model."""
    peak = resident_bytes()
    while not done.wait(0.001):
        peak = max(peak, resident_bytes())
    return peak


def peak_rise(action: Callable[[], object]) -> int:
    """The most bytes by which resident memory rises during an action."""
    done, before = threading.Event(), resident_bytes()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_until, done)
        try:
            action()
        finally:
            done.set()
    return max(0, peak.result() - before)


def module(params, x):
    return x * sum(weight[0] for weight in params)


def measure(count):
    params = [jnp.full(WEIGHT_BYTES // 4 // count, i + 1, jnp.float32) for i in range(count)]
    model = adapters.Model(module, params=params)
    model.init(jnp.ones((1, 1)))
    jax.block_until_ready(jax.live_arrays())
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "model.safetensors"), time.perf_counter()
        extra = peak_rise(lambda: model.save(path))
        seconds = time.perf_counter() - start
        print(
            f"{count:>3} array(s): wrote {path.stat().st_size / 1e9:.2f} GB in {seconds:.1f} s "
            f"with {extra / 1e6:.0f} MB more memory, {extra / WEIGHT_BYTES:.3f} of the weights"
        )
    return extra / WEIGHT_BYTES


if __name__ == "__main__":
    if max(measure(100), measure(1)) > 1:
        sys.exit("Saving took more than one extra copy of the weights.")
