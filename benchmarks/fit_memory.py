"""The peak memory of a first `fit` beside a hand-written loop, and what checkpoints add to it.

    python benchmarks/fit_memory.py [name ...]

Linux only, and on the CPU, where the device's memory is the host's. A peak cannot be lowered
again, so each figure comes from a new process. It includes making or loading the weights.
"""

import argparse
import functools
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from timing import heading, judged, row

import adapters
from adapters.callbacks import Callback

Apply = Callable[[optax.Params, jax.Array], jax.Array]
Trained = tuple[optax.Params, optax.OptState]

FIT_TARGET, CHECKPOINT_TARGET = 1.2, 1
DEPTH, WIDTH, BATCH = 8, 2500, 8
EPOCHS = 4  # Enough for copies to pile up, if training outruns the writer.
WEIGHTS_MB = DEPTH * WIDTH**2 * 4 / 1e6
STATE_MB = 3 * WEIGHTS_MB  # With Adam's two moments.
ADAM = optax.adam(1e-4)
X = np.random.default_rng(0).normal(size=(2 * BATCH, WIDTH)).astype("float32")
Y = np.tanh(X[:, 0])


def init(rng: jax.Array, x: jax.Array) -> list[jax.Array]:
    keys = jax.random.split(rng, DEPTH)
    return [jax.random.normal(key, (WIDTH, WIDTH)) / WIDTH**0.5 for key in keys]


def apply(params: list[jax.Array], x: jax.Array) -> jax.Array:
    for kernel in params:
        x = jnp.tanh(x @ kernel)
    return x.mean(-1)


class LinenStack(nn.Module):
    calls_python: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(DEPTH):
            x = jnp.tanh(nn.Dense(WIDTH, use_bias=False)(x))
        if self.calls_python:
            jax.debug.callback(lambda largest: None, x.max())
        return x.mean(-1)


class NNXStack(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs) for _ in range(DEPTH)]
        self.layers = nnx.List(layers)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return x.mean(-1)


class Watcher(Callback):
    """It reads only the logs, but `fit` cannot know that."""

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        self.latest = logs["loss"]


class Case(NamedTuple):
    title: str
    build: Callable[[], Any]
    loads: bool = False
    callbacks: tuple[Callback, ...] = ()


CASES = {
    "pair": Case("`(init, apply)`", lambda: (init, apply)),
    "linen": Case("linen", LinenStack),
    "nnx": Case("NNX", NNXStack),
    "abstract": Case("abstract NNX, `load_weights`", lambda: nnx.eval_shape(NNXStack), loads=True),
    "debug": Case("linen with `jax.debug.callback`", lambda: LinenStack(calls_python=True)),
    "callback": Case("linen, your own `on_epoch_end`", LinenStack, callbacks=(Watcher(),)),
}


def write_weights(file: Path) -> None:
    random = np.random.default_rng(0)
    kernels = random.standard_normal((DEPTH, WIDTH, WIDTH), np.float32) / WIDTH**0.5
    np.savez(file, **{f"layers/{i}/kernel": kernel for i, kernel in enumerate(kernels)})


def as_function(case: Case, file: Path) -> tuple[Apply, optax.Params]:
    """The forward pass and its first weights. An NNX module gives up its own arrays."""
    module = case.build()
    if not isinstance(module, nnx.Module):
        make, forward = (module.init, module.apply) if isinstance(module, nn.Module) else module
        return forward, jax.jit(make)(jax.random.key(0), X[:BATCH])
    graph, params = nnx.split(module)
    if case.loads:
        with np.load(file) as saved:
            kernels = [jnp.array(saved[name]).block_until_ready() for name in saved]
        params = jax.tree.unflatten(jax.tree.structure(params), kernels)
    return lambda params, x: nnx.merge(graph, params)(x), params


def by_hand(case: Case, file: Path) -> None:
    forward, params = as_function(case, file)
    state = params, jax.jit(ADAM.init)(params)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Trained, x: jax.Array, y: jax.Array) -> tuple[Trained, jax.Array]:
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((forward(p, x) - y) ** 2))(state[0])
        updates, moments = ADAM.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), loss

    random = np.random.default_rng(0)
    for _ in range(EPOCHS):
        for rows in random.permutation(len(X)).reshape(-1, BATCH):
            state, loss = step(state, X[rows], Y[rows])
            loss.block_until_ready()  # Steps that are queued may each hold their temporaries.


def fitted(case: Case, file: Path, folder: str | None = None) -> None:
    module = case.build()  # Kept to the end, as a script's variable would be.
    model = adapters.Model(module, "mse", optimizer=ADAM)
    if case.loads:
        model.load_weights(file)
    options: dict[str, Any] = {"callbacks": list(case.callbacks), "checkpoint_dir": folder}
    model.fit(X, Y, batch_size=BATCH, epochs=EPOCHS, verbose=0, **options)


def checkpointed(case: Case, file: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fitted(case, file, folder)


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def rise(train: Callable[[Case, Path], None], name: str, file: Path) -> float:
    """By how many MB training lifts this process's peak above what it holds with JAX started."""
    jax.config.update("jax_platforms", "cpu")
    jnp.ones(1).block_until_ready()
    before = megabytes("VmRSS")
    train(CASES[name], file)
    return megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(CASES))
    names = parser.parse_args().names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"got {', '.join(unknown)}; choose from {', '.join(CASES)}")
    heading(
        f"Rise in peak resident memory in MB, on JAX {jax.__version__}: {EPOCHS} epochs, "
        f"{WEIGHTS_MB:.0f} MB of weights, {STATE_MB:.0f} MB of state with Adam",
        [
            *("model", "by hand", "`fit`", f"ratio (at most {FIT_TARGET})", "with checkpoints"),
            f"copies of the state added (at most {CHECKPOINT_TARGET})",
        ],
    )
    fresh = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool,
    ):
        write_weights(file := Path(folder, "weights.npz"))
        for name in names:
            ways = by_hand, fitted, checkpointed
            hand, ours, saving = (pool.submit(rise, way, name, file).result() for way in ways)
            added = judged(max(0, saving - ours) / STATE_MB, CHECKPOINT_TARGET)
            row([CASES[name].title, hand, ours, judged(ours / hand, FIT_TARGET), saving, added])


if __name__ == "__main__":
    main()
