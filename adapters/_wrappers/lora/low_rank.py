"""A weight plus a product of two thin factors, carried through a program without being added up."""

import dataclasses
import itertools
import math
import operator
import string
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from adapters._core.compat import jaxprs_in_params
from adapters._core.trees import is_float, widen
from adapters._jaxpr.analysis import PRODUCTS, shape_of
from adapters._jaxpr.rewrite import StandIn, Values, bind

RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_SLICES = ("slice", "dynamic_slice", "split")

Axes = frozenset[int]


class Use(NamedTuple):
    """The axes that a product sums over, and those that it keeps. The others index a stack."""

    summed: Axes
    kept: Axes


class _View(NamedTuple):
    """A value that is made from an input, with the input's axes that lie along each of its own."""

    input: int
    axes: tuple[Axes, ...]

    def along(self, axes: Iterable[int]) -> Axes:
        return frozenset().union(*(self.axes[axis] for axis in axes))


def uses(closed: ClosedJaxpr) -> dict[int, Use]:
    """The use of each of a program's inputs that reaches a product, by its place."""
    found: dict[int, Use] = {}
    sizes = enumerate(map(shape_of, closed.jaxpr.invars))
    views = [_View(i, tuple(frozenset([axis]) for axis in range(len(s)))) for i, s in sizes]
    _follow(closed.jaxpr, views, found)
    return found


def overlaps(old: Sequence[int], new: Sequence[int]) -> list[list[int]] | None:
    """For each axis of a reshaped array, the old ones that it spans. None if it is no reshape."""
    if not all(isinstance(size, int) for size in new) or math.prod(old) != math.prod(new):
        return None
    before, after = (
        list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))
        for shape in (old, new)
    )
    return [
        [axis for axis, (low, high) in enumerate(before) if max(low, start) < min(high, stop)]
        for start, stop in after
    ]


def _follow(
    jaxpr: Jaxpr, given: Sequence[_View | None], found: dict[int, Use]
) -> list[_View | None]:
    """The view that each result is, if any. Inputs line up from the end, as a `cond`'s do."""
    views: dict[int, _View | None] = {}
    for variable, view in zip(reversed(jaxpr.invars), reversed(given), strict=False):
        rank = len(shape_of(variable))  # Within a scan, the first axis is gone.
        if view and len(view.axes) - rank in (0, 1):
            views[id(variable)] = view._replace(axes=view.axes[len(view.axes) - rank :])
    for equation in jaxpr.eqns:
        operands = [views.get(id(variable)) for variable in equation.invars]
        if any(operands):
            results = _results(equation, operands, found)
            for variable, view in zip(equation.outvars, results, strict=False):
                fits = view is not None and len(view.axes) == len(shape_of(variable))
                views[id(variable)] = view if fits else None
    return [views.get(id(variable)) for variable in jaxpr.outvars]


def _results(
    equation: JaxprEqn, operands: list[_View | None], found: dict[int, Use]
) -> Sequence[_View | None]:
    if equation.primitive.name in PRODUCTS:
        for side, view in enumerate(operands[:2]):
            if view and (use := _use(equation, side, view)).summed and use.kept:
                found.setdefault(view.input, use)
        return ()
    if inner := list(jaxprs_in_params(equation.params)):
        return [_follow(jaxpr, operands, found) for jaxpr in inner][-1]
    place, view = next((place, view) for place, view in enumerate(operands) if view)
    old = shape_of(equation.invars[place])
    moved = (_sources(equation, old, shape_of(result)) for result in equation.outvars)
    return [None if s is None else view._replace(axes=tuple(map(view.along, s))) for s in moved]


def _sources(equation: JaxprEqn, old: Sequence[int], new: Sequence[int]) -> list[list[int]] | None:
    """For each axis of a result, the operand's axes that it has; None if it is no view of that."""
    name, params = equation.primitive.name, equation.params
    if name == "transpose":
        return [[axis] for axis in params["permutation"]]
    if name in RESHAPES:
        return overlaps(old, new)
    if name == "unstack":
        return [[axis] for axis in range(len(old)) if axis != params["axis"]]
    if name == "gather":
        numbers = params["dimension_numbers"]
        gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        left = (axis for axis in range(len(old)) if axis not in gone)
        same = dict(zip(numbers.offset_dims, left, strict=True))
    elif name in _SLICES or old == new:
        same = {axis: axis for axis in range(len(new))}
    else:
        return None
    return [[same[axis]] if axis in same and size != 1 else [] for axis, size in enumerate(new)]


def _use(product: JaxprEqn, side: int, view: _View) -> Use:
    axes, params = set(range(len(view.axes))), product.params
    if product.primitive.name == "conv_general_dilated":
        kept = {params["dimension_numbers"][side][0]}
        return Use(view.along(axes - kept), view.along(kept))
    ragged = params.get("ragged_dot_dimension_numbers")
    summed, batched = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged and side else ()
    return Use(
        view.along(summed[side]), view.along(axes - {*summed[side], *batched[side], *groups})
    )


_RANK, _AXES = "Z", string.ascii_lowercase


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRankSum(StandIn):
    """`base + (a * b).sum(-1)`. A factor has the base's axes, some of length 1, and one more."""

    base: jax.Array
    a: jax.Array
    b: jax.Array

    def array(self, dtype: jnp.dtype | None = None) -> jax.Array:
        axes = _AXES[: self.base.ndim]
        (a, of_a), (b, of_b) = self.labelled(axes)
        change = jnp.einsum(f"{of_a},{of_b}->{axes}", a, b, precision="highest")
        return (widen(self.base) + change).astype(self.base.dtype if dtype is None else dtype)

    def through(self, equation: JaxprEqn, operands: Values) -> Values | None:
        rule = _RULES.get(equation.primitive.name)
        return rule(self, equation, operands) if rule and self.base.size else None

    def stacked(self) -> "LowRankSum":
        length = self.base.shape[0]
        return self.moved(self.base, lambda f: jnp.broadcast_to(f, (length, *f.shape[1:])))

    def labelled(self, axes: str) -> list[tuple[jax.Array, str]]:
        """Each factor with only the axes that it varies along, and their names for `einsum`."""
        found = []
        for factor in (self.a, self.b):
            spare = [i for i, size in enumerate(self.base.shape) if factor.shape[i] != size]
            own = "".join(name for i, name in enumerate(axes) if i not in spare)
            found.append((factor.squeeze(spare), own + _RANK))
        return found

    def moved(self, base: jax.Array, f: Callable[[jax.Array], jax.Array]) -> "LowRankSum":
        return LowRankSum(base, f(self.a), f(self.b))


_Rule: TypeAlias = Callable[[LowRankSum, JaxprEqn, Values], Values | None]


def _on_base(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values:
    """The operation's results for the base alone. Any other sum among its operands is added up."""
    place = max(i for i, operand in enumerate(operands) if operand is weight)
    others = [one.array() if isinstance(one, StandIn) else one for one in operands[:place]]
    return bind(equation, [*others, weight.base, *operands[place + 1 :]])


def _product(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values | None:
    """`x @ W + (x @ A) @ B`, for any axes and from either side."""
    side = int(operands[1] is weight)
    x = operands[1 - side]
    x = x.array() if isinstance(x, StandIn) else jnp.asarray(x)
    if not all(is_float(factor) and factor.dtype.itemsize > 1 for factor in (x, weight.base)):
        return None
    *inputs, out = _einsum_of(equation)
    of_x, dtype = inputs[1 - side], jnp.promote_types(x.dtype, weight.base.dtype)
    (first, of_first), (second, of_second) = sorted(
        weight.labelled(inputs[side]), key=lambda factor: len(set(factor[1]) - set(out) - {_RANK})
    )[::-1]
    thin = "".join(name for name in dict.fromkeys(of_x + of_first) if name in out + of_second)

    def einsum(spec: str, *factors: jax.Array) -> jax.Array:
        precision = equation.params["precision"]
        return jnp.einsum(spec, *(f.astype(dtype) for f in factors), precision=precision)

    [plain] = _on_base(weight, equation, operands)
    hidden = einsum(f"{of_x},{of_first}->{thin}", x, first)
    return [plain + einsum(f"{thin},{of_second}->{out}", hidden, second).astype(plain.dtype)]


def _einsum_of(product: JaxprEqn) -> tuple[str, str, str]:
    """Names for the axes of a `dot_general`'s operands and result."""
    summed, batched = product.params["dimension_numbers"]
    left, right = (len(shape_of(operand)) for operand in product.invars)
    of_left, of_right = _AXES[:left], list(_AXES[left : left + right])
    for own, other in zip((*summed[0], *batched[0]), (*summed[1], *batched[1]), strict=True):
        of_right[other] = of_left[own]
    free = [name for name in (*of_left, *of_right) if (name in of_left) != (name in of_right)]
    return of_left, "".join(of_right), "".join([*(of_left[i] for i in batched[0]), *free])


def _lookup(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values | None:
    """Rows of a table: `W[ids] + A[ids] @ B`."""
    params, last = equation.params, len(shape_of(equation.outvars[0])) - 1
    (a, of_a), (b, of_b) = weight.labelled(_AXES[: weight.base.ndim])
    takes_rows = tuple(params["slice_sizes"]) == (1, weight.base.shape[-1])
    ends_in_columns = last in params["dimension_numbers"].offset_dims
    if not (takes_rows and ends_in_columns and (of_a, of_b) == ("a" + _RANK, "b" + _RANK)):
        return None
    [plain] = _on_base(weight, equation, operands)
    [rows] = bind(equation, [a, operands[1]], slice_sizes=(1, a.shape[1]), fill_value=0)
    return [(widen(plain) + jnp.matmul(rows, b.T, precision="highest")).astype(plain.dtype)]


def _same_values(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values | None:
    if not is_float(equation.outvars[0].aval):
        return None
    return [dataclasses.replace(weight, base=_on_base(weight, equation, operands)[0])]


def _scaled(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values | None:
    number, divides = operands[operands[0] is weight], equation.primitive.name == "div"
    if isinstance(number, StandIn) or jnp.ndim(number) or (divides and operands[1] is weight):
        return None
    number = jnp.asarray(number).astype(weight.a.dtype)
    a = weight.a / number if divides else weight.a * number
    return [LowRankSum(_on_base(weight, equation, operands)[0], a, weight.b)]


def _transposed(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values:
    order = *equation.params["permutation"], weight.base.ndim
    return [weight.moved(_on_base(weight, equation, operands)[0], lambda f: f.transpose(order))]


def _reshaped(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values | None:
    """Reshape the factors too, unless a new axis joins one that a factor has and one it lacks."""
    old, new = weight.base.shape, shape_of(equation.outvars[0])
    if equation.params.get("dimensions") and equation.primitive.name == "reshape":
        return None
    if (sources := overlaps(old, new)) is None:
        return None
    factors = []
    for factor in (weight.a, weight.b):
        varies = [{factor.shape[axis] > 1 for axis in axes} for axes in sources]
        if {True, False} in varies:
            return None
        shape = [size if True in own else 1 for size, own in zip(new, varies, strict=True)]
        factors.append(factor.reshape(*shape, -1))
    return [LowRankSum(_on_base(weight, equation, operands)[0], *factors)]


def _part(weight: LowRankSum, base: jax.Array, cuts: Sequence[slice]) -> LowRankSum:
    def cut(factor: jax.Array) -> jax.Array:
        sizes = zip(cuts, factor.shape, strict=False)
        return factor[tuple(slice(None) if size == 1 else own for own, size in sizes)]

    return weight.moved(base, cut)


def _sliced(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values:
    params = equation.params
    strides = params["strides"] or itertools.repeat(1)
    cuts = list(map(slice, params["start_indices"], params["limit_indices"], strides))
    return [_part(weight, _on_base(weight, equation, operands)[0], cuts)]


def _split(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values:
    axis, bases = equation.params["axis"], _on_base(weight, equation, operands)
    ends = itertools.accumulate(equation.params.get("sizes", [1] * len(bases)), initial=0)
    cuts = ([*[slice(None)] * axis, slice(*pair)] for pair in itertools.pairwise(ends))
    parts = [_part(weight, base, own) for base, own in zip(bases, cuts, strict=True)]
    if equation.primitive.name == "split":
        return parts
    return [part.moved(part.base, lambda f: f.squeeze(axis)) for part in parts]


def _indexed(weight: LowRankSum, equation: JaxprEqn, operands: Values) -> Values:
    """Slice the factors too. Along a factor's axis of length 1, JAX clamps any start to 0."""
    [base], starts = _on_base(weight, equation, operands), operands[1:]

    def cut(factor: jax.Array) -> jax.Array:
        sizes = *map(min, base.shape, factor.shape), factor.shape[-1]
        return jax.lax.dynamic_slice(factor, [*starts, jnp.zeros_like(starts[0])], sizes)

    return [weight.moved(base, cut)]


_RULES: dict[str, _Rule] = {
    "dot_general": _product,
    "gather": _lookup,
    "transpose": _transposed,
    "slice": _sliced,
    "dynamic_slice": _indexed,
    **dict.fromkeys(("split", "unstack"), _split),
    **dict.fromkeys(("mul", "div"), _scaled),
    **dict.fromkeys(RESHAPES, _reshaped),
    **dict.fromkeys(("convert_element_type", "sharding_constraint", "copy", "name"), _same_values),
}
