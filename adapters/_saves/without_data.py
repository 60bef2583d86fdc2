"""A model that has seen no data, but whose module has its weights."""

from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.contract import completed, declared_by
from adapters._core.keys import seed_key
from adapters._runtime.engine import Engine
from adapters._step.first_weights import require_values


def built_aside(engine: Engine, **changes: Any) -> Engine:
    """A built copy of the engine; or the engine itself, if it is built or cannot be without data.

    The model stays unbuilt, so that its first data still decides what its inputs are.
    """
    if engine.built:
        return engine
    adapter, other, key = engine.start.adapter, engine.another(**changes), seed_key(engine.seed)
    inputs, weights = declared_by(adapter).inputs, adapter.initial_weights()
    if inputs is not None and engine.options["preprocess"] is None:
        other.build(Batch(jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), inputs)))
        return other
    if weights is None:
        return engine
    require_values(adapter)
    whole = jax.eval_shape(lambda key: completed(adapter, weights[0], key, lambda _: None), key)
    if len(jax.tree.leaves(whole)) > len(jax.tree.leaves(weights[0])):
        return engine  # The shapes of LoRA's factors follow from a call.
    other.adopt(other.compute(other.steps.start, key, *weights))
    return other


def known_batch(engine: Engine) -> Batch:
    """The sample, or no inputs for a model that has weights or makes them without any."""
    if not (engine.built or engine.is_lent(Batch(None)) or engine.options["preprocess"]):
        raise RuntimeError(
            "The module makes its weights from its inputs, and has seen none. Pass them, as in "
            "model.summary(x), or call model.init(x) first."
        )
    return engine.sample or Batch(None)
