"""`save` and `load`: a model's state as named arrays and JSON, and back."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.contract import Adapter
from adapters._core.devices import all_processes
from adapters._core.errors import NonFiniteError, listing, printable, refuse, shortened
from adapters._core.paths import by_path, map_by_path, replace_by_path
from adapters._core.trees import Params, PyTree, Shapes, seed_key, shapes_of, wide_dtype, with_zeros
from adapters._runtime.engine import Engine
from adapters._saving import (
    archive,
    description,
    file_kinds,
    hyperparams,
    input_shapes,
    stores,
    version1,
)
from adapters._saving.archive import Saved
from adapters._saving.input_shapes import UnknownInputs, saved_batch, trying_inputs
from adapters._saving.manifest import MODEL_META
from adapters._sharding.placement import shapes_in_place
from adapters._step import update
from adapters._step.forward import require_values, unfilled
from adapters._step.state import TrainState

_WEIGHTS = ("params", "states", "ema_params", "step", "rng")
_TRAINING = ("opt_state", "pending", "loss_scale", "remainders")
_OTHER_FIELD = {"params": "states", "states": "params"}
_RNN_STATE = re.compile(r"states/(.*/)?rnn_state(_\d+)?")


def save(
    engine: Engine,
    path: stores.PathLike,
    weights_only: bool = False,
    trainable_only: bool = False,
    noted: dict[str, Any] | None = None,
) -> None:
    """Write the state. The flags leave out the optimizer's state, and the frozen weights."""
    if (target := stores.resolve(path)).exists() and (spoiled := engine.state.spoiled("params")):
        raise NonFiniteError(
            f"Nothing was written: {listing(spoiled, 3)} is not finite, and would replace "
            f"'{target}'. To keep these weights all the same, pass a new path."
        )
    with engine.state.locked() as state:
        arrays, meta = snapshot(engine, state.replace(mean_weights=None), weights_only)
        frozen = engine.state.frozen if trainable_only else ()
        rest, more = archive.omit(arrays, {n: archive.describe(n, arrays[n]) for n in frozen})
        all_processes().on_first(lambda: file_kinds.check_save(path, frozen))
        archive.save(path, rest, {**meta, **more, **(noted or {})})


def snapshot(
    engine: Engine, state: TrainState, weights_only: bool = False
) -> tuple[dict[str, jax.Array], dict[str, Any]]:
    """The arrays of a state by name, and `meta`, whose keys are the saved format."""
    config, preprocess = engine.step_config, engine.preprocess
    trains = config.optimizers is not None and not weights_only
    state = state if trains else _without_training(state)
    is_for_losses = engine.sample is not None and engine.losses_call_module(engine.sample)
    meta = {
        **input_shapes.meta(engine.sample, is_for_losses, shapes_of((state.params, state.states))),
        "hyperparams": {
            "initial": hyperparams.as_text(hyperparams.initial(engine) if trains else {}),
            "chosen": hyperparams.as_text(hyperparams.chosen(engine) if trains else {}),
        },
        "description": description.of(engine),
        "columns": engine.columns,
        "preprocess": preprocess and preprocess.fingerprint(engine.sample),
        "use_ema": config.use_ema,
        "has_optimizer": trains,
        "frozen": sorted(config.freeze.frozen(state.params)),
        "accumulating": None if state.pending is None else list(state.pending.groups),
    }
    if lora := engine.start.adapter._info().added_settings(state.params):
        meta["lora"] = lora
    return by_path(state), meta


def load(engine: Engine, path: stores.PathLike) -> None:
    file_kinds.refuse(file := archive.locate(path))
    take(engine, Saved(file, MODEL_META))


def take(engine: Engine, saved: Saved) -> None:
    """Take a saved state, and its choice of weights to predict with."""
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
    if saved.meta["use_ema"] != engine.config.use_ema:
        engine.configure(use_ema=bool(saved.meta["use_ema"]))


def restore(engine: Engine, saved: Saved, with_optimizer: bool = True) -> bool:
    """Take a saved state, and say if the optimizer's came too. An error changes nothing."""
    config, adapter = engine.step_config, engine.start.adapter
    trains = config.optimizers is not None
    resumes = trains and with_optimizer and _has_own_optimizer(engine, saved)
    fields = _WEIGHTS + (_TRAINING if resumes else ())
    held = saved.shapes | {name: entry.struct() for name, entry in saved.omitted.items()}
    held = {name: shape for name, shape in held.items() if name.partition("/")[0] in fields}
    has_average = any(name.partition("/")[0] == "ema_params" for name in held)

    template = state_template(engine, saved)
    require_same_lora(saved, adapter, template.state.params, both_or_neither=True)
    needed = template.state
    if not resumes:
        needed = _without_training(needed)
        if not (trains and has_average and needed.ema_params is None):
            needed = needed.replace(ema_params=needed.params if has_average else None)
    elif needed.pending is not None:
        fitted = functools.partial(
            engine.steps.with_accumulators, to=saved.meta["accumulating"] or []
        )
        needed = jax.eval_shape(fitted, needed.replace(pending=update.empty()))
    needed = _with_average_as_saved(needed, held)
    shapes = version1.as_saved(engine, needed, saved) if resumes else needed
    if resumes and by_path(shapes.params, "params").keys() <= held.keys():
        _require_same_frozen(saved, config.freeze.frozen(shapes.params))

    wanted = by_path(shapes_in_place(shapes, engine.placement))
    to_read, known = _plan_reading(engine, saved, template, wanted, held)
    with engine.state.without_zeros() if engine.built else contextlib.nullcontext():
        read = saved.read({stored: wanted[name] for name, stored in to_read.items()})
        state = replace_by_path(shapes, known | {name: read[at] for name, at in to_read.items()})
        if shapes is not needed:
            state = version1.upgraded(engine, state, needed)
        if config.ema is not None and not has_average:
            state = state.replace(ema_params=state.params)
        if trains and not resumes:
            state = engine.compute(engine.steps.restart, state)
        engine.adopt(state, template.sample)
    engine.keep_columns(saved.meta["columns"])
    return resumes


class Template(NamedTuple):
    """The shapes of a state, those of its batch if they are known, and its `init` from a key."""

    state: TrainState
    sample: Batch | None
    init: Callable[[jax.Array], TrainState]


def state_template(engine: Engine, saved: Saved, weights_only: bool = False) -> Template:
    """The state that a save is to fill.

    It is the live one; or what the saved input shapes would build; or one around the module's own
    weights; or, if the module has none, one around weights of the saved shapes.
    """

    def init(sample: Batch | None, key: jax.Array) -> TrainState:
        if sample is None:
            return _init_without_inputs(engine, saved, key)
        return engine.steps.init(key, with_zeros(sample))  # In a program, most take no memory.

    sample = engine.sample
    try:
        if engine.built:
            state = engine.abstract_state(Batch(None))
        else:
            sample = saved_batch(saved)
            with trying_inputs(saved):
                state = engine.abstract_state(sample)
    except UnknownInputs:
        has_weights = engine.start.adapter.initial_weights() is not None
        if weights_only:  # They may be for another model, so their shapes are the last resort.
            had_no_inputs = saved.meta.get("inputs") == input_shapes.UNKNOWN
            can_go_on = has_weights or (had_no_inputs and saved.meta.get("weights"))
        else:
            can_go_on = sample is None and (has_weights or saved.meta.get("weights"))
        if not can_go_on:
            raise
        sample, state = None, shapes_of(jax.eval_shape(init, None, seed_key(0)))
    return Template(state, sample, functools.partial(init, sample))


def _init_without_inputs(engine: Engine, saved: Saved, key: jax.Array) -> TrainState:
    """With the module's own weights, those that its losses make, or zeros like the saved ones."""
    adapter, weights = engine.start.adapter, engine.start.adapter.initial_weights()
    if weights is None and saved.omitted and saved.meta.get("loss_inputs"):
        with contextlib.suppress(UnknownInputs), trying_inputs(saved):
            return engine.steps.init(key, with_zeros(saved_batch(saved, "loss_inputs")))
    params, states = with_zeros(weights or input_shapes.saved_weights(saved))
    params = adapter._with_added_params(params, key, lambda params: None)
    # With no call to look at, only the save knows the shapes of the params that a wrapper adds.
    paths, info = by_path(params, "params"), adapter._info()
    added = {name: shape for name, shape in saved.shapes.items() if info.is_added(name, paths)}
    return engine.steps.start(key, replace_by_path(params, with_zeros(added), "params"), states)


def _plan_reading(
    engine: Engine, saved: Saved, template: Template, wanted: Mapping[str, Shapes], held: Shapes
) -> tuple[dict[str, str], dict[str, Any]]:
    """The saved name of each wanted array that is to be read, and the values of the others."""
    # Only a checkpoint has the means of the data's weights. Without them, the model's own stay.
    means = {name for name in wanted if name.removeprefix("rest/").startswith("mean_weights/")}
    known = {
        name: engine.state.copies([name])[0] if engine.built else _zeros(wanted[name])
        for name in means - saved.shapes.keys()
    }
    names = saved_names(wanted, saved, engine.start.adapter)
    stored = set(names.values())
    if stored - means <= held.keys() and (surplus := sorted(held.keys() - stored)):
        raise ValueError(
            f"'{saved.path}' holds {listing(surplus)}, for which this model has no place. Build "
            "the model as it was when it was saved (module, optimizer, ema, accumulate_steps and "
            "precision), or take the weights alone with model.load_weights(path, strict=False)."
        )
    unsaved = wanted.keys() - names.keys()
    needs_initial = unsaved or (saved.omitted and not engine.built)
    initial = _initial_arrays(engine, template) if needs_initial else {}
    for name in unsaved:
        known[name] = _zeros(wanted[name]) if name.startswith("pending/") else initial[name]
    if saved.omitted:
        frozen = saved.omitted_among(by_path(engine.state.share()) if engine.built else initial)
        known |= {name: frozen[at] for name, at in names.items() if at in frozen}
    return {name: at for name, at in names.items() if name not in known}, known


def saved_names(
    wanted: Mapping[str, Shapes], saved: Saved | None, adapter: Adapter
) -> dict[str, str]:
    """The name under which a save holds each array, apart from those that start afresh.

    An NNX module's bare arrays are params only in a model that trains them. Neither version 1 nor
    other tools save the state of Keras's stateful RNNs.
    """
    held = saved.shapes.keys() | saved.omitted.keys() if saved else ()
    unsaved = tuple(f"/{path}" for path in version1.unsaved_paths(saved, adapter))
    names = {}
    for name in wanted:
        field, _, path = name.partition("/")
        other = f"{_OTHER_FIELD.get(field)}/{path}"
        if name not in held and other in held and other not in wanted:
            names[name] = other
        elif name in held or not (name.endswith(unsaved) or _RNN_STATE.fullmatch(name)):
            names[name] = name
    return names


def _initial_arrays(engine: Engine, template: Template) -> dict[str, PyTree]:
    """What each array is before any training."""
    state = engine.compute(template.init, seed_key(engine.seed))
    if engine.built:  # It has let go of the weights that it was given.
        present = by_path(engine.state.share("params"))
        gone = {path: present[path] for path in unfilled(engine.start.adapter) if path in present}
        state = state.replace(params=replace_by_path(state.params, gone))
    return by_path(state.replace(ema_params=state.params))


def _has_own_optimizer(engine: Engine, saved: Saved) -> bool:
    """The optimizer that a Keras model was compiled with must not keep other saves from loading."""
    is_compiled = "optimizer" in engine.config.inherited
    if is_compiled and engine.step_config.require_optimizers().sole_foreign is not None:
        return any(name.startswith("opt_state/variables/") for name in saved.shapes)
    return bool(saved.meta["has_optimizer"])


def _with_average_as_saved(template: TrainState, shapes: dict[str, Shapes]) -> TrainState:
    """An average is at least float32, but that of a frozen weight may be the weight itself."""
    weights = by_path(template.params, "ema_params")

    def one(name: str, average: Shapes) -> Shapes:
        is_weight = name in shapes and shapes[name].dtype == weights[name].dtype
        return weights[name] if is_weight else average.update(dtype=wide_dtype(average))

    return template.replace(ema_params=map_by_path(one, template.ema_params, "ema_params"))


def _without_training(state: TrainState) -> TrainState:
    return state.replace(**dict.fromkeys(_TRAINING))


def _zeros(like: Shapes) -> np.ndarray:
    return np.zeros(like.shape, like.dtype)


def require_same_preprocess(engine: Engine, saved: Saved) -> None:
    """Refuse weights that were trained on other inputs than this model would give them."""
    if "preprocess" not in saved.meta:  # Older versions of the format do not say.
        return
    theirs, preprocess, sample = saved.meta["preprocess"], engine.preprocess, None
    with contextlib.suppress(UnknownInputs):
        sample = saved_batch(saved) if preprocess else None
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
        engine.step_config.allow,
        f"'{saved.path}' was trained {found}, so its predictions would be wrong. Give this Model "
        "the same preprocess as the saved one.",
    )


def _are_close(a: list[float], b: list[float]) -> bool:
    """Another device may round differently."""
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-2, atol=1e-4 * np.abs(a).max())


def require_same_lora(
    saved: Saved, adapter: Adapter, params: Params, both_or_neither: bool
) -> None:
    """Compare the settings of the added params. Under others, they would predict something else."""
    theirs, own = saved.meta.get("lora", {}), adapter._info().added_settings(params)

    def spelled(settings: dict[str, float], separator: str = " and ") -> str:
        return shortened(printable(separator.join(f"{k}={v}" for k, v in settings.items())))

    if both_or_neither and own and not theirs:
        raise ValueError(
            f"'{saved.path}' was saved without LoRA, and this model has it. To use the file as "
            "the base, call model.load_weights(path)."
        )
    if both_or_neither and theirs and not own:
        raise ValueError(
            f"'{saved.path}' holds LoRA's factors, and this model has none. Wrap its module as "
            f"before: adapters.lora(module, paths, {spelled(next(iter(theirs.values())), ', ')})."
        )
    for place, settings in own.items():
        if theirs.get(place, settings) != settings:
            raise ValueError(
                f"'{saved.path}' was saved with {spelled(theirs[place])}, but this model has "
                f"{spelled(settings)}. Pass the former to adapters.lora."
            )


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


def built_copy(engine: Engine, **changes: Any) -> Engine:
    """A built copy of the engine; or the engine itself, if it is built or cannot be without data.

    The model stays unbuilt, so that its first data still decides what its inputs are.
    """
    if engine.built:
        return engine
    adapter, other, key = engine.start.adapter, engine.another(**changes), seed_key(engine.seed)
    inputs, weights = adapter._info().inputs, adapter.initial_weights()
    if inputs is not None and engine.preprocess is None:
        other.build(Batch(jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), inputs)))
        return other
    if weights is None:
        return engine
    require_values(adapter)
    whole = jax.eval_shape(
        lambda key: adapter._with_added_params(weights[0], key, lambda _: None), key
    )
    if len(jax.tree.leaves(whole)) > len(jax.tree.leaves(weights[0])):
        return engine  # The shapes of the params that a wrapper adds follow from a call.
    other.adopt(other.compute(other.steps.start, key, *weights))
    return other


def known_batch(engine: Engine) -> Batch:
    """The sample, or no inputs for a model that has weights or makes them without any."""
    if not (engine.built or engine.losses_call_module(Batch(None)) or engine.preprocess):
        raise RuntimeError(
            "The module makes its weights from its inputs, and has seen none. Pass them, as in "
            "model.summary(x), or call model.init(x) first."
        )
    return engine.sample or Batch(None)
