"""What `fit` adds around the `train_step` of a `Trainer` subclass."""

from collections.abc import Mapping
from typing import Any

import jax

from adapters._core.errors import listing
from adapters._core.paths import by_path
from adapters._core.trees import all_finite, cast_like, select
from adapters._step import ema
from adapters._step.freeze import merge, only
from adapters._step.state import TrainState
from adapters._step.totals import Record
from adapters._step.trainer import Trainer


def check_result(trainer: Trainer, old: TrainState, result: Any) -> None:
    """Raise unless a step gave a state like the old one, and logs."""
    name = f"{type(trainer).__name__}.train_step"
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not (is_pair and isinstance(result[0], TrainState) and isinstance(result[1], Mapping)):
        raise TypeError(f"{name} must return (state, logs): a TrainState and a dict of arrays.")
    before, after = (
        {path: jax.numpy.shape(leaf) for path, leaf in by_path(state).items()}
        for state in (old, result[0])
    )
    if changed := [path for path in before | after if before.get(path) != after.get(path)]:
        raise ValueError(
            f"{name} added, removed or reshaped {listing(changed)}. The state must keep its "
            "structure and shapes: create all of it in init."
        )
    for field, option in (("pending", "accumulate_steps"), ("loss_scale", "precision='float16'")):
        if getattr(old, field) is not None and _untouched(result[0], old, field):
            raise ValueError(
                f"{option} needs the standard step, which {name} does not call. "
                "Call super().train_step, or leave that option out."
            )


def complete(
    trainer: Trainer, old: TrainState, new: TrainState, logs: Mapping[str, Any], record: Record
) -> tuple[TrainState, jax.Array]:
    """Do whatever the subclass left undone: freeze, average, count, and guard. Say if it stands."""
    if not record.guarded and _untouched(new, old, "ema_params"):
        new = ema.update(new, trainer._ema, old.step)
    if not record.guarded and new.step is old.step:
        new = new.replace(step=old.step + 1)
    frozen = by_path(old.params).keys() - trainer._freeze.trainable(old.params)
    new = new.replace(
        params=merge(new.params, only(old.params, frozen)),
        states=trainer._freeze.hold_states(old.params, new.states, old.states),
    )
    new = cast_like(new, old)
    losses = [value for key, value in logs.items() if "loss" in key] or list(logs.values())
    if own := [value for value in losses if not any(value is done for done in record.guarded)]:
        kept = old.replace(step=new.step) if trainer._skips else old
        new = select(all_finite(own), new, kept)
    return new, all_finite(losses)


def _untouched(new: TrainState, old: TrainState, field: str) -> bool:
    pairs = zip(*(jax.tree.leaves(getattr(state, field)) for state in (new, old)), strict=True)
    return all(a is b for a, b in pairs)
