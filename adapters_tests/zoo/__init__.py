"""The same small models, written natively in each framework.

Each module here is a "family", and has:

- `classifier(dropout=0.0)`: 4 features -> dense 8 without bias -> BatchNorm -> relu -> dropout ->
  dense 3. Two calls give the same model, and `Model(classifier())` needs no other argument.
- `BODY`: globs for the first dense layer and the BatchNorm.
- `dropper()`: dropout at rate 0.5 and nothing else.
- `reporter()`: dense 3 on 4 features, which adds the loss "activity" and the metric "size":
  per row, the mean of its squared outputs and of its absolute outputs.
- `tagger(classes)`: tokens below 50 -> embedding 8 -> `running_mean` -> dense with `classes`
  outputs, for each token. It needs no mask, since no position reads a later one.
- `hand_written(params, states, batches, optimizer)`: trains `classifier()` on integer-label
  cross-entropy in the framework's own way, from the given start, without this library. It
  returns a function that predicts with the result.
- `call_native(module, x)`: predicts with what `to_module()` gave, in the framework's own way.
- `custom(call, inner=None, **members)`: a module with the layer `self.dense`, 4 features to 4,
  whose forward pass is `call(self, ...)`. Functions among `members` are methods, and the rest
  attributes. `inner` is a dict of such arguments, for a second module at `self.inner`.
- `CASES`: name -> a function giving `(module, inputs)`, for the table of contract tests.
"""

import importlib
import inspect

import jax.numpy as jnp

PACKAGES = {
    "core": "jax",
    "linen": "flax",
    "nnx": "flax",
    "haiku": "haiku",
    "equinox": "equinox",
    "treex": "treex",
    "keras": "keras",
    "torch": "torch",
}


def methods_and_attributes(members):
    methods = {name: member for name, member in members.items() if inspect.isfunction(member)}
    return methods, {name: member for name, member in members.items() if name not in methods}


def running_mean(x):
    """Of the positions so far, which are on the axis before the last."""
    return jnp.cumsum(x, -2) / jnp.arange(1, x.shape[-2] + 1)[:, None]


def frozen_body(family):
    """The options that freeze `BODY`. A function has no layer to run on its frozen statistics."""
    is_function = family.__name__.endswith("function")
    return {"freeze": family.BODY, "inference": "*" if is_function else None}


def by_batch(family):
    """What lets a function stay in training mode while its statistics are frozen."""
    return "batch_statistics" if family.__name__.endswith("function") else ()


def families(backends):
    return [
        name
        for backend in backends
        for name in (("function", "module") if backend == "core" else (backend,))
    ]


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
