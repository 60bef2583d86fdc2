"""The calls that take exactly one batch, and the quick path for a small array."""

from typing import Any

import jax
import numpy as np

from adapters._core.batch import Batch, count_rows, is_regular
from adapters._core.trees import Preds, PyTree
from adapters._data import opening
from adapters._data.layout import Layout
from adapters._data.narrowing import narrow_array
from adapters._data.source import DEFAULT_BATCH_SIZE
from adapters._loops import keras_objects
from adapters._loops.collectors import Totals
from adapters._loops.inference import Inference
from adapters._loops.joining import Part, joined
from adapters._loops.one_pass import Pass
from adapters._loops.signals import Interrupts
from adapters._runtime.engine import Engine
from adapters._runtime.placement import OneDevice
from adapters._runtime.programs import PredictProgram
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


def score(engine: Engine, kind: str, given: Batch, class_weight: Any = None) -> Logs:
    """Take one step of the `kind` "train" or "test", and return the logs of these rows."""
    if kind == "train":
        keras_objects.follow_trainable(engine)
    batch, layout = read(engine, given)
    data = batch if batch.x is None else iter([batch])
    source, totals = engine.open(data, layout, class_weight), Totals(engine, kind)
    engine.prepare(totals.program_type, source, layout)
    if kind == "train":
        keras_objects.follow_learning_rates(engine)
    unwatched = CallbackList(None, None, {}), Progress(0, kind)
    step = Pass(engine, source, totals, *unwatched, limit=1, read_ahead=False)
    with Interrupts(lambda: engine.state.donating), step:
        while step.advance():
            pass
    if engine.link:
        engine.link.keep(engine, totals.changed)
    return totals.logs()


def predict(engine: Engine, x: Any, *, need_rows: bool = False) -> Preds:
    """The outputs, as the module gives them, or as `predict` joins them if they `need_rows`."""
    if engine.peers.count > 1:
        return Inference(engine).predict(iter([read(engine, Batch(x), True)[0]]))
    program = None
    if _is_plain(engine, x):
        if isinstance(x, np.ndarray) and x.itemsize > 4 and x.dtype.kind in "fiu":
            x = narrow_array("x", x)
        program = engine.known_program(x)
    if program is None or not program.is_checked:
        program, x = _prepare(engine, x)
    changed, outputs = program.direct(engine.state, x)
    if engine.link:
        engine.link.keep(engine, changed)
    if not need_rows or program.is_as_given:
        return outputs
    axes = program.axes(engine.state, lambda: Batch(x))
    return joined([Part(jax.tree.map(lambda leaf: leaf[None], outputs), axes, len(x))])


def is_one_batch(engine: Engine, x: Any, batch_size: int | None) -> bool:
    """Whether `x` is a single array that needs no loop."""
    most = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    return _is_plain(engine, x) and x.ndim > 0 and type(most) is int and 0 < len(x) <= most


def _is_plain(engine: Engine, x: Any) -> bool:
    is_array = type(x) is np.ndarray or isinstance(x, jax.Array)
    return is_array and isinstance(engine.placement, OneDevice) and not engine.roster


def _prepare(engine: Engine, x: Any) -> tuple[PredictProgram, PyTree]:
    batch, layout = read(engine, Batch(x), True)
    rows = max(count_rows(batch), 1)
    source = engine.open(
        batch if is_regular(batch) else [batch], layout, batch_size=rows, may_reside=False
    )
    program = engine.prepare(PredictProgram, source, layout)
    program.is_checked = True
    return program, program.traced.split.sent(Batch(source.sample.x)).x


def read(engine: Engine, given: Batch, predicting: bool = False) -> tuple[Batch, Layout]:
    """One whole batch, converted and checked."""
    layout = engine.layout(predicting=predicting)
    batch = opening.read(*given, layout, whole=True)
    if not isinstance(batch, Batch):
        raise TypeError(f"This takes one batch of arrays, not a stream ({type(given.x).__name__}).")
    return batch, layout
