"""Examples of different lengths: as they are held, and as a padded batch."""

import dataclasses
import itertools
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from adapters._core.batch import LABEL_KEYS, Batch
from adapters._core.errors import listing, noted, suggestion
from adapters._core.paths import by_path, map_by_path
from adapters._core.trees import PyTree, is_array
from adapters._data.cell_errors import RowOrigin

Pad = float | Mapping[str, float] | None
Lengths = dict[str, np.ndarray]
"""By the path of each array that holds sequences, the length of each example's."""
Sizes = dict[str, int]
"""By the same paths, a length to pad to."""

MASK_KEY = "attention_mask"
_ZEROS = ("mask", "token_type_ids", "position_ids")  # Keys that end so are not padded with tokens.


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Sequences that lie end to end in `values`. It has the shape of their padded array."""

    values: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    fill: float

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), int(self.lengths.max(initial=0)), *self.values.shape[1:]

    @property
    def ndim(self) -> int:
        return 1 + self.values.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return dataclasses.replace(self, starts=self.starts[rows], lengths=self.lengths[rows])

    def padded(self) -> np.ndarray:
        array, is_real = np.full(self.shape, self.fill, self.dtype), _is_real(self.lengths)
        array[is_real] = self.values[(self.starts[:, None] + np.arange(array.shape[1]))[is_real]]
        return array


def is_ragged(data: PyTree) -> bool:
    return any(isinstance(leaf, Ragged) for leaf in jax.tree.leaves(data))


def _is_real(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.max(initial=0)) < lengths[:, None]


class Fills(NamedTuple):
    """What to pad with: the user's `pad`, and the padding token and ignored label of the model."""

    pad: Pad = None
    token: int | None = None
    label: int | None = None

    def apply_to(self, x: Any) -> bool:
        """Whether examples with these inputs may differ in length."""
        return self.pad is not None or (isinstance(x, Mapping) and MASK_KEY in x)

    def of(self, path: str, dtype: np.dtype) -> float:
        field, key = path.partition("/")[0], path.rpartition("/")[2]
        named = dict(self.pad) if isinstance(self.pad, Mapping) else {}
        is_label = field == "y" or key in LABEL_KEYS
        for name in (key, *LABEL_KEYS * is_label):
            if name in named:
                return named[name]
        if field == "sample_weight" or key.endswith(_ZEROS) or dtype.kind == "b":
            return 0
        if is_label and self.label is not None:
            return self.label
        if isinstance(self.pad, numbers.Real):  # A NaN among frames says nothing of their labels.
            return self.pad if dtype.kind not in "iu" or float(self.pad).is_integer() else 0
        return (self.token or 0) if key.endswith("input_ids") else 0

    def require_known(self, paths: Iterable[str]) -> None:
        """Raise if `pad` has keys, and none is in the data."""
        keys = [path.rpartition("/")[2] for path in paths]
        if isinstance(self.pad, Mapping) and self.pad.keys().isdisjoint([*keys, *LABEL_KEYS]):
            first = next(iter(self.pad))
            raise ValueError(
                f"pad names {listing(self.pad)}, but the data has no such key."
                f"{suggestion(first, keys)} It has: {listing(keys)}."
            )


def checked_pad(pad: Any) -> Pad:
    values = list(pad.values()) if isinstance(pad, Mapping) else [pad]
    are_numbers = (isinstance(one, numbers.Real) and not isinstance(one, bool) for one in values)
    if pad is not None and not (values and all(are_numbers)):
        raise TypeError(
            f"pad takes the number to pad with, as in pad=0, or a dict of them by key, as in "
            f"pad={{'input_ids': 0}}. Got {pad!r}."
        )
    return {str(key): value for key, value in pad.items()} if isinstance(pad, Mapping) else pad


# Reading.


def holds_sequences(cells: Any) -> bool:
    """Whether this is a list or a column that has a list or an array for each example."""
    is_column = isinstance(cells, np.ndarray) and cells.dtype == object and cells.ndim == 1
    if not (is_column or isinstance(cells, list)):
        return False
    first = next((cell for cell in cells if cell is not None), None)
    return isinstance(first, list | tuple | range) or bool(getattr(first, "ndim", 0))


def lengths_of(path: str, cells: Sequence[Any], origin: RowOrigin) -> np.ndarray:
    lengths = np.array([len(c) if holds_sequences([c]) else -1 for c in cells])
    if lengths.min() < 1:
        row = int((lengths < 1).argmax())
        what = "is empty" if lengths[row] == 0 else "has no sequence"
        raise ValueError(
            f"The example in {origin.row(lengths, (row,))} {what} in {origin.subject(path)}. Leave "
            "it out, or give it at least one item, such as the token that ends a text."
        )
    return lengths


def joined(path: str, rows: list[np.ndarray], fills: Fills, origin: RowOrigin) -> Ragged:
    """These examples' arrays as one."""
    lengths, item = np.array(list(map(len, rows))), rows[0].shape[1:]
    for row, array in enumerate(rows):
        if array.shape[1:] != item or array.dtype.kind in "OUSTMm":
            raise ValueError(
                f"The example in {origin.row(lengths, (row,))} has the shape {array.shape} and the "
                f"dtype {array.dtype} in {origin.subject(path)}, and the first has "
                f"{rows[0].shape}. Examples must hold numbers, and may differ only in their first "
                "axis. Put that axis first, fill any gaps, or leave this part of the data out."
            )
    values = np.concatenate(rows)
    return _ragged(values, lengths, fills.of(path, values.dtype))


def from_array(array: Any, fill: float) -> Ragged:
    """The rows of an array, as sequences of one length."""
    rows, length, *rest = array.shape
    return _ragged(np.asarray(array).reshape(rows * length, *rest), np.full(rows, length), fill)


def _ragged(values: np.ndarray, lengths: np.ndarray, fill: float) -> Ragged:
    if (
        values.dtype.kind in "iu"
        and not np.iinfo(values.dtype).min <= fill <= np.iinfo(values.dtype).max
    ):
        values = values.astype(np.int64)
    return Ragged(values, np.cumsum(lengths) - lengths, lengths, fill)


def as_column(part: Any, rows: int | None = None) -> Any:
    """`part`, with each list of so many arrays as one leaf. JAX would take it for several."""

    def is_column(node: Any) -> bool:
        return isinstance(node, list) and rows in (None, len(node))

    def one(node: Any) -> Any:
        is_listed = is_column(node) and holds_sequences(node)
        return np.fromiter(node, object, len(node)) if is_listed else node

    return jax.tree.map(one, part, is_leaf=is_column)


def collated(examples: Sequence[Any], keeps: Collection[Any] = ()) -> Any:
    """Examples as one batch, with a list for each part. It `keeps` text only under these keys."""
    first, is_dict = examples[0], isinstance(examples[0], Mapping)
    if not (is_dict or type(first) is tuple):
        return [one.item() if getattr(one, "ndim", 1) == 0 else one for one in examples]
    keys = first.keys() if is_dict else range(len(first))
    for row, one in enumerate(examples):
        if (one.keys() if isinstance(one, Mapping) else range(len(one))) != keys:
            raise ValueError(f"Example {row} (from 0) has other parts than the first: {[*keys]}.")
    kept = (key for key in keys if key in keeps or not isinstance(first[key], str))
    parts = {key: collated([one[key] for one in examples]) for key in kept}
    return parts if is_dict else tuple(parts.values())


def with_text(examples: Sequence[Any]) -> Any:
    """Examples as one batch, with all their parts."""
    first = examples[0]
    return collated(examples, first if isinstance(first, Mapping) else range(len(first)))


def groups_of(lengths: Lengths) -> list[list[str]]:
    """The paths whose sequences are equally long in every example."""
    groups: dict[bytes, list[str]] = {}
    for path, own in lengths.items():
        groups.setdefault(own.tobytes(), []).append(path)
    return list(groups.values())


# Padded batches.


class Padded(NamedTuple):
    """A batch of arrays, of which some hold sequences that end before the array does.

    Attributes:
        follows: For weights that are as long as some labels, the path of those.
        is_unweighted: Whether its weights are only ours, which leave out the padded labels.
        came_padded: Whether the user gave arrays, which may as well run as they are.
    """

    batch: Batch
    lengths: Lengths
    fills: dict[str, float]
    follows: Mapping[str, str] = {}
    is_unweighted: bool = False
    came_padded: bool = False

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Those that hold sequences, by path."""
        return {path: array for path, array in by_path(self.batch).items() if path in self.lengths}

    @property
    def groups(self) -> list[list[str]]:
        """The paths of those that are padded alike."""
        return groups_of(
            {p: np.append(self.lengths[p], a.shape[1]) for p, a in self.arrays.items()}
        )

    @property
    def longest(self) -> Sizes:
        return {path: int(own.max()) for path, own in self.lengths.items()}

    def take(self, rows: Any) -> Self:
        lengths = {path: own[rows] for path, own in self.lengths.items()}
        return self._replace(batch=jax.tree.map(lambda a: a[rows], self.batch), lengths=lengths)

    def resized(self, sizes: Sizes) -> Self:
        """With each sequence cut or padded to its size."""
        sizes = sizes | {path: sizes[of] for path, of in self.follows.items() if of in sizes}

        def one(path: str, array: np.ndarray) -> np.ndarray:
            if path not in sizes or sizes[path] <= array.shape[1]:
                return array[:, : sizes[path]] if path in sizes else array
            longer = np.full(
                (len(array), sizes[path], *array.shape[2:]), self.fills[path], array.dtype
            )
            longer[:, : array.shape[1]] = array
            return longer

        return self._replace(batch=map_by_path(one, self.batch))

    def without_weights(self) -> Self:
        """Without the weights, if they are only ours."""
        batch = self.batch._replace(sample_weight=None)
        return self._replace(batch=batch) if self.is_unweighted else self


def pad(batch: Batch, origin: RowOrigin, has_class_weight: bool = False) -> Padded:
    """Pad each `Ragged` to its longest example, and give padded labels a weight of 0."""
    given, labels = batch.sample_weight, batch.y if is_ragged(batch.y) else None
    paths = list(by_path(labels, "y"))
    if labels is not None:
        is_one = given is None or jax.tree_util.all_leaves([given])
        if is_one and len(groups_of(by_path(jax.tree.map(_lengths, labels)))) == 1:
            labels = jax.tree.leaves(labels)[0]  # One array of weights serves all outputs.
        each = jax.tree.map(lambda _: given, labels) if is_one else given
        with noted("Give sample_weight the structure of y.", ValueError, when=not is_one):
            weights = jax.tree.map(lambda one, own: _weights(one, own, origin), labels, each)
        batch = batch._replace(sample_weight=weights)
    ragged = {path: a for path, a in by_path(batch).items() if isinstance(a, Ragged)}
    pairs = zip(by_path(batch.sample_weight, "sample_weight"), paths, strict=False)
    follows = {weights: labels for weights, labels in pairs if weights in ragged}
    return Padded(
        map_by_path(lambda path, array: array.padded() if path in ragged else array, batch),
        {path: array.lengths for path, array in ragged.items() if path not in follows},
        {path: array.fill for path, array in ragged.items()},
        follows,
        is_unweighted=given is None and labels is not None and not has_class_weight,
    )


def _lengths(leaf: Any) -> np.ndarray:
    return leaf.lengths if isinstance(leaf, Ragged) else np.zeros(0)


def _weights(labels: Any, given: Any, origin: RowOrigin) -> Any:
    """For labels in sequences one for each, also from none or from one for each example."""
    given = np.ones(len(labels), np.float32) if given is None else given
    if not isinstance(labels, Ragged):
        return given
    if is_array(given) and given.size == len(labels):
        return _ragged(np.repeat(np.asarray(given), labels.lengths), labels.lengths, 0)
    given = from_array(given, 0) if is_array(given) else given
    require_same_lengths({"y": labels.lengths, "sample_weight": given.lengths}, origin)
    return given


def require_same_lengths(two: Lengths, origin: RowOrigin, row: int | None = None) -> None:
    """Raise for this example, or else for the first whose two sequences differ in length."""
    (a, of_a), (b, of_b) = two.items()
    if (of_a != of_b).any():
        row = int((of_a != of_b).argmax()) if row is None else row
        raise ValueError(
            f"The example in {origin.row(of_a, (row,))} has {of_a[row]} items in "
            f"{origin.subject(a)} and {of_b[row]} in {origin.subject(b)}, but the model needs as "
            "many of one as of the other. Mend it, or leave it out. Truncating only one of them, "
            "or adding special tokens to only one, has this effect."
        )


# The lengths that batches are padded to.

_SHORTEST, _MOST_CANDIDATES = 16, 1024


def rounded_up(length: int, per_doubling: int) -> int:
    """The next of 16, 32, 64 and so on, or of 16, 24, 32, 48 with two lengths `per_doubling`."""
    step = max(2 ** (int(length - 1).bit_length() - 1) // per_doubling, 8)
    return max(-(-int(length) // step) * step, _SHORTEST)


def best_shapes(lengths: np.ndarray, per_doubling: int, most: int) -> list[list[int]]:
    """Up to `most` rows of rounded lengths that add little padding to these, smallest first."""
    rounded = np.vectorize(rounded_up)(lengths, per_doubling)
    needs, counts = np.unique(rounded, axis=0, return_counts=True)
    each = int(_MOST_CANDIDATES ** (1 / needs.shape[1]))
    # From the longest down, so that the first candidate holds every row.
    columns = (np.unique(column)[::-1] for column in needs.T)
    shapes = np.array([*itertools.product(*(own[:: -(-len(own) // each)] for own in columns))])
    costs = np.where((shapes[:, None] >= needs).all(-1), shapes.sum(1, keepdims=True), np.inf)
    chosen = [0] * most
    for place in [*range(1, most)] * 3:  # Each in turn gives way to the best beside the others.
        others = costs[chosen[:place] + chosen[place + 1 :]].min(0)
        chosen[place] = (np.minimum(costs, others) @ counts).argmin()
    return sorted(shapes[np.unique(chosen)].tolist(), key=sum)
