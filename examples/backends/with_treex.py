"""Fit and evaluate a Treex module on handwritten digits.

If Treex is missing, the error gives the command that installs it.

Run: python examples/backends/with_treex.py
"""

import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters

adapters.enable_treex()  # Treex predates current JAX, and imports only after this call.

import treex as tx  # noqa: E402


class Classifier(tx.Module):
    @tx.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = jax.nn.relu(tx.BatchNorm()(tx.Linear(128)(x)))
        return tx.Linear(10)(tx.Dropout(0.2)(x))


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
