"""What `Loss` and `Metric` share, and the terms in what a loss returns."""

import functools
import inspect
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
from adapters._core.trees import is_array
from adapters._scoring.returned import COUNTED, DATA, MODEL, WEIGHTS, Returned
from adapters._scoring.scorer import DATA_ARGUMENTS, LossArguments, Scorer, rows_of
from adapters._scoring.weighting import Masked, Weighted, weights_fit

T = TypeVar("T")
Named = dict[str, Weighted]
"""The terms of one loss. The only term of a loss that names none is called ""."""

BY_NAME: dict[str, dict[str, Callable[..., "Measurable"]]] = {"loss": {}, "metric": {}}
"""The built-in losses and metrics, by the names that their class statements give."""

_TOTALS = ("loss", "total_loss", "total")  # In a dict with one of these, the others are only logs.
_SHARED_ARGS = {
    "average": '"binary" (class 1 of two), "micro", "macro", "weighted", or None for an array by '
    'class. "auto" is "binary" for one output or two classes, and otherwise "macro".',
    "multi_label": "Whether each output is a yes or no of its own.",
    "threshold": "The probability above which a yes-or-no output is a yes; 0.5 by default.",
    "paths": 'Globs for the params that it covers, such as `"*/kernel"`. By default, all.',
    "from_logits": "False if the predictions are probabilities.",
    "ignore_label": "A label, such as padding, whose positions do not count.",
    "name": "Its key in the logs.",
    "weight": "A factor for this term in the total.",
}
"""What the docstring of a built-in loss or metric says of an argument that it does not describe."""


class Measure(NamedTuple, Generic[T]):
    """A loss or metric as a step sees it. `take(offer)` gives its terms or its `BatchSums`.

    If it `absorbs` a loss that the module adds, it is handed that as `ADDED`, to count it itself.
    """

    scorer: Scorer
    take: Callable[..., T]
    absorbs: str | None = None


class Measurable:
    """A `Loss` or a `Metric`. A built-in one gives its `names` in its class statement."""

    _kind: str
    _label_kind: Any = None
    _take: Callable[..., Any]
    _per_output = False

    def __init_subclass__(cls, names: str = "", **others: Any) -> None:
        super().__init_subclass__(**others)
        if names:
            BY_NAME[cls._kind] |= dict.fromkeys(names.split(), cls)
            cls.__doc__ = _with_shared_args(cls)

    def __init__(self, f: Callable[..., Any], name: str | None, named_after: object) -> None:
        _check_function(self._kind, f)
        if name is not None and (not isinstance(name, str) or not name):
            raise TypeError(f"The name of a {self._kind} must be a non-empty string, got {name!r}.")
        self.name = name or snake_case(name_of(named_after)).replace("<lambda>", "lambda")
        self._f = f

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
        return Measure(scorer, functools.partial(self._take, scorer))

    def _take_by_hand(self, offer: LossArguments) -> Any:
        """For a call by the user, whose data may be lists of numbers."""
        lists = {name: offer[name] for name in DATA_ARGUMENTS if isinstance(offer.get(name), list)}
        plain = [name for name in lists if not any(map(is_array, jax.tree.leaves(lists[name])))]
        return self._measure().take({**offer, **{name: jnp.asarray(lists[name]) for name in plain}})


def resolve(kind: Any, given: Any, wrap: Callable[[Any], Measurable]) -> Measurable:
    """The loss or metric that a name, an object or a function stands for."""
    if not isinstance(given, str):
        given = translated(kind, given)
        return given if isinstance(given, Measurable) else wrap(given)
    choices = BY_NAME["loss"] | BY_NAME[kind]  # A loss's name is a metric's name too.
    if (key := given if given in choices else snake_case(given)) not in choices:
        raise ValueError(
            f"There is no {kind} called {given!r}.{suggestion(key, choices)} "
            f"Pass a function, or choose from: {listing(sorted(choices), limit=len(choices))}."
        )
    return choices[key](name=given)


def _check_function(kind: str, f: Any) -> None:
    if isinstance(f, type):
        raise TypeError(f"Got the class {f.__name__} as a {kind}. Write {f.__name__}() instead.")
    if isinstance(translated("metric", f), Measurable):
        raise TypeError(
            f"{name_of(f)} is already a loss or metric, so it cannot be the function of a "
            f"{kind}. Give it its options directly, as in name='...'."
        )
    if not callable(f):
        raise TypeError(
            f"Got {f!r} as a {kind}. Pass a function such as f(y_true, y_pred), or use an instance "
            f"from adapters.{'losses' if kind == 'loss' else 'metrics'} or its name as a string."
        )


def _with_shared_args(cls: Any) -> str:
    text = inspect.cleandoc(cls.__doc__ or "")
    shared = [name for name in inspect.signature(cls.__init__).parameters if name in _SHARED_ARGS]
    lines = [f"\n    {name}: {_SHARED_ARGS[name]}" for name in shared if f" {name}: " not in text]
    return text + "\n\nArgs:" * ("Args:" not in text) + "".join(lines)


def terms_of(returned: Returned) -> Named:
    """Weigh what a loss returned: values, `(values, weights)`, `(loss, aux)`, or a dict."""
    result = returned.values
    if _is_pair(result) and not _are_weights(returned, *result):
        result, aux = result
        _log(returned, aux)
    if not isinstance(result, Mapping):
        result = {"": result}
    elif total := next((key for key in _TOTALS if key in result), None):
        if total == "loss" and "total_loss" in result:
            _require_no_total(returned, {key: result[key] for key in _TOTALS[:2]})
        _log(returned, {name: value for name, value in result.items() if name != total})
        result = {"": result[total]}
    elif not result:
        raise ValueError(f"{returned.scorer.label} returned an empty dict. Return a term or more.")
    _require_no_total(returned, result)
    return {str(name): _term(returned, part) for name, part in result.items()}


def _term(returned: Returned, result: Any) -> Weighted:
    if _is_pair(result) and all(map(_is_values, result)):
        return returned.weigh_pair(result)
    if _is_values(result):
        return returned.weigh(result)
    raise TypeError(
        f"{returned.scorer.label} returned {type(result).__name__}, but a loss must return an "
        "array, a pair (values, weights), or a dict of those."
    )


def _is_pair(result: Any) -> bool:
    return type(result) is tuple and len(result) == 2


def _is_values(result: Any) -> bool:
    return isinstance(result, Masked | numbers.Real) or hasattr(result, "shape")


def _are_weights(returned: Returned, first: Any, second: Any) -> bool:
    """Whether a pair is `(values, weights)` or `(mean, count)`, and not `(loss, aux)`."""
    if not (_is_values(first) and _is_values(second)) or (jnp.ndim(first) and not jnp.ndim(second)):
        return False
    if not returned.is_traceable:
        return bool(jnp.ndim(first)) or not jnp.issubdtype(jnp.result_type(second), jnp.floating)
    from_model = returned.sources(second) & MODEL
    if jnp.ndim(first):
        are_weights, in_doubt = not from_model, weights_fit(second, first.shape)
        doubt = "values and an array that depends on the model"
    else:
        are_weights = not from_model and returned.is_divisor(second)
        from_data = not from_model and returned.sources(second) & (DATA | WEIGHTS)
        in_doubt = bool(from_data and returned.sources(first) & COUNTED)
        doubt = "a mean and a value from the data that the mean was not divided by"
    if in_doubt and not are_weights:
        raise ValueError(
            f"{returned.scorer.label} returned {doubt}, which could be (loss, weights) or (loss, "
            "aux). For weights, return {'loss': (loss, weights)}. For a value to log, return "
            "(loss, {'name': aux})."
        )
    return are_weights


def _require_no_total(returned: Returned, terms: Mapping[Any, Any]) -> None:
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
                f"{returned.scorer.label} returned a dict in which {name!r} already includes "
                f"{listing(parts)}. If it is the whole loss, give it the key 'loss', and the other "
                "entries are only logged. If it is one term of several, take the others out of it."
            )


def _log(returned: Returned, aux: Any) -> None:
    """Log the named values that came with a loss, but not outputs such as logits."""
    states: Any = jax.tree.structure(returned.offer.get("states"))
    if states.num_leaves and states == jax.tree.structure(aux) and not is_array(aux):
        raise TypeError(
            f"{returned.scorer.label} returned new states, which would be lost. Let it ask for "
            "`module` and call that: the states that those calls change are kept."
        )
    for name, value in aux.items() if isinstance(aux, Mapping) else ():
        if _is_values(value) and jnp.shape(value) in ((), (rows_of(returned.offer),)):
            add_metric(str(name), value)
