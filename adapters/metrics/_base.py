"""The base class of metrics, and the running average of a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter, Call, OutputStates
from adapters._core.errors import refuse
from adapters._core.trees import Params, PyTree, States, shapes_of
from adapters._scoring.labels import ALLOW, MASK
from adapters._scoring.scorer import LossArguments, Scorer, with_arrays
from adapters._scoring.terms import Measurable
from adapters._scoring.weighting import (
    LABEL_MASK,
    LABELS,
    WEIGHT_MASK,
    WEIGHTS,
    BatchSums,
    Fold,
    Masked,
    Returned,
    Summed,
    Weighted,
    voided,
)


class Metric(Measurable, Adapter):
    """A figure over a whole data set, kept as sums on the device.

    Subclass it and write two methods. `sums` takes its arguments by name (`y_true`, `y_pred`,
    `sample_weight`, ...) and returns a pytree of one batch's sums. `result` turns the totals of
    that pytree into the figure; it is given JAX arrays inside a step, and float64 NumPy arrays
    for the logs.

    A metric is also an adapter: `apply(...)(y_true=..., y_pred=...)` adds a batch to `states`
    and gives the running figure as `preds`.

    Args:
        name: Its key in the logs. By default, the class's name in snake case.
        higher_is_better: Tells callbacks which way is an improvement; also a class attribute.
    """

    _kind = "metric"
    _decides = False  # Whether it compares predictions, which would turn a NaN into an answer.
    higher_is_better: bool | None = None
    sums: Callable[..., Any]
    result: Callable[..., Any]

    def __init__(self, *, name: str | None = None, higher_is_better: bool | None = None) -> None:
        if not (hasattr(self, "sums") and hasattr(self, "result")):
            raise TypeError(
                f"{type(self).__name__} needs the methods sums(self, y_true, y_pred, ...) and "
                "result(self, sums). To average a function, use adapters.metrics.Mean(function)."
            )
        super().__init__(self.sums, name, self)
        if higher_is_better is not None:
            self.higher_is_better = higher_is_better

    def init(self, rng: jax.Array) -> Call:
        def call(*labels_and_preds: Any, **offer: Any) -> OutputStates:
            reading = self._read(labels_and_preds, {"training": False, "rng": rng} | offer)
            start = reading.fold.start(shapes_of(reading.measured))
            return OutputStates(reading.value(), None, jax.tree.map(jnp.asarray, start))

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*labels_and_preds: Any, **offer: Any) -> OutputStates:
            reading = self._read(labels_and_preds, {"training": training, "rng": rng} | offer)
            total = voided(reading.fold.merge(states, reading.measured), reading.void)
            return OutputStates(reading.fold.finish(total, reading.measured), None, total)

        return call

    def _read(self, labels_and_preds: tuple[Any, ...], offer: dict[str, Any]) -> BatchSums:
        named = dict(zip(("y_true", "y_pred"), labels_and_preds, strict=False))
        return self._measure().take(with_arrays({"sample_weight": None} | named | offer))

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        void = scorer.has_nan(offer) if self._decides else None
        return BatchSums(self._batch_sums(scorer, offer), self._fold(), self.higher_is_better, void)

    def _fold(self) -> Fold:
        return Summed(self.result)

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> PyTree:
        if (sums := (returned := scorer.call(offer)).values) is None:
            raise TypeError(f"The sums method of {self._label} returned None, not a batch's sums.")
        require_weighting(scorer, returned, offer)
        return jax.tree.map(jnp.asarray, sums)


class Mean(Metric):
    """The running weighted average of a function; what a plain function in `metrics=` becomes.

    Args:
        fn: Takes its arguments by name, and returns one value per row or element, the batch's
            mean, or a pytree of those, whose leaves are logged as `name/path`.
        name: Its key in the logs. By default, the function's name.
        higher_is_better: Tells callbacks which way is an improvement.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        higher_is_better: bool | None = None,
    ) -> None:
        Measurable.__init__(self, fn, name, fn)
        if higher_is_better is not None:
            self.higher_is_better = higher_is_better

    def result(self, sums: PyTree) -> PyTree:
        return means(sums)

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> PyTree:
        return weighted_sums(scorer, scorer.call(offer), offer)


class BuiltInMean(Mean):
    """The running average of the method `_values`."""

    _values: Callable[..., Any]

    def __init__(self, *, name: str | None = None) -> None:
        Measurable.__init__(self, self._values, name, self)


def weighted_sums(scorer: Scorer, returned: Returned, offer: LossArguments) -> PyTree:
    """The `Weighted` sums of each array that a metric's function returned."""
    if (values := returned.values) is None:
        raise TypeError(f"{scorer.label} returned None, but a metric must return its values.")
    if isinstance(values, OutputStates):
        raise TypeError(
            f"{scorer.label} returned OutputStates, which Mean cannot average. "
            "Pass the function itself in metrics=, and it keeps its own state."
        )

    def one(leaf: PyTree) -> Weighted:
        mask, shape = offer.get(MASK), jnp.shape(leaf[0] if isinstance(leaf, Masked) else leaf)
        misses_mask = mask is not None and shape[: mask.ndim] != mask.shape
        can_tell = misses_mask and not scorer.label_kind and returned.is_traceable
        if can_tell and returned.sources(leaf) & LABELS:
            _require_masking(scorer, returned, leaf, offer)
        return scorer.weigh(returned, leaf, offer, differentiated=False).for_logs()

    return jax.tree.map(one, values, is_leaf=lambda node: isinstance(node, Masked))


def means(sums: PyTree) -> PyTree:
    """The figures, from totals of what `weighted_sums` gave."""
    return jax.tree.map(Weighted.mean, sums, is_leaf=lambda node: isinstance(node, Weighted))


def require_weighting(scorer: Scorer, returned: Returned, offer: LossArguments) -> None:
    """Refuse a function that does its own summing, if it leaves out the weights or the mask."""
    if scorer.injector.asks("sample_weight"):
        return
    if offer.get(MASK) is not None:
        _require_masking(scorer, returned, returned.values, offer)
    reads_rows = scorer.sees_data or scorer.injector.asks("y_pred")
    if offer.get("sample_weight") is None or not reads_rows:
        return
    if not scorer.use_of_weights(returned, returned.values, offer):
        refuse(
            "unweighted",
            offer.get(ALLOW, ()),
            f"{scorer.label} reads the data but would ignore the given weights. "
            "Add a sample_weight argument to it.",
        )


def _require_masking(
    scorer: Scorer, returned: Returned, values: PyTree, offer: LossArguments
) -> None:
    if not (
        returned.is_traceable and returned.sources(values) & (WEIGHTS | WEIGHT_MASK | LABEL_MASK)
    ):
        refuse(
            "unweighted",
            offer.get(ALLOW, ()),
            f"{scorer.label} would count the positions that are masked, or whose label the loss "
            "ignores. Add a sample_weight argument to it, which is 0 there, or make it a function "
            "that returns one value for each position.",
        )
