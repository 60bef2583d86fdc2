"""Train one model in two processes on this machine, each with half of the digits.

    python examples/two_processes.py

The script starts two copies of itself. On a cluster, the scheduler starts them instead, and only
`train` is needed: see docs/devices.md.
"""

import signal
import socket
import subprocess
import sys

import jax
import optax
from sklearn.datasets import load_digits

import adapters
from adapters import nn

PROCESSES = 2


def train(address: str, index: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)  # It can hang CPU processes.
    jax.distributed.initialize(
        address,
        PROCESSES,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
    )
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX's preemption service would swallow it.

    x, y = load_digits(return_X_y=True)
    x, y = x[index::PROCESSES] / 16, y[index::PROCESSES]
    module = nn.Sequential(nn.Linear(64), nn.BatchNorm(), jax.nn.relu, nn.Linear(10))
    model = adapters.Model(module, "crossentropy", ["accuracy"], optax.adam(1e-2), sharding="fsdp")
    history = model.fit(x, y, batch_size=64, epochs=5, validation_split=0.2)

    accuracy = history.history["val_accuracy"][-1]  # Of all the rows, in both processes.
    if index == 0:
        print(f"Held-out accuracy on {jax.device_count()} devices: {accuracy:.3f} (chance: 0.1)")
    if accuracy < 0.85:
        sys.exit("The model did not learn.")


def launch() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, address]
    children = [subprocess.Popen([*command, str(index)]) for index in range(PROCESSES)]
    return max(abs(child.wait()) for child in children)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(launch())
    train(sys.argv[1], int(sys.argv[2]))
