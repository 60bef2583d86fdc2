"""Tracing under the model's mesh, so that the constraints inside a module work."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from adapters._core import meshes
from adapters._core.batch import Batch
from adapters._core.compat import traced_under
from adapters._core.contract import Adapter
from adapters._core.trees import Params, Preds, States
from adapters._runtime.explicit_axes import (
    adapter_for,
    has_explicit_axes,
    needs_explicit_axes,
    with_explicit_axes,
)
from adapters._runtime.placement import OnMesh, Placement
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps

T = TypeVar("T")


def steps_for(placement: Placement, make: Callable[[Adapter], Steps], adapter: Adapter) -> Steps:
    if not isinstance(placement, OnMesh):
        return make(adapter)
    return _UnderMesh(make(adapter_for(placement, adapter)), placement)


def under(placement: Placement, f: Callable[..., T], *arguments: Any) -> T:
    """`f(*arguments)` under the mesh with automatic axes, or as near to that as JAX allows."""
    if not isinstance(placement, OnMesh):
        return f(*arguments)
    with traced_under(placement.mesh):
        try:
            return f(*arguments)
        except ValueError as error:
            if names := re.findall(r"Resource axis: (\S+) of", str(error)):
                return _without_mesh(placement, names, lambda: f(*arguments))
            if not (needs_explicit_axes(error) and has_explicit_axes(placement)):
                raise
        result = with_explicit_axes(placement, lambda given: f(*given), arguments, {})
    placement.partitions.warn_once(
        "explicit",
        "A loss, metric or preprocess needs the mesh's explicit axes, so each device computes the "
        "whole step. That happens if it reads a JAX array that was made under them. Make such a "
        "constant with NumPy, or set a mesh with axis_types=(jax.sharding.AxisType.Auto, ...).",
    )
    return result


def _without_mesh(placement: OnMesh, missing: list[str], f: Callable[[], T]) -> T:
    """Flax leaves its constraints out when there is no mesh. JAX's own cannot do without."""
    try:
        with traced_under(meshes.none()):
            result = f()
    except RuntimeError as error:
        if "non-empty mesh" not in str(error):
            raise
        raise ValueError(placement.partitions.missing(missing, "an array")) from None
    placement.partitions.warn_of_missing(missing, "some arrays")
    return result


class _UnderMesh:
    """Other `Steps`, each traced `under` the mesh."""

    def __init__(self, inner: Steps, placement: OnMesh) -> None:
        self._inner, self._placement = inner, placement
        self.adapter, self.recipe = inner.adapter, inner.recipe

    def init(self, rng: jax.Array, batch: Batch) -> TrainState:
        return under(self._placement, self._inner.init, rng, batch)

    def start(self, rng: jax.Array, params: Params, states: States) -> TrainState:
        return under(self._placement, self._inner.start, rng, params, states)

    def restart(self, state: TrainState) -> TrainState:
        return under(self._placement, self._inner.restart, state)

    def fitted(self, state: TrainState, to: Batch | list[str]) -> TrainState:
        return under(self._placement, self._inner.fitted, state, to)

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        return under(self._placement, self._inner.train, state, batch)

    def test(self, state: TrainState, batch: Batch) -> Report:
        return under(self._placement, self._inner.test, state, batch)

    def predict(self, state: TrainState, batch: Batch) -> tuple[Preds, States]:
        return under(self._placement, self._inner.predict, state, batch)

    def flush(self, state: TrainState) -> TrainState:
        return under(self._placement, self._inner.flush, state)
