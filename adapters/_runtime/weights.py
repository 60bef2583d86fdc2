"""A model's weights as the user reads and assigns them, before and after it is built."""

import functools
from typing import Any

import numpy as np

from adapters._core import devices
from adapters._core.paths import by_path, replace_by_path, require_shallow
from adapters._core.trees import Params, PyTree, States, cast_like, is_inexact
from adapters._runtime.engine import Engine
from adapters._step.forward import require_values
from adapters._step.optimizers import rate_changes
from adapters._wrappers.lora.adapter import merged_as


def read(engine: Engine, field: str) -> PyTree:
    """One field of the state, safe from later steps. Before building, any starting weights."""
    tree = engine.state.share(field) if engine.built else engine.start.read(field)
    return engine.placement.for_user(tree)


def read_all(engine: Engine) -> dict[str, PyTree]:
    """Params, states and average, from the state or from a module that has its own."""
    known = not engine.built and engine.start.adapter.initial_weights() is not None
    own = engine.start.read if known else engine.state.share
    return {field: own(field) for field in ("params", "states", "ema_params")}


def assign(engine: Engine, **fields: PyTree) -> None:
    require_shallow(**fields)
    with engine.lock:
        if not engine.built:
            engine.configure(engine.start.assigned(**fields))
        else:
            with engine.state.locked() as before:
                engine.adopt(engine.state.assigned(**fields))
                engine.state.accept_infinities(before)
            if "params" in fields and not engine.state.number("step"):
                _anchor(engine)
        if "params" in fields:
            engine.origin = None


def set_learning_rate(engine: Engine, value: float | dict[str, float]) -> None:
    changes = rate_changes(engine.rate_paths, engine.state.paths, value)
    with engine.state.locked() as state:
        old = by_path(state)
        for path, rate in changes.items():
            if not (is_inexact(old[path]) or rate.is_integer()):
                raise ValueError(
                    f"The optimizer's learning rate was given as an integer, so it cannot become "
                    f"{rate}. Give optax.inject_hyperparams a float, such as 1.0 in place of 1."
                )
        new = {path: np.asarray(rate, old[path].dtype) for path, rate in changes.items()}
        engine.adopt(replace_by_path(state, new))


def follow_learning_rates(engine: Engine) -> None:
    """Take any rate that the user has assigned on another library's optimizer."""
    optimizers = engine.step_config.optimizers
    for pattern, optimizer in optimizers.foreign.items() if optimizers else ():
        if (rate := optimizer.assigned_rate()) is not None:
            set_learning_rate(
                engine, {pattern: rate} if optimizers and optimizers.patterns else rate
            )


def finish_fit(engine: Engine) -> None:
    """Take the weights that the optimizers mean a fit to end with."""
    optimizers = engine.step_config.optimizers
    if optimizers and any(one.finishes for one in optimizers.foreign.values()):
        finished = functools.partial(optimizers.finished, freeze=engine.step_config.freeze)
        with engine.state.locked() as state:
            engine.adopt(engine.compute(finished, state))


def to_module(engine: Engine, dtype: Any = None) -> Any:
    """The framework's own object, with the weights that predictions use."""
    if not engine.built:
        start = read_all(engine)
        require_values(engine.start.adapter)
        return _module_with(engine, start["params"], start["states"], dtype)
    with engine.state.locked() as state:
        live, config = engine.state, engine.step_config
        averaged = config.use_ema and state.ema_params is not None
        params = cast_like(live.share("ema_params" if averaged else "params"), state.params)
        module = _module_with(engine, params, live.share("states"), dtype)
        if config.optimizers and config.optimizers.sole_foreign:
            config.optimizers.sole_foreign.hand_to(module, state.opt_state)
        return module


def _module_with(engine: Engine, params: Params, states: States, dtype: Any) -> Any:
    params = params if dtype is None else merged_as(params, dtype)
    weights = engine.placement.for_user((params, states))
    with devices.restored():
        return engine.start.adapter.to_module(*weights)


def _anchor(engine: Engine) -> None:
    """Give the new params to the optimizers that keep a copy of their starting weights."""
    if (optimizers := engine.step_config.optimizers) is not None:
        with engine.state.locked() as state:
            anchors = optimizers.anchors(
                state.params, engine.step_config.freeze.trainable(state.params)
            )
            engine.adopt(state.replace(opt_state=replace_by_path(state.opt_state, anchors)))
