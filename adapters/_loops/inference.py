"""The loops of `evaluate` and `predict`."""

import contextlib
from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import check_count
from adapters._data import opening as choose
from adapters._data.convert import Layout, narrow_array
from adapters._data.sample_weights import ClassWeights
from adapters._data.source import Source
from adapters._loops.one_pass import Epoch, PredictEpoch, TestEpoch, TrainEpoch
from adapters._loops.signals import Interrupts
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainStep
from adapters._runtime.traced import PredictStep, TestStep
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


def open_source(
    engine: Engine, data: Any, layout: Layout, batch_size: int | None, **options: Any
) -> Source:
    """A source that suits the engine's devices."""
    options.setdefault("may_reside", engine.settings.placement is None)
    processes = jax.process_count() if engine.several_processes else 1
    return choose.open_source(data, layout, batch_size, processes=processes, **options)


def class_weights(engine: Engine, by_class: Any) -> ClassWeights | None:
    """What a source needs for `class_weight`."""
    return None if by_class is None else ClassWeights(by_class, engine.output_rank)


def evaluate(
    engine: Engine,
    model: Any,
    data: Any,
    layout: Layout,
    batch_size: int | None,
    steps: int | None,
    verbose: Any,
    callbacks: Any,
) -> dict[str, Any]:
    """The losses and metrics of the whole data."""
    # Arrays that are read once gain nothing by moving to the device first.
    on_device = isinstance(data, Batch) and isinstance(jax.tree.leaves(data)[0], jax.Array)
    options = {} if on_device else {"may_reside": False}
    source = open_source(engine, data, layout, batch_size, **options)
    return _run(TestEpoch, engine, model, source, layout, steps, verbose, callbacks).logs()


def predict(
    engine: Engine,
    model: Any,
    data: Any,
    layout: Layout,
    batch_size: int | None,
    steps: int | None,
    verbose: Any,
    callbacks: Any,
) -> Any:
    """The outputs for the whole data."""
    source = open_source(engine, data, layout, batch_size, may_reside=False, inputs_only=True)
    epoch = _run(PredictEpoch, engine, model, source, layout, steps, verbose, callbacks)
    return epoch.outputs()


def _run(
    kind: Any,
    engine: Engine,
    model: Any,
    source: Source,
    layout: Layout,
    steps: int | None,
    verbose: Any,
    callbacks: Any,
) -> Any:
    steps = None if steps is None else check_count("steps", steps)
    expected = source.steps if steps is None else min(steps, source.steps or steps)
    progress = Progress(verbose, kind.kind)
    hooks = CallbackList(callbacks, model, {"epochs": 1, "steps": expected, "verbose": verbose})
    engine.prepare(kind.step_type, source, layout)
    with contextlib.closing(hooks), contextlib.closing(progress):
        epoch: Epoch = kind(engine, source, hooks, progress)
        hooks.call(f"on_{kind.kind}_begin", {})
        progress.start(None, expected)
        with contextlib.closing(epoch.calls(steps)) as calls:
            for _ in calls:
                pass
        logs = epoch.logs() if kind is TestEpoch else {}
        progress.finish(epoch.done, logs)
        hooks.call(f"on_{kind.kind}_end", logs)
    return epoch


def on_batch(
    engine: Engine, data: Batch, layout: Layout, training: bool, class_weight: Any = None
) -> dict[str, Any]:
    """Train or test on exactly these rows, and return their logs."""
    source = choose.open_source(
        iter([data]), layout, None, class_weight=class_weights(engine, class_weight)
    )
    source.prefetched = False
    engine.prepare(TrainStep if training else TestStep, source, layout)
    kind = TrainEpoch if training else TestEpoch
    epoch = kind(engine, source, CallbackList(None, None, {}), Progress(0, "test"))
    with Interrupts(lambda: engine.holder.donating):
        for _ in epoch.calls(1, most_per_block=1):
            pass
    return epoch.logs()


def predict_on_batch(engine: Engine, data: Batch, layout: Layout) -> Any:
    """The outputs for exactly these rows, which need not have a row axis themselves."""
    source = choose.open_source(
        data, layout, max(len(jax.tree.leaves(data)[0]), 1), may_reside=False
    )
    step = engine.prepare(PredictStep, source, layout)
    x = source.sample.x
    if engine.settings.placement is not None:
        x = jax.device_put(x, engine.settings.placement.of_rows(len(jax.tree.leaves(x)[0])))
    elif isinstance(data.x, np.ndarray | jax.Array) and data.x.dtype.isnative and step.has_rows:
        engine.direct[data.x.shape, data.x.dtype] = step.direct
    with engine.holder.lock:
        outputs = step.direct(engine.holder.leaves, x)
    return jax.tree.map(np.array, outputs)


def is_one_batch(engine: Engine, x: Any, batch_size: int | None) -> bool:
    """Whether `x` is a single array that needs no loop."""
    if type(x) not in engine.array_types or engine.settings.placement is not None:
        return False
    most = choose.DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    return x.ndim > 0 and type(most) is int and 0 < len(x) <= most


def predict_again(engine: Engine, x: Any) -> Any:
    """The quick path, for one array of a shape that `predict_on_batch` has seen."""
    holder, call = engine.holder, engine.direct[x.shape, x.dtype]
    with holder.lock:
        outputs = call(holder.leaves, narrow_array("x", x) if x.dtype.itemsize > 4 else x)
    is_array = type(outputs) in engine.array_types
    return np.array(outputs) if is_array else jax.tree.map(np.array, outputs)
