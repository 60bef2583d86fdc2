"""A trainer's step, traced once for a batch shape, and the compiled loops around it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.paths import by_path
from adapters._core.trees import as_key, nbytes, shapes_of
from adapters._data.source import Block, capacity
from adapters._runtime import fusing as plan
from adapters._runtime.live_state import Holder
from adapters._runtime.placement import Placement, put
from adapters._step import totals as tally
from adapters._step.state import TrainState
from adapters._step.trainer import Trainer

_OUTPUT_BYTES = 2**24
_TRUSTED_INDEX: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Settings(NamedTuple):
    """How steps are run, as opposed to what they compute."""

    placement: Placement | None
    steps_per_execution: int | str
    eager: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Result:
    """What a traced step gives. The compiler drops the parts that a program does not use."""

    leaves: Any = None
    contribution: Any = None
    finite: Any = None
    preds: Any = None
    scored: tuple[tally.Scored, ...] = dataclasses.field(default=(), metadata={"static": True})


class Step:
    """One kind of step for one batch shape. `state` and `batch` may be shapes alone."""

    def __init__(
        self, trainer: Trainer, settings: Settings, state: TrainState, batch: Batch
    ) -> None:
        self._trainer, self._placement, self._eager = trainer, settings.placement, settings.eager
        leaves, self._structure = jax.tree.flatten(shapes_of(state))
        self._rows = jax.tree.leaves(batch)[0].shape[0]
        self._shardings: Any = None
        self._replicated: Any = None
        number, batch = jax.ShapeDtypeStruct((), jnp.int32), shapes_of(batch)
        if self._placement is not None:
            self._shardings = jax.tree.leaves(self._placement.of_state(state))
            self._replicated = self._placement.replicated
            leaves = [
                leaf.update(sharding=s) for leaf, s in zip(leaves, self._shardings, strict=True)
            ]
            rows = self._placement.of_rows(self._rows)
            batch = jax.tree.map(lambda leaf: leaf.update(sharding=rows), batch)
            number = number.update(sharding=self._replicated)
        self.arguments = leaves, batch, number
        # Every program calls this one jitted function, so they share its one trace.
        jitted = jax.jit(self._step)
        self.call: Any = self._step if self._eager else jitted
        self.jaxpr: Any = None
        self.plan = plan.EAGER
        self.shapes: Any = None
        if not self._eager:
            traced = jitted.trace(*self.arguments)
            self.jaxpr = traced.jaxpr
            self.plan = plan.choose(self.jaxpr, jax.default_backend(), settings.steps_per_execution)
            self._learn(traced.out_info)
        self.pace, self.pace_is_new, self._timed = 1, True, False

    def adjust_pace(self, steps: int, seconds: float) -> None:
        """Cut calls shorter than planned if they prove slow, so that Ctrl-C stays prompt.

        The program is the same for any length, so this changes no result.
        """
        if not self._timed:  # The first call was mostly compilation.
            self._timed = True
        elif self.pace_is_new and steps == self.pace:
            fitting = int(2 * plan.CALL_SECONDS * steps / max(seconds, 1e-9))
            self.pace = max(1, min(self.plan.steps, fitting))
            self.pace_is_new = steps * 4 < self.pace
        elif steps == self.pace and seconds > 5 * plan.CALL_SECONDS:
            self.pace = max(1, steps // 2)

    def _learn(self, shapes: Result) -> None:
        """Take note of what the step returns."""
        self.shapes = shapes

    def rehearse(self, holder: Holder, batch: Batch) -> None:
        """An eager step cannot be traced, so it runs once, without effect, to show its shapes."""
        if self.shapes is None:
            with jax.disable_jit():
                self._learn(shapes_of(self.call(holder.leaves, jax.device_put(batch), 0)))

    def _step(self, leaves: list[Any], batch: Batch, number: Any) -> Result:
        raise NotImplementedError

    def _state(self, leaves: list[Any], number: Any = None) -> TrainState:
        """Without training, the step never moves: `number` gives each batch a key of its own."""
        state = jax.tree.unflatten(self._structure, leaves)
        if number is None:
            return state
        return state.replace(rng=jax.random.fold_in(as_key(state.rng), number))

    def _batch(self, data: Batch, picks: Any, i: Any) -> Batch:
        if picks is None:
            batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[i], data)
        else:
            rows = jnp.asarray(picks)[i]
            batch = jax.tree.map(lambda leaf: leaf.at[rows].get(**_TRUSTED_INDEX), data)
        if self._placement is None:
            return batch
        return jax.lax.with_sharding_constraint(batch, self._placement.of_rows(self._rows))

    def _spans(self, start: int, stop: int, done: int) -> list[np.ndarray]:
        """For each call: its start and stop in the block, and the number of the block's start."""
        width = stop - start if self.plan.fused else 1
        return [np.array([i, i + width, done - start], np.int32) for i in range(start, stop, width)]

    def _compile(self, f: Callable[..., Any], shardings: Any, donate: tuple[int, ...] = ()) -> Any:
        if self._eager:
            return jax.disable_jit()(f)
        program = jax.jit(
            f, donate_argnums=donate, out_shardings=shardings if self._placement else None
        )
        if self._placement is None or jax.default_backend() != "cpu":
            return program
        # On a CPU, many collectives in flight take every thread, and deadlock.
        return lambda *arguments: jax.block_until_ready(program(*arguments))

    def _on_device(self, tree: Any) -> Any:
        if self._replicated is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda leaf: put(np.asarray(leaf), self._replicated), tree)


class TestStep(Step):
    """Adds batches to an epoch's totals."""

    def _learn(self, shapes: Result) -> None:
        super()._learn(shapes)
        self.empty_totals = self._on_device(tally.start(shapes.contribution))
        self.reader = tally.Reader(shapes.contribution)
        self.layout = shapes.contribution.keys, shapes_of(self.empty_totals)

    def _step(self, leaves: list[Any], batch: Batch, number: Any) -> Result:
        with tally.recording() as record:
            logs = self._trainer.test_step(self._state(leaves, number), batch)
        added = tally.contribution(logs, record, self._rows, batch.sample_weight, None)
        return Result(None, added, None, record.preds, tuple(record.scored))

    def run(
        self, holder: Holder, totals: Any, block: Block, start: int, stop: int, done: int
    ) -> Any:
        """Add the block's batches from `start` to `stop`, of which the first is number `done`."""
        for span in self._spans(start, stop, done):
            with holder.lock:
                totals = self._program(holder.leaves, totals, block.data, block.picks, span)
        return totals

    @functools.cached_property
    def _program(self) -> Any:
        def test(leaves: list[Any], totals: Any, data: Batch, picks: Any, span: Any) -> Any:
            def one(i: Any, totals: Any) -> Any:
                result = self.call(leaves, self._batch(data, picks, i), span[2] + i)
                return tally.merge(totals, result.contribution)

            if not self.plan.fused:
                return one(span[0], totals)
            return jax.lax.fori_loop(span[0], span[1], one, totals)

        return self._compile(test, self._replicated)


class PredictStep(Step):
    """Gives the module's outputs."""

    def _learn(self, shapes: Result) -> None:
        super()._learn(shapes)
        self.most_steps = capacity(nbytes(shapes.preds), _OUTPUT_BYTES, self.plan.steps)
        self.has_rows = all(a.shape[:1] == (self._rows,) for a in jax.tree.leaves(shapes.preds))

    def _step(self, leaves: list[Any], batch: Batch, number: Any) -> Result:
        return Result(preds=self._trainer.predict_step(self._state(leaves, number), batch))

    def require_rows(self) -> None:
        """Raise unless the outputs of several batches can be joined."""
        for path, leaf in by_path({} if self.has_rows else self.shapes.preds, "output").items():
            if leaf.shape[:1] != (self._rows,):
                raise ValueError(
                    f"The module's {path} has shape {leaf.shape} for a batch of {self._rows} rows, "
                    "so batches cannot be joined. Return rows first, or use predict_on_batch."
                )

    @functools.cached_property
    def direct(self) -> Any:
        """A function of the leaves and one batch's `x`."""
        first = np.int32(0)
        return self._compile(
            lambda leaves, x: self.call(leaves, Batch(jax.tree.map(jnp.asarray, x)), first).preds,
            self._replicated,
        )

    def run(self, holder: Holder, block: Block, start: int, stop: int, done: int) -> list[Any]:
        """Pairs of a count and stacked outputs, of which that many are filled."""
        outputs = []
        for span in self._spans(start, stop, done):
            with holder.lock:
                outputs.append((span[1] - span[0], self._program(holder.leaves, block.data, span)))
        return outputs

    @functools.cached_property
    def _program(self) -> Any:
        def predict(leaves: list[Any], data: Batch, span: Any) -> Any:
            def one(i: Any) -> Any:
                return self.call(leaves, self._batch(data, None, i), span[2] + i).preds

            length = min(self.most_steps, len(jax.tree.leaves(data)[0]))
            if not self.plan.fused or length == 1:
                return jax.tree.map(lambda leaf: leaf[None], one(span[0]))

            def fill(i: Any, outputs: Any) -> Any:
                return jax.tree.map(
                    lambda all_, new: all_.at[i - span[0]].set(new), outputs, one(i)
                )

            empty = jax.tree.map(
                lambda s: jnp.zeros((length, *s.shape), s.dtype), self.shapes.preds
            )
            return jax.lax.fori_loop(span[0], span[1], fill, empty)

        return self._compile(predict, self._replicated)
