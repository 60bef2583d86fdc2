"""A first state for a save to fill, made without data."""

import contextlib
from collections.abc import Callable
from typing import TypeAlias

import jax

from adapters._core.batch import Batch
from adapters._core.contract import completed
from adapters._core.keys import seed_key
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import with_zeros
from adapters._runtime.engine import Engine
from adapters._saves import saved_inputs
from adapters._step.state import TrainState
from adapters._storage.reading import Saved
from adapters._wrappers.lora.factors import is_factor

Start: TypeAlias = Callable[[jax.Array], TrainState]
"""From the run's key to its first state."""


def saved_sample(saved: Saved) -> Batch:
    """The shapes of the batch that the saved model was built from."""
    return Batch(*saved_inputs.rebuild(saved.meta["inputs"], saved.path))


def from_inputs(engine: Engine, sample: Batch) -> Start:
    """Built from zeros that are made inside the program, where they mostly take no memory."""
    return lambda key: engine.steps.init(key, with_zeros(sample))


def without_inputs(engine: Engine, saved: Saved) -> Start:
    """With the module's own weights, those that its losses make, or zeros like the saved ones."""
    adapter, batch = engine.start.adapter, saved.meta.get("loss_inputs")
    if saved.omitted and batch and adapter.initial_weights() is None:
        with (
            contextlib.suppress(saved_inputs.UnknownInputs),
            saved_inputs.trying_inputs(saved.path),
        ):
            from_losses = from_inputs(engine, Batch(*saved_inputs.rebuild(batch, saved.path)))
            jax.eval_shape(from_losses, seed_key(0))
            return from_losses
    weights = adapter.initial_weights() or saved_inputs.rebuild(saved.meta["weights"], saved.path)

    def start(key: jax.Array) -> TrainState:
        params, states = with_zeros(weights)
        params = completed(adapter, params, key, lambda params: None)
        # With no call to look at, only the save knows the shapes of LoRA's factors.
        paths = by_path(params, "params")
        factors = {name: shape for name, shape in saved.shapes.items() if is_factor(name, paths)}
        return engine.steps.start(
            key, replace_by_path(params, with_zeros(factors), "params"), states
        )

    return start
