"""The losses and metrics of a model, applied to one batch."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.added import Added, collect
from adapters._core.errors import check_number, listing, refuse, suggestion
from adapters._core.paths import by_path, unused_name
from adapters._core.trees import Array, PyTree, is_array, shapes_of, static
from adapters._jaxpr import analysis
from adapters._scoring.labels import (
    ADDED,
    ALLOW,
    IGNORED,
    LOSSES,
    MASK,
    OUTPUTS,
    Classes,
    OutputInfo,
    masked_weights,
)
from adapters._scoring.scorer import LossArguments, Scorer, rows_of
from adapters._scoring.sums import ratio
from adapters._scoring.terms import Measure
from adapters._scoring.weighting import (
    OWN,
    SUM_OF_MEANS,
    BatchSums,
    Summed,
    Weighted,
    weigh_unlabelled,
)
from adapters._step.pairing import Measures, Paired, check_weights, pick
from adapters._step.report import SKIPPED, Scored
from adapters.losses._resolve import as_loss
from adapters.metrics._resolve import as_metric


class WeightedLosses(NamedTuple):
    """What a trainer is given as its `loss`, when there is more to say than the loss.

    One that is `inherited` from a compiled model is logged as Keras does it: with a term for each
    of several outputs, under its layer's name and without its factor, and with no other terms.
    """

    loss: Any
    weights: Any = None
    inherited: bool = False


class LossWeights:
    """A dict by output or by term, a list with one number for each term, one number, or None."""

    def __init__(self, given: Any) -> None:
        def number(value: Any) -> float:
            return check_number("Each of loss_weights", value, -math.inf)

        self._given: dict[str, float] | list[float] | float | None
        if isinstance(given, Mapping):
            self._given = {str(key): number(value) for key, value in given.items()}
        elif isinstance(given, list | tuple) or np.ndim(given):
            self._given = list(map(number, given))
        else:
            self._given = None if given is None else number(given)

    @property
    def keys(self) -> list[str]:
        return list(self._given) if isinstance(self._given, dict) else []

    def applied(self, terms: Mapping[str, Weighted]) -> dict[str, Weighted]:
        """The terms that get a factor, multiplied by it."""
        return {
            name: dataclasses.replace(terms[name], total=terms[name].total * factor)
            for name, factor in self._factors(list(terms)).items()
        }

    def _factors(self, names: list[str]) -> dict[str, float]:
        match self._given:
            case None:
                return {}
            case dict(by_name):
                return {_term_called(key, names): factor for key, factor in by_name.items()}
            case list(factors) if len(factors) != len(names):
                raise ValueError(
                    f"loss_weights has {len(factors)} numbers, but the loss has the terms "
                    f"{listing(names)}. Pass one for each, or a dict by name."
                )
            case list(factors):
                return dict(zip(names, factors, strict=True))
            case factor:
                return dict.fromkeys(names, factor)


def _term_called(key: str, names: list[str]) -> str:
    for name in (key, f"{key}_loss", f"output_{key}_loss"):
        if name in names:
            return name
    raise ValueError(
        f"loss_weights has the key {key!r}, which names no term of the loss."
        f"{suggestion(key, names)} The terms are: {listing(names)}."
    )


T = TypeVar("T")

Terms = OrderedDict[str, Weighted]
"""The terms of the loss by name. JAX would sort a plain dict, and the logs keep the given order."""

_RESERVED = ("loss", "learning_rate", SKIPPED)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Losses:
    """The loss of one batch.

    Attributes:
        logged: The terms that have a log of their own.
        added: What the module and the losses added.
        decays: The names of the terms that are weight decay.
    """

    terms: Terms
    logged: Terms
    added: Added
    decays: tuple[str, ...] = static()


class Objective:
    """Turns one batch's predictions into named loss terms and metric readings.

    Attributes:
        calls_module: Whether the losses borrow the module, and none asks for its predictions.
        reads_predictions: Whether any loss or metric does ask for them.
        ignore_label: The label that all the losses ignore, or without a loss all the metrics.
        follows_outputs: Whether it matters to any that an output holds probabilities.
        endings: For each mode that has been traced, the outputs that are probabilities.
    """

    def __init__(self, loss: Any, metrics: Any, allow: tuple[str, ...] = ()) -> None:
        self._allow = allow
        given = loss if isinstance(loss, WeightedLosses) else WeightedLosses(loss)
        loss, weights, self._inherited = given
        self._weights = LossWeights(weights)
        self._losses = Measures("loss", loss, as_loss)
        self._metrics = Measures("metric", metrics, as_metric)
        losses = self._losses.entries
        self._entries = entries = [*losses, *self._metrics.entries]
        self.output_keys = [entry.key for entry in entries if entry.key]
        self.loss_names = [entry.key or entry.scorer.name for entry in losses]
        self.loss_kinds = [entry.scorer.label_kind for entry in losses]
        self.wants_classes = any(isinstance(kind, Classes) for kind in self.loss_kinds)
        self.needs_labels = any(entry.scorer.injector.requires("y_true") for entry in losses)
        of_losses = [entry.scorer for entry in losses]
        scorers = [entry.scorer for entry in entries]
        self.reads_labels = any(scorer.injector.asks("y_true") for scorer in scorers)
        self.reads_predictions = any(map(_reads_predictions, scorers))
        self.reads_gradients = any(scorer.reads_gradients for scorer in scorers)
        kinds = [scorer.label_kind for scorer in scorers if scorer.label_kind]
        self.follows_outputs = any(kind.from_logits is not None for kind in kinds)
        ignored = {scorer.ignore_label for scorer in of_losses or scorers if scorer.sees_data}
        self.ignore_label = ignored.pop() if len(ignored) == 1 else None
        self.endings: dict[bool, list[str]] = {}
        borrows = any(scorer.borrows for scorer in of_losses or scorers)
        self.calls_module = borrows and not any(map(_reads_predictions, of_losses))

    def losses(self, offer: LossArguments, added: Added) -> Losses:
        """The terms of the loss, with those that the call of the module has `added`."""
        terms, decays = Terms(), []
        absorbed = {entry.measure.absorbs for entry in self._losses.entries}
        all_added = added._replace(losses=dict(added.losses), metrics=dict(added.metrics))
        for key, loss, share in self._shares(self._losses, offer):
            with collect() as own:
                named = _take(loss, {**share, ADDED: added.losses.get(loss.absorbs or "")})
            _gather(all_added, own, loss.scorer.borrows)
            # The data's own mean weight would include what such a mask leaves out.
            ignored = self.ignore_label if is_array(offer["y_true"]) else None
            masks = share.get(MASK) is not None or loss.scorer.ignore_label != ignored
            for part, term in named.items():
                name = unused_name(part or key, [*_RESERVED, *terms])
                terms[name] = _with_source(name, term, share["sample_weight"], offer, masks)
                decays += [name] * loss.decays
        plain, weights = terms.copy(), offer["sample_weight"]
        terms.update(self._weights.applied(terms))
        for name, value in all_added.losses.items():
            if name not in absorbed:
                term = _with_source(name, _weigh_added(name, value, offer), weights, offer)
                terms[unused_name(name, [*_RESERVED, *terms])] = term
        if weights is not None and terms and all(term.is_penalty for term in terms.values()):
            refuse(
                "unweighted",
                self._allow,
                f"No term of the loss ({listing(terms)}) gives one value for each weight, so it "
                "would ignore sample_weight and class_weight. Leave out the mean, and return the "
                "values.",
            )
        if self._inherited:
            logged = plain if len(plain) > 1 else Terms()
        else:
            logged = terms if all_added.losses or self._names_terms(terms, offer) else Terms()
        return Losses(terms, logged, all_added, tuple(decays))

    def readings(
        self, losses: Losses, offer: LossArguments, overflowed: jax.Array | None = None
    ) -> dict[str, BatchSums]:
        """All that goes in the logs. Gradients that `overflowed` and were skipped do not."""
        terms, added = [term.for_logs() for term in losses.terms.values()], losses.added
        found = {"loss": BatchSums(terms, SUM_OF_MEANS, False)} if terms else {}
        for name, term in losses.logged.items():
            found[name] = BatchSums([term.for_logs()], SUM_OF_MEANS, False)
        by_metrics = Added.nothing()
        for name, metric, share in self._shares(self._metrics, offer):
            if metric.scorer.reads_gradients and "grads" not in offer:
                continue
            with collect() as own:
                reading = _take(metric, {**share, LOSSES: losses})
            if metric.scorer.reads_gradients and overflowed is not None:
                reading = _unless(overflowed, reading)
            found[unused_name(name, [*_RESERVED, *found])] = reading
            if not metric.scorer.borrows:  # What the module adds is logged from the loss's call.
                _gather(by_metrics, own, False)
        if lost := [name for name in by_metrics.losses if name not in added.losses]:
            raise ValueError(
                f"A metric called add_loss({listing(lost)}), which would train nothing. "
                "Call it from the module or from a loss, or call add_metric to log the value."
            )
        for name, value in [*added.metrics.items(), *by_metrics.metrics.items()]:
            reading = BatchSums([_weigh_added(name, value, offer).for_logs()], SUM_OF_MEANS)
            found[unused_name(name, [*_RESERVED, *found])] = reading
        return found

    def rehearse(self, offer: LossArguments) -> None:
        """Call each loss only to see how it calls the `module` or `apply` of the offer."""
        for _, loss, share in self._shares(self._losses, offer):
            loss.scorer.rehearse(loss.scorer.prepare(share)[0])

    def scored(self, offer: LossArguments) -> tuple[Scored, ...]:
        """Each loss and metric that reads one array of predictions."""
        known, ignoring = offer.get(OUTPUTS, OutputInfo()), self._ignoring(offer)
        found = []
        for measures in (self._losses, self._metrics):
            for _, (scorer, *_), output in self._pair(measures, offer):
                if is_array(y_pred := pick(offer["y_pred"], output)):
                    path = output or ""
                    follows_loss = measures is self._metrics and path in ignoring
                    if follows_loss or known.masks.get(path) is not None:
                        scorer = scorer.for_masked
                    is_probability = path in known.probabilities
                    found.append(Scored(scorer, output, shapes_of(y_pred), is_probability))
        return tuple(found)

    def _ignoring(self, offer: LossArguments) -> dict[str, Scorer]:
        """By output, the loss whose `ignore_label` holds for the metrics too. Keras's count it."""
        if self._inherited or offer["y_true"] is None or offer["y_pred"] is None:
            return {}
        pairs = self._pair(self._losses, offer)
        return {o or "": m.scorer for _, m, o in pairs if m.scorer.ignore_label is not None}

    def _names_terms(self, terms: Terms, offer: LossArguments) -> bool:
        """Whether the terms say more than the whole loss does."""
        keys = {unused_name(key, _RESERVED) for key, _, _ in self._pair(self._losses, offer)}
        return bool(
            len(terms) > 1 or terms.keys() - keys or any(e.key for e in self._losses.entries)
        )

    def _pair(self, measures: Measures, offer: LossArguments) -> Iterator[Paired]:
        return measures.pair(offer["y_true"], offer["y_pred"], self._outputs(offer))

    def _outputs(self, offer: LossArguments) -> OutputInfo:
        """What is known of the outputs, with their layers' names only if some key uses one.

        The key of a function that takes any pytree does not count, as it may just name the term.
        """
        known: OutputInfo = offer.get(OUTPUTS, OutputInfo())
        keys = [entry.key for entry in self._entries if entry.scorer.wants_arrays]
        for part in (offer["y_true"], offer["sample_weight"]) if keys else ():
            keys += list(part) if isinstance(part, Mapping) else []
        by_name = self._inherited or not {*keys, *self._weights.keys}.isdisjoint(
            known.names.values()
        )
        return known if by_name else dataclasses.replace(known, names={})

    def _shares(
        self, measures: Measures, offer: LossArguments
    ) -> Iterator[tuple[str, Measure[Any], LossArguments]]:
        """Each measure with its log key and its share of the offer."""
        known = self._outputs(offer)
        check_weights(offer["sample_weight"], offer["y_pred"], known.names.values())
        ignoring = self._ignoring(offer) if measures is self._metrics else {}
        for index, (name, measure, output) in enumerate(self._pair(measures, offer)):
            part = {key: pick(offer[key], output) for key in ("y_true", "y_pred", "sample_weight")}
            share = {**offer, **part, "rng": jax.random.fold_in(offer["rng"], index)}
            share[ALLOW], path, kind = self._allow, output or "", measure.scorer.label_kind
            if kind and path in known.probabilities:
                share["y_pred"] = kind.of_probabilities(share["y_pred"])
            if _reads_predictions(measure.scorer):
                share[MASK] = known.masks.get(path)
                if path in ignoring:
                    share |= _without_ignored(ignoring[path], share)
            _check_share(measure.scorer, share, offer, output)
            yield name, measure, share


def total(terms: Mapping[str, Weighted]) -> jax.Array:
    return jnp.asarray(sum(term.mean() for term in terms.values()))


def _reads_predictions(scorer: Scorer) -> bool:
    return scorer.injector.receives("y_pred")


def _gather(into: Added, new: Added, borrowed: bool) -> None:
    """What a module adds counts once, however many losses call it."""
    for known, values in ((into.losses, new.losses), (into.metrics, new.metrics)):
        for name, value in values.items():
            if not (borrowed and name in known):
                known[unused_name(name, known)] = value


def _unless(void: jax.Array, reading: BatchSums) -> BatchSums:
    """A reading that adds nothing to its sums if the condition holds."""
    if not isinstance(reading.fold, Summed):
        return reading
    measured = jax.tree.map(lambda a: jnp.where(void, jnp.zeros_like(a), a), reading.measured)
    return dataclasses.replace(reading, measured=measured)


def _check_share(
    scorer: Scorer, share: LossArguments, offer: LossArguments, output: str | None
) -> None:
    injector, weights = scorer.injector, share["sample_weight"]
    if share["y_true"] is None and offer["y_true"] is not None and injector.requires("y_true"):
        raise ValueError(
            f"{scorer.label} needs labels for the output {output!r}, "
            f"but y has only {listing(by_path(offer['y_true']))}."
        )
    if weights is not None and not is_array(weights) and injector.receives("y_true"):
        raise ValueError(
            f"sample_weight has the parts {listing(by_path(weights))}, but {scorer.label} is not "
            "paired with one output. Pass one array of weights, or a dict of losses by output."
        )
    if "ema_params" not in offer and injector.requires("ema_params"):
        raise ValueError(f"{scorer.label} asks for 'ema_params'. Pass Model(..., ema=0.999).")


def _without_ignored(loss: Scorer, share: LossArguments) -> LossArguments:
    """The entries of a metric's offer that leave out the labels which its loss ignores."""
    scored: Any = loss.prepare(share)[1]
    mask = masked_weights({"sample_weight": scored, MASK: share[MASK]}, jnp.shape(scored))
    return {MASK: mask, IGNORED: loss.ignore_label}


def _with_source(
    name: str, term: Weighted, given: PyTree, offer: LossArguments, is_masked: bool = False
) -> Weighted:
    """The term, with the key of its weights in `mean_weights`. A mask alone needs none."""
    if term.source != OWN and (term.count is None or not is_array(given)):
        return dataclasses.replace(term, count=None)
    if term.source == OWN or is_masked:
        return dataclasses.replace(term, source=f"loss/{name}")
    paths = {id(a): path for path, a in by_path(offer["sample_weight"], "sample_weight").items()}
    return dataclasses.replace(term, source=paths[id(given)])


def _take(measure: Measure[T], offer: LossArguments) -> T:
    try:
        with analysis.part(measure.scorer.label):
            return measure.take(offer)
    except (TypeError, AttributeError) as error:
        if _reads_predictions(measure.scorer) and not is_array(offer["y_pred"]):
            error.add_note(
                f"{measure.scorer.label} was given all the outputs at once: "
                f"{listing(by_path(offer['y_pred']))}. To give it one, pass a dict by output key."
            )
        raise


def _weigh_added(name: str, value: jax.Array, offer: LossArguments) -> Weighted:
    rows, weights = rows_of(offer), offer["sample_weight"]
    return weigh_unlabelled(repr(name), value, rows, weights, differentiated=offer["training"])


# What a weighted loss is divided by for its gradient.
#
# The logs give `sum(w * value) / sum(w)` over all the data. A gradient that divided by its own
# batch's `sum(w)` would aim elsewhere: a batch without the rare class would cancel the class
# weights. So it divides by the batch's count of weights that are not 0, times the mean of such
# weights in the data. For a mask that mean is 1.
#
# The mean of arrays, or of a list of batches, is known before training. Otherwise it is the mean
# over the earlier updates.


MeanWeights: TypeAlias = dict[str, Array]
"""By the `source` of some weights: the mean in use, the mean so far, and the count behind that."""

_ALL = 1e30  # A count that no batch can add to.
_SURPRISE = 10  # How much a batch may outweigh all before it, while those say little of the mean.


def start_mean_weights(mean: float | None = None) -> np.ndarray:
    """The entry for weights whose mean is known, or is yet to be seen."""
    return np.array([0, 0, 0] if mean is None else [mean, mean, _ALL], jnp.result_type(float))


def is_known(entry: np.ndarray) -> bool:
    return entry[2] > _ALL / 2


def for_gradient(term: Weighted, means: MeanWeights | None) -> Weighted:
    """The term with the divisor of its gradient in place of its weight."""
    if term.source is None:
        return term
    weight = jax.lax.stop_gradient(term.weight)
    in_use, _, seen = (means or {}).get(term.source, start_mean_weights(1))
    mean = jnp.maximum(in_use, ratio(weight, seen + term.count) / _SURPRISE)
    divisor = jnp.where(in_use > 0, term.count * mean, weight)
    # Weights that the model gives keep their part in the gradient, or it would learn to drop them.
    factor = 1 + ratio(term.weight - weight, weight)
    return dataclasses.replace(term, weight=divisor * factor)


def observed(means: MeanWeights | None, terms: Mapping[str, Weighted]) -> MeanWeights | None:
    """The means after one more batch. They come into use with `after_update`."""
    by_source = {term.source: term for term in terms.values()}

    def one(entry: Array, term: Weighted) -> jax.Array:
        in_use, mean, seen = entry
        mean += ratio(term.weight - mean * term.count, seen + term.count)
        return jnp.array([in_use, mean, seen + term.count], entry.dtype)

    return means and {
        source: one(entry, by_source[source]) if source in by_source else entry
        for source, entry in means.items()
    }


def after_update(means: MeanWeights | None) -> MeanWeights | None:
    """Batches that are accumulated share one mean, and so equal one large batch."""
    return jax.tree.map(lambda entry: jnp.concatenate([entry[1:2], entry[1:]]), means)
