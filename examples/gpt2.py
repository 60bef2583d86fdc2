"""GPT-2 in Flax NNX, at the size of distilgpt2, and the names that PyTorch gives its weights."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

VOCABULARY, POSITIONS, WIDTH, HEADS, BLOCKS = 50257, 1024, 768, 12, 6


class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.q, self.k, self.v, self.c_proj = (
            nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (f(x).reshape(*x.shape[:2], HEADS, -1) for f in (self.q, self.k, self.v))
        return self.c_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = Attention(rngs)
        self.c_fc = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x))
        return x + self.c_proj(nnx.gelu(self.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    """From rows of tokens to the logits of each next one."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.data([Block(rngs) for _ in range(BLOCKS)])
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def from_pytorch(name: str, array: np.ndarray) -> dict[str, np.ndarray] | None:
    """Turn "transformer.h.0.ln_1.weight" into "h/0/ln_1/scale", and so on."""
    path = name.removeprefix("transformer.").replace("mlp.", "").replace(".", "/")
    if path.endswith("/attn/bias"):  # The causal mask.
        return None
    kind = "scale" if "ln_" in path else "kernel" if path.startswith("h/") else "embedding"
    path = path.replace("weight", kind)
    if "c_attn" not in path:
        return {path: array}
    parts = zip("qkv", np.split(array, 3, axis=-1), strict=True)
    return {path.replace("c_attn", own): part for own, part in parts}
