"""Checks of labels and predictions that run on the host, so that a step pays nothing for them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from adapters._core.batch import Batch
from adapters._core.errors import warn
from adapters._core.jaxprs import inner_jaxprs
from adapters._core.paths import by_path
from adapters._runtime.traced import Step
from adapters._step.pairing import pick
from adapters._step.totals import Scored

_LINEAR = ("add", "dot_general", "conv_general_dilated")
_RESHAPING = (
    "reshape",
    "squeeze",
    "transpose",
    "convert_element_type",
    "broadcast_in_dim",
    "slice",
)


def check_labels(scored: Iterable[Scored], batch: Batch) -> None:
    """Let each loss and metric judge its labels. A label with weight 0 may be anything."""
    for scorer, output, y_pred in scored:
        labels, weights = pick(batch.y, output), pick(batch.sample_weight, output)
        if not hasattr(labels, "shape"):
            continue
        labels = np.asarray(labels)
        try:
            scorer._check_labels(labels, y_pred)
        except ValueError:
            if not hasattr(weights, "shape") or weights.shape != labels.shape[: weights.ndim]:
                raise
            counted = np.where(np.asarray(weights).T != 0, labels.T, np.zeros((), labels.dtype)).T
            scorer._check_labels(counted, y_pred)


def check_predictions(step: Step, forward: Callable[[], Any]) -> None:
    """Warn, once, if the module gives probabilities where logits are wanted, or the reverse."""
    forward = functools.cache(forward)
    paths = list(by_path(step.shapes.preds))
    linear = {}
    if step.jaxpr is not None and paths:
        jaxpr = step.jaxpr.jaxpr
        outputs = jaxpr.outvars[-len(paths) :]
        linear = {path: _is_linear(jaxpr, v) for path, v in zip(paths, outputs, strict=True)}
    for scorer, output, _ in step.shapes.scored if paths else ():

        def y_pred(output: str | None = output) -> np.ndarray:
            return np.asarray(pick(forward(), output), np.float32)

        if doubt := scorer._doubt_predictions(y_pred, linear.get(output or "", False)):
            return warn(doubt)


def _is_linear(jaxpr: Any, variable: Any) -> bool:
    """Whether a value comes straight from a linear layer, which spares running the module."""
    makers = {id(out): equation for equation in jaxpr.eqns for out in equation.outvars}
    while not isinstance(variable, Literal) and (equation := makers.get(id(variable))) is not None:
        inner = inner_jaxprs(equation)
        if len(inner) == 1 and len(inner[0].outvars) == len(equation.outvars):
            position = [id(out) for out in equation.outvars].index(id(variable))
            return _is_linear(inner[0], inner[0].outvars[position])
        if equation.primitive.name not in _RESHAPING:
            # Adding a constant is how softmax outputs are kept away from 0.
            constant = any(isinstance(operand, Literal) for operand in equation.invars)
            return equation.primitive.name in _LINEAR and not constant
        variable = equation.invars[0]
    return False


def describe_nonfinite(tree: Any, rows: Any = None) -> list[str]:
    """Where each array first holds a NaN or an infinity. `rows` numbers a batch's rows."""
    found = []
    for path, leaf in by_path(tree).items():
        if not jax.numpy.issubdtype(leaf.dtype, jax.numpy.inexact):
            continue
        bad = np.argwhere(~np.isfinite(leaf := np.asarray(leaf)))
        if len(bad):
            row = f"row {bad[0][0]} of the batch" if rows is None else f"row {rows[bad[0][0]]}"
            found.append(f"{path} holds {leaf[tuple(bad[0])]} in {row}")
    return found
