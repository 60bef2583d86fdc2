"""From what the user passed in `metrics=` to a `Measure`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from adapters._core.contract import OutputStates
from adapters._core.foreign import translated
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, Shapes, States, cast_like, static, strong, widen
from adapters._jaxpr.rewrite import either
from adapters._scoring.scorer import LossArguments, Scorer, all_weights
from adapters._scoring.terms import (
    NAMED_LOSSES,
    Measurable,
    Measure,
    Named,
    check_function,
    default_name,
    from_name,
    measure_of,
)
from adapters._scoring.weighting import SUM_OF_MEANS, BatchSums, Returned, Summed
from adapters.metrics import _accuracy, _auc, _counts, _regression
from adapters.metrics._base import BuiltInMean, Metric, means, require_weighting, weighted_sums

_ARRAYS = (
    *("y_true", "y_pred", "x", "sample_weight", "batch"),
    *("params", "ema_params", "grads", "rng", "step"),
)
_FIRST_CALL = {"states": None, "initializing": True}


def read_function(scorer: Scorer, offer: LossArguments) -> BatchSums:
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
        return BatchSums(weighted_sums(scorer, returned, offer), Summed(means))
    if refusal is not None:
        raise refusal
    return _with_own_state(scorer, offer)


def _with_own_state(scorer: Scorer, offer: LossArguments) -> BatchSums:
    raw, offer = offer, scorer.prepare({**offer, **_FIRST_CALL})[0]
    if all_weights(raw) is not None:
        shapes = jax.eval_shape(lambda: scorer.rehearse(offer))
        require_weighting(scorer, Returned(shapes, scorer.rehearse, offer, raw), raw)
    arrays = {n: offer[n] for n in _ARRAYS if n in offer and scorer.injector.receives(n)}
    return BatchSums(_Arguments(arrays, offer.get("training", False)), _OwnState(scorer))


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


class GradNorm(BuiltInMean):
    """The length of each batch's gradient, before any clipping, averaged over the batches."""

    def _values(self, grads: Params) -> jax.Array:
        return optax.tree.norm(widen(grads))


_NAMES: dict[Callable[..., Metric], str] = {
    _accuracy.Accuracy: "accuracy acc categorical_accuracy sparse_categorical_accuracy",
    _accuracy.BinaryAccuracy: "binary_accuracy",
    _accuracy.TopKAccuracy: (
        "top_k_accuracy top_k_categorical_accuracy sparse_top_k_categorical_accuracy"
    ),
    _accuracy.Perplexity: "perplexity",
    _counts.Precision: "precision",
    _counts.Recall: "recall",
    _counts.F1Score: "f1_score f1",
    _counts.ConfusionMatrix: "confusion_matrix",
    _auc.AUC: "auc roc_auc",
    functools.partial(_auc.AUC, curve="PR"): "pr_auc",
    functools.partial(_auc.AUC, curve="AP"): "average_precision",
    _regression.MeanAbsoluteError: "mean_absolute_error mae",
    _regression.MeanSquaredError: "mean_squared_error mse",
    _regression.RootMeanSquaredError: "root_mean_squared_error rmse",
    _regression.R2Score: "r2_score r2",
    _regression.CosineSimilarity: "cosine_similarity",
    GradNorm: "grad_norm",
}
_NAMED = {name: cls for cls, names in _NAMES.items() for name in names.split()}


def as_metric(given: Any) -> Measure[BatchSums]:
    """The metric that one string, function, loss or instance stands for."""
    if isinstance(given, str):
        return from_name("metric", given, NAMED_LOSSES | _NAMED, as_metric)
    given = translated("metric", given)
    if isinstance(given, Metric):
        return measure_of(given)
    if isinstance(given, Measurable):
        return _logged_only(measure_of(given), higher_is_better=given.weight < 0)  # type: ignore[attr-defined]
    check_function("metric", given)
    scorer = Scorer("metric", given, default_name(given))
    return Measure(scorer, functools.partial(read_function, scorer))


def _logged_only(loss: Measure[Named], higher_is_better: bool) -> Measure[BatchSums]:
    def read(offer: LossArguments) -> BatchSums:
        terms = loss.take(offer, differentiated=False).values()
        return BatchSums([term.for_logs() for term in terms], SUM_OF_MEANS, higher_is_better)

    return Measure(loss.scorer, read)
