"""PyTorch's losses in JAX, under the conventions of `tensor_ops`, and a module's own loss."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from torch.fx import Node
from torch.fx.node import map_arg

from adapters._core.outputs import OwnLoss
from adapters._core.paths import unused_name
from adapters._core.trees import widen
from adapters._scoring.labels import crossentropy
from adapters.backends.torch.graph import VIEWS, Graph, Values, ancestors, name_of
from adapters.backends.torch.tensor_ops import OPERATIONS, X, rows_at

_MEAN, _SUM = 1, 2


class _Loss(NamedTuple):
    """`by_position` takes the operation's arguments, and gives values and any weights."""

    by_position: Callable[..., tuple[X, X | None]]
    log_key: str
    reduction: int  # Its place among the arguments.


_LOSSES: dict[str, _Loss] = {}


def _loss(name: str, log_key: str, reduction: int) -> Callable[[Any], Any]:
    def register(f: Callable[..., tuple[X, X | None]]) -> Any:
        @functools.wraps(f)
        def reduced(*arguments: Any) -> X:
            values, weights = f(*arguments)
            values = values if weights is None else weights * values
            if arguments[reduction] == _MEAN:
                return values.mean() if weights is None else values.sum() / weights.sum()
            return values.sum() if arguments[reduction] == _SUM else values

        _LOSSES[name], OPERATIONS[name] = _Loss(f, log_key, reduction), reduced
        return f

    return register


def _classes_last(scores: X) -> X:
    return widen(jnp.moveaxis(scores, 1, -1) if scores.ndim > 1 else scores)


def _scored(labels: X, by_class: X | None, ignored: int) -> tuple[X, X]:
    """The labels with 0 for the ignored one, and their weights."""
    labels, kept = jnp.where(labels == ignored, 0, labels), labels != ignored
    return labels, kept if by_class is None else kept * rows_at(by_class, labels)


@_loss("cross_entropy_loss", "crossentropy", 3)
def _cross_entropy(
    logits: X, labels: X, by_class: X | None, _: int, ignored: int, smoothing: float
) -> tuple[X, X | None]:
    is_soft, logits = labels.shape == logits.shape, _classes_last(logits)
    factors = 1 if by_class is None else by_class
    if is_soft:
        shares = (1 - smoothing) * _classes_last(labels) + smoothing / logits.shape[-1]
        return -(factors * shares * jax.nn.log_softmax(logits)).sum(-1), None
    labels, weights = _scored(labels, by_class, ignored)
    values = crossentropy(labels, logits)
    if smoothing:
        # The caller multiplies by the label's weight, which this part is not to have.
        even = -(factors * jax.nn.log_softmax(logits)).mean(-1) / jnp.where(weights, weights, 1)
        values += smoothing * (even - values)
    return values, weights


@_loss("nll_loss_nd", "crossentropy", 3)
def _nll(scores: X, labels: X, by_class: X | None, _: int, ignored: int) -> tuple[X, X]:
    labels, weights = _scored(labels, by_class, ignored)
    picked = OPERATIONS["gather"](_classes_last(scores), -1, labels[..., None])[..., 0]
    return jnp.where(weights != 0, -picked, 0), weights


@_loss("binary_cross_entropy_with_logits", "binary_crossentropy", 4)
def _binary_cross_entropy(
    logits: X, labels: X, factors: X | None, of_positives: X | None, _: int
) -> tuple[X, None]:
    yes, no = (jax.nn.softplus(sign * widen(logits)) for sign in (-1, 1))
    values = labels * (yes if of_positives is None else of_positives * yes) + (1 - labels) * no
    return values if factors is None else factors * values, None


@_loss("mse_loss", "mse", 2)
def _squared_error(preds: X, labels: X, _: int) -> tuple[X, None]:
    return jnp.square(widen(preds) - labels), None


# A module's own loss


def own_loss(graph: Graph, values: Values, loss: Node, labels: Node | None, rows: Any) -> OwnLoss:
    """Take a loss apart. `labels` is the input of that name, if the call has one."""
    terms: dict[str, tuple[X, X | None]] = {}
    of_labels = []
    for node, factor in _addends(loss, 1.0):
        known, args = _LOSSES.get(name_of(node)), graph.steps[node].args if node.args else ()
        mean = factor * widen(values[node]).reshape(())
        if known is None or args[known.reduction] != _MEAN:
            is_masked = name_of(node) == "div" and _is_count(args[1])
            count = widen(values[args[1]]) if is_masked else None
            terms[unused_name("auxiliary", terms)] = mean, count
            continue
        name, given = unused_name(known.log_key, terms), map_arg(args, values.__getitem__)
        each, weights = known.by_position(*given)
        if each.size % rows:
            terms[name] = mean, jnp.asarray(each.size) if weights is None else weights.sum()
            continue
        terms[name] = jax.tree.map(functools.partial(_by_row, rows), (factor * each, weights))
        if labels in (sources := ancestors([args[1]])):
            y_pred, y_true = given[:2]
            if known.log_key == "crossentropy":
                y_pred, y_true = (
                    _classes_last(y_pred),
                    _classes_last(y_true) if weights is None else y_true,
                )
            shape = terms[name][0].shape
            y_pred, y_true = (a.reshape(shape + a.shape[each.ndim :]) for a in (y_pred, y_true))
            cuts = (graph.steps[one].args for one in sources if name_of(one) == "slice")
            shift = sum(start for _, axis, start, *_ in cuts if axis and isinstance(start, int))
            ignored = None if weights is None else given[4]
            is_plain = name_of(node) == "cross_entropy_loss" and given[2] is None
            plain = (name, given[5], factor) if is_plain and ignored is not None else None
            of_labels.append((y_true, y_pred, ignored, shift, plain))
    return OwnLoss(terms, *of_labels[0] if len(of_labels) == 1 else ())


def _by_row(rows: Any, array: X) -> X:
    """A loss is often given the positions of all rows, end to end."""
    return array if array.shape[:1] == (rows,) else array.reshape(rows, *[-1] * bool(array.ndim))


def _addends(node: Any, factor: float) -> list[tuple[Node, float]]:
    """The nodes of which a scalar is a sum, with their factors."""
    name, args = name_of(node), node.args
    if all(getattr(one.meta["val"], "ndim", None) == 0 for one in node.all_input_nodes):
        numbers = [one for one in args[1:2] if isinstance(one, int | float)]
        if name in (*VIEWS, "mean"):
            return _addends(args[0], factor)
        if name in ("mul", "div") and numbers:
            return _addends(args[0], factor * numbers[0] ** (1 if name == "mul" else -1))
        if name == "add" and not node.kwargs and numbers in ([], [0]):
            return [*itertools.chain(*(_addends(one, factor) for one in args[: 2 - len(numbers)]))]
    return [(node, factor)]


def _is_count(node: Any) -> bool:
    """Whether a divisor is the sum of a mask: of something that no weight has a part in."""
    # An export names its inputs after the arguments of the function that it traces.
    sources = [one.name for one in ancestors([node]) if one.op == "placeholder"]
    is_scalar = bool(sources) and getattr(node.meta["val"], "ndim", None) == 0
    return is_scalar and not any(name.startswith("params") for name in sources)
