"""The errors for training that is not finite. A failed step changed nothing, so it is replayed."""

import contextlib
import linecache

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from adapters._core.batch import Batch, count_rows
from adapters._core.errors import NonFiniteError, listing, printable, shortened
from adapters._core.trees import Array, PyTree, shapes_of
from adapters._data.cell_errors import nonfinite_cells
from adapters._data.source import Block
from adapters._jaxpr import analysis
from adapters._jaxpr.nonfinite import Blame, blame_of
from adapters._runtime.engine import Engine
from adapters._runtime.state_store import StateStore
from adapters._runtime.traced_step import Inputs, Traced
from adapters._step.state import TrainState
from adapters._step.trainable import merge, only

_DIVERGED = "Lower the learning rate, clip the gradients, look for a logarithm or division at 0"
_FAULTS = {
    "loss": ("The loss", _DIVERGED),
    "gradient": (
        "A gradient or its update",
        "The loss is finite, so look for a square root or norm at 0, check the learning rate",
    ),
    "state": (
        "A state of the module",
        "Look for a huge value in the data, pass allow='nonfinite_state' if the module means it",
    ),
    "step": ("The loss, a gradient or a state", _DIVERGED),
}
_PARTIAL_FUNCTIONS = ("log", "log1p", "sqrt", "rsqrt", "pow", "div", "acos", "asin", "atanh")


def not_finite(engine: Engine, block: Block, place: int, number: int, fault: str) -> NonFiniteError:
    """The error for one of the `FAULTS`, at a `place` in a block, which is batch `number`."""
    (subject, fix), state, blame, by_jax = _FAULTS[fault], engine.state, None, None
    causes, spoiled = nonfinite_values(block, place), state.spoiled("params")
    # What cannot be replayed, such as a step that only runs eagerly, must not hide the error.
    with contextlib.suppress(Exception):
        blame, by_jax = (None, None) if spoiled else _replay(engine, block.batch(place), fault)
    is_of_loss, source = fault in ("loss", "step"), ""
    rows = block.numbers(place, blame.rows) if blame and is_of_loss else []
    if blame and blame.source:
        of_stream = " of this pass" * bool(block.origin and block.origin.batches)
        of_rows = f", for row{'s' * (len(rows) > 1)} {listing(rows, 8)} (from 0){of_stream}"
        source = f" It began {_described(blame.source)}{of_rows * bool(rows)}."
        fix = _advice(blame.source[0]) or fix if is_of_loss else fix
    if causes:
        cause = f"{'; '.join(causes)}. The weights are still finite. Fix the data"
    elif spoiled:
        cause = f"{listing(spoiled, 3)} was not finite before it. Reload the weights"
    else:
        cause = f"its inputs are finite, and so are the weights still.{source} {fix}"
    step = state.number("step")
    error = NonFiniteError(
        f"{subject} is not finite at step {step} (batch {number} of the epoch, from 0): "
        f"{cause}, or pass on_nonfinite='skip' to leave such steps out.",
        step,
        rows,
    )
    error.__cause__ = by_jax
    return error


def _replay(whole: Engine, batch: Batch, fault: str) -> tuple[Blame | None, Exception | None]:
    """What spoiled the step. Under `jax.debug_nans`, also JAX's error from the user's own frame."""
    engine = whole.members[0]
    steps, settings, number = engine.steps, engine.settings._replace(eager=False), np.int32(0)

    def step(state: TrainState, batch: Batch, _: Array) -> tuple[PyTree, PyTree]:
        def loss(part: PyTree) -> jax.Array:
            return steps.rehearse(state.replace(params=merge(state.params, part)), batch).values[0]

        if fault == "gradient":
            trainable = steps.step_config.freeze.trainable(state.params)
            return None, jax.grad(loss)(only(state.params, trainable))
        report = steps.rehearse(state, batch)
        losses = [log.value for key, log in report.log_values().items() if "loss" in key]
        return losses or report.values, report.states

    batch = Batch(*batch)
    traced = Traced(step, settings, Inputs(engine.abstract_state(batch), shapes_of(batch)))
    assert traced.used is not None
    leaves, arrays = engine.state.call(list[jax.Array]), jax.tree.leaves(batch)
    of_batch = [False] * len(leaves) + [True] * len(arrays) + [False]
    with settings.placement.entered(), jax.debug_nans(False):
        blame = blame_of(traced.used, [*leaves, *arrays, number], of_batch, count_rows(batch))
    try:
        if jax.config.jax_debug_nans:  # type: ignore[attr-defined]
            settings.uncompiled(traced.flat_step)(leaves, jax.device_put(batch), number)
    except FloatingPointError as error:
        return blame, error
    return blame, None


def _advice(source: JaxprEqn) -> str | None:
    """For an operation that fails on some values, whatever the learning rate."""
    within = (e for inner in analysis.programs_in(source) for e, _ in analysis.equations(inner))
    if any(equation.primitive.name == "gather" for equation in (source, *within)):
        return "An index is out of range: check the ids against the size of the table"
    if source.primitive.name in _PARTIAL_FUNCTIONS:
        return "Mend the values that it gets, keep them in range with jnp.clip or jnp.where"
    return None


def _described(source: analysis.Nesting) -> str:
    """An operation with its line, as in "with log at model.py:12, `return jnp.log(x)`"."""
    name = str(source[0].params.get("name") or source[0].primitive.name).lstrip("_")
    if (place := analysis.source_of(source)) is None:
        return f"with {name} in the {[*analysis.marks_of(source[::-1]), 'step'][0]}"
    file, _, line = place.rpartition(":")
    linecache.checkcache(file)
    code = shortened(linecache.getline(file, int(line)).strip())
    return printable(f"with {name} at {place}" + f", `{code}`" * bool(code))


def all_skipped(state: StateStore, count: int) -> NonFiniteError:
    fix = "Pass on_nonfinite='raise' to learn why."
    if "loss_scale/factor" in state.paths:
        fix = (
            f"The loss scale of float16 has fallen to {state.number('loss_scale/factor'):g}. "
            "Train for more steps, so that it finds its level, or use bfloat16."
        )
    return NonFiniteError(
        f"{count} steps in a row were skipped as not finite, so fit has learned nothing in that "
        f"time. {fix}",
        state.number("step"),
    )


def check_weights_after_fit(state: StateStore) -> None:
    """Raise if the optimizer has spoiled the weights by itself, and no loss has shown it."""
    if spoiled := state.spoiled("params"):
        step = state.number("step") - 1
        raise NonFiniteError(
            f"The optimizer has left {listing(spoiled, 3)} not finite after step {step}, though "
            "the loss and the gradients were. Check its learning rate and epsilon.",
            step,
        )


def nonfinite_values(block: Block, place: int) -> list[str]:
    """Where each array of a batch first holds a NaN or an infinity."""

    def own_shards(leaf: jax.Array) -> np.ndarray:
        return np.concatenate([np.asarray(shard.data)[place] for shard in leaf.addressable_shards])

    is_joined = block.own_rows and isinstance(jax.tree.leaves(block.data)[0], jax.Array)
    batch = jax.tree.map(own_shards, block.data) if is_joined else block.batch(place)
    return [cell for _, cell in nonfinite_cells(batch, block.origin_of(place))]
