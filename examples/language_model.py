"""A small transformer that learns to spell from the lines of Python's own documentation.

Lines differ in length, so they are padded. The padding mask is the `sample_weight`, which keeps
padding out of the loss. With `accumulate_steps`, each real character still counts the same,
whichever batch it is in.

Run: python examples/language_model.py
"""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import adapters

LENGTH, WIDTH = 24, 48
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


def read_lines() -> np.ndarray:
    """A row of ASCII codes for each distinct line's first words: START, the text, then PAD."""
    lines = set()
    for line in "\n".join(topics.values()).splitlines():
        text = " ".join(line.split()[:4]).encode("ascii", "ignore")[:LENGTH]
        if text[:1].isalpha():
            lines.add((bytes([START]) + text).ljust(LENGTH + 1, bytes([PAD])))
    return np.random.default_rng(0).permutation([list(line) for line in sorted(lines)])


def bigram_loss(train: np.ndarray, test: np.ndarray) -> float:
    """The loss of a table that counts which character follows which."""
    counts = np.full((VOCABULARY, VOCABULARY), 0.02)
    np.add.at(counts, (train[:, :-1], train[:, 1:]), train[:, 1:] != PAD)
    chances = (counts / counts.sum(axis=1, keepdims=True))[test[:, :-1], test[:, 1:]]
    return np.average(-np.log(chances), weights=test[:, 1:] != PAD)


def main() -> None:
    test, train = np.split(read_lines(), [512])
    print(f"{len(train):,} lines to train on; {np.mean(train == PAD):.0%} of tokens are padding")

    model = adapters.Model(
        Transformer(), loss="crossentropy", optimizer=optax.adam(1e-2), accumulate_steps=2
    )
    x, y = train[:, :-1], train[:, 1:]
    model.fit(x, y, sample_weight=y != PAD, epochs=2, batch_size=16, drop_remainder=True, verbose=2)
    x, y = test[:, :-1], test[:, 1:]
    loss = model.evaluate(x, y, sample_weight=y != PAD, verbose=0)["loss"]

    baseline = bigram_loss(train, test)
    print(f"Held-out perplexity: {np.exp(loss):.1f} (bigram counts: {np.exp(baseline):.1f})")
    if loss > 0.9 * baseline:
        raise SystemExit("Expected a loss at least 10% below that of the bigram counts.")


if __name__ == "__main__":
    main()
