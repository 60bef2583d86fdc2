"""From the arguments of `Model` to its engine."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax

from adapters._core.contract import Adapter
from adapters._core.errors import allowed, check_choice, check_count
from adapters._core.paths import require_shallow
from adapters._core.wrapper import with_calling
from adapters._runtime.engine import Engine
from adapters._runtime.initialize import StartingWeights
from adapters._runtime.link import Link, may_link
from adapters._runtime.traced_step import Settings
from adapters._sharding.placement import OnMesh, by_default
from adapters._step.objective import Objective
from adapters._step.preprocess import Preprocess
from adapters._step.trainable import FreezeSpec
from adapters._step.trainer import Trainer, make_steps
from adapters._wrappers.call_options import adapt_with_options

_PASSED_ON = (
    *("loss", "metrics", "optimizer", "ema", "accumulate_steps", "precision", "remat"),
    "on_nonfinite",
)


def assemble(given: Mapping[str, Any]) -> Engine:
    """Check the arguments of `Model`, which are given by name, and make its engine."""
    steps_per_execution = _checked_steps_per_execution(given["steps_per_execution"])
    require_shallow(params=given["params"], states=given["states"])
    trainer, options = _checked_trainer(given["trainer"]), _step_options(given)
    adapt = _adapting(given)
    adapter, seed = adapt(), given["seed"]
    linked = adapter._info().link(given["module"]) if may_link.get() else None
    if linked and seed is None:
        # Each process draws other seeds, unless the script has set one.
        own_seeds = jax.process_count() == 1 or linked.seed is not None
        adapt = partial(adapt, own_seeds=own_seeds)
        adapter, seed = with_calling(adapter, own_seeds=own_seeds), linked.seed
    start = StartingWeights(adapter).given(given["params"], given["states"])
    sharding = given["sharding"]
    placement = by_default(start.adapter) if sharding is None else OnMesh(sharding)
    eager = bool(given["run_eagerly"] or (linked and linked.is_eager))
    settings = Settings(placement, steps_per_execution, eager)
    options, seed = adapter._info().filled(options), _checked_seed(0 if seed is None else seed)
    engine = Engine(partial(make_steps, trainer), start, settings, seed, **options)
    if linked:
        engine.link = Link(linked, adapt, follows_seed=given["seed"] is None)
    return engine


def lasting(freeze: FreezeSpec) -> FreezeSpec:
    """A list in place of an iterator, since the patterns are read at each reconfiguring."""
    return list(freeze) if isinstance(freeze, Iterator) else freeze


def _adapting(given: Mapping[str, Any]) -> Callable[..., Adapter]:
    return partial(
        adapt_with_options,
        *(given[name] for name in ("module", "method", "inject", "inference")),
        optimized=given["optimizer"] is not None,
        for_losses=Objective(given["loss"], given["metrics"]).calls_module,
    )


def _step_options(given: Mapping[str, Any]) -> dict[str, Any]:
    preprocess = given["preprocess"]
    return {name: given[name] for name in _PASSED_ON} | {
        "freeze": lasting(given["freeze"]),
        "preprocess": None if preprocess is None else Preprocess(preprocess),
        "allow": allowed(given["allow"]),
        "use_ema": True,
        "loss_weights": None,
    }


def _checked_steps_per_execution(steps: int | str) -> int | str:
    if not isinstance(steps, str):
        return check_count("steps_per_execution", steps)
    check_choice("steps_per_execution", steps, ["auto"])
    return steps


def _checked_trainer(trainer: Callable[..., Trainer]) -> Callable[..., Trainer]:
    if not callable(trainer):
        raise TypeError(f"trainer must be a Trainer class, not an instance. Got {trainer!r}.")
    return trainer


def _checked_seed(seed: int) -> int:
    if (seed := check_count("seed", seed, 0)) >= 2**63:
        raise ValueError(f"seed must be less than 2**63, got {seed}. Pass seed % 2**63.")
    return seed
