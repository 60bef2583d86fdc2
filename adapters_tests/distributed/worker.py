"""One of two processes with four devices each, for the tests to start."""

import faulthandler
import functools
import inspect
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import adapters
from adapters_tests import zoo
from adapters_tests.text import sequences
from adapters_tests.tools import batches, classifier, leaves, points, weights
from adapters_tests.workflow import test_whole

X, Y = points(59)
# The second process runs out first, and with a short batch.
PARTS = slice(0, 40), slice(40, 59)
TEXTS = sequences.texts(24, lengths=(3, 9, 20)), sequences.texts(11, 1, lengths=(4, 40))
BY_CLASS = {0: 0.5, 2: 6}


class Family:
    """The usual classifier, with a bfloat16 weight after it."""

    @staticmethod
    def classifier(dropout):
        init = lambda key: jax.random.normal(key, (8,), jnp.bfloat16)  # noqa: E731
        return adapters.chain(
            net=zoo.load("function").classifier(dropout), half=(init, lambda w, x: x + w[0])
        )


def make(**options):
    return classifier(Family, 0.3, **options)


def as_one_process():
    """The batches that the two processes make together."""
    first, second = (batches(X[part], Y[part], size=8) for part in PARTS)
    joined = [
        tuple(map(np.concatenate, zip(*pair, strict=True)))
        for pair in zip(first, second, strict=False)
    ]
    return joined + first[len(second) :]


def failing(x, y, index):
    for number, batch in enumerate(batches(x, y, size=8)):
        if (index, number) == (1, 2):
            raise OSError("a bad shard")
        yield batch


def outputs(x):
    """With the rows on the last axis, with them twice end to end, and without them."""
    return x.T, jax.numpy.concatenate([x, -x]), jax.numpy.ones(16)


def split_error(labels):
    model = classifier(zoo.load("function"), sharding="data")
    try:
        model.fit(X[:40], labels, batch_size=16, epochs=0, validation_split=0.2, verbose=0)
    except ValueError as error:
        return str(error)


def of_different_lengths(index, folder):
    (x, y), model = TEXTS[index], sequences.model_of(sharding="data")
    model.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    result = {
        "params": jax.tree.map(lambda weight: np.asarray(weight).tolist(), model.params),
        "evaluate": model.evaluate(x, y, batch_size=16, verbose=0),
        "predict": [one.tolist() for one in model.predict(x, batch_size=16)],
    }
    model.metrics = [test_whole.F1]
    result["whole"] = model.evaluate(x, y, batch_size=16, verbose=0)["macro_f1"]
    pairs = model.predict_batches({"tokens": x, "id": np.arange(len(x))}, batch_size=16)
    result["batches"] = [[batch["id"].tolist(), len(outputs)] for batch, outputs in pairs]
    failing = adapters.Model(logarithm, "mse", None, "sgd", params=np.ones(4), sharding="data")
    try:
        failing.fit(np.where(np.arange(24)[:, None] == 99 - 80 * index, -999, X[:24]), X[:24, 0])
    except adapters.NonFiniteError as error:
        result["rows"] = error.rows
    (folder / f"result-{index}.json").write_text(json.dumps(result))


def logarithm(params, x):
    return jnp.log(x + 10) @ params


def join(address, index):
    options = inspect.signature(jax.distributed.initialize).parameters  # Fewer before JAX 0.8.1.
    jax.distributed.initialize(
        address,
        2,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
        **({"shutdown_timeout_seconds": 10} if "shutdown_timeout_seconds" in options else {}),
    )


def main(address, index, folder, job):
    faulthandler.dump_traceback_later(240, exit=True)  # A hang fails with every thread's stack.
    tempfile.tempdir = tempfile.mkdtemp(dir=folder)  # As on hosts of their own.
    jax.config.update("jax_num_cpu_devices", 4)
    # The cache can hang CPU processes. One job has it on, and empty, to be warned of that.
    jax.config.update("jax_enable_compilation_cache", job == "kill")
    jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", float("inf"))
    join(address, index)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if job == "text":
        return of_different_lengths(index, folder)
    x, y = X[PARTS[index]], Y[PARTS[index]]
    model = make(sharding="fsdp", freeze="half")
    if job == "fail":
        model.fit(failing(x, y, index), checkpoint_dir=folder / "run")

    class Fate(adapters.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if index == 1 and (job, model.step) in (("kill", 7), ("terminate", 9)):
                os.kill(os.getpid(), signal.SIGKILL if job == "kill" else signal.SIGTERM)

    hooks = [adapters.callbacks.CSVLogger(folder / "log.csv")] + [Fate()] * (
        index == 1
    )  # A batch hook in one process alone.
    history = model.fit(
        x,
        y,
        batch_size=16,
        epochs=3,
        shuffle=False,
        class_weight=BY_CLASS,
        callbacks=hooks,
        checkpoint_dir=folder / "run",
        checkpoint_every=2,
    )
    model.save(folder / "final")
    whole = functools.partial(multihost_utils.process_allgather, tiled=True)
    result = {
        "history": history.history,
        "evaluate": model.evaluate(x, y, batch_size=16, verbose=0),
        "predict": model.predict(x, batch_size=16).tolist(),
        "joined": [
            a.tolist() for a in adapters.Model(outputs, sharding="data").predict(x, batch_size=16)
        ],
        # One class for each process is sound, and a third at the end of only one is not.
        "split": [split_error(np.repeat([index, n * index], [32, 8])) for n in (1, 2)],
        "bits": [leaf.tobytes().hex() for leaf in leaves(whole(weights(model)[:2]))],
    }
    (folder / f"result-{index}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
