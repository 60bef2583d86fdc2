"""All that training carries from one step to the next."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from adapters._core.trees import Params, PyTree, States, as_key

FIRST_SCALE, LOWEST_SCALE, _STEPS_BEFORE_GROWTH = 2**15, 2.0**-14, 2000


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


class LossScale(NamedTuple):
    """A factor that lifts small gradients into the range of float16."""

    factor: jax.Array
    good_steps: jax.Array

    def adjust(self, overflowed: jax.Array, grads: Params) -> "LossScale":
        """Halve after an overflow, and double after a long run without one.

        A gradient that is NaN for another reason halves it too. So that this cannot sink it, the
        run is shorter, below the first scale, the smaller the scaled gradients are.
        """
        sizes = [jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(grads)]
        largest = self.factor * jnp.array(sizes, float).max(initial=0)
        wait = jnp.where(self.factor < FIRST_SCALE, largest, jnp.inf)
        grow = ~overflowed & (self.good_steps + 1 >= jnp.minimum(wait, _STEPS_BEFORE_GROWTH))
        factor = jnp.where(overflowed, self.factor / 2, self.factor * (1 + grow))
        good_steps = jnp.where(overflowed | grow, 0, self.good_steps + 1)
        return LossScale(jnp.clip(factor, LOWEST_SCALE, 2.0**24), good_steps)
