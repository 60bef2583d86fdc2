"""`save` and `load`: a model's state as named arrays and JSON, and back."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing
from adapters._core.keys import seed_key
from adapters._core.paths import by_path, map_by_path
from adapters._core.trees import PyTree, Shapes, cast_like, is_narrow, shapes_of, widen
from adapters._runtime.engine import Engine
from adapters._runtime.placement import shapes_in_place
from adapters._saves import saved_format, saved_inputs
from adapters._step import accumulate, update
from adapters._step.state import TrainState
from adapters._storage import writing
from adapters._storage.files import PathLike
from adapters._storage.reading import Saved, open_saved


def save(engine: Engine, path: PathLike, weights_only: bool = False) -> None:
    """Write the state, with or without what only training needs."""
    with engine.state.borrowed() as state:
        writing.save(path, *snapshot(engine, state, weights_only))


def load(engine: Engine, path: PathLike) -> None:
    """Take a saved state, and its choice of weights to predict with."""
    saved = open_saved(path)
    restore(engine, saved)
    if saved.meta["use_ema"] != engine.options["use_ema"]:
        engine.configure(use_ema=bool(saved.meta["use_ema"]))


def snapshot(
    engine: Engine, state: TrainState, weights_only: bool = False
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """The arrays of a state by name, and `meta`, whose keys are the saved format."""
    recipe = engine.recipe
    trains = recipe.optimizers is not None and not weights_only
    state = state if trains else _without_training(state)
    sample = None if engine.sample is None or engine.is_lent(engine.sample) else engine.sample
    meta = {
        **saved_inputs.meta(sample, shapes_of((state.params, state.states))),
        "columns": engine.columns,
        "use_ema": recipe.use_ema,
        "has_optimizer": trains,
        "frozen": sorted(recipe.freeze.frozen(state.params)),
        "accumulating": None if state.pending is None else list(state.pending.groups),
    }
    return saved_format.named(state), meta


def saved_sample(saved: Saved) -> Batch:
    """The shapes of the batch that the saved model was built from."""
    return Batch(*saved_inputs.rebuild(saved.meta["inputs"], saved.path))


def first_state(engine: Engine, sample: Shapes) -> TrainState:
    """Built from zeros that are made inside the program, where they mostly take no memory."""

    def init(key: jax.Array) -> TrainState:
        return engine.steps.init(key, jax.tree.map(jax.numpy.zeros_like, sample))

    return engine.compute(init, seed_key(engine.seed))


def start_without_inputs(engine: Engine, saved: Saved) -> Callable[[jax.Array], TrainState]:
    """From a key to a first state: with the module's own weights, or zeros like the saved ones."""
    own = engine.start.adapter.initial_weights()
    shapes = None if own else saved_inputs.rebuild(saved.meta["weights"], saved.path)
    return lambda key: engine.steps.start(key, *(own or jax.tree.map(jax.numpy.zeros_like, shapes)))


def zeros(shapes: Shapes) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def restore(engine: Engine, saved: Saved) -> None:
    """Replace the state with a saved one. Any error leaves the engine as it was."""
    recipe, meta = engine.recipe, saved.meta
    trains = recipe.optimizers is not None
    resumes = trains and meta["has_optimizer"]
    parts = saved_format.WEIGHTS + (saved_format.TRAINING if resumes else ())
    held = {name for name in saved.shapes if name.partition("/")[0] in parts}
    has_average = any(name.partition("/")[0] == "ema_params" for name in held)

    template, sample = _template(engine, saved)
    if not resumes:
        template = _without_training(template)
        if not (trains and has_average and template.ema_params is None):
            average = jax.eval_shape(widen, template.params) if has_average else None
            template = template.replace(ema_params=average)
    elif template.pending is not None:
        fitted = functools.partial(engine.steps.fitted, to=meta["accumulating"] or [])
        template = jax.eval_shape(fitted, template.replace(pending=accumulate.empty()))
    needed = template
    template = _as_once_saved(engine, template, saved) if resumes else template
    if resumes and by_path(template.params, "params").keys() <= held:
        _require_same_frozen(saved, recipe.freeze.frozen(template.params))
    wanted = saved_format.named(shapes_in_place(template, engine.placement))
    sources = saved_format.stored_as(wanted, saved, engine.start.adapter)
    stored = {source: wanted[name] for name, source in sources.items() if source is not None}
    if stored.keys() <= held and (surplus := sorted(held - stored.keys())):
        raise ValueError(
            f"'{saved.path}' holds {listing(surplus)}, for which this model has no place. Build "
            "the model as it was when it was saved (module, optimizer, ema, accumulate_steps and "
            "precision), or take the weights alone with model.load_weights(path, strict=False)."
        )

    arrays = saved.read(stored)
    fresh = _fresh(engine, sample, wanted) if None in sources.values() else {}
    leaves = [fresh[name] if source is None else arrays[source] for name, source in sources.items()]
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    if template is not needed:
        state = _brought_up_to_date(engine, state, needed)
    if recipe.ema is not None and not has_average:
        state = state.replace(ema_params=widen(state.params))
    if trains and not resumes:
        state = engine.compute(engine.steps.restart, state)
    engine.adopt(state, sample)
    engine.keep_columns(meta["columns"])


def _template(engine: Engine, saved: Saved) -> tuple[TrainState, Batch | None]:
    """The shapes of the state to fill, and of the batch that it is for, if they can be known."""
    if engine.built:
        return engine.abstract_state(Batch(None)), engine.sample
    try:
        sample = saved_sample(saved)
    except saved_inputs.UnknownInputs:
        if engine.start.adapter.initial_weights() is None and not saved.meta.get("weights"):
            raise
        return shapes_of(jax.eval_shape(start_without_inputs(engine, saved), seed_key(0))), None
    with saved_inputs.trying_inputs(saved.path):
        return engine.abstract_state(sample), sample


def _fresh(engine: Engine, sample: Batch | None, wanted: dict[str, Shapes]) -> dict[str, PyTree]:
    """What each array is before any training."""
    steps, key = engine.steps, seed_key(engine.seed)
    if (weights := steps.adapter.initial_weights()) is None:
        state = first_state(engine, sample)
    else:
        state = engine.compute(steps.start, key, *weights)
    sums = zeros({name: shape for name, shape in wanted.items() if name.startswith("pending/")})
    return sums | saved_format.named(state.replace(ema_params=widen(state.params)))


def _as_once_saved(engine: Engine, template: TrainState, saved: Saved) -> TrainState:
    """The first release kept no remainders, and no weights of an optimizer's to predict with."""
    fields = {name.partition("/")[0] for name in saved.shapes}
    if template.remainders is not None and "remainders" not in fields:

        def narrowed(name: str, leaf: Shapes) -> Shapes:
            held: Shapes = saved.shapes.get(name)
            return leaf.update(dtype=held.dtype) if is_narrow(held) else leaf

        opt_state = map_by_path(narrowed, template.opt_state, "opt_state")
        template = template.replace(opt_state=opt_state, remainders=None)
    if template.ema_params is not None and engine.recipe.ema is None and "ema_params" not in fields:
        template = template.replace(ema_params=None)
    return template


def _brought_up_to_date(engine: Engine, state: TrainState, needed: TrainState) -> TrainState:
    def new(state: TrainState) -> TrainState:
        opt_state = cast_like(state.opt_state, needed.opt_state)
        state = state.replace(opt_state=opt_state, remainders=zeros(needed.remainders))
        if state.ema_params is not None or needed.ema_params is None:
            return state
        state = state.replace(ema_params=widen(state.params))
        return update.average(engine.steps.adapter, engine.recipe, state, state.step)

    return engine.compute(new, state)


def _without_training(state: TrainState) -> TrainState:
    return state.replace(opt_state=None, pending=None, loss_scale=None, remainders=None)


def _require_same_frozen(saved: Saved, frozen: set[str]) -> None:
    if frozen != set(saved.meta["frozen"]):
        raise ValueError(
            f"'{saved.path}' was saved with these paths frozen: {listing(saved.meta['frozen'])}. "
            f"This model freezes: {listing(sorted(frozen))}. Set model.freeze alike before "
            "loading, or take the weights alone with model.load_weights(path)."
        )
