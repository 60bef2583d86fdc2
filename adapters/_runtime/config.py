"""The options of a `Model`. Each is declared here, and its uses follow from that."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from adapters._core.batch import Batch
from adapters._core.errors import Allow, allowed, check_choice, check_count
from adapters._core.trees import Params, States
from adapters._data.padding import Pad, checked_pad
from adapters._step.trainable import FreezeSpec
from adapters._step.trainer import Trainer
from adapters._step.update import Decay


class Use(enum.Flag):
    """What the package does with an option."""

    FIXED = enum.auto()  # Assigning the attribute of this name is an error.
    TRAINER = enum.auto()  # The constructor of `Trainer` takes it.
    COMPARED = enum.auto()  # A run resumes only with the value that it began with.
    RESTORED = enum.auto()  # If a callback changes it, a resumed run goes on with the change.


def _option(default: Any, use: Use, *, is_argument: bool = True) -> Any:
    return dataclasses.field(default=default, init=is_argument, metadata={"use": use})


@dataclasses.dataclass(frozen=True, eq=False)
class ModelConfig:
    """The arguments of `Model`, which documents them, and the options that are only assigned.

    An engine's config holds no `module`, `params` or `states`: its `StartingWeights` do.

    Attributes:
        inherited: The names of the options that a compiled module brought along.
        fit_optimizer: If `optimizer` is a function of `total_steps`, what it gave the latest `fit`.
    """

    module: Any = _option(dataclasses.MISSING, Use.FIXED)
    loss: Any = _option(None, Use.TRAINER | Use.RESTORED)
    metrics: Any = _option(None, Use.TRAINER | Use.RESTORED)
    optimizer: Any = _option(None, Use.TRAINER | Use.RESTORED)
    _: dataclasses.KW_ONLY
    seed: int | None = _option(None, Use.FIXED)
    params: Params = None
    states: States = None
    freeze: FreezeSpec = _option(None, Use.TRAINER | Use.RESTORED)
    ema: Decay = _option(None, Use.FIXED | Use.TRAINER | Use.COMPARED)
    accumulate_steps: int = _option(1, Use.FIXED | Use.TRAINER | Use.COMPARED)
    clip_norm: float | None = _option(None, Use.FIXED | Use.TRAINER | Use.COMPARED)
    precision: str | None = _option(None, Use.FIXED | Use.TRAINER | Use.COMPARED)
    remat: Any = _option(False, Use.FIXED | Use.TRAINER)
    on_nonfinite: str = _option("raise", Use.FIXED | Use.TRAINER)
    sharding: Any = _option(None, Use.FIXED)
    steps_per_execution: int | str = _option("auto", Use.FIXED)
    run_eagerly: bool = False
    trainer: Callable[..., Trainer] = _option(Trainer, Use.FIXED)
    method: str | None = _option(None, Use.FIXED)
    inject: Mapping[str, str] | None = _option(None, Use.FIXED)
    inference: str | Iterable[str] | None = _option(None, Use.FIXED)
    preprocess: Callable[..., Batch] | None = _option(None, Use.FIXED)
    pad: Pad = _option(None, Use.FIXED)
    allow: Allow = _option((), Use.TRAINER)

    use_ema: bool = _option(True, Use.TRAINER | Use.RESTORED, is_argument=False)
    loss_weights: Any = _option(None, Use.TRAINER | Use.RESTORED, is_argument=False)
    inherited: frozenset[str] = dataclasses.field(default=frozenset(), init=False)
    fit_optimizer: Any = dataclasses.field(default=None, init=False)

    def having(self, use: Use) -> dict[str, Any]:
        """The options of this use, by name."""
        fields = (one for one in dataclasses.fields(self) if use in one.metadata.get("use", Use(0)))
        return {one.name: getattr(self, one.name) for one in fields}

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes, checked. `Trainer` checks the options that it takes."""
        new = copy.copy(self)
        values = vars(new)
        values.update({"fit_optimizer": None} if "optimizer" in changes else {}, **changes)
        for name in ("freeze", "inference"):  # These are read again at each change.
            if isinstance(values[name], Iterator):
                values[name] = list(values[name])
        if isinstance(steps := new.steps_per_execution, str):
            check_choice("steps_per_execution", steps, ["auto"])
        else:
            values["steps_per_execution"] = check_count("steps_per_execution", steps)
        if new.seed is not None:
            values["seed"] = seed = check_count("seed", new.seed, 0)
            if seed >= 2**63:
                raise ValueError(f"seed must be less than 2**63, got {seed}. Pass seed % 2**63.")
        if not callable(new.trainer):
            raise TypeError(
                f"trainer must be a Trainer class, not an instance. Got {new.trainer!r}."
            )
        values.update(
            allow=allowed(new.allow), pad=checked_pad(new.pad), run_eagerly=bool(new.run_eagerly)
        )
        return new


# Python names the function in its error about a misspelt or missing argument.
ModelConfig.__init__.__qualname__ = "Model.__init__"
