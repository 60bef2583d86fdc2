"""Data, tiny models and comparisons that many tests share."""

import contextlib
import fnmatch
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adapters
from adapters._core.compat import enable_x64 as enable_x64
from adapters._core.paths import by_path as by_path
from adapters._jaxpr import compile_cache
from adapters._jaxpr.analysis import equations as equations

ROOT = Path(__file__).parent.parent


def code_of(page, languages="python"):
    """A page's blocks of code. Those marked `py` need packages that the default sessions lack."""
    blocks = re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return "\n".join(blocks)


def points(rows=40, seed=0):
    """Rows of 4 features in 3 classes."""
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return x, ((x[:, 0] > 0).astype(np.int32) + (x[:, 1] > 0.5))


def batches(*arrays, size=16):
    return [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size)]


def classifier(family, dropout=0.0, optimizer=None, **options):
    optimizer = optimizer or optax.adam(0.01)
    return adapters.Model(
        family.classifier(dropout), "crossentropy", ["accuracy"], optimizer, **options
    )


def linear(loss="mse", metrics=None, optimizer=None, **options):
    """One output from 4 features, with weights that start at 1."""
    return adapters.Model(
        lambda params, x: x @ params["w"],
        loss,
        metrics,
        optimizer or optax.sgd(0.1),
        params={"w": np.ones(4, np.float32)},
        **options,
    )


def identity(loss=None, metrics=None, **options):
    return adapters.Model(lambda x: x, loss, metrics, **options)


def matches(pattern, path):
    """Whether a glob names a path, or a layer above it."""
    return any(fnmatch.fnmatchcase(path, glob) for glob in (pattern, f"{pattern}/*"))


def leaves(tree):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return [plain(leaf) for leaf in jax.tree.leaves(tree)]


def assert_close(a, b, atol=1e-5):
    assert leaves(a)
    for left, right in zip(leaves(a), leaves(b), strict=True):
        np.testing.assert_allclose(left, right, atol=atol, rtol=0)


def same_bits(a, b):
    return all(
        (left.dtype, left.shape, left.tobytes()) == (right.dtype, right.shape, right.tobytes())
        for left, right in zip(leaves(a), leaves(b), strict=True)
    )


def weights(model):
    return model.params, model.states, model.ema_params, model.step


@contextlib.contextmanager
def compiled_programs(afresh=True):
    """The names of those compiled in this block: `afresh`, as if no earlier model had any."""
    if afresh:
        compile_cache._compiled.cache_clear()  # noqa: SLF001
    names, listening = [], True

    def note(event, seconds, fun_name=None, **_):
        if listening and event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        listening = False  # JAX 0.7 cannot remove one listener.


def start_child(module, *arguments, **options):
    """Run a module of the tests as a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **options,
    )


class Crash(Exception):
    pass


class CrashAt(adapters.callbacks.Callback):
    """Raises before a batch."""

    def __init__(self, epoch, batch):
        self.at = epoch, batch

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise Crash


def cast_floats(tree, dtype):
    return jax.tree.map(
        lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a, tree
    )
