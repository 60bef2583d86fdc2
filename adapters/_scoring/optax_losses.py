"""Optax's losses as plain functions: their argument names, and what they expect."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from adapters._scoring.label_kinds import Binary, Classes, Signs, Task

_LABELS = ("labels", "targets", "log_targets")
_TASKS: dict[str, Task] = {
    name: task
    for names, task in {
        "softmax_cross_entropy_with_integer_labels": Classes(from_logits=True, form="numbers_only"),
        "multiclass_hinge_loss multiclass_perceptron_loss": Classes(form="numbers_only"),
        "multiclass_sparsemax_loss": Classes(form="numbers_only"),
        "softmax_cross_entropy safe_softmax_cross_entropy": Classes(from_logits=True, form="rows"),
        "poly_loss_cross_entropy": Classes(from_logits=True, form="rows"),
        "sigmoid_binary_cross_entropy sigmoid_focal_loss": Binary(from_logits=True),
        "sparsemax_loss": Binary(),
        "hinge_loss perceptron_loss": Signs(),
        "squared_error l2_loss huber_loss log_cosh cosine_similarity cosine_distance": Task(),
        "kl_divergence kl_divergence_with_log_targets": Task(),
        "convex_kl_divergence generalized_kl_divergence": Task(),
    }.items()
    for name in names.split()
}


def recognise(f: Callable[..., Any]) -> tuple[Callable[..., Any], Task | None]:
    """An Optax loss as a function of `(y_true, y_pred)`, with its task; any other `f` as it is."""
    inner = f
    while isinstance(inner, functools.partial):
        inner = inner.func
    if not str(getattr(inner, "__module__", "")).startswith("optax.losses"):
        return f, None
    parameters = inspect.signature(f).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    if len(positional) < 2 or positional[1] not in _LABELS:
        return f, None

    def loss(y_true: Any, y_pred: Any) -> Any:
        return f(y_pred, y_true)

    loss.__module__ = inner.__module__  # The trainer gives Optax's losses one output at a time.
    task = _TASKS.get(inner.__name__)
    if isinstance(task, Classes) and "axis" in parameters and parameters["axis"].default != -1:
        task = None
    return loss, task
