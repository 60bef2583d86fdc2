"""`save` and `load`: a model's state as named arrays and JSON, and back."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.contract import Adapter
from adapters._core.devices import all_processes
from adapters._core.errors import NonFiniteError, listing, refuse
from adapters._core.paths import by_path, map_by_path, replace_by_path
from adapters._core.trees import Params, PyTree, Shapes, seed_key, shapes_of, wide_dtype, with_zeros
from adapters._runtime.engine import Engine
from adapters._saving import archive, atomic, hyperparams, input_shapes, migration, suffixes
from adapters._saving.archive import Saved, open_saved
from adapters._saving.atomic import PathLike
from adapters._sharding.placement import shapes_in_place
from adapters._step import update
from adapters._step.forward import require_values, unfilled
from adapters._step.state import TrainState
from adapters._wrappers.lora.adapter import is_factor, scales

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


Start: TypeAlias = Callable[[jax.Array], TrainState]
"""From the run's key to its first state."""


def saved_sample(saved: Saved) -> Batch:
    """The shapes of the batch that the saved model was built from."""
    return Batch(*input_shapes.rebuild(saved.meta["inputs"], saved.path))


def from_inputs(engine: Engine, sample: Batch) -> Start:
    """Built from zeros that are made inside the program, where they mostly take no memory."""
    return lambda key: engine.steps.init(key, with_zeros(sample))


def without_inputs(engine: Engine, saved: Saved) -> Start:
    """With the module's own weights, those that its losses make, or zeros like the saved ones."""
    adapter, batch = engine.start.adapter, saved.meta.get("loss_inputs")
    if saved.omitted and batch and adapter.initial_weights() is None:
        with (
            contextlib.suppress(input_shapes.UnknownInputs),
            input_shapes.trying_inputs(saved.path),
        ):
            from_losses = from_inputs(engine, Batch(*input_shapes.rebuild(batch, saved.path)))
            jax.eval_shape(from_losses, seed_key(0))
            return from_losses
    weights = adapter.initial_weights() or input_shapes.rebuild(saved.meta["weights"], saved.path)

    def start(key: jax.Array) -> TrainState:
        params, states = with_zeros(weights)
        params = adapter._with_added_params(params, key, lambda params: None)
        # With no call to look at, only the save knows the shapes of LoRA's factors.
        paths = by_path(params, "params")
        factors = {name: shape for name, shape in saved.shapes.items() if is_factor(name, paths)}
        return engine.steps.start(
            key, replace_by_path(params, with_zeros(factors), "params"), states
        )

    return start


def save(
    engine: Engine,
    path: PathLike,
    weights_only: bool = False,
    trainable_only: bool = False,
    noted: dict[str, Any] | None = None,
) -> None:
    """Write the state. The flags leave out the optimizer's state, and the frozen weights."""
    if (target := atomic.resolve(path)).exists() and (spoiled := engine.state.spoiled("params")):
        raise NonFiniteError(
            f"Nothing was written: {listing(spoiled, 3)} is not finite, and would replace "
            f"'{target}'. To keep these weights all the same, pass a new path."
        )
    with engine.state.borrowed() as state:
        arrays, meta = snapshot(engine, state.replace(mean_weights=None), weights_only)
        frozen = engine.state.frozen if trainable_only else ()
        arrays, more = archive.left_out(arrays, {n: archive.describe(n, arrays[n]) for n in frozen})
        all_processes().on_first(lambda: suffixes.check_save(path, frozen))
        archive.save(path, arrays, meta | more | (noted or {}))


def load(engine: Engine, path: PathLike) -> None:
    """Take a saved state, and its choice of weights to predict with."""
    saved = open_saved(path)
    if {"rest/step", "diverged"} <= saved.shapes.keys():
        raise ValueError(
            f"'{saved.path}' is the checkpoint of a whole Ensemble. Resume that with "
            "fit(..., checkpoint_dir=...), and then save a member: ensemble[0].save(path)."
        )
    require_same_preprocess(engine, saved)
    own = hyperparams.chosen(engine) if engine.built else None
    assigned = hyperparams.assigned(engine) if engine.built else {}
    resumes = restore(engine, saved)
    own = hyperparams.initial(engine) if own is None else own
    # A save of an older version is taken to have started as this model's optimizer does.
    theirs = saved.meta.get("hyperparams") or {"": hyperparams.as_text(hyperparams.initial(engine))}
    new = hyperparams.unlike(own, *theirs.values()) | assigned if resumes else own
    hyperparams.keep(engine, own, new)
    engine.origin = engine.state.number("step"), frozenset(engine.state.paths)
    if saved.meta["use_ema"] != engine.options["use_ema"]:
        engine.configure(use_ema=bool(saved.meta["use_ema"]))


def snapshot(
    engine: Engine, state: TrainState, weights_only: bool = False
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """The arrays of a state by name, and `meta`, whose keys are the saved format."""
    recipe, preprocess = engine.recipe, engine.options["preprocess"]
    trains = recipe.optimizers is not None and not weights_only
    state = state if trains else _without_training(state)
    is_lent = engine.sample is not None and engine.is_lent(engine.sample)
    meta = {
        **input_shapes.meta(engine.sample, is_lent, shapes_of((state.params, state.states))),
        "hyperparams": {
            "initial": hyperparams.as_text(hyperparams.initial(engine) if trains else {}),
            "chosen": hyperparams.as_text(hyperparams.chosen(engine) if trains else {}),
        },
        "columns": engine.columns,
        "preprocess": preprocess and preprocess.fingerprint(engine.sample),
        "use_ema": recipe.use_ema,
        "has_optimizer": trains,
        "frozen": sorted(recipe.freeze.frozen(state.params)),
        "accumulating": None if state.pending is None else list(state.pending.groups),
    }
    if lora := scales(state.params):
        meta["lora"] = lora
    return named(state), meta


def require_same_preprocess(engine: Engine, saved: Saved) -> None:
    """Refuse weights that were trained on other inputs than this model would give them."""
    if "preprocess" not in saved.meta:  # Older versions of the format do not say.
        return
    theirs, preprocess, sample = saved.meta["preprocess"], engine.options["preprocess"], None
    with contextlib.suppress(input_shapes.UnknownInputs):
        sample = preprocess and saved_sample(saved)
    ours = preprocess and preprocess.fingerprint(sample)
    if theirs is not None and preprocess is None:
        found = "with preprocess=, and this model has none"
    elif theirs is None and ours:
        found = "on inputs as they came, and this model's preprocess changes them"
    elif theirs and ours != [] and not _are_close(theirs, ours or []):
        found = "with a preprocess that gave the module other inputs than this model's does"
    else:
        return
    refuse(
        "other_preprocess",
        engine.recipe.allow,
        f"'{saved.path}' was trained {found}, so its predictions would be wrong. Give this Model "
        "the same preprocess as the saved one.",
    )


def _are_close(a: list[float], b: list[float]) -> bool:
    """Another device may round differently."""
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-2, atol=1e-4 * np.abs(a).max())


def zeros(shapes: Shapes) -> PyTree:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def restore(engine: Engine, saved: Saved, with_optimizer: bool = True) -> bool:
    """Take a saved state, and say if the optimizer's came too. An error changes nothing."""
    recipe, meta = engine.recipe, saved.meta
    trains = recipe.optimizers is not None
    resumes = trains and with_optimizer and meta["has_optimizer"]
    resumes = resumes and not _is_for_other_optimizer(engine, saved)
    parts = WEIGHTS + (TRAINING if resumes else ())
    shapes = saved.shapes | {name: entry.struct() for name, entry in saved.omitted.items()}
    held = {name for name in shapes if name.partition("/")[0] in parts}
    has_average = any(name.partition("/")[0] == "ema_params" for name in held)

    template, sample = _template(engine, saved)
    require_same_lora(saved, template.params)
    if not resumes:
        template = _without_training(template)
        if not (trains and has_average and template.ema_params is None):
            template = template.replace(ema_params=template.params if has_average else None)
    elif template.pending is not None:
        fitted = functools.partial(engine.steps.fitted, to=meta["accumulating"] or [])
        template = jax.eval_shape(fitted, template.replace(pending=update.empty()))
    template = needed = _with_average_as_saved(template, shapes)
    template = migration.as_saved(engine, template, saved) if resumes else template
    if resumes and by_path(template.params, "params").keys() <= held:
        _require_same_frozen(saved, recipe.freeze.frozen(template.params))
    wanted = named(shapes_in_place(template, engine.placement))
    # Only a checkpoint has the means of the data's weights. Without them, the model's own stay.
    means = {name for name in wanted if name.removeprefix("rest/").startswith("mean_weights/")}
    present = {
        name: engine.state.copies([name])[0] if engine.built else zeros(wanted[name])
        for name in means - saved.shapes.keys()
    }
    sources = stored_as(wanted, saved, engine.start.adapter)
    stored = {at: wanted[n] for n, at in sources.items() if at is not None and n not in present}
    if stored.keys() - means <= held and (surplus := sorted(held - stored.keys())):
        raise ValueError(
            f"'{saved.path}' holds {listing(surplus)}, for which this model has no place. Build "
            "the model as it was when it was saved (module, optimizer, ema, accumulate_steps and "
            "precision), or take the weights alone with model.load_weights(path, strict=False)."
        )

    needs_own = None in sources.values() or (saved.omitted and not engine.built)
    fresh = _fresh(engine, saved, sample, wanted) if needs_own else {}
    known = saved.omitted_among(_present(engine) or fresh) if saved.omitted else {}
    with engine.state.without_zeros() if engine.built else contextlib.nullcontext():
        arrays = (
            present
            | known
            | saved.read({n: shape for n, shape in stored.items() if n not in known})
        )
        leaves = [fresh[name] if at is None else arrays[at] for name, at in sources.items()]
        state = jax.tree.unflatten(jax.tree.structure(template), leaves)
        if template is not needed:
            state = migration.upgraded(engine, state, needed)
        if recipe.ema is not None and not has_average:
            state = state.replace(ema_params=state.params)
        if trains and not resumes:
            state = engine.compute(engine.steps.restart, state)
        engine.adopt(state, sample)
    engine.keep_columns(meta["columns"])
    return resumes


def _is_for_other_optimizer(engine: Engine, saved: Saved) -> bool:
    """The optimizer that a Keras model was compiled with must not keep other saves from loading."""
    optimizers = engine.recipe.require_optimizers()
    is_alike = any(name.startswith("opt_state/variables/") for name in saved.shapes)
    inherited = "optimizer" in engine.options["inherited"]
    return inherited and optimizers.sole_foreign is not None and not is_alike


def _template(engine: Engine, saved: Saved) -> tuple[TrainState, Batch | None]:
    """The shapes of the state to fill, and of the batch that it is for, if they can be known."""
    if engine.built:
        return engine.abstract_state(Batch(None)), engine.sample
    try:
        sample = saved_sample(saved)
    except input_shapes.UnknownInputs:
        if engine.start.adapter.initial_weights() is None and not saved.meta.get("weights"):
            raise
        start = without_inputs(engine, saved)
        return shapes_of(jax.eval_shape(start, seed_key(0))), None
    with input_shapes.trying_inputs(saved.path):
        return engine.abstract_state(sample), sample


def _fresh(
    engine: Engine, saved: Saved, sample: Batch | None, wanted: dict[str, Shapes]
) -> dict[str, PyTree]:
    """What each array is before any training."""
    if sample is not None and engine.start.adapter.initial_weights() is None:
        start = from_inputs(engine, sample)
    else:
        start = without_inputs(engine, saved)
    state = engine.compute(start, seed_key(engine.seed))
    if engine.built:  # It has let go of the weights that it was given.
        present = by_path(engine.state.lend("params"))
        gone = {path: present[path] for path in unfilled(engine.start.adapter) if path in present}
        state = state.replace(params=replace_by_path(state.params, gone))
    sums = zeros({name: shape for name, shape in wanted.items() if name.startswith("pending/")})
    return sums | named(state.replace(ema_params=state.params))


def _present(engine: Engine) -> dict[str, jax.Array]:
    return by_path(engine.state.lend()) if engine.built else {}


def _with_average_as_saved(template: TrainState, shapes: dict[str, Shapes]) -> TrainState:
    """An average is at least float32, but that of a frozen weight may be the weight itself."""
    weights = by_path(template.params, "ema_params")

    def one(name: str, average: Shapes) -> Shapes:
        is_weight = name in shapes and shapes[name].dtype == weights[name].dtype
        return weights[name] if is_weight else average.update(dtype=wide_dtype(average))

    return template.replace(ema_params=map_by_path(one, template.ema_params, "ema_params"))


def _without_training(state: TrainState) -> TrainState:
    return state.replace(opt_state=None, pending=None, loss_scale=None, remainders=None)


def _require_same_frozen(saved: Saved, frozen: set[str]) -> None:
    theirs = set(saved.meta["frozen"])
    if frozen != theirs:
        setting = "Give adapters.lora the same train=, and set" if "lora" in saved.meta else "Set"
        raise ValueError(
            f"'{saved.path}' was saved with other paths frozen. Only there are these frozen: "
            f"{listing(sorted(theirs - frozen))}. Only in this model: "
            f"{listing(sorted(frozen - theirs))}. {setting} model.freeze alike before loading, "
            "or take the weights alone with model.load_weights(path)."
        )


def built_aside(engine: Engine, **changes: Any) -> Engine:
    """A built copy of the engine; or the engine itself, if it is built or cannot be without data.

    The model stays unbuilt, so that its first data still decides what its inputs are.
    """
    if engine.built:
        return engine
    adapter, other, key = engine.start.adapter, engine.another(**changes), seed_key(engine.seed)
    inputs, weights = adapter._info().inputs, adapter.initial_weights()
    if inputs is not None and engine.options["preprocess"] is None:
        other.build(Batch(jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), inputs)))
        return other
    if weights is None:
        return engine
    require_values(adapter)
    whole = jax.eval_shape(
        lambda key: adapter._with_added_params(weights[0], key, lambda _: None), key
    )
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
