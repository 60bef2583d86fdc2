"""Fit and evaluate a Flax linen module on handwritten digits.

Run: python examples/backends/with_linen.py
"""

import jax
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not training)(nn.Dense(128)(x))
        x = nn.Dropout(0.2, deterministic=not training)(nn.relu(x))
        return nn.Dense(10)(x)


def network() -> Classifier:
    return Classifier()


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
