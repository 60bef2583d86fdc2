"""`precision="bfloat16"` against float32, and against casting every param and input.

python benchmarks/precision.py
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from remat import IMAGES, PIXELS, TOKENS, ResNet, Transformer
from timing import heading, judged, race, row

import adapters

Tree = Any
Forward = Callable[[Tree, jax.Array], jax.Array]
"""From params and inputs to logits, in training mode."""

CASES = {
    "transformer": (Transformer(lambda block: block, depth=4), TOKENS[:, :128], TOKENS[:, 128:]),
    "resnet": (ResNet(lambda block: block), IMAGES[:16], PIXELS[:16, 0, 0]),
}


def halved(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: a.astype(jnp.bfloat16) if a.dtype == "float32" else a, tree)


def forwards(module: nn.Module, states: Tree) -> dict[str, Forward]:
    def at(precision: str | None) -> Forward:
        apply = adapters.Trainer(module, precision=precision).adapter.apply
        return lambda params, x: apply(params, states, True, jax.random.key(0))(x).preds

    plain = at(None)
    return {
        "float32": plain,
        "all cast": lambda params, x: plain(*halved((params, x))).astype(jnp.float32),
        "bfloat16": at("bfloat16"),
    }


def kept_megabytes(forward: Forward, params: Tree, x: np.ndarray) -> float:
    """The size of what the forward pass keeps for the backward pass."""
    kept = jax.eval_shape(lambda params, x: jax.vjp(lambda p: forward(p, x), params)[1], params, x)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) / 1e6


def loss(forward: Forward, params: Tree, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = forward(params, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), logits


def error(found: Tree, exact: Tree) -> str:
    """The norm of the difference over the norm of `exact`."""
    found, exact = ravel_pytree(found)[0], ravel_pytree(exact)[0]
    return f"{jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact):.2%}"


def compare(name: str, module: nn.Module, x: np.ndarray, y: np.ndarray) -> None:
    state = adapters.Trainer(module).init(jax.random.key(0), x)
    ways, arguments = forwards(module, state.states), jax.device_put((state.params, x, y))
    steps = {
        way: jax.jit(jax.grad(functools.partial(loss, forward), has_aux=True))
        .lower(*arguments)
        .compile()
        for way, forward in ways.items()
    }

    def run(way: str) -> tuple[Tree, jax.Array]:
        return jax.block_until_ready(steps[way](*arguments))

    times = race({way: functools.partial(run, way) for way in ways}, rounds=9)
    exact_grads, exact_logits = run("float32")
    for way, forward in ways.items():
        grads, logits = run(way)
        memory: Any = steps[way].memory_analysis()
        sizes = kept_megabytes(forward, state.params, x), memory.temp_size_in_bytes / 1e6
        errors = error(logits, exact_logits), error(grads, exact_grads)
        row([name, way, *sizes, *errors, judged(times[way] / times["float32"])])


def main() -> None:
    heading(
        f"A gradient, on JAX {jax.__version__} ({jax.devices()[0].device_kind}); sizes in MB",
        ["model", "precision", "kept", "temporaries", "output error", "gradient error", "time"],
    )
    for name, case in CASES.items():
        compare(name, *case)


if __name__ == "__main__":
    main()
