"""The one weighting rule: every loss and metric is `sum(w * value) / sum(w)`."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from adapters._core.compat import jaxprs_in_params
from adapters._core.module_for_loss import ModuleForLoss
from adapters._core.trees import PyTree, Shapes, as_float, is_array, is_float, shapes_of, static
from adapters._jaxpr.analysis import flow, opened, shape_of, union
from adapters._scoring import sums
from adapters._scoring.sums import ratio

ROWS, ROW_WEIGHTS = "rows", "row_weights"
OWN = "own"
"""The `source` of weights that a loss returned, until its term has a name."""
_BUCKET = 256


class Masked(NamedTuple):
    """Values of which only those under a true `mask` count."""

    values: PyTree
    mask: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighted:
    """The two sums of a weighted mean.

    `basis` is `ROWS` or `ROW_WEIGHTS` when `weight` is known to be the batch's row count or the
    sum of its row weights. Terms with one basis can share one accumulated gradient.
    A term that `is_penalty` has no labels and no value for each weight, so weights do not apply.
    If they do, `count` says how many are not 0, and `source` where they come from.
    """

    total: PyTree
    weight: Any
    basis: str | None = static(default=None)
    is_penalty: bool = static(default=False)
    count: Any = None
    source: str | None = static(default=None)

    def mean(self) -> Any:
        """The weighted mean. With no weight it is 0 inside a step, and NaN in the logs."""
        return math.nan if self.is_empty else ratio(self.total, self.weight)

    @property
    def is_empty(self) -> bool:
        """Whether these are totals on the host, in which nothing was scored."""
        return isinstance(self.weight, float) and not self.weight

    def for_logs(self) -> "Weighted":
        """The two sums alone, in a pytree structure that is the same for every batch."""
        return Weighted(self.total, self.weight, is_penalty=self.is_penalty)


def sum_of_means(terms: Sequence[Weighted]) -> Any:
    """A term with no weight adds nothing. Penalties alone would pass for a perfect loss."""
    scored = [term.is_empty for term in terms if not term.is_penalty]
    if scored and all(scored):
        return math.nan
    return sum(term.mean() for term in terms if not term.is_empty)


def count_dtype(size: int) -> Any:
    """A dtype that counts to `size` exactly; floats where they do, as they add up more cheaply."""
    return jnp.float32 if size <= 2**24 else jnp.int32


def _leading(weights: jax.Array, shape: tuple[int, ...]) -> jax.Array | None:
    """`weights` with the rank of `shape`, matched from the row axis on; None if they do not fit."""
    while weights.ndim > len(shape) and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if weights.ndim > len(shape):
        return None
    if any(have not in (want, 1) for have, want in zip(weights.shape, shape, strict=False)):
        return None
    return weights.reshape(weights.shape + (1,) * (len(shape) - weights.ndim))


def weights_fit(sample_weight: PyTree, shape: tuple[int, ...]) -> bool:
    return _leading(jnp.asarray(sample_weight), shape) is not None


def spread(label: str, sample_weight: PyTree, shape: tuple[int, ...]) -> jax.Array:
    """One weight for each element of `shape`, from weights per row or per element."""
    if sample_weight is None:
        return jnp.ones(shape, float)
    weights = _leading(as_float(sample_weight), shape)
    if weights is None:
        raise ValueError(
            f"{label} gives values of shape {shape}, which sample_weight of shape "
            f"{jnp.shape(sample_weight)} does not fit. Pass one weight per row, or one per value."
        )
    return jnp.broadcast_to(weights, shape)


def tallies(label: str, sample_weight: PyTree, mask: PyTree, shape: tuple[int, ...]) -> jax.Array:
    """What each element of `shape` adds to a count: its weight or 1, and 0 where masked out."""
    if sample_weight is None:
        weights = jnp.ones(shape, count_dtype(math.prod(shape)))
    else:
        weights = spread(label, sample_weight, shape)
    return weights if mask is None else jnp.where(mask, weights, 0)


def weigh(label: str, values: PyTree, sample_weight: PyTree, *, differentiated: bool) -> Weighted:
    """Sum values that have a row axis.

    A NaN with weight 0 is left out, unless the result is `differentiated`: its gradient would
    still be NaN, and a finite loss would hide that from the guard.
    """
    values, mask = values if isinstance(values, Masked) else (values, None)
    values = jnp.asarray(values)
    per_row = mask is None and values.size == values.shape[0]
    if sample_weight is None:
        counter = count_dtype(values.size)
        values = values.astype(counter) if values.dtype == bool else as_float(values)
        if mask is None:
            count = jnp.asarray(values.size, counter)
            return Weighted(values.sum(), count, ROWS if per_row else None)
        mask = jnp.broadcast_to(mask, values.shape)
        return Weighted(jnp.where(mask, values, 0).sum(), mask.sum(dtype=counter))
    values = as_float(values)
    weights = spread(label, sample_weight, values.shape)
    if mask is not None:
        weights, values = weights * mask, jnp.where(mask, values, 0)
    if not differentiated:
        values = jnp.where(weights != 0, values, 0)
    basis = ROW_WEIGHTS if per_row else None
    return Weighted((weights * values).sum(), weights.sum(), basis, count=count_scored(weights))


def weigh_mean(
    value: Any, rows: int, sample_weight: PyTree = None, *, differentiated: bool = True
) -> Weighted:
    """Sums for a value that is already a batch's mean, under `sample_weight` if that is given."""
    value = as_float(value).mean()
    if sample_weight is None:
        return Weighted(value * rows, jnp.asarray(rows, count_dtype(rows)), ROWS)
    weight = as_float(sample_weight).sum()
    if not differentiated:  # The mean of a batch with no weight is 0 / 0.
        value = jnp.where(weight != 0, value, 0)
    basis = ROW_WEIGHTS if jnp.size(sample_weight) == rows else None
    return Weighted(value * weight, weight, basis, count=count_scored(sample_weight))


def count_scored(weights: jax.Array) -> jax.Array:
    return (weights != 0).sum(dtype=float)


def takes_weights(sample_weight: PyTree, shape: tuple[int, ...], rows: int) -> bool:
    """Whether values of this shape have one or more for each of these weights."""
    return shape[:1] == (rows,) and is_array(sample_weight) and weights_fit(sample_weight, shape)


def weigh_unlabelled(
    label: str, value: Any, rows: int, sample_weight: PyTree, *, differentiated: bool
) -> Weighted:
    """Sums for a value that ignores the labels, such as a penalty; weights apply if they fit."""
    shape = jnp.shape(value)
    if shape[:1] != (rows,):
        return dataclasses.replace(weigh_mean(value, rows), is_penalty=True)
    if sample_weight is None or takes_weights(sample_weight, shape, rows):
        return weigh(label, value, sample_weight, differentiated=differentiated)
    sums = weigh(label, value, None, differentiated=differentiated)
    return dataclasses.replace(sums, is_penalty=True)


def without_idle_nans(y_true: PyTree, sample_weight: PyTree) -> PyTree:
    """Labels with 1 for each NaN or infinity of weight 0, which would spoil a gradient."""

    def one(labels: Any) -> Any:
        if not is_float(labels) or not weights_fit(sample_weight, labels.shape):
            return labels
        idle = spread("", sample_weight, labels.shape) == 0
        return jnp.where(idle & ~jnp.isfinite(labels), 1, labels)

    return jax.tree.map(one, y_true) if is_array(sample_weight) else y_true


def by_cell(weights: jax.Array, cells: jax.Array, size: int, spare: int = 1) -> jax.Array:
    """The sum of the weights in each cell.

    Added one by one, many weights pile up rounding errors. So they are added in buckets, as many
    as fit in `4 * spare` times their own memory.
    """
    bucket = max(_BUCKET, size // (4 * spare))
    many = weights.size > bucket and is_float(weights)
    return jax.ops.segment_sum(weights, cells, size, bucket_size=bucket if many else None)


# What a value is computed from, as bits.
INPUTS, LABELS, MODEL, WEIGHTS = 1, 2, 4, 8
WEIGHT_MASK = 16  # Whether a weight is 0, but not its size.
LABEL_MASK = 32  # A comparison of the labels with a number, which is how padding is left out.
NORMALIZED = 64  # A division by the weights.
COUNTED = 128  # A division by a scalar that the data alone decides.
DATA = INPUTS | LABELS

_ARGUMENTS = {
    "batch": INPUTS,
    "x": INPUTS,
    "y_true": LABELS,
    "sample_weight": WEIGHTS,
    "params": MODEL,
    "y_pred": MODEL,
}
_LINEAR = (
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy"),
    *("reduce_sum", "neg", "add", "sub"),
)

Addends = frozenset[int]
"""The expressions of which a value is a sum, whatever their factors. Equal ones have one number."""


class Returned:
    """The `values` of one call. The function is traced again only if a question needs that.

    Args:
        call: Calls the function on an offer, without side effects.
        offer: What the function was given; `raw` is the same before its labels were prepared.
    """

    def __init__(
        self,
        values: PyTree,
        call: Callable[[Mapping[str, Any]], PyTree],
        offer: Mapping[str, Any],
        raw: Mapping[str, Any],
    ) -> None:
        self.values, self._call, self._offer = values, call, offer
        # The labels and the weights are in `batch` too, so each array gets its last role.
        self._arguments = {
            (id(leaf), mark == MODEL): (leaf, mark)
            for name, mark in _ARGUMENTS.items()
            for leaf in jax.tree.leaves((raw.get(name), offer.get(name)))
            if is_array(leaf)
        }

    @property
    def is_traceable(self) -> bool:
        """False for a function that works only when it is run eagerly."""
        return self._jaxpr is not None

    def sources(self, part: PyTree) -> int:
        """The bits of all that a part of the values is computed from."""
        return union([self._marks[id(leaf)] for leaf in jax.tree.leaves(part)])

    def is_divisor(self, part: PyTree) -> bool:
        """Whether the function divides by this array, or by its sum."""
        addends, divisors = self._sums
        return addends[id(part)] in divisors - {frozenset()}

    def includes(self, whole: PyTree, part: PyTree) -> bool:
        """Whether one array is the sum of another and something more."""
        addends = self._sums[0]
        return frozenset() < addends[id(part)] < addends[id(whole)]

    @functools.cached_property
    def _jaxpr(self) -> ClosedJaxpr | None:
        def traced(arrays: list[jax.Array]) -> list[Any]:
            new, offer = dict(zip(self._arguments, arrays, strict=True)), dict(self._offer)
            for name in _ARGUMENTS.keys() & offer.keys():
                leaves, structure = jax.tree.flatten(offer[name])
                keys = ((id(leaf), _ARGUMENTS[name] == MODEL) for leaf in leaves)
                offer[name] = jax.tree.unflatten(structure, map(new.get, keys, leaves))
            if isinstance(lender := offer.get("module"), ModuleForLoss):
                offer["module"] = lender.on_trial(params=offer["params"])
            leaves = jax.tree.leaves(self._call(offer))
            return [a if is_array(a) or isinstance(a, numbers.Real) else 0 for a in leaves]

        try:
            return jax.make_jaxpr(traced)([leaf for leaf, _ in self._arguments.values()])
        except jax.errors.JAXTypeError:
            return None

    @functools.cached_property
    def _marks(self) -> dict[int, int]:
        assert self._jaxpr is not None
        return self._by_leaf(flow(self._jaxpr, [m for _, m in self._arguments.values()], _rule))

    @functools.cached_property
    def _sums(self) -> tuple[dict[int, Addends], set[Addends]]:
        assert self._jaxpr is not None
        sums = _Sums()
        given = [sums.new(place) for place in range(len(self._arguments))]
        return self._by_leaf(sums.of(self._jaxpr, given)), sums.divisors

    def _by_leaf(self, found: list[Any]) -> dict[int, Any]:
        return dict(zip(map(id, jax.tree.leaves(self.values)), found, strict=True))


def _rule(equation: JaxprEqn, marks: list[int]) -> int | None:
    name, mark = equation.primitive.name, union(marks)
    if name in ("eq", "ne", "gt", "ge", "lt", "le"):
        # Indexing by the labels uses `lt`, to wrap negative numbers around.
        is_test = marks == [LABELS, 0] and not shape_of(equation.invars[1]) and name != "lt"
        return mark & ~WEIGHTS | WEIGHT_MASK * bool(mark & WEIGHTS) | LABEL_MASK * is_test
    if name == "div" or (name == "integer_pow" and equation.params["y"] < 0):
        divisor, is_scalar = marks[-1], not shape_of(equation.invars[-1])
        by_weights = divisor & WEIGHTS or (divisor & WEIGHT_MASK and not mark & WEIGHTS)
        by_count = is_scalar and divisor and not divisor & MODEL
        return mark | NORMALIZED * bool(by_weights) | COUNTED * bool(by_count)
    return None


class _Sums:
    """Finds the `Addends` of a program's results, and of the scalars that it divides by."""

    def __init__(self) -> None:
        self.divisors: set[Addends] = set()
        self._numbers: dict[Hashable, int] = {}

    def new(self, expression: Hashable) -> Addends:
        return frozenset([self._numbers.setdefault(expression, len(self._numbers))])

    def of(self, program: Jaxpr | ClosedJaxpr, given: Sequence[Addends]) -> list[Addends]:
        jaxpr = opened(program)
        known = dict(zip(map(id, jaxpr.invars), given, strict=True))

        def addends(atom: Var | Literal) -> Addends:
            if id(atom) in known:
                return known[id(atom)]
            return self.new((id(atom),)) if shape_of(atom) else frozenset()  # A mere factor.

        for equation in jaxpr.eqns:
            results = self._results(equation, list(map(addends, equation.invars)))
            known.update(zip(map(id, equation.outvars), results, strict=True))
        return list(map(addends, jaxpr.outvars))

    def _results(self, equation: JaxprEqn, operands: list[Addends]) -> list[Addends]:
        name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
        are_scalars = not any(shape_of(result) for result in equation.outvars)
        if name == "jit":
            return self.of(inner[0], operands)
        if name == "div" and not shape_of(equation.invars[1]):
            self.divisors.add(operands[1])
            return operands[:1]
        # A count is often kept away from 0, as in `maximum(count, 1)`.
        is_scaled = (name == "mul" or (name == "max" and are_scalars)) and not all(operands)
        if name in _LINEAR or is_scaled or (are_scalars and not any(operands)):
            return [frozenset[int]().union(*operands)] * len(equation.outvars)
        numbers = [str(atom.val) for atom in equation.invars if isinstance(atom, Literal)]
        expression = name, id(equation) if inner else str(equation.params), *numbers, *operands
        return [self.new((*expression, place)) for place in range(len(equation.outvars))]


class Fold(Protocol):
    """A way to total what was measured on each batch."""

    def start(self, like: Shapes) -> PyTree:
        """The total before any batch, from the shapes of what one batch measures."""

    def merge(self, total: PyTree, measured: PyTree) -> PyTree:
        """The total after one more batch."""

    def finish(self, total: PyTree, like: Shapes) -> PyTree:
        """The figure, from a total of JAX arrays or of NumPy arrays."""


@dataclasses.dataclass(frozen=True, eq=False)
class Summed:
    """The usual `Fold`: add the batches up, and call `result` on the sums."""

    result: Callable[[PyTree], PyTree]

    def start(self, like: Shapes) -> PyTree:
        return sums.zeros(like)

    def merge(self, total: PyTree, measured: PyTree) -> PyTree:
        return sums.add(total, measured)

    def finish(self, total: PyTree, like: Shapes) -> PyTree:
        return self.result(sums.read(total, like))


SUM_OF_MEANS = Summed(sum_of_means)
"""The fold for a list of `Weighted` terms."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BatchSums:
    """What one batch contributes to one loss or metric. If it is `void`, the figure is NaN.

    If it has `keys`, its result is a dict of logs in their own right. Beside each key stands
    whether higher is better.
    """

    measured: PyTree
    fold: Fold = static()
    higher_is_better: bool | None = static(default=None)
    void: jax.Array | None = None
    keys: tuple[tuple[str, bool | None], ...] | None = static(default=None)

    def direction(self, key: str) -> bool | None:
        return dict(self.keys or ()).get(key, self.higher_is_better)

    def value(self) -> PyTree:
        """The figure for this batch alone."""
        fold, measured = self.fold, self.measured
        if isinstance(fold, Summed):
            return voided(fold.result(measured), self.void)
        return fold.finish(fold.merge(fold.start(shapes_of(measured)), measured), measured)


def voided(tree: PyTree, void: jax.Array | None) -> PyTree:
    if void is None:
        return tree
    return jax.tree.map(lambda leaf: jnp.where(void, jnp.nan, leaf), tree)
