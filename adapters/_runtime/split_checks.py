"""Whether the rows that `validation_split` holds out can stand for the others."""

from collections.abc import Iterable

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import warn
from adapters._core.peers import Peers
from adapters._core.text import quoted
from adapters._core.trees import PyTree, is_array
from adapters._scoring.label_kinds import Binary, Classes, Decisions, Signs, has_classes
from adapters._step.pairing import pick
from adapters._step.report import Scored


def warn_of_one_class(scored: Iterable[Scored], kept: Batch, held_out: Batch, peers: Peers) -> None:
    """Warn if an output's held-out rows all have one class, though the `kept` rows have others."""
    for one in scored:
        if not _is_classified(one, pick(held_out.y, one.output)):
            continue
        held, others = _rows(one, held_out), _rows(one, kept)
        counts, *found = zip(*peers.gather([len(held), _two(held), _two(others)]), strict=True)
        of_held, of_others = ({tuple(row) for rows in part for row in rows} for part in found)
        if sum(counts) > 1 and len(of_held) == 1 and of_others - of_held:
            [label], output = of_held, f" for {quoted(str(one.output))}" if one.output else ""
            return warn(
                f"validation_split holds out the last {sum(counts)} rows, and all have the label "
                f"{quoted(list(label) if label[1:] else label[0])}{output}, so the val_ figures "
                "measure one class only. The rows are split before any shuffling: shuffle data "
                "that is sorted first, or pass validation_data from scikit-learn's "
                "train_test_split(x, y, stratify=y)."
            )


def _is_classified(scored: Scored, labels: PyTree) -> bool:
    if not is_array(labels) or not hasattr(scored.y_pred, "shape"):
        return False
    if (kind := scored.scorer.label_kind) is not None:
        return isinstance(kind, Binary | Classes | Decisions | Signs)
    # The user's own function: only whole numbers beside rows of scores show that.
    by_number = has_classes(scored.y_pred) and labels.ndim == scored.y_pred.ndim - 1
    return by_number and labels.dtype.kind in "iub"


def _rows(scored: Scored, batch: Batch) -> np.ndarray:
    """The labels of the rows that count, each flattened."""
    labels, weights = (pick(part, scored.output) for part in batch[1:])
    rows = np.asarray(labels).reshape(len(labels), -1)
    if is_array(weights) and not (counts := np.reshape(weights, (len(rows), -1)).any(1)).all():
        rows = rows[counts]
    ignored = scored.scorer.ignore_label
    return rows if ignored is None else rows[(rows != ignored).any(1)]


def _two(rows: np.ndarray) -> list[list[float]]:
    """The first row, and one that differs from it if there is any."""
    return rows[[0, (rows != rows[0]).any(1).argmax()]].tolist() if len(rows) else []
