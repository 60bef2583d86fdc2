"""The steps of an ensemble: those of its members, side by side on one stacked state."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.batch import Batch, Lanes
from adapters._core.mapping import Alike
from adapters._core.paths import by_path
from adapters._core.roster import Roster
from adapters._core.trees import Preds, PyTree, States, select
from adapters._step.report import Report, Reports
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


class MemberSteps:
    """The steps that run on a `Stacked` state. `likes` are the shapes of the members' own states.

    A batch is either for all members, or in `Lanes`. The `shared` paths have one array for all,
    and the others may be `spread` over devices.
    """

    def __init__(
        self,
        steps: Sequence[Steps],
        likes: Sequence[TrainState],
        roster: Roster,
        shared: frozenset[str],
        spread: bool,
    ) -> None:
        self._steps, self._likes, self._roster, self._spread = steps, likes, roster, spread
        self.adapter, self.recipe = steps[0].adapter, steps[0].recipe
        self._places = [place for place, path in enumerate(by_path(likes[0])) if path not in shared]

    def train(self, state: Stacked, batch: Batch) -> tuple[Stacked, Reports]:
        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[TrainState, Report]:
            own, report = steps.train(own, batch)
            return own, _bare(report)

        live = state.live
        new, leaves, likes = self._advance(one, state, batch, live)
        finite = jax.tree.unflatten(jax.tree.structure(likes[0]), leaves).finite
        failed = live & ~finite & (not self.recipe.skips)
        goes_on = ~(state.diverged | failed).all()
        new = new.replace(
            step=state.step + (new.rest.step - state.rest.step).max(),
            diverged=state.diverged | (failed & goes_on),
        )
        return new, self._reports(leaves, likes, finite=goes_on, live=live, failed=failed)

    def flush(self, state: Stacked) -> Stacked:
        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[TrainState, None]:
            return steps.flush(own), None

        new = self._advance(one, state, Batch(None), ~state.diverged)[0]
        moved = jnp.where(state.live, new.rest.step - state.rest.step, 0)
        return new.replace(step=state.step + moved.max())

    def test(self, state: Stacked, batch: Batch) -> Reports:
        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[States, Report]:
            report = steps.test(own, batch)
            return report.states, _bare(report)

        states, leaves, likes = self._infer(one, state, batch)
        return self._reports(leaves, likes, states=states)

    def predict(self, state: Stacked, batch: Batch) -> tuple[Preds, States]:
        """Each output has the members on its last axis, so that its rows still come first."""

        def one(steps: Steps, own: TrainState, batch: Batch) -> tuple[States, Preds]:
            return steps.predict(own, batch)[::-1]

        states, leaves, likes = self._infer(one, state, batch)
        preds = [jnp.moveaxis(leaf, 0, -1) for leaf in leaves]
        return jax.tree.unflatten(jax.tree.structure(likes[0]), preds), states

    def _advance(
        self, step: MemberStep, state: Stacked, batch: Batch, live: jax.Array
    ) -> tuple[Stacked, list[jax.Array], list[PyTree]]:
        """Take a step that gives a new state, which only the `live` members keep."""
        leaves, structure = jax.tree.flatten(state.members)

        def kept(steps: Steps, own: TrainState, batch: Batch, live: jax.Array) -> PyTree:
            new, result = step(steps, own, batch)
            new, old = jax.tree.leaves(new), jax.tree.leaves(own)
            return [select(live, new[place], old[place]) for place in self._places], result

        new, others, likes = self._map(kept, state, batch, live)
        changed = dict(zip(self._places, new, strict=True))
        members = jax.tree.unflatten(structure, [changed.get(i, a) for i, a in enumerate(leaves)])
        return Stacked.of(members, state.step, state.until, state.diverged), others, likes

    def _infer(
        self, step: MemberStep, state: Stacked, batch: Batch
    ) -> tuple[States, list[jax.Array], list[PyTree]]:
        """Take a step that gives the module's states, or None if it leaves them as they were."""

        def with_states(steps: Steps, own: TrainState, batch: Batch) -> PyTree:
            states, result = step(steps, own, batch)
            after, before = by_path(states), by_path(own.states)
            return [after.get(path, leaf) for path, leaf in before.items()], result

        states, others, likes = self._map(with_states, state, batch)
        return jax.tree.unflatten(jax.tree.structure(state.states), states), others, likes

    def _map(
        self, step: Callable[..., PyTree], state: Stacked, batch: Batch, *more: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array], list[PyTree]]:
        """Each member's step, which gives a list of arrays and one more result.

        Returns that list and that result's leaves, stacked, and each member's shapes of the result.
        """
        leaves, count = jax.tree.leaves(state.members), len(self._steps)
        lanes = None
        if isinstance(batch, Lanes):
            lanes = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:]), Batch(*batch))
        own = {place: leaves[place] for place in self._places}, lanes, more
        shared = {i: a for i, a in enumerate(leaves) if i not in own[0]}, None if lanes else batch

        def call(steps: Steps, like: TrainState, own: PyTree, shared: PyTree) -> PyTree:
            arrays = own[0] | shared[0]
            member = jax.tree.unflatten(jax.tree.structure(like), map(arrays.get, sorted(arrays)))
            return step(steps, member, own[1] or shared[1], *own[2])

        calls = map(functools.partial, [call] * count, self._steps, self._likes)
        alike = Alike.of([self._roster.noted(i, f) for i, f in enumerate(calls)], own, shared)
        likes = [result for _, result in alike.results]
        self._roster.require_alike("results", list(map(_comparable, likes)))
        results, first = alike(own, shared, self._spread), len(alike.results[0][0])
        return results[:first], results[first:], likes

    def _reports(self, leaves: list[jax.Array], likes: list[Report], **more: Any) -> Reports:
        each, first = tuple(map(jax.tree.structure, likes)), likes[0]
        more = {"states": None} | more
        return Reports(leaves, [], None, keys=first.keys, scored=first.scored, each=each, **more)


def _bare(report: Report) -> Report:
    return dataclasses.replace(report, preds=None, states=None)


def _comparable(result: PyTree) -> PyTree:
    """A report with its figures under the names that the user knows them by."""
    if not isinstance(result, Report):
        return result
    logs = {key: figure.value for key, figure in result.figures().items()}
    return {"logs": logs, "sums": jax.tree.leaves(result)}
