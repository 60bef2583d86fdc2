"""Fine-tuning at the size of distilgpt2: the time of a LoRA step, and the memory of a load.

    python benchmarks/tuning.py

The weights are random, so nothing is downloaded. Memory is measured on Linux only.
"""

import json
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint
import safetensors.numpy
from flax import nnx, serialization
from flax.traverse_util import unflatten_dict
from save_memory import peak_rise
from timing import heading, judged, race, row

import adapters

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from gpt2 import GPT2, VOCABULARY, WIDTH

Trained = tuple[nnx.State, optax.OptState]

RANK = 8
FORMATS = ("safetensors", "shards", "msgpack", "Orbax")


def by_hand(x: np.ndarray, y: np.ndarray, batch_size: int) -> Callable[[], object]:
    """`nnx.LoRA` around each matrix of attention, in a loop that donates what it trains."""
    net, rngs = GPT2(nnx.Rngs(0)), nnx.Rngs(1)
    for attention in (block.attn for block in net.h):
        for name in ("q", "k", "v", "c_proj"):
            layer = nnx.LoRA(WIDTH, RANK, WIDTH, base_module=getattr(attention, name), rngs=rngs)
            setattr(attention, name, layer)
    graph, factors, frozen = nnx.split(net, nnx.LoRAParam, ...)
    adam = optax.adam(1e-4)
    carried = [(factors, adam.init(factors))]

    def loss(factors: nnx.State, frozen: nnx.State, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = nnx.merge(graph, factors, frozen)(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit(donate_argnums=0)
    def step(
        state: Trained, frozen: nnx.State, x: jax.Array, y: jax.Array
    ) -> tuple[Trained, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state[0], frozen, x, y)
        updates, moments = adam.update(grads, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    def epoch() -> object:
        for i in range(0, len(x), batch_size):
            batch = x[i : i + batch_size], y[i : i + batch_size]
            carried[0], value = step(carried[0], frozen, *batch)
        return float(value)

    return epoch


def step_time() -> None:
    heading("A LoRA step, in milliseconds", ["tokens", "ours", "`nnx.LoRA` by hand", "ratio"])
    on_cpu = jax.default_backend() == "cpu"
    for rows, length, steps in [(4, 64, 4)] if on_cpu else [(4, 64, 200), (16, 512, 20)]:
        tokens = np.random.default_rng(0).integers(VOCABULARY, size=(rows * steps, length + 1))
        x, y = tokens[:, :-1].astype("int32"), tokens[:, 1:].astype("int32")
        module = adapters.lora(GPT2(nnx.Rngs(0)), "h/*/attn/*", rank=RANK)
        model = adapters.Model(module, "crossentropy", optimizer=optax.adam(1e-4))
        contestants = {
            "ours": lambda m=model, data=(x, y), n=rows: m.fit(*data, batch_size=n, verbose=0),
            "hand": by_hand(x, y, rows),
        }
        ours, hand = (1e3 * seconds / steps for seconds in race(contestants, 7).values())
        row([f"{rows} x {length}", f"{ours:.1f}", f"{hand:.1f}", judged(ours / hand, 1.1)])


def write_files(folder: Path) -> None:
    """The weights in each format: as the module has them, and with each array transposed."""
    params = jax.device_get(adapters.Model(GPT2(nnx.Rngs(0))).params)
    named = jax.tree.leaves_with_path(params)
    for turned in (False, True):
        arrays = {
            jax.tree_util.keystr(keys, simple=True, separator="/"): a.T.copy() if turned else a
            for keys, a in named
        }
        paths = {name: folder / f"{name}-{turned}" for name in FORMATS}
        safetensors.numpy.save_file(arrays, paths["safetensors"])
        paths["shards"].mkdir()
        places = {name: f"{i % 3}.safetensors" for i, name in enumerate(arrays)}
        for shard in set(places.values()):
            part = {name: array for name, array in arrays.items() if places[name] == shard}
            safetensors.numpy.save_file(part, paths["shards"] / shard)
        index = paths["shards"] / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": places}))
        paths["msgpack"].write_bytes(serialization.msgpack_serialize(arrays))
        orbax.checkpoint.PyTreeCheckpointer().save(paths["Orbax"], unflatten_dict(arrays, sep="/"))


def load(path: Path, turned: bool) -> int:
    """The most that resident memory rises during `load_weights`."""
    module = adapters.lora(nnx.eval_shape(lambda: GPT2(nnx.Rngs(0))), "h/*/attn/*", rank=RANK)
    model = adapters.Model(module, "crossentropy", optimizer=optax.adam(1e-4))
    rename = (lambda name, array: (name, array.T)) if turned else None
    jax.numpy.zeros(1).block_until_ready()
    return peak_rise(lambda: model.load_weights(path, rename=rename))  # It waits for each array.


def load_memory() -> None:
    heading(
        "Peak memory of a load / size on disk", ["source", "MB on disk", "as stored", "transposed"]
    )
    fresh = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_files, Path(folder)).result()
        for name in FORMATS:
            ratios = []
            for turned in (False, True):
                path = Path(folder, f"{name}-{turned}")
                size = sum(p.stat().st_size for p in (path, *path.rglob("*")) if p.is_file())
                ratios.append(judged(pool.submit(load, path, turned).result() / size, 1.3))
            row([name, size / 1e6, *ratios])


if __name__ == "__main__":
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    if jax.default_backend() == "cpu":
        load_memory()
    step_time()
