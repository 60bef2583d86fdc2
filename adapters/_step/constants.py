"""Weights that the loss gives no gradient, which an optimizer's weight decay must not shrink."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from adapters._core.contract import calling_of
from adapters._core.jaxprs import flow, may_be_nonzero
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params
from adapters._step.forward import Forward, Outcome
from adapters._step.freeze import merge, only
from adapters._step.objective import total

Seeds = dict[str, jax.Array]
PROBE = "+"  # No term of a loss and no group of them has this name.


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

    def find(
        self, forward: Forward, pull_back: Callable[[Seeds], Params], seeds: Seeds
    ) -> set[str]:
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
        unused = idle - read - nonzero if calling_of(forward.adapter).method else set()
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
    is_mixed = 0 < len(outcome.losses.decays) < len(outcome.terms)
    return {PROBE: _without_decay(outcome)} if is_mixed else {}


def zeroed(grads: Params, paths: set[str]) -> Params:
    return merge(grads, jax.tree.map(jnp.zeros_like, only(grads, paths))) if paths else grads


def _without_decay(outcome: Outcome) -> jax.Array:
    decays = outcome.losses.decays
    return total({name: term for name, term in outcome.terms.items() if name not in decays})


def _read_by_loss(forward: Forward, among: set[str]) -> set[str]:
    """The paths on whose values the loss depends."""
    params = forward.state.params
    part = only(params, among)
    jaxpr = jax.make_jaxpr(lambda few: _without_decay(forward(merge(params, few))))(part)
    [read] = flow(jaxpr, [1 << place for place in range(len(among))])
    return {path for place, path in enumerate(by_path(part)) if read >> place & 1}
