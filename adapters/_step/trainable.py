"""Which weights train: not frozen ones, nor constants, and tied ones together."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.contract import Adapter, copies
from adapters._core.errors import listing
from adapters._core.paths import all_nearby, by_path, matches, replace_by_path, require_match
from adapters._core.trees import Params, PyTree, States, is_inexact
from adapters._jaxpr.analysis import flow, may_be_nonzero
from adapters._step.forward import Forward, Outcome
from adapters._step.objective import total

FreezeSpec = str | Iterable[str] | Callable[[str], bool] | None
PROBE = "+"  # No term of a loss and no group of them has this name.


def only(tree: PyTree, paths: Collection[str]) -> Any:
    """`tree` with None in place of every other leaf, so that Optax sees its own structure."""
    kept = [leaf if path in paths else None for path, leaf in by_path(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), kept)


def merge(tree: PyTree, part: PyTree) -> Any:
    """Put back what `only` took."""
    return replace_by_path(tree, by_path(part))


class Freeze:
    """Globs or a predicate on paths, together with what the module itself has frozen."""

    def __init__(self, spec: FreezeSpec, adapter: Adapter) -> None:
        self._adapter = adapter
        self._predicate = spec if callable(spec) else None
        given: Any = () if spec is None or callable(spec) else spec
        several = isinstance(given, Iterable) and not isinstance(given, str)
        self._patterns = list(given) if several else [given]
        if not all(isinstance(pattern, str) for pattern in self._patterns):
            raise TypeError(
                f"freeze takes a glob such as 'backbone/*', a list of globs, or a function of "
                f"the path that returns True to freeze it. Got {spec!r}."
            )

    def check(self, params: Params, states: States) -> None:
        """Raise if a pattern selects nothing."""
        state_paths = list(by_path(states))
        paths = [*by_path(params), *state_paths, *map(self._adapter.layer_path, state_paths)]
        for pattern in self._patterns:
            require_match("freeze", pattern, list(dict.fromkeys(paths)))

    def trainable(self, params: Params) -> set[str]:
        """The paths that get a gradient. Integer leaves cannot."""
        floats = (p for p, a in by_path(params).items() if is_inexact(a))
        own = self._adapter._info().frozen(params)
        return {path for path in floats if not (self.selects(path) or path in own)}

    def frozen(self, params: Params) -> set[str]:
        return by_path(params).keys() - self.trainable(params)

    def held(self, params: Params, states: States) -> set[str]:
        """The paths of the states of frozen layers."""
        own = (info := self._adapter._info()).frozen(params) - info.frozen_alone
        if not (own or self._patterns or self._predicate):
            return set()
        among_frozen = all_nearby({p: p in own or self.selects(p) for p in by_path(params)})

        def is_held(state_path: str) -> bool:
            layer = self._adapter.layer_path(state_path).rpartition("/")[0]
            return self.selects_state(state_path) or state_path in own or among_frozen(layer)

        return set(filter(is_held, by_path(states)))

    def hold_states(self, params: Params, new: States, old: States) -> States:
        """`new`, except for the states of frozen layers."""
        held = self.held(params, old)
        return merge(new, only(old, held)) if held else new

    def selects_state(self, path: str) -> bool:
        by_layer = self.selects(self._adapter.layer_path(path))
        return by_layer or any(matches(pattern, path) for pattern in self._patterns)

    def selects(self, path: str) -> bool:
        is_chosen = self._predicate is not None and bool(self._predicate(path))
        return is_chosen or any(matches(pattern, path) for pattern in self._patterns)


@dataclasses.dataclass
class Constants:
    """The weights that traces have found to get no gradient, kept since `flush` has no batch.

    Such weights keep their optimizer state, so a save does not depend on the loss or the batch.

    Attributes:
        stopped: Paths that the loss reads, but only behind `stop_gradient` or the like.
        unused: Under `method=`, paths that it does not read at all.
        doubtful: Paths that it reads, for which only the gradient's value can tell.
    """

    stopped: set[str] = dataclasses.field(default_factory=set)
    unused: set[str] = dataclasses.field(default_factory=set)
    doubtful: set[str] = dataclasses.field(default_factory=set)

    def find(self, forward: Forward, pull_back: Callable[..., Params], seeds: PyTree) -> set[str]:
        """Note and return the paths whose gradient, in this trace, is 0 whatever the cotangent."""
        jaxpr, grads = jax.make_jaxpr(pull_back, return_shape=True)(seeds)
        sources = [name == PROBE or PROBE not in seeds for name in sorted(seeds)]
        paths, reached = list(by_path(grads)), flow(jaxpr, sources)
        idle = {path for path, mark in zip(paths, reached, strict=True) if not mark}
        # A custom rule may give a gradient without reading its cotangent.
        nonzero = set(itertools.compress(paths, may_be_nonzero(jaxpr, sources))) if idle else set()
        if not (idle and (any(reached) or nonzero)):  # With none, the optimizer has its own ways.
            return set()
        read = _read_by_loss(forward, idle)
        stopped = read - nonzero
        unused = idle - read - nonzero if forward.adapter._get_calling().method else set()
        self.doubtful |= read & nonzero
        self.stopped |= stopped
        self.unused |= unused
        return stopped | unused

    def held(self, new: Params, old: Params, grads: Params) -> Params:
        """`new`, with each constant as it was, unless another batch or loss gave it a gradient."""
        if not (paths := self.stopped | self.unused | self.doubtful):
            return new
        after, before, given = by_path(new), by_path(old), by_path(grads)
        kept = {p: jnp.where(given[p].any(), after[p], before[p]) for p in paths & given.keys()}
        return replace_by_path(new, after | kept)


def probe(outcome: Outcome) -> dict[str, jax.Array]:
    """A further value to differentiate, where weight decay would hide what the data reaches."""
    is_mixed = len({term.is_weight_decay for term in outcome.terms.values()}) == 2
    return {PROBE: _without_decay(outcome)} if is_mixed else {}


def _without_decay(outcome: Outcome) -> jax.Array:
    return total({name: term for name, term in outcome.terms.items() if not term.is_weight_decay})


def _read_by_loss(forward: Forward, among: set[str]) -> set[str]:
    """The paths on whose values the loss depends."""
    params = forward.state.params
    part = only(params, among)
    jaxpr = jax.make_jaxpr(lambda few: _without_decay(forward(merge(params, few))))(part)
    [read] = flow(jaxpr, [1 << place for place in range(len(among))])
    return {path for place, path in enumerate(by_path(part)) if read >> place & 1}


class Ties:
    """Trains the copies of one weight, among some paths, as one.

    Each copy keeps its own path, so a part can be frozen or loaded on its own. Copies count as one
    weight for as long as they are equal: the optimizer sees their summed gradient at the first
    path, and the others follow it.
    """

    def __init__(self, paths: Collection[str], adapter: Adapter, params: Params) -> None:
        origins = adapter._info().origins(params)
        groups, doubtful = copies({p: origin for p, origin in origins.items() if p in paths})
        if doubtful:
            raise ValueError(
                f"{listing(doubtful[0])} hold the same array in different layers, which may be "
                "meant as one weight or as two. To tie them, hold it once, as eqx.nn.Shared does. "
                "To train each on its own, give one a copy: jnp.copy(array)."
            )
        values = by_path(params) if groups else {}
        pairs = ((first, path) for first, *others in groups for path in others)
        self._ties = [(a, b, jnp.array_equal(values[a], values[b])) for a, b in pairs]

    def summed(self, grads: Params) -> Params:
        new = by_path(grads) if self._ties else {}
        for first, path, equal in self._ties:
            new[first] = new[first] + jnp.where(equal, new[path], 0)
            new[path] = jnp.where(equal, 0, new[path])
        return replace_by_path(grads, new) if new else grads

    def followed(self, params: Params) -> Params:
        old = by_path(params) if self._ties else {}
        new = {path: jnp.where(equal, old[first], old[path]) for first, path, equal in self._ties}
        return replace_by_path(params, new) if new else params
