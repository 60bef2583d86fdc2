"""A workload's network, from each framework's own layers. Frameworks are imported on demand."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from workloads import Workload

os.environ.setdefault("KERAS_BACKEND", "jax")


def linen(work: Workload) -> Any:
    import flax.linen as nn

    make = {
        "dense": lambda n, m, name: nn.Dense(m, name=name),
        "conv": lambda n, m, name: nn.Conv(m, (3, 3), 2, name=name),
        "norm": lambda n, m, name: nn.LayerNorm(name=name),
        "embed": lambda n, m, name: nn.Embed(n, m, name=name),
    }

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            return work.forward(
                {k: make[kind](n, m, k) for k, (kind, n, m) in work.layers.items()}, x
            )

    return Net()


def nnx(work: Workload) -> Any:
    from flax import nnx

    rngs = nnx.Rngs(0)
    make = {
        "dense": lambda n, m: nnx.Linear(n, m, rngs=rngs),
        "conv": lambda n, m: nnx.Conv(n, m, (3, 3), 2, rngs=rngs),
        "norm": lambda n, m: nnx.LayerNorm(n, rngs=rngs),
        "embed": lambda n, m: nnx.Embed(n, m, rngs=rngs),
    }

    class Net(nnx.Module):
        def __init__(self) -> None:
            self.layers = nnx.Dict({k: make[kind](n, m) for k, (kind, n, m) in work.layers.items()})

        def __call__(self, x: Any) -> Any:
            return work.forward(self.layers, x)

    return Net()


def equinox(work: Workload) -> Any:
    import equinox as eqx

    make = {
        "dense": lambda n, m, key: eqx.nn.Linear(n, m, key=key),
        "conv": lambda n, m, key: eqx.nn.Conv2d(n, m, 3, 2, "SAME", key=key),
        "norm": lambda n, m, key: eqx.nn.LayerNorm(n),
        "embed": lambda n, m, key: eqx.nn.Embedding(n, m, key=key),
    }

    def fitted(layer: Any) -> Any:
        """Equinox's layers take one vector, one index, or one image with channels first."""
        if isinstance(layer, eqx.nn.Conv):
            return lambda x: jnp.moveaxis(layer(jnp.moveaxis(x, -1, 0)), 0, -1)
        rank = 0 if isinstance(layer, eqx.nn.Embedding) else 1
        return lambda x: (jax.vmap(layer) if x.ndim > rank else layer)(x)

    class Net(eqx.Module):
        layers: dict[str, Any]

        def __call__(self, x: Any) -> Any:
            return work.forward({name: fitted(layer) for name, layer in self.layers.items()}, x)

    keys = iter(jax.random.split(jax.random.key(0), len(work.layers)))
    return Net({k: make[kind](n, m, next(keys)) for k, (kind, n, m) in work.layers.items()})


def keras(work: Workload) -> Any:
    import keras

    make = {
        "dense": lambda n, m: keras.layers.Dense(m),
        "conv": lambda n, m: keras.layers.Conv2D(m, 3, 2, "same"),
        "norm": lambda n, m: keras.layers.LayerNormalization(),
        "embed": lambda n, m: keras.layers.Embedding(n, m),
    }

    class Net(keras.Model):
        def __init__(self) -> None:
            super().__init__()
            self.parts = {k: make[kind](n, m) for k, (kind, n, m) in work.layers.items()}

        def call(self, x: Any) -> Any:
            return work.forward(self.parts, x)

    net = Net()
    net(work.x[:1])
    return net


# The remaining frameworks are compared on the perceptrons alone.


def haiku(work: Workload) -> Any:
    import haiku as hk

    return hk.transform(
        lambda x: work.forward({k: hk.Linear(m) for k, (*_, m) in work.layers.items()}, x)
    )


def module(work: Workload) -> Any:
    from adapters import nn

    return nn.Sequential(*_with_relu([nn.Linear(m) for *_, m in work.layers.values()]))


def treex(work: Workload) -> Any:
    import adapters

    adapters.enable_treex()
    import treex as tx

    return tx.Sequential(*_with_relu([tx.Linear(m) for *_, m in work.layers.values()]))


def function(work: Workload) -> Any:
    from jax.example_libraries import stax

    return stax.serial(*_with_relu([stax.Dense(m) for *_, m in work.layers.values()], stax.Relu))


def _with_relu(layers: list[Any], relu: Any = jax.nn.relu) -> list[Any]:
    return [part for layer in layers for part in (relu, layer)][1:]
