"""The base class of metrics, and the running average of a function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter, Call, OutputStates
from adapters._core.trees import Params, PyTree, States, shapes_of
from adapters._scoring.labels import MASK, LabelKind
from adapters._scoring.returned import LABEL_MASK, LABELS, WEIGHT_MASK, WEIGHTS, Returned
from adapters._scoring.scorer import LossArguments, Scorer
from adapters._scoring.sums import Fold, Summed
from adapters._scoring.terms import Measurable
from adapters._scoring.weighting import BatchSums, Masked, Weighted


class Metric(Measurable, Adapter):
    """A value over a whole data set, kept as sums on the device.

    Subclass it and write two methods. `sums` takes its arguments by name (`y_true`, `y_pred`,
    `sample_weight`, ...) and returns a pytree of one batch's sums. `result` turns the totals of
    that pytree into the value; it is given JAX arrays inside a step, and float64 NumPy arrays
    for the logs.

    A metric is also an adapter: `apply(...)(y_true=..., y_pred=...)` adds a batch to `states`
    and gives the running value as `preds`.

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
            sums = self._read(labels_and_preds, {"training": False, "rng": rng} | offer)
            start = sums.fold.start(shapes_of(sums.measured))
            return OutputStates(sums.value(), None, jax.tree.map(jnp.asarray, start))

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*labels_and_preds: Any, **offer: Any) -> OutputStates:
            sums = self._read(labels_and_preds, {"training": training, "rng": rng} | offer)
            total = sums.voided(sums.fold.merge(states, sums.measured))
            return OutputStates(sums.fold.finish(total, sums.measured), None, total)

        return call

    def _read(self, labels_and_preds: tuple[Any, ...], offer: dict[str, Any]) -> BatchSums:
        named = dict(zip(("y_true", "y_pred"), labels_and_preds, strict=False))
        return self._take_by_hand({"sample_weight": None} | named | offer)

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        void = _has_nan(*scorer.counted(offer)) if self._decides else None
        return BatchSums(self._batch_sums(scorer, offer), self._fold(), self.higher_is_better, void)

    def _fold(self) -> Fold:
        return Summed(self.result)

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> PyTree:
        if (returned := Returned.by(scorer, offer)).values is None:
            raise TypeError(f"The sums method of {self._label} returned None, not a batch's sums.")
        require_weighting(returned)
        return jax.tree.map(jnp.asarray, returned.values)


class Mean(Metric):
    """The running weighted average of a function; what a plain function in `metrics=` becomes.

    Args:
        fn: Takes its arguments by name, and returns one value per row or element, the batch's
            mean, or a pytree of those, whose leaves are logged as `name/path`.
        name: Its key in the logs. By default, the function's name.
        higher_is_better: Tells callbacks which way is an improvement.
    """

    def __init__(
        self, fn: Callable, *, name: str | None = None, higher_is_better: bool | None = None
    ) -> None:
        Measurable.__init__(self, fn, name, fn)
        if higher_is_better is not None:
            self.higher_is_better = higher_is_better

    def result(self, sums: PyTree) -> PyTree:
        return jax.tree.map(Weighted.mean, sums, is_leaf=lambda node: isinstance(node, Weighted))

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> PyTree:
        return weighted_sums(Returned.by(scorer, offer))


class BuiltInMean(Mean):
    """The running average of the method `_values`."""

    _label_kind: Any = LabelKind()
    _values: Callable[..., Any]

    def __init__(self, *, name: str | None = None) -> None:
        Measurable.__init__(self, self._values, name, self)


class Counting(Metric):
    """A built-in metric whose `sums` is given one weight for each label, 0 for an ignored one."""

    def _batch_sums(self, scorer: Scorer, offer: LossArguments) -> Any:
        return self.sums(*scorer.counted(offer))


def weighted_sums(returned: Returned) -> PyTree:
    """The `Weighted` sums of each array that a metric's function returned."""
    scorer, values, mask = returned.scorer, returned.values, returned.offer.get(MASK)
    if values is None:
        raise TypeError(f"{scorer.label} returned None, but a metric must return its values.")
    if isinstance(values, OutputStates):
        raise TypeError(
            f"{scorer.label} returned OutputStates, which Mean cannot average. "
            "Pass the function itself in metrics=, and it keeps its own state."
        )

    def one(leaf: PyTree) -> Weighted:
        shape = jnp.shape(leaf.values if isinstance(leaf, Masked) else leaf)
        misses_mask = mask is not None and shape[: mask.ndim] != mask.shape
        can_tell = misses_mask and not scorer.label_kind and returned.is_traceable
        if can_tell and returned.sources(leaf) & LABELS:
            _require_masking(returned, leaf)
        if not isinstance(leaf, Masked) and returned.is_of_host(leaf):
            raise needs_whole(scorer.name, "scores each batch as a whole on the host")
        return returned.weigh(leaf).for_logs()

    return jax.tree.map(one, values, is_leaf=lambda node: isinstance(node, Masked))


def needs_whole(name: str, fault: str) -> TypeError:
    function = "fn" if name == "lambda" else name
    return TypeError(
        f"metric {name!r} {fault}, but a function in metrics= runs on the device, and its values "
        f"are averaged over the batches. To call it once, on NumPy arrays of all the data, pass "
        f"adapters.metrics.Whole({function}), with reduce=lambda logits: logits.argmax(-1) if it "
        "takes class numbers. Or return one value for each row, computed with jax.numpy."
    )


def require_weighting(returned: Returned) -> None:
    """Refuse a function that does its own summing, if it leaves out the weights or the mask."""
    scorer, offer = returned.scorer, returned.offer
    if scorer.injector.asks("sample_weight"):
        return
    if offer.get(MASK) is not None:
        _require_masking(returned, returned.values)
    reads_rows = scorer.sees_data or scorer.injector.asks("y_pred")
    is_weighted = reads_rows and offer.get("sample_weight") is not None
    if is_weighted and not returned.use_of_weights(returned.values):
        returned.refuse_unweighted(
            "reads the data but would ignore the given weights. Add a sample_weight argument to it."
        )


def _require_masking(returned: Returned, values: PyTree) -> None:
    sources = returned.sources(values) if returned.is_traceable else 0
    if not sources & (WEIGHTS | WEIGHT_MASK | LABEL_MASK):
        returned.refuse_unweighted(
            "would count the positions that are masked, or whose label the loss ignores. Add a "
            "sample_weight argument to it, which is 0 there, or make it a function that returns "
            "one value for each position."
        )


def _has_nan(y_true: jax.Array, y_pred: jax.Array, weights: jax.Array) -> jax.Array:
    """Whether a prediction that counts is NaN."""
    nan = jnp.isnan(y_pred).any(-1) if y_pred.ndim > y_true.ndim else jnp.isnan(y_pred)
    return (nan & (weights != 0)).any()
