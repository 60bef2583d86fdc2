"""The programs that wrote the fixtures of their names. Neither may change once released.

`python -m adapters_tests.released.programs NAME ...` writes fixtures of the present version.
"""

import contextlib
import shutil
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adapters
from adapters import callbacks
from adapters_tests.tools import ROOT, Crash, CrashAt, assert_close, points

VERSION = 3
"""The version of the format that this release writes."""
FIXTURES = ROOT / "adapters_tests" / "fixtures"
X, _ = points(12)
Y = X[:, 0] - X[:, 1]
PARAMS = {"body": X[:4], "head": X[4]}
PLAIN = {"batch_size": 4, "verbose": 0}


def two_layers(params, x):
    return jnp.tanh(x @ params["body"]) @ params["head"]


def lora(**options):
    module = adapters.lora(two_layers, "body", rank=2, alpha=4, train="head")
    optimizer = optax.inject_hyperparams(optax.sgd)(0.02, momentum=0.5)
    return adapters.Model(module, "mse", ["rmse"], optimizer, params=PARAMS, **options)


def narrow():
    params = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), PARAMS)
    return adapters.Model(two_layers, "mse", None, optax.adam(0.01), params=params)


def preprocessed(**options):
    def halve(batch):
        return batch._replace(x=batch.x / 2)

    options |= {"params": PARAMS, "preprocess": halve}
    return adapters.Model(two_layers, "mse", None, optax.sgd(0.02), **options)


def steps_run(*hooks, **options):
    """Long enough for the history's first epochs and logs to lie in files of their own."""
    model = lora(ema=0.5, accumulate_steps=2)
    monitors = [
        callbacks.EarlyStopping("val_far_loss", patience=99, restore_best_weights=True),
        callbacks.ReduceLROnPlateau("val_near_loss", 0.5, patience=3, min_delta=9),
    ]
    sets = {"near": (X, Y), "far": (X + 1, Y)}
    options |= {"max_steps": 72, "log_every": 2, "validate_every": 8, "validation_data": sets}
    model.fit({"x": X, "labels": Y}, callbacks=[*monitors, *hooks], **PLAIN, **options)
    return [model], model.history


def unfreezing_run(*hooks, **options):
    def change(epoch, logs):
        if epoch == 0:
            model.freeze = None
            model.compile(loss_weights=[0.5, 2.0])

    frozen = {"params": PARAMS, "freeze": next(iter(PARAMS))}
    model = adapters.Model(two_layers, ["mse", "mae"], None, optax.adam(0.02), **frozen)
    hooks = [callbacks.LambdaCallback(on_epoch_end=change), *hooks]
    return [model], model.fit(X, Y, epochs=4, callbacks=hooks, **PLAIN, **options)


def stopping_run(*hooks, **options):
    """The first epoch is the best, and only the checkpoint has its weights."""
    model = adapters.Model(two_layers, "mse", None, optax.sgd(0.02), params=PARAMS, ema=0.5)
    stop = callbacks.EarlyStopping("loss", min_delta=9, patience=9, restore_best_weights=True)
    model.fit(X, Y, epochs=3, callbacks=[stop, *hooks], **PLAIN, **options)
    return [model], model.history


def keeping_run(*hooks, **options):
    """The first two epochs are the best. Their files lie beside the checkpoints."""
    optimizer = lambda total_steps: optax.sgd(optax.linear_schedule(0.02, 0, total_steps))  # noqa: E731
    model = adapters.Model(two_layers, "mse", None, optimizer, params=PARAMS, clip_norm=1.0)
    keep = callbacks.ModelCheckpoint("kept-{epoch}.safetensors", "loss", mode="max", keep=2)
    with contextlib.chdir(options.get("checkpoint_dir") or options.pop("within")):
        model.fit(X, Y, epochs=4, callbacks=[keep, *hooks], **PLAIN, **options)
    assert keep.best_path == "kept-1.safetensors"
    return [model], model.history


def ensemble_run(*hooks, **options):
    """One member learns, one is stopped early, and one diverges."""

    def build(seed, rate):
        return adapters.Model(two_layers, "mse", None, optax.sgd(rate), params=PARAMS, seed=seed)

    many = adapters.Ensemble(build, seed=range(3), rate=[0.02, 1e-9, 1e30])
    stop = callbacks.EarlyStopping("loss", min_delta=1e-3, restore_best_weights=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not finite")
        many.fit(X, Y, epochs=4, callbacks=[stop, *hooks], **PLAIN, **options)
    return many[:2], many.history


def keras_run(*hooks, **options):
    import keras

    layer = keras.layers.Dense(1, kernel_initializer="ones")
    net = keras.Sequential([keras.Input((4,)), layer])
    net.compile(keras.optimizers.Adam(0.05), "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    model = adapters.Model(net)
    model.fit(X, Y[:, None], epochs=2, callbacks=list(hooks), **PLAIN, **options)
    return [model], model.history


def py_dataset_run(*hooks, **options):
    """With a seed of Keras's, and batches that only version 3 shuffles."""
    import keras

    class Thirds(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            return X[4 * index :][:4], Y[4 * index :][:4, None]

    keras.utils.set_random_seed(7)
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
    net.compile(keras.optimizers.Adam(0.05), "mse")
    model = adapters.Model(net)
    model.fit(Thirds(), epochs=2, callbacks=list(hooks), verbose=0, **options)
    return [model], model.history


def sharded_run(*hooks, **options):
    """Needs four devices."""
    rules = {"body": jax.sharding.PartitionSpec("data")}
    sharding = jax.sharding.Mesh(np.array(jax.devices()), "data"), rules
    model = adapters.Model(
        two_layers, "mse", ["mae"], optax.adam(0.05), params=PARAMS, sharding=sharding
    )
    history = model.fit(X, Y, epochs=2, callbacks=list(hooks), **PLAIN, **options)
    return [model], history


def weighted_run(*hooks, **options):
    """A stream, whose mean weight is known only from the batches so far."""
    model, weights = preprocessed(accumulate_steps=2), np.arange(1, 13, dtype=np.float32)
    batches = [(X[i : i + 4], Y[i : i + 4], weights[i : i + 4]) for i in (0, 4, 8)]
    model.fit(lambda: iter(batches), epochs=2, callbacks=list(hooks), verbose=0, **options)
    return [model], model.history


class Loader:
    """Its state holds every kind of value that a checkpoint keeps of one."""

    at = 0

    def __iter__(self):
        while self.at < 12:
            self.at += 4
            yield X[self.at - 4 : self.at], Y[self.at - 4 : self.at]
        self.at = 0

    def state_dict(self):
        return {0: (np.int32(self.at), [b"\xff", np.eye(2), None])}

    def load_state_dict(self, state):
        self.at = int(state[0][0])


def loader_run(*hooks, **options):
    model = adapters.Model(two_layers, "mse", None, optax.sgd(0.02), params=PARAMS)
    return [model], model.fit(Loader(), epochs=2, callbacks=list(hooks), verbose=1, **options)


def classes(names=("low", "high")):
    import datasets

    labels = [names.index("high" if value > 0 else "low") for value in Y]
    data = datasets.Dataset.from_dict({"x": X, "label": labels})
    return data.cast_column("label", datasets.ClassLabel(names=list(names)))


def classifier():
    return adapters.Model(two_layers, "binary_crossentropy", None, optax.sgd(0.02), params=PARAMS)


def two_outputs_run(*hooks, **options):
    """Each output has weights of its own, and version 2 accumulated both terms as one."""

    def heads(params, x):
        return {"a": two_layers(params, x), "b": -two_layers(params, x)}

    model = adapters.Model(heads, "mse", None, optax.sgd(0.02), params=PARAMS, accumulate_steps=3)
    options |= {"sample_weight": {"a": X[:, 0] ** 2, "b": X[:, 1] ** 2}, "callbacks": list(hooks)}
    model.fit(X, {"a": Y, "b": Y}, epochs=2, **PLAIN, **options)
    return [model], model.history


def loaded_run(*hooks, **options):
    """It begins with loaded weights, and a callback lowers its rate."""
    model = adapters.Model(two_layers, "mse", None, "sgd", params=PARAMS)
    model.load_weights(jax.tree.map(lambda weight: weight / 2, PARAMS))
    halve = callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=1e9)
    model.fit(X, Y, epochs=3, callbacks=[halve, *hooks], **PLAIN, **options)
    return [model], model.history


RUNS = {
    "unfreezing-run": (unfreezing_run, (2, 1)),
    "loaded-run": (loaded_run, (2, 1)),
    "two-outputs-run": (two_outputs_run, (0, 2)),
    "weighted-run": (weighted_run, (0, 1)),
    "loader-run": (loader_run, (1, 2)),
    "keeping-run": (keeping_run, (2, 1)),
    "stopping-run": (stopping_run, (2, 1)),
    "steps-run": (steps_run, (34, 1)),
    "ensemble-run": (ensemble_run, (2, 2)),
    "keras-run": (keras_run, (1, 2)),
    "py-dataset-run": (py_dataset_run, (1, 1)),
    "sharded-run": (sharded_run, (1, 2)),
}
"""Each with the epoch and the batch before which its checkpoint stands."""
SAVES = {
    "lora": (lora, {"trainable_only": True}),
    "narrow": (narrow, {}),
    "preprocessed": (preprocessed, {}),
}


class FirstBatch(callbacks.Callback):
    """Notes the epoch and the batch that a run begins with."""

    def __init__(self, epoch):
        self.epoch, self.at = epoch, None

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        self.at = self.at or (self.epoch, batch)


def assert_resumes(version, name, folder, **then):
    """The fixture's run goes on from its batch, with no warning, to where an unbroken one ends.

    The unbroken run gets the options that are now needed for what that version did `then`.
    """
    run, at = RUNS[name]
    shutil.copytree(FIXTURES / f"v{version}-{name}", folder, dirs_exist_ok=True)
    first = FirstBatch(at[0])
    with warnings.catch_warnings(action="error", category=UserWarning):
        resumed, unbroken = run(first, checkpoint_dir=folder), run(**then)
    assert first.at == at

    def outcome(models, history):
        held = [(model.params, model.ema_params, model.opt_state, model.step) for model in models]
        return held, history.history, history.steps

    assert_close(outcome(*resumed), outcome(*unbroken))


def best_run(path, model=None, labels=Y):
    """Validation is at its best after the last epoch."""
    model = model or adapters.Model(two_layers, "mse", None, optax.sgd(0.02), params=PARAMS)
    keep = callbacks.ModelCheckpoint(path, save_best_only=True)
    model.fit(X, labels, epochs=2, validation_data=(X, Y), callbacks=[keep], **PLAIN)


def write(name):
    path = FIXTURES / f"v{VERSION}-{name}{'.safetensors' * (name not in RUNS)}"
    assert not path.exists(), "A fixture is never rewritten."
    if name == "classes":
        (model := classifier()).fit(classes(), **PLAIN)
        return model.save(path)
    if name == "best":
        return best_run(path)
    if name in SAVES:
        make, options = SAVES[name]
        (model := make()).fit(X, Y, **PLAIN)
        return model.save(path, **options)
    run, (epoch, batch) = RUNS[name]
    path.mkdir()
    with contextlib.suppress(Crash):
        run(CrashAt(epoch, batch), checkpoint_dir=path, checkpoint_every=3 * epoch + batch)
    (path / ".adapters.lock").unlink()
    for older in sorted(path.glob("checkpoint-*"))[:-1]:
        shutil.rmtree(older) if older.is_dir() else older.unlink()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write(name)
