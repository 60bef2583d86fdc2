"""`load_weights`: params, states and their average by path, before or after building."""

import contextlib
from typing import Any

import jax
import numpy as np

from adapters._core.paths import replace_by_path
from adapters._runtime.engine import Engine
from adapters._runtime.placement import shapes_in_place
from adapters._saves import saved_format, whole_state
from adapters._step.state import TrainState
from adapters._storage.files import PathLike
from adapters._storage.importing import LoadReport, Rename, import_weights
from adapters._storage.reading import Saved, open_saved


def load_weights(engine: Engine, path: PathLike, strict: bool, rename: Rename) -> LoadReport:
    own = _own_save(path)
    # The average, and the weights of some modules, exist only once the model is built.
    if own and (engine.start.adapter.initial_weights() is None or engine.recipe.ema is not None):
        _build_like(engine, own)
    weights = engine.weights()
    others: dict[str, Any] = dict.fromkeys(("opt_state", "step", "rng"))
    targets = shapes_in_place(TrainState(**weights, **others), engine.placement)
    found, report = import_weights(path, saved_format.named(targets), strict=strict, rename=rename)
    # Where the file has a weight but not its average, the average restarts from the weight.
    found = {f"ema_{name}": a for name, a in found.items() if name.startswith("params")} | found
    engine.assign(**{name: replace_by_path(tree, found, name) for name, tree in weights.items()})
    if own and not report.missing:
        engine.keep_columns(own.meta["columns"])
    return report


def _own_save(path: PathLike) -> Saved | None:
    try:
        return open_saved(path)
    except ValueError:  # Another tool's file.
        return None


def _build_like(engine: Engine, saved: Saved) -> None:
    """Build from the input shapes that a save records, if this module can take them."""
    with contextlib.suppress(ValueError, TypeError):
        sample = whole_state.saved_sample(saved)
        engine.build(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), sample))
