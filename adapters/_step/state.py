"""All that training carries from one step to the next."""

import dataclasses
from typing import Any, Self

import jax

from adapters._core.trees import Params, PyTree, States, as_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """One pytree with the whole state of a run. `Trainer.init` makes the first.

    Args:
        params: The module's weights, frozen ones included.
        states: The module's other state, such as BatchNorm statistics.
        opt_state: The optimizer's state; a dict by pattern if there are several optimizers.
        step: How many updates are done.
        rng: The run's key. It never changes: see `key`.
        ema_params: The moving average of `params`, under `ema=`. Without it, the weights to
            predict with, if the optimizer has such weights of its own.
        pending: Gradients that wait for their update, under `accumulate_steps=`.
        loss_scale: The loss scale, under `precision="float16"`.
        remainders: By path, what params that are held in 16 bits could not take of their updates.
        mean_weights: For weighted losses, the mean weight of the data, which scales the gradient.
    """

    params: Params
    states: States
    opt_state: PyTree
    step: jax.Array
    rng: jax.Array
    ema_params: Params = None
    pending: Any = None
    loss_scale: Any = None
    remainders: Any = dataclasses.field(default=None, kw_only=True)
    mean_weights: Any = dataclasses.field(default=None, kw_only=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: The new values, by field.
        """
        return dataclasses.replace(self, **changes)

    def key(self) -> jax.Array:
        """Return the key for the coming step: a function of the seed and the step alone."""
        key = jax.random.fold_in(as_key(self.rng), self.step)
        return key if self.pending is None else jax.random.fold_in(key, self.pending.batches)
