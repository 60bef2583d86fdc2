"""Which output each loss or metric reads, and what it is called in the logs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from adapters._core.errors import listing, suggestion
from adapters._core.outputs import LOGITS, has_logits
from adapters._core.paths import by_path
from adapters._core.trees import PyTree, is_array
from adapters._scoring.scorer import Scorer
from adapters._scoring.terms import Measure

Resolve = Callable[[Any], Measure[Any]]
Paired = tuple[str, Measure[Any], str | None]


class _Output(str):
    """The path of an output whose labels and weights may be keyed by its `name`."""

    name: str

    def __new__(cls, path: str, name: str) -> Self:
        output = super().__new__(cls, path)
        output.name = name
        return output


class _Entry(NamedTuple):
    """A loss or metric, with the dict key that it stood under, and whether it stood there alone."""

    measure: Measure[Any]
    scorer: Scorer
    key: str | None
    alone: bool = True


class Measures:
    """What was passed as `loss=` or as `metrics=`."""

    def __init__(self, kind: str, given: Any, resolve: Resolve) -> None:
        self._kind = kind
        items = given if type(given) in (list, tuple) else [given]
        self._items = [_entries(item, resolve) for item in items]
        # In a list with an item for each output, None or a list stands for none or several.
        self._has_gaps = items is given and any(isinstance(i, list | tuple | None) for i in items)
        self.entries = _together(self._items)

    def pair(self, y_true: PyTree, y_pred: PyTree, layers: Mapping[str, str]) -> Iterator[Paired]:
        """Each log key with its measure and its output, or None if it reads them all."""
        names, paths = _top_level(y_pred), {name: path for path, name in layers.items()}
        reads_logits = has_logits(y_pred) and (y_true is None or is_array(y_true))
        for measure, scorer, key, alone in self._placed(y_true, y_pred):
            named = key if key in names or key is None else key.removeprefix("output_")
            picks = measure.is_whole and key is None and is_array(y_true)
            if (named := paths.get(key or "", named)) in names:
                outputs = [str(named)]
            elif scorer.wants_arrays and not (is_array(y_pred) or reads_logits or picks):
                outputs = _labelled_outputs(scorer, key, y_true, y_pred, paths)
            else:
                name = scorer.name if key is None else key if alone else f"{key}_{scorer.name}"
                only = _Output("", layers[""]) if "" in layers else LOGITS if reads_logits else None
                yield name, measure, only if scorer.wants_arrays else None
                continue
            for output in outputs:
                suffix = "loss" if self._kind == "loss" and alone else scorer.name
                name = layers.get(output, "output_" * output.isdigit() + output)
                yield f"{name}_{suffix}", measure, _Output(output, name)

    def _placed(self, y_true: PyTree, y_pred: PyTree) -> list[_Entry]:
        """The entries; keyed by output, if the list has one item for each."""
        names = _top_level(y_pred)
        # A penalty on the params may stand anywhere in the list, and takes no place.
        places = [i for i in self._items if not i or any(e.scorer.reads_predictions for e in i)]
        plainly_one_each = (
            self._kind == "loss"
            and len(places) == len(_top_level(y_true)) == len(names)
            and any(entry.scorer.wants_arrays and entry.key is None for entry in self.entries)
        )
        if len(names) < 2 or not (self._has_gaps or plainly_one_each):
            return self.entries
        if isinstance(y_pred, Mapping) or len(places) != len(names):
            raise ValueError(
                f"A list of {len(places)} cannot say which {self._kind} goes with which of "
                f"{listing(names)}. Pass a dict with those keys."
            )
        outputs = iter(names)
        keys = [next(outputs) if any(item is p for p in places) else None for item in self._items]
        keyed = zip(self._items, keys, strict=True)
        return [entry._replace(key=entry.key or key) for item, key in keyed for entry in item]


def pick(tree: PyTree, output: str | None) -> Any:
    """The part of the predictions, labels or weights that belongs to one output."""
    if output is None or tree is None or is_array(tree):
        return tree
    if isinstance(output, _Output) and isinstance(tree, Mapping) and output.name in tree:
        return tree[output.name]
    return parts[output] if output in (parts := _top_level(tree)) else by_path(tree).get(output)


def check_weights(sample_weight: PyTree, y_pred: PyTree, names: Iterable[str]) -> None:
    """Raise if some weights belong to no output, and so would be ignored."""
    if not is_array(sample_weight) and not is_array(y_pred):
        known = list(dict.fromkeys([*names, *_top_level(y_pred), *by_path(y_pred)]))
        _require_outputs("sample_weight", by_path(sample_weight), known)


def _entries(given: Any, resolve: Resolve, key: str | None = None) -> list[_Entry]:
    if given is None:
        return []
    if hasattr(given, "init") and hasattr(given, "update") and isinstance(given, tuple):
        raise TypeError("Got an Optax optimizer as a loss or metric. Pass it as optimizer=....")
    if isinstance(given, Mapping):
        return [e for name, value in given.items() for e in _entries(value, resolve, str(name))]
    if isinstance(given, list | tuple):
        return _together([_entries(value, resolve, key) for value in given])
    return [_Entry(measure := resolve(given), measure.scorer, key)]


def _together(items: list[list[_Entry]]) -> list[_Entry]:
    found = [entry for item in items for entry in item]
    keys = [entry.key for entry in found]
    return [entry._replace(alone=keys.count(entry.key) == 1) for entry in found]


def _top_level(tree: PyTree) -> dict[str, Any]:
    """The parts of a dict, a named tuple or a sequence, by name."""
    if isinstance(tree, tuple | list):
        tree = dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    return {str(key): part for key, part in tree.items()} if isinstance(tree, Mapping) else {}


def _labelled_outputs(
    scorer: Scorer, key: str | None, y_true: PyTree, y_pred: PyTree, paths: Mapping[str, str]
) -> list[str]:
    """The outputs for a scorer that was given no particular one: all that have labels."""
    outputs = list(by_path(y_pred))
    if key is not None:
        _require_outputs(scorer.kind, [key], [*paths, *_top_level(y_pred)] or outputs)
        return [key]
    if y_true is None or is_array(y_true):
        if len(outputs) == 1:
            return outputs
        raise ValueError(
            f"{scorer.label} scores one array, but the module has the outputs "
            f"{listing(outputs)}. Pass labels in the same structure, name the output as in "
            f"{{{outputs[0]!r}: ...}}, or pass a function that picks from y_pred."
        )
    _require_outputs("y", by_path(y_true), [*paths, *outputs])
    return [paths.get(key, key) for key in by_path(y_true)]


def _require_outputs(what: str, keys: Iterable[str], outputs: list[str]) -> None:
    for key in keys:
        if key not in outputs:
            raise ValueError(
                f"{what} has the key {key!r}, which is not an output of the module."
                f"{suggestion(key, outputs)} Its outputs are: {listing(outputs)}."
            )
