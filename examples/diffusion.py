"""A diffusion model that draws digits. `preprocess` adds the noise, and makes it the label.

Run: python examples/diffusion.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from judge import judge_digits
from sklearn.datasets import load_digits

import adapters

STEPS = 3000


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, angle: jax.Array) -> jax.Array:
        h = nn.silu(nn.Dense(128)(jnp.concatenate([x, jnp.sin(angle * jnp.arange(1, 9))], -1)))
        return nn.Dense(64)(nn.silu(nn.Dense(128)(h)))


def add_noise(batch: adapters.Batch, rng: jax.Array) -> adapters.Batch:
    """Turn each image towards noise by a random angle. The label is the direction of that turn."""
    angle_key, noise_key = jax.random.split(rng)
    angle = jax.random.uniform(angle_key, (len(batch.x), 1), maxval=jnp.pi / 2)
    image, noise = batch.x / 8 - 1, jax.random.normal(noise_key, batch.x.shape)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return adapters.Batch((cos * image + sin * noise, angle), cos * noise - sin * image)


def main() -> None:
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))
    model = adapters.Model(Denoiser(), "mse", optimizer=optimizer, ema=0.99, preprocess=add_noise)
    images = load_digits().data
    model.fit(images, batch_size=128, drop_remainder=True, max_steps=STEPS, log_every=1000)

    denoiser, turn = jax.jit(model.to_module().__call__), np.pi / 2 / 32
    x = np.random.default_rng(0).normal(size=(1000, 64))
    for angle in np.arange(32, 0, -1) * turn:
        x = np.cos(turn) * x - np.sin(turn) * denoiser(x, np.full((1000, 1), angle))
    judge_digits((x + 1) / 2)


if __name__ == "__main__":
    main()
