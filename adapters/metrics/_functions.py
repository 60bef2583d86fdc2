"""A plain function in `metrics=`: averaged, or keeping its own state if it returns that."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.branching import either
from adapters._core.contract import OutputStates
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, Shapes, States, cast_like, static, strong
from adapters._scoring.readings import Reading, Summed
from adapters._scoring.returned import Returned
from adapters._scoring.scorer import Offer, Scorer, all_weights
from adapters.metrics._base import means, require_weighting, weighted_sums

_ARRAYS = (
    *("y_true", "y_pred", "x", "sample_weight", "batch"),
    *("params", "ema_params", "grads", "rng", "step"),
)
_FIRST_CALL = {"states": None, "initializing": True}


def read_function(scorer: Scorer, offer: Offer) -> Reading:
    """One batch's reading of a function's running average, or of its own latest figure."""
    injector, refusal = scorer.injector, None
    if any(map(injector.asks, _FIRST_CALL)):
        # `states` may mean its own, which start as None, or the model's. Only a call can tell.
        try:
            first = jax.eval_shape(lambda: scorer.call({**offer, **_FIRST_CALL}).values)
        except Exception as error:
            if injector.asks("initializing"):
                raise
            first, refusal = None, error
        if isinstance(first, OutputStates):
            return _with_own_state(scorer, offer)
    try:
        returned = scorer.call({**offer, "initializing": False})
    except Exception as error:
        if refusal is not None:
            error.add_note(
                f"If {scorer.label} keeps its own state, it must accept states=None for "
                f"the first batch, where it raised {refusal!r}."
            )
        raise
    if not isinstance(returned.values, OutputStates):
        return Reading(weighted_sums(scorer, returned, offer), Summed(means))
    if refusal is not None:
        raise refusal
    return _with_own_state(scorer, offer)


def _with_own_state(scorer: Scorer, offer: Offer) -> Reading:
    raw, offer = offer, scorer.prepare({**offer, **_FIRST_CALL})[0]
    if all_weights(raw) is not None:
        shapes = jax.eval_shape(lambda: scorer.rehearse(offer))
        require_weighting(scorer, Returned(shapes, scorer.rehearse, offer, raw), raw)
    arrays = {n: offer[n] for n in _ARRAYS if n in offer and scorer.injector.receives(n)}
    return Reading(_Arguments(arrays, offer.get("training", False)), _OwnState(scorer))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Arguments:
    arrays: dict[str, PyTree]
    training: bool = static()


class _Progress(NamedTuple):
    started: bool | jax.Array
    preds: PyTree
    states: States


class _OwnState:
    """The `Fold` that calls the function on each batch in turn, with the state that it returned."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer

    def start(self, like: Shapes) -> _Progress:
        # A state that starts as the integer 0 may be a float from the next batch on.
        first = jax.eval_shape(self._first, like)
        later = jax.eval_shape(self._next, like, first.states)
        before, after = (
            {path: leaf.shape for path, leaf in by_path(progress.states).items()}
            for progress in (first, later)
        )
        if before != after:
            raise ValueError(
                f"The states of {self._scorer.label} have shapes {before} after one batch and "
                f"{after} after two. Keep their structure and shapes: hold sums, not the rows."
            )
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), later)

    def merge(self, total: _Progress, measured: _Arguments) -> _Progress:
        return either(
            total.started,
            lambda: cast_like(self._next(measured, total.states), total),
            lambda: cast_like(self._first(measured), total),
        )

    def finish(self, total: _Progress, like: Shapes) -> PyTree:
        return total.preds

    def _first(self, arguments: _Arguments) -> _Progress:
        if self._scorer.injector.asks("initializing"):
            return self._next(arguments, self._next(arguments, None, initializing=True).states)
        return self._next(arguments, None)

    def _next(self, arguments: _Arguments, states: States, initializing: bool = False) -> _Progress:
        own = {"states": states, "initializing": initializing, "training": arguments.training}
        output = self._scorer.invoke(arguments.arrays | own)
        if not isinstance(output, OutputStates):
            raise TypeError(
                f"{self._scorer.label} returned OutputStates, then a {type(output).__name__}. "
                "Return OutputStates(figure, None, states) from every call."
            )
        return jax.tree.map(strong, _Progress(True, output.preds, output.states))
