"""`load_weights`: params, states and their average by path, before or after building."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch
from adapters._core.contract import known_weights, origins_of
from adapters._core.keys import seed_key
from adapters._core.paths import replace_by_path
from adapters._core.ties import copies
from adapters._core.trees import Array, PyTree, is_abstract
from adapters._runtime.engine import Engine
from adapters._runtime.placement import shapes_in_place
from adapters._runtime.weights import assign, read_all
from adapters._saves import first_states, saved_format, saved_inputs, whole_state
from adapters._step.first_weights import require_values, unfilled
from adapters._step.state import TrainState
from adapters._storage.importing import LoadReport, Rename, Weights, import_weights, open_weights
from adapters._storage.reading import Saved
from adapters._wrappers.lora.factors import is_factor

_FIELDS = ("params", "states", "ema_params")


class _Build(NamedTuple):
    """How to build a model for a save: its first state, and the batch that this is for."""

    start: first_states.Start
    sample: Batch | None


def load_weights(engine: Engine, source: Weights, strict: bool, rename: Rename) -> LoadReport:
    file = open_weights(source)
    own = file if isinstance(file, Saved) else None
    # To take only some weights, or to bring a preprocess of one's own, is to start a new model.
    if own and strict and rename is None and engine.options["preprocess"] is None:
        whole_state.require_same_preprocess(engine, own)
    weights, build = _weights_to_fill(engine, own)
    wanted = saved_format.named(shapes_in_place(_as_state(weights), engine.placement))
    sources = saved_format.stored_as(wanted, own, engine.start.adapter)
    names = {source: name for name, source in sources.items() if source is not None}
    optional = set() if own and "lora" in own.meta else {n for n in names if is_factor(n, names)}
    there = {}
    if own:
        saved_format.require_same_scales(own, weights["params"])
        there = _already_there(engine, own, weights, build, names)
    found, report = import_weights(
        file,
        {source: wanted[name] for source, name in names.items()},
        strict=strict,
        rename=rename,
        tied=_tied(engine, weights["params"], own.omitted if own else ()),
        optional=optional | there.keys(),
        averaged=bool(own and own.meta.get("use_ema")) and weights["ema_params"] is None,
    )
    # Drawn again by another program, the frozen weights might differ in their last bits.
    found = {names[at]: a for at, a in ((there if build else {}) | found).items() if at in names}
    step = engine.state.number("step") if engine.built else 0
    loaded = engine.loaded(step).union(found)
    _fill(engine, weights, build, found)
    engine.origin = step, loaded
    if own and not report.missing:
        engine.keep_columns(own.meta.get("columns", engine.columns))
    return report


def _weights_to_fill(engine: Engine, own: Saved | None) -> tuple[dict[str, PyTree], _Build | None]:
    """The weights or their shapes, and a way to build the model first, if there is need."""
    if engine.built:
        return read_all(engine), None
    adapter = engine.start.adapter
    has_weights = adapter.initial_weights() is not None
    if own is None and not has_weights and unfilled(adapter):  # It cannot be built without them.
        return dict(zip(_FIELDS, (*known_weights(adapter), None), strict=True)), None
    # The average, LoRA's factors and the weights of some modules exist only once it is built.
    if own is None or (has_weights and engine.recipe.ema is None and "lora" not in own.meta):
        return read_all(engine), None
    try:
        sample = first_states.saved_sample(own)
        with saved_inputs.trying_inputs(own.path):
            state = engine.abstract_state(sample)
        return _weights(state), _Build(first_states.from_inputs(engine, sample), sample)
    except saved_inputs.UnknownInputs:
        if has_weights and "lora" not in own.meta:
            return read_all(engine), None
        is_described = own.meta["inputs"] == saved_inputs.UNKNOWN and own.meta.get("weights")
        if not (has_weights or is_described):
            raise
    start = first_states.without_inputs(engine, own)
    return _weights(jax.eval_shape(start, seed_key(engine.seed))), _Build(start, None)


def _already_there(
    engine: Engine,
    own: Saved,
    weights: dict[str, PyTree],
    build: _Build | None,
    names: Mapping[str, str],
) -> dict[str, jax.Array]:
    """The frozen weights that a save leaves out, once the model is known to have them."""
    if own.omitted.keys() <= own.shapes.keys():
        return {}
    state = engine.compute(build.start, seed_key(engine.seed)) if build else _as_state(weights)
    arrays = {
        name: array for name, array in saved_format.named(state).items() if not is_abstract(array)
    }
    frozen = {s: arrays[n] for s, n in names.items() if n in arrays and s in own.omitted}
    # A state holds a weight that was given in 64 bits, or as a Python number, as JAX makes it.
    return own.omitted_among(jax.tree.map(jnp.asarray, frozen))


def _tied(engine: Engine, params: PyTree, frozen: Collection[str]) -> list[list[str]]:
    """The groups of names for one weight. A copy that the save had frozen is no longer tied."""
    origins = origins_of(engine.start.adapter, params)
    return copies({p: origin for p, origin in origins.items() if f"params/{p}" not in frozen})[0]


def _fill(
    engine: Engine, weights: dict[str, PyTree], build: _Build | None, found: dict[str, Array]
) -> None:
    # Where the file has a weight but not its average, the average restarts from the weight.
    found = {f"ema_{name}": a for name, a in found.items() if name.startswith("params")} | found
    if build is not None:  # Built only now, when the file's arrays have borne out its shapes.
        require_values(engine.start.adapter, {name.partition("/")[2] for name in found})
        # Weights that are replaced at once are never drawn.
        state = engine.compute(
            lambda key: replace_by_path(build.start(key), found), seed_key(engine.seed)
        )
        engine.adopt(state, build.sample)
        weights = read_all(engine)
    assign(engine, **{name: replace_by_path(tree, found, name) for name, tree in weights.items()})


def _as_state(weights: dict[str, PyTree]) -> TrainState:
    others: dict[str, Any] = dict.fromkeys(("opt_state", "step", "rng"))
    return TrainState(**weights, **others)


def _weights(state: TrainState) -> dict[str, PyTree]:
    return {field: getattr(state, field) for field in _FIELDS}
