"""A weight plus the product of two thin factors, carried through a program and never added up."""

import dataclasses
import itertools
import math
import operator
import string
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from adapters._core.trees import is_float, widen
from adapters._jaxpr import analysis
from adapters._jaxpr.analysis import MATMULS, AnyJaxpr, interpret, opened, shape_of
from adapters._jaxpr.rewrite import StandIn, Values, bind

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_RANK, _AXES = "Z", string.ascii_lowercase  # Names for `einsum`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LowRankSum(StandIn):
    """`base + (a * b).sum(-1)`. A factor has the base's axes, some of length 1, and one more."""

    base: jax.Array
    a: jax.Array
    b: jax.Array

    def array(self, dtype: jnp.dtype | None = None) -> jax.Array:
        axes = _AXES[: self.base.ndim]
        (a, of_a), (b, of_b) = self._labelled(axes)
        change = jnp.einsum(f"{of_a},{of_b}->{axes}", a, b, precision="highest")
        return (widen(self.base) + change).astype(self.base.dtype if dtype is None else dtype)

    def stacked(self) -> "LowRankSum":
        a, b = (jnp.broadcast_to(f, (len(self.base), *f.shape[1:])) for f in (self.a, self.b))
        return LowRankSum(self.base, a, b)

    def through(self, equation: JaxprEqn, operands: Values) -> Values | None:
        name = equation.primitive.name
        if not self.base.size:
            return None
        if name == "dot_general":
            return self._matmul(equation, operands)
        if name == "gather":
            return self._lookup(equation, operands)
        if name in ("mul", "div"):
            return self._scaled(equation, operands)
        a, b = (_factor_views(factor, equation, operands) for factor in (self.a, self.b))
        return list(map(LowRankSum, self._on_base(equation, operands), a, b)) if a and b else None

    def _labelled(self, axes: str) -> list[tuple[jax.Array, str]]:
        """Each factor with only the axes that it varies along, and their names for `einsum`."""
        found = []
        for factor in (self.a, self.b):
            spare = [i for i, size in enumerate(self.base.shape) if factor.shape[i] != size]
            own = "".join(name for i, name in enumerate(axes) if i not in spare)
            found.append((factor.squeeze(spare), own + _RANK))
        return found

    def _on_base(self, equation: JaxprEqn, operands: Values) -> Values:
        """The operation's results for the base alone. Any other sum that it reads is added up."""
        place = max(i for i, operand in enumerate(operands) if operand is self)
        others = [one.array() if isinstance(one, StandIn) else one for one in operands[:place]]
        return bind(equation, [*others, self.base, *operands[place + 1 :]])

    def _matmul(self, equation: JaxprEqn, operands: Values) -> Values | None:
        """`x @ W + (x @ A) @ B`, for any axes and from either side."""
        side = int(operands[1] is self)
        x = operands[1 - side]
        x = x.array() if isinstance(x, StandIn) else jnp.asarray(x)
        if not all(is_float(factor) and factor.dtype.itemsize > 1 for factor in (x, self.base)):
            return None
        *inputs, out = _einsum_of(equation)
        of_x, dtype = inputs[1 - side], jnp.promote_types(x.dtype, self.base.dtype)
        # The factor with more of the summed axes goes first.
        factors = sorted(self._labelled(inputs[side]), key=lambda f: len(set(f[1]) - set(out)))
        (second, of_second), (first, of_first) = factors
        thin = "".join(name for name in dict.fromkeys(of_x + of_first) if name in out + of_second)

        def einsum(spec: str, *factors: jax.Array) -> jax.Array:
            precision = equation.params["precision"]
            return jnp.einsum(spec, *(f.astype(dtype) for f in factors), precision=precision)

        [plain] = self._on_base(equation, operands)
        hidden = einsum(f"{of_x},{of_first}->{thin}", x, first)
        return [plain + einsum(f"{thin},{of_second}->{out}", hidden, second).astype(plain.dtype)]

    def _lookup(self, equation: JaxprEqn, operands: Values) -> Values | None:
        """Rows of a table: `W[ids] + A[ids] @ B`."""
        params, last = equation.params, len(shape_of(equation.outvars[0])) - 1
        (a, of_a), (b, of_b) = self._labelled(_AXES[: self.base.ndim])
        takes_rows = tuple(params["slice_sizes"]) == (1, self.base.shape[-1])
        ends_in_columns = last in params["dimension_numbers"].offset_dims
        if not (takes_rows and ends_in_columns and (of_a, of_b) == ("a" + _RANK, "b" + _RANK)):
            return None
        [plain] = self._on_base(equation, operands)
        [rows] = bind(equation, [a, operands[1]], slice_sizes=(1, a.shape[1]), fill_value=0)
        return [(widen(plain) + jnp.matmul(rows, b.T, precision="highest")).astype(plain.dtype)]

    def _scaled(self, equation: JaxprEqn, operands: Values) -> Values | None:
        number, divides = operands[operands[0] is self], equation.primitive.name == "div"
        if isinstance(number, StandIn) or jnp.ndim(number) or (divides and operands[1] is self):
            return None
        number = jnp.asarray(number).astype(self.a.dtype)
        a = self.a / number if divides else self.a * number
        return [LowRankSum(self._on_base(equation, operands)[0], a, self.b)]


def _einsum_of(matmul: JaxprEqn) -> tuple[str, str, str]:
    """Names for the axes of a `dot_general`'s operands and result."""
    summed, batched = matmul.params["dimension_numbers"]
    left, right = (len(shape_of(operand)) for operand in matmul.invars)
    of_left, of_right = _AXES[:left], list(_AXES[left : left + right])
    for own, other in zip((*summed[0], *batched[0]), (*summed[1], *batched[1]), strict=True):
        of_right[other] = of_left[own]
    free = [name for name in (*of_left, *of_right) if (name in of_left) != (name in of_right)]
    return of_left, "".join(of_right), "".join([*(of_left[i] for i in batched[0]), *free])


def _factor_views(factor: jax.Array, equation: JaxprEqn, operands: Values) -> list[jax.Array]:
    """The factor of each result of an operation that rearranges the base. Else there are none."""
    name, params, results = equation.primitive.name, equation.params, equation.outvars
    old, new = shape_of(equation.invars[0]), shape_of(results[0]) if results else ()

    def cut(slices: Iterable[slice]) -> jax.Array:
        sizes = zip(slices, factor.shape, strict=False)
        return factor[tuple(slice(None) if size == 1 else own for own, size in sizes)]

    if name in ("convert_element_type", "sharding_constraint", "copy", "name"):
        return [factor] if is_float(results[0].aval) else []
    if name == "transpose":
        return [factor.transpose(*params["permutation"], len(old))]
    if name == "slice":
        strides = params["strides"] or itertools.repeat(1)
        return [cut(map(slice, params["start_indices"], params["limit_indices"], strides))]
    if name == "dynamic_slice":  # Along an axis of length 1, JAX clamps any start to 0.
        starts, sizes = [*operands[1:], jnp.zeros_like(operands[1])], map(min, new, factor.shape)
        return [jax.lax.dynamic_slice(factor, starts, (*sizes, factor.shape[-1]))]
    if name in ("split", "unstack"):
        ends = itertools.accumulate(params.get("sizes", [1] * len(results)), initial=0)
        before = [slice(None)] * params["axis"]
        parts = [cut([*before, slice(*pair)]) for pair in itertools.pairwise(ends)]
        return parts if name == "split" else [part.squeeze(params["axis"]) for part in parts]
    is_reshape = name in _RESHAPES and not (name == "reshape" and params["dimensions"])
    if not is_reshape or (sources := _overlaps(old, new)) is None:
        return []
    varies = [{factor.shape[axis] > 1 for axis in axes} for axes in sources]
    if {True, False} in varies:  # A new axis joins one that the factor has and one that it lacks.
        return []
    return [factor.reshape(*(n if any(own) else 1 for n, own in zip(new, varies, strict=True)), -1)]


def _overlaps(old: Sequence[int], new: Sequence[int]) -> list[list[int]] | None:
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


class WeightUse(NamedTuple):
    """The axes that a matmul sums over, and those that it keeps. The others index a stack."""

    summed: frozenset[int]
    kept: frozenset[int]


class _View(NamedTuple):
    """A value that is made from an input, with the input's axes that lie along each of its own."""

    input: int
    axes: tuple[frozenset[int], ...]

    def along(self, axes: Iterable[int]) -> frozenset[int]:
        return frozenset().union(*(self.axes[axis] for axis in axes))


def uses(closed: ClosedJaxpr) -> dict[int, WeightUse]:
    """The first use of each of a program's inputs that reaches a matmul, by its place."""
    found: dict[int, WeightUse] = {}

    def follow(program: AnyJaxpr, given: Sequence[_View | None]) -> list[_View | None]:
        """Inputs line up from the end, as a `cond`'s do. Within a scan, the first axis is gone."""
        inputs = opened(program).invars
        return interpret(
            program, _fitted(inputs[::-1], given[::-1], 1)[::-1], step, lambda *_: None
        )

    def step(equation: JaxprEqn, operands: list[_View | None]) -> list[_View | None]:
        views = {place: view for place, view in enumerate(operands) if view}
        results: Sequence[_View | None] = ()
        if equation.primitive.name in MATMULS:
            for side in sorted(views.keys() & {0, 1}):
                if all(use := _use(equation, side, views[side])):
                    found.setdefault(views[side].input, use)
        elif views and (inner := analysis.programs_in(equation)):
            results = [follow(program, operands) for program in inner][-1]
        elif views:
            view, old = views[min(views)], shape_of(equation.invars[min(views)])
            results = [_moved(view, equation, old, shape_of(new)) for new in equation.outvars]
        return _fitted(equation.outvars, results)

    own = (tuple(frozenset([axis]) for axis in range(a.ndim)) for a in closed.in_avals)
    follow(closed, list(itertools.starmap(_View, enumerate(own))))
    return found


def _fitted(
    names: Sequence[Var], views: Sequence[_View | None], lost: int = 0
) -> list[_View | None]:
    """For each variable, its view if that has its rank, or up to `lost` leading axes more."""
    fitted: list[_View | None] = [None] * len(names)
    for place, (name, view) in enumerate(zip(names, views, strict=False)):
        if view and 0 <= (extra := len(view.axes) - len(shape_of(name))) <= lost:
            fitted[place] = view._replace(axes=view.axes[extra:])
    return fitted


def _moved(view: _View, equation: JaxprEqn, old: Sequence[int], new: Sequence[int]) -> _View | None:
    """The view that a result of this `new` shape is, if the operation only rearranges."""
    name, params = equation.primitive.name, equation.params
    sources: Iterable[Sequence[int]] | None = None  # For each new axis, the old ones that it has.
    if name == "transpose":
        sources = [[axis] for axis in params["permutation"]]
    elif name in _RESHAPES:
        sources = _overlaps(old, new)
    elif name == "unstack":
        sources = [[axis] for axis in range(len(old)) if axis != params["axis"]]
    elif name == "gather":
        same = analysis.gathered_axes(equation)
        sources = [[same[a]] if a in same and size != 1 else [] for a, size in enumerate(new)]
    elif name in ("slice", "dynamic_slice", "split") or old == new:
        sources = [[axis] if size != 1 else [] for axis, size in enumerate(new)]
    return None if sources is None else view._replace(axes=tuple(map(view.along, sources)))


def _use(matmul: JaxprEqn, side: int, view: _View) -> WeightUse:
    axes, params = set(range(len(view.axes))), matmul.params
    if matmul.primitive.name == "conv_general_dilated":
        kept = {params["dimension_numbers"][side][0]}
        return WeightUse(view.along(axes - kept), view.along(kept))
    ragged = params.get("ragged_dot_dimension_numbers")
    summed, batched = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    groups = ragged.rhs_group_dimensions if ragged and side else ()
    kept = axes - {*summed[side], *batched[side], *groups}
    return WeightUse(view.along(summed[side]), view.along(kept))
