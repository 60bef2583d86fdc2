"""A small transformer that learns to spell from the lines of Python's own documentation.

Lines are padded, and the mask is the `sample_weight`, which keeps padding out of the loss. With
`accumulate_steps`, each real character still counts the same, whichever batch it is in.

Run: python examples/language_model.py
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import adapters

LENGTH, WIDTH, STEPS = 24, 48, 300
PAD, START, VOCABULARY = 0, 1, 128


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        real = tokens != PAD
        mask = nn.combine_masks(nn.make_causal_mask(tokens), nn.make_attention_mask(real, real))
        h = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        h += nn.MultiHeadAttention(num_heads=2, use_bias=False)(nn.LayerNorm()(h), mask=mask)
        h += nn.Dense(WIDTH)(nn.relu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(h))))
        return nn.Dense(VOCABULARY)(h)


def read_lines() -> list[dict[str, np.ndarray]]:
    """To test and to train on: START, the ASCII codes of a line's first words, then PAD."""
    lines = "\n".join(topics.values()).encode("ascii", "ignore").splitlines()
    texts = sorted({b" ".join(line.split()[:4])[:LENGTH] for line in lines})
    rows = [[START, *text.ljust(LENGTH, bytes([PAD]))] for text in texts if text[:1].isalpha()]
    parts = np.split(np.random.default_rng(0).permutation(rows), [512])
    return [{"tokens": p[:, :-1], "labels": p[:, 1:], "mask": p[:, 1:] != PAD} for p in parts]


def bigram_loss(train: dict[str, np.ndarray], test: dict[str, np.ndarray]) -> float:
    """The loss of a table that counts which character follows which."""
    counts = np.full((VOCABULARY, VOCABULARY), 0.02)
    np.add.at(counts, (train["tokens"], train["labels"]), train["mask"])
    chances = (counts / counts.sum(axis=1, keepdims=True))[test["tokens"], test["labels"]]
    return np.average(-np.log(chances), weights=test["mask"])


def main() -> None:
    test, train = read_lines()
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 2e-2, 20, STEPS))
    model = adapters.Model(Transformer(), "crossentropy", ["grad_norm"], adam, accumulate_steps=2)
    steps = {"max_steps": STEPS, "validate_every": 200, "batch_size": 16, "drop_remainder": True}
    history = model.fit(train, "labels", sample_weight="mask", validation_data=test, **steps)

    loss, baseline = history.steps["val_loss"][-1], bigram_loss(train, test)
    print(f"Held-out perplexity: {np.exp(loss):.1f} (bigram counts: {np.exp(baseline):.1f})")
    if loss > 0.9 * baseline:
        raise SystemExit("Expected a loss at least 10% below that of the bigram counts.")


if __name__ == "__main__":
    main()
