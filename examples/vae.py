"""A variational autoencoder in Flax linen, whose KL term joins the loss through `add_loss`.

Run: python examples/vae.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters

LATENT = 8


class VAE(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        mean, log_var = jnp.split(nn.Dense(2 * LATENT)(nn.gelu(nn.Dense(128)(x))), 2, axis=-1)
        adapters.add_loss("kl", 0.5 * jnp.sum(mean**2 + jnp.exp(log_var) - log_var - 1, axis=-1))
        z = mean + jnp.exp(log_var / 2) * jax.random.normal(self.make_rng("latent"), mean.shape)
        return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(128)(z)))


def reconstruction(x: jax.Array, logits: jax.Array) -> jax.Array:
    """Nats per image. It asks for `x`, so `fit` needs no labels."""
    return optax.sigmoid_binary_cross_entropy(logits, x).sum(axis=-1)


def main() -> None:
    pixels = (load_digits().data >= 8).astype(np.float32)
    train, test = train_test_split(pixels, random_state=0)

    model = adapters.Model(VAE(), loss=reconstruction, optimizer=optax.adam(3e-3))
    model.fit(train, epochs=40, batch_size=64, drop_remainder=True, verbose=0)
    logs = model.evaluate(test, batch_size=len(test), verbose=0)

    ink = (train.sum(axis=0) + 1) / (len(train) + 2)
    baseline = -np.log(np.where(test, ink, 1 - ink)).sum(axis=-1).mean()
    print("Nats per held-out image (lower is better)")
    print(f"  independent pixels  {baseline:.1f}")
    print(
        f"  VAE, at most        {logs['loss']:.1f}"
        f" = reconstruction {logs['reconstruction']:.1f} + KL {logs['kl']:.1f}"
    )
    if logs["loss"] > 0.85 * baseline:
        raise SystemExit("Expected the VAE to beat independent pixels by 15%.")


if __name__ == "__main__":
    main()
