"""Fit and evaluate an Equinox module on handwritten digits.

The module handles one row, as usual in Equinox; the model maps it over the batch.

Run: python examples/backends/with_equinox.py
"""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters


class Classifier(eqx.Module):
    hidden: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        hidden_key, out_key = jax.random.split(key)
        self.hidden = eqx.nn.Linear(64, 128, key=hidden_key)
        self.norm = eqx.nn.BatchNorm(128, axis_name="batch", mode="batch")
        self.dropout = eqx.nn.Dropout(0.2)
        self.out = eqx.nn.Linear(128, 10, key=out_key)

    def __call__(
        self, x: jax.Array, state: eqx.nn.State, *, key: jax.Array
    ) -> tuple[jax.Array, eqx.nn.State]:
        x, state = self.norm(self.hidden(x), state)
        return self.out(self.dropout(jax.nn.relu(x), key=key)), state


def network() -> tuple[Classifier, eqx.nn.State]:
    return eqx.nn.make_with_state(Classifier)(jax.random.key(0))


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
