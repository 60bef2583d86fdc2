"""From the arguments of `Model` to its engine."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec

import jax

from adapters._core.paths import require_shallow
from adapters._core.wrapper import with_calling
from adapters._runtime.config import ModelConfig, Use
from adapters._runtime.engine import Engine
from adapters._runtime.initialize import StartingWeights
from adapters._runtime.link import Link, may_link
from adapters._sharding.placement import OnMesh, by_default
from adapters._step.objective import Objective
from adapters._wrappers.call_options import adapt_with_options

P = ParamSpec("P")


def with_arguments_of(
    config: Callable[P, Any],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Give an `__init__` the signature of a class, for `help` and for type checkers."""

    def decorate(init: Any) -> Any:
        init.__signature__ = inspect.signature(vars(config)["__init__"])
        return init

    return decorate


def make_engine(given: ModelConfig) -> Engine:
    """Check the arguments of `Model`, adapt its module, and make its engine."""
    config = given.replace(module=None, params=None, states=None, sharding=None)
    require_shallow(params=given.params, states=given.states)
    adapt = partial(
        adapt_with_options,
        *(given.module, config.method, config.inject, config.inference),
        optimized=config.optimizer is not None,
        for_losses=Objective(config.loss, config.metrics).calls_module,
    )
    adapter = adapt()
    linked = adapter._info().link(given.module) if may_link.get() else None
    if linked and config.seed is None:
        # Each process draws other seeds, unless the script has set one.
        own_seeds = jax.process_count() == 1 or linked.seed is not None
        adapt, adapter = (
            partial(adapt, own_seeds=own_seeds),
            with_calling(adapter, own_seeds=own_seeds),
        )
        config = config.replace(seed=linked.seed)
    if linked and linked.is_eager:
        config = config.replace(run_eagerly=True)
    start = StartingWeights(adapter).given(given.params, given.states)
    placement = by_default(start.adapter) if given.sharding is None else OnMesh(given.sharding)
    config = config.replace(**adapter._info().filled(config.having(Use.TRAINER)))
    engine = Engine(config, start, placement)
    if linked:
        engine.link = Link(linked, adapt, follows_seed=given.seed is None)
    return engine
