"""What a loss may return: values, named terms, values with their weights, or a loss and more."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.added import add_metric
from adapters._core.errors import listing, suggestion
from adapters._core.foreign import translated
from adapters._core.injection import name_of
from adapters._core.paths import snake_case
from adapters._core.trees import as_float, is_array
from adapters._scoring import weighting
from adapters._scoring.labels import LabelKind, masked_weights
from adapters._scoring.scorer import LossArguments, Scorer, all_weights, rows_of
from adapters._scoring.sums import ratio
from adapters._scoring.weighting import (
    COUNTED,
    DATA,
    MODEL,
    NORMALIZED,
    OWN,
    WEIGHT_MASK,
    WEIGHTS,
    Masked,
    Returned,
    Weighted,
)

Named = dict[str, Weighted]
"""The terms of one loss. The only term of a loss that names none is called ""."""

_TOTALS = ("loss", "total_loss", "total")
"""The keys of a dict that hold the whole loss. The others are then its parts, or mere logs."""


def terms_of(scorer: Scorer, offer: LossArguments, differentiated: bool) -> Named:
    """Call a loss, and weigh what it returns."""
    returned = scorer.call(offer)
    result = returned.values
    if _is_pair(result) and not _are_weights(scorer, returned, *result):
        result, extra = result
        _log(scorer, offer, extra)
    if not isinstance(result, Mapping):
        result = {"": result}
    elif total := next((key for key in _TOTALS if key in result), None):
        if total == "loss" and "total_loss" in result:
            _require_no_total(scorer, returned, {key: result[key] for key in _TOTALS[:2]})
        _log(scorer, offer, {name: value for name, value in result.items() if name != total})
        result = {"": result[total]}
    elif not result:
        raise ValueError(f"{scorer.label} returned an empty dict. Return at least one term.")
    _require_no_total(scorer, returned, result)
    return {
        str(name): _term(scorer, returned, offer, part, differentiated)
        for name, part in result.items()
    }


def _is_pair(result: Any) -> bool:
    return type(result) is tuple and len(result) == 2


def _is_values(result: Any) -> bool:
    return isinstance(result, Masked | numbers.Real) or hasattr(result, "shape")


def _require_no_total(scorer: Scorer, returned: Returned, terms: Mapping[Any, Any]) -> None:
    """Raise if a term is the sum of others, to which it would be added once more."""
    values = {name: term[0] if _is_pair(term) else term for name, term in terms.items()}
    arrays = {name: array for name, array in values.items() if is_array(array)}
    # An eager run is for debugging, where to call the loss twice at each step would mislead.
    if len(arrays) < 2 or jax.config.jax_disable_jit or not returned.is_traceable:  # type: ignore[attr-defined]
        return
    for name, whole in arrays.items():
        parts = [other for other, part in arrays.items() if returned.includes(whole, part)]
        if parts and name != "loss":
            raise ValueError(
                f"{scorer.label} returned a dict in which {name!r} already includes "
                f"{listing(parts)}. If {name!r} is the whole loss, give it the key 'loss', and the "
                "other entries are only logged. If it is one term of several, take the others out "
                "of it."
            )


def _term(
    scorer: Scorer, returned: Returned, offer: LossArguments, result: Any, differentiated: bool
) -> Weighted:
    if _is_pair(result) and all(map(_is_values, result)):
        return _by_own_weights(scorer, returned, offer, result, differentiated)
    if not _is_values(result):
        raise TypeError(
            f"{scorer.label} returned {type(result).__name__}, but a loss must return an array, "
            "a pair (values, weights), or a dict of those."
        )
    return scorer.weigh(returned, result, offer, differentiated=differentiated)


def _are_weights(scorer: Scorer, returned: Returned, first: Any, second: Any) -> bool:
    """Whether a pair is `(values, weights)` or `(mean, count)`, and not `(loss, aux)`."""
    if not (_is_values(first) and _is_values(second)):
        return False
    has_values = bool(jnp.ndim(first))
    if has_values and not jnp.ndim(second):
        return False
    if not returned.is_traceable:
        return has_values or not jnp.issubdtype(jnp.result_type(second), jnp.floating)
    sources = returned.sources(second)
    if has_values:
        if not sources & MODEL:
            return True
        if not weighting.weights_fit(second, first.shape):
            return False
        doubt = "values and an array that depends on the model"
    elif sources & MODEL:
        return False
    elif returned.is_divisor(second):
        return True
    elif sources & (DATA | WEIGHTS) and returned.sources(first) & COUNTED:
        doubt = "a mean and a value from the data that the mean was not divided by"
    else:
        return False
    raise ValueError(
        f"{scorer.label} returned {doubt}, which could be (loss, weights) or (loss, aux). For "
        "weights, return {'loss': (loss, weights)}. For a value to log, return "
        "(loss, {'name': aux})."
    )


def _by_own_weights(
    scorer: Scorer,
    returned: Returned,
    offer: LossArguments,
    pair: tuple[Any, Any],
    differentiated: bool,
) -> Weighted:
    values, weights = map(as_float, pair)
    weights = weights if values.ndim else weights.sum()
    if not weighting.weights_fit(weights, values.shape):
        raise ValueError(
            f"{scorer.label} returned values of shape {values.shape} with weights of shape "
            f"{weights.shape}. In (values, weights), give one weight per row or one per value."
        )
    weights = weighting.spread(scorer.label, weights, values.shape)
    given = masked_weights(offer, values.shape)
    in_values, in_weights = (scorer.use_of_weights(returned, part, offer) for part in pair)
    if weighting.takes_weights(given, values.shape, rows_of(offer)) and not in_weights & WEIGHTS:
        weights = weights * (factors := weighting.spread(scorer.label, given, values.shape))
    else:
        factors = weights
        if given is not None and not in_values | in_weights:
            scorer.require_penalty(returned, pair[0], offer)
    if values.ndim and in_values & WEIGHTS and not in_values & NORMALIZED:
        values = ratio(values, factors)  # It has applied them itself, and once is enough.
    sums = weighting.weigh(
        scorer.label, values.ravel(), weights.ravel(), differentiated=differentiated
    )
    if values.ndim:
        adds_nothing = pair[1] is given or (in_weights and returned.sources(pair[1]) == WEIGHT_MASK)
        is_mask = given is None and jnp.result_type(pair[1]) == jnp.bool_
        return dataclasses.replace(
            sums, basis=None, source=None if adds_nothing or is_mask else OWN
        )
    if in_weights & WEIGHTS and is_array(given := all_weights(offer)):
        count = weighting.count_scored(given)
        return dataclasses.replace(sums, basis=None, count=count, source=OWN)
    return dataclasses.replace(sums, basis=None, count=None)  # A count is as good as a mask.


def _log(scorer: Scorer, offer: LossArguments, extra: Any) -> None:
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


T = TypeVar("T")

NAMED_LOSSES: dict[str, Callable[..., "Measurable"]] = {}
"""Filled by `adapters.losses`, and kept here because a loss's name is a metric's name too."""


class Measure(NamedTuple, Generic[T]):
    """A loss or metric as a step sees it. `take(offer)` gives its terms or a `Reading`.

    Attributes:
        decays: Whether it is a penalty on the weights that amounts to weight decay.
        absorbs: The name of a loss that the module adds. This one is handed it as `ADDED`, and
            it is not counted separately.
    """

    scorer: Scorer
    take: Callable[..., T]
    decays: bool = False
    absorbs: str | None = None


class Measurable:
    """A `Loss` or a `Metric`: the named object behind which `measure_of` finds a `Measure`."""

    _kind: str
    _label_kind: LabelKind | None = None
    _take: Callable[..., Any]
    _decays = _per_output = False

    def __init__(self, f: Callable[..., Any], name: str | None, named_after: object) -> None:
        check_function(self._kind, f)
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"The name of a {self._kind} must be a non-empty string, got {name!r}.")
        self.name, self._f = name or default_name(named_after), f

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={getattr(self, 'name', None)!r})"

    @property
    def _label(self) -> str:
        return f"{self._kind} {self.name!r}"

    def _measure(self) -> Measure[Any]:
        if not hasattr(self, "_f"):
            raise TypeError(
                f"{type(self).__name__}.__init__ did not set the {self._kind} up. "
                "Call super().__init__() in it."
            )
        scorer = Scorer(self._kind, self._f, self.name, self._label_kind, self._per_output)
        return Measure(scorer, functools.partial(self._take, scorer), self._decays)


def measure_of(given: Measurable) -> Measure[Any]:
    return given._measure()  # noqa: SLF001


def default_name(named_after: object) -> str:
    """The log key for a function or an instance."""
    return snake_case(name_of(named_after)).replace("<lambda>", "lambda")


def from_name(
    kind: str,
    name: str,
    choices: Mapping[str, Callable[..., Measurable]],
    resolve: Callable[[Measurable], Measure[T]],
) -> Measure[T]:
    """The built-in loss or metric that a string names, logged under that string."""
    key = name if name in choices else snake_case(name)
    if key not in choices:
        raise ValueError(
            f"There is no {kind} called {name!r}.{suggestion(key, choices)} "
            f"Pass a function, or choose from: {listing(sorted(choices), limit=len(choices))}."
        )
    return resolve(choices[key](name=name))


def check_function(kind: str, f: Any) -> None:
    """Raise unless `f` can be the function of a loss or metric."""
    package = "adapters.losses" if kind == "loss" else "adapters.metrics"
    if isinstance(f, type):
        raise TypeError(
            f"Got the class {f.__name__} as a {kind}, but needs an instance. "
            f"Write {f.__name__}() instead."
        )
    if isinstance(translated("metric", f), Measurable):
        raise TypeError(
            f"{name_of(f)} is already a loss or metric, so it cannot be the function of a "
            f"{kind}. Give it its options directly, as in name='...'."
        )
    if not callable(f):
        raise TypeError(
            f"Got {f!r} as a {kind}. Pass a function such as f(y_true, y_pred), "
            f"or use an instance from {package} or its name as a string."
        )
