"""The ways in which a module may use a weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from adapters_tests.tuning.merged_form import check

X = np.random.default_rng(0).normal(size=(11, 6)).astype("float32")


def layers(step, stacked, x):
    return lax.scan(lambda h, w: (jnp.tanh(step(w, h)), None), x, stacked)[0]


def ids(x):
    return (jnp.abs(x[:, 0]) * 3).astype(int) % 7


def heads(w, x):
    return jnp.einsum("bd,dhk->bhk", x, w).reshape(len(x), -1)


# The weight's shape, its use, and the shapes of A and B.
MATMULS = {
    "transposed": ((7, 6), lambda w, x: x @ w.T, (7, 2), (2, 6)),
    "row by row": ((7, 6), lambda w, x: jax.vmap(lambda row: w @ row)(x), (7, 2), (2, 6)),
    "into heads": ((6, 3, 5), heads, (6, 2), (2, 15)),
    "out of heads": ((2, 3, 7), lambda w, x: jnp.tensordot(x.reshape(-1, 2, 3), w), (6, 2), (2, 7)),
    "heads first": ((4, 6, 5), lambda w, x: jnp.einsum("bd,hdk", x, w), (4, 6, 2), (4, 2, 5)),
    "reshaped": ((6, 15), lambda w, x: heads(w.reshape(6, 3, 5) / 2, x), (6, 2), (2, 15)),
    "split": ((6, 14), lambda w, x: sum(x @ part for part in jnp.split(w, 2, 1)), (6, 2), (2, 14)),
    "scanned": ((3, 6, 6), lambda w, x: layers(lambda w, h: h @ w, w, x), (3, 6, 2), (3, 2, 6)),
    "scanned heads under remat": (
        (5, 6, 2, 3),
        lambda w, x: layers(jax.checkpoint(jax.jit(heads)), w, x),
        (5, 6, 2),
        (5, 2, 6),
    ),
    "scanned on axis 1": (
        (6, 3, 6),
        lambda w, x: layers(lambda w, h: h @ w, jnp.moveaxis(w, 1, 0), x),
        (1, 3, 6, 2),
        (1, 3, 2, 6),
    ),
    "indexed": (
        (3, 6, 6),
        lambda w, x: lax.fori_loop(0, 2, lambda i, h: h @ w[i], x) @ w[2] @ jnp.unstack(w)[0],
        (3, 6, 2),
        (3, 2, 6),
    ),
    "in a branch": (
        (6, 7),
        lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x @ w),
        (6, 2),
        (2, 7),
    ),
    "tied table": ((7, 6), lambda w, x: jnp.take(w, ids(x), axis=0) @ w.T, (7, 2), (2, 6)),
}
OTHERS = {
    "normalised": ((6, 7), lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)), (6, 2), (2, 7)),
    "convolution": (
        (5, 2, 3),
        lambda w, x: lax.conv(x.reshape(-1, 2, 3), w, (1,), "SAME"),
        (5, 2),
        (2, 6),
    ),
}


@pytest.mark.costly
@pytest.mark.parametrize("name", [*MATMULS, *OTHERS])
def test_gradients_equal_the_merged_form_which_only_other_uses_than_matmuls_form(name):
    shape, use, a, b = (MATMULS | OTHERS)[name]
    params = {"w": jnp.asarray(np.random.default_rng(1).normal(0, 0.4, shape), "float32")}
    shapes = check(lambda params, x: use(params["w"], x), X, "w", params, name in OTHERS)
    assert shapes == {"w/lora_a": a, "w/lora_b": b}
