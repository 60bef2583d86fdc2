"""`max_steps` and `max_time`: the ends of a run that may come within an epoch."""

import math
import time

from adapters._loops.data_pass import NO_LIMIT
from adapters._loops.resume import RunState
from adapters._loops.resume_diff import member_steps
from adapters._runtime.engine import Engine


class Limits:
    """Says how far a `fit` may still go. Its time counts from when this is made."""

    def __init__(self, engine: Engine, max_steps: int | None, max_time: float | None) -> None:
        self._engine, self._max_steps = engine, max_steps
        self._deadline = math.inf if max_time is None else time.monotonic() + max_time
        self._first: tuple[int, int] | None = None  # The batches and the step at the first check.
        self._next_check = 0

    def batches_left(self) -> int:
        """The most batches that `max_steps` still needs; an epoch's end may add an update."""
        if self._max_steps is None:
            return NO_LIMIT
        engine = self._engine
        updates = self._max_steps - engine.state.number("step")
        return max(updates * engine.recipe.accumulate_steps - engine.waiting(), 0)

    def until(self, at: RunState) -> int:
        """How many batches may pass now: 0 at `max_steps`. Each check waits for the device."""
        if at.batches >= self._next_check:
            step, left = self._engine.state.number("step"), self.batches_left()
            batches, first_step = self._first = self._first or (at.batches, step)
            if left < NO_LIMIT and at.batches == batches:
                left = min(left, 1)  # One batch shows how many updates a custom step counts.
            elif left < NO_LIMIT:
                left = math.ceil(left / max((step - first_step) // (at.batches - batches), 1))
            self._next_check = at.batches + left
        return self._next_check - at.batches

    def is_late(self, at: RunState) -> bool:
        """Whether time is up. Never before the first batch, since compiling may take it all."""
        has_trained = self._first is not None and at.batches > self._first[0]
        return has_trained and time.monotonic() >= self._deadline

    def require_steps_left(self) -> None:
        """For a run that begins now. An ensemble goes by the member that is furthest behind."""
        if self._max_steps is None:
            return
        if (step := min(own for _, own in member_steps(self._engine))) >= self._max_steps:
            raise ValueError(
                f"fit would train nothing: the model is at step {step}, and max_steps="
                f"{self._max_steps} counts from its first. For that many more, pass "
                f"max_steps=model.step + {self._max_steps or 1}."
            )

    def ran_dry(self, batches: int) -> ValueError:
        return ValueError(
            f"The iterator ran out after {batches} batches, at step "
            f"{self._engine.state.number('step')} of max_steps={self._max_steps}. The model and "
            "model.history keep what was learned. Lower max_steps, or pass a function that "
            "returns a new iterator, so that the data can repeat."
        )
