"""Training on a batch in parts, whose gradients add up to the batch's own.

Each part is one call, of a program for its shape. A loss is a mean over the whole batch, so the
weights of all parts are added up first, by programs from which the compiler drops the module.
"""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.paths import by_path
from adapters._core.trees import Array, shapes_of
from adapters._data.source import Block
from adapters._jaxpr.analysis import flow
from adapters._runtime.programs import TrainProgram, with_own_key
from adapters._runtime.state_store import Leaves, StateStore
from adapters._runtime.traced_step import Inputs, Settings, Traced, Unstacked
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps, StepsWrapper
from adapters._step.update import Share

_MOST_TERMS = 32


class _PartPrograms(NamedTuple):
    """For one shape: `weigh` adds a part's weights to those so far, and `add` its `Share`."""

    weigh: Callable[..., jax.Array]
    add: Callable[..., Leaves]
    share: Share


class PartsProgram(TrainProgram):
    """The update from a batch's summed `Share`, which `gathered` puts in the place of its data."""

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        self._steps, self._settings, self._inputs = steps, settings, inputs._replace(rehearse=None)
        self._by_shape: dict[Hashable, _PartPrograms] = {}
        self._no_weights = np.zeros((_MOST_TERMS, 2), jnp.result_type(float))
        shapes, structure = jax.tree.flatten(self._programs_for(inputs.batch).share)
        self._zeros = settings.compile(lambda: [jnp.zeros_like(s) for s in shapes], None)
        learning: Any = _Learning(steps, structure)
        super().__init__(learning, settings, inputs._replace(batch=Batch(shapes)))

    def compile_for(self, state: StateStore, parts: Iterable[Batch]) -> None:
        """Trace for each of these shapes while the last ones compile. JAX keeps the results."""
        others = self._zeros(), self._no_weights
        with ThreadPoolExecutor(2, "adapters-compile") as pool:
            for part in parts:
                add: Any = self._programs_for(part).add
                pool.submit(state.call(add.lower, *others, part, np.int32(0)).compile)

    def gathered(self, state: StateStore, block: Block) -> Block:
        """Start on the parts of a block's one batch."""
        each = [(self._programs_for(p), p, np.int32(n)) for n, p in enumerate(block.parts)]
        weights: Array = self._no_weights
        for programs, part, number in each:
            weights = state.call(programs.weigh, weights, part, number)
        total = self._zeros()
        for programs, part, number in each:
            total = state.call(programs.add, total, weights, part, number)
        return block._replace(sent=(Unstacked(total), None))

    def _programs_for(self, part: Batch) -> _PartPrograms:
        if (key := tuple(leaf.shape for leaf in jax.tree.leaves(part))) not in self._by_shape:
            self._by_shape[key] = self._new_programs(shapes_of(part))
        return self._by_shape[key]

    def _new_programs(self, shapes: Batch) -> _PartPrograms:
        steps, state, no_weights = self._steps, self._inputs.state, self._no_weights

        def step(state: TrainState, given: Batch, number: Array) -> tuple[jax.Array, Share]:
            share = steps.share(with_own_key(state, number), *given.x)
            pairs = [(t.weight, 0 if t.count is None else t.count) for t in share.terms.values()]
            if len(pairs) > _MOST_TERMS:
                raise ValueError(f"The loss has over {_MOST_TERMS} terms.")
            return jnp.zeros_like(no_weights).at[: len(pairs)].set(jnp.array(pairs)), share

        inputs = self._inputs._replace(batch=Batch((shapes_of(no_weights), shapes)))
        traced = Traced(step, self._settings, inputs)
        assert traced.jaxpr is not None
        marks = [int(path.startswith("params")) for path in by_path(state)]
        if flow(traced.jaxpr, marks + [0] * (len(traced.jaxpr.in_avals) - len(marks)))[0]:
            raise ValueError("The weights of the loss depend on the model.")
        call = traced.call

        def weigh(leaves: Leaves, weights: Array, part: Batch, number: Array) -> jax.Array:
            return weights + call(leaves, Batch((weights, part)), number)[0]

        def add(
            leaves: Leaves, total: Leaves, weights: Array, part: Batch, number: Array
        ) -> Leaves:
            new = jax.tree.leaves(call(leaves, Batch((weights, part)), number)[1])
            return [old + one.astype(old.dtype) for old, one in zip(total, new, strict=True)]

        compile = self._settings.compile
        return _PartPrograms(compile(weigh, None), compile(add, None, [1]), traced.shapes[1])


class _Learning(StepsWrapper):
    """Steps whose batch to train on is the leaves of a `Share`."""

    def __init__(self, inner: Steps, structure: Any) -> None:
        super().__init__(inner)
        self._structure = structure

    def train(self, state: TrainState, batch: Batch) -> tuple[TrainState, Report]:
        return self._inner.learn(state, self._structure.unflatten(batch.x))
