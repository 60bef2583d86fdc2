"""Whether the rows that `validation_split` holds out can stand for the others."""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from adapters._core.batch import Batch
from adapters._core.errors import listing
from adapters._core.peers import Peers
from adapters._core.text import quoted
from adapters._core.trees import is_array
from adapters._scoring.label_kinds import Binary, Classes, Decisions, Signs, has_classes
from adapters._step.pairing import pick
from adapters._step.report import Scored

_UNLIKELY = math.log(1e-3)  # Of a split so lopsided, if the rows were in random order.
_FEW_CLASSES = 32
_LARGE_SHARE = 0.03


class _Census(NamedTuple):
    """The scored rows of one side of the split. A row of tokens may have many classes."""

    rows: int
    having: collections.Counter[int]  # By class, the rows that have it.
    only: collections.Counter[int]  # By class, the rows that have no other.


def check_split(scored: Iterable[Scored], kept: Batch, held_out: Batch, peers: Peers) -> None:
    """Raise if the order of the rows keeps a class from training, or leaves one to validate on."""
    for one in {one.output: one for one in scored if _is_classified(one, kept)}.values():
        sides = [_classes(one, part) for part in (kept, held_out)]
        train, held = (_census(*side, peers) for side in sides)
        chances = peers.gather(_chance_of_order(np.concatenate([classes for _, classes in sides])))
        if fault := _fault(train, held, is_sorted=sum(chances) < _UNLIKELY):
            output = f" of {quoted(str(one.output))}" if one.output else ""
            raise ValueError(
                f"validation_split holds out the last rows, before any shuffling, and the labels"
                f"{output} are not in random order: {fault}. Shuffle first, as in order = "
                "np.random.permutation(len(x)) and fit(x[order], y[order], ...). If this split is "
                "meant, pass those rows as validation_data."
            )


def _fault(train: _Census, held: _Census, is_sorted: bool) -> str | None:
    rows, classes = train.rows + held.rows, len(train.having | held.having)
    if not train.rows or not held.rows or classes < 2:
        return None

    def is_unlikely(drawn: int, among: int) -> bool:
        """Whether so many random rows would hardly all lie among so many, for any class."""
        chance = _log_ways(among, drawn) - _log_ways(rows, drawn) + math.log(classes)
        return is_sorted or chance < _UNLIKELY

    unseen = {c: n for c, n in held.having.items() if c not in train.having}
    unseen = {c: n for c, n in unseen.items() if is_unlikely(n, held.rows)}
    # In any text, a few words of a large vocabulary crowd into the last pages.
    share = sum(unseen.values()) / held.having.total()
    if unseen and (is_sorted or classes <= _FEW_CLASSES or share > _LARGE_SHARE):
        return f"no training row has the class {listing(sorted(unseen), 8)}, so it cannot be learnt"
    label, *others = held.having
    if not others and held.rows > 1 and is_unlikely(held.rows, held.rows + train.only[label]):
        return f"all {held.rows} validation rows have the class {label}"
    return None


def _is_classified(scored: Scored, batch: Batch) -> bool:
    labels = pick(batch.y, scored.output)
    if not is_array(labels) or not hasattr(scored.y_pred, "shape"):
        return False
    if (kind := scored.scorer.label_kind) is not None:
        return isinstance(kind, Binary | Classes | Decisions | Signs)
    # The user's own function: only whole numbers beside rows of scores show that.
    by_number = has_classes(scored.y_pred) and labels.ndim == scored.y_pred.ndim - 1
    return by_number and labels.dtype.kind in "iub"


def _classes(scored: Scored, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Each class that is scored in a row, once: the numbers of the rows, and the classes."""
    labels, weights = (
        np.asarray(pick(batch.y, scored.output)),
        pick(batch.sample_weight, scored.output),
    )
    is_yes_or_no = isinstance(scored.scorer.label_kind, Binary | Signs)
    is_wide = has_classes(scored.y_pred) and labels.shape[1:] == scored.y_pred.shape[1:]
    if is_wide and not is_yes_or_no:
        labels, is_wide = np.where(labels.any(-1), labels.argmax(-1), -1), False
    ignored = scored.scorer.ignore_label
    counts = np.ones(labels.shape, bool) if ignored is None else labels != ignored
    if is_array(weights):
        has_weight = np.asarray(weights) != 0
        while has_weight.shape != labels.shape[: has_weight.ndim]:
            has_weight = has_weight.any(-1)
        counts = (counts.T & has_weight.T).T
    if labels.dtype.kind == "f" and ((labels != np.floor(labels)) & counts).any():
        counts[:] = False  # Probabilities name no class.
    if is_wide:  # Each column is a class, and a row with none has the class after the last.
        found = ((labels > 0) & counts).reshape(len(labels), -1, labels.shape[-1]).any(1)
        has_none = counts.reshape(len(labels), -1).any(1) & ~found.any(1)
        rows, classes = np.column_stack([found, has_none]).nonzero()
        return rows, classes
    numbers = np.where(counts, labels > 0 if is_yes_or_no else labels, np.int8(-1))
    numbers = np.sort(numbers.reshape(len(labels), -1))
    is_first = numbers >= 0
    is_first[:, 1:] &= numbers[:, 1:] != numbers[:, :-1]
    return is_first.nonzero()[0], numbers[is_first].astype(int)


def _census(rows: np.ndarray, classes: np.ndarray, peers: Peers) -> _Census:
    """The counts of all processes together."""
    sizes = np.bincount(rows)

    def counted(some: np.ndarray) -> collections.Counter[int]:
        shares = peers.gather([a.tolist() for a in np.unique(some, return_counts=True)])
        each = (collections.Counter(dict(zip(*share, strict=True))) for share in shares)
        return sum(each, collections.Counter())

    total = sum(peers.gather(int(np.count_nonzero(sizes))))
    return _Census(total, counted(classes), counted(classes[sizes[rows] == 1]))


def _chance_of_order(classes: np.ndarray) -> float:
    """If each class comes in one run, the log of the chance of that under shuffling. Else 0."""
    counts = np.unique(classes, return_counts=True)[1].tolist()
    if np.count_nonzero(np.diff(classes)) >= len(counts):
        return 0.0
    return sum(math.lgamma(n + 1) for n in (len(counts), *counts)) - math.lgamma(len(classes) + 1)


def _log_ways(rows: int, drawn: int) -> float:
    return math.lgamma(rows + 1) - math.lgamma(rows - drawn + 1)
