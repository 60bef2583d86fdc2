"""A model's state as named arrays and JSON, and back."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from adapters import _storage
from adapters._core.batch import Batch
from adapters._core.errors import listing
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import shapes_of
from adapters._runtime.engine import Engine
from adapters._step import accumulate, ema
from adapters._step.state import TrainState

_FIELDS = tuple(field.name for field in dataclasses.fields(TrainState))
_NO_TRAINING: dict[str, Any] = {"opt_state": None, "pending": None, "loss_scale": None}


def snapshot(
    engine: Engine, state: TrainState, weights_only: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays of a state by path, and all else that `restore` needs."""
    trainer = engine.trainer
    trains = trainer._optimizers is not None and not weights_only
    state = state if trains else state.replace(**_NO_TRAINING)
    assert engine.sample is not None
    meta = {
        "inputs": _describe(tuple(engine.sample)),
        "columns": engine.columns,
        "use_ema": trainer._use_ema,
        "has_optimizer": trains,
        "frozen": sorted(by_path(state.params).keys() - trainer._freeze.trainable(state.params)),
        "accumulating": None if state.pending is None else list(state.pending.groups),
    }
    return by_path(state), meta


def saved_sample(saved: _storage.Saved) -> Batch:
    """The shapes of the batch that the saved model was built from."""
    return Batch(*_rebuild(saved.meta["inputs"], saved.path))


def restore(engine: Engine, saved: _storage.Saved) -> None:
    """Replace the state with a saved one. Any error leaves the engine as it was."""
    trainer, meta = engine.trainer, saved.meta
    sample = engine.sample or saved_sample(saved)
    template = engine.abstract_state(sample)
    held = {name for name in saved.shapes if name.partition("/")[0] in _FIELDS}
    has_average = any(name.partition("/")[0] == "ema_params" for name in held)
    trains = trainer._optimizers is not None
    resumes = trains and meta["has_optimizer"]
    if not resumes:
        template = template.replace(**_NO_TRAINING)
        held = {name for name in held if name.partition("/")[0] not in _NO_TRAINING}
        if not (trains and has_average and template.ema_params is None):
            average = jax.eval_shape(ema.start, template.params) if has_average else None
            template = template.replace(ema_params=average)
    elif template.pending is not None:
        room = functools.partial(trainer._with_room, names=meta["accumulating"] or [])
        template = jax.eval_shape(room, template.replace(pending=accumulate.empty()))

    wanted = by_path(_placed(engine, template))
    frozen = by_path(template.params).keys() - trainer._freeze.trainable(template.params)
    if (
        resumes
        and frozen != set(meta["frozen"])
        and by_path(template.params, "params").keys() <= held
    ):
        raise ValueError(
            f"'{saved.path}' was saved with these paths frozen: {listing(meta['frozen'])}. This "
            f"model freezes: {listing(sorted(frozen))}. Set model.freeze alike before loading, or "
            "take the weights alone with model.load_weights(path)."
        )
    if wanted.keys() <= held and (surplus := sorted(held - wanted.keys())):
        raise ValueError(
            f"'{saved.path}' holds {listing(surplus)}, for which this model has no place. Build "
            "the model as it was when it was saved (module, optimizer, ema, accumulate_steps and "
            "precision), or take the weights alone with model.load_weights(path, strict=False)."
        )
    state = replace_by_path(template, saved.read(wanted))
    if trainer._ema is not None and not has_average:
        state = state.replace(ema_params=ema.start(state.params))
    if trains and not resumes:
        state = engine.compute(trainer._restart, state)
    engine.adopt(state, sample)
    engine.columns = meta["columns"]


def weight_targets(engine: Engine, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The shapes and shardings of params, states and average, by their names in a file."""
    fields: dict[str, Any] = dict.fromkeys(_FIELDS) | dict(weights)
    return by_path(_placed(engine, TrainState(**fields)))


def _placed(engine: Engine, state: TrainState) -> Any:
    shapes, placement = shapes_of(state), engine.settings.placement
    if placement is None:
        return shapes
    return jax.tree.map(
        lambda leaf, to: leaf.update(sharding=to), shapes, placement.of_state(state)
    )


def _describe(node: Any) -> Any:
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return {"shape": list(node.shape), "dtype": str(node.dtype)}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        return {"dict": [[key, _describe(value)] for key, value in node.items()]}
    if hasattr(node, "_fields"):
        return {"fields": [[key, _describe(value)] for key, value in node._asdict().items()]}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_describe(item) for item in node]}
    return {"other": type(node).__name__}


def _rebuild(node: Any, path: Any) -> Any:
    match node:
        case None:
            return None
        case {"shape": shape, "dtype": dtype}:
            return jax.ShapeDtypeStruct(
                tuple(shape), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
            )
        case {"dict": items}:
            return {key: _rebuild(value, path) for key, value in items}
        case {"fields": items}:
            kind: Any = collections.namedtuple("Inputs", [key for key, _ in items])  # type: ignore[misc]
            return kind(*(_rebuild(value, path) for _, value in items))
        case {"tuple": items}:
            return tuple(_rebuild(item, path) for item in items)
        case {"list": items}:
            return [_rebuild(item, path) for item in items]
    raise ValueError(
        f"The model in '{path}' takes inputs of the type {node['other']}, which a file cannot "
        "describe. Call model.init(x) before loading."
    )
