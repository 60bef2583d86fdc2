"""What may stand in `metrics=` besides a `Metric`: a loss, or a function that may keep a state."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adapters._core.contract import OutputStates
from adapters._core.injection import name_of, without_partial
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, Shapes, States, cast_like, strong, widen
from adapters._jaxpr.rewrite import either
from adapters._scoring.returned import Returned
from adapters._scoring.scorer import DATA_ARGUMENTS, LossArguments, Scorer, masked_weights
from adapters._scoring.terms import Measure, resolve
from adapters._scoring.weighting import BatchSums
from adapters.metrics._base import (
    BuiltInMean,
    Mean,
    Metric,
    needs_whole,
    require_weighting,
    weighted_sums,
)

_ARRAYS = (*DATA_ARGUMENTS, "x", "batch", "params", "ema_params", "grads", "rng", "step")
_FIRST_CALL = {"states": None, "initializing": True}


def as_metric(given: Any) -> Measure[BatchSums]:
    """The metric that one name, function, loss or instance stands for."""
    if str(getattr(without_partial(given), "__module__", "")).startswith(("sklearn.", "scipy.")):
        raise needs_whole(name_of(given), "needs NumPy arrays")
    found: Any = resolve("metric", given, _Function)
    measure = found._measure()  # noqa: SLF001

    def of_loss(offer: LossArguments) -> BatchSums:
        terms = measure.take(offer, differentiated=False).values()
        return BatchSums.of(*terms, higher_is_better=found.weight < 0)

    return measure if isinstance(found, Metric) else Measure(measure.scorer, of_loss)


class _GradNorm(BuiltInMean, names="grad_norm"):
    """The length of each batch's gradient, before any clipping, averaged over the batches."""

    _label_kind = None

    def _values(self, grads: Params) -> jax.Array:
        return optax.tree.norm(widen(grads))


class _Function(Mean):
    """A function's running average, or its latest value if it returns `OutputStates`."""

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        first, failure = None, None
        if any(map(scorer.injector.asks, _FIRST_CALL)):
            # `states` may mean its own, which start as None, or the model's. Only a call can tell.
            try:
                first = jax.eval_shape(lambda: Returned.by(scorer, {**offer, **_FIRST_CALL}).values)
            except Exception as error:
                if scorer.injector.asks("initializing"):
                    raise
                failure = error
        if isinstance(first, OutputStates):
            return _with_own_state(scorer, offer)
        try:
            returned = Returned.by(scorer, {**offer, "initializing": False})
        except Exception as error:
            if failure is not None:
                error.add_note(
                    f"If {scorer.label} keeps its own state, it must accept states=None for "
                    f"the first batch, where it raised {failure!r}."
                )
            raise
        if not isinstance(returned.values, OutputStates):
            return BatchSums(weighted_sums(returned), self._fold())
        if failure is not None:
            raise failure
        return _with_own_state(scorer, offer)


def _with_own_state(scorer: Scorer, offer: LossArguments) -> BatchSums:
    prepared, _ = scorer.prepare({**offer, **_FIRST_CALL})
    if masked_weights(offer) is not None:
        shapes = jax.eval_shape(lambda: scorer.dry_run(prepared))
        require_weighting(Returned(scorer, offer, prepared, shapes))
    arrays = {n: prepared[n] for n in _ARRAYS if n in prepared and scorer.injector.receives(n)}
    return BatchSums(arrays, _OwnState(scorer, offer.get("training", False)))


class _Progress(NamedTuple):
    started: bool | jax.Array
    preds: PyTree
    states: States


@dataclasses.dataclass(frozen=True, eq=False)
class _OwnState:
    """The `Fold` that calls the function on each batch in turn, with the state that it returned."""

    scorer: Scorer
    training: bool

    def start(self, like: Shapes) -> _Progress:
        # A state that starts as the integer 0 may be a float from the next batch on.
        first = jax.eval_shape(self._first, like)
        later = jax.eval_shape(self._next, like, first.states)
        before, after = ({p: a.shape for p, a in by_path(s.states).items()} for s in (first, later))
        if before != after:
            raise ValueError(
                f"The states of {self.scorer.label} have shapes {before} after one batch and "
                f"{after} after two. Keep their structure and shapes: hold sums, not the rows."
            )
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), later)

    def merge(self, total: _Progress, measured: PyTree) -> _Progress:
        return either(
            total.started,
            lambda: cast_like(self._next(measured, total.states), total),
            lambda: cast_like(self._first(measured), total),
        )

    def finish(self, total: _Progress, like: Shapes) -> PyTree:
        return total.preds

    def _first(self, arguments: PyTree) -> _Progress:
        if self.scorer.injector.asks("initializing"):
            return self._next(arguments, self._next(arguments, None, initializing=True).states)
        return self._next(arguments, None)

    def _next(self, arguments: PyTree, states: States, initializing: bool = False) -> _Progress:
        own = {"states": states, "initializing": initializing, "training": self.training}
        output = self.scorer.invoke(arguments | own)
        if not isinstance(output, OutputStates):
            raise TypeError(
                f"{self.scorer.label} returned OutputStates, then a {type(output).__name__}. "
                "Return OutputStates(value, None, states) from every call."
            )
        return jax.tree.map(strong, _Progress(True, output.preds, output.states))
