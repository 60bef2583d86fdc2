"""A network that solves a damped spring's equation, u'' + u' + 16 u = 0, from no data at all.

The loss differentiates the module by its input. Adam gets close, and L-BFGS then finishes.

Run: python examples/physics_informed.py
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import adapters

END, POINTS = 2.0, 32


def spring(module: Callable[[jax.Array], jax.Array], rng: jax.Array) -> dict[str, jax.Array]:
    def u(t: jax.Array) -> jax.Array:
        return module(t[None])[0]

    def residual(t: jax.Array) -> jax.Array:
        return (jax.grad(jax.grad(u))(t) + jax.grad(u)(t)) / 16 + u(t)

    t = (jnp.arange(POINTS) + jax.random.uniform(rng, (POINTS,))) * END / POINTS
    position, speed = jax.value_and_grad(u)(jnp.zeros(()))
    return {"equation": jax.vmap(residual)(t) ** 2, "start": (position - 1) ** 2 + speed**2 / 16}


def main() -> None:
    t, frequency = np.linspace(0, END, 200)[:, None], np.sqrt(16 - 1 / 4)
    exact = np.exp(-t / 2) * (np.cos(frequency * t) + np.sin(frequency * t) / (2 * frequency))

    net = nn.Sequential([nn.Dense(32), jnp.sin, nn.Dense(1)])
    model = adapters.Model(net, spring, optimizer=optax.adam(1e-2))
    model.fit(None, max_steps=2000, log_every=1000)
    print(f"Largest error after Adam:   {np.abs(model.predict(t) - exact).max():.4f}")

    # L-BFGS compares gradients from step to step, so its points must stay where they are.
    model.compile(optax.lbfgs(), loss=lambda module: spring(module, jax.random.key(0)))
    model.fit(None, max_steps=model.step + 300, log_every=300)
    error = np.abs(model.predict(t) - exact).max()
    print(f"Largest error after L-BFGS: {error:.4f} (predicting 0: {np.abs(exact).max():.4f})")
    if error > 0.01:
        raise SystemExit("Expected an error below 0.01.")


if __name__ == "__main__":
    main()
