"""Examples of different lengths, small modules for them, and a loop that pads nothing."""

import os
import signal
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adapters
from adapters._runtime import padder
from adapters_tests.zoo import running_mean

CLASSES = 5


def texts(count=22, seed=0, lengths=(3, 5, 9, 40)):
    """Lists of tokens from 1 to 49, and a class for each token."""
    random = np.random.default_rng(seed)
    x = [random.integers(1, 50, random.choice(lengths)).tolist() for _ in range(count)]
    return x, [[token % CLASSES for token in text] for text in x]


def start():
    random = np.random.default_rng(1)
    shapes = {"table": (50, 8), "head": (8, CLASSES), "bias": (CLASSES,)}
    return {name: jnp.float32(random.normal(size=shape) / 2) for name, shape in shapes.items()}


def tag(params, tokens):
    return running_mean(params["table"][tokens]) @ params["head"] + params["bias"]


def classify(params, tokens):
    mask = (tokens != 0)[..., None]
    pooled = (params["table"][tokens] * mask).sum(1) / mask.sum(1)
    return pooled @ params["head"] + params["bias"]


def model_of(f=tag, loss="crossentropy", metrics=None, optimizer=None, **options):
    options = {"params": start(), "pad": 0} | options
    return adapters.Model(f, loss, metrics, optimizer or optax.sgd(0.5), **options)


def in_parts():
    """In this block, a part costs so little that even a tiny module trains in parts."""
    return mock.patch.multiple(padder, _PART_ITEMS=2, _PART_ITEMS_ON_ACCELERATOR=2, _PART_SECONDS=0)


def lengths_line(model, x, y):
    return model.inspect(x, y).plan.partition("Lengths: ")[2]


def one_at_a_time(f, params, x, y, batch_size, weights=None, epochs=1, rate=0.5):
    """SGD on the cross-entropy of each batch's labels. Returns the params and each epoch's loss."""
    counts = np.array([np.size(labels) for labels in y])
    weights = np.ones(len(x)) if weights is None else weights
    mean_weight, losses = (weights * counts).sum() / counts.sum(), []

    @jax.jit
    @jax.value_and_grad
    def summed(params, one, labels):
        logits = f(params, jax.tree.map(lambda a: a[None], one))[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()

    for _ in range(epochs):
        total = 0
        for first in range(0, len(x), batch_size):
            rows = range(first, min(first + batch_size, len(x)))
            step, before = rate / (counts[rows].sum() * mean_weight), params
            for row in rows:
                one = jax.tree.map(np.array, x[row], is_leaf=lambda node: type(node) is list)
                loss, grads = summed(before, one, np.array(y[row]))
                total += weights[row] * float(loss)
                params = optax.tree.add_scale(params, -step * weights[row], grads)
        losses.append(total / (weights * counts).sum())
    return params, losses


def noisy_run(form, folder=None, *callbacks):
    """Three epochs of six batches, in parts and with dropout."""

    def noisy(params, tokens, rng):
        return tag(params, tokens) * jax.random.bernoulli(rng, 0.8, (*tokens.shape, 1))

    (x, y), model = texts(44), model_of(noisy, optimizer=optax.adam(0.1))
    data = (x, y) if form == "lists" else (lambda: zip(x, y, strict=True),)
    saving = {"checkpoint_dir": folder, "checkpoint_every": 2} if folder else {}
    with in_parts():
        model.fit(*data, batch_size=8, epochs=3, callbacks=callbacks, verbose=0, **saving)
    return model


class Kill(adapters.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if self.model.step == 11:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    noisy_run(*sys.argv[1:], Kill())
