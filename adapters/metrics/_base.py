"""The base class of metrics, and the running average of a function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter, OutputStates
from adapters._core.trees import shapes_of
from adapters._scoring import sums as running
from adapters._scoring.scorer import Offer, Scorer, with_arrays
from adapters._scoring.weighting import Masked, Weighted


class Metric(Scorer, Adapter):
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
    _additive = True
    """False in a subclass that folds batches in its own way, with the last three methods."""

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

    def init(self, rng: jax.Array) -> Callable[..., OutputStates]:
        def call(*labels_and_preds: Any, **offer: Any) -> OutputStates:
            offer = {"training": False, "rng": rng} | _named(labels_and_preds, offer)
            measured = self._measure(offer)
            start = jax.tree.map(jnp.asarray, self._start(shapes_of(measured)))
            return OutputStates(self._batch_value(measured), None, start)

        return call

    def apply(
        self, params: Any, states: Any, training: bool, rng: jax.Array
    ) -> Callable[..., OutputStates]:
        def call(*labels_and_preds: Any, **offer: Any) -> OutputStates:
            offer = {"training": training, "rng": rng} | _named(labels_and_preds, offer)
            measured = self._measure(offer)
            total = self._merge(states, measured)
            return OutputStates(self._finish(total, measured), None, total)

        return call

    def _measure(self, offer: Offer) -> Any:
        """What one batch contributes: a pytree of arrays."""
        self._require_weighting(offer)
        sums = self._invoke(self._prepare(offer)[0])
        if sums is None:
            raise TypeError(f"The sums method of {self._label} returned None, not a batch's sums.")
        return jax.tree.map(jnp.asarray, sums)

    def _require_weighting(self, offer: Offer) -> None:
        weighted = offer.get("sample_weight") is not None
        if weighted and self._injector.asks("y_true") and not self._injector.asks("sample_weight"):
            raise ValueError(
                f"{self._label} reads the labels but would ignore the given weights. "
                "Add a sample_weight argument to it."
            )

    def _batch_value(self, measured: Any) -> Any:
        """The figure for one batch alone."""
        if self._additive:
            return self.result(measured)
        return self._finish(self._merge(self._start(shapes_of(measured)), measured), measured)

    def _start(self, like: Any) -> Any:
        """The total before any batch, from the shapes of a contribution."""
        return running.zeros(like)

    def _merge(self, total: Any, measured: Any) -> Any:
        """The total after one more batch."""
        return running.add(total, measured)

    def _finish(self, total: Any, like: Any) -> Any:
        """The figure, from a total of JAX arrays or of NumPy arrays."""
        return self.result(running.read(total, like))


def _named(labels_and_preds: tuple[Any, ...], offer: dict[str, Any]) -> dict[str, Any]:
    named = dict(zip(("y_true", "y_pred"), labels_and_preds, strict=False))
    return with_arrays({"sample_weight": None} | named | offer)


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
        Scorer.__init__(self, fn, name, fn)
        if higher_is_better is not None:
            self.higher_is_better = higher_is_better

    def result(self, sums: Any) -> Any:
        return jax.tree.map(Weighted.mean, sums, is_leaf=lambda node: isinstance(node, Weighted))

    def _measure(self, offer: Offer) -> Any:
        return self._average(self._call(offer), offer)

    def _average(self, values: Any, offer: Offer) -> Any:
        if values is None:
            raise TypeError(f"{self._label} returned None, but a metric must return its values.")
        if isinstance(values, OutputStates):
            raise TypeError(
                f"{self._label} returned OutputStates, which Mean cannot average. "
                "Pass the function itself in metrics=, and it keeps its own state."
            )
        return jax.tree.map(
            lambda leaf: without_basis(self._weigh(leaf, offer, differentiated=False)),
            values,
            is_leaf=lambda node: isinstance(node, Masked),
        )


def without_basis(sums: Weighted) -> Weighted:
    """The same sums, in a pytree structure that is the same for every batch."""
    return Weighted(sums.total, sums.weight)


class BuiltInMean(Mean):
    """The running average of the method `_values`."""

    _values: Callable[..., Any]

    def __init__(self, *, name: str | None = None) -> None:
        Scorer.__init__(self, self._values, name, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reading:
    """What one batch contributes to one metric."""

    measured: Any
    metric: Metric = dataclasses.field(metadata={"static": True})
