"""A generator trained on the Sinkhorn divergence of ott-jax, between batches of images.

The loss has inner loops and custom derivatives, and still runs 28 steps to a compiled call.

Run: pip install ott-jax && python examples/sinkhorn.py
"""

import jax
import numpy as np
import optax
from judge import judge_digits
from ott.tools.sinkhorn_divergence import sinkdiv
from sklearn.datasets import load_digits

import adapters
from adapters import nn

NOISE = 8


class Generator(adapters.Module):
    def call(self, x: jax.Array) -> jax.Array:
        """Draw as many images as `x` has rows."""
        noise = jax.random.normal(self.next_key(), (len(x), NOISE))
        return jax.nn.sigmoid(nn.Linear(64)(jax.nn.relu(nn.Linear(128)(noise))))


def divergence(y_pred: jax.Array, x: jax.Array) -> jax.Array:
    return sinkdiv(y_pred, x, epsilon=0.5, static_b=True, solve_kwargs={"threshold": 1e-2})[0]


def main() -> None:
    x = load_digits().data / 16
    model = adapters.Model(Generator(), loss=divergence, optimizer=optax.adam(1e-2))
    history = model.fit(x, epochs=15, batch_size=64, drop_remainder=True, verbose=0)

    first, *_, last = history.history["loss"]
    print(f"Sinkhorn divergence: {first:.2f} in the first epoch, {last:.2f} in the last")
    judge_digits(model.predict_on_batch(np.zeros((1000, 64))))


if __name__ == "__main__":
    main()
