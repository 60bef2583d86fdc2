"""One transformer block in linen and in NNX, annotated as Flax's guides do it."""

import flax.linen as nn
import jax
import numpy as np
from flax import nnx

VOCABULARY, WIDTH, HIDDEN = 12, 8, 32
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(22, 5))
X, Y = TOKENS[:, :-1], TOKENS[:, 1:]
DRAW = nn.initializers.normal(0.3)
RULES = (("batch", "data"), ("wide", "model"), ("narrow", None))


def attend(qkv):
    q, k, v = qkv.reshape(*qkv.shape[:2], 2, 3, -1).transpose(3, 0, 1, 2, 4)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*qkv.shape[:2], -1)


class Linen(nn.Module):
    logical: bool = False

    @nn.compact
    def __call__(self, tokens, training=False):
        box = nn.with_logical_partitioning if self.logical else nn.with_partitioning
        axes = ("narrow", "wide") if self.logical else (None, "model")

        def dense(name, size, axes):
            return nn.Dense(size, use_bias=False, kernel_init=box(DRAW, axes), name=name)

        h = nn.Embed(VOCABULARY, WIDTH, embedding_init=box(DRAW, axes))(tokens)
        h += attend(dense("qkv", 3 * WIDTH, axes)(nn.LayerNorm()(h)))
        wide = nn.gelu(dense("up", HIDDEN, axes)(h))
        if self.logical:
            wide = nn.with_logical_constraint(wide, ("batch", None, "wide"))
        wide = nn.Dropout(0.2, deterministic=not training)(wide)
        return nn.Dense(VOCABULARY)(h + dense("down", WIDTH, axes[::-1])(wide))


class NNX(nnx.Module):
    def __init__(self, axes=(None, "model")):
        rngs = nnx.Rngs(0)

        def draw(axes):
            return nnx.with_partitioning(DRAW, axes) if any(axes) else DRAW

        def dense(inputs, outputs, axes):
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=draw(axes), rngs=rngs)

        self.embed = nnx.Embed(VOCABULARY, WIDTH, embedding_init=draw(axes), rngs=rngs)
        self.norm, self.qkv = nnx.LayerNorm(WIDTH, rngs=rngs), dense(WIDTH, 3 * WIDTH, axes)
        self.up, self.down = dense(WIDTH, HIDDEN, axes), dense(HIDDEN, WIDTH, axes[::-1])
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        h = self.embed(tokens)
        h += attend(self.qkv(self.norm(h)))
        return self.head(h + self.down(self.drop(nnx.gelu(self.up(h)))))
