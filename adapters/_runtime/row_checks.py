"""Whether a module takes the one axis of a flat input for features, and not for examples."""

import jax

from adapters._core.batch import Batch
from adapters._core.trees import shapes_of
from adapters._runtime.base_engine import BaseEngine


def reads_features(engine: BaseEngine, batch: Batch) -> bool:
    """Whether a weight has the length of this batch's 1-D inputs, and no other length traces."""
    batch, length = shapes_of(batch), len(jax.tree.leaves(batch.x)[0])
    longer = jax.tree.map(lambda a: a.update(shape=[n + 1 for n in a.shape]), batch)
    fits = False
    try:
        state = engine.abstract_state(batch)
        if any(length in weight.shape for weight in jax.tree.leaves(state.params)):
            jax.eval_shape(engine.steps.predict, state, batch)
            fits = True
            jax.eval_shape(engine.steps.predict, state, longer)
    except Exception:  # If the batch itself does not trace, the step will say why.
        return fits
    return False
