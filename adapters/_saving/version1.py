"""What a save of format version 1 lacks, and what stands in for it."""

import jax
import numpy as np

from adapters._core.contract import Adapter
from adapters._core.errors import listing, warn
from adapters._core.paths import map_by_path
from adapters._core.trees import Shapes, cast_like, is_narrow, widen, with_zeros
from adapters._runtime.engine import Engine
from adapters._saving.archive import Saved
from adapters._step import update
from adapters._step.report import Accumulator
from adapters._step.state import TrainState


def unsaved_paths(saved: Saved | None, adapter: Adapter) -> tuple[str, ...]:
    """The paths of the module's variables that the save's version left out."""
    return adapter._info().missing_in_version1 if saved and saved.version == 1 else ()


def as_saved(engine: Engine, template: TrainState, saved: Saved) -> TrainState:
    """The state that the save can fill.

    Version 1 kept no remainders, held the optimizer's state as narrow as the weights, and had no
    place for the weights that an optimizer predicts with.
    """
    if saved.version > 1:
        return template
    fields = {name.partition("/")[0] for name in saved.shapes}
    if template.remainders is not None and "remainders" not in fields:

        def narrowed(name: str, leaf: Shapes) -> Shapes:
            held: Shapes = saved.shapes.get(name)
            return leaf.update(dtype=held.dtype) if is_narrow(held) else leaf

        opt_state = map_by_path(narrowed, template.opt_state, "opt_state")
        template = template.replace(opt_state=opt_state, remainders=None)
    if (
        template.ema_params is not None
        and engine.step_config.ema is None
        and "ema_params" not in fields
    ):
        template = template.replace(ema_params=None)
    return template


def upgraded(engine: Engine, state: TrainState, needed: TrainState) -> TrainState:
    """A state in the form of `as_saved`, with all that the `needed` shapes have."""

    def new(state: TrainState) -> TrainState:
        opt_state = cast_like(state.opt_state, needed.opt_state)
        state = state.replace(opt_state=opt_state, remainders=with_zeros(needed.remainders))
        if state.ema_params is not None or needed.ema_params is None:
            return state
        state = state.replace(ema_params=widen(state.params))
        return update.average(engine.steps.adapter, engine.step_config, state, state.step)

    return engine.compute(new, state)


def all_totals(
    saved: Saved, ours: Accumulator, keys: list[str], sums: list[np.ndarray]
) -> tuple[list[str], list[np.ndarray]]:
    """An epoch's log keys and sums. Version 1 lacks the last: a Keras model's own metrics."""
    missing = ours.keys[len(keys) :]
    if saved.version > 1 or not missing or keys != ours.keys[: len(keys)]:
        return keys, sums
    (plain, *folded), (own, *own_folded) = sums, jax.tree.leaves(ours.empty)
    if (room := own.shape[1] - plain.shape[1]) < 0:
        return keys, sums
    warn(
        f"The checkpoint has no totals for {listing(missing)}, so in this epoch those cover only "
        "the batches from here on."
    )
    rest = map(np.asarray, own_folded[len(folded) :])
    return ours.keys, [np.pad(plain, [(0, 0), (0, room)]), *folded, *rest]
