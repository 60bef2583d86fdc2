"""Exact figures for each member of an ensemble."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.mapping import Alike
from adapters._core.trees import PyTree, select, shapes_of
from adapters._step.report import Report, Reports
from adapters._step.totals import Tally

_DIVERGED = -1


def tally_of(like: Report) -> Tally:
    """What adds up reports of these shapes."""
    return Tallies(like) if isinstance(like, Reports) else Tally(like)


class Tallies(Tally):
    """The members' totals, stacked, and how many batches each took. A figure is an array.

    A member that took none, or diverged, has NaN for its figures.
    """

    def __init__(self, like: Reports) -> None:
        one = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in like.values]
        self._each = [Tally(structure.unflatten(one)) for structure in like.each]
        stacked = jax.tree.map(lambda *own: np.stack(own), *(tally.empty for tally in self._each))
        self.keys, self.empty = self._each[0].keys, (*stacked, np.zeros(len(like.each), np.int32))
        self.layout = like.keys, shapes_of(self.empty)

    def add(self, totals: PyTree, report: Report, keep: jax.Array | None = None) -> PyTree:
        assert isinstance(report, Reports)

        def one(tally: Tally, structure: Any, own: PyTree, shared: None = None) -> PyTree:
            totals, leaves, live = own
            report = structure.unflatten(leaves)
            return tally.add(totals, report, None if live is None else live & report.finite)

        *sums, counts = totals
        own, first = (tuple(sums), report.values, report.live), (self._each[0], report.each[0])
        if sums[1]:  # A metric that merges in its own way may hold numbers of its member's.
            adds = list(map(functools.partial, [one] * len(counts), self._each, report.each))
            sums = jax.tree.unflatten(jax.tree.structure(sums), Alike(adds, own, None).run())
        else:
            sums = jax.vmap(functools.partial(one, *first))(own)
        if report.failed is None:
            return *sums, counts + 1
        return select(
            keep, (*sums, jnp.where(report.failed, _DIVERGED, counts + report.live)), totals
        )

    def read(self, totals: PyTree, steps: int) -> dict[str, Any]:
        plain, folded, counts = jax.tree.map(np.array, totals)
        each = [
            tally.read((plain[i], jax.tree.map(lambda leaf, i=i: leaf[i], folded)), counts[i])
            for i, tally in enumerate(self._each)
        ]
        logs = {key: np.array([own[key] for own in each]) for key in each[0]}
        if (counts > 0).all():
            return logs
        return {key: np.where(counts > 0, value.T, np.nan).T for key, value in logs.items()}
