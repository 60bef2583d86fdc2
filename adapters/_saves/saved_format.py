"""How a save names a model's arrays and spells its inputs. The keys here are the format."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.paths import by_path
from adapters._core.trees import PyTree, Shapes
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


def describe(node: Shapes) -> dict[str, Any] | None:
    """The shapes of a batch as JSON, so that a model can be loaded without data."""
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return {"shape": list(node.shape), "dtype": str(node.dtype)}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        return {"dict": [[key, describe(value)] for key, value in node.items()]}
    if hasattr(node, "_fields"):
        return {"fields": [[key, describe(value)] for key, value in node._asdict().items()]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [describe(item) for item in node]}
    return {"other": type(node).__name__}


def rebuild(node: Any, path: Path) -> Shapes:
    """What `describe` was given, from the save at `path`."""
    match node:
        case None:
            return None
        case {"shape": shape, "dtype": dtype}:
            dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
            return jax.ShapeDtypeStruct(tuple(shape), dtype)
        case {"dict": items}:
            return {key: rebuild(value, path) for key, value in items}
        case {"fields": items}:
            kind: Any = collections.namedtuple("Inputs", [key for key, _ in items])  # type: ignore[misc]
            return kind(*(rebuild(value, path) for _, value in items))
        case {"tuple": items}:
            return tuple(rebuild(item, path) for item in items)
        case {"list": items}:
            return [rebuild(item, path) for item in items]
    raise ValueError(
        f"The model in '{path}' takes inputs of the type {node['other']}, which a file cannot "
        "describe. Call model.init(x) before loading."
    )
