"""How a `Model` is deep-copied and pickled: its engine is made anew, around the same state."""

import copy
import copyreg
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from adapters._core import devices
from adapters._core.batch import Batch
from adapters._core.errors import shortened
from adapters._core.foreign import is_foreign
from adapters._core.paths import by_path, map_by_path
from adapters._core.trees import Array
from adapters._core.wrapper import ByKeyword
from adapters._model.base import BaseModel
from adapters._runtime.config import ModelConfig
from adapters._runtime.engine import Engine
from adapters._runtime.initialize import StartingWeights
from adapters._sharding.placement import Placement
from adapters._step.state import TrainState

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]

_REMEMBERED = (
    "columns",
    "passes",
    "directions",
    "origin",
    "chosen_hyperparams",
    "left_hyperparams",
)
"""What an engine has learned from its data, beside the state and the sample."""


class Unchanging(NamedTuple):
    """The parts of an engine that are replaced but never written to, so a deep copy shares them."""

    start: StartingWeights
    placement: Placement
    state: TrainState | None
    sample: Batch | None
    born_infinite: frozenset[str]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> Reduced:
        return Unchanging, (_starting_from_now(self.start, self.state), *self[1:])


class _Options(dict[str, Any]):
    """A deep copy shares Keras's objects. We never write on them, and few can copy themselves."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        memo.update({id(part): part for part in jax.tree.leaves(dict(self)) if is_foreign(part)})
        return copy.deepcopy(dict(self), memo)


def _starting_from_now(start: StartingWeights, state: TrainState | None) -> StartingWeights:
    """The present params in place of any that were given, so that a pickle holds one set."""
    if state is None:
        return start
    present = by_path(state.params)

    def newest(path: str, given: Array) -> Array:
        return (
            present[path] if path in present and present[path].shape == np.shape(given) else given
        )

    return start.given(map_by_path(newest, start.params), None)


def _reduce_engine(engine: Engine) -> Reduced:
    """An engine pickles all but its steps, its compiled programs and its lock."""
    state = engine.state.lend() if engine.built else None
    infinite = engine.state.born_infinite if engine.built else frozenset()
    kept = Unchanging(engine.start, engine.placement, state, engine.sample, infinite)
    parts = vars(engine.config) | {"module": engine.start}
    check = _PlainPickleCheck("Check", (), {"parts": parts | {"state": state, "data": kept.sample}})
    remembered = {name: getattr(engine, name) for name in _REMEMBERED}
    return _engine_from, (check, _Options(vars(engine.config)), kept, remembered)


@devices.set_aside()
def _engine_from(
    check: object,
    options: Mapping[str, Any],
    kept: Unchanging,
    remembered: Mapping[str, Any],
) -> Engine:
    engine = Engine(ModelConfig(None).replace(**options), kept.start, kept.placement)
    if kept.state is not None:
        engine.adopt(kept.state, kept.sample)
        engine.state.born_infinite = kept.born_infinite
    vars(engine).update(remembered)
    return engine


class _PlainPickleCheck(type):
    """Goes first into a pickle, to name the part that would fail.

    It is a class because only `pickle` itself asks `copyreg` about those. `deepcopy` and
    cloudpickle, which can take a local function, have their own ways with a class and pass by.
    """

    parts: Mapping[str, object]


def _reduce_check(check: _PlainPickleCheck) -> Reduced:
    for name, part in check.parts.items():
        try:
            _Rehearsal(io.BytesIO()).dump(part)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            by_name = " give the optimizer by its name, such as 'adam'," * (name == "optimizer")
            raise pickle.PicklingError(
                f"The model's {name} cannot be pickled: {shortened(str(error))}. pickle and "
                "joblib.dump take no lambda or local function, of which Optax's optimizers and "
                f"many layers are made. Use cloudpickle.dump(model, file),{by_name} or keep the "
                "model without its code: model.save(path)."
            ) from error
    return tuple, ()


class _Rehearsal(pickle.Pickler):
    """Pickles all but arrays, which may be large, and models, which have a check of their own."""

    def persistent_id(self, obj: object) -> str | None:
        if not isinstance(obj, jax.Array):
            return "model" if isinstance(obj, BaseModel) else None
        if not (obj.sharding.is_fully_addressable or obj.sharding.is_fully_replicated):
            raise ValueError(
                "The model's arrays are split across processes, so none of those can pickle it. "
                "Call model.save(path) in all of them."
            )
        return "array"


copyreg.pickle(Engine, _reduce_engine)
copyreg.pickle(_PlainPickleCheck, _reduce_check)
copyreg.pickle(ByKeyword, lambda adapter: (ByKeyword, (adapter.inner, adapter._get_calling())))
