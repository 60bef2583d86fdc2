"""The steps of an ensemble: those of its members, side by side on one stacked state."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch, PerMemberBatch
from adapters._core.paths import by_path
from adapters._core.trees import Preds, PyTree, States, select, shapes_of, static
from adapters._ensemble.members import MemberNames
from adapters._ensemble.vectorize import TracedGroup
from adapters._scoring.sums import Observed
from adapters._step.report import Accumulator, Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps

_AT_THE_TOP = ("params", "states", "opt_state", "rng", "ema_params")

MemberStep = Callable[[Steps, TrainState, Batch], tuple[PyTree, PyTree]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked(TrainState):
    """The members' states, each array with one entry for each, unless all share a frozen one.

    `step` is the ensemble's own, and moves as long as any member's does. The names of the fields
    are the saved format.

    Attributes:
        rest: The members' other fields, their steps among them.
        until: The step at which each member holds its weights.
        diverged: Whether each has met a loss that was not finite, and so holds its weights too.
    """

    rest: Any = None
    until: Any = None
    diverged: Any = None

    @classmethod
    def of(cls, members: TrainState, step: Any, until: Any, diverged: Any) -> "Stacked":
        top = {name: getattr(members, name) for name in _AT_THE_TOP}
        rest = members.replace(**dict.fromkeys(_AT_THE_TOP))
        return cls(**top, step=step, rest=rest, until=until, diverged=diverged)

    @property
    def members(self) -> TrainState:
        """The same arrays, in the structure of the first member's state."""
        return self.rest.replace(**{name: getattr(self, name) for name in _AT_THE_TOP})

    @property
    def live(self) -> jax.Array:
        return (self.rest.step < self.until) & ~self.diverged


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reports(Report):
    """The reports of an ensemble's members. `values` are the stacked leaves of those reports.

    Attributes:
        each: The structure of each member's report.
        kinds: One member for each kind of program among them.
        finite: In training, whether any member is left that has not diverged.
        live: In training, which members took this step.
        failed: Which of those diverged in it.
    """

    each: tuple[Any, ...] = static(default=())
    kinds: tuple[int, ...] = static(default=())
    live: jax.Array | None = None
    failed: jax.Array | None = None

    def gathered(self) -> dict[int, PyTree]:
        return self.each[0].unflatten(self.values).gathered()

    def accumulator(self) -> Accumulator:
        return MemberAccumulators(self)


class _Results(NamedTuple):
    """The state's `arrays` that a step gives and the `leaves` of its other result, stacked.

    `likes` are each member's shapes of that result, and `kinds` a member of each kind of program.
    """

    arrays: list[jax.Array]
    leaves: list[jax.Array]
    likes: list[PyTree]
    kinds: tuple[int, ...]

    def tree(self) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.likes[0]), self.leaves)

    def reports(self, states: States = None, **more: Any) -> Reports:
        scored = sum((self.likes[number].scored for number in self.kinds), ())
        more |= {"each": tuple(map(jax.tree.structure, self.likes)), "kinds": self.kinds}
        return Reports(self.leaves, [], None, states, self.likes[0].keys, scored, **more)


class MemberSteps:
    """The steps that run on a `Stacked` state. A batch is for all members, or a `PerMemberBatch`.

    Args:
        likes: The shapes of the members' own states.
        shared: The paths that have one array for all.
        spread: Whether the other arrays are split over devices.
    """

    def __init__(
        self,
        steps: Sequence[Steps],
        likes: Sequence[TrainState],
        names: MemberNames,
        shared: frozenset[str],
        spread: bool,
    ) -> None:
        self._steps, self._likes, self._names, self._spread = steps, likes, names, spread
        self.adapter, self.step_config = steps[0].adapter, steps[0].step_config
        self._places = [place for place, path in enumerate(by_path(likes[0])) if path not in shared]

    def train(self, state: Stacked, batch: Batch) -> tuple[Stacked, Reports]:
        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[TrainState, Report]:
            own, report = steps.train(own, batch)
            return own, _bare(report)

        live, skips = state.live, np.array([steps.step_config.skips for steps in self._steps])
        new, results = self._advance(one, state, batch, live)
        failed = live & ~(results.tree().finite | skips)
        goes_on = ~(state.diverged | failed).all()
        new = new.replace(
            step=state.step + (new.rest.step - state.rest.step).max(),
            diverged=state.diverged | (failed & goes_on),
        )
        return new, results.reports(finite=goes_on, live=live, failed=failed)

    def flush(self, state: Stacked) -> Stacked:
        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[TrainState, None]:
            return steps.flush(own), None

        new, _ = self._advance(one, state, Batch(None), ~state.diverged)
        moved = jnp.where(state.live, new.rest.step - state.rest.step, 0)
        return new.replace(step=state.step + moved.max())

    def test(self, state: Stacked, batch: Batch) -> Reports:
        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[States, Report]:
            report = steps.test(own, batch)
            return report.states, _bare(report)

        states, results = self._infer(one, state, batch)
        return results.reports(states)

    def predict(self, state: Stacked, batch: Batch) -> tuple[Preds, States]:
        """Each output has the members on its last axis, so that its rows still come first."""

        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[States, Preds]:
            return steps.predict(own, batch)[::-1]

        states, results = self._infer(one, state, batch)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), results.tree()), states

    def _advance(
        self, step: MemberStep, state: Stacked, batch: Batch, live: jax.Array
    ) -> tuple[Stacked, _Results]:
        """Take a step that gives a new state, which only the `live` members keep."""

        def kept(steps: Steps, own: TrainState, batch: Batch, live: jax.Array) -> PyTree:
            new, result = step(steps, own, batch)
            new, old = jax.tree.leaves(new), jax.tree.leaves(own)
            return [select(live, new[place], old[place]) for place in self._places], result

        results = self._map(kept, state, batch, live)
        leaves, structure = jax.tree.flatten(state.members)
        changed = dict(zip(self._places, results.arrays, strict=True))
        members = jax.tree.unflatten(structure, [changed.get(i, a) for i, a in enumerate(leaves)])
        return Stacked.of(members, state.step, state.until, state.diverged), results

    def _infer(self, step: MemberStep, state: Stacked, batch: Batch) -> tuple[States, _Results]:
        """Take a step that gives the module's states, or None if it leaves them as they were."""

        def with_states(steps: Steps, own: TrainState, batch: Batch) -> PyTree:
            states, result = step(steps, own, batch)
            after, before = by_path(states), by_path(own.states)
            return [after.get(path, leaf) for path, leaf in before.items()], result

        results = self._map(with_states, state, batch)
        return jax.tree.unflatten(jax.tree.structure(state.states), results.arrays), results

    def _map(
        self, step: Callable[..., PyTree], state: Stacked, batch: Batch, *more: jax.Array
    ) -> _Results:
        """Each member's step, which gives a list of arrays and one more result."""
        arrays, count = dict(enumerate(jax.tree.leaves(state.members))), len(self._steps)
        lanes = None
        if isinstance(batch, PerMemberBatch):
            lanes = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:]), Batch(*batch))
        own = {place: arrays.pop(place) for place in self._places}, lanes, more

        def call(number: int, own: PyTree, shared: PyTree) -> PyTree:
            leaves = [leaf for _, leaf in sorted((own[0] | shared[0]).items())]
            member = jax.tree.unflatten(jax.tree.structure(self._likes[number]), leaves)
            return step(self._steps[number], member, own[1] or shared[1], *own[2])

        calls = [self._names.noted(i, functools.partial(call, i)) for i in range(count)]
        alike = TracedGroup(calls, own, (arrays, None if lanes else batch))
        firsts, likes = zip(*alike.results, strict=True)
        self._names.require_alike("results", list(map(_comparable, likes)))
        results, split = alike.run(self._spread), len(firsts[0])
        kinds = tuple(kind[0] for kind in alike.kinds)
        return _Results(results[:split], results[split:], list(likes), kinds)


def _bare(report: Report) -> Report:
    return dataclasses.replace(report, preds=None, states=None)


def _comparable(result: PyTree) -> PyTree:
    """A report with its metrics under the names that the user knows them by."""
    if not isinstance(result, Report):
        return result
    logs = {key: log.value for key, log in result.log_values().items()}
    return {"logs": logs, "sums": jax.tree.leaves(result)}


_DIVERGED = -1


class MemberAccumulators(Accumulator):
    """The members' totals, stacked, and how many batches each took. A metric is an array.

    A member that took none, or diverged, has NaN for its metrics.
    """

    def __init__(self, like: Reports) -> None:
        one = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in like.values]
        self._each = [Accumulator(structure.unflatten(one)) for structure in like.each]
        stacked = jax.tree.map(
            lambda *own: np.stack(own), *(accumulator.empty for accumulator in self._each)
        )
        self.keys, self.empty = self._each[0].keys, (*stacked, np.zeros(len(like.each), np.int32))
        self.layout = like.keys, shapes_of(self.empty)

    def add(self, totals: PyTree, report: Report, keep: jax.Array | None = None) -> PyTree:
        assert isinstance(report, Reports)

        def one(
            accumulator: Accumulator, structure: Any, own: PyTree, shared: None = None
        ) -> PyTree:
            totals, leaves, live = own
            report = structure.unflatten(leaves)
            return accumulator.add(totals, report, None if live is None else live & report.finite)

        *sums, counts = totals
        own, first = (tuple(sums), report.values, report.live), (self._each[0], report.each[0])
        if sums[1]:  # A metric that merges in its own way may hold numbers of its member's.
            adds = list(map(functools.partial, [one] * len(counts), self._each, report.each))
            sums = jax.tree.unflatten(jax.tree.structure(sums), TracedGroup(adds, own, None).run())
        else:
            sums = jax.vmap(functools.partial(one, *first))(own)
        if report.failed is None:
            return *sums, counts + 1
        return select(
            keep, (*sums, jnp.where(report.failed, _DIVERGED, counts + report.live)), totals
        )

    def read(self, totals: PyTree, steps: int, observed: Observed | None = None) -> dict[str, Any]:
        *sums, counts = jax.tree.map(np.array, totals)

        def of_member(number: int) -> dict[str, Any]:
            gathered = jax.tree.map(lambda leaf: leaf[:, number], observed and observed.gathered)
            seen = observed and observed._replace(gathered=gathered)
            own = jax.tree.map(lambda leaf: leaf[number], sums)
            return self._each[number].read(own, counts[number], seen)

        each = list(map(of_member, range(len(counts))))
        # In place of the arrays or the dict of a metric, a member may have a single NaN.
        values = {key: [own.get(key, np.nan) for own in each] for key in max(each, key=len)}
        logs = {key: np.array(np.broadcast_arrays(*own)) for key, own in values.items()}
        if (counts > 0).all():
            return logs
        return {key: np.where(counts > 0, value.T, np.nan).T for key, value in logs.items()}
