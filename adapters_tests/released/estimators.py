"""The estimators in the fixtures of their names. Neither may change once released.

`python -m adapters_tests.released.estimators VERSION NAME ...` writes them, each with the
predictions that it gives before and after one more epoch. Pickles hold a local function as
bytecode, which only one version of Python runs, so all functions here can be imported.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import adapters
from adapters import losses, metrics, nn
from adapters.sklearn import Classifier, Regressor

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = np.sin(np.arange(96, dtype=np.float32) ** 2).reshape(24, 4)
AMOUNTS = X[:, 0] - X[:, 1]
LABELS = np.array(["ant", "bee", "cat"])[np.arange(24) % 3]
QUICK = {"epochs": 2, "batch_size": 12, "learning_rate": 0.05, "random_state": 1}


def start(key, shape, dtype=jnp.float32):
    return jnp.cos(jnp.arange(np.prod(shape), dtype=dtype)).reshape(shape) / 2


def network(n_outputs, width=2):
    return nn.Sequential(nn.Linear(width), jax.nn.gelu, nn.BatchNorm(), nn.Linear(n_outputs))


def two_layers(params, x, scale=1.0):
    return scale * jnp.tanh(x @ params["body"]) @ params["head"]


def halved(batch):
    return batch._replace(x=batch.x / 2)


def pair_init(rng, x):
    return start(rng, (x.shape[1], 1))


def pair_apply(params, x):
    return x @ params


class Shifted(losses.Huber):
    def __init__(self, shift):
        super().__init__(delta=0.3, weight=2)
        self.shift = shift

    def call(self, y_true, y_pred):
        return super().call(y_true + self.shift, y_pred)


class Scale(adapters.Adapter):
    def init(self, rng):
        return self.apply(jnp.ones(()), None, False, rng)

    def apply(self, params, states, training, rng):
        return lambda x, on=0: adapters.OutputStates(params * x[:, :1] + on, params, states)


def in_pipeline():
    classifier = Classifier(network, module__width=3, early_stopping=True, **QUICK)
    return make_pipeline(StandardScaler(), classifier.set_params(validation_fraction=0.25))


def with_options():
    scores = [metrics.F1Score(average="macro"), metrics.TopKAccuracy(k=2), "accuracy"]
    options = {"params": {"body": X[:4], "head": X[4:8, :3]}, "freeze": "body", "ema": 0.5}
    options |= {"precision": "float16", "accumulate_steps": 2, "preprocess": halved}
    loss = [losses.Crossentropy(label_smoothing=0.1), losses.L2(weight=0.1, paths="head")]
    module = functools.partial(two_layers, scale=0.5)
    return Classifier(module, loss=loss, model_options=options | {"metrics": scores}, **QUICK)


def wrappers():
    body = adapters.lora(network(2), "*linear/kernel", rank=1, alpha=2)
    module = adapters.chain(body=body, head=Scale())
    return Regressor(module, loss=Shifted(0.5), model_options={"inference": "*norm"}, **QUICK)


def with_everything():
    """Wrappers, layers, a function, and a loss and metrics with options of their own."""
    body = adapters.lora(network(2), "*linear/kernel", rank=1, alpha=2)
    module = adapters.chain(body=body, head=(pair_init, pair_apply), scale=Scale())
    options = {"inference": "*norm", "ema": 0.5, "accumulate_steps": 2, "preprocess": halved}
    options["metrics"] = [metrics.R2Score(name="fit"), "mae"]
    return Regressor(module, loss=Shifted(0.5), model_options=options, **QUICK)


def linen(n_outputs):
    from flax import linen

    return linen.Dense(n_outputs, kernel_init=start, bias_init=start)


def nnx(n_outputs, rng):
    from flax import nnx

    return nnx.Linear(4, n_outputs, kernel_init=start, bias_init=start, rngs=nnx.Rngs(rng))


def haiku_network(x):
    import haiku

    return haiku.Linear(3)(x)


def equinox(n_outputs, key):
    import equinox

    return equinox.nn.Linear(4, n_outputs, key=key)


def treex(n_outputs):
    adapters.enable_treex()
    import treex

    return treex.Linear(n_outputs, kernel_init=start, bias_init=start)


def torch(n_outputs):
    from torch import manual_seed, nn

    manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, n_outputs))
    net[0].bias.requires_grad_(False)
    return net


def keras(n_outputs):
    import keras

    layers = [keras.layers.Dense(2, name="body"), keras.layers.Dense(n_outputs, "softmax")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    optimizer = keras.optimizers.AdamW(weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    return model


ESTIMATORS = {
    "pipeline": in_pipeline,
    "options": with_options,
    "wrappers": wrappers,
    "unfitted": wrappers,
    "pair": lambda: Regressor((pair_init, pair_apply), **QUICK),
    "adapter": lambda: Regressor(Scale(), model_options={"inject": {"on": "training"}}, **QUICK),
    "frame": lambda: Regressor(network, **QUICK),
    "linen": lambda: Classifier(linen, **QUICK),
    "nnx": lambda: Classifier(nnx, **QUICK),
    "haiku": lambda: Classifier(adapters.HaikuAdapter(haiku_network), **QUICK),
    "equinox": lambda: Classifier(equinox, **QUICK),
    "treex": lambda: Classifier(treex, **QUICK),
    "keras": lambda: Classifier(keras, **QUICK),
    "torch": lambda: Classifier(torch, **QUICK),
    "estimator": with_everything,
}


def features(name):
    if name != "frame":
        return X
    import pandas

    return pandas.DataFrame(X, columns=list("abcd"))


def fit(name, estimator):
    return estimator.fit(features(name), AMOUNTS if isinstance(estimator, Regressor) else LABELS)


def outcome(name, estimator):
    """Its predictions, then the losses of its history, then its predictions after an epoch."""
    estimator = fit(name, estimator) if name == "unfitted" else estimator
    model = (estimator[-1] if name == "pipeline" else estimator).model_
    is_regressor = isinstance(estimator, Regressor)
    predict = estimator.predict if is_regressor else estimator.predict_proba
    before, history = predict(features(name)), model.history.history["loss"]
    model.fit(X, AMOUNTS[:, None] if is_regressor else np.arange(24) % 3, batch_size=12, verbose=0)
    return {"before": before, "history": np.array(history), "after": predict(features(name))}


def path_of(version, name):
    return FIXTURES / f"v{version}-{'estimator-' * (name != 'estimator')}{name}.joblib"


def write(version, name):
    path, estimator = path_of(version, name), ESTIMATORS[name]()
    assert not path.exists(), "A fixture is never rewritten."
    joblib.dump(estimator if name == "unfitted" else fit(name, estimator), path, compress=9)
    np.savez_compressed(path.with_suffix(".npz"), **outcome(name, estimator))


if __name__ == "__main__":
    from adapters_tests.released import estimators  # Pickles must not name `__main__`.

    for name in sys.argv[2:]:
        estimators.write(sys.argv[1], name)
