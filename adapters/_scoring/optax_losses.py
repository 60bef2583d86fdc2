"""Optax's losses as plain functions: their argument names, and what they expect."""

import inspect
from collections.abc import Callable
from typing import Any

from adapters._core.injection import without_partial
from adapters._core.trees import PyTree
from adapters._scoring.label_kinds import Binary, Classes, LabelKind, Signs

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
