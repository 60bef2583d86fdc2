"""Fit and evaluate a linen body with an Equinox head, as one model, on handwritten digits.

Run: python examples/backends/with_chain.py
"""

import equinox as eqx
import jax
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters


class Body(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not training)(nn.Dense(128)(x))
        return nn.Dropout(0.2, deterministic=not training)(nn.relu(x))


def network() -> adapters.Adapter:
    return adapters.chain(body=Body(), head=eqx.nn.Linear(128, 10, key=jax.random.key(0)))


if __name__ == "__main__":
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x / 16, y, stratify=y, random_state=0)

    model = adapters.Model(
        network(), loss="crossentropy", metrics=["accuracy"], optimizer=optax.adam(3e-3)
    )
    model.fit(x_train, y_train, epochs=20, drop_remainder=True)
    accuracy = model.evaluate(x_test, y_test)["accuracy"]

    print(f"Held-out accuracy: {accuracy:.3f} (guessing: 0.100)")
    if accuracy < 0.95:
        raise SystemExit("Expected an accuracy of at least 0.95.")
