"""`remat=True` against no remat, and against remat written by hand on each block.

python benchmarks/remat.py [--no-times] [name ...]
"""

import argparse
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import heading, judged, race, row

import adapters

TARGET = 1.3
Wrap = Callable[[type[nn.Module]], type[nn.Module]]
"""What is done to the class of each block: nothing, or `nn.remat`."""


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        x = x + nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))), None


class Transformer(nn.Module):
    wrap: Wrap
    scans: bool = False
    depth: int = 12

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, block = nn.Embed(256, 128)(tokens), self.wrap(Attention)
        if self.scans:
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(block, length=self.depth, **stacked)()(x, None)
        else:
            for _ in range(self.depth):
                x, _ = block()(x)
        return nn.Dense(256)(nn.LayerNorm()(x))


class Residual(nn.Module):
    width: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        conv = functools.partial(nn.Conv, self.width, use_bias=False)
        norm = functools.partial(nn.BatchNorm, not self.is_mutable_collection("batch_stats"))
        h = norm()(conv((3, 3))(nn.relu(norm()(conv((3, 3), self.stride)(x)))))
        return nn.relu(h + (x if x.shape == h.shape else norm()(conv((1, 1), self.stride)(x))))


class ResNet(nn.Module):
    wrap: Wrap

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(16, (3, 3))(x)
        for stage in range(3):
            for place in range(3):
                x = self.wrap(Residual)(16 << stage, 2 if stage and not place else 1)(x)
        return nn.Dense(10)(x.mean((1, 2)))


class UNet(nn.Module):
    wrap: Wrap

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        block, skips = self.wrap(Residual), []
        for width in (16, 32):
            skips.append(x := block(width)(x))
            x = nn.avg_pool(x, (2, 2), (2, 2))
        x = block(64)(x)
        for skip in reversed(skips):
            x = block(skip.shape[-1])(jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1))
        return nn.Dense(10)(x)


class Case(NamedTuple):
    network: Callable[[Wrap], nn.Module]
    x: np.ndarray
    y: np.ndarray
    precision: str | None = None


random = np.random.default_rng(0)
TOKENS = random.integers(256, size=(16, 256), dtype="i4")
IMAGES = random.normal(size=(64, 32, 32, 3)).astype("f4")
PIXELS = random.integers(10, size=(64, 32, 32), dtype="i4")
CASES = {
    "transformer": Case(Transformer, TOKENS, TOKENS),
    "resnet": Case(ResNet, IMAGES, PIXELS[:, 0, 0]),
    "unet": Case(UNet, IMAGES, PIXELS),
    "scan": Case(functools.partial(Transformer, scans=True), TOKENS, TOKENS),
    "bfloat16": Case(functools.partial(Transformer, depth=4), TOKENS, TOKENS, "bfloat16"),
}


class Step(NamedTuple):
    """A training step that is being compiled, and its arguments."""

    compiled: Future[jax.stages.Compiled]
    arguments: tuple[Any, ...]

    def megabytes(self) -> float:
        stats: Any = self.compiled.result().memory_analysis()
        return stats.temp_size_in_bytes / 1e6

    def run(self) -> None:
        jax.block_until_ready(self.compiled.result()(*self.arguments))


def started(pool: ThreadPoolExecutor, case: Case, wrap: Wrap, remat: bool) -> Step:
    options: dict[str, Any] = {"precision": case.precision, "remat": remat}
    trainer = adapters.Trainer(case.network(wrap), "crossentropy", None, optax.sgd(0.01), **options)
    shapes = jax.eval_shape(trainer.init, key := jax.random.key(0), (case.x, case.y))
    # Running the initializers would take as long as compiling the step.
    state = jax.tree.map(lambda a: np.full(a.shape, 0.01, a.dtype), shapes.replace(rng=None))
    arguments = jax.device_put((state.replace(rng=key), (case.x, case.y)))
    return Step(pool.submit(jax.jit(trainer.train_step).lower(*arguments).compile), arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(CASES))
    parser.add_argument("--no-times", action="store_true", help="compile, but run nothing")
    asked = parser.parse_args()
    heading(
        f"Temporaries in MB, on JAX {jax.__version__} ({jax.devices()[0].device_kind})",
        ["model", "plain", "by hand", "remat=True", f"ratio (at most {TARGET})", "time / by hand"],
    )
    ways = (lambda block: block, False), (nn.remat, False), (lambda block: block, True)
    with ThreadPoolExecutor() as pool:
        steps = {n: [started(pool, CASES[n], *way) for way in ways] for n in asked.names or CASES}
    for name, (plain, by_hand, ours) in steps.items():
        sizes = plain.megabytes(), by_hand.megabytes(), ours.megabytes()
        times = None if asked.no_times else race({"hand": by_hand.run, "ours": ours.run}, rounds=5)
        slower = judged(times["ours"] / times["hand"]) if times else ""
        row([name, *sizes, judged(sizes[2] / sizes[1], TARGET), slower])


if __name__ == "__main__":
    main()
