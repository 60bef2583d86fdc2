"""The engine of an `Ensemble`: its members' engines build and check, and it runs them as one."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch, Lanes
from adapters._core.keys import seed_key
from adapters._core.roster import Roster
from adapters._data.layout import Columns, Layout
from adapters._data.shuffle import Shuffle
from adapters._data.source import Source
from adapters._runtime.engine import Engine
from adapters._runtime.placement import OneDevice, OnMesh, Placement, shapes_in_place
from adapters._runtime.programs import TestProgram
from adapters._runtime.shelf import P
from adapters._runtime.stack import Stack, placement_of, shared_paths, stacked
from adapters._runtime.starting_weights import StartingWeights
from adapters._runtime.training import TrainProgram
from adapters._step.members import MemberSteps, Stacked
from adapters._step.report import Reports
from adapters._step.state import TrainState
from adapters._step.steps import Steps

FOR_EVER = np.iinfo(np.int32).max


class EnsembleEngine(Engine):
    """Its state is a `Stack` of the members' states, and theirs are cut from that on demand.

    A member may be changed at any time, as by a callback. Then the stack is made anew.
    """

    roster: Roster

    def __init__(self, members: Sequence[Engine], roster: Roster) -> None:
        self._members, self._first = members, members[0]
        self._made_for: object = None
        self._versions: list[tuple[object, int]] = []
        first = self._first
        super().__init__(first.make_steps, first.start, first.settings, first.seed, **first.options)
        self.roster = roster

    @property
    def members(self) -> Sequence[Engine]:
        return self._members

    @property
    def state(self) -> Stack:
        self._follow_members()
        assert isinstance(self._state, Stack)
        return self._state

    def adopt(self, state: TrainState, sample: Batch | None = None) -> None:
        super().adopt(state, sample)
        self._release()

    def follow_mesh(self) -> None:
        for member in self._members:
            member.follow_mesh()

    def for_method(self, name: str) -> Engine:
        members = [member.for_method(name) for member in self._members]
        if name not in self._by_method or self._by_method[name].members != members:
            self._by_method[name] = EnsembleEngine(members, self.roster)
        return self._by_method[name]

    def keep_columns(self, columns: Columns) -> None:
        self.columns = columns
        for member in self._members:
            member.keep_columns(columns)

    def layout(self, batch_size: int | None = None, predicting: bool = False) -> Layout:
        return self._first.layout(batch_size, predicting)

    def open(self, data: Any, layout: Layout, class_weight: Any = None, **given: Any) -> Source:
        """Open a source, with a lane for each member if they would not all shuffle alike."""
        if given.get("shuffle") and len(set(map(_start_of, self._members))) > 1:
            given |= {"shuffle": self._shuffles, "lanes": len(self._members)}
        elif given.get("shuffle"):
            given |= {"shuffle": lambda: [Shuffle(self.state.number("rng")[0])]}
        return self._first.open(data, layout, class_weight, **given)

    def prepare(self, kind: type[P], source: Source, layout: Layout, samples: bool = False) -> P:
        """Build every member. All get the same data, so one for each kind of program checks it."""
        self._require_options()
        self._first.prepare(kind, source, layout, samples)
        for number, member in enumerate(self._members[1:], 1):
            self.roster.noted(number, member.get_ready)(kind, source.sample)
        if kind is TrainProgram:
            self._share_mean_weights(self._first)
        batch = source.sample
        if source.lanes > 1:
            batch = Lanes(*jax.tree.map(lambda leaf: np.concatenate([leaf] * source.lanes), batch))
        self._follow_members()
        program = self._program(kind, batch, 0, None, lambda: batch)
        if isinstance(program, TrainProgram | TestProgram) and isinstance(program.report, Reports):
            for number in program.report.kinds[1:]:
                self.roster.noted(number, self._members[number].prepare)(kind, source, layout)
                if kind is TrainProgram:  # Its loss may bring weights that the first's does not.
                    self._share_mean_weights(self._members[number])
            self._follow_members()
            program = self._program(kind, batch, 0, None, lambda: batch)
        self.keep_columns(layout.columns)
        self.directions |= self._first.directions
        for member in self._members:  # The names of validation sets are learned later.
            member.directions = self.directions
        return program

    def waiting(self, held_too: bool = False) -> int:
        if "rest/pending/batches" not in self.state.paths:
            return 0
        names = ["rest/pending/batches", "rest/step", "until", "diverged"]
        batches, steps, until, diverged = map(np.array, self.state.numbers(names))
        return int(batches.max(where=~diverged & (held_too | (steps < until)), initial=0))

    def has_lost_members(self) -> bool:
        return any(self.state.number("diverged"))

    def begin(self) -> None:
        """Before a new run: count from the member that is furthest behind, and clear `diverged`."""
        steps = np.array(self.state.number("rest/step"), np.int32)
        self._assign(step=steps.min(), diverged=np.zeros(len(steps), bool))

    def hold(self, until: Sequence[int]) -> None:
        """Let each member train up to its step, and hold its weights from there on."""
        self._assign(until=np.minimum(until, FOR_EVER).astype(np.int32))

    def _share_mean_weights(self, prepared: Engine) -> None:
        entries = prepared.mean_weights()
        for member in self._members:
            member.set_mean_weights(entries)

    def _require_options(self) -> None:
        for number, member in enumerate(self._members):
            if member.settings.eager:
                raise ValueError(
                    f"An Ensemble is always compiled, but {self.roster.name(number)} has "
                    f"run_eagerly=True. To debug that one alone, call ensemble[{number}].fit(...)."
                )
            if member.recipe.accumulate_steps != self._first.recipe.accumulate_steps:
                raise ValueError(
                    f"The members step together, but {self.roster.name(number)} has other "
                    "accumulate_steps than the first. Make an Ensemble for each number."
                )

    def _assign(self, **fields: np.ndarray) -> None:
        if any(self.state.number(name) != new.tolist() for name, new in fields.items()):
            with self.state.borrowed() as state:
                new = state.replace(**fields)
            self.adopt(new)

    def _shuffles(self) -> list[Shuffle]:
        keys, steps, step = self.state.numbers(["rng", "rest/step", "step"])
        return [Shuffle(key, own - step) for key, own in zip(keys, steps, strict=True)]

    def _follow_members(self) -> None:
        if self._versions != self._present_versions():
            self._stack()
        elif any(member.state.is_at_hand for member in self._members):
            self._release()

    def _present_versions(self) -> list[tuple[object, int]]:
        return [(member.version, member.state.version) for member in self._members]

    def _stack(self) -> None:
        """Stack the members' states. The programs last, unless a member was reconfigured."""
        states = [member.state for member in self._members]
        likes = [shapes_in_place(m.abstract_state(Batch(None)), m.placement) for m in self._members]
        self.roster.require_alike("states", likes)
        shared = shared_paths(states)
        members = stacked(states, shared)
        standing = members.step.min(), np.full_like(members.step, FOR_EVER), members.step < 0
        if self._state is not None:
            standing = jax.device_get([self._state.lend(n) for n in ("step", "until", "diverged")])
        whole = Stacked.of(members, *standing)
        made_for = [member.version for member in self._members], shared
        if made_for == self._made_for:
            return self.adopt(whole)
        self._remake(likes, shared)
        self._state, self._made_for = Stack(whole, self.placement, shared), made_for
        self._release()

    def _remake(self, likes: list[TrainState], shared: frozenset[str]) -> None:
        first, self._state, self._made_for, self._likes = self._first, None, None, likes
        self.options, self.sample = first.options, first.sample
        placement = placement_of(len(likes), first.placement, shared)
        self._place(first.settings._replace(placement=placement), first.start)
        # Building is left to the members, so these steps lack the methods for that.
        steps, spread = list(map(_steps_alone, self._members)), isinstance(placement, OnMesh)
        self.steps = MemberSteps(steps, likes, self.roster, shared, spread)  # type: ignore[assignment]

    def _release(self) -> None:
        """Let the members drop their own arrays, which the stack is about to leave behind."""
        assert isinstance(self._state, Stack)
        for number, (member, like) in enumerate(zip(self._members, self._likes, strict=True)):
            member.state.defer(functools.partial(self._state.member, number, like))
        self._versions = self._present_versions()

    def _steps_for(self, placement: Placement, start: StartingWeights, options: Any) -> Steps:
        return self._first.steps


def _steps_alone(member: Engine) -> Steps:
    """Within an ensemble, a member lies whole on one device."""
    return member.steps_on(OneDevice()) if isinstance(member.placement, OnMesh) else member.steps


def _start_of(member: Engine) -> tuple[int, ...]:
    """What decides how a model shuffles."""
    if not member.built:
        return *seed_key(member.seed).tolist(), 0
    return *member.state.number("rng"), member.state.number("step")
