"""The function of a loss or metric: called by injection, on labels that fit it."""

import copy
import inspect
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.added import suspended
from adapters._core.batch import Batch, count_rows
from adapters._core.call_config import SCORER_NAMES, CallConfig
from adapters._core.compat import cached_property
from adapters._core.contract import OutputStates
from adapters._core.injection import Injector, without_partial
from adapters._core.trees import PyTree, is_array, is_float
from adapters._jaxpr.analysis import equations, shape_of
from adapters._scoring.labels import MASK, Binary, Classes, Decisions, LabelKind, Signs
from adapters._scoring.module_for_loss import FirstCall, ModuleForLoss
from adapters._scoring.weighting import count_dtype, spread, weights_fit

LossArguments = Mapping[str, Any]
"""What is on offer to a loss or metric, by name. Those in angle brackets are the step's own."""

DATA_ARGUMENTS = ("y_true", "y_pred", "sample_weight")
_TRIAL_ROWS = 1013  # No other axis is likely to be this long, so n by n is not rows by classes.
_BUILT_IN = ("adapters.losses._builtin", "adapters.metrics._builtin")
_OPTAX_KINDS = {
    "softmax_cross_entropy_with_integer_labels": Classes(from_logits=True, form="numbers_only"),
    "multiclass_hinge_loss multiclass_perceptron_loss": Classes(form="numbers_only"),
    "multiclass_sparsemax_loss": Classes(form="numbers_only"),
    "softmax_cross_entropy safe_softmax_cross_entropy": Classes(from_logits=True, form="rows"),
    "poly_loss_cross_entropy": Classes(from_logits=True, form="rows"),
    "sigmoid_binary_cross_entropy sigmoid_focal_loss": Binary(from_logits=True),
    "sparsemax_loss": Binary(),
    "hinge_loss perceptron_loss": Signs(),
    "squared_error l2_loss huber_loss log_cosh cosine_similarity cosine_distance": LabelKind(),
    "kl_divergence kl_divergence_with_log_targets": LabelKind(),
    "convex_kl_divergence generalized_kl_divergence": LabelKind(),
}


class Scorer:
    """The function of one loss or metric, with what its signature and origin tell.

    Attributes:
        label: How errors refer to it, such as "loss 'huber'".
        wants_arrays: Whether it scores one output at a time, as ours, Optax's and Keras's do.
        sees_weights: Whether it is given `sample_weight`, on its own or in `batch`.
        sees_data: Likewise for the inputs or the labels.
        reads_gradients: Whether it asks for `grads`, which only a training step has.
        is_by_position: Whether it is known to score each row of class scores on its own.
    """

    def __init__(
        self, kind: str, f: Any, name: str, label_kind: LabelKind | None, per_output: bool
    ) -> None:
        self.kind, self.name, self.label = kind, name, f"{kind} {name!r}"
        self._f, optax_kind = _from_optax(f)
        self.label_kind = optax_kind or label_kind
        self.ignore_label = self.label_kind.ignore_label if self.label_kind else None
        self._checks_labels = True

        arguments = Injector(self._f, self.label).named
        required = [own for own, p in arguments.items() if p.default is p.empty]
        spelled = {own: SCORER_NAMES[own] for own in required if own in SCORER_NAMES}
        injector = Injector(self._f, self.label, CallConfig(inject=spelled), fill_kwargs=True)
        self.injector, asked = injector, set(spelled.values())
        unasked = {"module", "reference", "batch", "grads"} - asked
        self._withheld = unasked if injector.takes_kwargs else unasked & arguments.keys()

        self.takes_module, self.reads_gradients = "module" in asked, "grads" in asked
        self.reads_predictions = injector.receives("y_pred")
        self.sees_weights = "batch" in asked or injector.receives("sample_weight")
        self.sees_data = "batch" in asked or injector.receives("x") or injector.receives("y_true")
        home = str(getattr(without_partial(f), "__module__", ""))
        is_optax = home.startswith("optax")
        is_mean = home in _BUILT_IN and f.__name__ in ("call", "_values")
        has_classes = isinstance(self.label_kind, Classes | Decisions)
        self.is_by_position = has_classes and (is_optax or is_mean)
        is_familiar = per_output or is_optax or self.label_kind is not None
        self.wants_arrays = is_familiar and injector.asks("y_pred")

    @cached_property
    def for_masked(self) -> "Scorer":
        """A copy that checks no labels, for an output whose mask the host cannot see."""
        other = copy.copy(self)
        other._checks_labels = False  # noqa: SLF001
        return other

    def check_labels(self, y_true: np.ndarray, y_pred: jax.ShapeDtypeStruct) -> None:
        """Raise, on the host, if these labels cannot be right. They may have any number of rows."""
        kind = self.label_kind if self._checks_labels else None
        if kind and is_array(y_true) and y_true.size and hasattr(y_pred, "shape"):
            kind.given(y_pred).check(self.label, np.asarray(y_true), y_pred)

    def require_labels(self, offer: LossArguments) -> None:
        if offer.get("y_true") is None and self.injector.requires("y_true"):
            raise ValueError(
                f"{self.label} needs labels, but the data has none. "
                "Pass y, batches of the form (x, y), or the labels' key in a dict, as y='target'."
            )

    def prepare(self, offer: LossArguments) -> tuple[dict[str, Any], jax.Array | None]:
        """The arguments as the function needs them, and a mask of the labels that count, if any."""
        offer, mask = dict(offer), None
        self.require_labels(offer)
        if offer.get(MASK) is not None:
            offer["sample_weight"] = masked_weights(offer)
        if offer.get("sample_weight") is None and self.injector.requires("sample_weight"):
            offer["sample_weight"] = jnp.ones(rows_of(offer))
        if self.label_kind is not None:
            data = map(offer.get, DATA_ARGUMENTS)
            offer["y_true"], offer["y_pred"], mask = self.label_kind.prepare(self.label, *data)
        elif self.injector.receives("y_true"):
            offer["y_true"] = _without_idle_nans(offer.get("y_true"), offer.get("sample_weight"))
            if self.reads_predictions:
                offer["y_true"] = self._labels_for_predictions(offer)
            elif self.takes_module and isinstance(offer.get("module"), ModuleForLoss):
                offer["y_true"] = self._labels_for_module(offer)
        return offer, mask

    def invoke(self, offer: LossArguments) -> PyTree:
        """Call the function with what it asks of the arguments that `prepare` gave."""
        given = {n: value for n, value in offer.items() if n not in self._withheld and n[0] != "<"}

        def call(own: LossArguments) -> PyTree:
            args, kwargs = self.injector.bind((), {}, {**given, **own})
            result = self._f(*args, **kwargs)
            # A transform around the module would sort the terms of a plain dict.
            return OrderedDict(result) if own and type(result) is dict else result

        module = offer.get("module") if self.takes_module else None
        return module.pass_to(call) if isinstance(module, ModuleForLoss | FirstCall) else call({})

    def dry_run(self, offer: LossArguments) -> PyTree:
        """Run all that the function does with the labels, with no side effects, for a trace."""
        if isinstance(module := offer.get("module"), ModuleForLoss):
            offer = {**offer, "module": module.on_trial()}
        with suspended():
            if not isinstance(output := self.invoke(offer), OutputStates):
                return output
            # A metric with its own state may return its starting values and not read the labels.
            return self.invoke({**offer, "states": output.states, "initializing": False})

    def counted(self, offer: LossArguments) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Labels, predictions, and what each label adds to a count: its weight or 1, or 0."""
        prepared, mask = self.prepare(offer)
        shape = prepared["y_true"].shape
        if (given := masked_weights(offer, shape)) is None:
            weights = jnp.ones(shape, count_dtype(math.prod(shape)))
        else:
            weights = spread(self.label, given, shape)
        weights = weights if mask is None else jnp.where(mask, weights, 0)
        return prepared["y_true"], prepared["y_pred"], weights

    def _labels_for_predictions(self, offer: LossArguments) -> PyTree:
        """Labels with or without a last axis of 1, whichever the function was written for.

        Given (n,) and (n, 1), `y_true - y_pred` needs the axis, and `y_true - y_pred[:, 0]` needs
        none. The wrong choice fails or makes an n by n array, and a trace shows either.
        """
        labels, structure = jax.tree.flatten(offer["y_true"])
        preds, other_structure = jax.tree.flatten(offer.get("y_pred"))
        if structure != other_structure:  # type: ignore[operator]
            return offer["y_true"]
        forms = list(map(_label_forms, labels, preds))
        if (count := math.prod(map(len, forms))) == 1:
            return offer["y_true"]
        changed = [options[-1] for options in forms]
        choices = itertools.product(*forms) if count <= 16 else (labels, changed)
        candidates = [jax.tree.unflatten(structure, choice) for choice in choices]
        for rows in (_TRIAL_ROWS, rows_of(offer)):  # Some functions work at one batch size only.
            scores = [self._square_arrays(offer, y_true, rows) for y_true in candidates]
            if min(scores) < math.inf:
                return candidates[scores.index(min(scores))]
        # It cannot be traced: equal shapes are the safest, and the real call reports a fault.
        each = zip(labels, changed, preds, strict=True)
        equal = [new if new is old or new.shape == pred.shape else old for old, new, pred in each]
        return jax.tree.unflatten(structure, equal)

    def _labels_for_module(self, offer: LossArguments) -> PyTree:
        """The same for a function that makes its own predictions, whose shape is not known."""
        y_true, rows = offer["y_true"], rows_of(offer)
        may_broadcast = is_array(y_true) and y_true.shape in ((rows,), (rows, 1))
        if not (may_broadcast and 0 < self._square_arrays(offer, y_true, _TRIAL_ROWS) < math.inf):
            return y_true
        other = y_true[:, None] if y_true.ndim == 1 else y_true[:, 0]
        return y_true if self._square_arrays(offer, other, _TRIAL_ROWS) else other

    def _square_arrays(self, offer: LossArguments, y_true: PyTree, rows: int) -> float:
        """How many arrays with two row axes it makes for so many rows; infinity if it fails."""
        data = {name: offer[name] for name in ("x", *DATA_ARGUMENTS) if name in offer}
        real_rows = rows_of(offer)

        def resized(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (rows, *leaf.shape[1:]) if leaf.shape[:1] == (real_rows,) else leaf.shape
            return jax.ShapeDtypeStruct(shape, leaf.dtype)

        try:
            data = jax.tree.map(resized, data | {"y_true": y_true})
            jaxpr = jax.make_jaxpr(lambda data: self.dry_run({**offer, **data}))(data)
        except Exception:  # The wrong form can fail in any way. A real fault shows when it runs.
            return math.inf
        return sum(shape_of(v).count(rows) > 1 for e, _ in equations(jaxpr) for v in e.outvars)


def rows_of(offer: LossArguments) -> int:
    """The batch's number of rows. A loss that is called by hand may have only predictions."""
    return count_rows(Batch((offer.get("x"), offer.get("y_pred")), offer.get("y_true")))


def masked_weights(offer: LossArguments, shape: tuple[int, ...] | None = None) -> PyTree:
    """The weights for values of this shape, or the predictions', with 0 where those are masked.

    Values that no longer have the mask's axes are taken to have dealt with it.
    """
    weights, mask = offer.get("sample_weight"), offer.get(MASK)
    shape = getattr(offer.get("y_pred"), "shape", ()) if shape is None else shape
    if mask is None or shape[: mask.ndim] != mask.shape:
        return weights
    if weights is None:
        return mask.astype(float)
    if not (is_array(weights) and weights_fit(weights, shape)):
        return weights
    shape = shape[: max(mask.ndim, weights.ndim)]
    return jnp.where(spread("", mask, shape) != 0, spread("", weights, shape), 0)


def _from_optax(f: Callable[..., Any]) -> tuple[Callable[..., Any], LabelKind | None]:
    """An Optax loss as `f(y_true, y_pred)`, with its kind of label. Others stay as they are."""
    inner = without_partial(f)
    if not str(getattr(inner, "__module__", "")).startswith("optax.losses"):
        return f, None
    parameters = inspect.signature(f).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(positional) < 2 or positional[1] not in ("labels", "targets", "log_targets"):
        return f, None
    kind = next((k for names, k in _OPTAX_KINDS.items() if inner.__name__ in names.split()), None)
    if isinstance(kind, Classes) and "axis" in parameters and parameters["axis"].default != -1:
        kind = None
    return lambda y_true, y_pred: f(y_pred, y_true), kind


def _label_forms(y_true: PyTree, y_pred: PyTree) -> list[Any]:
    if is_array(y_true) and is_array(y_pred) and y_true.shape != y_pred.shape:
        if y_pred.shape == (*y_true.shape, 1):
            return [y_true, y_true[..., None]]
        if y_true.ndim > 1 and y_true.shape[-1] == 1:
            return [y_true, y_true[..., 0]]
    return [y_true]


def _without_idle_nans(y_true: PyTree, weights: PyTree) -> PyTree:
    """Labels with 1 for each NaN or infinity of weight 0, which would spoil a gradient."""

    def one(labels: Any) -> Any:
        if not (is_float(labels) and weights_fit(weights, labels.shape)):
            return labels
        idle = spread("", weights, labels.shape) == 0
        return jnp.where(idle & ~jnp.isfinite(labels), 1, labels)

    return jax.tree.map(one, y_true) if is_array(weights) else y_true
