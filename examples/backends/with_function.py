"""Fit and evaluate a pair of plain functions, `(init, apply)`, on handwritten digits.

`apply` receives `training` and `rng` because it names them.

Run: python examples/backends/with_function.py
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import adapters

Params = dict[str, jax.Array]


def init(rng: jax.Array, x: jax.Array) -> Params:
    hidden_key, out_key = jax.random.split(rng)
    normal = jax.nn.initializers.lecun_normal()
    return {
        "hidden": normal(hidden_key, (x.shape[-1], 128)),
        "hidden_bias": jnp.zeros(128),
        "out": normal(out_key, (128, 10)),
        "out_bias": jnp.zeros(10),
    }


def apply(params: Params, x: jax.Array, training: bool, rng: jax.Array) -> jax.Array:
    x = jax.nn.relu(x @ params["hidden"] + params["hidden_bias"])
    if training:
        x = x * jax.random.bernoulli(rng, 0.8, x.shape) / 0.8
    return x @ params["out"] + params["out_bias"]


def network() -> tuple[Callable[..., Params], Callable[..., jax.Array]]:
    return init, apply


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
