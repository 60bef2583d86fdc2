"""An exponential moving average of the params, widened: 16 bits would round its moves away."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.trees import Params, cast_like, is_inexact
from adapters._step.state import TrainState

Decay = float | Callable[[jax.Array], Any] | None


def check(decay: Decay) -> None:
    """Raise unless this is None, a number from 0 up to 1, or a function that starts at one."""
    if decay is None:
        return
    with jax.ensure_compile_time_eval():
        first = float(decay(jnp.int32(0))) if callable(decay) else decay
    is_number = isinstance(first, numbers.Real) and not isinstance(first, bool)
    if not is_number or not 0 <= first <= 1 or decay == 1:
        raise ValueError(
            f"ema={first!r} is not a valid decay. Choose a number from 0 up to but not including "
            "1, such as 0.999, a function of the step that returns one, or None."
        )


def update(average: Params, params: Params, decay: Decay, step: jax.Array) -> Params:
    """Move the average towards the params that update number `step` gave."""
    if decay is None:
        return cast_like(params, average)
    rate = 1 - (decay(step) if callable(decay) else decay)

    def one(average: jax.Array, param: jax.Array) -> jax.Array:
        if not is_inexact(param):
            return param
        # A frozen weight keeps its bits, even an infinite one such as an attention mask.
        moved = jnp.where(param == average, average, average + rate * (param - average))
        return moved.astype(average.dtype)

    return jax.tree.map(one, average, params)


def for_inference(state: TrainState, use_ema: bool) -> Params:
    if use_ema and state.ema_params is not None:
        return cast_like(state.ema_params, state.params)
    return state.params
