"""`summary` and `inspect`: from a model and the shapes of its inputs to a printed report."""

from functools import partial
from typing import Any, TypeVar

import jax
from jax.dtypes import canonicalize_dtype

from adapters._core.batch import Batch
from adapters._core.peers import is_first_process
from adapters._core.trees import shapes_of
from adapters._loops import on_batch
from adapters._reports import inspection, summary
from adapters._runtime.engine import Engine
from adapters._runtime.explicit_axes import adapter_for
from adapters._runtime.under_mesh import under
from adapters._saves.without_data import built_aside, known_batch

T = TypeVar("T")


def print_summary(own: Engine, x: Any, y: Any) -> str:
    engine = built_aside(own, optimizer=None) if x is None else own
    batch = known_batch(engine) if x is None and y is None else _shapes(own, x, y)
    state, placement = engine.abstract_state(batch), engine.placement
    preprocess = engine.options["preprocess"]
    if preprocess and (batch.x is not None or not engine.built):
        batch = jax.eval_shape(partial(under, placement, preprocess.sample), batch)
    adapter = adapter_for(placement, engine.start.adapter)
    trainable = engine.recipe.freeze.trainable(state.params)
    text = under(placement, summary.summary, adapter, state.params, state.states, batch, trainable)
    return _printed(text)


def print_inspection(engine: Engine, x: Any, y: Any) -> inspection.Inspection:
    program = engine.abstract_program(_shapes(engine, x, y))
    traced = program.traced
    return _printed(inspection.inspect(traced.jaxpr, program.lowered(), str(traced.plan)))


def _shapes(engine: Engine, x: Any, y: Any) -> Batch:
    """The shapes of a batch, parts of which may be given as shapes already."""
    shapes = shapes_of(on_batch.read(engine, Batch(x, y))[0])
    return jax.tree.map(lambda s: s.update(dtype=canonicalize_dtype(s.dtype)), shapes)


def _printed(report: T) -> T:
    if is_first_process():
        print(report)
    return report
