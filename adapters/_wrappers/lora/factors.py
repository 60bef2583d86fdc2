"""LoRA's factors: their shapes, and their place among the params."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.paths import by_path, join, names_of, replace_by_path
from adapters._core.trees import Params, PyTree, is_narrow, widen
from adapters._wrappers.lora.low_rank import LowRankSum
from adapters._wrappers.lora.weight_axes import Use

NAMES = ("lora_a", "lora_b")
_MOST_LOST = 0.1

Factors = dict[str, jax.Array]
Shape = tuple[int, ...]


@jax.tree_util.register_pytree_with_keys_class
class Tuned(Mapping[str, PyTree]):
    """LoRA's params: the top-level entries of the module's `own`, and each factor by its path."""

    def __init__(self, own: Params, factors: Factors, rank: int, alpha: float) -> None:
        self.own, self.factors, self.rank, self.alpha = own, factors, rank, alpha

    def sums(self) -> dict[str, LowRankSum]:
        """What each weight that has factors acts as, by its path."""
        found = {}
        for path, weight in by_path(self.own).items():
            a, b = (self.factors.get(join(path, name)) for name in NAMES)
            if a is not None and b is not None:
                found[path] = _sum(weight, a, b * (self.alpha / self.rank))
        return found

    def merged(self, dtype: np.dtype | None = None) -> Params:
        """The module's own params, with the factors added in. Those matrices get any `dtype`."""
        sums = self.sums().items()
        return replace_by_path(self.own, {path: one.array(dtype) for path, one in sums})

    def require_lossless_merge(self) -> None:
        """Raise if the matrices' own dtypes would round away much of what the factors add."""
        narrow = [one for one in self.sums().values() if is_narrow(one.base)]
        if not narrow or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(narrow)):
            return
        lost, learnt = np.sqrt(
            sum(np.asarray(_squares(one), float) for one in self.sums().values())
        )
        if lost > _MOST_LOST * learnt:
            dtype = narrow[0].base.dtype.name
            raise ValueError(
                f"Merging LoRA's factors into {dtype} matrices would round away "
                f"{lost / learnt:.0%} of what was learnt. Call model.to_module(dtype='float32') to "
                f"keep it, or model.to_module(dtype='{dtype}') to accept the loss. save and export "
                "keep the factors apart, and lose nothing."
            )

    def __getitem__(self, name: str) -> PyTree:
        return self._parts()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts())

    def __len__(self) -> int:
        return len(self._parts())

    def __repr__(self) -> str:
        return repr(self._parts())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[Any, ...]]:
        top, structure = jax.tree.flatten_with_path(self.own, lambda node: node is not self.own)
        paths = tuple(sorted(self.factors))
        children = [(keys[0] if keys else jax.tree_util.DictKey(""), part) for keys, part in top]
        children += [(jax.tree_util.DictKey(path), self.factors[path]) for path in paths]
        return children, (structure, paths, self.rank, self.alpha)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: list[PyTree]) -> Self:
        structure, paths, rank, alpha = static
        own, factors = children[: structure.num_leaves], children[structure.num_leaves :]
        return cls(structure.unflatten(own), dict(zip(paths, factors, strict=True)), rank, alpha)

    def _parts(self) -> dict[str, PyTree]:
        return {names_of((key,))[0]: part for key, part in self.tree_flatten_with_keys()[0]}


@jax.jit
def _squares(weight: LowRankSum) -> jax.Array:
    """The sums of squares of a merge's rounding error, and of the change that it is to make."""
    base, limits = widen(weight.base), jnp.finfo(weight.base.dtype)
    exact = weight.array(base.dtype)
    # The compiler may skip a cast there and back, but not this.
    rounded = jax.lax.reduce_precision(exact, limits.nexp, limits.nmant)
    return jnp.array([jnp.sum(jnp.abs(exact - other) ** 2) for other in (rounded, base)])


def merged_as(params: Params, dtype: Any) -> Params:
    """A model's params, with the factors of every `Tuned` in them merged into this dtype."""
    if not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise ValueError(f"dtype must be a floating-point type such as 'float32', got {dtype}.")
    if not scales(params):
        raise ValueError(
            "dtype is that of the merged LoRA matrices, and this model has none. Leave it out."
        )

    def one(part: PyTree) -> PyTree:
        is_tuned = isinstance(part, Tuned)
        return Tuned(part.merged(dtype), {}, part.rank, part.alpha) if is_tuned else part

    return jax.tree.map(one, params, is_leaf=lambda node: isinstance(node, Tuned))


def taken_apart(params: Params) -> tuple[Params, Factors]:
    """Split a `Tuned`, a dict like one or bare params into the module's params and the factors."""
    if isinstance(params, Tuned):
        return params.own, params.factors
    paths = by_path(params)
    factors = {p: params[p] for p in params if is_factor(p, paths)} if type(params) is dict else {}
    return ({k: v for k, v in params.items() if k not in factors} if factors else params), factors


def is_factor(path: Any, paths: Mapping[str, Any]) -> bool:
    """Whether a path is that of a factor of one of these weights."""
    weight, _, name = str(path).rpartition("/")
    return name in NAMES and weight in paths


def scales(params: Params) -> dict[str, dict[str, float]]:
    """The rank and alpha of each module that has factors, by its place."""
    parts = jax.tree.leaves_with_path(params, lambda node: isinstance(node, Tuned))
    tuned = {join(*names_of(keys)): part for keys, part in parts if isinstance(part, Tuned)}
    return {place: {"rank": part.rank, "alpha": part.alpha} for place, part in tuned.items()}


def start(key: jax.Array, weight: jax.Array, rank: int, use: Use | None) -> tuple[jax.Array, ...]:
    """`A` and `B`: matrices, or stacks of them, whose product is 0."""
    stack, rows, columns = _as_matrices(weight.shape, use)
    dtype = jnp.promote_types(weight.dtype, jnp.float32)
    a = jax.random.normal(key, (*stack, rows, rank), dtype) / math.sqrt(rows)
    return a, jnp.zeros((*stack, rank, columns), dtype)


def _as_matrices(shape: Shape, use: Use | None) -> tuple[Shape, int, int]:
    """A weight as a stack of matrices: the stack's shape, and a matrix's rows and columns.

    In the stack's shape, an axis that belongs to the matrices has length 1.
    """
    if use is None or use.summed & use.kept:
        return (), math.prod(shape[:-1]), shape[-1]
    axes, first = sorted(use.summed | use.kept), min(use.summed)
    if min(use.kept) < first < max(use.kept):  # As in "btd,hdk->bthk": a matrix for each head.
        axes = axes[axes.index(first) :]
    leading = use.summed if axes[0] in use.summed else use.kept
    split = next(place for place, axis in enumerate(axes) if axis not in leading)
    last = max(
        (axis for axis, size in enumerate(shape) if axis not in axes and size > 1), default=-1
    )
    stack = tuple(1 if axis in axes else shape[axis] for axis in range(last + 1))
    rows, columns = (math.prod(shape[a] for a in part) for part in (axes[:split], axes[split:]))
    return stack, rows, columns


def _sum(weight: jax.Array, a: jax.Array, b: jax.Array) -> LowRankSum:
    """A weight plus its factors, whose shapes tell which of the weight's axes each one spans."""
    shape, stack = weight.shape, [axis for axis, size in enumerate(a.shape[:-2]) if size > 1]
    rest = [axis for axis in range(weight.ndim) if axis not in stack]
    lengths = (math.prod(shape[axis] for axis in rest[:n]) for n in range(len(rest) + 1))
    split = list(lengths).index(a.shape[-2])

    def spread(factor: jax.Array, own: list[int]) -> jax.Array:
        order = [*stack, *rest]
        sizes = (shape[axis] if axis in stack or axis in own else 1 for axis in order)
        return jnp.moveaxis(factor.reshape(*sizes, -1), range(weight.ndim), order)

    return LowRankSum(weight, spread(a, rest[:split]), spread(b.mT, rest[split:]))
