"""`summary` and `inspect`: from a model and the shapes of its inputs to a printed report."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import jax
from jax.dtypes import canonicalize_dtype
from jax.extend.core import ClosedJaxpr

from adapters._core.batch import Batch, call_with
from adapters._core.contract import Adapter
from adapters._core.devices import is_first_process
from adapters._core.errors import printable, width
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, States, nbytes, shapes_of
from adapters._core.wrapper import has_forward
from adapters._data.padding import is_ragged
from adapters._jaxpr import memory
from adapters._loops import inference
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainProgram
from adapters._saving.description import named
from adapters._saving.model_state import built_copy, known_batch
from adapters._scoring import chunked
from adapters._sharding.mesh_tracing import adapter_for, under
from adapters._step.optimizers import takes_total_steps, with_total_steps
from adapters._wrappers import attention

T = TypeVar("T")

_A_LONG_RUN = 10**6  # Longer than any warm-up. The memory of a step does not depend on it.


class Summary(str):
    """The text of a summary. It has been printed already, so a notebook does not echo it."""

    def __repr__(self) -> str:
        return f"<Summary of {len(self.splitlines())} lines>"

    def _ipython_display_(self) -> None:
        pass


def _summary(
    adapter: Adapter, params: Params, states: States, trainable: Collection[str], batch: Batch
) -> Summary:
    """Tabulate each layer's output, each weight and the totals, from the shapes of them all."""
    kinds = dict.fromkeys(trainable, "trainable")
    weights = [(path, kinds.get(path, "frozen"), leaf) for path, leaf in by_path(params).items()]
    weights += [(path, "state", leaf) for path, leaf in by_path(states).items()]
    rows = [[p, kind, str(tuple(w.shape)), str(w.dtype), *_sizes([w])] for p, kind, w in weights]
    trained = [leaf for _, kind, leaf in weights if kind == "trainable"]
    others = [leaf for _, kind, leaf in weights if kind != "trainable"]
    groups = {"Trainable": trained, "Not trainable": others, "Total": trained + others}
    totals = [[label, "", "", "", *_sizes(leaves)] for label, leaves in groups.items()]
    outputs = _table(["Layer", "Output"], [_outputs(adapter, params, states, batch)], numeric=0)
    header = ["Path", "Kind", "Shape", "Dtype", "Count", "Bytes"]
    return Summary(f"{outputs}\n\n{_table(header, [rows, totals], numeric=2)}")


def _outputs(adapter: Adapter, params: Params, states: States, batch: Batch) -> list[list[str]]:
    rows: list[list[str]] = []

    def trace(params: Params, states: States, batch: Batch) -> None:
        # Read here, because returning a dict would sort the layers out of their calling order.
        signature = adapter.input_signature()
        outputs = dict(
            call_with(adapter.layer_outputs(params, states), signature, batch.x, batch.y)
        )
        if "" not in outputs:
            call = adapter.apply(params, states, False, jax.random.key(0))
            outputs[""] = call_with(call, signature, batch.x, batch.y).preds
        outputs["(model)"] = outputs.pop("")
        rows.extend([path, _describe(output)] for path, output in outputs.items())

    if batch.x is not None and has_forward(adapter):
        jax.eval_shape(trace, params, states, batch)
    return rows


def _describe(output: PyTree) -> str:
    if hasattr(output, "shape") and hasattr(output, "dtype"):
        return f"{tuple(output.shape)} {output.dtype}"
    if isinstance(output, tuple | list):
        return "[" + ", ".join(map(_describe, output)) + "]"
    parts = output if isinstance(output, Mapping) else by_path(output)
    if output is None or (list(parts) == [""] and parts[""] is output):
        return "None" if output is None else type(output).__name__
    return "{" + ", ".join(f"{name}: {_describe(part)}" for name, part in parts.items()) + "}"


def _sizes(leaves: Sequence[Any]) -> list[str]:
    return [f"{sum(math.prod(leaf.shape) for leaf in leaves):,}", f"{nbytes(leaves):,}"]


def _table(header: list[str], sections: list[list[list[str]]], numeric: int) -> str:
    """Columns as wide as their widest cell; the last `numeric` of them are set to the right."""
    blocks = [[list(map(printable, row)) for row in rows] for rows in ([header], *sections) if rows]
    widths = [max(width(row[i]) for rows in blocks for row in rows) for i in range(len(header))]

    def line(row: list[str]) -> str:
        cells = []
        for i, (cell, room) in enumerate(zip(row, widths, strict=True)):
            space = " " * (room - width(cell))
            cells.append(cell + space if i < len(row) - numeric else space + cell)
        return "  ".join(cells).rstrip()

    rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
    return f"\n{rule}\n".join("\n".join(map(line, rows)) for rows in blocks)


def print_summary(own: Engine, x: Any, y: Any) -> str:
    engine = built_copy(own, optimizer=None) if x is None else own
    batch = known_batch(engine) if x is None and y is None else _shapes(own, x, y)
    state, placement = engine.abstract_state(batch), engine.placement
    preprocess = engine.preprocess
    if preprocess and (batch.x is not None or not engine.built):
        batch = jax.eval_shape(partial(under, placement, preprocess.sample), batch)
    adapter = adapter_for(placement, engine.start.adapter)
    trainable = engine.step_config.freeze.trainable(state.params)
    summarize = partial(under, placement, _summary, adapter, state.params, state.states, trainable)
    if (precision := engine.config.precision) in ("bfloat16", "float16"):
        summarize = attention.under(precision, summarize)
    try:
        text = summarize(batch)
    except Exception:
        if not engine.losses_call_module(batch):
            raise
        text = summarize(Batch(None))  # The batch of such a loss need not be the module's input.
    return _printed(text)


def print_inspection(engine: Engine, x: Any, y: Any) -> memory.Inspection:
    batch, spec = inference.read(engine, Batch(x, y))
    own, make, notes, ragged = engine, engine.config.optimizer, [], is_ragged(batch)
    is_unmade = takes_total_steps(make) and engine.config.fit_optimizer is None
    engine = own.another() if is_unmade or ragged else own
    if ragged and own.built:  # Only a trial shows how it would run. That needs weights.
        engine.adopt(own.state.share(), own.sample)
    if is_unmade:
        engine.configure(optimizer=make, fit_optimizer=with_total_steps(make, _A_LONG_RUN))
    if ragged:
        engine.prepare(TrainProgram, source := engine.open([batch], spec), spec)
        batch, how = source.padder.described()
        notes.append(f"Lengths: {how}")
    program = engine.abstract_program(_narrow_shapes(batch))
    traced = program.traced
    if engine.step_config.objective.class_counts.get(True):
        notes.append(f"Logits: {chunked.described(cast(ClosedJaxpr, traced.used))}")
    plan = "\n".join([str(traced.plan), *notes])
    return _printed(memory.inspect(traced.used, program.lowered(), plan))


def _shapes(engine: Engine, x: Any, y: Any) -> Batch:
    """The shapes of a batch, parts of which may be given as shapes already."""
    return _narrow_shapes(inference.read(engine, Batch(x, y))[0])


def _narrow_shapes(batch: Batch) -> Batch:
    return jax.tree.map(lambda s: s.update(dtype=canonicalize_dtype(s.dtype)), shapes_of(batch))


def _printed(report: T) -> T:
    if is_first_process():
        print(report)
    return report


def describe(kind: str, engine: Engine, params: Params, step: int) -> str:
    """The `repr` of a model whose class is called `kind`."""
    parts = [repr(engine.start.adapter)]
    for name in ("loss", "metrics", "optimizer"):
        if (given := getattr(engine.config, name)) is not None:
            parts.append(f"{name}={named(given)}")
    if params is not None:
        parts.append(f"{sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params)):,} params")
    return printable(f"<{kind} of {', '.join(parts)}, step {step:,}>")
