"""Small ensembles, and the same models alone."""

import jax.numpy as jnp
import numpy as np
import optax

import adapters
from adapters_tests.tools import assert_close, weights


def line(rows=32):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype(np.float32)
    return x, x @ np.float32([1, -2, 3, 0.5])


def regressor(rate, seed=0, optimizer=optax.sgd, **options):
    params = {"w": np.full(4, seed, np.float32)}
    f = options.pop("f", lambda params, x: jnp.dot(x, params["w"]))
    options = {"loss": "mse", "params": params} | options
    return adapters.Model(f, optimizer=optimizer(rate), seed=seed, **options)


def alone(build, **values):
    members = zip(*values.values(), strict=True)
    return [build(**dict(zip(values, own, strict=True))) for own in members]


def assert_same_runs(many, models, atol=1e-5):
    """The weights, and each figure of each epoch that the model ran."""
    for number, (member, model) in enumerate(zip(many, models, strict=True)):
        assert_close(weights(member), weights(model), atol)
        for ours, own in zip(*((h.history, h.steps) for h in (many.history, model.history))):  # noqa: B905
            assert ours.keys() == own.keys()
            for key in own.keys() - {"step"}:
                figures = np.array(ours[key])[: len(own[key]), number]
                np.testing.assert_allclose(figures, own[key], rtol=1e-4, atol=atol, err_msg=key)
