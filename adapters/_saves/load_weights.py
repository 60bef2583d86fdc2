"""Reading and replacing a model's weights, before or after it is built."""

import contextlib
from typing import Any

import jax
import numpy as np

from adapters import _storage
from adapters._core.paths import replace_by_path
from adapters._core.trees import cast_like, conform
from adapters._runtime.engine import Engine
from adapters._saves import whole_state as saving
from adapters._step import ema


def assign(engine: Engine, **fields: Any) -> None:
    """Replace params, states or the average of a built model. New params restart the average."""
    with engine.holder.lock:
        state = engine.holder.view()
        new = {}
        for name, given in fields.items():
            old = getattr(state, name)
            new[name] = cast_like(conform(name, given, old), old)
        if "params" in new and state.ema_params is not None:
            new.setdefault("ema_params", ema.start(new["params"]))
        if "params" in new:  # Gradients that were gathered for the old ones do not apply.
            new["pending"] = jax.tree.map(jax.numpy.zeros_like, state.pending)
        engine.adopt(state.replace(**new))


def read_file(
    engine: Engine, weights: dict[str, Any], path: Any, strict: bool, rename: Any
) -> tuple[dict[str, Any], _storage.LoadReport]:
    """`weights` (params, states and average) with what a file has for them."""
    targets = saving.weight_targets(engine, weights)
    found, report = _storage.import_weights(path, targets, strict=strict, rename=rename)
    # Where the file has a weight but not its average, the average restarts from the weight.
    averages = {f"ema_{name}": array for name, array in found.items() if name.startswith("params")}
    new = {name: replace_by_path(tree, averages | found, name) for name, tree in weights.items()}
    return new, report


def own_save(path: Any) -> _storage.Saved | None:
    """The save at this path, or None if it is some other file."""
    try:
        return _storage.open_saved(path)
    except ValueError:
        return None


def build_like(engine: Engine, saved: _storage.Saved) -> None:
    """Build from the input shapes that a save records, if this module can take them."""
    with contextlib.suppress(ValueError, TypeError):
        sample = saving.saved_sample(saved)
        engine.build(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), sample))


def for_inference(engine: Engine) -> tuple[Any, Any]:
    """The params and states that predictions use, to keep for ever."""
    holder = engine.holder
    with holder.lock:
        state = holder.view()
        averaged = engine.trainer._use_ema and state.ema_params is not None
        params = holder.lend("ema_params" if averaged else "params")
        return cast_like(params, state.params), holder.lend("states")


def export(engine: Engine, path: Any) -> None:
    """Write the prediction function, with the weights inside it."""
    state = engine.holder.lend().replace(opt_state=None, loss_scale=None)
    if engine.settings.placement is not None:  # The exported function runs on one device.
        whole = jax.jit(lambda same: same, out_shardings=engine.settings.placement.replicated)
        state = jax.tree.map(lambda leaf: jax.device_put(leaf.addressable_data(0)), whole(state))
    state = state.replace(rng=jax.random.fold_in(state.rng, 0))  # As for predict's first batch.
    assert engine.sample is not None
    if jax.process_index() == 0:
        sample = engine.sample
        _storage.export(
            path, lambda x: engine.trainer.predict_step(state, type(sample)(x)), sample.x
        )
