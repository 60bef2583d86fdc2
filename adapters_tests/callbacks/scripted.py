"""Plays chosen logs to callbacks, in the order that `fit` calls them."""

import copy
import types

import numpy as np

from adapters._saving.best_files import BestFiles
from adapters.callbacks._list import CallbackList


def holder(**attributes):
    """What callbacks read and assign on a model."""
    defaults = {"stop_training": False, "params": None, "states": None, "ema_params": None}
    directions = {"loss": False, "f1": True}
    return types.SimpleNamespace(
        **defaults | attributes,
        _best_files=BestFiles(),
        _require_writable=lambda path: None,
        _higher_is_better=lambda key: directions.get(key.removeprefix("val_")),
    )


def slowed_by(callbacks):
    """The kinds of pass that would return to Python after each batch."""
    group = CallbackList(callbacks, None, {})
    return [kind for kind in ("train", "test", "predict") if group.wants_batches(kind)]


def val_losses(*values):
    return [{"loss": 0.5} | ({} if v is None else {"val_loss": float(v)}) for v in values]


def play(callbacks, epochs, model=None, *, resume=None, finish=True, **params):
    """Return the checkpoint `(next epoch, state)` after each epoch; params hold the epoch."""
    model = model or holder()
    params = {"epochs": len(epochs), "steps": 1, "verbose": 0, "do_validation": True} | params
    group = CallbackList(callbacks, model, params | ({"resumed": True} if resume else {}))
    checkpoints = []
    try:
        group.call("on_train_begin", {})
        if resume:
            group.set_state(copy.deepcopy(resume[1]))
        for epoch in range(resume[0] if resume else 0, len(epochs)):
            if model.stop_training:
                break
            group.call("on_epoch_begin", epoch, {})
            model.params = {"w": np.full(2, float(epoch))}
            group.call("on_epoch_end", epoch, dict(epochs[epoch]))
            checkpoints.append((epoch + 1, group.get_state()))
        if finish:
            group.call("on_train_end", {})
    finally:
        group.close()
    return checkpoints
