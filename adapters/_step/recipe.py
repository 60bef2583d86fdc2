"""The checked options of a trainer: all that its steps know, apart from the module."""

import dataclasses

from adapters._step.constants import Constants
from adapters._step.ema import Decay
from adapters._step.freeze import Freeze
from adapters._step.objective import Objective
from adapters._step.optimizers import Optimizers


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What to score, and how to update. `skips` is `on_nonfinite="skip"`."""

    objective: Objective
    optimizers: Optimizers | None
    freeze: Freeze
    ema: Decay
    use_ema: bool
    accumulate_steps: int
    scales_loss: bool
    skips: bool
    allow: tuple[str, ...]
    constants: Constants = dataclasses.field(default_factory=Constants)

    @property
    def checks_gradients(self) -> bool:
        """Whether a step whose gradient is not finite is left out, and logged as skipped."""
        return self.skips or self.scales_loss

    def require_optimizers(self) -> Optimizers:
        if self.optimizers is None:
            raise ValueError("Training needs an optimizer: Model(..., optimizer=optax.adam(1e-3)).")
        return self.optimizers
