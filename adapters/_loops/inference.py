"""The loops of `evaluate` and `predict`."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, is_regular
from adapters._core.devices import moved
from adapters._core.errors import check_count
from adapters._core.trees import Preds, PyTree
from adapters._data import inputs
from adapters._data.convert import narrow_array
from adapters._data.padding import Fills, is_ragged
from adapters._data.source import DEFAULT_BATCH_SIZE, DataSpec, Source
from adapters._loops.collectors import Part, Predictions, Totals, join_batches
from adapters._loops.data_pass import Pass
from adapters._loops.signals import Interrupts
from adapters._runtime.engine import Engine
from adapters._runtime.programs import PredictProgram, TestProgram
from adapters._runtime.weights import follow_learning_rates
from adapters._sharding.placement import OneDevice
from adapters._step.optimizers import takes_total_steps
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress

C = TypeVar("C", Totals, Predictions)


class Inference(NamedTuple):
    """One call of `evaluate` or `predict`, with the arguments that they share."""

    engine: Engine
    model: object = None
    batch_size: int | None = None
    steps: int | None = None
    callbacks: Any = None
    verbose: str | int = 0
    method: str | None = None

    def evaluate(self, x: Any, y: Any, sample_weight: Any) -> Logs:
        spec = self.engine.data_spec(self.batch_size)
        data = inputs.read(x, y, sample_weight, spec)
        # Arrays that are read once gain nothing by moving to the device first.
        leaves = jax.tree.leaves(data) if isinstance(data, Batch) else []
        on_device = bool(leaves) and isinstance(leaves[0], jax.Array)
        source = self.engine.open(data, spec, batch_size=self.batch_size, may_reside=on_device)
        return self._run(TestProgram, partial(Totals, kind="test"), source, spec)[1]

    def predict(self, x: Any, seed: int | None = None) -> Preds:
        seed = None if seed is None else check_count("seed", seed, 0)
        source, spec = self._open_inputs(x)
        collect = partial(Predictions, source=source, seed=seed)
        return self._run(PredictProgram, collect, source, spec, seed is not None)[0].joined()

    def predict_batches(self, x: Any) -> Iterator[tuple[Any, Preds]]:
        """Check the data now, and read it only as the batches are asked for."""
        source, spec = self._open_inputs(x, by_batch=True)
        self._prepare(PredictProgram, source, spec)
        snapshot = self.engine.snapshot(self.method, source.sample)
        size = (self.batch_size or DEFAULT_BATCH_SIZE) // snapshot.processes.count

        def pairs() -> Iterator[tuple[Any, Preds]]:
            collector = Predictions(snapshot, source, joins=False)
            given = inputs.as_given(x, source, size)
            with Pass(snapshot, source, collector, read_ahead=False) as data_pass:
                while data_pass.advance():
                    yield from ((next(given), outputs) for outputs in collector.take_batches())
            if self.engine.link:
                self.engine.link.keep(self.engine, snapshot, collector.changed)

        return pairs()

    def _open_inputs(self, x: Any, by_batch: bool = False) -> tuple[Source, DataSpec]:
        engine = self.engine.for_method(self.method)
        spec = engine.data_spec(self.batch_size, predicting=True)
        spec.by_batch = by_batch
        data = inputs.read(x, None, None, spec)
        return engine.open(data, spec, batch_size=self.batch_size, may_reside=False), spec

    def _prepare(
        self, kind: type[Any], source: Source, spec: DataSpec, samples: bool = False
    ) -> None:
        source.sample  # noqa: B018 - a loader's threads may call the model, so hold no lock yet
        with self.engine.lock:
            self.engine.for_method(self.method).prepare(kind, source, spec, samples)
        self.engine.keep_on_device(source)

    def _run(
        self,
        kind: type[TestProgram | PredictProgram],
        collect: Callable[[Engine], C],
        source: Source,
        spec: DataSpec,
        samples: bool = False,
    ) -> tuple[C, Logs]:
        engine = self.engine
        steps = None if self.steps is None else check_count("steps", self.steps)
        expected = source.steps if steps is None else min(steps, source.steps or steps)
        progress = Progress(self.verbose, kind.name, by_member=bool(engine.member_labels))
        params = {"epochs": 1, "steps": expected, "verbose": self.verbose}
        hooks = CallbackList(self.callbacks, self.model, params)
        self._prepare(kind, source, spec, samples)
        if source.padder and steps is None and not hooks.wants_batches(kind.name):
            source.padder.sort()
        with contextlib.closing(hooks), contextlib.closing(progress):
            hooks.begin(kind.name)
            progress.start(None, expected)
            snapshot = engine.snapshot(self.method, source.sample)
            collector = collect(snapshot)
            Pass(snapshot, source, collector, hooks, progress, limit=steps).run_through()
            logs = collector.last_logs()
            if engine.link:
                engine.link.keep(engine, snapshot, collector.changed)
            with progress.finish(collector.done, logs):
                hooks.call(f"on_{kind.name}_end", logs)
        return collector, logs


def score(engine: Engine, kind: str, given: Batch, class_weight: Any = None) -> Logs:
    """Take one step of the `kind` "train" or "test", and return the logs of these rows."""
    if trains := kind == "train":
        if takes_total_steps(engine.config.optimizer):
            raise ValueError(
                "The optimizer asks for total_steps, which only fit knows. For a loop of your own, "
                "call that function yourself: model.optimizer = make(total_steps=1000)."
            )
        engine.follow_trainable()
    batch, spec = read(engine, given)
    source = engine.open(batch if batch.x is None else iter([batch]), spec, class_weight)
    totals = Totals(engine, kind)
    with engine.lock:
        engine.prepare(totals.program_type, source, spec)
        if trains:
            follow_learning_rates(engine)
        with Interrupts(lambda: engine.state.donating):
            Pass(engine, source, totals, limit=1, read_ahead=False).run_through()
        if engine.link:
            engine.link.keep(engine, engine, totals.changed)
    return totals.last_logs()


def predict(
    own: Engine, x: Any, method: str | None = None, need_rows: bool = False, seed: int | None = None
) -> Preds:
    """The outputs, as the module gives them, or as `predict` joins them if they `need_rows`."""
    seed, samples = None if seed is None else check_count("seed", seed, 0), seed is not None
    if own.processes.count > 1:
        return Inference(own).predict(iter([read(own, Batch(x), True)[0]]), seed)
    is_plain = _is_plain(own, x)
    if is_plain and isinstance(x, np.ndarray) and x.itemsize > 4 and x.dtype.kind in "fiu":
        x = narrow_array("x", x)
    x = moved(x) if isinstance(x, jax.Array) else x
    may_pad = not is_plain and (isinstance(x, list) or Fills(own.config.pad).apply_to(x))
    if may_pad and is_ragged(batch := read(own, Batch(x), True)[0]):
        return Inference(own, batch_size=count_rows(batch), method=method).predict(x, seed)
    with own.lock:
        engine = own.for_method(method)
        program = engine.known_program(x) if is_plain else None
        if program is None or samples not in program.checked:
            program, x = _prepare(engine, x, samples)
        engine.check_indices(x, PredictProgram)
        changed, outputs = program.direct(engine.state, x, seed)
        if engine.link:
            engine.link.keep(engine, engine, changed)
        is_joined = need_rows and not program.is_as_given
        axes = program.axes(engine.state, lambda: Batch(x)) if is_joined else None
    outputs = program.on_host(outputs)
    if axes is None:
        return outputs
    return join_batches([Part(jax.tree.map(lambda leaf: leaf[None], outputs), axes, len(x))])


def is_one_batch(engine: Engine, x: Any, batch_size: int | None) -> bool:
    """Whether `x` is a single array that needs no loop."""
    most = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    return _is_plain(engine, x) and x.ndim > 0 and type(most) is int and 0 < len(x) <= most


def _is_plain(engine: Engine, x: Any) -> bool:
    is_array = type(x) is np.ndarray or isinstance(x, jax.Array)
    return is_array and isinstance(engine.placement, OneDevice) and not engine.member_labels


def _prepare(engine: Engine, x: Any, samples: bool) -> tuple[PredictProgram, PyTree]:
    batch, spec = read(engine, Batch(x), True)
    rows = max(count_rows(batch), 1)
    source = engine.open(
        batch if is_regular(batch) else [batch], spec, batch_size=rows, may_reside=False
    )
    program = engine.prepare(PredictProgram, source, spec, samples)
    program.checked.add(samples)
    return program, program.traced.split.sent(Batch(source.sample.x)).x


def read(engine: Engine, given: Batch, predicting: bool = False) -> tuple[Batch, DataSpec]:
    """One whole batch, converted and checked."""
    spec = engine.data_spec(predicting=predicting)
    batch = inputs.read(*given, spec, whole=True)
    if not isinstance(batch, Batch):
        raise TypeError(f"This takes one batch of arrays, not a stream ({type(given.x).__name__}).")
    return batch, spec
