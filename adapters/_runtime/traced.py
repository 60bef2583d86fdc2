"""A step, traced once for one batch shape. Every program that runs it shares that trace."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from adapters._core.batch import Batch, count_rows
from adapters._core.trees import Array, PyTree, shapes_of
from adapters._runtime import fusing
from adapters._runtime.fixed import Fixed
from adapters._runtime.live_state import Leaves
from adapters._runtime.placement import Function, Placement, shapes_in_place
from adapters._step.state import TrainState

T = TypeVar("T")

_TRUSTED_INDEX: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Settings(NamedTuple):
    """How steps are run, as opposed to what they compute."""

    placement: Placement
    steps_per_execution: int | str
    eager: bool

    def compile(self, f: Function[T], shardings: PyTree, donate: Sequence[int] = ()) -> Function[T]:
        """`f` as a program whose results have these shardings."""
        return jax.disable_jit()(f) if self.eager else self.placement.jit(f, shardings, donate)


class Inputs(NamedTuple):
    """The shapes of a state and a batch.

    An eager step cannot be traced. `rehearse(step)` runs it once on real arrays, without effect.
    """

    state: TrainState
    batch: Batch
    rehearse: Callable[[Callable[..., Any]], Any] | None = None
    fixed: Fixed = Fixed()


class Traced(Generic[T]):
    """`step(state, batch, number)`, where `number` counts the batches of a pass.

    Attributes:
        call: The step, as a function of the state's leaves.
        arguments: The shapes and shardings of what `call` takes.
        shapes: The shapes of what it returns.
    """

    def __init__(
        self, step: Callable[[TrainState, Batch, Array], T], settings: Settings, inputs: Inputs
    ) -> None:
        self._placement = placement = settings.placement
        leaves, structure = jax.tree.flatten(shapes_in_place(inputs.state, placement))
        self.rows, self.shardings = count_rows(inputs.batch), [leaf.sharding for leaf in leaves]
        shapes, self._structure = jax.tree.flatten(inputs.batch)
        self._of_batch = placement.of_batch(inputs.batch)
        placed = [leaf.update(sharding=to) for leaf, to in zip(shapes, self._of_batch, strict=True)]
        self.arguments = (
            leaves,
            jax.tree.unflatten(self._structure, placed),
            jax.ShapeDtypeStruct((), jnp.int32, sharding=placement.replicated),
        )

        def flat_step(leaves: Leaves, batch: Batch, number: Array) -> T:
            return step(jax.tree.unflatten(structure, leaves), batch, number)

        self.call: Callable[..., PyTree]
        self.shapes: T
        self.jaxpr: ClosedJaxpr | None = None
        if settings.eager and inputs.rehearse:
            self.call, self.plan = flat_step, fusing.EAGER
            self.shapes = shapes_of(inputs.rehearse(jax.disable_jit()(flat_step)))
        else:
            self.call = jitted = jax.jit(flat_step)
            traced = jitted.trace(*self.arguments)
            self.jaxpr, self.shapes = traced.jaxpr, traced.out_info
            requested = settings.steps_per_execution
            self.plan = fusing.choose(traced.jaxpr, jax.default_backend(), requested)

    def batch(self, data: Batch, picks: Array | None, i: Array) -> Batch:
        """Inside a program, batch `i` of a block."""
        if picks is None:
            batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[i], data)
        else:
            rows = jnp.asarray(picks)[i]
            batch = jax.tree.map(lambda leaf: leaf.at[rows].get(**_TRUSTED_INDEX), data)
        leaves = self._placement.constrain(jax.tree.leaves(batch), self._of_batch)
        return jax.tree.unflatten(self._structure, leaves)

    def spans(self, part: range, done: int) -> list[np.ndarray]:
        """For each call that runs this part of a block: its start, its stop, and an offset.

        The offset turns a batch's place in the block into its number in the pass.
        """
        width = len(part) if self.plan.fused else 1
        return [np.array([i, i + width, done - part.start], np.int32) for i in part[::width]]
