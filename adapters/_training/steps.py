"""A trainer's step, traced once for a batch shape, and the compiled loops around it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.inputs import Batch
from adapters._core.paths import by_path
from adapters._core.trees import as_key, nbytes, select, shapes_of
from adapters._data.source import Block, capacity
from adapters._training import custom, plan, tally
from adapters._training.holder import Holder
from adapters._training.placement import Placement, put
from adapters._training.state import TrainState
from adapters._training.trainer import Trainer

_OUTPUT_BYTES = 2**24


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
        self._shardings = self._replicated = None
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
        self.call: Any = self._step if self._eager else jax.jit(self._step)
        self.jaxpr: Any = None
        self.plan = plan.EAGER
        self.shapes: Any = None
        if not self._eager:
            traced = self.call.trace(*self.arguments)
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

    def _batch(self, data: Batch, index: Any, i: Any) -> Batch:
        if index is None:
            batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[i], data)
        else:
            rows = jnp.asarray(index)[i]
            batch = jax.tree.map(lambda leaf: leaf.at[rows].get(**_TRUSTED_INDEX), data)
        if self._placement is None:
            return batch
        return jax.lax.with_sharding_constraint(batch, self._placement.of_rows(self._rows))

    def _compile(self, f: Callable[..., Any], shardings: Any, donate: tuple[int, ...] = ()) -> Any:
        if self._eager:
            return jax.disable_jit()(f)
        return jax.jit(
            f, donate_argnums=donate, out_shardings=shardings if self._placement else None
        )

    def _on_device(self, tree: Any) -> Any:
        if self._replicated is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda leaf: put(np.asarray(leaf), self._replicated), tree)


_TRUSTED_INDEX: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class TestStep(Step):
    """Adds batches to an epoch's totals."""

    def _learn(self, shapes: Result) -> None:
        super()._learn(shapes)
        self.empty_totals = self._on_device(tally.start(shapes.contribution))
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
        for span in _spans(self.plan, start, stop, done):
            with holder.lock:
                totals = self._program(holder.leaves, totals, block.data, block.index, span)
        return totals

    @functools.cached_property
    def _program(self) -> Any:
        def test(leaves: list[Any], totals: Any, data: Batch, index: Any, span: Any) -> Any:
            def one(i: Any, totals: Any) -> Any:
                result = self.call(leaves, self._batch(data, index, i), span[2] + i)
                return tally.merge(totals, result.contribution)

            if not self.plan.fused:
                return one(span[0], totals)
            return jax.lax.fori_loop(span[0], span[1], one, totals)

        return self._compile(test, self._replicated)


class TrainStep(TestStep):
    """Learns from batches, and stops at the first whose loss is not finite."""

    def _learn(self, shapes: Result) -> None:
        super()._learn(shapes)
        self.running = self._on_device(np.int32(-1))
        """The value of `failed` until a step fails; from then on it is that step's number."""
        self._may_raise = self.jaxpr is not None and plan.calls_python(self.jaxpr)
        self._proven = self._eager

    def _step(self, leaves: list[Any], batch: Batch, number: Any) -> Result:
        trainer, state = self._trainer, self._state(leaves)
        with tally.recording() as record:
            result = trainer.train_step(state, batch)
        custom.check_result(trainer, state, result)
        new, logs = result[0], dict(result[1])
        skipped = logs.pop(tally.SKIPPED, 0)
        if type(trainer).train_step is Trainer.train_step:
            finite = jnp.isfinite(logs["loss"])
        else:
            new, finite = custom.complete(trainer, state, new, logs, record)
        applied = finite & (skipped == 0) if trainer._skips or trainer._scales_loss else None
        added = tally.contribution(logs, record, self._rows, batch.sample_weight, applied)
        return Result(jax.tree.leaves(new), added, finite, record.preds, tuple(record.scored))

    def run(
        self, holder: Holder, totals: Any, block: Block, start: int, stop: int, done: int
    ) -> Any:
        """Train on those batches. Here `totals` is the pair `(totals, failed)`."""
        for span in _spans(self.plan, start, stop, done):
            with holder.lock:
                holder.donating = True
                try:
                    totals = self._donate(holder, totals, block.data, block.index, span)
                finally:
                    holder.donating = False
        return totals

    def _donate(self, holder: Holder, *arguments: Any) -> Any:
        if self._proven and not self._may_raise:
            holder.leaves, totals = self._program(holder.private(), *arguments)
            return totals
        # A call that fails, for lack of memory say, still eats the arrays that it was given.
        # So until one has succeeded, it gets copies, or the originals wait on the host.
        if jax.default_backend() == "cpu" or jax.process_count() > 1:
            given = holder.copied(range(len(holder.leaves)))
            leaves, totals = jax.block_until_ready(self._program(given, *arguments))
        else:
            shardings = [leaf.sharding for leaf in holder.leaves]
            spare = jax.device_get(holder.leaves)
            try:
                leaves, totals = jax.block_until_ready(self._program(holder.private(), *arguments))
            except BaseException:
                holder.advance(jax.device_put(spare, shardings))
                raise
        holder.advance(leaves)
        self._proven = True
        return totals

    @functools.cached_property
    def _program(self) -> Any:
        skips = self._trainer._skips

        def train(leaves: list[Any], carried: Any, data: Batch, index: Any, span: Any) -> Any:
            def one(loop: Any) -> Any:
                i, leaves, totals, failed = loop
                result = self.call(leaves, self._batch(data, index, i), i)
                totals = tally.merge(totals, result.contribution, result.finite if skips else None)
                failed = failed if skips else jnp.where(result.finite, failed, span[2] + i)
                return i + 1, self._placed(result.leaves), totals, failed

            first = (span[0], leaves, *carried)
            if self.plan.fused:
                last = jax.lax.while_loop(lambda s: (s[0] < span[1]) & (s[3] < 0), one, first)
            else:  # Calls that were already sent off when a step failed must change nothing.
                last = one(first) if skips else select(carried[1] < 0, one(first), first)
            return last[1], last[2:]

        return self._compile(train, (self._shardings, self._replicated), donate=(0,))

    def lowered(self) -> jax.stages.Lowered:
        """One step as `fit` would compile it, from shapes alone."""

        def train(*arguments: Any) -> Any:
            result = self.call(*arguments)
            return self._placed(result.leaves), result.contribution

        return jax.jit(train, donate_argnums=0).lower(*self.arguments)

    def _placed(self, leaves: list[Any]) -> list[Any]:
        if self._shardings is None:
            return leaves
        return jax.lax.with_sharding_constraint(leaves, self._shardings)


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
            lambda leaves, x: self.call(leaves, Batch(x), first).preds, self._replicated
        )

    def run(self, holder: Holder, block: Block, start: int, stop: int, done: int) -> list[Any]:
        """Pairs of a count and stacked outputs, of which that many are filled."""
        outputs = []
        for span in _spans(self.plan, start, stop, done):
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


def _spans(plan_: plan.Plan, start: int, stop: int, done: int) -> list[np.ndarray]:
    """For each call: where it starts and stops in the block, and the number of the block's start."""
    width = stop - start if plan_.fused else 1
    return [np.array([i, i + width, done - start], np.int32) for i in range(start, stop, width)]
