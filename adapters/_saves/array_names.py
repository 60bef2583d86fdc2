"""What a file calls each array of a state. The keys here are the saved format."""

import jax

from adapters._core.paths import by_path
from adapters._core.trees import PyTree
from adapters._step.state import TrainState

WEIGHTS = ("params", "states", "ema_params", "step", "rng")
TRAINING = ("opt_state", "pending", "loss_scale")


def named(state: TrainState) -> dict[str, PyTree]:
    """The leaves in pytree order, by name. Fields that a subclass adds keep their own paths."""
    leaves, structure = jax.tree.flatten(state)
    places = jax.tree.unflatten(structure, range(len(leaves)))
    names = {i: name for tree in (places, _spelled(places)) for name, i in by_path(tree).items()}
    return {names[i]: leaf for i, leaf in enumerate(leaves)}


def _spelled(state: TrainState) -> dict[str, PyTree]:
    pending, scale = state.pending, state.loss_scale
    groups = pending and {
        name: {"grads": group.grads, "total": group.total, "weight": group.weight}
        for name, group in pending.groups.items()
    }
    return {
        "params": state.params,
        "states": state.states,
        "ema_params": state.ema_params,
        "step": state.step,
        "rng": state.rng,
        "opt_state": state.opt_state,
        "pending": pending and {"batches": pending.batches, "groups": groups},
        "loss_scale": scale and {"factor": scale.factor, "good_steps": scale.good_steps},
    }
