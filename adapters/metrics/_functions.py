"""A plain function or a loss in `metrics=`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adapters._core.contract import OutputStates
from adapters._core.paths import by_path
from adapters._core.trees import cast_like, strong
from adapters._scoring.scorer import Offer
from adapters.metrics._base import Mean, without_basis

_ARRAYS = ("y_true", "y_pred", "x", "sample_weight", "params", "ema_params", "rng", "step")
_FIRST_CALL = {"states": None, "initializing": True}


class LossMetric(Mean):
    """A loss that is logged but not trained on."""

    def __init__(self, loss: Any) -> None:
        super().__init__(loss._f, name=loss.name, higher_is_better=loss.weight < 0)
        self._loss, self._task = loss, loss._task

    def _measure(self, offer: Offer) -> Any:
        return without_basis(self._loss._measure(offer, differentiated=False))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Arguments:
    arrays: dict[str, Any]
    training: bool = dataclasses.field(metadata={"static": True})


class _Progress(NamedTuple):
    started: Any
    preds: Any
    states: Any


class FunctionMetric(Mean):
    """A function's running average or, if it returns `OutputStates`, its latest `preds`.

    Only a call shows which it is, so `_additive` is settled by the first `_measure`.
    """

    def _measure(self, offer: Offer) -> Any:
        refusal = None
        if self._additive and any(map(self._injector.asks, _FIRST_CALL)):
            try:
                first = jax.eval_shape(lambda: self._call({**offer, **_FIRST_CALL}))
                self._additive = not isinstance(first, OutputStates)
            except Exception as error:  # It may want the model's states, which come next.
                if self._injector.asks("initializing"):
                    raise
                refusal = error
        if self._additive:
            try:
                values = self._call({**offer, "initializing": False})
            except Exception as error:
                if refusal is not None:
                    error.add_note(
                        f"If {self._label} keeps its own state, it must accept states=None for "
                        f"the first batch, where it raised {refusal!r}."
                    )
                raise
            if not isinstance(values, OutputStates):
                return self._average(values, offer)
            if refusal is not None:
                raise refusal
            self._additive = False
        self._require_weighting(offer)
        offer = self._prepare({**offer, **_FIRST_CALL})[0]
        wanted = [name for name in _ARRAYS if name in offer and self._injector.receives(name)]
        return _Arguments({name: offer[name] for name in wanted}, offer.get("training", False))

    def _rehearse(self, offer: Offer) -> Any:
        output = self._invoke(offer)
        if not isinstance(output, OutputStates):
            return output
        # The first call may return its starting values without reading the labels.
        return self._invoke({**offer, "states": output.states, "initializing": False})

    def _start(self, like: Any) -> Any:
        if self._additive:
            return super()._start(like)
        # A state that starts as the integer 0 may be a float from the next batch on.
        first = jax.eval_shape(self._first, like)
        later = jax.eval_shape(self._next, like, first.states)
        before, after = (
            {path: leaf.shape for path, leaf in by_path(progress.states).items()}
            for progress in (first, later)
        )
        if before != after:
            raise ValueError(
                f"The states of {self._label} have shapes {before} after one batch and {after} "
                "after two. Keep their structure and shapes fixed: hold sums, not the rows."
            )
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), later)

    def _merge(self, total: Any, measured: Any) -> Any:
        if self._additive:
            return super()._merge(total, measured)
        return jax.lax.cond(
            total.started,
            lambda: cast_like(self._next(measured, total.states), total),
            lambda: cast_like(self._first(measured), total),
        )

    def _finish(self, total: Any, like: Any) -> Any:
        return super()._finish(total, like) if self._additive else total.preds

    def _first(self, arguments: _Arguments) -> _Progress:
        if self._injector.asks("initializing"):
            return self._next(arguments, self._next(arguments, None, initializing=True).states)
        return self._next(arguments, None)

    def _next(self, arguments: _Arguments, states: Any, initializing: bool = False) -> _Progress:
        own = {"states": states, "initializing": initializing, "training": arguments.training}
        output = self._invoke(arguments.arrays | own)
        if not isinstance(output, OutputStates):
            raise TypeError(
                f"{self._label} returned OutputStates at first and then a {type(output).__name__}. "
                "Return OutputStates(figure, None, states) from every call."
            )
        return jax.tree.map(strong, _Progress(True, output.preds, output.states))
