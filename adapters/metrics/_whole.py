"""Metrics that the host works out: a function of all predictions, and the pace of a pass."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import noted, refuse
from adapters._core.trees import Array, PyTree, as_float, is_array, is_inexact
from adapters._scoring.labels import ALLOW
from adapters._scoring.scorer import LossArguments, Scorer, masked_weights, rows_of
from adapters._scoring.sums import Observed, OnHost
from adapters._scoring.terms import Measurable, Measure
from adapters._scoring.weighting import BatchSums, spread
from adapters.metrics._base import Metric


class _Gathered(NamedTuple):
    """What one batch leaves for `Whole`. `weights` has an axis for each axis of the positions."""

    y_true: PyTree
    y_pred: PyTree
    weights: Array
    has_nan: Array


class Whole(Metric):
    """A function of all the labels and predictions at once, such as one of scikit-learn's.

    It is called once for each validation or `evaluate`, and is left out of training.

    Args:
        fn: Called as `fn(y_true, y_pred)` with NumPy arrays of all the scored positions, end to
            end, and with `sample_weight=` if there are weights. It returns a number, an array, or
            a dict of those, which are logged as `name/key`.
        reduce: Runs on each batch's predictions on the device, so that the logits need not be
            kept: `lambda logits: logits.argmax(-1)`.
        name: Its key in the logs. By default, the function's name.
        higher_is_better: Tells callbacks which way is an improvement.
        method: Another method of the module that gives `y_pred`, such as one that generates text.
            `fn` then gets a whole row for each example, with any padding.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        reduce: Callable[[Any], Any] | None = None,
        *,
        name: str | None = None,
        higher_is_better: bool = True,
        method: str | None = None,
    ) -> None:
        Measurable.__init__(self, fn, name, fn)
        if not (reduce is None or callable(reduce)):
            raise TypeError(
                f"reduce must be a function such as lambda logits: logits.argmax(-1), got "
                f"{reduce!r}. Bind the options of {self.name} with functools.partial."
            )
        self._reduce, self._method, self.higher_is_better = reduce, method, higher_is_better

    def _measure(self) -> Measure[Any]:
        def of_method(y_true: PyTree, x: PyTree, params: PyTree, apply: Any) -> PyTree:
            return apply(params, x, method=self._method)

        outputs = of_method if self._method else lambda y_true, y_pred: y_pred
        scorer = Scorer("metric", outputs, self.name, None, per_output=True)
        return Measure(scorer, functools.partial(self._take, scorer), is_whole=True)

    def _take_by_hand(self, offer: LossArguments) -> Any:
        raise TypeError(f"{self._label} needs all the data at once. Call its function instead.")

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        scorer.require_labels(offer)
        outputs, rows = scorer.invoke(offer), rows_of(offer)
        y_pred = jax.tree.map(jnp.asarray, self._reduce(outputs) if self._reduce else outputs)
        y_true = _without_lone_axis(_without_lone_axis(offer["y_true"], outputs), y_pred)
        y_pred = _without_lone_axis(y_pred, y_true) if _shape(y_true)[-1:] != (1,) else y_pred
        shared = _shared_axes((y_true, y_pred))
        if shared[:1] != (rows,):
            raise ValueError(
                f"{scorer.label} needs a prediction for each of a batch's {rows} rows, but got the "
                f"shape {jax.tree.map(jnp.shape, y_pred)}. Let reduce keep the rows, as axis 0."
            )

        given = masked_weights(offer)
        weights = jnp.ones(rows) if given is None else as_float(given)
        # Positions go as far as class numbers or weights do. Beyond them lie classes or features.
        rank = len(_shape(y_true)) if _shape(outputs)[:-1] == _shape(y_true) else 1
        rank = max([rank, *(axis + 1 for axis, size in enumerate(weights.shape) if size > 1)])
        positions = shared[: 1 if self._method else max(rank, 1)]
        weights = weights.max(tuple(range(len(positions), weights.ndim)))
        weights = spread(scorer.label, weights, positions)

        has_nan = jnp.array(False)
        for leaf in filter(is_inexact, jax.tree.leaves(outputs)):  # An argmax would hide them.
            fits = leaf.shape[: weights.ndim] == positions
            has_nan |= (
                jnp.isnan(leaf) & (spread("", weights, leaf.shape) != 0 if fits else True)
            ).any()
        is_weighted, allow = offer["sample_weight"] is not None, offer[ALLOW]
        fold = OnHost(functools.partial(self._value, is_weighted, allow), bool(self._method))
        gathered = _Gathered(y_true, y_pred, weights, has_nan)
        return BatchSums((), fold, self.higher_is_better, gathered=gathered)

    def _value(self, is_weighted: bool, allow: Sequence[str], observed: Observed) -> Any:
        if not (calls := observed.gathered):
            return None
        counts = [call.weights != 0 for call in calls]
        if any(call.has_nan.any() for call in calls) or not any(map(np.any, counts)):
            return math.nan

        def joined(path: str, *parts: np.ndarray) -> np.ndarray:
            scored = [part[own] for part, own in zip(parts, counts, strict=True)]
            return _joined(scored, observed.fill(path, scored[0].dtype))

        y_true = jax.tree.map(functools.partial(joined, "y"), *(one.y_true for one in calls))
        y_pred = jax.tree.map(functools.partial(joined, "x/input_ids"), *(c.y_pred for c in calls))
        weights, options = joined("sample_weight", *(call.weights for call in calls)), {}
        if is_weighted and _takes_weights(self._f):
            options = {"sample_weight": weights}
        elif np.ptp(weights):
            fix = "Add a sample_weight argument to its function."
            refuse("unweighted", allow, f"{self._label} would ignore the given weights. {fix}")
        shapes = jax.tree.map(np.shape, (y_true, y_pred))
        note = f"{self._label} got y_true of shape {shapes[0]} and y_pred of shape {shapes[1]}."
        if self._reduce is None:
            note += " For class numbers, give Whole reduce=lambda logits: logits.argmax(-1)."
        with noted(note, Exception):
            result = self._f(y_true, y_pred, **options)
        leaves = jax.tree.leaves(result)
        if not leaves or any(np.asarray(leaf).dtype.kind not in "biuf" for leaf in leaves):
            raise TypeError(
                f"{self._label} returned a {type(result).__name__}, but must return a number, an "
                "array, or a dict of those."
            )
        return result


def _shape(tree: PyTree) -> tuple[int, ...]:
    return tree.shape if is_array(tree) else ()


def _without_lone_axis(own: PyTree, other: PyTree) -> PyTree:
    """Without a last axis of 1 that the other array lacks. NumPy would make (n, n) of the two."""
    shape, theirs = _shape(own), _shape(other)
    is_lone = len(shape) > 1 and shape[-1] == 1 and theirs[: len(shape) - 1] == shape[:-1]
    return own[..., 0] if is_lone and len(theirs) <= len(shape) and theirs != shape else own


def _shared_axes(tree: PyTree) -> tuple[int, ...]:
    """The leading axes on which all arrays agree."""
    each = zip(*(leaf.shape for leaf in jax.tree.leaves(tree)), strict=False)
    return tuple(own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, each))


def _joined(parts: list[np.ndarray], fill: float) -> np.ndarray:
    """End to end, with rows of different lengths padded to the longest."""
    longest = np.max([part.shape[1:] for part in parts], 0)

    def padded(part: np.ndarray) -> np.ndarray:
        more = [(0, 0), *((0, n) for n in longest - part.shape[1:])]
        return np.pad(part, more, constant_values=fill) if np.any(more) else part

    return np.concatenate(list(map(padded, parts)))


def _takes_weights(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind_partial(sample_weight=None)
    except (TypeError, ValueError):
        return False
    return True


class _ExamplesPerSecond(Metric, names="examples_per_second"):
    """The rows of all processes, over the time of their steps and of the waiting for them."""

    higher_is_better = True

    def __init__(self, *, name: str | None = None) -> None:
        Measurable.__init__(self, lambda: None, name, self)

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        return BatchSums((), OnHost(self._value), self.higher_is_better)

    def _value(self, observed: Observed) -> float:
        return observed.examples / (observed.seconds or math.nan)


class _InputWait(_ExamplesPerSecond, names="input_wait"):
    """The share of that time in which the device had no batch, from 0 to 1."""

    higher_is_better = False

    def _value(self, observed: Observed) -> float:
        return observed.waited / (observed.seconds or math.nan)
