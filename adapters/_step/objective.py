"""The losses and metrics of a model, applied to one batch."""

import dataclasses
import functools
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.added import Added, collect
from adapters._core.errors import check_number, listing, refuse, suggestion
from adapters._core.outputs import LOGITS, OwnLoss
from adapters._core.paths import by_path, unused_name
from adapters._core.trees import Array, PyTree, cast_like, is_array, shapes_of
from adapters._jaxpr import analysis
from adapters._scoring import chunked
from adapters._scoring.chunked import Heads, Reader
from adapters._scoring.labels import (
    ADDED,
    ALLOW,
    AS_COMPILED,
    IGNORED,
    LOSSES,
    MASK,
    OUTPUTS,
    Classes,
)
from adapters._scoring.scorer import DATA_ARGUMENTS, LossArguments, Scorer, masked_weights, rows_of
from adapters._scoring.sums import Summed, ratio
from adapters._scoring.terms import Measure
from adapters._scoring.weighting import (
    OWN,
    BatchSums,
    Masked,
    Weighted,
    spread,
    weigh,
    weigh_mean,
    weigh_unlabelled,
)
from adapters._step.pairing import Measures, Paired, check_weights, pick
from adapters._step.report import SKIPPED, Scored
from adapters.losses._base import as_loss
from adapters.losses._builtin import Crossentropy
from adapters.metrics._base import needs_whole
from adapters.metrics._resolve import as_metric

Terms = OrderedDict[str, Weighted]  # JAX would sort a plain dict, and the logs keep their order.
MeanWeights = dict[str, Array] | None
"""By the `source` of some weights: the mean in use, the mean so far, and the count behind that."""
Chunked = dict[tuple[str, int | str], PyTree]
"""Sums by "loss" or "metric" and place, or by "own" and the name of a term of the module's loss."""

_RESERVED = ("loss", "learning_rate", SKIPPED)
_ALIGNED = "<aligned>"
_ALL = 1e30  # A count that no batch can add to.
_SURPRISE = 10  # How much a batch may outweigh all before it, while those say little of the mean.


class WeightedLosses(NamedTuple):
    """What a trainer is given as its `loss`, when there is more to say than the loss.

    One that is `inherited` from a compiled module is logged with a term for each of several
    outputs, under its layer's name and without its factor, and with no other terms.
    Its rule counts labels of weight 0, unless those are `padding`.
    """

    loss: Any
    weights: Any = None
    inherited: bool = False
    padding: bool = False


class Losses(NamedTuple):
    """One batch's `terms`, those that are `logged`, and what the module and the losses `added`.

    Metrics that run `in_chunks` share the loop of the loss, so their sums are here too.
    """

    terms: Terms
    logged: Terms
    added: Added
    in_chunks: Chunked


class Objective:
    """Turns one batch's predictions into named loss terms, and into sums for the logs.

    Attributes:
        calls_module: Whether the losses take the module, and none asks for its predictions.
        factors: The `loss_weights`, as floats.
        ignore_label: The label that all the losses ignore, or without a loss all the metrics.
        minds_scale: Whether it matters to any that an output holds probabilities.
        probabilities: For each mode that has been traced, the outputs that hold them.
        class_counts: Likewise, what `chunked.class_counts` gives for the outputs.
    """

    def __init__(self, loss: Any, metrics: Any, allow: tuple[str, ...] = ()) -> None:
        given = loss if isinstance(loss, WeightedLosses) else WeightedLosses(loss)
        self.factors, self._inherited = _checked_factors(given.weights), given.inherited
        self._masks_by_weight = given.inherited and given.padding
        self._losses = Measures("loss", given.loss, as_loss)
        self._metrics, self._allow = Measures("metric", metrics, as_metric), allow
        entries = self._losses.entries + self._metrics.entries
        self.output_keys = [entry.key for entry in entries if entry.key]
        # The key of a function that takes any pytree may just name the term.
        self._array_keys = [entry.key for entry in entries if entry.scorer.wants_arrays]
        self.loss_names = [entry.key or entry.scorer.name for entry in self._losses.entries]

        losses = [entry.scorer for entry in self._losses.entries]
        self.loss_kinds = [loss.label_kind for loss in losses]
        self.wants_classes = any(isinstance(kind, Classes) for kind in self.loss_kinds)
        self.needs_labels = any(loss.injector.requires("y_true") for loss in losses)
        # Penalties on the params add to a module's own loss. Any other loss takes its place.
        self._replaces_own = any(
            s.sees_data or s.reads_predictions or s.takes_module for s in losses
        )

        scorers = [entry.scorer for entry in entries]
        self.reads_labels = any(scorer.injector.asks("y_true") for scorer in scorers)
        self.reads_predictions = any(scorer.reads_predictions for scorer in scorers)
        self.reads_gradients = any(scorer.reads_gradients for scorer in scorers)
        takes_module = any(scorer.takes_module for scorer in losses or scorers)
        self.calls_module = takes_module and not any(loss.reads_predictions for loss in losses)
        ignored = {scorer.ignore_label for scorer in losses or scorers if scorer.sees_data}
        self.ignore_label = ignored.pop() if len(ignored) == 1 else None
        kinds = [scorer.label_kind for scorer in scorers if scorer.label_kind]
        self.minds_scale = any(kind.from_logits is not None for kind in kinds)
        self.probabilities: dict[bool, list[str]] = {}
        self.class_counts: dict[bool, set[int]] = {}

    def losses(self, offer: LossArguments, by_module: Added, heads: Heads) -> Losses:
        """The terms of the loss, with those that the call of the module has added."""
        terms, keys, weights = Terms(), set(), offer["sample_weight"]
        added = by_module._replace(losses=dict(by_module.losses), metrics=dict(by_module.metrics))
        ignored = self.ignore_label if is_array(offer["y_true"]) else None
        own = None if self._replaces_own else offer[OUTPUTS].own_loss
        in_chunks = self._in_chunks(offer, own, heads)
        for name, term in _own_terms(own, offer).items() if own else ():
            term = term.replace(total=in_chunks.get(("own", name), term.total))
            terms[name] = _with_source(name, term, weights, offer)
            keys.add(name)
        for place, (key, loss, share) in enumerate(self._shares(self._losses, offer)):
            named = _take(loss, share | {ADDED: by_module.losses.get(loss.absorbs or "")}, added)
            if ("loss", place) in in_chunks:
                named = {"": named[""].replace(total=in_chunks["loss", place])}
            # The data's own mean weight would include what such a mask leaves out.
            is_masked = share.get(MASK) is not None or loss.scorer.ignore_label != ignored
            given = share["sample_weight"]
            if share.get(_ALIGNED):  # The data's mean weight leaves the module's ignored label out.
                given, is_masked = weights, False
            keys.add(unused_name(key, _RESERVED))
            for part, term in named.items():
                name = _unused(part or key, terms)
                terms[name] = _with_source(name, term, given, offer, is_masked)
        plain = terms.copy()
        for name, factor in _factors_by_term(self.factors, list(terms)).items():
            terms[name] = terms[name].replace(total=terms[name].total * factor)
        absorbed = {entry.measure.absorbs for entry in self._losses.entries}
        for name, value in added.losses.items():
            if name not in absorbed:
                term = _with_source(name, _weigh_added(value, offer), weights, offer)
                terms[_unused(name, terms)] = term
        if weights is not None and terms and all(term.is_penalty for term in terms.values()):
            refuse(
                "unweighted",
                self._allow,
                f"No term of the loss ({listing(terms)}) gives one value for each weight, so it "
                "would ignore sample_weight and class_weight. Return the values, not their mean.",
            )
        if self._inherited:
            return Losses(terms, plain if len(plain) > 1 else Terms(), added, in_chunks)
        # A lone term that has no name of its own says no more than the whole loss.
        has_names = added.losses or terms.keys() - keys or any(e.key for e in self._losses.entries)
        return Losses(terms, terms if len(terms) > 1 or has_names else Terms(), added, in_chunks)

    def sums(self, losses: Losses, offer: LossArguments, overflowed: Any) -> dict[str, BatchSums]:
        """All that goes in the logs. Gradients that `overflowed` and were skipped do not."""
        found = {"loss": [*losses.terms.values()]} if losses.terms else {}
        found |= {name: [term] for name, term in losses.logged.items()}
        logs = {name: BatchSums.of(*terms, higher_is_better=False) for name, terms in found.items()}
        added = Added.nothing()
        for place, (name, metric, share) in enumerate(self._shares(self._metrics, offer)):
            if metric.scorer.reads_gradients and "grads" not in offer:
                continue
            # What the module adds is logged from the loss's call.
            into = Added.nothing() if metric.scorer.takes_module else added
            sums = _take(metric, share | {LOSSES: losses}, into)
            if ("metric", place) in losses.in_chunks:
                leaves = jax.tree.leaves(losses.in_chunks["metric", place])
                sums = cast_like(jax.tree.unflatten(jax.tree.structure(sums), leaves), sums)
            if metric.scorer.reads_gradients and overflowed is not None:
                sums = _unless(overflowed, sums)
            logs[_unused(name, logs)] = sums
        if lost := [name for name in added.losses if name not in losses.added.losses]:
            raise ValueError(
                f"A metric called add_loss({listing(lost)}), which would train nothing. "
                "Call it from the module or from a loss, or call add_metric to log the value."
            )
        for name, value in [*losses.added.metrics.items(), *added.metrics.items()]:
            logs[_unused(name, logs)] = BatchSums.of(_weigh_added(value, offer))
        return logs

    def dry_run(self, offer: LossArguments) -> None:
        """Call each loss only to see how it calls the `module` or `apply` that is on offer."""
        for _, loss, share in self._shares(self._losses, offer):
            loss.scorer.dry_run(loss.scorer.prepare(share)[0])

    def scored(self, offer: LossArguments) -> Iterator[Scored]:
        """Each loss and metric that reads one array of predictions."""
        known = offer[OUTPUTS]
        if (own := known.own_loss) and own.ignore_label is not None and not self._replaces_own:
            yield Scored(_crossentropy(own.ignore_label).scorer, None, shapes_of(own.y_pred), False)
        for measures, ignoring in ((self._losses, {}), (self._metrics, self._ignoring(offer))):
            for _, (scorer, *_), output in self._pair(measures, offer):
                if is_array(y_pred := pick(offer["y_pred"], output)):
                    if (path := output or "") in ignoring or known.masks.get(path) is not None:
                        scorer = scorer.for_masked
                    yield Scored(scorer, output, shapes_of(y_pred), path in known.probabilities)

    def _in_chunks(self, offer: LossArguments, own: OwnLoss | None, heads: Heads) -> Chunked:
        """The sums that need no array of all logits.

        They replace those that are traced in the usual way, which the compiler then drops.
        """
        if not heads.by_id or (own and not own.crossentropy):
            return {}
        readers: dict[tuple[str, int | str], Reader] = {
            (kind, place): Reader(measure, share, kind == "loss")
            for kind, measures in (("loss", self._losses), ("metric", self._metrics))
            for place, (_, measure, share) in enumerate(self._shares(measures, offer))
        }
        if own and own.crossentropy:
            name, smoothing, factor = own.crossentropy
            loss = _crossentropy(own.ignore_label, smoothing, factor)
            share = {**offer, ALLOW: self._allow} | _as_own_loss_reads(own, offer, loss.scorer)
            readers["own", name] = Reader(loss, share, True)
        return chunked.sums(heads, readers)

    def _ignoring(self, offer: LossArguments) -> dict[str, Scorer]:
        """By output, the loss whose `ignore_label` holds for the metrics too."""
        if self._inherited or offer["y_true"] is None or offer["y_pred"] is None:
            return {}
        pairs = self._pair(self._losses, offer)
        return {o or "": m.scorer for _, m, o in pairs if m.scorer.ignore_label is not None}

    def _pair(self, measures: Measures, offer: LossArguments) -> Iterator[Paired]:
        return measures.pair(offer["y_true"], offer["y_pred"], self._layers(offer))

    def _layers(self, offer: LossArguments) -> Mapping[str, str]:
        """The names of the layers behind the outputs, if some key uses one."""
        names = offer[OUTPUTS].names
        data = (offer["y_true"], offer["sample_weight"]) if self._array_keys else ()
        keys = [key for part in (*data, self.factors) if isinstance(part, Mapping) for key in part]
        return names if self._inherited or {*keys, *self._array_keys} & {*names.values()} else {}

    def _shares(self, measures: Measures, offer: LossArguments) -> Iterator[tuple[str, Any, Any]]:
        """Each measure with its log key, and the arguments for its own output."""
        check_weights(offer["sample_weight"], offer["y_pred"], self._layers(offer).values())
        ignoring = self._ignoring(offer) if measures is self._metrics else {}
        for index, (name, measure, output) in enumerate(self._pair(measures, offer)):
            if offer["training"] and measure.is_whole:
                continue
            path, scorer, known = output or "", measure.scorer, offer[OUTPUTS]
            share = {**offer, ALLOW: self._allow, "rng": jax.random.fold_in(offer["rng"], index)}
            share[AS_COMPILED] = self._inherited and not self._masks_by_weight
            share |= {key: pick(offer[key], output) for key in DATA_ARGUMENTS}
            if known.own_loss and path == LOGITS and scorer.wants_arrays:
                share |= _as_own_loss_reads(known.own_loss, share, scorer)
            if scorer.label_kind and path in known.probabilities:
                share["y_pred"] = scorer.label_kind.of_probabilities(share["y_pred"])
            if scorer.reads_predictions and (scorer.wants_arrays or not known.own_loss):
                share[MASK], weights = known.masks.get(path), share["sample_weight"]
                if self._masks_by_weight and getattr(weights, "ndim", 0) > 1:
                    share[MASK] = masked_weights(share, weights.shape) != 0
                if loss := ignoring.get(path):
                    kept: Any = loss.prepare(share)[1]
                    mask = masked_weights(share | {"sample_weight": kept}, jnp.shape(kept))
                    share |= {MASK: mask, IGNORED: loss.ignore_label}
            _check_share(scorer, share, offer["y_true"], output)
            yield name, measure, share


def _own_terms(own: OwnLoss, offer: LossArguments) -> dict[str, Weighted]:
    """The terms of a module's own loss, under the weighting rule."""
    given, terms = own.aligned(offer["sample_weight"]), {}
    for name, (values, weights) in own.terms.items():
        if not values.ndim:
            term = (
                weigh_mean(values, rows_of(offer))
                if weights is None
                else Weighted(values * weights, weights)
            )
            terms[name] = term.replace(is_penalty=True)
        elif weights is None or weights.dtype == bool:
            terms[name] = weigh(
                "The module's loss", Masked(values, weights), given, offer["training"]
            )
        else:
            weights = weights * spread("The module's loss", given, values.shape)
            terms[name] = weigh("", values, weights, offer["training"])
    return terms


def _as_own_loss_reads(own: OwnLoss, share: LossArguments, scorer: Scorer) -> dict[str, Any]:
    """The labels, logits and weights, shifted or cut as they are for the module's own loss."""
    if own.y_true is not None:
        weights = own.aligned(share["sample_weight"])
        return {
            "y_true": own.y_true,
            "y_pred": own.y_pred,
            "sample_weight": weights,
            _ALIGNED: True,
        }
    if getattr(share["y_pred"], "ndim", 0) > 2 and scorer.injector.asks("y_true"):
        raise ValueError(
            f"{scorer.label} cannot tell how the module's own loss lines the labels up with the "
            "logits, which it may shift. Pass a function of (y_true, y_pred) that reads "
            "y_pred.logits."
        )
    return {}


@functools.cache
def _crossentropy(ignored: int | None, smoothing: float = 0, factor: float = 1) -> Measure[Any]:
    return as_loss(Crossentropy(ignore_label=ignored, label_smoothing=smoothing, weight=factor))


def total(terms: Mapping[str, Weighted]) -> jax.Array:
    return jnp.asarray(sum(term.mean() for term in terms.values()))


def _unused(name: str, logs: Mapping[str, Any]) -> str:
    return unused_name(name, [*_RESERVED, *logs])


def _checked_factors(given: Any) -> Any:
    """`loss_weights`: a dict by output or term, a list with a number for each term, or a number."""

    def number(value: Any) -> float:
        return check_number("Each of loss_weights", value, -math.inf)

    if given is None or isinstance(given, Mapping):
        return {str(key): number(value) for key, value in (given or {}).items()}
    is_list = isinstance(given, list | tuple) or np.ndim(given)
    return list(map(number, given)) if is_list else number(given)


def _factors_by_term(factors: Any, names: list[str]) -> dict[str, float]:
    def term_called(key: str) -> str:
        if found := [n for n in (key, f"{key}_loss", f"output_{key}_loss") if n in names]:
            return found[0]
        raise ValueError(
            f"loss_weights has the key {key!r}, which names no term of the loss."
            f"{suggestion(key, names)} The terms are: {listing(names)}."
        )

    if isinstance(factors, dict):
        return {term_called(key): factor for key, factor in factors.items()}
    if isinstance(factors, float):
        return dict.fromkeys(names, factors)
    if len(factors) != len(names):
        raise ValueError(
            f"loss_weights has {len(factors)} numbers, but the loss has the terms "
            f"{listing(names)}. Pass one for each, or a dict by name."
        )
    return dict(zip(names, factors, strict=True))


def _check_share(scorer: Scorer, share: LossArguments, labels: PyTree, output: str | None) -> None:
    injector, weights = scorer.injector, share["sample_weight"]
    if share["y_true"] is None and labels is not None and injector.requires("y_true"):
        raise ValueError(
            f"{scorer.label} needs labels for the output {output!r}, "
            f"but y has only {listing(by_path(labels))}."
        )
    if weights is not None and not is_array(weights) and injector.receives("y_true"):
        raise ValueError(
            f"sample_weight has the parts {listing(by_path(weights))}, but {scorer.label} is not "
            "paired with one output. Pass one array of weights, or a dict of losses by output."
        )
    if "ema_params" not in share and injector.requires("ema_params"):
        raise ValueError(f"{scorer.label} asks for 'ema_params'. Pass Model(..., ema=0.999).")


def _take(measure: Measure[Any], share: LossArguments, added: Added) -> Any:
    """Call a loss or metric, and put what it adds into `added`."""
    scorer = measure.scorer
    try:
        with collect() as own, analysis.part(scorer.label):
            result = measure.take(share)
    except (TypeError, AttributeError) as error:
        if (
            scorer.kind == "metric"
            and not measure.is_whole
            and isinstance(error, jax.errors.JAXTypeError)
        ):
            raise needs_whole(scorer.name, "reads values in Python or NumPy") from error
        if scorer.reads_predictions and not is_array(share["y_pred"]):
            error.add_note(
                f"{scorer.label} was given all the outputs at once: "
                f"{listing(by_path(share['y_pred']))}. To give it one, pass a dict by output key."
            )
        raise
    for known, values in ((added.losses, own.losses), (added.metrics, own.metrics)):
        for name, value in values.items():
            # What a module adds counts once, however many losses call it.
            if not (scorer.takes_module and name in known):
                known[unused_name(name, known)] = value
    return result


def _unless(condition: jax.Array, sums: BatchSums) -> BatchSums:
    """Sums that add nothing to their total if the condition holds."""
    if not isinstance(sums.fold, Summed):
        return sums
    measured = jax.tree.map(lambda a: jnp.where(condition, jnp.zeros_like(a), a), sums.measured)
    return dataclasses.replace(sums, measured=measured)


def _weigh_added(value: jax.Array, offer: LossArguments) -> Weighted:
    return weigh_unlabelled(value, rows_of(offer), offer["sample_weight"], offer["training"])


def _with_source(
    name: str, term: Weighted, given: PyTree, offer: LossArguments, is_masked: bool = False
) -> Weighted:
    """The term, with the key of its weights in `mean_weights`. A mask alone needs none."""
    if term.source != OWN and (term.count is None or not is_array(given)):
        return term.replace(count=None)
    if term.source == OWN or is_masked:
        return term.replace(source=f"loss/{name}")
    paths = {id(a): path for path, a in by_path(offer["sample_weight"], "sample_weight").items()}
    return term.replace(source=paths[id(given)])


def for_gradient(terms: Terms, means: MeanWeights, whole: jax.Array | None = None) -> Terms:
    """The terms as the gradient divides them: by their own weights, or those of a `whole` batch."""
    if whole is not None:
        pairs = zip(terms.items(), whole, strict=False)
        terms = Terms((name, t.replace(weight=w, count=n)) for (name, t), (w, n) in pairs)
    return Terms((name, _with_divisor(term, means)) for name, term in terms.items())


def _with_divisor(term: Weighted, means: MeanWeights) -> Weighted:
    """The term with the divisor of its gradient in place of its weight.

    The logs give `sum(w * value) / sum(w)` over all the data. A gradient that divided by its own
    batch's `sum(w)` would aim elsewhere: a batch without the rare class would cancel the class
    weights. So it divides by the batch's count of weights that are not 0, times the mean of such
    weights in the data. For a mask that mean is 1. For arrays or a list of batches it is known
    before training. Otherwise it is the mean over the earlier updates.
    """
    if term.source is None:
        return term
    weight = jax.lax.stop_gradient(term.weight)
    in_use, _, seen = (means or {}).get(term.source, start_mean_weights(1))
    mean = jnp.maximum(in_use, ratio(weight, seen + term.count) / _SURPRISE)
    divisor = jnp.where(in_use > 0, term.count * mean, weight)
    # Weights that the model gives keep their part in the gradient, or it would learn to drop them.
    return term.replace(weight=divisor * (1 + ratio(term.weight - weight, weight)))


def start_mean_weights(mean: float | None = None) -> np.ndarray:
    """The entry for weights whose mean is known, or is yet to be seen."""
    return np.array([0, 0, 0] if mean is None else [mean, mean, _ALL], jnp.result_type(float))


def is_known(entry: np.ndarray) -> bool:
    return entry[2] > _ALL / 2


def observed(means: MeanWeights, terms: Mapping[str, Weighted]) -> MeanWeights:
    """The means after one more batch. They come into use with `after_update`."""

    def one(entry: Array, term: Weighted) -> jax.Array:
        in_use, mean, seen = entry
        mean += ratio(term.weight - mean * term.count, seen + term.count)
        return jnp.array([in_use, mean, seen + term.count], entry.dtype)

    latest = {term.source: term for term in terms.values()}
    return means and means | {key: one(means[key], latest[key]) for key in means if key in latest}


def after_update(means: MeanWeights) -> MeanWeights:
    """Batches that are accumulated share one mean, and so equal one large batch."""
    return jax.tree.map(lambda entry: jnp.concatenate([entry[1:2], entry[1:]]), means)
