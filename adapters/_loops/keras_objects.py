"""What Keras's objects ask of a fit: to follow what the user changed on them, and to finish."""

import functools

from adapters._core.contract import declared_by, frozen_by
from adapters._core.errors import warn
from adapters._runtime.engine import Engine
from adapters._runtime.weights import set_learning_rate


def follow_trainable(engine: Engine) -> None:
    """Follow a second phase of fine-tuning, in which layers that were frozen train as well.

    Any other change may be meant for another model of the same layers, so it waits for `compile`.
    """
    old, new = engine.start, engine.start.refrozen()
    if new is old:
        return
    frozen, still = (frozen_by(one.adapter, one.read("params")) for one in (old, new))
    if engine.built and engine.state.number("step") and still < frozen:
        engine.recompile()
        if engine.options["inherited"] and declared_by(old.adapter).is_outdated:
            warn(
                "The Keras model was compiled again after it was wrapped, which has no effect: the "
                "unfrozen layers train with the earlier optimizer and loss. Call compile on the "
                "adapters.Model instead."
            )
    elif still != frozen or not engine.built:
        warn(
            "`trainable` has changed on layers of the Keras model since it was wrapped or "
            "compiled, and this fit trains what was trainable then. To train what is trainable "
            "now, call model.compile() first."
        )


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
