"""The state with which training goes on, once the optimizer or what is frozen has changed."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeAlias

from adapters._core.contract import Weights
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params, States
from adapters._step.state import TrainState
from adapters._step.steps import Steps

Regroup: TypeAlias = Callable[[Params, States], Weights]


class Restart(NamedTuple):
    """A change of options, and the state that follows from it.

    Attributes:
        steps: The new steps.
        changes: The names of the options that were assigned.
        regroup: Sorts the weights anew, if the module's own layers have been frozen or unfrozen.
        rates: Where the old state holds its learning rates.
    """

    steps: Steps
    changes: Collection[str]
    regroup: Regroup | None
    rates: Collection[str]

    @property
    def is_needed(self) -> bool:
        return self._was_asked_for or self.regroup is not None

    def state_after(self, state: TrainState) -> TrainState:
        # Without `ema=`, those weights were the old optimizer's own.
        if "optimizer" in self.changes and self.steps.recipe.ema is None:
            state = state.replace(ema_params=None)
        new = self.steps.restart(state if self.regroup is None else _regrouped(self.regroup, state))
        if self._was_asked_for:
            return new
        old = by_path(state)
        return replace_by_path(new, {path: old[path] for path in self.rates})

    @property
    def _was_asked_for(self) -> bool:
        return "optimizer" in self.changes or "freeze" in self.changes


def _regrouped(regroup: Regroup, state: TrainState) -> TrainState:
    params, states = regroup(state.params, state.states)
    if (average := state.ema_params) is not None:
        average = regroup(average, state.states)[0]
    return state.replace(params=params, states=states, ema_params=average)
