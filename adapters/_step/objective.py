"""The losses and metrics of a model, applied to one batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from adapters._core.added import Extras
from adapters._core.errors import listing
from adapters._core.paths import by_path, unused_name
from adapters._core.trees import is_array
from adapters._scoring.scorer import Offer, Scorer, rows_of
from adapters._scoring.weighting import Weighted, weigh_unlabelled
from adapters._step import totals as tally
from adapters._step.pairing import Scorers, check_weights, pick
from adapters.losses._resolve import as_loss
from adapters.metrics._base import Reading
from adapters.metrics._resolve import as_metric

_RESERVED = ("loss", "learning_rate", tally.SKIPPED)


class Objective:
    """Turns one batch's predictions into named loss terms and metric readings."""

    def __init__(self, loss: Any, metrics: Any) -> None:
        self._losses = Scorers("loss", loss, as_loss)
        self._metrics = Scorers("metric", metrics, as_metric)
        losses = self._losses.entries
        self.keys = [entry.key for entry in (*losses, *self._metrics.entries) if entry.key]
        self.loss_names = [entry.key or entry.scorer.name for entry in losses]

    def losses(self, offer: Offer, extras: Extras) -> dict[str, Weighted]:
        """The terms of the loss, the module's own included."""
        terms: dict[str, Weighted] = {}
        for name, loss, part in _shares(self._losses, offer):
            terms[unused_name(name, [*_RESERVED, *terms])] = _measure(loss, part)
        for name, value in extras.losses.items():
            terms[unused_name(name, [*_RESERVED, *terms])] = _weigh_extra(name, value, offer)
        return terms

    def readings(
        self, terms: Mapping[str, Weighted], offer: Offer, extras: Extras
    ) -> dict[str, Reading]:
        """All that goes in the logs."""
        found = {"loss": Reading(list(terms.values()), tally.TOTAL)} if terms else {}
        if len(terms) > 1 or extras.losses or any(entry.key for entry in self._losses.entries):
            found |= {name: Reading([term], tally.TOTAL) for name, term in terms.items()}
        for name, metric, part in _shares(self._metrics, offer):
            found[unused_name(name, [*_RESERVED, *found])] = Reading(_measure(metric, part), metric)
        for name, value in extras.metrics.items():
            reading = Reading([_weigh_extra(name, value, offer)], tally.AVERAGE)
            found[unused_name(name, [*_RESERVED, *found])] = reading
        return found


def _shares(scorers: Scorers, offer: Offer) -> Iterator[tuple[str, Any, Offer]]:
    """Each scorer with its log key and its share of the offer."""
    y_true, y_pred = offer["y_true"], offer["y_pred"]
    check_weights(offer["sample_weight"], y_pred)
    for index, (name, scorer, output) in enumerate(scorers.pair(y_true, y_pred)):
        part = {key: pick(offer[key], output) for key in ("y_true", "y_pred", "sample_weight")}
        if part["y_true"] is None and y_true is not None and scorer._injector.requires("y_true"):
            raise ValueError(
                f"{scorer._label} needs labels for the output {output!r}, "
                f"but y has only {listing(by_path(y_true))}."
            )
        _require_one_array(scorer, part["sample_weight"])
        tally.note_scored(scorer, output, part["y_pred"])
        yield name, scorer, {**offer, **part, "rng": jax.random.fold_in(offer["rng"], index)}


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
