"""Whether the data's weights reach the loss, and their mean, by which the gradient is divided."""

import collections
import math
from collections.abc import Collection

import jax
import numpy as np

from adapters._core.errors import listing
from adapters._core.jaxprs import flow
from adapters._core.paths import by_path
from adapters._core.peers import Peers
from adapters._core.refusals import refuse
from adapters._core.trees import is_array
from adapters._data.sample_weights import require_summable
from adapters._data.source import Source
from adapters._runtime.training import TrainProgram
from adapters._scoring.label_kinds import Binary, Signs
from adapters._step.objective import Objective


def mean_weights(source: Source, ignore_label: int | None, peers: Peers) -> dict[str, float]:
    """By path, the mean of the weights that count, if all are at hand. Raises if none counts."""
    is_weighted, parts = source.sample.sample_weight is not None, source.all_labels()
    ignores = ignore_label is not None and is_array(source.sample.y)
    if parts is None or not (is_weighted or ignores):
        return {}

    def add_up() -> dict[str, list[float]]:
        sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        for _, labels, given in parts:
            for path, weights in (by_path(given, "sample_weight") or {"": np.ones(())}).items():
                if ignores and weights.shape == labels.shape[: weights.ndim]:
                    # Transposed, NumPy's broadcasting lines the row axes up.
                    weights = weights.T * (labels != ignore_label).T
                sums[path] += weights.sum(dtype=float), np.count_nonzero(weights)
            if not is_weighted and sums[""].any():
                break
        return {path: pair.tolist() for path, pair in sums.items()}

    shares = peers.gather(peers.on_all(add_up))
    totals = {path: np.sum([share[path] for share in shares], axis=0) for path in shares[0]}
    if not any(count for _, count in totals.values()):
        causes = ["has a weight of 0"] * is_weighted
        causes += [f"has the label {ignore_label}, which is ignored"] * ignores
        raise ValueError(
            f"Every example {' or '.join(causes)}, so there is nothing to score. Check the "
            "labels, sample_weight and class_weight."
        )
    means = {path: total / count for path, (total, count) in totals.items() if path and count}
    for path, mean in means.items():
        require_summable(path, mean)
    return means


def require_classes(
    objective: Objective, shape: tuple[int, ...] | None, labels: np.ndarray, classes: list[int]
) -> None:
    """Raise if `class_weight` names a class that outputs of this shape cannot have."""
    has_scores = shape and shape[-1] > 1 and math.prod(labels.shape[1:]) < math.prod(shape[1:])
    if any(isinstance(kind, Binary | Signs) for kind in objective.loss_kinds):
        count = 2
    elif shape and (objective.wants_classes or (has_scores and labels.dtype.kind in "iu")):
        count = shape[-1]
    else:
        return
    exempt = {objective.ignore_label, *np.unique(labels).tolist()}
    exempt |= {-1 for kind in objective.loss_kinds if isinstance(kind, Signs)}
    if unknown := [key for key in classes if not 0 <= key < count and key not in exempt]:
        raise ValueError(
            f"class_weight names {listing(unknown)}, but the classes are numbered from 0 to "
            f"{count - 1}, so no label would get that weight. Key it by the numbers in y."
        )


def require_weights_read(program: TrainProgram, allow: Collection[str]) -> None:
    """Refuse a step of the user's own that learns the same whatever the weights."""
    batch, jaxpr = program.traced.batch_shapes, program.traced.jaxpr
    if batch.sample_weight is None or program.report.weight_sources or jaxpr is None:
        return
    weights = len(jax.tree.leaves(batch.sample_weight))
    # The step's arguments end with the batch's weights, and its number.
    marks = flow(jaxpr, [0] * (len(jaxpr.in_avals) - weights - 1) + [1] * weights + [0])
    if not any(marks[: len(program.traced.leaves)]):
        refuse(
            "unweighted",
            allow,
            "The training step does not depend on the weights, so it would ignore sample_weight "
            "and class_weight. Apply them to its loss: a train_step gets batch.sample_weight.",
        )
