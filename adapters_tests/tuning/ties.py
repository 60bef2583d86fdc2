"""What must hold for a module whose one weight has several names."""

import jax
import numpy as np
import optax

import adapters
from adapters_tests.tools import points, same_bits

X, IDS = points(16)


def check_tied(module, names, x):
    """Either name loads the one table, and gives it one pair of factors."""
    table = np.linspace(-1, 1, 16, dtype="float32").reshape(4, 4)
    for name in names:
        plain = adapters.Model(module)
        assert not plain.load_weights({name: table}).missing
        assert all(same_bits(weight, table) for weight in jax.tree.leaves(plain.params))
    model = adapters.Model(
        adapters.lora(module, names[-1], rank=2), "mse", optimizer=optax.sgd(0.1)
    )
    model.fit(x, X, epochs=2, verbose=0)
    merged = jax.tree.leaves(adapters.Model(model.to_module()).params)
    assert all(same_bits(weight, merged[0]) for weight in merged)
    assert not same_bits(merged[0], jax.tree.leaves(adapters.Model(module).params)[0])
