"""The hyperparameters in an optimizer's state: what the user chose, and what callbacks made of it.

A saved state brings its own values. They go on only where the user has chosen as they did then.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.compat import enable_x64, has_x64
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import Params, with_zeros
from adapters._jaxpr.analysis import without_dead_code
from adapters._runtime.engine import Engine
from adapters._step.optimizers import Optimizers

Values = dict[str, Any]
"""Numbers, or lists of them, by their path in the state."""

_initial = weakref.WeakKeyDictionary[Optimizers, Values]()


def present(engine: Engine) -> Values:
    return {path: engine.state.number(path) for path in _unscheduled(engine.state.paths)}


def chosen(engine: Engine) -> Values:
    """Those that the optimizer was made with, or that the user has assigned outside a `fit`."""
    if (left := engine.left_hyperparams) is None:
        return engine.chosen_hyperparams
    now, earlier = present(engine), engine.chosen_hyperparams
    return now | {path: earlier[path] for path in earlier if now.get(path) == left.get(path, ())}


def assigned(engine: Engine) -> Values:
    """Those that the user has changed since the last `fit` or `load`."""
    left = engine.left_hyperparams or {}
    return {path: now for path, now in present(engine).items() if left.get(path, now) != now}


def initial(engine: Engine) -> Values:
    """Those that the optimizer was made with. Nothing else of its first state is computed."""
    optimizers = engine.step_config.optimizers
    if optimizers is None or engine.member_labels or not _unscheduled(engine.state.paths):
        return {}

    def start(params: Params) -> dict[str, jax.Array]:
        state = optimizers.init(params, engine.step_config.freeze.trainable(params))
        named = by_path(state, "opt_state")
        return {path: named[path] for path in _unscheduled(named)}

    if optimizers not in _initial:
        params = engine.abstract_state(Batch(None)).params
        with enable_x64(has_x64() or bool(engine.state.wide)):
            traced, shapes = jax.make_jaxpr(lambda: start(with_zeros(params)), return_shape=True)()
            values = jax.core.eval_jaxpr(without_dead_code(traced.jaxpr), traced.consts)
        _initial[optimizers] = dict(
            zip(shapes, (np.array(v).tolist() for v in values), strict=True)
        )
    return _initial[optimizers]


def as_text(values: Values) -> dict[str, str]:
    """By their path in the optimizer's state. This is the saved format."""
    return {
        path.removeprefix("opt_state/"): " ".join(f"{n:.6g}" for n in np.ravel(value))
        for path, value in values.items()
    }


def unlike(own: Values, *saved: Mapping[str, str]) -> Values:
    """Those that have none of the saved values."""
    pairs = zip(own, as_text(own).items(), strict=True)
    return {p: own[p] for p, (k, text) in pairs if all(one.get(k, text) != text for one in saved)}


def keep(engine: Engine, own: Values, new: Values) -> None:
    """Once a saved state is restored, put the `new` ones of the user's `own` back into it."""
    with engine.state.locked() as state:
        old = by_path(state)
        if arrays := {p: np.asarray(new[p], old[p].dtype) for p in new.keys() & old.keys()}:
            engine.adopt(replace_by_path(state, arrays))
    if engine.left_hyperparams is not None:
        engine.chosen_hyperparams, engine.left_hyperparams = own, present(engine)


@contextlib.contextmanager
def during_fit(engine: Engine) -> Iterator[None]:
    """In this block, a change is a callback's."""
    engine.chosen_hyperparams, engine.left_hyperparams = chosen(engine), None
    try:
        yield
    finally:
        engine.left_hyperparams = {}
        with contextlib.suppress(RuntimeError):  # A step that failed may have taken the state.
            engine.left_hyperparams = present(engine)


def _unscheduled(paths: Collection[str]) -> list[str]:
    """A schedule overwrites its value at each step."""
    ours = [path for path in paths if "/hyperparams" in path and path.startswith("opt_state/")]
    schedules = tuple(
        p.replace("/hyperparams_states/", "/hyperparams/") + "/"
        for p in ours
        if "/hyperparams_states/" in p
    )
    return [
        path
        for path in ours
        if "/hyperparams/" in path and not any(s.startswith(path + "/") for s in schedules)
    ]
