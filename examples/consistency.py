"""Consistency training: a network that turns noise into a digit in one call, or better in two.

The loss asks for `module`, `apply`, `ema_params`, `step` and `rng`. Its grid of noise levels gets
finer with `step`, which is a traced value, so the schedule costs no recompiling.

Run: python examples/consistency.py
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from judge import judge_digits
from sklearn.datasets import load_digits

import adapters

LOW, HIGH, DATA_STD = 0.02, 10.0, 0.5
EPOCHS, STEPS_PER_EPOCH = 150, 14
STEPS = EPOCHS * STEPS_PER_EPOCH
traces: list[None] = []


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, sigma: jax.Array) -> jax.Array:
        scale = jax.lax.rsqrt(sigma**2 + DATA_STD**2)
        h = jnp.concatenate([x * scale, jnp.log(sigma) / 2], axis=-1)
        h = nn.Dense(64)(nn.silu(nn.Dense(128)(nn.silu(nn.Dense(128)(h)))))
        # At the lowest noise level this is the identity, which anchors all the other levels.
        skip = DATA_STD**2 / ((sigma - LOW) ** 2 + DATA_STD**2)
        return skip * x + (sigma - LOW) * DATA_STD * scale * h


def intervals(step: jax.Array) -> jax.Array:
    """How many intervals the noise range is cut into."""
    return jnp.floor(4 * 4 ** (step / STEPS))


def consistency(
    module: Callable[..., jax.Array],
    apply: Callable[..., jax.Array],
    ema_params: Any,
    step: jax.Array,
    rng: jax.Array,
    x: jax.Array,
) -> jax.Array:
    """The network at one noise level should agree with its average at the next lower one."""
    traces.append(None)  # Python runs this only while JAX traces.
    level_key, noise_key = jax.random.split(rng)
    count = intervals(step)
    level = jnp.floor(count * jax.random.uniform(level_key, (len(x), 1)))
    lower, upper = (LOW * (HIGH / LOW) ** (n / count) for n in (level, level + 1))
    noise = jax.random.normal(noise_key, x.shape)
    gap = module(x + upper * noise, upper) - apply(ema_params, x + lower * noise, lower)
    return jnp.sqrt(jnp.sum(gap**2, axis=-1) + 0.01)


def main() -> None:
    model = adapters.Model(
        Denoiser(),
        loss=consistency,
        metrics=[intervals],
        optimizer=optax.adam(optax.cosine_decay_schedule(5e-3, STEPS)),
        ema=0.9,
    )
    seen = []
    watch = adapters.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(len(traces)))
    x = load_digits().data / 8 - 1
    history = model.fit(
        x, epochs=EPOCHS, batch_size=128, drop_remainder=True, callbacks=[watch], verbose=0
    )
    for epoch in (0, EPOCHS // 2, EPOCHS - 1):
        count = history.history["intervals"][epoch]
        print(f"Epoch {epoch + 1:>3}: {count:>2.0f} intervals; traces of the loss: {seen[epoch]}")
    if seen[-1] != seen[0]:
        raise SystemExit("Expected no tracing after the first epoch.")

    samples = np.zeros((1000, 64))
    random = np.random.default_rng(0)
    for sigma in (HIGH, 1.0):
        noisy = random.normal(samples, sigma)
        samples = model.predict_on_batch((noisy, np.full((1000, 1), sigma)))
    judge_digits((samples + 1) / 2)


if __name__ == "__main__":
    main()
