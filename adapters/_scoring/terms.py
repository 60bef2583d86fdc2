"""What a loss may return: values, named terms, values with their weights, or a loss and more."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from adapters._core.added import add_metric
from adapters._core.jaxprs import flow
from adapters._core.trees import PyTree, as_float, is_array
from adapters._scoring import weighting
from adapters._scoring.outputs import masked_weights
from adapters._scoring.scorer import Offer, Scorer, rows_of
from adapters._scoring.weighting import Masked, Weighted

Named = dict[str, Weighted]
"""The terms of one loss. The only term of a loss that names none is called ""."""


def terms_of(scorer: Scorer, offer: Offer, differentiated: bool) -> Named:
    """Call a loss, and weigh what it returns."""
    result = scorer.values(offer)
    if _is_pair(result) and not _are_weights(scorer, offer, *result):
        result, extra = result
        _log(scorer, offer, extra)
    if not isinstance(result, Mapping):
        return {"": _term(scorer, offer, result, differentiated)}
    if "loss" in result:  # That is the total already, and the others are its parts or mere logs.
        _log(scorer, offer, {name: value for name, value in result.items() if name != "loss"})
        return {"": _term(scorer, offer, result["loss"], differentiated)}
    if not result:
        raise ValueError(f"{scorer.label} returned an empty dict. Return at least one term.")
    return {str(name): _term(scorer, offer, part, differentiated) for name, part in result.items()}


def _is_pair(result: Any) -> bool:
    return type(result) is tuple and len(result) == 2


def _is_values(result: Any) -> bool:
    return isinstance(result, Masked | numbers.Real) or hasattr(result, "shape")


def _term(scorer: Scorer, offer: Offer, result: Any, differentiated: bool) -> Weighted:
    if _is_pair(result) and all(map(_is_values, result)):
        return _by_own_weights(
            scorer, offer, as_float(result[0]), as_float(result[1]), differentiated
        )
    if not _is_values(result):
        raise TypeError(
            f"{scorer.label} returned {type(result).__name__}, but a loss must return an array, "
            "a pair (values, weights), or a dict of those."
        )
    return scorer.weigh(result, offer, differentiated=differentiated)


def _are_weights(scorer: Scorer, offer: Offer, first: Any, second: Any) -> bool:
    """Whether a pair is `(values, weights)`.

    After a scalar, a value that depends on the model is no weight: `(loss, logits)` is common.
    """
    if not (_is_values(first) and _is_values(second)):
        return False
    if jnp.ndim(first):
        return True

    def second_of(learned: dict[str, PyTree]) -> PyTree:
        lender = {"module": offer["module"].on_trial(params=learned["params"])} if borrows else {}
        return scorer.rehearse({**prepared, **learned, **lender})[1]

    borrows, prepared = scorer.borrows, scorer.prepare(offer)[0]
    try:
        jaxpr = jax.make_jaxpr(second_of)({key: offer.get(key) for key in ("params", "y_pred")})
    except jax.errors.JAXTypeError:  # It works only when run eagerly.
        return not jnp.issubdtype(jnp.result_type(second), jnp.floating)
    return not any(flow(jaxpr, [1] * len(jaxpr.in_avals)))


def _by_own_weights(
    scorer: Scorer, offer: Offer, values: jax.Array, weights: jax.Array, differentiated: bool
) -> Weighted:
    given, weights = masked_weights(offer, values.shape), weights if values.ndim else weights.sum()
    if not weighting.weights_fit(weights, values.shape):
        raise ValueError(
            f"{scorer.label} returned values of shape {values.shape} with weights of shape "
            f"{weights.shape}. In (values, weights), give one weight per row or one per value."
        )
    weights = weighting.spread(scorer.label, weights, values.shape)
    unapplied = given is not None and not scorer.injector.asks("sample_weight")
    has_rows = values.shape[:1] == (rows_of(offer),)
    if unapplied and has_rows and is_array(given) and weighting.weights_fit(given, values.shape):
        weights = weights * weighting.spread(scorer.label, given, values.shape)
        unapplied = False
    sums = weighting.weigh(
        scorer.label, values.ravel(), weights.ravel(), differentiated=differentiated
    )
    return dataclasses.replace(sums, basis=None, unweighted=unapplied)


def _log(scorer: Scorer, offer: Offer, extra: Any) -> None:
    """Log the named figures that came with a loss. Outputs such as logits are not figures."""
    states: Any = jax.tree.structure(offer.get("states"))
    if states.num_leaves and states == jax.tree.structure(extra) and not is_array(extra):
        raise TypeError(
            f"{scorer.label} returned new states, which would be lost. Let it ask for `module` "
            "and call that: the states that those calls change are kept."
        )
    for name, value in extra.items() if isinstance(extra, Mapping) else ():
        if _is_values(value) and jnp.shape(value) in ((), (rows_of(offer),)):
            add_metric(str(name), value)
