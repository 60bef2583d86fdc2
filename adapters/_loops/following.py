"""What the user has changed on their own Keras objects since the model last looked."""

from adapters._core.contract import frozen_by
from adapters._core.errors import warn
from adapters._runtime.engine import Engine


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
            engine.set_learning_rate({pattern: rate} if optimizers.patterns else rate)
