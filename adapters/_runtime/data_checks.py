"""Checks of labels and predictions that run on the host, so that a step pays nothing for them."""

import bisect
import functools
from collections.abc import Callable, Iterable

import jax
import numpy as np

from adapters._core.batch import Batch
from adapters._core.endings import taken_for_logits
from adapters._core.errors import NonFiniteError, listing
from adapters._core.jaxprs import source_of
from adapters._core.paths import by_path
from adapters._core.trees import Array, Preds
from adapters._data.cells import Index, Origin, first_of, nonfinite_cells
from adapters._data.narrowing import require_digits
from adapters._data.source import Block
from adapters._runtime.live_state import Leaves, LiveState
from adapters._runtime.programs import TestProgram
from adapters._runtime.rows import unpadded
from adapters._runtime.traced import Settings
from adapters._runtime.training import TrainProgram
from adapters._scoring.label_kinds import Amounts, LabelKind, Rates
from adapters._scoring.scorer import Scorer
from adapters._step.pairing import pick
from adapters._step.report import Scored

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


def check_labels(scored: Iterable[Scored], batch: Batch, origin: Origin | None = None) -> None:
    """Let each loss and metric judge its labels. A label with weight 0 may be anything."""
    for scorer, output, y_pred, _ in scored:
        given, weights = pick(batch.y, output), pick(batch.sample_weight, output)
        if not hasattr(given, "shape"):
            continue
        if given.dtype.kind in "iu" and type(scorer.label_kind) in (LabelKind, Amounts, Rates):
            require_digits(
                _path_of(given, batch), given, origin or Origin({})
            )  # They become floats.
        fault = functools.partial(_fault, scorer, y_pred)
        if (error := fault(labels := np.asarray(given))) is None:
            continue
        if hasattr(weights, "shape") and weights.shape == labels.shape[: weights.ndim]:
            labels = np.where(np.asarray(weights).T != 0, labels.T, np.zeros((), labels.dtype)).T
            if (error := fault(labels)) is None:
                continue
        if origin is not None and labels.ndim:
            cell = origin.cell(_path_of(given, batch), labels, _first_fault(fault, labels))
            error.add_note(f"The first label at fault: {cell}.")
        raise error


def _path_of(labels: Array, batch: Batch) -> str:
    return next(path for path, leaf in by_path(batch.y, "y").items() if leaf is labels)


def _fault(scorer: Scorer, y_pred: jax.ShapeDtypeStruct, labels: np.ndarray) -> ValueError | None:
    try:
        scorer.check_labels(labels, y_pred)
    except ValueError as error:
        return error
    return None


def _first_fault(fault: Callable[[np.ndarray], ValueError | None], labels: np.ndarray) -> Index:
    """The first row of labels that is refused, and the cell in it if one is not finite."""
    row = bisect.bisect(range(len(labels)), False, key=lambda n: bool(fault(labels[: n + 1])))
    bad = ~np.isfinite(labels[row])
    return (row, *first_of(bad)) if bad.any() or bad.size == 1 else (row,)


def check_predictions(
    program: TrainProgram | TestProgram, settings: Settings, state: LiveState, batch: Batch
) -> None:
    """Raise if the predictions are not the logits, probabilities or rates that a loss needs."""
    if program.traced.jaxpr and (found := taken_for_logits(program.traced.jaxpr)):
        raise ValueError(
            f"Optax's cross-entropy (at {source_of(found)}) takes logits, but gets the "
            "probabilities of a softmax or sigmoid. Leave that out of the module, or pass "
            "loss='crossentropy' or 'binary_crossentropy', which take either."
        )
    if program.report.preds is None:
        return

    traced, split = program.traced, program.traced.split

    def forward(leaves: Leaves, batch: Batch) -> Preds:
        report = traced.call(leaves, traced.arrived(batch), np.int32(0))[1]
        return split.leaving(report.preds, traced.rows)

    @functools.cache
    def preds() -> Preds:
        compiled = settings.compile(forward, split.of_outputs(program.report.preds, traced.rows))
        return unpadded(
            jax.device_get(state.call(compiled, split.sent(batch))), program.report.preds
        )

    for scorer, output, _, is_probability in program.report.scored:

        def y_pred(output: str | None = output) -> np.ndarray:
            return np.asarray(pick(preds(), output), np.float32)

        if scorer.label_kind and not is_probability:
            scorer.label_kind.check_predictions(scorer.label, y_pred)


def not_finite(state: LiveState, causes: list[str], number: int, fault: str) -> NonFiniteError:
    """The error for one of the `FAULTS`. `causes` are the batch's `nonfinite_values`."""
    subject, fix = _FAULTS[fault]
    if causes:
        cause = f"{'; '.join(causes)}. The weights are still finite. Mend the data"
    elif spoiled := state.spoiled("params"):
        cause = f"{listing(spoiled, 3)} was not finite before it. Reload the weights"
    else:
        cause = f"its inputs are finite, and so are the weights still. {fix}"
    step = state.number("step")
    return NonFiniteError(
        f"{subject} is not finite at step {step} (batch {number} of the epoch, from 0): "
        f"{cause}, or pass on_nonfinite='skip' to leave such steps out.",
        step,
    )


def all_skipped(state: LiveState, count: int) -> NonFiniteError:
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


def check_weights_after_fit(state: LiveState) -> None:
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
