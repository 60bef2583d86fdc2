"""Fit and evaluate a Haiku function on handwritten digits.

Run: python examples/backends/with_haiku.py
"""

import haiku as hk
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters


def forward(x: jax.Array, is_training: bool) -> jax.Array:
    norm = hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.99)
    x = jax.nn.relu(norm(hk.Linear(128)(x), is_training))
    if is_training:
        x = hk.dropout(hk.next_rng_key(), 0.2, x)
    return hk.Linear(10)(x)


def network() -> hk.TransformedWithState:
    return hk.transform_with_state(forward)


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
