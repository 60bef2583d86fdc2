"""The losses and metrics of a model: which outputs each one reads, and what it is called."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from adapters._core.errors import listing, suggestion
from adapters._core.extras import Extras
from adapters._core.paths import by_path, unused_name
from adapters._core.scoring import Offer, Scorer, rows_of
from adapters._core.trees import is_array
from adapters._core.weighting import Weighted, weigh_unlabelled
from adapters._training import tally
from adapters.losses._resolve import as_loss
from adapters.metrics._base import Reading
from adapters.metrics._resolve import as_metric

_RESERVED = ("loss", "learning_rate", tally.SKIPPED)


class _Entry(NamedTuple):
    scorer: Any
    key: str | None
    alone: bool


def _entries(given: Any, resolve: Callable[[Any], Scorer], key: str | None = None) -> list[_Entry]:
    if given is None:
        return []
    if isinstance(given, Mapping):
        return [e for name, value in given.items() for e in _entries(value, resolve, str(name))]
    if isinstance(given, list | tuple):
        found = [entry for value in given for entry in _entries(value, resolve, key)]
        return [entry._replace(alone=entry.alone and len(found) == 1) for entry in found]
    return [_Entry(resolve(given), key, True)]


def _wants_arrays(scorer: Scorer) -> bool:
    """Whether this is one of ours or Optax's, which score one output at a time."""
    f = getattr(scorer._f, "func", scorer._f)
    known = scorer._aligns_labels or str(getattr(f, "__module__", "")).startswith("optax")
    return known and scorer._injector.asks("y_pred")


def pick(tree: Any, output: str | None) -> Any:
    """The part of the predictions, labels or weights that belongs to one output."""
    if output is None or tree is None or is_array(tree):
        return tree
    if isinstance(tree, Mapping):
        named = {str(key): value for key, value in tree.items()}
        if output in named:
            return named[output]
    return by_path(tree).get(output, getattr(tree, output, None))


def _output_names(y_pred: Any) -> list[str]:
    if isinstance(y_pred, Mapping):
        return [str(key) for key in y_pred]
    return list(getattr(y_pred, "_fields", ()))


class Objective:
    """Turns one batch's predictions into named loss terms and metric readings."""

    def __init__(self, loss: Any, metrics: Any) -> None:
        self._losses = _entries(loss, as_loss)
        self._metrics = _entries(metrics, as_metric)
        self.keys = [e.key for e in (*self._losses, *self._metrics) if e.key is not None]
        self.loss_names = [entry.key or entry.scorer.name for entry in self._losses]

    def losses(self, offer: Offer, extras: Extras) -> dict[str, Weighted]:
        """The terms of the loss, the module's own included."""
        terms: dict[str, Weighted] = {}
        for name, loss, part in self._pair(self._losses, offer):
            terms[unused_name(name, [*_RESERVED, *terms])] = _measure(loss, part)
        for name, value in extras.losses.items():
            terms[unused_name(name, [*_RESERVED, *terms])] = _weigh_extra(name, value, offer)
        return terms

    def readings(
        self, terms: Mapping[str, Weighted], offer: Offer, extras: Extras
    ) -> dict[str, Reading]:
        """All that goes in the logs."""
        found = {"loss": Reading(list(terms.values()), tally.TOTAL)} if terms else {}
        if len(terms) > 1 or extras.losses or any(entry.key for entry in self._losses):
            found |= {name: Reading([term], tally.TOTAL) for name, term in terms.items()}
        for name, metric, part in self._pair(self._metrics, offer):
            found[unused_name(name, [*_RESERVED, *found])] = Reading(_measure(metric, part), metric)
        for name, value in extras.metrics.items():
            reading = Reading([_weigh_extra(name, value, offer)], tally.AVERAGE)
            found[unused_name(name, [*_RESERVED, *found])] = reading
        return found

    def _pair(self, entries: list[_Entry], offer: Offer) -> Iterator[tuple[str, Any, Offer]]:
        """Each scorer with its log key and its share of the offer."""
        y_true, y_pred, weights = offer["y_true"], offer["y_pred"], offer["sample_weight"]
        if isinstance(weights, Mapping) and (names := _output_names(y_pred)):
            _require_outputs("sample_weight", map(str, weights), names)
        readers = [entry for entry in entries if entry.scorer._injector.receives("y_pred")]
        # As in Keras, a list of losses as long as a tuple of outputs pairs up by position.
        by_position = (
            entries is self._losses
            and all(type(part) in (tuple, list) for part in (y_true, y_pred))
            and 1 < len(readers) == len(y_pred) == len(y_true)
            and any(_wants_arrays(entry.scorer) for entry in readers)
        )
        for index, entry in enumerate(entries):
            scorer, key, alone = entry
            outputs: list[str | None] = [None]
            if key in _output_names(y_pred):
                outputs = [key]
            elif by_position and entry in readers:
                outputs = [str([id(reader) for reader in readers].index(id(entry)))]
            elif _wants_arrays(scorer) and not is_array(y_pred):
                outputs = list(_labelled_outputs(entry, y_true, y_pred))
            for output in outputs:
                if output is not None:
                    plain = scorer._kind == "loss" and (alone or by_position)
                    name = (
                        f"{'output_' * output.isdigit()}{output}_{'loss' if plain else scorer.name}"
                    )
                else:
                    name = scorer.name if key is None else key if alone else f"{key}_{scorer.name}"
                part = {n: pick(offer[n], output) for n in ("y_true", "y_pred", "sample_weight")}
                if (
                    part["y_true"] is None
                    and y_true is not None
                    and scorer._injector.requires("y_true")
                ):
                    raise ValueError(
                        f"{scorer._label} needs labels for the output {output!r}, "
                        f"but y has only {listing(by_path(y_true))}."
                    )
                _require_one_array(scorer, part["sample_weight"])
                tally.note_scored(scorer, output, part["y_pred"])
                yield (
                    name,
                    scorer,
                    {**offer, **part, "rng": jax.random.fold_in(offer["rng"], index)},
                )


def _labelled_outputs(entry: _Entry, y_true: Any, y_pred: Any) -> list[str]:
    """The outputs for a scorer that was given no particular one: all that have labels."""
    outputs = list(by_path(y_pred))
    if entry.key is not None and _output_names(y_pred):
        _require_outputs(entry.scorer._kind, [entry.key], _output_names(y_pred))
    if y_true is None or is_array(y_true):
        if len(outputs) == 1:
            return outputs
        raise ValueError(
            f"{entry.scorer._label} scores one array, but the module has the outputs "
            f"{listing(outputs)}. Pass labels in the same structure, name the output as in "
            f"{{'output': ...}}, or pass a function that picks from y_pred."
        )
    _require_outputs("y", by_path(y_true), outputs)
    return list(by_path(y_true))


def _require_outputs(what: str, keys: Any, outputs: list[str]) -> None:
    for key in keys:
        if key not in outputs:
            raise ValueError(
                f"{what} has the key {key!r}, which is not an output of the module."
                f"{suggestion(key, outputs)} Its outputs are: {listing(outputs)}."
            )


def _require_one_array(scorer: Scorer, weights: Any) -> None:
    if weights is not None and not is_array(weights) and scorer._injector.receives("y_true"):
        raise ValueError(
            f"sample_weight has the parts {listing(by_path(weights))}, but {scorer._label} is not "
            "paired with one output. Pass one array of weights, or a dict of losses by output."
        )


def _measure(scorer: Any, offer: Offer) -> Any:
    if "ema_params" not in offer and scorer._injector.requires("ema_params"):
        raise ValueError(f"{scorer._label} asks for 'ema_params'. Pass Model(..., ema=0.999).")
    try:
        return scorer._measure(offer)
    except (TypeError, AttributeError) as error:
        if not is_array(offer["y_pred"]):
            error.add_note(
                f"{scorer._label} was given all the outputs at once: "
                f"{listing(by_path(offer['y_pred']))}. To give it one, pass a dict by output key."
            )
        raise


def _weigh_extra(name: str, value: Any, offer: Offer) -> Weighted:
    rows, weights = rows_of(offer), offer["sample_weight"]
    return weigh_unlabelled(repr(name), value, rows, weights, differentiated=offer["training"])
