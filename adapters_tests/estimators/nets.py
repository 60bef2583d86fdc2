"""Builders that a fresh process can import, and a small table."""

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

from adapters import nn
from adapters_tests.tools import points

NAMES = np.array(["ant", "bee", "cat"])


class Linear(nn.Linear):
    """Starts from zeros, which is the quickest to compile and needs no seed to compare."""

    def __init__(self, n_outputs):
        super().__init__(n_outputs, kernel_init=jax.nn.initializers.zeros)


def mlp(n_outputs, width=16):
    return nn.Sequential(nn.Linear(width), jax.nn.relu, nn.Linear(n_outputs))


def animals(rows=64):
    """Rows of 4 features in float64, with text labels."""
    x, y = points(rows)
    return x.astype(float), NAMES[y]


def overlapping(classes, rows=96):
    """Rows whose classes no line separates, so that a linear model has one best fit."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 4))
    return x, NAMES[(x[:, :classes] + rng.gumbel(size=(rows, classes))).argmax(axis=1)]


def logistic(**options):
    """That fit, by scikit-learn, whose 1.10 has `alpha` in place of `C`."""
    unpenalized = {"alpha": 0} if "alpha" in LogisticRegression().get_params() else {"C": 1e9}
    return LogisticRegression(tol=1e-8, **unpenalized, **options)


TO_THE_END = {"epochs": 300, "batch_size": 96, "learning_rate": 0.05, "random_state": 0}
"""Enough for a linear model to reach that fit."""
