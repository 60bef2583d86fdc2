"""How much memory does `Model.save` need beyond the model's own? Linux only.

Saves 1 GB of weights, as many arrays and as a single one, and prints the rise in resident memory
as a share of the weights. Fails if that is more than one copy.
"""

import os
import sys
import tempfile
import threading
import time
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


def module(params, x):
    return x * sum(weight[0] for weight in params)


def measure(count):
    params = [jnp.full(WEIGHT_BYTES // 4 // count, i + 1, jnp.float32) for i in range(count)]
    model = adapters.Model(module, params=params)
    model.init(jnp.ones((1, 1)))
    jax.block_until_ready(jax.live_arrays())
    done = threading.Event()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        path = Path(folder, "model.safetensors")
        before, start = resident_bytes(), time.perf_counter()
        peak = pool.submit(peak_until, done)
        try:
            model.save(path)
        finally:
            done.set()
        seconds, extra = time.perf_counter() - start, max(0, peak.result() - before)
        print(
            f"{count:>3} array(s): wrote {path.stat().st_size / 1e9:.2f} GB in {seconds:.1f} s "
            f"with {extra / 1e6:.0f} MB more memory, {extra / WEIGHT_BYTES:.3f} of the weights"
        )
    return extra / WEIGHT_BYTES


if __name__ == "__main__":
    if max(measure(100), measure(1)) > 1:
        sys.exit("Saving took more than one extra copy of the weights.")
