"""What Keras's objects ask of a fit: to follow what the user changed on them, and to finish."""

import functools

from adapters._runtime.engine import Engine
from adapters._runtime.weights import set_learning_rate


def follow_trainable(engine: Engine) -> None:
    """Train what is trainable now, on the Keras layers that the user wrapped."""
    if engine.link is None and engine.start.refrozen() is not engine.start:
        engine.recompile()


def follow_learning_rates(engine: Engine) -> None:
    if (optimizers := engine.recipe.optimizers) is None:
        return
    for pattern, optimizer in optimizers.foreign.items():
        if (rate := optimizer.assigned_rate()) is not None:
            set_learning_rate(engine, {pattern: rate} if optimizers.patterns else rate)


def finish(engine: Engine) -> None:
    """Take the weights that the optimizers mean a fit to end with."""
    optimizers = engine.recipe.optimizers
    if optimizers and any(one.finishes for one in optimizers.foreign.values()):
        finished = functools.partial(optimizers.finished, freeze=engine.recipe.freeze)
        with engine.state.borrowed() as state:
            engine.adopt(engine.compute(finished, state))
