"""The function of a loss or metric: called by injection, on labels that fit, then weighted."""

import copy
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.added import suspended
from adapters._core.batch import Batch, count_rows
from adapters._core.call_config import SCORER_NAMES, CallConfig
from adapters._core.contract import OutputStates
from adapters._core.errors import refuse
from adapters._core.injection import Injector, without_partial
from adapters._core.module_for_loss import FirstCall, ModuleForLoss
from adapters._core.trees import PyTree, is_array
from adapters._scoring import weighting
from adapters._scoring.labels import (
    ADDED,
    ALLOW,
    IGNORED,
    LOSSES,
    MASK,
    OUTPUTS,
    Binary,
    Classes,
    LabelKind,
    Signs,
    aligned_labels,
    masked_weights,
    unbroadcast,
)
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import DATA, NORMALIZED, WEIGHT_MASK, WEIGHTS, Returned

_LABELS = ("labels", "targets", "log_targets")
_KINDS: dict[str, LabelKind] = {
    name: kind
    for names, kind in {
        "softmax_cross_entropy_with_integer_labels": Classes(from_logits=True, form="numbers_only"),
        "multiclass_hinge_loss multiclass_perceptron_loss": Classes(form="numbers_only"),
        "multiclass_sparsemax_loss": Classes(form="numbers_only"),
        "softmax_cross_entropy safe_softmax_cross_entropy": Classes(from_logits=True, form="rows"),
        "poly_loss_cross_entropy": Classes(from_logits=True, form="rows"),
        "sigmoid_binary_cross_entropy sigmoid_focal_loss": Binary(from_logits=True),
        "sparsemax_loss": Binary(),
        "hinge_loss perceptron_loss": Signs(),
        "squared_error l2_loss huber_loss log_cosh cosine_similarity": LabelKind(),
        "cosine_distance kl_divergence kl_divergence_with_log_targets": LabelKind(),
        "convex_kl_divergence generalized_kl_divergence": LabelKind(),
    }.items()
    for name in names.split()
}


def recognise(f: Callable[..., Any]) -> tuple[Callable[..., Any], LabelKind | None]:
    """An Optax loss as `f(y_true, y_pred)`, with its kind of label. Others stay as they are."""
    inner = without_partial(f)
    if not str(getattr(inner, "__module__", "")).startswith("optax.losses"):
        return f, None
    parameters = inspect.signature(f).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(positional) < 2 or positional[1] not in _LABELS:
        return f, None

    def loss(y_true: PyTree, y_pred: PyTree) -> Any:
        return f(y_pred, y_true)

    loss.__module__ = inner.__module__  # The trainer gives Optax's losses one output at a time.
    kind = _KINDS.get(inner.__name__)
    if isinstance(kind, Classes) and "axis" in parameters and parameters["axis"].default != -1:
        kind = None
    return loss, kind


LossArguments = Mapping[str, Any]
"""What a loss or metric may ask for, by name."""


def rows_of(offer: LossArguments) -> int:
    """The number of rows on offer. A loss that is called by hand may have only predictions."""
    return count_rows(Batch((offer.get("x"), offer.get("y_pred")), offer.get("y_true")))


def with_arrays(offer: LossArguments) -> dict[str, Any]:
    """An offer made by hand, with arrays in place of lists of numbers."""

    def convert(name: str, value: Any) -> Any:
        numbers = isinstance(value, list) and not any(map(is_array, jax.tree.leaves(value)))
        data = name in ("y_true", "y_pred", "sample_weight")
        return jnp.asarray(value) if numbers and data else value

    return {name: convert(name, value) for name, value in offer.items()}


class Scorer:
    """The function of one loss or metric, with what its signature and origin tell.

    Attributes:
        kind: "loss" or "metric".
        label: How errors refer to it, such as "loss 'huber'".
        wants_arrays: Whether it scores one output at a time, as ours, Optax's and Keras's do.
        borrows: Whether it asks for the module itself.
        sees_weights: Whether it is given `sample_weight`, on its own or in `batch`.
        sees_data: Likewise for the inputs or the labels.
        reads_gradients: Whether it asks for `grads`, which only a training step has.
    """

    def __init__(
        self,
        kind: str,
        f: Callable[..., Any],
        name: str,
        label_kind: LabelKind | None = None,
        per_output: bool = False,
    ) -> None:
        self.kind, self.name, self.label = kind, name, f"{kind} {name!r}"
        self._f, known = recognise(f)
        self.label_kind = known or label_kind
        arguments = Injector(self._f, self.label).named
        required = [own for own, p in arguments.items() if p.default is p.empty]
        spelled = {own: SCORER_NAMES[own] for own in required if own in SCORER_NAMES}
        self.injector = Injector(self._f, self.label, CallConfig(inject=spelled), fill_kwargs=True)
        self.borrows, self.reads_gradients = (n in spelled.values() for n in ("module", "grads"))
        unasked = {"module", "batch", "grads"}.difference(spelled.values())
        self._withheld = unasked if self.injector.takes_kwargs else unasked & arguments.keys()
        self._withheld |= {OUTPUTS, MASK, IGNORED, ADDED, ALLOW, LOSSES}
        self._checks_labels = True
        has_batch = "batch" in spelled.values()
        self.sees_weights = has_batch or self.injector.receives("sample_weight")
        self.sees_data = has_batch or any(map(self.injector.receives, ("x", "y_true")))
        home = str(getattr(getattr(self._f, "func", self._f), "__module__", ""))
        familiar = per_output or self.label_kind is not None or home.startswith("optax")
        self.wants_arrays = familiar and self.injector.asks("y_pred")

    @property
    def ignore_label(self) -> int | None:
        return self.label_kind.ignore_label if self.label_kind else None

    @functools.cached_property
    def for_masked(self) -> "Scorer":
        """A copy that checks no labels, for an output whose mask the host cannot see."""
        other = copy.copy(self)
        other._checks_labels = False  # noqa: SLF001
        return other

    def check_labels(self, y_true: np.ndarray, y_pred: jax.ShapeDtypeStruct) -> None:
        """Raise if these labels cannot be right. Runs on the host, outside the compiled step.

        `y_true` holds any number of rows, so only the rank and the last axis of `y_pred` apply.
        """
        kind = self.label_kind if self._checks_labels else None
        if kind and is_array(y_true) and y_true.size and hasattr(y_pred, "shape"):
            kind.check(self.label, np.asarray(y_true), y_pred)

    def prepare(self, offer: LossArguments) -> tuple[dict[str, Any], jax.Array | None]:
        """The offer as the function needs it, and a mask of the labels that count, or None."""
        offer, mask = dict(offer), None
        if offer.get("y_true") is None and self.injector.requires("y_true"):
            raise ValueError(
                f"{self.label} needs labels, but the data has none. "
                "Pass y, batches of the form (x, y), or the labels' key in a dict, as y='target'."
            )
        if offer.get(MASK) is not None:
            offer["sample_weight"] = masked_weights(offer, offer["y_pred"].shape)
        if offer.get("sample_weight") is None and self.injector.requires("sample_weight"):
            offer["sample_weight"] = jnp.ones(rows_of(offer))
        if self.label_kind is not None:
            data = (offer.get(name) for name in ("y_true", "y_pred", "sample_weight"))
            offer["y_true"], offer["y_pred"], mask = self.label_kind.prepare(self.label, *data)
        elif self.injector.receives("y_true"):
            offer["y_true"] = weighting.without_idle_nans(
                offer.get("y_true"), offer.get("sample_weight")
            )
            if self.injector.receives("y_pred"):
                offer["y_true"] = aligned_labels(self.rehearse, offer, rows_of(offer))
            elif self.borrows and isinstance(offer.get("module"), ModuleForLoss):
                offer["y_true"] = unbroadcast(self.rehearse, offer, rows_of(offer))
        return offer, mask

    def call(self, offer: LossArguments) -> Returned:
        """The function's values, which are yet to be weighted."""
        prepared, mask = self.prepare(offer)
        values = self.invoke(prepared)
        if mask is not None:
            values = weighting.Masked(values, mask)
        return Returned(values, self.rehearse, prepared, offer)

    def has_nan(self, offer: LossArguments) -> jax.Array:
        """For a function with a `label_kind`: whether a prediction that counts is NaN."""
        prepared, mask = self.prepare(offer)
        nan = jnp.isnan(prepared["y_pred"])
        nan = nan.any(-1) if nan.ndim > prepared["y_true"].ndim else nan
        weights = weighting.tallies(self.label, masked_weights(offer, nan.shape), mask, nan.shape)
        return (nan & (weights != 0)).any()

    def invoke(self, offer: LossArguments) -> PyTree:
        """Call the function with what it asks of an offer that `prepare` gave."""

        def call(own: LossArguments) -> PyTree:
            given = {name: value for name, value in offer.items() if name not in self._withheld}
            args, kwargs = self.injector.bind((), {}, {**given, **own})
            result = self._f(*args, **kwargs)
            # A transform around the module would sort the terms of a plain dict.
            return OrderedDict(result) if own and type(result) is dict else result

        lender = offer.get("module") if self.borrows else None
        return lender.lend(call) if isinstance(lender, ModuleForLoss | FirstCall) else call({})

    def rehearse(self, offer: LossArguments) -> PyTree:
        """Run all that the function does with the labels, for a trace to look at."""
        if isinstance(lender := offer.get("module"), ModuleForLoss):
            offer = {**offer, "module": lender.on_trial()}
        with suspended():
            output = self.invoke(offer)
            if not isinstance(output, OutputStates):
                return output
            # A metric with its own state may return its starting values and not read the labels.
            return self.invoke({**offer, "states": output.states, "initializing": False})

    def use_of_weights(self, returned: Returned, values: PyTree, offer: LossArguments) -> int:
        """How the function has itself applied the weights to these of its values, as bits."""
        if not self.sees_weights or all_weights(offer) is None:
            return 0
        if returned.is_traceable:
            return returned.sources(values) & (WEIGHTS | WEIGHT_MASK | NORMALIZED)
        is_mean = self.injector.asks("sample_weight") and not jnp.ndim(values)
        return WEIGHTS | NORMALIZED if is_mean else 0

    def weigh(
        self, returned: Returned, values: PyTree, offer: LossArguments, *, differentiated: bool
    ) -> weighting.Weighted:
        """Apply the weighting rule, once, to one array of what the function `returned`."""
        shape = jnp.shape(values.values if isinstance(values, weighting.Masked) else values)
        weights, rows = masked_weights(offer, shape), rows_of(offer)
        has_labels = offer.get("y_true") is not None and self.injector.receives("y_true")
        if has_labels and shape[:1] != (rows,) and shape not in ((), (1,)):
            raise ValueError(
                f"{self.label} returned shape {shape} for a batch of {rows} rows. "
                "Return one value per row, one per element with rows first, or a scalar."
            )
        fits = weighting.takes_weights(weights, shape, rows)
        use = self.use_of_weights(returned, values, offer)
        if use & NORMALIZED and (fits or not shape) and is_array(given := all_weights(offer)):
            given = given if use & WEIGHTS else given != 0
            return weighting.weigh_mean(values, rows, given, differentiated=differentiated)
        if use and not fits:  # It has dealt with the weights in a way of its own.
            return weighting.weigh_mean(values, rows)
        if use & WEIGHTS:
            values = ratio(values, weighting.spread(self.label, weights, shape))
        if has_labels and shape[:1] == (rows,):
            return weighting.weigh(self.label, values, weights, differentiated=differentiated)
        if weights is not None and not fits:
            self.require_penalty(returned, values, offer)
        elif has_labels and weights is None:
            return weighting.weigh_mean(values, rows)
        return weighting.weigh_unlabelled(
            self.label, values, rows, weights, differentiated=differentiated
        )

    def require_penalty(self, returned: Returned, values: PyTree, offer: LossArguments) -> None:
        """Refuse values that the weights cannot be applied to, if they score the data."""
        if self.sees_data and (not returned.is_traceable or returned.sources(values) & DATA):
            shape = f"values of shape {jnp.shape(values)}" if jnp.ndim(values) else "a scalar"
            refuse(
                "unweighted",
                offer.get(ALLOW, ()),
                f"{self.label} returns {shape}, to which weights of shape "
                f"{jax.tree.map(jnp.shape, all_weights(offer))} cannot be applied, so they would "
                "be ignored. Return one value for each weight: leave out the mean, or slice the "
                "weights as the values are sliced. Or take a sample_weight argument, and return "
                "the weighted mean.",
            )


def all_weights(offer: LossArguments) -> PyTree:
    """The weights that a function gets as `sample_weight`, with 0 where its output is masked."""
    return masked_weights(offer, getattr(offer.get("y_pred"), "shape", ()))
