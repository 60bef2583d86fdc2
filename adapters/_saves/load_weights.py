"""`load_weights`: params, states and their average by path, before or after building."""

from collections.abc import Callable
from typing import Any

import jax

from adapters._core.keys import seed_key
from adapters._core.paths import replace_by_path
from adapters._core.trees import PyTree
from adapters._runtime.engine import Engine
from adapters._runtime.placement import shapes_in_place
from adapters._saves import saved_format, saved_inputs, whole_state
from adapters._step.state import TrainState
from adapters._storage.files import PathLike
from adapters._storage.importing import LoadReport, Rename, import_weights, open_weights
from adapters._storage.reading import Saved

Build = Callable[[], None]


def load_weights(engine: Engine, path: PathLike, strict: bool, rename: Rename) -> LoadReport:
    file = open_weights(path)
    own = file if isinstance(file, Saved) else None
    weights, build = _weights_to_fill(engine, own)
    others: dict[str, Any] = dict.fromkeys(("opt_state", "step", "rng"))
    targets = shapes_in_place(TrainState(**weights, **others), engine.placement)
    wanted = saved_format.named(targets)
    sources = saved_format.stored_as(wanted, own, engine.start.adapter)
    names = {source: name for name, source in sources.items() if source is not None}
    stored = {source: wanted[name] for source, name in names.items()}
    found, report = import_weights(file, stored, strict=strict, rename=rename)
    found = {names[source]: array for source, array in found.items()}
    # Where the file has a weight but not its average, the average restarts from the weight.
    found = {f"ema_{name}": a for name, a in found.items() if name.startswith("params")} | found
    if build is not None:  # Only now that the file's arrays bear out the shapes that it claims.
        build()
        weights = engine.weights()
    engine.assign(**{name: replace_by_path(tree, found, name) for name, tree in weights.items()})
    if own and not report.missing:
        engine.keep_columns(own.meta.get("columns", engine.columns))
    return report


def _weights_to_fill(engine: Engine, own: Saved | None) -> tuple[dict[str, PyTree], Build | None]:
    """The weights or their shapes, and a way to build the model first, if there is need."""
    if own is None or engine.built:
        return engine.weights(), None
    has_weights = engine.start.adapter.initial_weights() is not None
    # The average, and the weights of some modules, exist only once the model is built.
    if has_weights and engine.recipe.ema is None:
        return engine.weights(), None
    try:
        sample = whole_state.saved_sample(own)
        with saved_inputs.trying_inputs(own.path):
            state = engine.abstract_state(sample)
        return _weights(state), lambda: engine.adopt(
            whole_state.first_state(engine, sample), sample
        )
    except saved_inputs.UnknownInputs:
        if has_weights:
            return engine.weights(), None
        if own.meta["inputs"] != saved_inputs.UNKNOWN or not own.meta.get("weights"):
            raise
    start, key = whole_state.start_without_inputs(engine, own), seed_key(engine.seed)
    return _weights(jax.eval_shape(start, key)), lambda: engine.adopt(engine.compute(start, key))


def _weights(state: TrainState) -> dict[str, PyTree]:
    return {field: getattr(state, field) for field in ("params", "states", "ema_params")}
