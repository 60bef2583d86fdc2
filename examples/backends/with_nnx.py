"""Fit and evaluate a Flax NNX module on handwritten digits.

Run: python examples/backends/with_nnx.py
"""

import jax
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.out = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def network() -> Classifier:
    return Classifier(nnx.Rngs(0))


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
