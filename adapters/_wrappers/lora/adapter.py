"""`lora`, and the adapter that it returns."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core import contract, trees
from adapters._core.added import collect
from adapters._core.contract import Adapter, Call, ModuleInfo, OutputStates, WeightOrigin
from adapters._core.errors import check_count, check_number, listing
from adapters._core.paths import (
    by_path,
    glob_suggestion,
    globs,
    join,
    matches,
    names_of,
    replace_by_path,
    require_match,
)
from adapters._core.registry import adapt_with
from adapters._core.trees import Params, Preds, PyTree, States
from adapters._core.wrapper import Wrapper, starting_from, with_calling
from adapters._jaxpr.rewrite import substituted
from adapters._wrappers.lora.low_rank import LowRankSum, WeightUse, uses
from adapters._wrappers.precision import call_under

NAMES = ("lora_a", "lora_b")
_MOST_LOST = 0.1

Factors = dict[str, jax.Array]
Globs = tuple[str, ...]


def lora(
    module: Any,
    paths: str | Iterable[str],
    *,
    rank: int = 8,
    alpha: float | None = None,
    train: str | Iterable[str] = (),
) -> Adapter:
    """Freeze a module of any framework, and train a low-rank change to some of its matrices.

    Each selected matrix `W` acts as `W + (alpha / rank) * A @ B`, which starts equal to `W`. The
    factors' paths are the matrix's, then `lora_a` and `lora_b`. `to_module()` merges them in.

    Args:
        module: Anything that `Model` takes.
        paths: A glob, or several, that select the matrices, such as `"*/attention/*"`.
        rank: The inner size of `A @ B`.
        alpha: The size of the change; by default `rank`.
        train: Globs of the module's own weights that train as well, such as a new head.

    Returns:
        An adapter, to pass to `Model`.

    >>> adapter = lora(lambda params, x: x @ params["w"], "w", rank=4)
    """
    rank = check_count("rank", rank)
    alpha = float(rank) if alpha is None else check_number("alpha", alpha)
    if not (patterns := globs("paths", paths)):
        raise ValueError("paths is empty, so no matrix would be tuned. Pass a glob such as '*'.")
    # Model says later whether the module must have a forward pass.
    inner = adapt_with(module, for_losses=True, optimized=True)
    if isinstance(inner, Lora):
        raise TypeError("This module has factors already. List all its matrices in one lora call.")
    adapter = Lora(inner, patterns, globs("train", train), rank, alpha)
    adapter.initial_weights()  # If the module has its weights, a wrong pattern is reported now.
    return adapter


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
        sums = self.sums().values()
        narrow = [one for one in sums if trees.is_narrow(one.base)]
        if not narrow or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(narrow)):
            return
        lost, learnt = np.sqrt(sum(np.asarray(_squares(one), float) for one in sums))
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


class Lora(Wrapper):
    """What `lora` returns. Its params are a `Tuned`, which has no factors until it is built."""

    def __init__(self, inner: Adapter, paths: Globs, train: Globs, rank: int, alpha: float) -> None:
        super().__init__(inner)
        self._paths, self._train, self._rank, self._alpha = paths, train, rank, alpha
        self._given: Factors = {}

    def __repr__(self) -> str:
        return f"lora({self.inner!r}, rank={self._rank})"

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            preds, own, states = self.inner.init(rng)(*args, **kwargs)

            def run(params: Params) -> Preds:
                return self.apply(params, states, True, rng)(*args, **kwargs).preds

            return OutputStates(preds, self._with_added_params(own, rng, run), states)

        return call

    def apply(self, params: Tuned, states: States, training: bool, rng: jax.Array) -> Call:
        # Layers with nothing to train keep their mode, as if the user had frozen them.
        calling = self.inner._get_calling()
        frozen = self._frozen(params) - {path.rpartition("/")[0] for path in params.factors}
        still = {join(calling.place, path) for path in frozen}
        by_user = calling.frozen or (lambda path: False)
        inner = with_calling(self.inner, frozen=lambda path: path in still or by_user(path))

        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            sums = params.sums()
            with_sums = call_under(
                lambda forward: substituted(forward, list(sums.values())),
                lambda own: inner.apply(own, states, training, rng),
                params.own,
                sums,
            )
            return with_sums(*args, **kwargs)._replace(params=params)

        return call

    def to_module(self, params: Tuned, states: States) -> Any:
        params.require_lossless_merge()
        return self.inner.to_module(params.merged(), states)

    def initial_weights(self) -> contract.Weights | None:
        if (weights := self.inner.initial_weights()) is None:
            return None
        self._selection(weights[0])
        return Tuned(weights[0], self._given, self._rank, self._alpha), weights[1]

    def layer_outputs(self, params: Tuned, states: States) -> Callable[..., contract.LayerOutputs]:
        return self.inner.layer_outputs(params.merged(), states)

    @property
    def stages(self) -> dict[str, Adapter]:
        raise AttributeError(
            "The stages of a chain under lora would run without their factors. Give each stage "
            "its own: chain(body=lora(body, ...), head=head)."
        )

    def _starting_from(self, params: Params, states: States) -> Adapter:
        own, given = taken_apart(params)
        other = self._around(starting_from(self.inner, own, states))
        other._given = jax.tree.map(trees.strong, given) or self._given  # noqa: SLF001
        other.initial_weights()  # A pattern that does not fit these is reported now.
        return other

    def _with_added_params(
        self, params: Params, rng: jax.Array, run: Callable[[Params], Any]
    ) -> Params:
        own, _ = taken_apart(params)
        weights, (firsts, _) = by_path(own), self._selection(own)

        def traced(some: dict[str, jax.Array]) -> None:
            with collect():
                run(Tuned(replace_by_path(own, some), {}, self._rank, self._alpha))

        # A shape cannot tell stacked matrices from heads, but the weight's use does.
        unclear = {path: weights[path] for path in sorted(firsts) if weights[path].ndim > 2}
        found = uses(jax.make_jaxpr(traced)(trees.shapes_of(unclear))) if unclear else {}
        use_of = {path: found.get(place) for place, path in enumerate(unclear)}
        made: Factors = {}
        for path, first in firsts.items():
            key = trees.named_key(rng, join(first, NAMES[0]))
            pair = _new_factors(key, weights[path], self._rank, use_of.get(first))
            made |= {join(path, name): factor for name, factor in zip(NAMES, pair, strict=True)}
        made = trees.conform("params", self._given, made) if self._given else made
        return Tuned(own, made, self._rank, self._alpha)

    def _info(self) -> ModuleInfo:
        return self.inner._info().replace(
            frozen_alone=frozenset(),
            origins=self._origins,
            frozen=self._frozen,
            added_names=NAMES,
            added_settings=scales,
        )

    def _frozen(self, params: Tuned) -> set[str]:
        return self._selection(params.own)[1]

    def _refrozen(self, params: Params, states: States) -> contract.Refrozen:
        """`paths` and `train` say what trains, whatever the module says later."""
        return self, params, states

    def _origins(self, params: Params) -> dict[str, WeightOrigin]:
        found = dict(self.inner._info().origins(taken_apart(params)[0]))
        for group in contract.copies(found)[0]:  # The factors of tied weights are tied too.
            for name in NAMES:
                found |= dict.fromkeys((join(path, name) for path in group), WeightOrigin(object()))
        return found

    def _selection(self, own: Params) -> tuple[dict[str, str], set[str]]:
        """The paths that get factors, each with the first path of its weight; and the frozen ones.

        Any name of a tied weight selects it. Raises unless the globs fit these params.
        """
        weights, info = by_path(own), self.inner._info()
        firsts, frozen = {path: path for path in weights}, info.frozen(own)
        for group in contract.copies(info.origins(own))[0]:
            if held := [name for name in group if name in weights]:
                firsts |= dict.fromkeys(group, held[0])
        names = list(firsts)
        matrices = [name for name in names if _is_matrix(weights[firsts[name]])]
        tuned = {firsts[n] for p in self._paths for n in _matching(p, matrices, names, frozen)}
        trained = {firsts[n] for p in self._train for n in require_match("lora's train", p, names)}
        with_factors = {path: firsts[path] for path in weights if firsts[path] in tuned}
        return with_factors, frozen | {path for path in weights if firsts[path] not in trained}


def _is_matrix(weight: Any) -> bool:
    return trees.is_float(weight) and weight.ndim >= 2 and weight.size > 0


def _matching(pattern: str, matrices: list[str], names: list[str], frozen: set[str]) -> list[str]:
    """The matrices that a glob selects, of which there must be at least one."""
    if found := [name for name in matrices if matches(pattern, name)]:
        return found
    if found := sorted(path for path in frozen if matches(pattern, path)):
        raise ValueError(
            f"lora's pattern {pattern!r} selects no matrix that can train: the module has "
            f"frozen {listing(found, 3)}. Leave its layers trainable, since lora freezes them."
        )
    others = [name for name in names if matches(pattern, name)]
    raise ValueError(
        f"lora's pattern {pattern!r} selects no matrix"
        f"{f', only {listing(others, 3)}' if others else ''}."
        f"{glob_suggestion(pattern, matrices)} The matrices are: {listing(matrices)}."
    )


@jax.jit
def _squares(weight: LowRankSum) -> jax.Array:
    """The sums of squares of a merge's rounding error, and of the change that it is to make."""
    base, limits = trees.widen(weight.base), jnp.finfo(weight.base.dtype)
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


def is_factor(path: Any, paths: Collection[str]) -> bool:
    """Whether a path is that of a factor of one of these weights."""
    weight, _, name = str(path).rpartition("/")
    return name in NAMES and weight in paths


def scales(params: Params) -> dict[str, dict[str, float]]:
    """The rank and alpha of each module that has factors, by its place."""
    parts = jax.tree.leaves_with_path(params, lambda node: isinstance(node, Tuned))
    tuned = {join(*names_of(keys)): part for keys, part in parts if isinstance(part, Tuned)}
    return {place: {"rank": part.rank, "alpha": part.alpha} for place, part in tuned.items()}


def _new_factors(
    key: jax.Array, weight: jax.Array, rank: int, use: WeightUse | None
) -> list[jax.Array]:
    """`A` and `B`: matrices, or stacks of them, whose product is 0.

    In the stack's shape, an axis of the weight that belongs to the matrices has length 1.
    """
    shape, stack = weight.shape, []
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if use is not None and not use.summed & use.kept:
        axes, first = sorted(use.summed | use.kept), min(use.summed)
        if min(use.kept) < first < max(use.kept):  # As in "btd,hdk->bthk": a matrix for each head.
            axes = axes[axes.index(first) :]
        leading = use.summed if axes[0] in use.summed else use.kept
        split = next(place for place, axis in enumerate(axes) if axis not in leading)
        last = max((a for a, size in enumerate(shape) if a not in axes and size > 1), default=-1)
        stack = [1 if axis in axes else shape[axis] for axis in range(last + 1)]
        rows, columns = (math.prod(shape[a] for a in part) for part in (axes[:split], axes[split:]))
    dtype = jnp.promote_types(weight.dtype, jnp.float32)
    a = jax.random.normal(key, (*stack, rows, rank), dtype) / math.sqrt(rows)
    return [a, jnp.zeros((*stack, rank, columns), dtype)]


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
