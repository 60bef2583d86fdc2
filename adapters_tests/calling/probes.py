"""Ways to see what a module was called with."""

import numpy as np
import optax

import adapters
from adapters_tests.tools import by_path

X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
Y = np.random.default_rng(1).normal(size=(6, 4)).astype("float32")


def mean_output(y_pred):
    return y_pred


def model_of(module, loss=mean_output, optimizer=None, **options):
    return adapters.Model(module, loss, optimizer=optimizer or optax.sgd(0.1), **options)


def signal(module, x, value):
    """An output that is `value` everywhere, from a module whose dense layer still gets weights."""
    return 0 * module.dense(x) + value


def in_both_modes(module, **options):
    """The module's mean output in a training step, and in `predict`."""
    model = model_of(module, **options)
    return float(model.train_on_batch(X)["loss"]), float(model.predict(X).mean())


def dense(model, x, under=""):
    """What a `custom` module's dense layer gives, by arithmetic."""
    own = (item for item in by_path(model.params).items() if ("inner" in item[0]) == bool(under))
    weights = {leaf.ndim: (path, np.asarray(leaf)) for path, leaf in own}
    (path, kernel), (_, bias) = weights[2], weights[1]
    return x @ (kernel.T if path.endswith("weight") else kernel) + bias
