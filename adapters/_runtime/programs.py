"""The compiled training loop, which donates the state and stops at a loss that is not finite."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.trees import select
from adapters._data.source import Block
from adapters._runtime import fusing as plan
from adapters._runtime.live_state import Holder
from adapters._runtime.traced import Result, TestStep
from adapters._step import custom
from adapters._step import totals as tally
from adapters._step.trainer import Trainer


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
        for span in self._spans(start, stop, done):
            with holder.lock:
                holder.donating = True
                try:
                    totals = self._donate(holder, totals, block.data, block.picks, span)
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

        def train(leaves: list[Any], carried: Any, data: Batch, picks: Any, span: Any) -> Any:
            def one(loop: Any) -> Any:
                i, leaves, totals, failed = loop
                result = self.call(leaves, self._batch(data, picks, i), i)
                totals = tally.merge(totals, result.contribution, result.finite if skips else None)
                failed = failed if skips else jnp.where(result.finite, failed, span[2] + i)
                return i + 1, self._placed(result.leaves), totals, failed

            def goes_on(loop: Any) -> Any:
                i, _, _, failed = loop
                return (i < span[1]) & (failed < 0)

            first = (span[0], leaves, *carried)
            if self.plan.fused:
                last = jax.lax.while_loop(goes_on, one, first)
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
