"""Saving 1 GB to a bucket, beside a plain upload of the same bytes.

It starts moto's S3 server on 127.0.0.1, in a process of its own. Linux only. Fails if a save takes
over 1.5 times the fastest plain upload, or over one more copy of the state in memory.
"""

import os
import socket
import subprocess
import sys
import time
import urllib.request

import jax
import jax.numpy as jnp
import numpy as np
import obstore.store
from save_memory import WEIGHT_BYTES, module, peak_rise
from timing import heading, judged, race, row

import adapters

TIME_TARGET, MEMORY_TARGET, ROUNDS = 1.5, 1.0, 3


def compare(count: int, sharding: str | None) -> bool:
    size = WEIGHT_BYTES // 4 // count
    params = [np.random.default_rng(i).random(size, np.float32) for i in range(count)]
    data = np.concatenate(params).view(np.uint8).data
    model = adapters.Model(module, params=params, sharding=sharding)
    del params
    model.init(jnp.ones((2, 1)))
    store = obstore.store.from_url("s3://bench", client_options={"allow_http": True})
    rises: list[int] = []
    seconds = race(
        {
            "save": lambda: rises.append(peak_rise(lambda: model.save("s3://bench/model"))),
            "put": lambda: store.put("plain", data),
            "put in larger parts": lambda: store.put("plain", data, chunk_size=2**25),
        },
        ROUNDS,
    )
    ours, plain = seconds.pop("save"), min(seconds.values())
    memory = max(rises) / WEIGHT_BYTES
    cells = f"{ours:.1f}", f"{plain:.1f}", judged(ours / plain, TIME_TARGET)
    row([f"{count} array(s), sharding={sharding}", *cells, judged(memory, MEMORY_TARGET)])
    return ours <= TIME_TARGET * plain and memory <= MEMORY_TARGET


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not answers(port):
                time.sleep(0.2)
            urllib.request.urlopen(urllib.request.Request(f"{url}/bench", method="PUT")).close()
            heading("Saving 1 GB", ["State", "save, s", "Plain upload, s", "Ratio", "Extra copies"])
            passed = [compare(100, None), compare(1, None), compare(100, "fsdp")]
        finally:
            server.kill()
    sys.exit(None if all(passed) else "A save missed its target.")


def answers(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


if __name__ == "__main__":
    main()
