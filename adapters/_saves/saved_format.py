"""How a save names a model's arrays. The keys here are the format."""

import re
from collections.abc import Mapping

import jax

from adapters._core.contract import Adapter
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, Shapes
from adapters._saves import migration
from adapters._step.state import TrainState
from adapters._storage.reading import Saved
from adapters._wrappers.lora.factors import scales

WEIGHTS = ("params", "states", "ema_params", "step", "rng")
TRAINING = ("opt_state", "pending", "loss_scale", "remainders")

_OTHER_FIELD = {"params": "states", "states": "params"}
_RNN_STATE = re.compile(r"states/(.*/)?rnn_state(_\d+)?")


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
        "remainders": state.remainders,
    }


def stored_as(
    wanted: Mapping[str, Shapes], saved: Saved | None, adapter: Adapter
) -> dict[str, str | None]:
    """The name under which a save holds each array, or None for one that starts afresh.

    An NNX module's bare arrays are params only in a model that trains them. Neither version 1 nor
    other tools save the state of Keras's stateful RNNs.
    """
    held = saved.shapes.keys() | saved.omitted.keys() if saved else ()
    unsaved = tuple(f"/{path}" for path in migration.unsaved_paths(saved, adapter))

    def one(name: str) -> str | None:
        field, _, path = name.partition("/")
        if name in held:
            return name
        if (other := f"{_OTHER_FIELD.get(field)}/{path}") in held and other not in wanted:
            return other
        return None if name.endswith(unsaved) or _RNN_STATE.fullmatch(name) else name

    return {name: one(name) for name in wanted}


def require_same_lora(saved: Saved, params: Params) -> None:
    """Raise unless the save and the model both have LoRA's factors, at one scale, or neither."""
    theirs, own = saved.meta.get("lora", {}), scales(params)
    if own and not theirs:
        raise ValueError(
            f"'{saved.path}' was saved without LoRA, and this model has it. To use the file as "
            "the base, call model.load_weights(path)."
        )
    if theirs and not own:
        scale = next(iter(theirs.values()))
        raise ValueError(
            f"'{saved.path}' holds LoRA's factors, and this model has none. Wrap its module as "
            f"before: adapters.lora(module, paths, rank={scale['rank']}, alpha={scale['alpha']})."
        )
    require_same_scales(saved, params)


def require_same_scales(saved: Saved, params: Params) -> None:
    """With another alpha, LoRA's factors would load, and predict something else."""
    for place, own in scales(params).items():
        if (theirs := saved.meta.get("lora", {}).get(place, own)) != own:
            raise ValueError(
                f"'{saved.path}' was saved with rank={theirs['rank']} and alpha={theirs['alpha']}, "
                f"but this model has rank={own['rank']} and alpha={own['alpha']}. Pass the former "
                "to adapters.lora."
            )
