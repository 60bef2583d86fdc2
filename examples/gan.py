"""A GAN with a Flax linen generator and an Equinox discriminator, through a custom step.

`fit` still shuffles, logs, fuses and counts the steps, and averages the weights.

Run: python examples/gan.py
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from judge import judge_digits
from sklearn.datasets import load_digits

import adapters

NOISE = 16


class Generator(nn.Module):
    @nn.compact
    def __call__(self, noise: jax.Array) -> jax.Array:
        return nn.sigmoid(nn.Dense(64)(nn.relu(nn.Dense(128)(noise))))


class GAN(adapters.Trainer):
    def init(self, rng: jax.Array, batch: adapters.Batch) -> adapters.TrainState:
        return super().init(rng, adapters.Batch(jnp.zeros((1, NOISE))))  # The chain takes noise.

    def run(self, stage: str, params: Any, x: jax.Array, key: jax.Array) -> jax.Array:
        return self.adapter.stages[stage].apply(params, None, True, key)(x).preds

    def train_step(
        self, state: adapters.TrainState, batch: adapters.Batch
    ) -> tuple[adapters.TrainState, dict[str, jax.Array]]:
        key = state.key()
        noise = jax.random.normal(key, (len(batch.x), NOISE))

        def discriminator_loss(params: Any) -> jax.Array:
            fake = self.run("generator", state.params["generator"], noise, key)
            on_real, on_fake = (self.run("discriminator", params, x, key) for x in (batch.x, fake))
            return jnp.mean(jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake))

        def generator_loss(params: Any) -> jax.Array:
            fake = self.run("generator", params, noise, key)
            on_fake = self.run("discriminator", state.params["discriminator"], fake, key)
            return jnp.mean(jax.nn.softplus(-on_fake))

        logs = {}
        for stage, loss in (("discriminator", discriminator_loss), ("generator", generator_loss)):
            logs[f"{stage}_loss"], grads = jax.value_and_grad(loss)(state.params[stage])
            state = self.apply_gradients(state, {stage: grads})
        return state, logs


def main() -> None:
    discriminator = eqx.nn.MLP(64, "scalar", 128, 1, jax.nn.leaky_relu, key=jax.random.key(0))
    model = adapters.Model(
        adapters.chain(generator=Generator(), discriminator=discriminator),
        optimizer={
            "generator": optax.adam(2e-3, b1=0.5),
            "discriminator": optax.adam(4e-3, b1=0.5),
        },
        ema=0.99,
        trainer=GAN,
    )
    model.fit(load_digits().data / 16, epochs=80, batch_size=64, drop_remainder=True, verbose=0)

    generator = model.to_module().stages["generator"]
    judge_digits(generator(np.random.default_rng(0).normal(size=(1000, NOISE))))


if __name__ == "__main__":
    main()
