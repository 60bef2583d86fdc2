"""The loops of `evaluate` and `predict`."""

import contextlib
from typing import Any, NamedTuple, TypeVar

import jax

from adapters._core.batch import Batch
from adapters._core.errors import check_count
from adapters._core.trees import Preds
from adapters._data import opening
from adapters._data.layout import Layout
from adapters._data.source import Source
from adapters._loops.collectors import Outputs, Totals
from adapters._loops.one_pass import Pass
from adapters._runtime.engine import Engine
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress

C = TypeVar("C", Totals, Outputs)


class Inference(NamedTuple):
    """One call of `evaluate` or `predict`, with the arguments that they share."""

    engine: Engine
    model: object = None
    batch_size: int | None = None
    steps: int | None = None
    callbacks: Any = None
    verbose: str | int = 0

    def evaluate(self, x: Any, y: Any, sample_weight: Any) -> Logs:
        layout = self.engine.layout(self.batch_size)
        data = opening.read(x, y, sample_weight, layout)
        # Arrays that are read once gain nothing by moving to the device first.
        leaves = jax.tree.leaves(data) if isinstance(data, Batch) else []
        on_device = bool(leaves) and isinstance(leaves[0], jax.Array)
        source = self.engine.open(data, layout, batch_size=self.batch_size, may_reside=on_device)
        return self._run(Totals(self.engine, "test"), source, layout).logs()

    def predict(self, x: Any, seed: int | None = None) -> Preds:
        seed = None if seed is None else check_count("seed", seed, 0)
        layout = self.engine.layout(self.batch_size, predicting=True)
        data = opening.read(x, None, None, layout)
        source = self.engine.open(data, layout, batch_size=self.batch_size, may_reside=False)
        return self._run(Outputs(self.engine, seed), source, layout, seed is not None).joined()

    def _run(self, collector: C, source: Source, layout: Layout, samples: bool = False) -> C:
        steps = None if self.steps is None else check_count("steps", self.steps)
        expected = source.steps if steps is None else min(steps, source.steps or steps)
        progress = Progress(self.verbose, collector.kind, by_member=bool(self.engine.roster))
        params = {"epochs": 1, "steps": expected, "verbose": self.verbose}
        hooks = CallbackList(self.callbacks, self.model, params)
        self.engine.prepare(collector.program_type, source, layout, samples)
        self.engine.keep_on_device(source)
        with contextlib.closing(hooks), contextlib.closing(progress):
            hooks.begin(collector.kind)
            progress.start(None, expected)
            one_pass = Pass(self.engine, source, collector, hooks, progress, limit=steps)
            with one_pass, self.engine.state.steady():
                while one_pass.advance() and not one_pass.is_stopped():
                    pass
            logs = collector.logs()
            if self.engine.link:
                self.engine.link.keep(self.engine, collector.changed)
            progress.finish(collector.done, logs)
            hooks.call(f"on_{collector.kind}_end", logs)
        return collector
